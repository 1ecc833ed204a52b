// Registers the simulator's Python module. torch's headers take far longer to compile than this
// code, so all of it is one translation unit.
#include <torch/csrc/utils/pybind.h>

#include "collective_queue.cpp"
#include "communicator.cpp"
#include "operators.cpp"
#include "runtime.cpp"
#include "tracker.cpp"

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using sim::Tracker;
  // Borrowed: the caller keeps the listener until it passes None.
  module.def("listen", [](py::handle listener) {
    const Tracker::Listener call = [listener](const std::string& kind, const std::string& text) {
      const py::gil_scoped_acquire gil;
      listener(kind, text);
    };
    Tracker::get().listen(listener.is_none() ? nullptr : call);
  });
  module.def("report_waits", [](bool enabled) { return Tracker::get().report_waits(enabled); });
  module.def("counts", [] {
    return std::pair(Tracker::get().launches.load(), Tracker::get().waits.load());
  });
  module.def("check_uploads", [] { Tracker::get().check_uploads(); });
  module.def("launch", [](std::string name) { Tracker::get().launch(std::move(name)); });
  module.def("touch", [](uintptr_t begin, uintptr_t end, bool write) {
    Tracker::get().touch(
        {reinterpret_cast<char*>(begin), reinterpret_cast<char*>(end)},
        write ? sim::Touch::kWrite : sim::Touch::kRead);
  });
  module.def("host_alias", [](const at::Tensor& tensor) { return sim::host_alias(tensor); });
  py::class_<sim::Communicator, c10d::Backend, c10::intrusive_ptr<sim::Communicator>>(
      module, "Communicator")
      .def(py::init<c10::intrusive_ptr<c10d::Backend>>())
      .def_property_readonly("options", &sim::Communicator::getBackendOptions);
}
