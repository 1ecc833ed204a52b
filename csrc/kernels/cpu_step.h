// The optimizer's kernels on raw memory. kernels/step_reference.py defines their results.
#pragma once

#include <array>
#include <optional>

#include "kernels/cpu_rounding.h"

namespace gradbuf {

// Norms are summed by blocks of this size, so they do not depend on the number of threads.
constexpr int64_t kStepBlock = 4096;

struct BlockNorm {
  float squares, zeros;
};

// Of `grad * factor`. Both instruction sets add in the same order.
BlockNorm block_norm(Isa isa, const float* grad, int64_t numel, float factor);

// In the order of gradbuf.kernels.step_reference.Coefficients.
struct AdamCoefficients {
  float grad_factor, decay, one_minus_beta1, beta2, one_minus_beta2, step_size, root_factor, eps;
};

// An fp32 weight is its own master, and `master` is not used.
struct AdamRow {
  const float* grad;
  void* weight;
  float* master;
  void *exp_avg, *exp_avg_sq;
  // If given, the moments are bf16 and each is rounded with its own. If not, they are fp32.
  std::optional<std::array<Noise, 2>> noise;
};

// Updates the row's elements [begin, end).
void adamw(Isa isa, Source dtype, AdamRow row, AdamCoefficients c, int64_t begin, int64_t end);

} // namespace gradbuf
