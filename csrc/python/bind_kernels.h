// Binds the kernels.
#pragma once

#include "kernels/cpu_decision.h"
#include "kernels/kernel.h"
#include "kernels/step_kernel.h"
#include "python/callbacks.h"
#include "torch_internals/python_tensors.h"

namespace gradbuf {

using PlainRow = std::tuple<at::Tensor, std::optional<at::Tensor>, int64_t, int64_t>;
using RowWithCopy = std::tuple<at::Tensor, at::Tensor, int64_t, int64_t, at::Tensor>;

inline Write write_of(const PlainRow& row) {
  const auto& [dst, src, op, divisor] = row;
  TORCH_INTERNAL_ASSERT(static_cast<Op>(op) < Op::kMergeAdd);
  return {dst, src ? conform(*src, dst) : at::Tensor(), static_cast<Op>(op), divisor};
}

inline Write write_of(const RowWithCopy& row) {
  const auto& [dst, src, op, divisor, copy] = row;
  TORCH_INTERNAL_ASSERT(fits(src, dst) && fits(copy, dst) && copy.dtype() == src.dtype());
  return {dst, src, static_cast<Op>(op), divisor, copy};
}

inline void bind_kernels(py::module_& module) {
  py::class_<Kernel, std::shared_ptr<Kernel>>(module, "Kernel")
      .def(
          "run",
          [](Kernel& kernel, const std::vector<std::variant<PlainRow, RowWithCopy>>& rows) {
            std::vector<Write> writes;
            for (const auto& row : rows) {
              writes.push_back(std::visit([](const auto& r) { return write_of(r); }, row));
            }
            return kernel.run(writes);
          },
          WithoutGil());
  module.def("prefer_huge_pages", &prefer_huge_pages);
  module.def("has_avx2", [] { return best_isa() == Isa::kAvx2; });
  module.def("cpu_kernel", [](bool portable) -> std::shared_ptr<Kernel> {
    return std::make_shared<CpuKernel>(portable ? Isa::kPortable : best_isa());
  });
  module.def("table_kernel", [](py::object launch, int64_t block) -> std::shared_ptr<Kernel> {
    return std::make_shared<TableKernel>(
        [launch = PythonObject(launch)](const at::Tensor& table, int64_t blocks, auto source) {
          launch.call("__call__", table, blocks, source);
        },
        block);
  });
  module.def("reference_kernel", [](py::object apply) -> std::shared_ptr<Kernel> {
    return std::make_shared<ReferenceKernel>([apply = PythonObject(apply)](const Write& write) {
      apply.call(
          "__call__", write.dst, write.src, static_cast<int64_t>(write.op), write.divisor,
          write.copy);
    });
  });
}

inline std::pair<py::bytes, int64_t> in_bytes(const StepTable& table) {
  const auto* const first = reinterpret_cast<const char*>(table.cells.data());
  return {py::bytes(first, table.cells.size() * sizeof(int64_t)), table.blocks};
}

inline AdamColumns borrow_columns(const py::tuple& lists) {
  AdamColumns columns;
  for (size_t i = 0; i < columns.size(); ++i) {
    columns[i] = borrow_tensors(lists[i]);
  }
  return columns;
}

inline void bind_step_kernels(py::module_& module) {
  module.def("norm_table", [](py::handle grads, const std::vector<double>& weights, int64_t block) {
    return in_bytes(norm_table(borrow_tensors(grads), weights, block));
  });
  module.def("adam_table", [](const py::tuple& columns, at::ScalarType moments, int64_t block) {
    const std::optional<StepTable> table = adam_table(borrow_columns(columns), moments, block);
    return table ? std::optional(in_bytes(*table)) : std::nullopt;
  });
  module.def("unfit_adam_rows", [](const py::tuple& columns, at::ScalarType moments) {
    return unfit_adam_rows(borrow_columns(columns), moments);
  });
  module.def("cpu_total", &cpu_total);
  module.def("cpu_decide", &cpu_decide);
  module.def("cpu_norm", &cpu_norm, WithoutGil());
  module.def("cpu_adamw", &cpu_adamw, WithoutGil());
  module.attr("CPU_STEP_BLOCK") = kStepBlock;
}

} // namespace gradbuf
