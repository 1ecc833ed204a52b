// The device as torch sees it: its streams, events and allocators, on the PrivateUse1 key.
#pragma once

#include <ATen/core/Tensor.h>

#include "tracker.h"

namespace sim {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
inline const c10::Device kDevice(kType, 0);

void register_runtime();

c10::Stream new_stream();
// Makes CPU memory a block of the device's, which the current stream owns.
c10::DataPtr adopt(c10::Storage memory);
void record_stream(const c10::DataPtr& data, c10::Stream stream);

inline bool on_device(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == kType;
}
// From a tensor's first element to its last.
Span span_of(const at::Tensor& tensor);
// A tensor with the shape of `like` over another storage.
at::Tensor tensor_over(c10::Storage storage, c10::DispatchKey key, const at::Tensor& like);
// These two show the same memory as the CPU's. The tracker sees nothing that is done through them.
c10::Storage host_alias(const c10::Storage& storage);
at::Tensor host_alias(const at::Tensor& tensor);

} // namespace sim
