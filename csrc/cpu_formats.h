// Loads, rounds and stores fp32, bf16 and fp16, one or eight at a time, for the CPU kernels.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "cpu_kernel.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define GRADBUF_AVX2 __attribute__((target("avx2,f16c")))
#endif

namespace gradbuf {

inline float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint32_t to_bits(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float widen_half(uint16_t half) {
  const uint32_t magnitude = (half & 0x7fffu) << 13;
  // The product moves the exponent's bias from 15 to 127.
  float value = from_bits(magnitude) * 0x1p112f;
  if (magnitude >= 0x0f800000u) {
    value = from_bits(magnitude | 0x7f800000u);
  } else if (magnitude < 0x00800000u) {
    // As an fp32 subnormal this would be lost under torch.set_flush_denormal(True).
    value = static_cast<float>(half & 0x3ffu) * 0x1p-24f;
  }
  return half & 0x8000u ? -value : value;
}

template <Source source>
float load(const void* src, int64_t i) {
  if constexpr (source == Source::kFloat) {
    return static_cast<const float*>(src)[i];
  } else if constexpr (source == Source::kBFloat16) {
    return from_bits(uint32_t{static_cast<const uint16_t*>(src)[i]} << 16);
  } else if constexpr (source == Source::kHalf) {
    return widen_half(static_cast<const uint16_t*>(src)[i]);
  } else {
    return 0.0f;
  }
}

// Rounds to the source's dtype, ties to even.
template <Source source>
float round_to(float value) {
  const uint32_t bits = to_bits(value);
  if (value != value) {
    return NAN;
  }
  if constexpr (source == Source::kBFloat16) {
    return from_bits((bits + 0x7fffu + ((bits >> 16) & 1u)) & 0xffff0000u);
  } else if constexpr (source == Source::kHalf) {
    if (std::fabs(value) >= 65520.0f) {
      return std::copysign(INFINITY, value);
    }
    if (std::fabs(value) < 0x1p-14f) {
      return std::nearbyint(value * 0x1p24f) * 0x1p-24f;
    }
    return from_bits((bits + 0xfffu + ((bits >> 13) & 1u)) & 0xffffe000u);
  } else {
    return value;
  }
}

// `rounded` is a result of round_to().
template <Source source>
void store(void* to, int64_t i, float rounded) {
  if constexpr (source == Source::kFloat) {
    static_cast<float*>(to)[i] = rounded;
  } else if constexpr (source == Source::kBFloat16) {
    static_cast<uint16_t*>(to)[i] = static_cast<uint16_t>(to_bits(rounded) >> 16);
  } else if constexpr (source == Source::kHalf) {
    const float magnitude = std::fabs(rounded);
    uint32_t bits = (to_bits(magnitude) >> 13) - (112u << 10);
    if (!std::isfinite(magnitude)) {
      bits = std::isnan(magnitude) ? 0x7e00u : 0x7c00u;
    } else if (magnitude < 0x1p-14f) {
      bits = static_cast<uint32_t>(magnitude * 0x1p24f);
    }
    static_cast<uint16_t*>(to)[i] = static_cast<uint16_t>(bits | (std::signbit(rounded) << 15));
  }
}

#ifdef GRADBUF_AVX2

// In elements. The processor's own prefetcher stops at each page boundary.
constexpr int64_t kPrefetch = 512;

// An address past the end is harmless here, but as a pointer it would be undefined.
template <typename Element>
void prefetch(const Element* at) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(at) + kPrefetch * sizeof(Element)));
}

template <Source source>
GRADBUF_AVX2 __m256 load8(const void* src, int64_t i) {
  if constexpr (source == Source::kNone) {
    return _mm256_setzero_ps();
  } else if constexpr (source == Source::kFloat) {
    return _mm256_loadu_ps(static_cast<const float*>(src) + i);
  } else {
    const __m128i narrow =
        _mm_loadu_si128(reinterpret_cast<const __m128i*>(static_cast<const uint16_t*>(src) + i));
    if constexpr (source == Source::kHalf) {
      return _mm256_cvtph_ps(narrow);
    } else {
      return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(narrow), 16));
    }
  }
}

template <Source source>
GRADBUF_AVX2 __m256 round8_to(__m256 value) {
  if constexpr (source == Source::kBFloat16) {
    const __m256i bits = _mm256_castps_si256(value);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i up = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
    const __m256 rounded = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_srli_epi32(up, 16), 16));
    return _mm256_blendv_ps(
        rounded, _mm256_set1_ps(NAN), _mm256_cmp_ps(value, value, _CMP_UNORD_Q));
  } else if constexpr (source == Source::kHalf) {
    return _mm256_cvtph_ps(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  } else {
    return value;
  }
}

template <Source source>
GRADBUF_AVX2 void store8(void* to, int64_t i, __m256 rounded) {
  if constexpr (source == Source::kFloat) {
    _mm256_storeu_ps(static_cast<float*>(to) + i, rounded);
  } else if constexpr (source != Source::kNone) {
    __m128i narrow;
    if constexpr (source == Source::kHalf) {
      narrow = _mm256_cvtps_ph(rounded, _MM_FROUND_TO_NEAREST_INT);
    } else {
      const __m256i bits = _mm256_srli_epi32(_mm256_castps_si256(rounded), 16);
      narrow = _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
    }
    _mm_storeu_si128(reinterpret_cast<__m128i*>(static_cast<uint16_t*>(to) + i), narrow);
  }
}

#endif

} // namespace gradbuf
