// Calls from C++ into Python. Each takes the GIL.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "comm/communicator.h"
#include "reducer/callbacks.h"

namespace gradbuf {

// A hook may hold the sequencer's lock while it waits for the GIL.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

// A Python object that any thread may call, copy or drop without holding the GIL.
class PythonObject {
 public:
  explicit PythonObject(py::object object)
      : object_(object.release().ptr(), [](PyObject* pointer) {
          if (Py_IsInitialized()) {
            const py::gil_scoped_acquire gil;
            Py_DECREF(pointer);
          }
        }) {}

  template <typename Result = void, typename... Args>
  Result call(const char* method, Args&&... args) const {
    const py::gil_scoped_acquire gil;
    py::object result = py::handle(object_.get()).attr(method)(std::forward<Args>(args)...);
    if constexpr (std::is_same_v<Result, PythonObject>) {
      return PythonObject(std::move(result));
    } else if constexpr (!std::is_void_v<Result>) {
      return result.cast<Result>();
    }
  }

  template <typename Result, typename... Args>
  void bind(std::function<Result(Args...)>& function, const char* method) const {
    function = [self = *this, method](Args... args) { return self.call<Result>(method, args...); };
  }

 private:
  std::shared_ptr<PyObject> object_;
};

// A comm hook's.
class HookedReduction final : public BucketReduction {
 public:
  explicit HookedReduction(PythonObject future) : future_(std::move(future)) {}
  bool launched_all() override {
    return future_.call<bool>("done");
  }
  at::Tensor wait() override {
    return future_.call<at::Tensor>("wait");
  }

 private:
  PythonObject future_;
};

inline EngineCallbacks engine_callbacks(const PythonObject& python) {
  EngineCallbacks engine;
  python.bind(engine.allocate, "allocate");
  python.bind(engine.show_main_grad, "show_main_grad");
  python.bind(engine.restore_memory, "restore_memory");
  python.bind(engine.renew_sharded_grads, "renew_sharded_grads");
  python.bind(engine.returned_dummy, "returned_dummy");
  python.bind(engine.buffer_checksum, "buffer_checksum");
  python.bind(engine.first_difference, "first_difference");
  python.bind(engine.broadcast_buffers, "broadcast_buffers");
  python.bind(engine.refuse_capture, "refuse_capture");
  python.bind(engine.notify_join, "notify_join");
  python.bind(engine.step_aborted, "step_aborted");
  engine.run_comm_hook = [python](std::shared_ptr<c10d::GradBucket> bucket) {
    return std::make_shared<HookedReduction>(python.call<PythonObject>("run_comm_hook", bucket));
  };
  return engine;
}

inline StallCallbacks stall_callbacks(const PythonObject& python) {
  StallCallbacks stall;
  python.bind(stall.still_waiting, "still_waiting");
  python.bind(stall.failed, "failed");
  return stall;
}

} // namespace gradbuf
