// Registers gradbuf._C. gradbuf/_C.pyi describes it.
#include "kernels/step_kernel.h"
#include "python/callbacks.h"
#include "slot/grad_slot.h"
#include "slot/main_grad_slot.h"
#include "sync/sequencer.h"

namespace gradbuf {
namespace {

// A hook may hold the sequencer's lock while it waits for the GIL.
using WithoutGil = py::call_guard<py::gil_scoped_release>;
using PythonWrite = std::tuple<at::Tensor, std::optional<at::Tensor>, int64_t, int64_t>;

template <auto option>
void bind_option(py::class_<Member, std::shared_ptr<Member>>& reducer, const char* name) {
  using Value = decltype((Options().*option).load());
  reducer.def_property(
      name, [](const Member& self) { return (self.options.*option).load(); },
      [](Member& self, Value value) { self.options.*option = value; });
}

template <typename Result, typename... Args>
auto of_buffer(Result (Buffer::*method)(Args...)) {
  return [=](Member& self, Args... args) { return (self.buffer.*method)(args...); };
}

// A method of the sequencer that calls one of the reducer's, between passes.
auto while_idle(const char* call, void (Reducer::*method)()) {
  return [=](Sequencer& self, Member& member) {
    self.while_idle(member, call, [&] { (member.*method)(); });
  };
}

// Its tensor is one that Python has never seen, so that a Gloo thread can drop it without the GIL.
auto collective(Handle (Communicator::*method)(const at::Tensor&)) {
  return [=](Sequencer& self, const at::Tensor& tensor) {
    return self.locked([&](Communicator& comm) { return (comm.*method)(tensor.variable_data()); });
  };
}

void bind_kernels(py::module_& module) {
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

void bind_step_kernels(py::module_& module) {
  module.def("step_table", &step_table, WithoutGil());
  module.def("unfit_adam_rows", &unfit_adam_rows);
  module.def("cpu_norm", &cpu_norm, WithoutGil());
  module.def("cpu_adamw", &cpu_adamw, WithoutGil());
  module.attr("CPU_STEP_BLOCK") = kStepBlock;
}

void bind_records(py::module_& module) {
  py::class_<BucketRecord>(module, "BucketRecord")
      .def_readonly("position", &BucketRecord::position)
      .def_readonly("left_early", &BucketRecord::launched_early)
      .def_readonly("held_by", &BucketRecord::held_by);
  py::class_<SyncRecord>(module, "SyncRecord")
      .def_readonly("syncs", &SyncRecord::syncs)
      .def_readonly("buckets", &SyncRecord::buckets)
      .def_readonly("unused", &SyncRecord::unused)
      .def_readonly("late", &SyncRecord::late)
      .def_readonly("launches", &SyncRecord::launches)
      .def_readonly("collectives", &SyncRecord::collectives)
      .def(
          "exposed_ms",
          [](const SyncRecord& self) { return self.exposed ? self.exposed->milliseconds() : 0.0; },
          WithoutGil());
}

void bind_reducer(py::module_& module) {
  py::enum_<Joining>(module, "Joining", py::module_local())
      .value("NO", Joining::kNo)
      .value("DIVIDE_BY_WORLD", Joining::kDivideByWorld)
      .value("DIVIDE_BY_ACTIVE", Joining::kDivideByActive);
  py::class_<Reducer::Grads>(module, "Grads", py::module_local())
      .def_readonly("left_local", &Reducer::Grads::left_local)
      .def_readonly("present", &Reducer::Grads::present)
      .def_readonly("changed", &Reducer::Grads::changed)
      .def_readonly("assigned", &Reducer::Grads::assigned);
  py::class_<Member, std::shared_ptr<Member>> reducer(module, "Reducer");
  reducer
      .def(
          py::init([](const std::vector<std::tuple<std::string, at::Tensor, bool>>& parameters,
                      bool publishes_grad, int64_t divisor, at::ScalarType wire, at::Device device,
                      std::shared_ptr<Kernel> kernel, py::object engine) {
            Buffer buffer{{}, {std::move(kernel), device}, engine_callbacks(PythonObject(engine))};
            for (const auto& [name, param, direct] : parameters) {
              buffer.params.emplace_back().slot.reset(
                  publishes_grad ? static_cast<Slot*>(new GradSlot(name, param, direct))
                                 : new MainGradSlot(name, param, direct));
            }
            return std::make_shared<Member>(std::move(buffer), publishes_grad, divisor, wire);
          }))
      .def("add_bucket", of_buffer(&Buffer::add_bucket))
      .def("refill_bucket", of_buffer(&Buffer::refill_bucket))
      .def("use_fp32_grad", [](Member& self, size_t i) { self.buffer.slot(i).fp32_grad = true; })
      .def(
          "shard",
          [](Member& self, size_t i, std::optional<at::Tensor> grad, int64_t begin, int64_t end) {
            self.buffer.slot(i).shard({begin, end}, grad.value_or(at::Tensor()));
          })
      .def(
          "last_backward_of",
          [](Member& self, size_t i) { return self.buffer.params.at(i).last_backward; })
      .def("grads", &Member::grads)
      .def("count_step", [](Member& self) { self.clock.count_step(); })
      .def_property_readonly("backwards", [](Member& self) { return self.clock.backwards.load(); })
      .def_property_readonly("passes", [](Member& self) { return self.clock.passes.load(); })
      .def_property_readonly("syncs", [](Member& self) { return self.record.syncs; })
      .def_property_readonly("in_pass", [](Member& self) { return self.pass.has_value(); });
  bind_option<&Options::require_sync>(reducer, "require_sync");
  bind_option<&Options::sync_next_backward>(reducer, "sync_next_backward");
  bind_option<&Options::has_comm_hook>(reducer, "has_comm_hook");
  bind_option<&Options::has_buffers>(reducer, "has_buffers");
  bind_option<&Options::sharded>(reducer, "sharded");
  bind_option<&Options::step_checksum>(reducer, "step_checksum");
  bind_option<&Options::step_checksums_differ>(reducer, "step_checksums_differ");
  bind_option<&Options::joining>(reducer, "joining");
}

void bind_sequencer(py::module_& module) {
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
      .def("sum", collective(&Communicator::sum), WithoutGil())
      .def("gather_shards", collective(&Communicator::gather_shards), WithoutGil())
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

} // namespace
} // namespace gradbuf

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
  gradbuf::bind_records(module);
  gradbuf::bind_reducer(module);
  gradbuf::bind_sequencer(module);
}
