// Binds the reducer and its records.
#pragma once

#include "python/callbacks.h"
#include "slot/grad_slot.h"
#include "slot/main_grad_slot.h"
#include "sync/member.h"

namespace gradbuf {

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

inline void bind_records(py::module_& module) {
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

inline void bind_reducer(py::module_& module) {
  py::enum_<Joining>(module, "Joining", py::module_local())
      .value("NO", Joining::kNo)
      .value("DIVIDE_BY_WORLD", Joining::kDivideByWorld)
      .value("DIVIDE_BY_ACTIVE", Joining::kDivideByActive);
  py::class_<Reducer::Grads>(module, "Grads", py::module_local())
      .def_readonly("left_local", &Reducer::Grads::left_local)
      .def_readonly("present", &Reducer::Grads::present)
      .def_readonly("changed", &Reducer::Grads::changed)
      .def_readonly("assigned", &Reducer::Grads::assigned);
  py::class_<StagedSlot>(module, "StagedSlot", py::module_local())
      .def_property_readonly("lineage", &StagedSlot::lineage)
      .def_property_readonly("has_extra", [](StagedSlot& self) { return self.extra().defined(); })
      // A tensor that Python has never seen, so that a hook can drop it without the GIL.
      .def("extra_to_edit", [](StagedSlot& self) { return self.extra_to_edit().variable_data(); })
      .def("note_event", &StagedSlot::note_event)
      .def("note_zeroed", &StagedSlot::note_zeroed);
  py::class_<Member, std::shared_ptr<Member>> reducer(module, "Reducer");
  reducer
      .def(
          py::init([](const std::vector<std::tuple<std::string, at::Tensor, bool>>& parameters,
                      bool publishes_grad, int64_t divisor, at::ScalarType wire,
                      std::optional<int64_t> round_numel, at::Device device,
                      std::shared_ptr<Kernel> kernel, py::object engine) {
            Buffer buffer{{}, {std::move(kernel), device}, engine_callbacks(PythonObject(engine))};
            for (const auto& [name, param, direct] : parameters) {
              std::unique_ptr<Slot>& slot = buffer.params.emplace_back().slot;
              if (round_numel) {
                slot = std::make_unique<StagedSlot>(name, param);
              } else if (publishes_grad) {
                slot = std::make_unique<GradSlot>(name, param, direct);
              } else {
                slot = std::make_unique<MainGradSlot>(name, param, direct);
              }
            }
            auto member =
                std::make_shared<Member>(std::move(buffer), publishes_grad, divisor, wire);
            if (round_numel) {
              member->staging.emplace(StagingRules{*round_numel, divisor, wire});
            }
            return member;
          }))
      .def(
          "staged_slot", [](Member& self, size_t i) { return &staged_slot(self.buffer, i); },
          py::return_value_policy::reference_internal)
      .def(
          "set_outer_params",
          [](Member& self, const std::map<size_t, at::Tensor>& by_slot, py::object stand_ins) {
            for (const auto& [i, outer] : by_slot) {
              self.buffer.slot(i).outer.emplace(outer);
            }
            const PythonObject python(std::move(stand_ins));
            python.bind(self.buffer.engine.read_outer_grads, "read_outer_grads");
            python.bind(self.buffer.engine.write_outer_grads, "write_outer_grads");
            python.bind(self.buffer.engine.pass_gradient_in, "pass_gradient_in");
          })
      .def("add_bucket", of_buffer(&Buffer::add_bucket))
      .def("refill_bucket", of_buffer(&Buffer::refill_bucket))
      .def("use_fp32_grad", [](Member& self, size_t i) { self.buffer.slot(i).fp32_grad = true; })
      .def(
          "shard",
          [](Member& self, size_t i, std::optional<at::Tensor> grad, int64_t begin, int64_t end) {
            self.buffer.slot(i).shard({begin, end}, grad.value_or(at::Tensor()));
          })
      .def(
          "set_uneven_bounds",
          [](Member& self, size_t i, Bounds bounds) { self.buffer.buckets.at(i).uneven = bounds; })
      .def(
          "last_backward_of",
          [](Member& self, size_t i) { return self.buffer.params.at(i).last_backward; })
      // Lambdas, since GCC's UBSan rejects a call through a pointer to a member of Member's base.
      .def(
          "grads", [](Member& self, const std::vector<size_t>& slots) { return self.grads(slots); })
      .def("count_step", [](Member& self) { self.clock.count_step(); })
      .def_property_readonly("backwards", [](Member& self) { return self.clock.backwards.load(); })
      .def_property_readonly("passes", [](Member& self) { return self.clock.passes.load(); })
      .def_property_readonly("barriers", [](Member& self) { return self.clock.barriers.load(); })
      .def_property_readonly("launches", [](Member& self) { return self.launches(); })
      .def_property_readonly("syncs", [](Member& self) { return self.record.syncs; })
      .def_property_readonly("in_pass", [](Member& self) { return self.pass.has_value(); });
  bind_option<&Options::require_sync>(reducer, "require_sync");
  bind_option<&Options::sync_next_backward>(reducer, "sync_next_backward");
  bind_option<&Options::has_comm_hook>(reducer, "has_comm_hook");
  bind_option<&Options::has_buffers>(reducer, "has_buffers");
  bind_option<&Options::sharded>(reducer, "sharded");
  bind_option<&Options::step_checksum>(reducer, "step_checksum");
  bind_option<&Options::step_checksums_differ>(reducer, "step_checksums_differ");
  bind_option<&Options::others_went_ahead>(reducer, "others_went_ahead");
  bind_option<&Options::finishes_later>(reducer, "finishes_later");
  bind_option<&Options::joining>(reducer, "joining");
}

} // namespace gradbuf
