// Stochastic rounding to bf16, one or eight at a time. kernels/rounding_reference.py defines it.
#pragma once

#include <cmath>

#include "kernels/cpu_formats.h"

namespace gradbuf {

constexpr uint32_t kNoiseStride = 0x61c88647, kNoiseFactor = 0x7feb352d;
constexpr float kLargestBFloat16 = 0x1.fep127f;

inline uint32_t scramble(uint32_t bits) {
  bits = (bits ^ bits >> 16) * kNoiseFactor;
  return (bits ^ bits >> 15) * kNoiseFactor;
}

// One tensor's in one step. Element i has the random bits scramble(counter(i)).
class Noise {
 public:
  Noise(int64_t step, int64_t key, int64_t first)
      : origin_(scramble(scramble(key + stride(step))) + stride(first)) {}

  uint32_t counter(int64_t i) const {
    return origin_ + stride(i);
  }
  static uint32_t stride(int64_t count) {
    return static_cast<uint32_t>(count) * kNoiseStride;
  }

 private:
  uint32_t origin_;
};

// `noise` has 16 bits. Returns those of the bf16.
inline uint16_t round_stochastically(float value, uint32_t noise) {
  return (c10::bit_cast<uint32_t>(value) + (std::abs(value) < kLargestBFloat16 ? noise : 0)) >> 16;
}

#ifdef GRADBUF_AVX2

using Bits8 = uint32_t __attribute__((vector_size(32)));

GRADBUF_AVX2 inline Bits8 counters8(Noise noise, int64_t i) {
  return Bits8{0, 1, 2, 3, 4, 5, 6, 7} * kNoiseStride + noise.counter(i);
}

GRADBUF_AVX2 inline Bits8 scramble8(Bits8 bits) {
  bits = (bits ^ bits >> 16) * kNoiseFactor;
  return (bits ^ bits >> 15) * kNoiseFactor;
}

GRADBUF_AVX2 inline __m256i round8_stochastically(__m256 value, Bits8 noise) {
  const auto bits = reinterpret_cast<Bits8>(value);
  const auto has_room = reinterpret_cast<__m256>(bits & 0x7fffffff) < kLargestBFloat16;
  return reinterpret_cast<__m256i>((bits + (noise & reinterpret_cast<Bits8>(has_room))) >> 16);
}

// Stores two results of round8_stochastically(), which are packed together.
GRADBUF_AVX2 inline void store8_both(
    uint16_t* first_to, __m256i first, uint16_t* second_to, __m256i second) {
  const __m256i both = _mm256_permute4x64_epi64(_mm256_packus_epi32(first, second), 0b11011000);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(first_to), _mm256_castsi256_si128(both));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(second_to), _mm256_extracti128_si256(both, 1));
}

#endif

} // namespace gradbuf
