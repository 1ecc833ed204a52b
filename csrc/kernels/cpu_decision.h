// A step's decision on a CPU. kernels/decision_reference.py defines its tensors and its results.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace gradbuf {

// The fields of Evidence, and of AdamSchedule.
using Evidence = std::tuple<at::Tensor, int64_t, at::Tensor, at::Tensor, at::Tensor, at::Tensor>;
using AdamSchedule = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

void cpu_total(const at::Tensor& partials, const at::Tensor& message, int64_t stage);
std::pair<at::Tensor, std::optional<at::Tensor>> cpu_decide(
    const Evidence& evidence, const std::optional<AdamSchedule>& schedule);

} // namespace gradbuf
