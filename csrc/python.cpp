// Registers gradbuf._C. gradbuf/_C.pyi describes it.
#include "python_hosts.h"
#include "sequencer.h"
#include "step_kernel.h"

namespace gradbuf {
namespace {

// A hook may hold the sequencer's lock while it waits for the GIL.
using WithoutGil = py::call_guard<py::gil_scoped_release>;
using PythonWrite = std::tuple<at::Tensor, std::optional<at::Tensor>, int64_t, int64_t>;

template <auto flag>
void bind_flag(py::class_<Reducer, std::shared_ptr<Reducer>>& reducer, const char* name) {
  using Value = decltype((std::declval<Reducer>().*flag).load());
  reducer.def_property(
      name, [](const Reducer& self) { return (self.*flag).load(); },
      [](Reducer& self, Value value) { self.*flag = value; });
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
      .def_readonly("left_early", &BucketRecord::left_early)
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
  py::enum_<Reducer::Joining>(module, "Joining", py::module_local())
      .value("NO", Reducer::Joining::kNo)
      .value("DIVIDE_BY_WORLD", Reducer::Joining::kDivideByWorld)
      .value("DIVIDE_BY_ACTIVE", Reducer::Joining::kDivideByActive);
  py::class_<Reducer::Grads>(module, "Grads", py::module_local())
      .def_readonly("left_local", &Reducer::Grads::left_local)
      .def_readonly("present", &Reducer::Grads::present)
      .def_readonly("changed", &Reducer::Grads::changed)
      .def_readonly("assigned", &Reducer::Grads::assigned);
  py::class_<Reducer, std::shared_ptr<Reducer>> reducer(module, "Reducer");
  reducer
      .def(
          py::init([](const std::vector<std::tuple<std::string, at::Tensor, bool>>& parameters,
                      bool publishes_grad, int64_t divisor, at::ScalarType wire, at::Device device,
                      std::shared_ptr<Kernel> kernel, py::object host) {
            const Truth truth = publishes_grad ? Truth::kGrad : Truth::kMainGrad;
            std::vector<Slot> slots;
            for (const auto& [name, param, direct] : parameters) {
              slots.emplace_back(name, param, direct, truth);
            }
            return std::make_shared<Reducer>(
                std::move(slots), truth, divisor, wire, device, std::move(kernel),
                std::make_unique<PythonWrapperHost>(std::move(host)));
          }))
      .def("add_bucket", &Reducer::add_bucket)
      .def("refill_bucket", &Reducer::refill_bucket)
      .def("use_fp32_grad", [](Reducer& self, size_t slot) { self.slot(slot).use_fp32_grad(); })
      .def(
          "shard",
          [](Reducer& self, size_t slot, std::optional<at::Tensor> stand_in, int64_t begin,
             int64_t end) { self.slot(slot).shard({stand_in.value_or(at::Tensor()), begin, end}); })
      .def_property_readonly("backwards", &Reducer::backwards)
      .def_property_readonly("syncs", [](const Reducer& self) { return self.record().syncs; })
      .def_property_readonly(
          "in_pass", [](const Reducer& self) { return self.pass() != Reducer::Pass::kNone; })
      .def(
          "last_backward_of",
          [](Reducer& self, size_t slot) { return self.slot(slot).last_backward; })
      .def("grads", &Reducer::grads)
      .def("count_update", &Reducer::count_update)
      .def_property_readonly("passes", &Reducer::passes);
  bind_flag<&Reducer::require_sync>(reducer, "require_sync");
  bind_flag<&Reducer::sync_next_backward>(reducer, "sync_next_backward");
  bind_flag<&Reducer::has_comm_hook>(reducer, "has_comm_hook");
  bind_flag<&Reducer::has_buffers>(reducer, "has_buffers");
  bind_flag<&Reducer::sharded>(reducer, "sharded");
  bind_flag<&Reducer::step_terms>(reducer, "step_terms");
  bind_flag<&Reducer::step_terms_differ>(reducer, "step_terms_differ");
  bind_flag<&Reducer::joining>(reducer, "joining");
}

void bind_sequencer(py::module_& module) {
  module.def("await_failed_tasks", &await_failed_tasks, WithoutGil());
  py::class_<Transfer>(module, "Transfer", py::module_local());
  py::class_<Abilities>(module, "Abilities", py::module_local())
      .def(
          py::init<bool, bool, bool>(), py::kw_only(), py::arg("waits_on_stream"), py::arg("polls"),
          py::arg("needs_own_routes"))
      .def_readonly("waits_on_stream", &Abilities::waits_on_stream);
  py::class_<Sequencer, std::shared_ptr<Sequencer>>(module, "Sequencer")
      .def(py::init([](at::Device device) { return std::make_shared<Sequencer>(Link(), device); }))
      .def(
          py::init([](at::Device device, Group buckets, Abilities buckets_can,
                      std::vector<Group> agreements, Abilities agreements_can,
                      at::Device agreement_device, bool needs_one_order, py::object monitor) {
            Link link(
                {std::move(buckets), buckets_can}, std::move(agreements), agreements_can,
                agreement_device, needs_one_order,
                std::make_unique<PythonStallHost>(std::move(monitor)));
            return std::make_shared<Sequencer>(std::move(link), device);
          }))
      .def("add", &Sequencer::add, WithoutGil())
      .def("pair", &Sequencer::pair, WithoutGil())
      .def("retire", &Sequencer::retire, WithoutGil())
      .def("disconnect", &Sequencer::disconnect, WithoutGil())
      .def("shut_down", &Sequencer::shut_down, WithoutGil())
      .def("abort_failed_round", &Sequencer::abort_failed_round, WithoutGil())
      .def("prepare_forward", &Sequencer::prepare_forward, WithoutGil())
      .def("mark_outputs", &Sequencer::mark_outputs, WithoutGil())
      .def("zero", &Sequencer::zero, WithoutGil())
      .def("check_idle", &Sequencer::check_idle, WithoutGil())
      .def("drop_memory", &Sequencer::drop_memory, WithoutGil())
      .def("catch_up_with_grad", &Sequencer::catch_up_with_grad, WithoutGil())
      .def("resume_local_sums", &Sequencer::resume_local_sums, WithoutGil())
      .def_static("finish", &Sequencer::finish, WithoutGil())
      .def("abort", &Sequencer::abort, WithoutGil())
      .def("rehearse", &Sequencer::rehearse, WithoutGil())
      .def("sum", &Sequencer::sum, WithoutGil())
      .def("gather_shards", &Sequencer::gather_shards, WithoutGil())
      .def("wait", &Sequencer::wait, WithoutGil())
      .def("serve_as_joined", &Sequencer::serve_as_joined, WithoutGil())
      .def("leave_join", &Sequencer::leave_join, WithoutGil())
      .def("record", &Sequencer::record, WithoutGil());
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
