#include "relay.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <stdexcept>

namespace gradbuf {

c10::intrusive_ptr<Relay> Relay::start(const std::vector<Group>& groups, at::Tensor message) {
  auto relay = c10::make_intrusive<Relay>();
  for (const Group& group : groups) {
    const bool direct = worth_sending_to_all(message, group->getSize());
    const at::Tensor sent = message.new_empty({direct ? group->getSize() : 1, message.numel() + 1});
    relay->stages_.push_back({group.get(), sent, direct ? at::empty_like(sent) : sent});
  }
  relay->message_ = std::move(message);
  relay->send(0);
  return relay;
}

void Relay::send(size_t index) {
  Stage& stage = stages_[index];
  int32_t* cell = stage.sent.mutable_data_ptr<int32_t>();
  for (int64_t row = 0; row < stage.sent.size(0); ++row) {
    cell = std::copy_n(message_.const_data_ptr<int32_t>(), message_.numel(), cell);
    *cell++ = error_ != nullptr;
  }
  try {
    stage.work = stage.received.is_same(stage.sent)
        ? all_reduce(*stage.group, stage.sent, c10d::ReduceOp::MAX)
        : all_to_all(*stage.group, stage.sent, stage.received);
  } catch (...) {
    return ended(index, std::current_exception());
  }
  stage.work->getFuture()->addCallback(
      [self = c10::intrusive_ptr<Relay>::reclaim_copy(this), index](c10::ivalue::Future& future) {
        self->ended(index, future.exception_ptr());
      });
}

void Relay::ended(size_t index, std::exception_ptr error) {
  error_ = error_ ? error_ : error;
  const at::Tensor& received = stages_[index].received;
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
  if (index + 1 == stages_.size()) {
    finish(error_);
  } else if (!abandoned_) {
    send(index + 1);
  }
}

bool Relay::wait(std::chrono::milliseconds timeout) {
  c10d::Work::wait(timeout);
  // Gloo closes a work's profiler event after its callbacks, and the profiler may be about to stop.
  for (const Stage& stage : stages_) {
    stage.work->wait();
  }
  return true;
}

} // namespace gradbuf
