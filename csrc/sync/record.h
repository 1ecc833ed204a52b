// What a wrapper's last sync did, for report().
#pragma once

#include <chrono>

#include "torch_internals/streams.h"

namespace gradbuf {

// On a GPU it times the stream, and makes the host wait only when it is read.
class Stopwatch {
 public:
  explicit Stopwatch(at::Device device) : device_(device), start_(now()) {}
  void stop() {
    stop_.emplace(now());
  }
  // After stop().
  double milliseconds() const {
    if (device_.is_cpu()) {
      return std::chrono::duration<double, std::milli>(stop_->time - start_.time).count();
    }
    stop_->event->synchronize();
    return start_.event->elapsedTime(*stop_->event);
  }

 private:
  struct Moment {
    std::chrono::steady_clock::time_point time;
    std::optional<c10::Event> event;
  };

  Moment now() const {
    Moment moment{std::chrono::steady_clock::now(), std::nullopt};
    if (!device_.is_cpu()) {
      moment.event.emplace(device_.type(), c10::EventFlag::BACKEND_DEFAULT);
      moment.event->record(current_stream(device_));
    }
    return moment;
  }

  at::Device device_;
  Moment start_;
  std::optional<Moment> stop_;
};

struct BucketRecord {
  size_t position;
  bool launched_early;
  std::optional<size_t> held_by;
};

struct SyncRecord {
  int64_t syncs = 0;
  std::vector<BucketRecord> buckets;
  std::vector<size_t> unused, late;
  int64_t launches = 0, collectives = 0;
  // From the end of backward until the gradients were reduced.
  std::shared_ptr<const Stopwatch> exposed;
};

} // namespace gradbuf
