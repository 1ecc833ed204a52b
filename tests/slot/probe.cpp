// Shows a Forecast and a GradSlot to Python, with no reducer, hook or rank around them.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "kernels/cpu_kernel.cpp"
#include "kernels/kernel.cpp"
#include "kernels/write_queue.cpp"
#include "reducer/forecast.h"
#include "slot/accumulator.cpp"
#include "slot/grad_slot.cpp"
#include "slot/slot.cpp"

namespace gradbuf {

// It makes the calls that a pass would make, on one of `ranks` ranks.
struct LoneSlot {
  LoneSlot(at::Tensor param, int64_t ranks) : slot("w", param, false), ranks(ranks) {
    main_grad = slot.allocate(at::zeros({param.numel()}), 0);
  }
  void open() {
    slot.unshare_old_grad();
    slot.open({{ranks, ranks}, true, false}, queue);
    slot.resume_sum({ranks, ranks}, queue);
  }
  void publish(bool reduced) {
    slot.sum.zero_if_stale(queue);
    slot.publish(slot.use() >= Use::kUsed, queue);
    slot.finalize(reduced);
  }

  GradSlot slot;
  int64_t ranks;
  at::Tensor main_grad;
  WriteQueue queue{std::make_shared<CpuKernel>(best_isa()), at::kCPU};
};

} // namespace gradbuf

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace gradbuf;
  py::class_<Forecast>(module, "Forecast")
      .def(py::init())
      .def("open", &Forecast::open, py::arg("announced"), py::arg("cautious"), py::arg("direct"))
      .def("fire", &Forecast::fire, py::arg("in_opening_graph"))
      .def("was_late", &Forecast::was_late)
      .def("close", &Forecast::close)
      .def_property_readonly("wait", [](const Forecast& self) {
        return std::array{"no", "guess", "firm"}.at(static_cast<size_t>(self.wait()));
      });
  py::class_<LoneSlot>(module, "Slot")
      .def(py::init<at::Tensor, int64_t>(), py::arg("param"), py::arg("ranks"))
      .def_readonly("main_grad", &LoneSlot::main_grad)
      .def("open", &LoneSlot::open)
      .def(
          "accumulate",
          [](LoneSlot& self, const at::Tensor& grad, bool syncing) {
            self.slot.accumulate(grad, syncing ? self.ranks : 1, !syncing, self.queue);
          },
          py::arg("grad"), py::arg("syncing"))
      .def("prepare", [](LoneSlot& self) { self.slot.sum.prepare(self.ranks, self.queue); })
      .def("publish", &LoneSlot::publish, py::arg("reduced"))
      .def_property_readonly("state", [](const LoneSlot& self) {
        const auto index = static_cast<size_t>(self.slot.sum.state);
        return std::array{"stale", "zero", "sum", "divided"}.at(index);
      });
}
