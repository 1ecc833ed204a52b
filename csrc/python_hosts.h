// The hosts of host.h and the kernels' launchers, as calls into Python. Each takes the GIL.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/distributed/c10d/comm.hpp>

#include "host.h"

namespace gradbuf {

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

 private:
  std::shared_ptr<PyObject> object_;
};

class PythonTransfer final : public StagedTransfer {
 public:
  explicit PythonTransfer(PythonObject transfer) : transfer_(std::move(transfer)) {}
  bool done() override {
    return transfer_.call<bool>("done");
  }
  at::Tensor wait() override {
    return transfer_.call<at::Tensor>("wait");
  }

 private:
  PythonObject transfer_;
};

class PythonWrapperHost final : public WrapperHost {
 public:
  explicit PythonWrapperHost(py::object engine) : engine_(std::move(engine)) {}
  void place(const std::vector<size_t>& slots) override {
    engine_.call("place", slots);
  }
  void show_main_grad(size_t slot, const at::Tensor& main_grad) override {
    engine_.call("show_main_grad", slot, main_grad);
  }
  std::string first_difference() override {
    return engine_.call<std::string>("first_difference");
  }
  void restore_memory() override {
    engine_.call("restore_memory");
  }
  void renew_stand_ins(const std::vector<size_t>& slots) override {
    engine_.call("renew_stand_ins", slots);
  }
  bool returned_dummy(size_t slot) override {
    return engine_.call<bool>("returned_dummy", slot);
  }
  std::unique_ptr<StagedTransfer> run_comm_hook(std::shared_ptr<c10d::GradBucket> bucket) override {
    return std::make_unique<PythonTransfer>(engine_.call<PythonObject>("run_comm_hook", bucket));
  }
  int64_t buffer_checksum() override {
    return engine_.call<int64_t>("buffer_checksum");
  }
  void broadcast_buffers(int root) override {
    engine_.call("broadcast_buffers", root);
  }
  void refuse_capture() override {
    engine_.call("refuse_capture");
  }
  void notify_join() override {
    engine_.call("notify_join");
  }
  void step_aborted(const std::vector<int>& ranks) override {
    engine_.call("step_aborted", ranks);
  }

 private:
  PythonObject engine_;
};

class PythonStallHost final : public StallHost {
 public:
  explicit PythonStallHost(py::object monitor) : monitor_(std::move(monitor)) {}
  void still_waiting(int64_t round, double seconds) override {
    monitor_.call("still_waiting", round, seconds);
  }
  void failed(int64_t round, const std::string& cause) override {
    monitor_.call("failed", round, cause);
  }

 private:
  PythonObject monitor_;
};

} // namespace gradbuf
