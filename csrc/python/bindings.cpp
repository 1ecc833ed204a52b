// Registers gradbuf._C. gradbuf/_C.pyi describes it.
#include "python/bind_kernels.h"
#include "python/bind_lists.h"
#include "python/bind_reducer.h"
#include "python/bind_sequencer.h"

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  // Without this, a c10::Error reaches Python with its C++ stack trace in the message.
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const c10::Error& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
    }
  });
  gradbuf::bind_kernels(module);
  gradbuf::bind_step_kernels(module);
  gradbuf::bind_lists(module);
  gradbuf::bind_records(module);
  gradbuf::bind_reducer(module);
  gradbuf::bind_sequencer(module);
}
