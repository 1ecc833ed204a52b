// Tables for the optimizer's kernels, and running them on a CPU.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/cpu_step.h"

namespace gradbuf {

// Rows of int64, each with: first block | numel | addresses | one more cell. It owns nothing, so
// the caller keeps the tensors until the kernel is enqueued.
struct StepTable {
  std::vector<int64_t> cells;
  int64_t blocks = 0;
};

using Column = std::vector<const at::Tensor*>;
// The gradients, weights, masters, exp_avgs and exp_avg_sqs.
using AdamColumns = std::array<Column, 5>;
// The keys and the steps of gradbuf.kernels.rounding_reference.Rounding.
using Rounding = std::pair<at::Tensor, at::Tensor>;

// For kernels/norm.py and kernels/adamw.py.
StepTable norm_table(const Column& grads, const std::vector<double>& weights, int64_t block_numel);
// Nothing if a row is unfit.
std::optional<StepTable> adam_table(
    const AdamColumns& columns, at::ScalarType moments, int64_t block_numel);

// The rows that the kernels cannot take, such as those with an undefined tensor.
std::vector<size_t> unfit_adam_rows(const AdamColumns& columns, at::ScalarType moments);

// As launch() in kernels/norm.py and kernels/adamw.py, for tables with blocks of kStepBlock.
at::Tensor cpu_norm(
    bool portable, const at::Tensor& table, int64_t blocks, const at::Tensor& scaled_by);
void cpu_adamw(
    bool portable,
    const at::Tensor& table,
    int64_t blocks,
    const at::Tensor& coefficients,
    const at::Tensor& proceed,
    const std::optional<Rounding>& rounding);

} // namespace gradbuf
