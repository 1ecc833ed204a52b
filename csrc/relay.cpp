#include "relay.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace gradbuf {

c10::intrusive_ptr<Relay> Relay::start(const std::vector<Group>& groups, at::Tensor message) {
  auto relay = c10::make_intrusive<Relay>();
  for (const Group& group : groups) {
    const auto versions = [&] { return message.new_empty({group->getSize(), message.numel()}); };
    relay->stages_.push_back({group.get(), versions(), versions()});
  }
  relay->message_ = std::move(message);
  relay->send(0);
  return relay;
}

void Relay::send(size_t index) {
  Stage& stage = stages_[index];
  const int64_t numel = message_.numel();
  int32_t* const sent = stage.sent.mutable_data_ptr<int32_t>();
  for (int64_t at = 0; at < stage.sent.numel(); at += numel) {
    std::copy_n(message_.const_data_ptr<int32_t>(), numel, sent + at);
  }
  all_to_all(*stage.group, stage.sent, stage.received)
      ->getFuture()
      ->addCallback([self = c10::intrusive_ptr<Relay>::reclaim_copy(this),
                     index](c10::ivalue::Future& future) {
        try {
          future.hasError() ? self->finish(future.exception_ptr()) : self->arrived(index);
        } catch (...) {
          self->finish(std::current_exception());
        }
      });
}

void Relay::arrived(size_t index) {
  const at::Tensor& versions = stages_[index].received;
  const int64_t numel = message_.numel();
  const int32_t* const received = versions.const_data_ptr<int32_t>();
  int32_t* const message = message_.mutable_data_ptr<int32_t>();
  for (int64_t at = 0; at < versions.numel(); at += numel) {
    for (int64_t i = 0; i < numel; ++i) {
      message[i] = std::max(message[i], received[at + i]);
    }
  }
  index + 1 < stages_.size() ? send(index + 1) : finish();
}

} // namespace gradbuf
