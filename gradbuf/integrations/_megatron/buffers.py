"""An engine's memory under the names that Megatron Core's DistributedOptimizer reads."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist

from gradbuf._buffers import Inventory
from gradbuf._engine import Engine
from gradbuf.integrations._megatron.layout import CoreBucket, Kind


def _gradients(engine: Engine, start: int, numel: int) -> torch.Tensor:
    if not engine.buffer.segments:
        # Saving a checkpoint asks for the size even while the gradients are offloaded.
        return torch.empty(numel, dtype=torch.float32, device="meta")
    return engine.buffer.segments[0].narrow(0, start, numel)


class Bucket:
    def __init__(self, engine: Engine, layout: CoreBucket, offset: int, bucket_id: int) -> None:
        self._engine = engine
        self._layout = layout
        self.offset = offset
        self.bucket_id = bucket_id
        self.numel_unpadded = layout.numel_unpadded
        self.params_list = [engine.inventory.entries[slot].param for slot in layout.slots]
        self.params = set(self.params_list)
        places = zip(self.params_list, layout.offsets, strict=True)
        self.param_to_index = {param: (at, at + param.numel()) for param, at in places}
        self.param_data: torch.Tensor | None = None

    @property
    def grad_data(self) -> torch.Tensor:
        return _gradients(self._engine, self._layout.start, self._layout.numel)


class Buffer:
    """The buckets of one kind of parameter."""

    def __init__(
        self,
        engine: Engine,
        layouts: Sequence[CoreBucket],
        ddp_config: Any,
        group: dist.ProcessGroup,
    ) -> None:
        self._engine = engine
        self._start = layouts[0].start
        self.ddp_config = ddp_config
        self.data_parallel_group = group
        self.data_parallel_world_size = group.size()
        self.num_optimizer_shards = group.size() if ddp_config.use_distributed_optimizer else None
        self.buckets = [Bucket(engine, b, b.start - self._start, i) for i, b in enumerate(layouts)]
        self.numel = sum(layout.numel for layout in layouts)
        self.numel_unpadded = sum(layout.numel_unpadded for layout in layouts)
        self.param_index_map = {
            param: (bucket.offset + start, bucket.offset + end, bucket.bucket_id)
            for bucket in self.buckets
            for param, (start, end) in bucket.param_to_index.items()
        }
        self.params = list(self.param_index_map)[::-1]
        self.param_indices = list(range(len(self.params)))
        self.param_dtype = self.params[0].dtype
        # A key in the optimizer's checkpoints, so it is what Core's own wrapper would say.
        self.grad_dtype = torch.float32 if ddp_config.grad_reduce_in_fp32 else self.param_dtype
        self.param_data: torch.Tensor | None = None

    @property
    def grad_data(self) -> torch.Tensor:
        return _gradients(self._engine, self._start, self.numel)

    def move_weights_in(self) -> None:
        device = self._engine.inventory.device
        self.param_data = flat = torch.zeros(self.numel, dtype=self.param_dtype, device=device)
        for bucket in self.buckets:
            bucket.param_data = flat.narrow(0, bucket.offset, bucket.grad_data.numel())
        for param, (start, end, _) in self.param_index_map.items():
            param.data = flat[start:end].view(param.shape).copy_(param.detach())


def check_movable(inventory: Inventory) -> None:
    trainable = {e.name: e.param for e in inventory.entries if e.param.requires_grad}
    for name, param in trainable.items():
        if not param.is_contiguous():
            raise ValueError(
                f"gradbuf: '{name}' is not contiguous, which Megatron Core's DistributedOptimizer "
                "needs. Make it so before wrapping."
            )
    inventory.check_unshared_memory(trainable.values())


def buffers_of(
    engine: Engine, ddp_config: Any, dense: dist.ProcessGroup, expert: dist.ProcessGroup
) -> dict[Kind, Buffer]:
    def kind_of(bucket: CoreBucket) -> Kind:
        return Kind.of(engine.inventory.entries[bucket.slots[0]].param)

    runs = itertools.groupby(cast("list[CoreBucket]", engine.buffer.buckets), kind_of)
    return {
        kind: Buffer(engine, list(layouts), ddp_config, expert if kind.expert else dense)
        for kind, layouts in runs
    }
