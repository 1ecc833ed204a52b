// Binds the kernels.
#pragma once

#include "kernels/kernel.h"
#include "kernels/step_kernel.h"
#include "python/callbacks.h"

namespace gradbuf {

using PythonWrite = std::tuple<at::Tensor, std::optional<at::Tensor>, int64_t, int64_t>;

inline void bind_kernels(py::module_& module) {
  py::class_<Kernel, std::shared_ptr<Kernel>>(module, "Kernel")
      .def(
          "run",
          [](Kernel& kernel, const std::vector<PythonWrite>& rows) {
            std::vector<Write> writes;
            for (const auto& [dst, src, op, divisor] : rows) {
              writes.push_back(
                  {dst, src ? conform(*src, dst) : at::Tensor(), static_cast<Op>(op), divisor});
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
      apply.call("__call__", write.dst, write.src, static_cast<int64_t>(write.op), write.divisor);
    });
  });
}

inline void bind_step_kernels(py::module_& module) {
  module.def("step_table", &step_table, WithoutGil());
  module.def("unfit_adam_rows", &unfit_adam_rows);
  module.def("cpu_norm", &cpu_norm, WithoutGil());
  module.def("cpu_adamw", &cpu_adamw, WithoutGil());
  module.attr("CPU_STEP_BLOCK") = kStepBlock;
}

} // namespace gradbuf
