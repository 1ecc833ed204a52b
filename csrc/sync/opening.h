// The message by which the ranks open a sync. It is combined by an element-wise maximum.
#pragma once

#include "sync/agreement.h"

namespace gradbuf {

class Opening {
 public:
  struct Wrapper {
    int32_t wanted;   // a rank wants its buckets reduced
    int32_t life;     // a Reducer::Life
    int32_t checksum; // Options::step_checksum
    // The complement of a checksum other than 0. Its maximum shows the smallest such checksum.
    int32_t inverted = checksum ? ~checksum & kLargest : 0;

    bool checksums_differ() const {
      return checksum != 0 && checksum != (~inverted & kLargest);
    }
  };

  // `proposal` is that of the sync's LaunchPolicy.
  Opening(
      SyncReason reason, const std::vector<Wrapper>& wrappers, const std::vector<int32_t>& proposal)
      : wrappers_(wrappers.size()),
        message_(
            blank_message(static_cast<int64_t>(kFlags + kFields * wrappers_ + proposal.size()))) {
    int32_t* value = message_.mutable_data_ptr<int32_t>();
    *value++ = reason == SyncReason::kJoined;
    *value++ = reason == SyncReason::kGoingAhead;
    *value++ = reason == SyncReason::kBackward;
    for (const Wrapper& wrapper : wrappers) {
      for (const int32_t field :
           {wrapper.wanted, wrapper.life, wrapper.checksum, wrapper.inverted}) {
        *value++ = field;
      }
    }
    std::copy(proposal.begin(), proposal.end(), value);
  }

  const at::Tensor& message() const {
    return message_;
  }
  void receive(const at::Tensor& message) {
    message_ = message.cpu();
  }

  bool any_joined() const {
    return values()[0];
  }
  // See Note [Going ahead].
  bool any_went_ahead() const {
    return values()[1];
  }
  bool any_in_backward() const {
    return values()[2];
  }
  void check_none_was_left_behind() const {
    for (size_t i = 0; i < wrappers_; ++i) {
      TORCH_CHECK(
          !(any_went_ahead() && wrapper(i).wanted),
          "gradbuf: after the gradients were unscaled or clipped, some ranks ran a backward, "
          "assigned a .grad or aborted, while others went on to optimizer.step(). Do that before "
          "unscaling and clipping, or on all ranks.");
    }
  }
  Wrapper wrapper(size_t index) const {
    const int32_t* const fields = values() + kFlags + kFields * index;
    return {fields[0], fields[1], fields[2], fields[3]};
  }
  const int32_t* proposal() const {
    return values() + kFlags + kFields * wrappers_;
  }

 private:
  static constexpr size_t kFlags = 3, kFields = 4;
  static constexpr int32_t kLargest = 0x7fffffff;

  const int32_t* values() const {
    return message_.const_data_ptr<int32_t>();
  }

  size_t wrappers_;
  at::Tensor message_;
};

} // namespace gradbuf
