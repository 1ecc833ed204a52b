#include "kernels/cpu_step.h"

#include "kernels/cpu_formats.h"

namespace gradbuf {
namespace {

// Enough independent sums to hide the latency of an addition.
constexpr int kLanes = 32;

// Adds up the lanes, and then the elements that did not fill a set of them.
BlockNorm finish_norm(
    const float* lanes, int32_t zeros, const float* rest, int64_t numel, float factor) {
  float squares = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    squares += lanes[lane];
  }
  for (int64_t i = 0; i < numel; ++i) {
    const float value = rest[i] * factor;
    squares += value * value;
    zeros += rest[i] == 0;
  }
  return {squares, static_cast<float>(zeros)};
}

BlockNorm norm_portable(const float* grad, int64_t numel, float factor) {
  float squares[kLanes] = {};
  int32_t zeros = 0;
  int64_t i = 0;
  for (; i + kLanes <= numel; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const float value = grad[i + lane] * factor;
      squares[lane] += value * value;
      zeros += grad[i + lane] == 0;
    }
  }
  return finish_norm(squares, zeros, grad + i, numel - i, factor);
}

template <Source dtype, Source moments>
void adamw_portable(AdamRow row, AdamCoefficients c, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) {
    float master = load<dtype>(row.weight, i);
    if constexpr (dtype != Source::kFloat) {
      master = round_to<dtype>(row.master[i]) == master ? row.master[i] : master;
    }
    const float grad = row.grad[i] * c.grad_factor;
    const float old = load<moments>(row.exp_avg, i);
    const float average = old + (grad - old) * c.one_minus_beta1;
    const float square =
        load<moments>(row.exp_avg_sq, i) * c.beta2 + grad * c.one_minus_beta2 * grad;
    master = master * c.decay - average * c.step_size / (std::sqrt(square) * c.root_factor + c.eps);
    if constexpr (moments == Source::kFloat) {
      store<moments>(row.exp_avg, i, average);
      store<moments>(row.exp_avg_sq, i, square);
    } else {
      store_stochastically(row.exp_avg, i, average, (*row.noise)[0]);
      store_stochastically(row.exp_avg_sq, i, square, (*row.noise)[1]);
    }
    if constexpr (dtype != Source::kFloat) {
      row.master[i] = master;
    }
    store<dtype>(row.weight, i, master);
  }
}

#ifdef GRADBUF_AVX2

GRADBUF_AVX2 BlockNorm norm_avx2(const float* grad, int64_t numel, float factor) {
  __m256 squares[kLanes / 8] = {};
  __v8si zeros = {};
  int64_t i = 0;
  for (; i + kLanes <= numel; i += kLanes) {
    prefetch(grad + i);
    prefetch(grad + i + 16);
#pragma GCC unroll 4
    for (int part = 0; part < kLanes / 8; ++part) {
      const __m256 values = _mm256_loadu_ps(grad + i + 8 * part);
      const __m256 scaled = values * factor;
      squares[part] += scaled * scaled;
      zeros -= values == 0;
    }
  }
  float lanes[kLanes];
  int32_t count = 0;
  for (int part = 0; part < kLanes / 8; ++part) {
    _mm256_storeu_ps(lanes + 8 * part, squares[part]);
    count += zeros[2 * part] + zeros[2 * part + 1];
  }
  return finish_norm(lanes, count, grad + i, numel - i, factor);
}

template <Source dtype>
GRADBUF_AVX2 void adamw_avx2(AdamRow row, AdamCoefficients c, int64_t begin, int64_t end) {
  float* const averages = static_cast<float*>(row.exp_avg);
  float* const squares = static_cast<float*>(row.exp_avg_sq);
  int64_t i = begin;
  for (; i + 8 <= end; i += 8) {
    prefetch(row.grad + i);
    prefetch(averages + i);
    prefetch(squares + i);
    prefetch(row.master + i);
    __m256 master = load8<dtype>(row.weight, i);
    if constexpr (dtype != Source::kFloat) {
      prefetch(static_cast<const uint16_t*>(row.weight) + i);
      const __m256 kept = _mm256_loadu_ps(row.master + i);
      const __m256 unedited = _mm256_cmp_ps(round8_to<dtype>(kept), master, _CMP_EQ_OQ);
      master = _mm256_blendv_ps(master, kept, unedited);
    }
    const __m256 grad = _mm256_loadu_ps(row.grad + i) * c.grad_factor;
    const __m256 old = _mm256_loadu_ps(averages + i);
    const __m256 average = old + (grad - old) * c.one_minus_beta1;
    const __m256 square = _mm256_loadu_ps(squares + i) * c.beta2 + grad * c.one_minus_beta2 * grad;
    master =
        master * c.decay - average * c.step_size / (_mm256_sqrt_ps(square) * c.root_factor + c.eps);
    _mm256_storeu_ps(averages + i, average);
    _mm256_storeu_ps(squares + i, square);
    if constexpr (dtype != Source::kFloat) {
      _mm256_storeu_ps(row.master + i, master);
    }
    store8<dtype>(row.weight, i, round8_to<dtype>(master));
  }
  adamw_portable<dtype, Source::kFloat>(row, c, i, end);
}

template <Source dtype>
GRADBUF_AVX2 __m256 master8(const AdamRow& row, int64_t i) {
  const __m256 weight = load8<dtype>(row.weight, i);
  if constexpr (dtype == Source::kFloat) {
    return weight;
  }
  const __m256 kept = _mm256_loadu_ps(row.master + i);
  return _mm256_blendv_ps(weight, kept, _mm256_cmp_ps(round8_to<dtype>(kept), weight, _CMP_EQ_OQ));
}

