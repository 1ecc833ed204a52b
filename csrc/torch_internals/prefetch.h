// With many small tensors, most of the host's time goes to cache misses on their metadata.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/variable.h>

namespace gradbuf {

inline void prefetch_bytes(const void* memory, size_t bytes) {
  for (size_t line = 0; memory && line < bytes; line += 64) {
    __builtin_prefetch(static_cast<const char*>(memory) + line);
  }
}

template <typename Object>
void prefetch_object(const Object* object) {
  prefetch_bytes(object, sizeof(Object));
}

inline void prefetch_metadata(const at::Tensor& tensor) {
  prefetch_object(tensor.unsafeGetTensorImpl());
}

// These two read the metadata.
inline void prefetch_autograd_meta(const at::Tensor& tensor) {
  const auto* const meta = tensor.unsafeGetTensorImpl()->autograd_meta();
  prefetch_object(static_cast<const torch::autograd::AutogradMeta*>(meta));
}

inline void prefetch_storage(const at::Tensor& tensor) {
  prefetch_object(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
}

// For a loop over `tensors` that has come to `index`.
inline void prefetch_after(size_t index, const std::vector<const at::Tensor*>& tensors) {
  if (index + 8 < tensors.size()) {
    prefetch_metadata(*tensors[index + 8]);
    prefetch_storage(*tensors[index + 4]);
  }
}

} // namespace gradbuf
