// Vector clocks, which say whether one piece of device work is ordered after another.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace sim {

constexpr int kStreams = 64;

// The `tick`-th piece of work on a stream.
struct Moment {
  int stream;
  uint32_t tick;
};

// For each stream, how much of its work is known to be over.
class Clock {
 public:
  Moment advance(int stream) {
    return {stream, ++ticks_[stream]};
  }
  Moment last(int stream) const {
    return {stream, ticks_[stream]};
  }
  void join(const Clock& other) {
    for (int stream = 0; stream < kStreams; ++stream) {
      ticks_[stream] = std::max(ticks_[stream], other.ticks_[stream]);
    }
  }
  bool covers(Moment moment) const {
    return moment.tick <= ticks_[moment.stream];
  }
  bool covers(const Clock& other) const {
    return std::equal(ticks_.begin(), ticks_.end(), other.ticks_.begin(), std::greater_equal<>());
  }

 private:
  std::array<uint32_t, kStreams> ticks_{};
};

} // namespace sim
