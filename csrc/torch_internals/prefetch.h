// With many small tensors, most of the host's time goes to cache misses on their metadata.
#pragma once

#include <ATen/core/Tensor.h>

namespace gradbuf {

inline void prefetch_metadata(const at::Tensor& tensor) {
  for (size_t line = 0; line < sizeof(c10::TensorImpl); line += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(tensor.unsafeGetTensorImpl()) + line);
  }
}

// Reads the metadata.
inline void prefetch_storage(const at::Tensor& tensor) {
  __builtin_prefetch(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
}

} // namespace gradbuf
