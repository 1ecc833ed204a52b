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
      const uint32_t noise = scramble(row.noise->counter(i));
      static_cast<uint16_t*>(row.exp_avg)[i] = round_stochastically(average, noise & 0xffff);
      static_cast<uint16_t*>(row.exp_avg_sq)[i] = round_stochastically(square, noise >> 16);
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

template <Source dtype, Source moments>
GRADBUF_AVX2 void adamw_avx2(AdamRow row, AdamCoefficients c, int64_t begin, int64_t end) {
  using Moment = std::conditional_t<moments == Source::kFloat, float, uint16_t>;
  auto* const averages = static_cast<Moment*>(row.exp_avg);
  auto* const squares = static_cast<Moment*>(row.exp_avg_sq);
  [[maybe_unused]] Bits8 counters = row.noise ? counters8(*row.noise, begin) : Bits8{};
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
    const __m256 old = load8<moments>(averages, i);
    const __m256 average = old + (grad - old) * c.one_minus_beta1;
    const __m256 square = load8<moments>(squares, i) * c.beta2 + grad * c.one_minus_beta2 * grad;
    master =
        master * c.decay - average * c.step_size / (_mm256_sqrt_ps(square) * c.root_factor + c.eps);
    if constexpr (moments == Source::kFloat) {
      _mm256_storeu_ps(averages + i, average);
      _mm256_storeu_ps(squares + i, square);
    } else {
      const Bits8 noise = scramble8(counters);
      counters += Noise::stride(8);
      store8_both(
          averages + i, round8_stochastically(average, noise & 0xffff), squares + i,
          round8_stochastically(square, noise >> 16));
    }
    if constexpr (dtype != Source::kFloat) {
      _mm256_storeu_ps(row.master + i, master);
    }
    store8<dtype>(row.weight, i, round8_to<dtype>(master));
  }
  adamw_portable<dtype, moments>(row, c, i, end);
}

#endif

template <Source dtype, Source moments>
void adamw_with(
    [[maybe_unused]] Isa isa, AdamRow row, AdamCoefficients c, int64_t begin, int64_t end) {
#ifdef GRADBUF_AVX2
  if (isa == Isa::kAvx2) {
    return adamw_avx2<dtype, moments>(row, c, begin, end);
  }
#endif
  adamw_portable<dtype, moments>(row, c, begin, end);
}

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
    if (row.noise) {
      adamw_with<source(), Source::kBFloat16>(isa, row, c, begin, end);
    } else {
      adamw_with<source(), Source::kFloat>(isa, row, c, begin, end);
    }
  });
}

} // namespace gradbuf
