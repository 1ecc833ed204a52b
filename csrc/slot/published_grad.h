// Remembers the tensor that a pass left in `.grad`, to tell what the user has done to it since.
#pragma once

#include "torch_internals/tensors.h"

namespace gradbuf {

// Each method takes the present `.grad`.
class PublishedGrad {
 public:
  explicit PublishedGrad(const at::Tensor& grad) : tensor_(grad) {}

  // Call when the writes that fill it have been launched, which may have moved its version.
  void finalize(const at::Tensor& grad) {
    version_ = version_of(grad);
  }

  bool is(const at::Tensor& grad) const {
    return tensor_.is(grad);
  }
  bool edited(const at::Tensor& grad) const {
    return is(grad) && version_of(grad) != version_;
  }
  bool untouched(const at::Tensor& grad) const {
    return is(grad) && version_of(grad) == version_ && !gone_at_forward_;
  }

  // `reduced`: it is the result of a sync. `stepped`: an optimizer has used it.
  void note_forward(const at::Tensor& grad, bool reduced, bool stepped) {
    if (reduced && !grad.defined()) {
      gone_at_forward_ = true;
    } else if (!version_at_forward_ && edited(grad)) {
      version_at_forward_ = version_of(grad);
      zeroed_at_forward_ = stepped;
    }
  }
  bool edited_before_and_after_forward(const at::Tensor& grad) const {
    return version_at_forward_ && is(grad) && version_of(grad) != *version_at_forward_;
  }
  // Either of these leaves this rank's own gradient, and no edit of the mean:
  //   p.grad = None;              forward();  p.grad = g
  //   step();  p.grad.zero_();    forward();  p.grad += g
  bool assigned_anew(const at::Tensor& grad) const {
    return gone_at_forward_ && grad.defined() && !is(grad);
  }
  bool refilled(const at::Tensor& grad) const {
    return zeroed_at_forward_ && edited_before_and_after_forward(grad);
  }

 private:
  // Weak, so that zero_grad() frees a cast.
  WeakTensor tensor_;
  int64_t version_ = 0;
  std::optional<int64_t> version_at_forward_;
  bool gone_at_forward_ = false, zeroed_at_forward_ = false;
};

} // namespace gradbuf
