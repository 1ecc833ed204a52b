#include "cpu_kernel.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define GRADBUF_AVX2 __attribute__((target("avx2,f16c")))
#endif

namespace gradbuf {
namespace {

float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

uint32_t to_bits(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

float widen_half(uint16_t half) {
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

// Rounds to the source's dtype, ties to even. A NaN may come out as a NaN, zero or infinity.
template <Source source>
float round_to(float value) {
  const uint32_t bits = to_bits(value);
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

template <Source source, Op op>
void run_portable(const Row& row, int64_t begin, int64_t end) {
  float* const dst = row.dst;
  const void* const src = row.src;
  const float divisor = row.divisor;
  for (int64_t i = begin; i < end; ++i) {
    const float value = load<source>(src, i);
    if constexpr (op == Op::kOverwrite) {
      dst[i] = value / divisor;
    } else if constexpr (op == Op::kAdd) {
      dst[i] = (dst[i] + value) / divisor;
    } else if constexpr (op == Op::kAddDivided) {
      dst[i] += value / divisor;
    } else {
      const bool unedited = value != 0 && dst[i] == dst[i] && round_to<source>(dst[i]) == value;
      dst[i] = unedited ? dst[i] : value;
    }
  }
}

#ifdef GRADBUF_AVX2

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
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_srli_epi32(up, 16), 16));
  } else if constexpr (source == Source::kHalf) {
    return _mm256_cvtph_ps(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  } else {
    return value;
  }
}

template <Source source, Op op>
GRADBUF_AVX2 void run_avx2(const Row& row, int64_t begin, int64_t end) {
  float* const dst = row.dst;
  const void* const src = row.src;
  const auto misalignment = static_cast<int64_t>(reinterpret_cast<uintptr_t>(dst + begin) % 32);
  int64_t i = std::min(end, begin + (32 - misalignment) % 32 / 4);
  run_portable<source, op>(row, begin, i);

  const __m256 divisor = _mm256_set1_ps(row.divisor);
  const bool streaming = op == Op::kOverwrite && row.streaming;
  for (; i + 8 <= end; i += 8) {
    __m256 value = load8<source>(src, i);
    if constexpr (op == Op::kOverwrite) {
      value = _mm256_div_ps(value, divisor);
    } else if constexpr (op == Op::kAdd) {
      value = _mm256_div_ps(_mm256_add_ps(_mm256_load_ps(dst + i), value), divisor);
    } else if constexpr (op == Op::kAddDivided) {
      value = _mm256_add_ps(_mm256_load_ps(dst + i), _mm256_div_ps(value, divisor));
    } else {
      const __m256 old = _mm256_load_ps(dst + i);
      const __m256 comparable = _mm256_and_ps(
          _mm256_cmp_ps(value, _mm256_setzero_ps(), _CMP_NEQ_OQ),
          _mm256_cmp_ps(old, old, _CMP_ORD_Q));
      const __m256 equal = _mm256_cmp_ps(round8_to<source>(old), value, _CMP_EQ_OQ);
      value = _mm256_blendv_ps(value, old, _mm256_and_ps(comparable, equal));
    }
    if (streaming) {
      _mm256_stream_ps(dst + i, value);
    } else {
      _mm256_store_ps(dst + i, value);
    }
  }
  if (streaming) {
    // Streaming stores are weakly ordered, and Gloo reads the bucket from another thread.
    _mm_sfence();
  }
  run_portable<source, op>(row, i, end);
}

#endif

template <Source source, Op op>
void run_on([[maybe_unused]] Isa isa, const Row& row, int64_t begin, int64_t end) {
#ifdef GRADBUF_AVX2
  if (isa == Isa::kAvx2) {
    return run_avx2<source, op>(row, begin, end);
  }
#endif
  run_portable<source, op>(row, begin, end);
}

template <Source source>
void run_from(Isa isa, const Row& row, int64_t begin, int64_t end) {
  switch (row.op) {
    case Op::kOverwrite:
      return run_on<source, Op::kOverwrite>(isa, row, begin, end);
    case Op::kAdd:
      return run_on<source, Op::kAdd>(isa, row, begin, end);
    case Op::kAddDivided:
      return run_on<source, Op::kAddDivided>(isa, row, begin, end);
    case Op::kMerge:
      return run_on<source, Op::kMerge>(isa, row, begin, end);
  }
}

} // namespace

Isa best_isa() {
#ifdef GRADBUF_AVX2
  // Every processor with AVX2 has F16C.
  if (__builtin_cpu_supports("avx2")) {
    return Isa::kAvx2;
  }
#endif
  return Isa::kPortable;
}

void run_row(Isa isa, const Row& row, int64_t begin, int64_t end) {
  switch (row.source) {
    case Source::kNone:
      return run_from<Source::kNone>(isa, row, begin, end);
    case Source::kFloat:
      return run_from<Source::kFloat>(isa, row, begin, end);
    case Source::kBFloat16:
      return run_from<Source::kBFloat16>(isa, row, begin, end);
    case Source::kHalf:
      return run_from<Source::kHalf>(isa, row, begin, end);
  }
}

} // namespace gradbuf
