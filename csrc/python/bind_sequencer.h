// Binds the sequencer.
#pragma once

#include <future>

#include "python/callbacks.h"
#include "sync/sequencer.h"

namespace gradbuf {

// A method of the sequencer that calls one of the reducer's, between passes.
inline auto while_idle(const char* call, void (Reducer::*method)()) {
  return [=](Sequencer& self, Member& member) {
    self.while_idle(member, call, [&] { (member.*method)(); });
  };
}

// Its tensor is one that Python has never seen, so that a Gloo thread can drop it without the GIL.
inline auto collective(Handle (Communicator::*method)(const at::Tensor&, Among)) {
  return [=](Sequencer& self, const at::Tensor& tensor) {
    return self.locked([&](Communicator& comm) {
      comm.wait_until_free();
      return (comm.*method)(tensor.variable_data(), Among::kAll);
    });
  };
}

// NCCL's abort may wait for the device, and so for a kernel that only another's abort ends. This is
// not in Python, which can start no thread at exit.
inline void abort_together(const std::vector<Group>& groups) {
  std::vector<std::future<void>> aborts;
  for (const Group& group : groups) {
    aborts.push_back(std::async(std::launch::async, [&group] { group->abort(); }));
  }
  for (auto& abort : aborts) {
    abort.get();
  }
}

inline void bind_sequencer(py::module_& module) {
  module.def("abort_together", &abort_together, WithoutGil());
  module.def("await_failed_tasks", &await_failed_tasks, WithoutGil());
  py::class_<Handle>(module, "Transfer", py::module_local());
  py::class_<Abilities>(module, "Abilities", py::module_local())
      .def(
          py::init<bool, bool, bool>(), py::kw_only(), py::arg("waits_on_stream"), py::arg("polls"),
          py::arg("needs_own_routes"))
      .def_readonly("waits_on_stream", &Abilities::waits_on_stream);
  py::class_<Sequencer, std::shared_ptr<Sequencer>>(module, "Sequencer")
      .def(py::init([](at::Device device) {
        return std::make_shared<Sequencer>(Communicator(), device);
      }))
      .def(
          py::init([](at::Device device, Group buckets, Abilities buckets_can,
                      std::vector<Group> agreements, Abilities agreements_can,
                      at::Device agreement_device, bool needs_one_order, py::object monitor) {
            Communicator comm(
                {std::move(buckets), buckets_can}, std::move(agreements), agreements_can,
                agreement_device, needs_one_order, stall_callbacks(PythonObject(monitor)));
            return std::make_shared<Sequencer>(std::move(comm), device);
          }))
      .def("add", &Sequencer::add, WithoutGil())
      .def("pair", &Sequencer::pair, WithoutGil())
      .def("retire", &Sequencer::retire, WithoutGil())
      .def("disconnect", &Sequencer::disconnect, WithoutGil())
      .def("shut_down", &Sequencer::shut_down, WithoutGil())
      .def("abort_failed_sync", &Sequencer::abort_failed_sync, WithoutGil())
      .def("prepare_forward", &Sequencer::prepare_forward, WithoutGil())
      .def("mark_outputs", &Sequencer::mark_outputs, WithoutGil())
      .def("zero", while_idle("zero_grad_buffer()", &Reducer::zero), WithoutGil())
      .def(
          "check_idle",
          [](Sequencer& self, Member& member, const char* call) {
            self.while_idle(member, call, [] {});
          },
          WithoutGil())
      .def("drop_memory", while_idle("release_grad_buffer()", &Reducer::deallocate), WithoutGil())
      .def(
          "catch_up_with_grad", while_idle("optimizer.step()", &Reducer::catch_up_with_grad),
          WithoutGil())
      .def(
          "resume_local_sums", while_idle("Adding to a sharded .grad", &Reducer::resume_local_sums),
          WithoutGil())
      .def_static("finish", &Sequencer::finish, WithoutGil())
      .def("abort", &Sequencer::abort, WithoutGil())
      .def(
          "rehearse",
          [](Sequencer& self, Member& member) {
            self.locked([&](auto& comm) { member.rehearse(comm); });
          },
          WithoutGil())
      .def(
          "connect_nodes",
          [](Sequencer& self, Group node, Group peers, const at::Tensor& ranks_by_index) {
            self.locked([&](auto& comm) {
              comm.connect_nodes({node, peers, ranks_by_index.variable_data()});
            });
          },
          WithoutGil())
      .def("sum", collective(&Communicator::sum), WithoutGil())
      .def("gather_shards", collective(&Communicator::gather_shards), WithoutGil())
      .def(
          "gather_uneven_shards",
          [](Sequencer& self, const at::Tensor& flat, const Bounds& bounds) {
            return self.locked([&](Communicator& comm) {
              comm.wait_until_free();
              return comm.gather_uneven_shards(flat.variable_data(), bounds);
            });
          },
          WithoutGil())
      .def("wait", &Sequencer::wait, WithoutGil())
      .def("serve_as_joined", &Sequencer::serve_as_joined, WithoutGil())
      .def("leave_join", &Sequencer::leave_join, WithoutGil())
      .def(
          "record",
          [](Sequencer& self, Member& member) {
            return self.locked([&](auto&) { return member.record; });
          },
          WithoutGil());
}

} // namespace gradbuf
