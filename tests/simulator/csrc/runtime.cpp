#include "runtime.h"

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <cstring>

#include "collective_queue.h"

namespace sim {
namespace {

void free_block(void* address) {
  if (address) {
    Tracker::get().free_block(address);
  }
}

c10::DataPtr as_block(c10::Storage memory, bool pinned) {
  void* const address = memory.nbytes() > 0 ? memory.mutable_data() : nullptr;
  if (address) {
    Tracker::get().add_block(std::move(memory), pinned);
  }
  return {address, address, free_block, pinned ? c10::Device(at::kCPU) : kDevice};
}

// Memory that nothing has written reads as NaN.
c10::DataPtr allocate_block(size_t bytes, bool pinned) {
  c10::Storage memory({}, bytes, c10::GetCPUAllocator(), /*resizable=*/false);
  std::fill_n(static_cast<char*>(memory.mutable_data()), bytes, '\xff');
  return as_block(std::move(memory), pinned);
}

c10::Stream stream_numbered(int number) {
  return c10::Stream(c10::Stream::UNSAFE, kDevice, number);
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    return allocate_block(bytes, /*pinned=*/false);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
  bool initialized() override {
    return true;
  }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    record_stream(data, stream);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = Tracker::get().allocated_bytes();
    return stats;
  }
  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}
};

struct PinnedAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    return allocate_block(bytes, /*pinned=*/true);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
  bool record_event(void*, void*, c10::Stream) override {
    return true;
  }
  at::HostStats get_stats() override {
    return {};
  }
  void empty_cache() override {}
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override {
    return kType;
  }
  c10::DeviceIndex deviceCount() const noexcept override {
    return 1;
  }
  c10::Device getDevice() const override {
    return kDevice;
  }
  c10::Device exchangeDevice(c10::Device) const override {
    return kDevice;
  }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream getStream(c10::Device) const override {
    return stream_numbered(current_stream());
  }
  c10::Stream getDefaultStream(c10::Device) const override {
    return stream_numbered(0);
  }
  c10::Stream getNewStream(c10::Device, int) const override {
    return new_stream();
  }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override {
    return new_stream();
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_numbered(std::exchange(current_stream(), stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    return Tracker::get().query(Tracker::get().record(stream.id()));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Tracker::get().host_waits(Tracker::get().record(stream.id()), "Stream.synchronize()");
  }
  void synchronizeDevice(c10::DeviceIndex) const override {
    CollectiveQueue::drain_all();
    Tracker::get().host_waits(Tracker::get().all_streams(), "a device-wide synchronize()");
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    record_stream(data, stream);
  }

  void record(
      void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    *event = *event ? *event : new Event;
    *as_event(*event) = {Tracker::get().record(stream.id()), std::chrono::steady_clock::now()};
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) {
      Tracker::get().make_wait(stream.id(), as_event(event)->clock);
    }
  }
  bool queryEvent(void* event) const override {
    return !event || Tracker::get().query(as_event(event)->clock);
  }
  void synchronizeEvent(void* event) const override {
    if (event) {
      Tracker::get().host_waits(as_event(event)->clock, "Event.synchronize()");
    }
  }
  // The host's time, since that is when the work ran.
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(queryEvent(start) && queryEvent(end), "sim: both events must be completed");
    const auto elapsed = as_event(end)->time - as_event(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete as_event(event);
  }

  static Event* as_event(void* event) {
    return static_cast<Event*>(event);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override {
    return true;
  }
  bool isAvailable() const override {
    return true;
  }
  bool hasPrimaryContext(c10::DeviceIndex) const override {
    return true;
  }
  c10::DeviceIndex deviceCount() const override {
    return 1;
  }
  c10::DeviceIndex getCurrentDevice() const override {
    return 0;
  }
  c10::Device getDeviceFromPtr(void*) const override {
    return kDevice;
  }
  bool isPinnedPtr(const void* address) const override {
    return Tracker::get().is_pinned(address);
  }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    return at::getHostAllocator(kType);
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DataPtr data = allocate_block(bytes, /*pinned=*/false);
    std::copy_n(
        static_cast<const char*>(storage.data()), std::min(bytes, storage.nbytes()),
        static_cast<char*>(data.get()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

} // namespace

void register_runtime() {
  c10::impl::DeviceGuardImplRegistrar(kType, new Guard);
  c10::SetAllocator(kType, new DeviceAllocator);
  at::setHostAllocator(kType, new PinnedAllocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

// Like CUDA's, the pool hands its streams out again in turn.
c10::Stream new_stream() {
  static std::atomic<int> made{0};
  return stream_numbered(1 + made++ % (kStreams - 1));
}

c10::DataPtr adopt(c10::Storage memory) {
  return as_block(std::move(memory), /*pinned=*/false);
}

void record_stream(const c10::DataPtr& data, c10::Stream stream) {
  // Like CUDA's allocator, it ignores memory that came by from_blob() or DLPack.
  if (data.get() && data.get_deleter() == free_block) {
    Tracker::get().record_stream(data.get(), stream.id());
  }
}

Span span_of(const at::Tensor& tensor) {
  if (tensor.numel() == 0) {
    return {};
  }
  int64_t last = 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  char* const begin = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  return {begin, begin + (last + 1) * tensor.element_size()};
}

at::Tensor tensor_over(c10::Storage storage, c10::DispatchKey key, const at::Tensor& like) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

c10::Storage host_alias(const c10::Storage& storage) {
  return {
      {},
      storage.nbytes(),
      c10::DataPtr(storage.mutable_data(), at::kCPU),
      c10::GetCPUAllocator(),
      /*resizable=*/true};
}

at::Tensor host_alias(const at::Tensor& tensor) {
  return on_device(tensor)
      ? tensor_over(host_alias(tensor.storage()), c10::DispatchKey::CPU, tensor)
      : tensor;
}

} // namespace sim
