// Note [Stand-ins]
// A slot holds plain memory, so for a DTensor its parameter is a stand-in over the local shard.
// Autograd and the user know only the DTensor, the outer parameter. Its `.grad` is the truth
// between passes: Python copies it to the stand-in before a slot reads that, and back after a slot
// has set it. See gradbuf/_buffers/stand_in.py.
#pragma once

#include <ATen/core/Tensor.h>

namespace gradbuf {

class OuterParam {
 public:
  explicit OuterParam(at::Tensor tensor) : tensor_(std::move(tensor)) {}

  const at::Tensor& tensor() const {
    return tensor_;
  }
  // So that AccumulateGrad stores the new gradient alone.
  void hide_grad() {
    hidden_ = std::exchange(tensor_.mutable_grad(), at::Tensor());
  }
  // Drops what AccumulateGrad has stored since hide_grad().
  void put_back_grad() {
    if (hidden_) {
      tensor_.mutable_grad() = *std::exchange(hidden_, std::nullopt);
    }
  }

 private:
  at::Tensor tensor_;
  std::optional<at::Tensor> hidden_;
};

} // namespace gradbuf