// Whether sixteen masters are all less than half a step from their bf16 weights, and so unedited.
// A master that is NaN may pass.
GRADBUF_AVX2 inline bool are_near(const AdamRow& row, int64_t i) {
  __m256i distances = _mm256_setzero_si256();
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
    distances |= _mm256_abs_epi32(_mm256_sub_epi32(
        _mm256_castps_si256(_mm256_loadu_ps(row.master + i + 8 * half)),
        _mm256_castps_si256(widen8(row.weight, i + 8 * half))));
  }
  return _mm256_testz_si256(distances, _mm256_set1_epi32(~0x7fff));
}

// Arithmetic limits this loop, not memory. So it computes as if everything were finite, and stops
// before it stores sixteen elements for which that is not so. Returns where it stopped.
template <Source dtype>
GRADBUF_AVX2 int64_t adamw_while_finite(AdamRow row, AdamCoefficients c, int64_t i, int64_t end) {
  Noise8 for_averages((*row.noise)[0], i), for_squares((*row.noise)[1], i);
  for (; i + 16 <= end; i += 16) {
    prefetch(row.grad + i);
    prefetch(static_cast<const uint16_t*>(row.exp_avg) + i);
    prefetch(static_cast<const uint16_t*>(row.exp_avg_sq) + i);
    prefetch(row.master + i);
    if constexpr (dtype != Source::kFloat) {
      prefetch(static_cast<const uint16_t*>(row.weight) + i);
    }
    __m256 masters[2] = {_mm256_loadu_ps(row.master + i), _mm256_loadu_ps(row.master + i + 8)};
    if (dtype != Source::kBFloat16 || __builtin_expect(!are_near(row, i), false)) {
      masters[0] = master8<dtype>(row, i);
      masters[1] = master8<dtype>(row, i + 8);
    }
    Bits8 noisy_averages[2], noisy_squares[2];
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const int64_t at = i + 8 * half;
      const __m256 grad = _mm256_loadu_ps(row.grad + at) * c.grad_factor;
      const __m256 old = widen8(row.exp_avg, at);
      const __m256 average = old + (grad - old) * c.one_minus_beta1;
      const __m256 square = widen8(row.exp_avg_sq, at) * c.beta2 + grad * c.one_minus_beta2 * grad;
      masters[half] = masters[half] * c.decay -
          average * c.step_size / (_mm256_sqrt_ps(square) * c.root_factor + c.eps);
      noisy_averages[half] = for_averages.add_to(average);
      noisy_squares[half] = for_squares.add_to(square);
    }
    const __m256i averages = upper_halves(noisy_averages), squares = upper_halves(noisy_squares);
    // A moment that is NaN, or a negative square, shows in the master.
    const __m256 not_numbers = _mm256_cmp_ps(masters[0], masters[1], _CMP_UNORD_Q);
    const __m256i sizes = _mm256_max_epi16(averages & _mm256_set1_epi16(0x7fff), squares);
    const __m256i infinite = _mm256_cmpgt_epi16(sizes, _mm256_set1_epi16(0x7f7f));
    if (_mm256_movemask_epi8(infinite | _mm256_castps_si256(not_numbers))) {
      break;
    }
    store16(row.exp_avg, i, averages);
    store16(row.exp_avg_sq, i, squares);
    Bits8 nearest[2];
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const int64_t at = i + 8 * half;
      if constexpr (dtype != Source::kFloat) {
        _mm256_storeu_ps(row.master + at, masters[half]);
      }
      if constexpr (dtype == Source::kBFloat16) {
        const auto bits = reinterpret_cast<Bits8>(masters[half]);
        nearest[half] = bits + 0x7fff + (bits >> 16 & 1);
      } else {
        store8<dtype>(row.weight, at, masters[half]);
      }
    }
    if constexpr (dtype == Source::kBFloat16) {
      store16(row.weight, i, upper_halves(nearest));
    }
  }
  return i;
}

template <Source dtype>
void adamw_avx2_rounding(AdamRow row, AdamCoefficients c, int64_t begin, int64_t end) {
  while (begin < end) {
    const int64_t stop = adamw_while_finite<dtype>(row, c, begin, end);
    begin = std::min(stop + 16, end);
    adamw_portable<dtype, Source::kBFloat16>(row, c, stop, begin);
  }
}

#endif

} // namespace

BlockNorm block_norm([[maybe_unused]] Isa isa, const float* grad, int64_t numel, float factor) {
#ifdef GRADBUF_AVX2
  if (isa == Isa::kAvx2) {
    return norm_avx2(grad, numel, factor);
  }
#endif
  return norm_portable(grad, numel, factor);
}

void adamw(Isa isa, Source dtype, AdamRow row, AdamCoefficients c, int64_t begin, int64_t end) {
  with_source(dtype, [&](auto source) {
#ifdef GRADBUF_AVX2
    if (isa == Isa::kAvx2) {
      return row.noise ? adamw_avx2_rounding<source()>(row, c, begin, end)
                       : adamw_avx2<source()>(row, c, begin, end);
    }
#endif
    return row.noise ? adamw_portable<source(), Source::kBFloat16>(row, c, begin, end)
                     : adamw_portable<source(), Source::kFloat>(row, c, begin, end);
  });
}

} // namespace gradbuf
