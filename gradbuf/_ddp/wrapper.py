"""gradbuf in place of torch's DistributedDataParallel."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.distributed.device_mesh import DeviceMesh

from gradbuf import _torch
from gradbuf._buffers import BucketCaps, Inventory, Selection, all_names, names_of
from gradbuf._comm import CommHook, Hook, ModelPosition, ParallelGroups, meet, position_in
from gradbuf._ddp import arguments, meshes
from gradbuf._ddp.join import GradbufJoinHook, check_can_join, throws_early
from gradbuf._ddp.torch_attributes import TORCH_ATTRIBUTES
from gradbuf._engine import EngineGroup, Report, Settings, creation, finish, make_report
from gradbuf._errors import as_flag
from gradbuf._torch import patches

_MISSING = object()
# What torch's forward calls, in this order.
_FORWARD_STEPS = ("_pre_forward", "_run_ddp_forward", "_post_forward")


def _unsupported(name: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"gradbuf: {name} is not supported. {remedy}")

    return refuse


def _finish_stage(module: nn.Module) -> None:
    """Ends the sync that torch's pipelining has asked for, where no backward did.

    A schedule that splits backward into its input and weight parts assigns `.grad` itself. The
    stage must be reduced before the user clips or unscales, so the optimizer's step is too late.
    """
    group = vars(module).get("_engine_group")
    if isinstance(group, EngineGroup) and not group.closed:
        if group.dense.reducer.sync_next_backward:
            finish(group.engines, "the schedule's step()")


@dataclasses.dataclass(frozen=True)
class _ReducerCalls:
    """What Lightning, Accelerate and torch's pipelining call on torch's `reducer`."""

    engines: EngineGroup

    def prepare_for_backward(self, outputs: object) -> None:
        patches.before_stages_reduce(_finish_stage)
        self.engines.force_sync()

    def _rebuild_buckets(self) -> bool:
        return False


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Averages gradients over the ranks into fp32 `main_grad` buffers, while backward runs.

    Takes torch's arguments, and docs/migrating.md says what each does here. All ranks of the group
    must construct it together. Without a process group it works as one rank.

    Args:
        fp32_grads: make `.grad` the fp32 `main_grad` itself for 16-bit parameters too. This saves
            a cast and its memory, but the optimizer must accept such gradients.
        ignored_params: parameters and buffers, or their names, that gradbuf leaves alone.
        direct_grad_params: parameters, or their names, whose layers add into `main_grad`
            themselves.
        wire_dtype: torch.bfloat16 or torch.float16 sends half the bytes. Sums stay in fp32.
        parallel_groups: a gradbuf.ParallelGroups, in place of `process_group`.
        expert_params: parameters, or their names, that differ across `parallel_groups.expert`.
        shard_grads: keep only this rank's shard of the gradients, and reduce every microbatch. It
            needs one of gradbuf's optimizers with shard=True.
    """

    process_group: dist.ProcessGroup | None  # type: ignore[assignment]
    # A copy of a wrapper has this empty one until it is first trained.
    _engine_group = EngineGroup()
    # torch's forward and _run_ddp_forward read these two.
    _use_python_reducer = _delay_all_reduce_all_params = False
    _overrides_forward_steps = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._overrides_forward_steps = any(
            getattr(cls, step) is not getattr(DistributedDataParallel, step)
            for step in _FORWARD_STEPS
        )

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | str | torch.device] | None = None,
        output_device: int | str | torch.device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: dist.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: Any = None,
        param_to_hook_all_reduce: Any = None,
        mixed_precision: Any = None,
        device_mesh: DeviceMesh | None = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        lazy_bucket_allocation: bool = False,
        *,
        fp32_grads: bool = False,
        ignored_params: Selection = (),
        direct_grad_params: Selection = (),
        wire_dtype: torch.dtype = torch.float32,
        parallel_groups: ParallelGroups | None = None,
        expert_params: Selection = (),
        shard_grads: bool = False,
    ) -> None:
        # torch's own constructor would build its reducer.
        nn.Module.__init__(self)
        Joinable.__init__(self)
        self._require_sync = True
        self.process_group = arguments.resolve_group(process_group, device_mesh, parallel_groups)
        self._expert_group = None if parallel_groups is None else parallel_groups.expert_data

        def prepare() -> tuple[Inventory, Settings]:
            arguments.check_supported(module, mixed_precision, lazy_bucket_allocation)
            self.module = module
            self.parameters_to_ignore = ignored = arguments.ignored_names(module, ignored_params)
            self._direct_names = names_of(module, direct_grad_params, "direct_grad_params")
            position = meshes.position_among(
                {name: param for name, param in module.named_parameters() if name not in ignored},
                position_in(parallel_groups, self.process_group),
                parallel_groups is not None,
                self.process_group,
                device_mesh,
            )
            self._expert_names = arguments.resolve_experts(
                module, expert_params, ignored, parallel_groups, self.process_group
            )
            legacy = broadcast_buffers is None or as_flag("broadcast_buffers", broadcast_buffers)
            sync_buffers = legacy if forward_sync_buffers is None else forward_sync_buffers
            caps = BucketCaps.from_mb(bucket_cap_mb, bucket_cap_mb_list)
            # The compiler cuts its graphs at this size, and refuses less than 1 MiB.
            self.bucket_bytes_cap = max(4 * max(caps.sizes), 2**20)
            self._settings = Settings(
                layout=caps if bucket_cap_mb or bucket_cap_mb_list else None,
                fp32_grads=as_flag("fp32_grads", fp32_grads),
                init_sync=as_flag("init_sync", init_sync),
                init_sync_buffers=legacy or forward_sync_buffers is not None,
                sync_buffers=as_flag("forward_sync_buffers", sync_buffers),
                wire_dtype=arguments.check_wire_dtype(wire_dtype),
                position=position,
                has_experts=bool(self._expert_names),
                shard_grads=as_flag("shard_grads", shard_grads),
            )
            if self._settings.shard_grads:
                arguments.check_no_direct_writers(module, self._direct_names, ignored)
            inventory = self._take_inventory()
            self.device_ids, self.output_device = arguments.resolve_devices(
                device_ids, output_device, inventory.device
            )
            return inventory, self._settings

        self._start(prepare, "wrap its model")

        # Frameworks and torch's compiler read these. Only the last has an effect.
        self.dim = dim
        self.find_unused_parameters = find_unused_parameters
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self.static_graph = static_graph
        self._static_graph_delay_allreduce_enqueued = True
        self.require_forward_param_sync = True
        self._require_manual_backward_finalization = False
        self.use_side_stream_for_tensor_copies = True
        self._torch_arguments = {
            "batched_grad_copy": batched_grad_copy,
            "bucket_bytes_cap_default": bucket_cap_mb is None and not bucket_cap_mb_list,
            "bucket_bytes_cap_list": [int(mb * 2**20) for mb in bucket_cap_mb_list or ()],
            "device_mesh": device_mesh,
            "skip_all_reduce_unused_params": skip_all_reduce_unused_params,
        }

    def _take_inventory(self, experts: bool = False) -> Inventory:
        others = all_names(self.module) - self._expert_names if experts else self._expert_names
        ignored = self.parameters_to_ignore | others
        fp32_only = "shard_grads=True" if self._settings.shard_grads else None
        return Inventory(
            self.module, ignored, self._direct_names, takes_dtensors=True, fp32_only=fp32_only
        )

    def _start(self, prepare: creation.Prepare, call: str) -> None:
        group = creation.create(self, prepare, self.process_group, call)
        if self._expert_names:
            creation.add_experts(group, lambda: self._take_inventory(True), self._expert_group)
        self._engine_group = group
        self.device = group.dense.inventory.device
        self.device_type = self.device.type
        self.require_backward_grad_sync = self._require_sync

    def _started(self) -> EngineGroup:
        """Collective for a copy of a wrapper, which gets its engines here."""
        if not self._engine_group.engines:
            if self._on_subgroup and self.process_group is None:
                raise RuntimeError(
                    "gradbuf: this wrapper was unpickled without its process group. Wrap its "
                    ".module again."
                )
            self.process_group = arguments.resolve_group(self.process_group, None, None)
            settings = dataclasses.replace(self._settings, init_sync=False)
            call = "start its copy of a wrapper, as any forward outside torch.no_grad() does"
            self._start(lambda: (self._take_inventory(), settings), call)
        return self._engine_group

    @_torch.passed_over
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._overrides_forward_steps:
            return super().forward(*inputs, **kwargs)
        compiled = _torch.frame_compiler() is not None
        inputs, kwargs, trains = self._before_forward(inputs, kwargs, compiled)
        # This tells the compiler to cut its graph at bucket boundaries, which keeps the overlap.
        with self._inside_ddp_forward():
            output = self.module(*inputs, **kwargs)
        return self._after_forward(output) if trains else output

    @_torch.disable_dynamo
    def _before_forward(self, inputs: Any, kwargs: Any, compiled: bool) -> tuple[Any, Any, bool]:
        for member in self._engine_group.engines if compiled else ():
            if member.weights is not None:
                member.weights.await_gathers()
        if self.device_ids and (inputs or kwargs):
            target = torch.device(self.device_type, self.device_ids[0])
            moved = _torch.to_kwargs(inputs, kwargs, target, self.use_side_stream_for_tensor_copies)
            inputs, kwargs = moved[0][0], moved[1][0]
        if not torch.is_grad_enabled():
            return inputs, kwargs, False
        started = self._engine_group.engines
        if not (started or any(p.requires_grad for p in self.module.parameters())):
            return inputs, kwargs, False
        group, self._began_syncing = self._started(), self._require_sync
        if throws_early(self):
            Join.notify_join_context(self)
        return inputs, kwargs, group.before_forward(self.module)

    @_torch.disable_dynamo
    def _after_forward(self, output: Any) -> Any:
        # Lightning switches syncing off inside a forward that has run the backward itself.
        awaits_backward = self.module.training and (self._require_sync or not self._began_syncing)
        return self._started().after_forward(output, awaits_backward)

    # torch's own forward and replicate() call these two around the module's forward.
    @_torch.passed_over
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> tuple[Any, Any]:
        compiled = _torch.frame_compiler() is not None
        inputs, kwargs, self._forward_trains = self._before_forward(inputs, kwargs, compiled)
        return inputs, kwargs

    @_torch.disable_dynamo
    def _post_forward(self, output: Any) -> Any:
        return self._after_forward(output) if self._forward_trains else output

    def zero_grad_buffer(self) -> None:
        """Zeroes every `main_grad` now and sets every `.grad` to None."""
        self._started().zero()

    def release_grad_buffer(self) -> None:
        """Frees the buffer and every gradient. Refused while some are still to be used."""
        for engine in self._started().engines:
            engine.comm.sequencer.check_idle(engine.reducer, "release_grad_buffer()")
            if name := engine.first_unused_gradient():
                raise RuntimeError(
                    f"gradbuf: release_grad_buffer() would lose the gradient of '{name}', which no "
                    "optimizer has used. Step or zero the gradients first."
                )
        self._engine_group.drop_memory()

    def restore_grad_buffer(self) -> None:
        """Allocates a released buffer again. Training does this by itself when it needs one."""
        self._started().restore_memory()

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._engine_group.end_aborted_step()

    def finish_grad_sync(self) -> None:
        """Reduces whatever is not reduced yet. All ranks call it, with or without a backward."""
        self._started().finish_sync()

    def abort_step(self) -> None:
        """Call on a rank whose forward or backward raised. All ranks drop the step's gradients."""
        self._started().abort_step()

    @property
    def step_aborted(self) -> bool:
        """Whether any rank aborted this step. It lasts until the next forward or optimizer step."""
        return self._engine_group.aborted

    def report(self) -> Report:
        """Describes the last sync on this rank. On a GPU, waits for it to finish."""
        if not self._engine_group.engines:
            raise RuntimeError("gradbuf: this copy of a wrapper has not been trained yet.")
        return make_report(self._engine_group.engines)

    def register_comm_hook(self, state: object, hook: Hook) -> None:
        """Has `hook` reduce each bucket, as in torch. All ranks call it, once."""
        engine = self._started().dense
        rendezvous = meet(self.process_group, "call register_comm_hook()")
        with rendezvous.raising_together():
            comm_hook = CommHook(state, hook, engine.comm)
            if self._settings.wire_dtype != torch.float32:
                raise ValueError(
                    "gradbuf: a comm hook decides what is sent, so leave out wire_dtype."
                )
            if self._settings.shard_grads:
                raise ValueError(
                    "gradbuf: a comm hook needs whole buckets, so leave out shard_grads. To send "
                    "fp32 gradients in 16 bits, pass wire_dtype."
                )
            if engine.comm_hook is not None:
                raise RuntimeError("gradbuf: register_comm_hook can be called only once.")
        if difference := rendezvous.first_difference([comm_hook.name]):
            raise RuntimeError(f"gradbuf: the comm hooks differ: {difference}.")
        engine.set_comm_hook(comm_hook)

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> contextlib.AbstractContextManager[Any]:
        """A context in which the ranks may run different numbers of steps."""
        check_can_join(self._started().dense)
        if self._started().dense.comm.parent() is None:
            return contextlib.nullcontext()
        options = {"divide_by_initial_world_size": divide_by_initial_world_size}
        return Join([self], enable, throw_on_early_termination, **options)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        divide = kwargs.get("divide_by_initial_world_size", True)
        return GradbufJoinHook(self, self._started().dense, divide)

    @property
    def reducer(self) -> _ReducerCalls:  # type: ignore[override]
        return _ReducerCalls(self._engine_group)

    @property
    def require_backward_grad_sync(self) -> bool:
        return self._require_sync

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        self._require_sync = bool(value)
        self._engine_group.require_sync(bool(value))

    @property
    def forward_sync_buffers(self) -> bool:
        return self._settings.sync_buffers

    @forward_sync_buffers.setter
    def forward_sync_buffers(self, value: bool) -> None:
        self._settings = dataclasses.replace(self._settings, sync_buffers=bool(value))
        for engine in self._engine_group.engines:
            engine.sync_buffers(bool(value))

    broadcast_buffers = forward_sync_buffers

    # Backward always finishes the sync itself, so finishing by hand has nothing left to do.
    @property
    def require_manual_backward_finalization(self) -> bool:
        return self._require_manual_backward_finalization

    @require_manual_backward_finalization.setter
    def require_manual_backward_finalization(self, required: bool) -> None:
        self._require_manual_backward_finalization = required

    @property
    def should_finalize_after_backward(self) -> bool:
        return self._require_manual_backward_finalization

    def finalize_backward(self) -> None:
        if _torch.in_backward():
            raise RuntimeError("gradbuf: call finalize_backward() after backward has returned.")

    def will_sync_module_buffers(self) -> bool:
        return self.forward_sync_buffers and bool(TORCH_ATTRIBUTES["modules_buffers"](self))

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {}

    def _set_ddp_runtime_logging_sample_rate(self, sample_rate: int) -> None:
        """There is no such log."""

    def _remove_autograd_hooks(self) -> None:
        self._engine_group.close()

    _register_builtin_comm_hook = _unsupported(
        "_register_builtin_comm_hook", "Pass the Python hook to register_comm_hook."
    )
    _register_buffer_comm_hook = _unsupported(
        "_register_buffer_comm_hook", "Pass broadcast_buffers=False and sync buffers yourself."
    )
    _register_fused_optim = _unsupported("_register_fused_optim", "Step after backward.")
    _update_process_group = _unsupported("_update_process_group", "Wrap the model again.")

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            module = self.__dict__.get("_modules", {}).get("module")
            if module is None or name.startswith("__"):
                raise
        # The module's own `logger` and the like come before those that only mirror torch's.
        if (found := getattr(module, name, _MISSING)) is not _MISSING:
            return found
        if name in (given := vars(self).get("_torch_arguments", {})):
            return given[name]
        if name in TORCH_ATTRIBUTES:
            return TORCH_ATTRIBUTES[name](self)
        raise AttributeError(
            f"gradbuf's {type(self).__name__} has no attribute '{name}', and neither has the "
            "module in it. docs/migrating.md lists the parts of torch's class that gradbuf lacks.",
            name=name,
            obj=self,
        )

    def __getstate__(self) -> dict[str, Any]:
        state = self.__dict__ | {"process_group": None, "_expert_group": None}
        state.pop("_engine_group", None)
        state.pop(_torch.COMPILED_CALL, None)
        state["_torch_arguments"] = vars(self).get("_torch_arguments", {}) | {"device_mesh": None}
        if self.process_group is not None:
            on_world = self.process_group is dist.group.WORLD and not self._expert_names
            state["_on_subgroup"] = not on_world
        state.setdefault("_on_subgroup", False)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        Joinable.__init__(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> DistributedDataParallel:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        vars(twin).update(process_group=self.process_group, _expert_group=self._expert_group)
        return twin


def engine_group_of(wrapper: DistributedDataParallel) -> EngineGroup:
    """An adapter's way in. The group is empty for a copy that has not been trained."""
    return wrapper._engine_group  # noqa: SLF001


def position_of(wrapper: DistributedDataParallel) -> ModelPosition:
    return wrapper._settings.position  # noqa: SLF001
