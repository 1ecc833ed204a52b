#include "kernels/cpu_decision.h"

#include <ATen/ATen.h>

#include <cmath>

#include "kernels/cpu_step.h"

namespace gradbuf {
namespace decision {
namespace {

// The reference's Message, Rule and Refusal.
enum { kSquares, kZeros, kAborted, kRefused, kTokens };
struct Rules {
  double max_norm, data_ranks, tensor_ranks, minimum, growth, backoff, interval, hysteresis;
};
enum { kRaised = 1, kPartsDiffer, kNeverScaled };

struct Scale {
  double scale, clean_steps, credits;
};
struct Outcome {
  Scale next;
  double skips, skips_in_a_row, refused, proceed, overflowed, zeros, norm, factor;
};
struct AdamGroup {
  double lr, beta1, beta2, eps, weight_decay, sign;
};

template <typename Record, typename Number = double>
Record* records(const at::Tensor& tensor) {
  TORCH_INTERNAL_ASSERT(
      tensor.is_cpu() && tensor.is_contiguous() && tensor.nbytes() % sizeof(Record) == 0);
  return reinterpret_cast<Record*>(tensor.mutable_data_ptr<Number>());
}

double refusal(const double* message, c10::ArrayRef<double> parts) {
  for (size_t at = 2; at < parts.size(); at += 3) {
    if (parts[at] * parts[at + 2] != parts[at + 1] * parts[at + 1]) {
      return kPartsDiffer;
    }
  }
  if (!parts.empty() && parts[0] > 0 && parts[1] == 0) {
    return kNeverScaled;
  }
  return message[kRefused] != 0 ? kRaised : 0;
}

Scale next_scale(Scale now, const Rules& rules, bool overflowed, bool proceed) {
  Scale next{now.scale, overflowed ? 0 : now.clean_steps + proceed, now.credits - overflowed};
  if (overflowed && next.credits <= 0) {
    next.scale = std::max(now.scale * rules.backoff, rules.minimum);
  }
  if (next.clean_steps < rules.interval) {
    return next;
  }
  const double grown = now.scale * rules.growth;
  return {grown <= std::numeric_limits<float>::max() ? grown : next.scale, 0, rules.hysteresis};
}

AdamCoefficients coefficients_of(const AdamGroup& group, double steps, double factor) {
  const auto fp32 = [](double value) { return static_cast<float>(value); };
  return {
      fp32(group.sign * factor),
      fp32(1 - group.lr * group.weight_decay),
      fp32(1 - group.beta1),
      fp32(group.beta2),
      fp32(1 - group.beta2),
      fp32(group.lr / (1 - std::pow(group.beta1, steps))),
      fp32(1 / std::sqrt(1 - std::pow(group.beta2, steps))),
      fp32(group.eps)};
}

at::Tensor advance(const AdamSchedule& schedule, bool proceed, double factor) {
  struct Key {
    int64_t group, position;
  };
  const auto& [settings, table, counts] = schedule;
  const auto* const groups = records<const AdamGroup>(settings);
  const auto* const keys = records<const Key, int64_t>(table);
  float* const steps = records<float, float>(counts);
  const int64_t rows = table.size(0);
  const at::Tensor result = counts.new_empty({rows, sizeof(AdamCoefficients) / sizeof(float)});
  auto* const by_row = records<AdamCoefficients, float>(result);
  for (int64_t row = 0; row < rows; ++row) {
    const float count = steps[keys[row].position] += proceed;
    const bool as_before =
        row > 0 && keys[row].group == keys[row - 1].group && count == steps[keys[row - 1].position];
    by_row[row] =
        as_before ? by_row[row - 1] : coefficients_of(groups[keys[row].group], count, factor);
  }
  return result;
}

} // namespace
} // namespace decision

void cpu_total(const at::Tensor& partials, const at::Tensor& message, int64_t stage) {
  using namespace decision;
  const double* const pairs = records<const double>(partials);
  double squares = 0, zeros = 0;
  for (int64_t at = 0, end = partials.numel(); at < end; at += 2) {
    squares += pairs[at];
    zeros += pairs[at + 1];
  }
  double* const cells = records<double>(message);
  cells[kSquares] = squares;
  cells[kZeros] = zeros;
  if (const double count = cells[kTokens + stage]; count < 0 || !std::isfinite(count)) {
    cells[kRefused] = 1;
  }
}

std::pair<at::Tensor, std::optional<at::Tensor>> cpu_decide(
    const Evidence& evidence, const std::optional<AdamSchedule>& schedule) {
  using namespace decision;
  const auto& [summed, stages, settings, scaled_by, scale_state, skip_counts] = evidence;
  const double* const message = records<const double>(summed);
  const double *const counts = message + kTokens, *const parts = counts + stages;
  const double* const skips = records<const double>(skip_counts);
  const Rules& rules = *records<const Rules>(settings);

  const double refused = refusal(message, {parts, message + summed.numel()});
  const double tokens = *std::max_element(counts, parts) / rules.tensor_ranks;
  const double by_tokens = tokens > 0 ? rules.data_ranks / tokens : 1;
  const auto norm = static_cast<float>(std::sqrt(message[kSquares]) * by_tokens);
  const float clipped = std::min(1 / (norm + 1e-6f) * static_cast<float>(rules.max_norm), 1.f);
  const auto factor = static_cast<float>(by_tokens * (1 / scaled_by.item<float>()) * clipped);
  const bool whole = message[kAborted] + refused == 0;
  const bool proceed = whole && std::isfinite(norm), overflowed = whole && !proceed;

  const at::Tensor outcome = summed.new_empty({sizeof(Outcome) / sizeof(double)});
  *records<Outcome>(outcome) = {
      next_scale(*records<const Scale>(scale_state), rules, overflowed, proceed),
      skips[0] + overflowed,
      proceed ? 0 : skips[1] + overflowed,
      refused,
      static_cast<double>(proceed),
      static_cast<double>(overflowed),
      message[kZeros],
      norm,
      factor};
  return {outcome, schedule ? std::optional(advance(*schedule, proceed, factor)) : std::nullopt};
}

} // namespace gradbuf
