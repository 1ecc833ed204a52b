#include "comm/hierarchical_max.h"

#include <ATen/ATen.h>

namespace gradbuf {

c10::intrusive_ptr<HierarchicalMax> HierarchicalMax::start(
    const std::vector<Group>& groups, at::Tensor message) {
  auto work = c10::make_intrusive<HierarchicalMax>();
  for (const Group& group : groups) {
    const bool direct = worth_sending_to_all(message, group->getSize());
    const at::Tensor sent = message.new_empty({direct ? group->getSize() : 1, message.numel() + 1});
    work->levels_.push_back({group.get(), sent, direct ? at::empty_like(sent) : sent});
  }
  work->message_ = std::move(message);
  work->send(0);
  return work;
}

void HierarchicalMax::send(size_t index) {
  Level& level = levels_[index];
  int32_t* cell = level.sent.mutable_data_ptr<int32_t>();
  for (int64_t row = 0; row < level.sent.size(0); ++row) {
    cell = std::copy_n(message_.const_data_ptr<int32_t>(), message_.numel(), cell);
    *cell++ = error_ != nullptr;
  }
  try {
    level.work = level.received.is_same(level.sent)
        ? all_reduce(*level.group, {level.sent}, c10d::ReduceOp::MAX)
        : all_to_all(*level.group, level.sent, level.received);
  } catch (...) {
    return ended(index, std::current_exception());
  }
  level.work->getFuture()->addCallback(
      [self = c10::intrusive_ptr<HierarchicalMax>::reclaim_copy(this),
       index](c10::ivalue::Future& future) { self->ended(index, future.exception_ptr()); });
}

void HierarchicalMax::ended(size_t index, std::exception_ptr error) {
  error_ = error_ ? error_ : error;
  const at::Tensor& received = levels_[index].received;
  const int64_t numel = message_.numel();
  int32_t* const message = message_.mutable_data_ptr<int32_t>();
  for (int64_t row = 0; row < received.size(0) && !error_; ++row) {
    const int32_t* const version = received.const_data_ptr<int32_t>() + row * (numel + 1);
    for (int64_t i = 0; i < numel; ++i) {
      message[i] = std::max(message[i], version[i]);
    }
    if (version[numel]) {
      error_ = std::make_exception_ptr(std::runtime_error("another rank lost a connection"));
    }
  }
  if (index + 1 == levels_.size()) {
    finish(error_);
  } else if (!abandoned_) {
    send(index + 1);
  }
}

bool HierarchicalMax::wait(std::chrono::milliseconds timeout) {
  c10d::Work::wait(timeout);
  // Gloo closes a work's profiler event after its callbacks, and the profiler may be about to stop.
  for (const Level& level : levels_) {
    level.work->wait();
  }
  return true;
}

} // namespace gradbuf
