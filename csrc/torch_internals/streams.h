// Streams of any accelerator, with no CUDA header.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace gradbuf {

inline c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

inline c10::Stream high_priority_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true);
}

inline void record_stream(const c10::DataPtr& memory, const c10::Stream& stream) {
  c10::impl::VirtualGuardImpl(stream.device_type()).recordDataPtrOnStream(memory, stream);
}

inline void make_wait(const c10::Stream& waiter, const c10::Stream& awaited) {
  c10::Event reached(awaited.device_type());
  reached.record(awaited);
  reached.block(waiter);
}

} // namespace gradbuf
