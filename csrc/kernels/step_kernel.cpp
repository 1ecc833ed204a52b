#include "kernels/step_kernel.h"

#include <ATen/ATen.h>
#include <c10/util/bit_cast.h>

#include "kernels/kernel.h"
#include "torch_internals/prefetch.h"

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

// The tensors of a row must be dense and laid out alike.
void add_row(
    StepTable& table,
    int64_t block_numel,
    std::initializer_list<const at::Tensor*> tensors,
    int64_t last_cell) {
  const at::Tensor& first = **tensors.begin();
  TORCH_INTERNAL_ASSERT(first.scalar_type() == at::kFloat && first.is_non_overlapping_and_dense());
  table.cells.push_back(table.blocks);
  table.cells.push_back(first.numel());
  table.blocks += (first.numel() + block_numel - 1) / block_numel;
  for (const at::Tensor* tensor : tensors) {
    table.cells.push_back(reinterpret_cast<int64_t>(tensor->mutable_data_ptr()));
  }
  table.cells.push_back(last_cell);
}

void prefetch_rows_after(size_t row, const AdamColumns& columns) {
  for (const Column& column : columns) {
    TORCH_INTERNAL_ASSERT(column.size() == columns[0].size());
    prefetch_after(row, column);
  }
}

bool is_fit(const AdamColumns& columns, size_t row, at::ScalarType moments) {
  const auto& [grads, weights, masters, averages, squares] = columns;
  const at::Tensor &grad = *grads[row], &weight = *weights[row];
  const auto like_grad = [&grad](const at::Tensor& tensor, at::ScalarType dtype) {
    return tensor.defined() && tensor.scalar_type() == dtype && tensor.device() == grad.device() &&
        same_layout(tensor, grad);
  };
  const at::ScalarType dtype = weight.scalar_type();
  return source_of(dtype) != Source::kNone && like_grad(weight, dtype) &&
      (dtype == at::kFloat ? weight.is_same(*masters[row])
                           : like_grad(*masters[row], at::kFloat)) &&
      like_grad(*averages[row], moments) && like_grad(*squares[row], moments);
}

std::optional<std::array<Noise, 2>> noise_of(const std::optional<Rounding>& rounding, int64_t row) {
  if (!rounding) {
    return std::nullopt;
  }
  const int64_t* const own = rounding->first.const_data_ptr<int64_t>() + 3 * row;
  const auto step = static_cast<int64_t>(rounding->second.const_data_ptr<float>()[own[0]]);
  return std::array{Noise(step, own[1], own[2], 0), Noise(step, own[1], own[2], 1)};
}

} // namespace

StepTable norm_table(const Column& grads, const std::vector<double>& weights, int64_t block_numel) {
  StepTable table;
  table.cells.reserve(4 * grads.size());
  for (size_t i = 0; i < grads.size(); ++i) {
    prefetch_after(i, grads);
    add_row(table, block_numel, {grads[i]}, c10::bit_cast<int64_t>(weights.at(i)));
  }
  return table;
}

std::optional<StepTable> adam_table(
    const AdamColumns& columns, at::ScalarType moments, int64_t block_numel) {
  const auto& [grads, weights, masters, averages, squares] = columns;
  StepTable table;
  table.cells.reserve(8 * grads.size());
  for (size_t i = 0; i < grads.size(); ++i) {
    prefetch_rows_after(i, columns);
    if (!is_fit(columns, i, moments)) {
      return std::nullopt;
    }
    add_row(
        table, block_numel, {grads[i], weights[i], masters[i], averages[i], squares[i]},
        static_cast<int64_t>(source_of(weights[i]->scalar_type())));
  }
  return table;
}

std::vector<size_t> unfit_adam_rows(const AdamColumns& columns, at::ScalarType moments) {
  std::vector<size_t> unfit;
  for (size_t i = 0; i < columns[0].size(); ++i) {
    prefetch_rows_after(i, columns);
    if (!is_fit(columns, i, moments)) {
      unfit.push_back(i);
    }
  }
  return unfit;
}

at::Tensor cpu_norm(
    bool portable, const at::Tensor& table, int64_t blocks, const at::Tensor& scaled_by) {
  const at::Tensor partials = at::empty({blocks, 2}, at::kDouble);
  double* const results = partials.mutable_data_ptr<double>();
  const Isa isa = portable ? Isa::kPortable : best_isa();
  const float by = 1 / scaled_by.item<float>();
  for_each_range(table, blocks, [&](int64_t, StepRow row, int64_t begin, int64_t end) {
    const auto weight = c10::bit_cast<double>(row.cells[3]);
    for (int64_t at = begin; at < end; at += kStepBlock) {
      const BlockNorm sums =
          block_norm(isa, row.address<float>(0) + at, std::min(kStepBlock, end - at), by);
      double* const result = results + 2 * (row.first_block() + at / kStepBlock);
      result[0] = sums.squares * weight;
      result[1] = sums.zeros * weight;
    }
  });
  return partials;
}

void cpu_adamw(
    bool portable,
    const at::Tensor& table,
    int64_t blocks,
    const at::Tensor& coefficients,
    const at::Tensor& proceed,
    const std::optional<Rounding>& rounding) {
  if (*proceed.const_data_ptr<double>() == 0) {
    return;
  }
  const Isa isa = portable ? Isa::kPortable : best_isa();
  const auto* const by_row =
      reinterpret_cast<const AdamCoefficients*>(coefficients.const_data_ptr<float>());
  for_each_range(table, blocks, [&](int64_t index, StepRow row, int64_t begin, int64_t end) {
    const AdamRow tensors{row.address<float>(0), row.address<void>(1), row.address<float>(2),
                          row.address<void>(3),  row.address<void>(4), noise_of(rounding, index)};
    adamw(isa, static_cast<Source>(row.cells[7]), tensors, by_row[index], begin, end);
  });
}

} // namespace gradbuf
