#include "kernels/step_kernel.h"

#include <ATen/ATen.h>

#include "kernels/kernel.h"

namespace gradbuf {
namespace {

// Below this, waking a second thread costs more than it saves.
constexpr int64_t kParallelBlocks = 8;

struct StepRow {
  const int64_t* cells;

  int64_t first_block() const {
    return cells[0];
  }
  int64_t numel() const {
    return cells[1];
  }
  template <typename Element>
  Element* address(int column) const {
    return reinterpret_cast<Element*>(cells[2 + column]);
  }
};

// Calls run(index, row, begin, end) for ranges of elements that start at a block, on torch's
// threads.
template <typename Run>
void for_each_range(const at::Tensor& table, int64_t blocks, Run run) {
  const int64_t* const cells = table.const_data_ptr<int64_t>();
  const int64_t rows = table.size(0), columns = table.size(1);
  run_on_torch_threads(
      at::empty({blocks}, at::kByte), kParallelBlocks, [&](int64_t first, int64_t last) {
        for (int64_t index = 0; index < rows; ++index) {
          const StepRow row{cells + index * columns};
          const int64_t begin = std::max<int64_t>(first - row.first_block(), 0) * kStepBlock;
          const int64_t end = std::min((last - row.first_block()) * kStepBlock, row.numel());
          if (begin < end) {
            run(index, row, begin, end);
          }
        }
      });
}

} // namespace

std::pair<at::Tensor, int64_t> step_table(
    const std::vector<std::vector<at::Tensor>>& columns, int64_t block_numel) {
  const std::vector<at::Tensor>& leaders = columns.at(0);
  const at::Device device = leaders.at(0).device();
  const at::Tensor table = new_table(leaders.size(), 2 + columns.size(), device);
  int64_t* cell = table.mutable_data_ptr<int64_t>();
  int64_t blocks = 0;
  for (size_t row = 0; row < leaders.size(); ++row) {
    const int64_t numel = leaders[row].numel();
    *cell++ = blocks;
    *cell++ = numel;
    blocks += (numel + block_numel - 1) / block_numel;
    for (const std::vector<at::Tensor>& column : columns) {
      const at::Tensor& tensor = column.at(row);
      TORCH_INTERNAL_ASSERT(
          tensor.device() == device && tensor.scalar_type() == column[0].scalar_type() &&
          tensor.is_non_overlapping_and_dense() && same_layout(tensor, leaders[row]));
      *cell++ = reinterpret_cast<int64_t>(tensor.mutable_data_ptr());
    }
  }
  return {table.to(device, at::kLong, /*non_blocking=*/true), blocks};
}

std::vector<size_t> unfit_adam_rows(
    const std::vector<std::array<std::optional<at::Tensor>, 5>>& rows) {
  std::vector<size_t> unfit;
  for (size_t i = 0; i < rows.size(); ++i) {
    const auto& row = rows[i];
    bool fit = true;
    for (size_t column = 1; column < row.size() && fit; ++column) {
      const Source dtype = row[column] ? source_of(row[column]->scalar_type()) : Source::kNone;
      fit = (column == 1 ? dtype != Source::kNone : dtype == Source::kFloat) &&
          row[column]->device() == row[0]->device() && same_layout(*row[column], *row[0]);
    }
    if (!fit || (row[1]->scalar_type() == at::kFloat && !row[1]->is_same(*row[2]))) {
      unfit.push_back(i);
    }
  }
  return unfit;
}

at::Tensor cpu_norm(
    bool portable, const at::Tensor& table, int64_t blocks, const at::Tensor& factor) {
  const at::Tensor partials = at::empty({blocks, 2}, at::kFloat);
  auto* const results = static_cast<BlockNorm*>(partials.mutable_data_ptr());
  const Isa isa = portable ? Isa::kPortable : best_isa();
  const float by = *factor.const_data_ptr<float>();
  for_each_range(table, blocks, [&](int64_t, StepRow row, int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; at += kStepBlock) {
      results[row.first_block() + at / kStepBlock] =
          block_norm(isa, row.address<float>(0) + at, std::min(kStepBlock, end - at), by);
    }
  });
  return partials;
}

void cpu_adamw(
    bool portable,
    const at::Tensor& table,
    int64_t blocks,
    at::ScalarType dtype,
    const at::Tensor& coefficients,
    const at::Tensor& proceed) {
  if (*proceed.const_data_ptr<float>() == 0) {
    return;
  }
  const Isa isa = portable ? Isa::kPortable : best_isa();
  const auto* const by_row =
      reinterpret_cast<const AdamCoefficients*>(coefficients.const_data_ptr<float>());
  for_each_range(table, blocks, [&](int64_t index, StepRow row, int64_t begin, int64_t end) {
    const AdamRow tensors{
        row.address<float>(0), row.address<void>(1), row.address<float>(2), row.address<float>(3),
        row.address<float>(4)};
    adamw(isa, source_of(dtype), tensors, by_row[index], begin, end);
  });
}

} // namespace gradbuf
