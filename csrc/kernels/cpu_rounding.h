// Stochastic rounding to bf16 for the CPU kernels. kernels/rounding_reference.py defines it.
#pragma once

#include <cmath>

#include "kernels/cpu_formats.h"

namespace gradbuf {

// The random bits of one moment of one tensor, in one step.
class Noise {
 public:
  Noise(int64_t step, int64_t key, int64_t first, uint32_t moment) {
    const uint32_t seed = scramble(key + scramble(step));
    stride_ = scramble(seed + 2 * moment);
    origin_ = scramble(seed + 2 * moment + 1) + stride(first);
  }

  // Its upper half is the element's random bits.
  uint32_t counter(int64_t i) const {
    return origin_ + stride(i);
  }
  uint32_t stride(int64_t count) const {
    return static_cast<uint32_t>(count) * stride_;
  }

 private:
  static uint32_t scramble(uint32_t bits) {
    constexpr uint32_t kFactor = 0x7feb352d;
    bits = (bits ^ bits >> 16) * kFactor;
    bits = (bits ^ bits >> 15) * kFactor;
    return bits ^ bits >> 16;
  }

  uint32_t stride_, origin_;
};

inline void store_stochastically(void* to, int64_t i, float value, Noise noise) {
  constexpr float kLargest = 0x1.fep127f;
  const uint32_t added = std::abs(value) < kLargest ? noise.counter(i) >> 16 : 0;
  static_cast<uint16_t*>(to)[i] = (c10::bit_cast<uint32_t>(value) + added) >> 16;
}

#ifdef GRADBUF_AVX2

// The functions below are for speed, and leave what is not finite to their caller.

using Bits8 = uint32_t __attribute__((vector_size(32)));

GRADBUF_AVX2 inline __m256 widen8(const void* bf16, int64_t i) {
  const auto* const at = reinterpret_cast<const __m128i*>(static_cast<const uint16_t*>(bf16) + i);
  // For each lane: two zero bytes, and then the two of its element.
  const Bits8 places = Bits8{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(
      _mm256_broadcastsi128_si256(_mm_loadu_si128(at)), reinterpret_cast<__m256i>(places)));
}

// Sixteen bf16s, in the order that store16() expects.
GRADBUF_AVX2 inline __m256i upper_halves(const Bits8 (&bits)[2]) {
  return _mm256_packus_epi32(
      reinterpret_cast<__m256i>(bits[0] >> 16), reinterpret_cast<__m256i>(bits[1] >> 16));
}

GRADBUF_AVX2 inline void store16(void* bf16, int64_t i, __m256i halves) {
  auto* const at = reinterpret_cast<__m256i*>(static_cast<uint16_t*>(bf16) + i);
  _mm256_storeu_si256(at, _mm256_permute4x64_epi64(halves, 0b11011000));
}

// Goes through a Noise, eight elements at a time.
class Noise8 {
 public:
  GRADBUF_AVX2 Noise8(Noise noise, int64_t begin)
      : counters_(Bits8{0, 1, 2, 3, 4, 5, 6, 7} * noise.stride(1) + noise.counter(begin)),
        stride_(Bits8{} + noise.stride(8)) {}

  // The upper half of the result is the rounded value.
  GRADBUF_AVX2 Bits8 add_to(__m256 value) {
    const Bits8 sum = reinterpret_cast<Bits8>(value) + (counters_ >> 16);
    counters_ += stride_;
    return sum;
  }

 private:
  Bits8 counters_, stride_;
};

#endif

} // namespace gradbuf
