// Loads, rounds and stores fp32, bf16 and fp16, one or eight at a time, for the CPU kernels.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <c10/util/bit_cast.h>

#include "kernels/cpu_kernel.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define GRADBUF_AVX2 __attribute__((target("avx2,f16c")))
#endif

namespace gradbuf {

template <Source source>
using Element = std::conditional_t<
    source == Source::kBFloat16,
    c10::BFloat16,
    std::conditional_t<source == Source::kHalf, c10::Half, float>>;

// Calls `run(constant)`, where `constant()` is `source` as a template argument.
template <typename Run>
void with_source(Source source, Run run) {
  switch (source) {
    case Source::kNone:
      return run(std::integral_constant<Source, Source::kNone>());
    case Source::kFloat:
      return run(std::integral_constant<Source, Source::kFloat>());
    case Source::kBFloat16:
      return run(std::integral_constant<Source, Source::kBFloat16>());
    case Source::kHalf:
      return run(std::integral_constant<Source, Source::kHalf>());
  }
}

template <Source source>
float load(const void* src, int64_t i) {
  return source == Source::kNone ? 0.0f : float{static_cast<const Element<source>*>(src)[i]};
}

// Rounds to the source's dtype, ties to even.
template <Source source>
float round_to(float value) {
  return Element<source>(value);
}

template <Source source>
void store(void* to, int64_t i, float value) {
  if constexpr (source != Source::kNone) {
    static_cast<Element<source>*>(to)[i] = value;
  }
}

#ifdef GRADBUF_AVX2

// In elements. The processor's own prefetcher stops at each page boundary.
constexpr int64_t kPrefetch = 512;

// An address past the end is harmless here, but as a pointer it would be undefined.
template <typename Value>
void prefetch(const Value* at) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(at) + kPrefetch * sizeof(Value)));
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
