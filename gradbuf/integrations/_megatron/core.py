"""gradbuf in place of Megatron Core's DistributedDataParallel."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradbuf import _torch
from gradbuf._buffers import Inventory, all_names, expert_names
from gradbuf._ddp import arguments
from gradbuf._engine import Settings, creation
from gradbuf.integrations import _frameworks
from gradbuf.integrations._megatron import buffers, options, wire
from gradbuf.integrations._megatron.gathers import Gathers
from gradbuf.integrations._megatron.layout import CoreLayout
from gradbuf.integrations._megatron.wrapper import MegatronWrapper, direct_names, settings_for

# Megatron-LM is often run from a checkout, which has no distribution to ask for a version.
try:
    import megatron.core
except ModuleNotFoundError as error:
    if error.name not in ("megatron", "megatron.core"):
        raise
    raise _frameworks.missing("megatron-core", "megatron") from None
_frameworks.check_version(
    "megatron-core", getattr(megatron.core, "__version__", "0"), (0, 16), (0, 22), "megatron"
)

from megatron.core.distributed import DistributedDataParallel as CoreWrapper  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.core.rerun_state_machine import get_rerun_state_machine  # noqa: E402
from megatron.core.transformer.module import MegatronModule  # noqa: E402


@dataclass(frozen=True)
class _BucketGroup:
    """The DistributedOptimizer of later releases starts its gathers group by group."""

    buckets: list[buffers.Bucket]


class DistributedDataParallel(MegatronWrapper, CoreWrapper):  # type: ignore[misc]
    """Takes the arguments of Core's class, and docs/megatron.md says what each option does here.

    All ranks of the data-parallel group must construct it together.
    """

    config: Any
    dp_group: dist.ProcessGroup
    dp_cp_group: dist.ProcessGroup
    expt_dp_group: dist.ProcessGroup
    pp_group: Any

    def __init__(
        self,
        config: Any,
        ddp_config: Any,
        module: nn.Module,
        disable_bucketing: bool = False,
        pg_collection: Any = None,
        full_param_layout: Any = None,
    ) -> None:
        # Core's own constructor would build its buffers and hooks.
        MegatronModule.__init__(self, config=config)
        if hasattr(ddp_config, "finalize"):
            ddp_config.finalize()
        self.module = module
        self.ddp_config = ddp_config
        self.full_param_layout = full_param_layout
        groups = ProcessGroupCollection.setup_process_groups_for_ddp(
            pg_collection, config, ddp_config
        )
        for name, group in groups.items():
            setattr(self, name, group)
        self._choose_bucket_size(disable_bucketing)
        # Core's loop and optimizers write these two.
        self.force_all_reduce = False
        self.overlap_param_gather_with_optimizer_step = False
        self.use_forward_hook = ddp_config.overlap_param_gather
        self._side_stream: torch.Stream | None = None

        if not isinstance(module, nn.Module) or list(module.parameters()):
            self._start_engines()
        self._allow_sync(True)
        self._show_buffers()
        if self.use_forward_hook:
            self.enable_forward_pre_hook()

    def _pipeline(self) -> dist.ProcessGroup:
        return self.pp_group[0] if isinstance(self.pp_group, list) else self.pp_group

    def _choose_bucket_size(self, disable_bucketing: bool) -> None:
        """Core's rule, which the layout of sharded checkpoints follows from."""
        ddp_config = self.ddp_config
        if not ddp_config.overlap_grad_reduce:
            ddp_config.bucket_size = None
        elif ddp_config.bucket_size is None:
            ddp_config.bucket_size = 10**6 * max(40, self.dp_group.size())
        whole = disable_bucketing or self._pipeline().rank() > 0
        self.bucket_size = None if whole else ddp_config.bucket_size

    def _split_by_group(self) -> list[tuple[dist.ProcessGroup, set[str]]]:
        """Each group that reduces parameters, with the names that it leaves to the other."""
        experts = expert_names(self.module, ())
        ranks = map(dist.get_process_group_ranks, (self.dp_cp_group, self.expt_dp_group))
        if not experts or next(ranks) == next(ranks):
            return [(self.dp_cp_group, set())]
        dense = all_names(self.module) - experts
        if dense.isdisjoint(name for name, _ in self.module.named_parameters()):
            return [(self.expt_dp_group, set())]
        return [(self.dp_cp_group, experts), (self.expt_dp_group, dense)]

    def _start_engines(self) -> None:
        config, ddp_config, module = self.config, self.ddp_config, self.module
        arguments.check_module(module)
        sharded = ddp_config.use_distributed_optimizer
        direct = direct_names(module, config.gradient_accumulation_fusion)
        (group, left_out), *experts = self._split_by_group()

        def take_inventory(left_out: set[str]) -> Inventory:
            inventory = Inventory(module, left_out, direct)
            if sharded:
                buffers.check_movable(inventory)
            return inventory

        def prepare() -> tuple[Inventory, Settings]:
            options.check(config, ddp_config, module)
            padded = ddp_config.pad_buckets_for_high_nccl_busbw
            return take_inventory(left_out), settings_for(
                CoreLayout(self.bucket_size, sharded, padded, self.full_param_layout),
                wire_dtype=wire.dtype_for(ddp_config, module),
                wire_must_save=True,
                has_experts=bool(experts),
                divisor=1 if config.calculate_per_token_loss else self.dp_cp_group.size(),
            )

        self._engine_group = engines = creation.create(self, prepare, group)
        for expert_group, names in experts:
            creation.add_experts(engines, functools.partial(take_inventory, names), expert_group)
        self._is_a_stage = self._pipeline().size() > 1
        for engine in self._engines():
            if sharded:
                engine.shard_gradients()
            for entry in engine.inventory.entries:
                if entry.direct:
                    # With this, fused layers return a placeholder, which orders their stream.
                    vars(entry.param)["grad_added_to_main_grad"] = False

    def _show_buffers(self) -> None:
        groups = (self.dp_cp_group, self.expt_dp_group)
        found = [
            (engine, kind, buffer)
            for engine in self._engines()
            for kind, buffer in buffers.buffers_of(engine, self.ddp_config, *groups).items()
        ]
        # As in Core, this hides Module.buffers().
        self.buffers: Any = [buffer for _, kind, buffer in found if not kind.expert]
        self.expert_parallel_buffers = [buffer for _, kind, buffer in found if kind.expert]
        self.params_with_grad = [param for _, _, buffer in found for param in buffer.params]
        sharded = found if self.ddp_config.use_distributed_optimizer else []
        for _, _, buffer in sharded:
            buffer.move_weights_in()
        self._sharded_buckets = [(e, b) for e, _, buffer in sharded for b in buffer.buckets]
        self.bucket_groups = [_BucketGroup([bucket for _, bucket in self._sharded_buckets])]
        self.expert_parallel_bucket_groups: list[_BucketGroup] = []
        aligned = self.ddp_config.align_param_gather
        self._gathers = Gathers(self.module, self._engine_group, self._sharded_buckets, aligned)
        weakref.finalize(self, self._gathers.unhook_forward).atexit = False

    def _allow_sync(self, allowed: bool) -> None:
        self._sync_allowed = allowed
        # Without overlap, Core's loop does not say which microbatch is the last.
        self._engine_group.require_sync(allowed and self.ddp_config.overlap_grad_reduce)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward in this context stays local, wherever its forward ran."""
        before = self._sync_allowed
        self._allow_sync(False)
        try:
            yield
        finally:
            self._allow_sync(before)

    @_torch.hidden_from_dynamo
    def _choose_when_to_wait(self) -> None:
        """A stage sends its input's gradient after backward, which need not wait for the buckets.

        But Core's schedules end with a finish only if they have this function, which is set late.
        """
        finalized = self.config.finalize_model_grads_func is not None
        for engine in self._engines():
            engine.reducer.finishes_later = finalized and self._is_a_stage

    @_torch.passed_over
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._choose_when_to_wait()
        try:
            self._gathers.forward_begins()
            return super().forward(*inputs, **kwargs)
        finally:
            self._gathers.forward_ends()

    def zero_grad_buffer(self) -> None:
        super().zero_grad_buffer()
        self._gathers.gradients_zeroed()

    def abort_step(self) -> None:
        self._gathers.before_abort()
        super().abort_step()
        self._gathers.wait()

    def start_grad_sync(self, *unused: object) -> None:
        """Reduces what is not reduced yet. On a GPU, only finish_grad_sync() waits for it."""
        self._gathers.start_if_stale()
        if not self._engines() or self._engine_group.dense.inventory.device.type == "cpu":
            return self._finish_sync()
        device = self._engine_group.dense.inventory.device
        self._side_stream = self._side_stream or torch.Stream(device)
        # For whatever has written main_grad since backward.
        self._side_stream.wait_stream(torch.accelerator.current_stream(device))
        with self._side_stream:
            self._finish_sync()

    def finish_grad_sync(self, force_all_reduce: bool | None = False) -> None:
        """Reduces what is not reduced yet. All ranks call it, with or without a backward.

        Args:
            force_all_reduce: when sharded, make all of `main_grad` valid, not one part only.
        """
        if self._side_stream is not None:
            # Keeps the optimizer from reading a bucket in flight.
            current = torch.accelerator.current_stream(self._side_stream.device)
            current.wait_stream(self._side_stream)
        self._gathers.start_if_stale()
        self._finish_sync()
        # The optimizer writes weights through aliases that no guard sees.
        self._gathers.wait()
        self._gathers.gradients_reduced()
        if self.ddp_config.use_distributed_optimizer:
            self._check_none_unfrozen()
        for engine, bucket in self._sharded_buckets if force_all_reduce else ():
            sequencer = engine.comm.sequencer
            sequencer.wait(sequencer.gather_shards(bucket.grad_data))
        if self.ddp_config.check_for_nan_in_grad or self.ddp_config.check_for_large_grads:
            self._validate_gradients()

    def _check_none_unfrozen(self) -> None:
        for engine in self._engines():
            if len(engine.buffer.buckets) > sum(e is engine for e, _ in self._sharded_buckets):
                raise RuntimeError(
                    f"gradbuf: '{engine.buffer.allocated[-1].name}' was unfrozen after wrapping, "
                    "and Megatron Core's DistributedOptimizer cannot take it on. Wrap the model "
                    "and build the optimizer again."
                )

    def _validate_gradients(self) -> None:
        """On the reduced gradients: backward has already overwritten the local ones."""
        parts = [segment for engine in self._engines() for segment in engine.buffer.segments]
        if self._sharded_buckets:
            buckets = ((engine.comm, bucket.grad_data) for engine, bucket in self._sharded_buckets)
            parts = [grads.view(comm.world, -1)[comm.rank] for comm, grads in buckets]
        norm, machine = torch.nn.utils.get_total_norm(parts), get_rerun_state_machine()
        validate = functools.partial(machine.validate_result, result=norm, tolerance=0.001)
        if self.ddp_config.check_for_nan_in_grad:
            message = "found NaN or Inf in the norm of the reduced gradients"
            validate(rejection_func=lambda value: not value.isfinite(), message=message, fatal=True)
        if self.ddp_config.check_for_large_grads:
            large = functools.partial(machine.is_unexpectedly_large, threshold=10, context="grads")
            message = "found an unexpectedly large norm of the reduced gradients"
            validate(rejection_func=large, message=message, fatal=False)

    def scale_gradients(self, scaling_factor: float | torch.Tensor) -> None:
        for segment in (s for engine in self._engines() for s in engine.buffer.segments):
            segment.mul_(scaling_factor)

    def start_param_sync(
        self, *unused: object, force_sync: bool = False, force_dispatch: bool = False
    ) -> None:
        """Gathers the sharded weights. Under overlap_param_gather, only `force_sync` waits."""
        if force_sync or not self.use_forward_hook:
            self._gathers.gather_now()
        elif force_dispatch or not self.overlap_param_gather_with_optimizer_step:
            self._gathers.start()

    def _start_bucket_group_param_sync(self, bucket_group: _BucketGroup, force_sync: bool) -> None:
        self.start_param_sync(force_sync=force_sync, force_dispatch=True)

    def reset_param_sync_dispatch_state(self) -> None:
        self._gathers.wait()
        self._gathers.gradients_reduced()

    def enable_forward_pre_hook(self) -> None:
        if self.use_forward_hook:
            self._gathers.hook_forward()

    def disable_forward_pre_hook(self, param_sync: bool = True) -> None:
        self._gathers.unhook_forward()
        if param_sync:
            self._gathers.gather_now()

    def broadcast_params(self) -> None:
        self._gathers.wait()
        super().broadcast_params()

    def free_overlap_buffers(self) -> None:
        """Weights are gathered in place, so there are none."""

    def offload_grad_buffers(self, synchronize: bool = True, empty_cache: bool = True) -> None:
        """Frees the gradients and removes every `main_grad`, until they are needed again."""
        self._engine_group.drop_memory()
        if empty_cache and any(e.inventory.device.type != "cpu" for e in self._engines()):
            torch.accelerator.empty_cache()

    def restore_grad_buffers(self, synchronize: bool = True) -> None:
        self._engine_group.restore_memory()


def install() -> None:
    # Core's loop holds its class under several names, in default arguments too, and compares it
    # with `is`. So the class stays, and makes ours.
    def new(cls: type, *args: object, **kwargs: object) -> object:
        return object.__new__(DistributedDataParallel if cls is CoreWrapper else cls)

    CoreWrapper.__new__ = staticmethod(new)
