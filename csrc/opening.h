// The message by which the ranks open a round. It is combined by an element-wise maximum.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "agreement.h"

namespace gradbuf {

class Opening {
 public:
  struct Wrapper {
    int32_t wanted; // a rank wants its buckets reduced
    int32_t life;   // a Reducer::Life
  };

  // `proposal` is that of the round's Pace.
  Opening(Kind kind, const std::vector<Wrapper>& wrappers, const std::vector<int32_t>& proposal)
      : wrappers_(wrappers.size()),
        message_(blank_message(static_cast<int64_t>(1 + 2 * wrappers_ + proposal.size()))) {
    int32_t* value = message_.mutable_data_ptr<int32_t>();
    *value++ = kind == Kind::kJoined;
    for (const Wrapper& wrapper : wrappers) {
      *value++ = wrapper.wanted;
      *value++ = wrapper.life;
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
  Wrapper wrapper(size_t index) const {
    return {values()[1 + 2 * index], values()[2 + 2 * index]};
  }
  const int32_t* proposal() const {
    return values() + 1 + 2 * wrappers_;
  }

 private:
  const int32_t* values() const {
    return message_.const_data_ptr<int32_t>();
  }

  size_t wrappers_;
  at::Tensor message_;
};

} // namespace gradbuf
