#include "kernels/cpu_kernel.h"

#include <algorithm>

#include "kernels/cpu_formats.h"

namespace gradbuf {
namespace {

template <Source source>
float cast_of(float value) {
  const float rounded = round_to<source>(value);
  return rounded == 0 && value != 0 ? -0.0f : rounded;
}

template <Source source, Op op>
float merged(float old, float value) {
  const bool zeroed = op == Op::kMergeZeros ? value == 0 : c10::bit_cast<uint32_t>(value) == 0;
  return !zeroed && round_to<source>(old) == value ? old : value;
}

template <Source source, Op op>
void run_portable(const Row& row, int64_t begin, int64_t end) {
  float* const dst = row.dst;
  void* const src = row.src;
  const float divisor = row.divisor;
  for (int64_t i = begin; i < end; ++i) {
    const float value = op == Op::kCast ? 0 : load<source>(src, i);
    if constexpr (op == Op::kCast) {
      store<source>(src, i, cast_of<source>(dst[i]));
    } else if constexpr (op == Op::kOverwrite) {
      dst[i] = value / divisor;
    } else if constexpr (op == Op::kAdd) {
      dst[i] = (dst[i] + value) / divisor;
    } else if constexpr (op == Op::kAddDivided) {
      dst[i] += value / divisor;
    } else if constexpr (op == Op::kMultiply) {
      dst[i] *= divisor;
    } else if constexpr (op == Op::kMerge || op == Op::kMergeZeros) {
      dst[i] = merged<source, op>(dst[i], value);
    } else {
      dst[i] = (merged<source, op>(dst[i], load<source>(row.copy, i)) + value) / divisor;
      if constexpr (op == Op::kMergeAddCast) {
        store<source>(row.copy, i, cast_of<source>(dst[i]));
      }
    }
  }
}

#ifdef GRADBUF_AVX2

GRADBUF_AVX2 __m256 is_zero(__m256 value) {
  return _mm256_cmp_ps(value, _mm256_setzero_ps(), _CMP_EQ_OQ);
}

template <Source source>
GRADBUF_AVX2 __m256 cast8_of(__m256 value) {
  const __m256 rounded = round8_to<source>(value);
  const __m256 underflowed = _mm256_andnot_ps(is_zero(value), is_zero(rounded));
  return _mm256_blendv_ps(rounded, _mm256_set1_ps(-0.0f), underflowed);
}

template <Source source, Op op>
GRADBUF_AVX2 __m256 merged8(__m256 old, __m256 value) {
  const __m256i bits = _mm256_castps_si256(value);
  const __m256 zeroed = op == Op::kMergeZeros
      ? is_zero(value)
      : _mm256_castsi256_ps(_mm256_cmpeq_epi32(bits, _mm256_setzero_si256()));
  const __m256 equal = _mm256_cmp_ps(round8_to<source>(old), value, _CMP_EQ_OQ);
  return _mm256_blendv_ps(value, old, _mm256_andnot_ps(zeroed, equal));
}

template <Source source, Op op>
GRADBUF_AVX2 void run_avx2(const Row& row, int64_t begin, int64_t end) {
  float* const dst = row.dst;
  void* const src = row.src;
  [[maybe_unused]] void* const copy = row.copy;
  const auto misalignment = static_cast<int64_t>(reinterpret_cast<uintptr_t>(dst + begin) % 32);
  int64_t i = std::min(end, begin + (32 - misalignment) % 32 / 4);
  run_portable<source, op>(row, begin, i);

  const __m256 divisor = _mm256_set1_ps(row.divisor);
  // For a power of two, the product is the quotient to the bit, and several times faster.
  const bool exact = (c10::bit_cast<uint32_t>(row.divisor) & 0x7fffffu) == 0;
  const __m256 reciprocal = _mm256_set1_ps(1 / row.divisor);
  const auto divided = [&](__m256 value) GRADBUF_AVX2 {
    return exact ? _mm256_mul_ps(value, reciprocal) : _mm256_div_ps(value, divisor);
  };
  const bool streaming = op == Op::kOverwrite && row.streaming;
  for (; i + 8 <= end; i += 8) {
    if (!streaming) {
      prefetch(dst + i);
    }
    if constexpr (source != Source::kNone) {
      prefetch(static_cast<const Element<source>*>(src) + i);
    }
    if constexpr (op == Op::kCast) {
      store8<source>(src, i, cast8_of<source>(_mm256_load_ps(dst + i)));
      continue;
    }
    __m256 value = load8<source>(src, i);
    if constexpr (op == Op::kOverwrite) {
      value = divided(value);
    } else if constexpr (op == Op::kAdd) {
      value = divided(_mm256_add_ps(_mm256_load_ps(dst + i), value));
    } else if constexpr (op == Op::kAddDivided) {
      value = _mm256_add_ps(_mm256_load_ps(dst + i), divided(value));
    } else if constexpr (op == Op::kMultiply) {
      value = _mm256_mul_ps(_mm256_load_ps(dst + i), divisor);
    } else if constexpr (op == Op::kMerge || op == Op::kMergeZeros) {
      value = merged8<source, op>(_mm256_load_ps(dst + i), value);
    } else {
      prefetch(static_cast<const Element<source>*>(copy) + i);
      const __m256 old = merged8<source, op>(_mm256_load_ps(dst + i), load8<source>(copy, i));
      value = divided(_mm256_add_ps(old, value));
      if constexpr (op == Op::kMergeAddCast) {
        store8<source>(copy, i, cast8_of<source>(value));
      }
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
    case Op::kMergeZeros:
      return run_on<source, Op::kMergeZeros>(isa, row, begin, end);
    case Op::kMultiply:
      return run_on<Source::kNone, Op::kMultiply>(isa, row, begin, end);
    case Op::kCast:
      return run_on<source, Op::kCast>(isa, row, begin, end);
    case Op::kMergeAdd:
      return run_on<source, Op::kMergeAdd>(isa, row, begin, end);
    case Op::kMergeAddCast:
      return run_on<source, Op::kMergeAddCast>(isa, row, begin, end);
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
  with_source(row.source, [&](auto source) { run_from<source()>(isa, row, begin, end); });
}

} // namespace gradbuf
