// What gradbuf needs of a tensor's implementation.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/variable.h>

namespace gradbuf {

// Another tensor over the same memory, with a version counter of its own.
inline at::Tensor independent_alias(const at::Tensor& tensor) {
  return at::Tensor(tensor.unsafeGetTensorImpl()->shallow_copy_and_detach(
      c10::VariableVersion(/*version=*/0), /*allow_tensor_metadata_change=*/true));
}

// Counts the tensor's in-place operations. That of an inference tensor stays at 0.
inline c10::VariableVersion version_counter_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? c10::VariableVersion(/*version=*/0)
                               : tensor.unsafeGetTensorImpl()->version_counter();
}

inline int64_t version_of(const at::Tensor& tensor) {
  const auto& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

inline void bump_version(const at::Tensor& tensor) {
  tensor.unsafeGetTensorImpl()->bump_version();
}

// Whether nothing refers to it, in Python either, but the caller's `references`.
inline bool has_no_other_user(const at::Tensor& tensor, size_t references) {
  return torch::autograd::impl::is_tensor_stealable(tensor, references);
}

// Whether a tensor other than this one, and a base that only it refers to, has its memory.
inline bool shares_memory(const at::Tensor& tensor) {
  const size_t owners = tensor.has_storage() ? tensor.storage().use_count() : 1;
  return owners > 1 &&
      !(owners == 2 && tensor.is_view() &&
        has_no_other_user(static_cast<const at::Tensor&>(tensor._base()), 1));
}

// Whether its values are what its memory holds.
inline bool is_plain_memory(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.has_storage() && !tensor.is_neg() &&
      !tensor.is_conj() && !tensor._is_zerotensor() &&
      !tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

// These two change the tensor itself, and so every Python reference to it.
inline void set_layout(const at::Tensor& tensor, const at::Tensor& like) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides());
}

inline void point_at(const at::Tensor& tensor, const at::Tensor& memory) {
  tensor.unsafeGetTensorImpl()->shallow_copy_from(memory.getIntrusivePtr());
}

// Recognises a tensor without keeping its memory.
class WeakTensor {
 public:
  explicit WeakTensor(const at::Tensor& tensor) : weak_(tensor.getIntrusivePtr()) {}
  bool is(const at::Tensor& tensor) const {
    return tensor.unsafeGetTensorImpl() == weak_._unsafe_get_target();
  }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> weak_;
};

} // namespace gradbuf
