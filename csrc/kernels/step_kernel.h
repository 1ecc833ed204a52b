// Tables for the optimizer's kernels, and running them on a CPU.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/cpu_step.h"

namespace gradbuf {

// Returns a table on the tensors' device, and its number of blocks. Each row is
//
//   first block | numel | an address for each column
//
// The tensors of a row must be dense and laid out alike, and those of a column of one dtype. The
// table owns nothing, so the caller keeps them until the kernel is enqueued.
std::pair<at::Tensor, int64_t> step_table(
    const std::vector<std::vector<at::Tensor>>& columns, int64_t block_numel);

// The rows of (gradient, weight, master, exp_avg, exp_avg_sq) that AdamW's kernel cannot take.
std::vector<size_t> unfit_adam_rows(
    const std::vector<std::array<std::optional<at::Tensor>, 5>>& rows);

// As launch() in kernels/norm.py and kernels/adamw.py, for tables with blocks of kStepBlock.
at::Tensor cpu_norm(
    bool portable, const at::Tensor& table, int64_t blocks, const at::Tensor& factor);
void cpu_adamw(
    bool portable,
    const at::Tensor& table,
    int64_t blocks,
    at::ScalarType dtype,
    const at::Tensor& coefficients,
    const at::Tensor& proceed);

} // namespace gradbuf
