"""gradbuf in place of the local DistributedDataParallel of Megatron-LM up to 23.06."""

import itertools
import sys
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from gradbuf import _torch
from gradbuf._buffers import BucketLayout, Inventory, expert_names, round_up
from gradbuf._ddp import arguments
from gradbuf._engine import Settings, creation
from gradbuf.integrations._megatron.wrapper import MegatronWrapper, direct_names, settings_for

# Where its generations keep their process groups.
_PARALLEL_STATES = ("megatron.core.parallel_state", "megatron.mpu")


def _data_parallel_group(given: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    if given is None:
        for state in filter(None, map(sys.modules.get, _PARALLEL_STATES)):
            if state.model_parallel_is_initialized():
                return state.get_data_parallel_group()
        # Taking the world would average different parts of a model that is split.
        if dist.is_initialized() and dist.get_world_size() > 1:
            raise RuntimeError(
                "gradbuf: LocalDDP cannot find Megatron's data-parallel group. Call "
                "initialize_model_parallel() first, or pass process_group=."
            )
    return arguments.resolve_group(given, None, None)


class _Packed:
    """One bucket with no gaps, last parameter first. Sharded checkpoints depend on this."""

    def describe(self) -> str:
        return "LocalDDP"

    def plan(self, params: Mapping[int, torch.Tensor], world: int) -> list[BucketLayout]:
        slots = tuple(reversed(list(params)))
        *offsets, end = itertools.accumulate((params[slot].numel() for slot in slots), initial=0)
        return [BucketLayout(0, round_up(end, world), slots, tuple(offsets))] if slots else []


@dataclass
class _MemoryBuffer:
    """What the sharded optimizer reads. It gathers weights into `data`'s storage, from byte 0."""

    data: torch.Tensor
    numel: int
    numel_padded: int
    dtype: torch.dtype = torch.float32

    def zero(self) -> None:
        self.data.zero_()

    def get(self, shape: torch.Size, start_index: int) -> torch.Tensor:
        return self.data[: self.numel].narrow(0, start_index, shape.numel()).view(shape)


class LocalDDP(MegatronWrapper):
    """Every trainable parameter has an fp32 `main_grad`, whatever the options.

    Args:
        accumulate_allreduce_grads_in_fp32: without effect, since sums are always in fp32.
        use_contiguous_buffers: if set, zero_grad_buffer() begins a step, and there is no `.grad`.
            If not, `.grad` is `main_grad`, and setting it to None begins a step.
        process_group: by default Megatron's data-parallel group.
    """

    def __init__(
        self,
        module: nn.Module,
        accumulate_allreduce_grads_in_fp32: bool = True,
        use_contiguous_buffers: bool = True,
        *,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        self.accumulate_allreduce_grads_in_fp32 = accumulate_allreduce_grads_in_fp32
        self.use_contiguous_buffers = bool(use_contiguous_buffers)
        self._grad_buffers: dict[torch.dtype, _MemoryBuffer] = {}
        self._grad_buffer_param_index_map: dict[torch.dtype, dict[nn.Parameter, tuple[int, int]]]
        self._grad_buffer_param_index_map = {}
        self.module = module
        if isinstance(module, nn.Module) and not list(module.parameters()):
            return

        def prepare() -> tuple[Inventory, Settings]:
            arguments.check_module(module)
            if experts := expert_names(module, ()):
                raise ValueError(
                    f"gradbuf: '{min(experts)}' has allreduce=False, and LocalDDP has no group "
                    "for experts. Use the wrapper for Megatron Core."
                )
            publishes = not use_contiguous_buffers
            settings = settings_for(_Packed(), publishes_grad=publishes, fp32_grads=publishes)
            return Inventory(module, set(), direct_names(module)), settings

        self._engine_group = creation.create(self, prepare, _data_parallel_group(process_group))
        # The loop gives no hint of the last microbatch, and edits main_grad before it reduces.
        self._engine_group.require_sync(False)
        engine = self._engine_group.dense
        for bucket in engine.buffer.buckets:
            params = [engine.inventory.entries[slot].param for slot in bucket.slots]
            spans = {p: (at, at + p.numel()) for p, at in zip(params, bucket.offsets, strict=True)}
            # In registration order, which fixes the order of the sharded optimizer's state.
            self._grad_buffer_param_index_map[torch.float32] = dict(reversed(spans.items()))
            self._grad_buffers[torch.float32] = _MemoryBuffer(
                engine.buffer.segments[0], spans[params[-1]][1], bucket.numel
            )

    def _put_main_grads_back(self) -> None:
        """Without contiguous buffers, Megatron's optimizers set them to None once they are read."""
        for engine in self._engines():
            for slot, main_grad in engine.buffer.owned.items():
                attributes = vars(engine.inventory.entries[slot].param)
                if self.use_contiguous_buffers and attributes.get("main_grad") is None:
                    main_grad.zero_()
                attributes["main_grad"] = main_grad

    @_torch.disable_dynamo
    def _before_forward(self) -> bool:
        self._put_main_grads_back()
        return super()._before_forward()

    def zero_grad_buffer(self) -> None:
        self._put_main_grads_back()
        super().zero_grad_buffer()

    def allreduce_gradients(self) -> None:
        """Makes each `main_grad` the ranks' mean. All call it, with or without a backward."""
        self._put_main_grads_back()
        self._finish_sync()
