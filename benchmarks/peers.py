"""The other projects' wrappers, each at the settings that suit a task best."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from contenders import ADAMW, MAX_NORM, Contender, Megatron, Task, Unsuited
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

Entrants = dict[str, Callable[[Task], Contender]]

_HAS_BATCHED_COPY = "batched_grad_copy" in inspect.signature(DistributedDataParallel).parameters
# The default buckets of torch and of Megatron would hold all of a small model.
SMALL_BUCKET_MB = 4


class TorchDDP(Contender):
    def __init__(self, task: Task, use_all: bool = False, **options: Any) -> None:
        finds_unused = task.workload.leaves_unused and not use_all
        if "batched_grad_copy" in options and not _HAS_BATCHED_COPY:
            raise Unsuited("this torch has no batched_grad_copy")
        if options.get("static_graph") and finds_unused:
            raise Unsuited("the graph changes")
        if options.get("static_graph") and task.microbatches > 1:
            raise Unsuited("static_graph fails under no_sync()")
        super().__init__(task, task.build_using_all() if use_all else None)
        self.model = DistributedDataParallel(
            self.module,
            gradient_as_bucket_view=True,
            find_unused_parameters=finds_unused,
            **options,
        )


class ZeroRedundancy(TorchDDP):
    def __init__(self, task: Task) -> None:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        use_all = task.workload.build_using_all is not None
        super().__init__(task, use_all, bucket_cap_mb=SMALL_BUCKET_MB)
        self.optimizer = ZeroRedundancyOptimizer(
            self.params,
            torch.optim.AdamW,
            parameters_as_bucket_view=True,
            fused=True,
            **ADAMW,
        )


class FSDP2(Contender):
    """Keeps whole weights from the first forward to the last backward, as ZeRO 2 does."""

    def __init__(self, task: Task) -> None:
        from torch.distributed.fsdp import fully_shard

        super().__init__(task, task.build_using_all())
        mesh = init_device_mesh(task.device.type, (dist.get_world_size(),))
        lists = [child for child in self.module.children() if isinstance(child, nn.ModuleList)]
        for unit in (*(block for blocks in lists for block in blocks), self.module):
            fully_shard(unit, mesh=mesh, reshard_after_forward=False)
        self.params = [param for param in self.module.parameters() if param.requires_grad]

    @contextlib.contextmanager
    def microbatch(self, last: bool) -> Iterator[None]:
        self.module.set_requires_gradient_sync(last)
        self.module.set_reshard_after_backward(last)
        yield

    def gradients(self) -> list[torch.Tensor | None]:
        return [param.grad.full_tensor() for param in self.params]

    def weights(self) -> list[torch.Tensor]:
        return [param.detach().full_tensor().clone() for param in self.params]


class Fairscale(Contender):
    def __init__(self, task: Task) -> None:
        from fairscale.nn.data_parallel import ShardedDataParallel
        from fairscale.optim.oss import OSS

        super().__init__(task, task.build_using_all())
        self.optimizer = OSS(self.params, torch.optim.AdamW, fused=True, **ADAMW)
        self.model = ShardedDataParallel(
            self.module,
            self.optimizer,
            auto_refresh_trainable=False,
            reduce_buffer_size=SMALL_BUCKET_MB * 2**18,
        )

    def zero(self) -> None:
        self.model.zero_grad()

    def update(self) -> None:
        self.optimizer.clip_grad_norm(MAX_NORM)
        self.optimizer.step()


class DeepSpeed(Contender):
    def __init__(self, task: Task, stage: int) -> None:
        os.environ["DS_ACCELERATOR"] = task.device.type
        import deepspeed

        # Its CPU back end would compile shared-memory collectives, which no link can slow down.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        super().__init__(task, task.build_using_all())
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": task.microbatches,
            "gradient_clipping": MAX_NORM,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": SMALL_BUCKET_MB * 2**18},
            "zero_allow_untested_optimizer": True,
        }
        self.model, *_ = deepspeed.initialize(
            model=self.module, optimizer=self.optimizer, config=config
        )

    def zero(self) -> None:
        """Its step does."""

    @contextlib.contextmanager
    def microbatch(self, last: bool) -> Iterator[None]:
        yield
        self.model.step()

    def backward(self, loss: torch.Tensor) -> None:
        self.model.backward(loss, scale_wrt_gas=False)

    def update(self) -> None:
        """The last microbatch has."""


def unsharded(task: Task, tuned_buckets: bool = False) -> Entrants:
    ddp = "torch DDP, finding unused" if task.workload.leaves_unused else "torch DDP"
    bind = functools.partial
    entrants: Entrants = {
        f"{ddp}, bucket views": TorchDDP,
        f"{ddp}, batched copy": bind(TorchDDP, batched_grad_copy=True),
        "torch DDP, static graph": bind(TorchDDP, static_graph=True),
        "Megatron Core": bind(Megatron, overlap=False),
        "Megatron Core, overlap": bind(Megatron, overlap=True),
    }
    if tuned_buckets:
        small = bind(TorchDDP, bucket_cap_mb=SMALL_BUCKET_MB)
        entrants[f"{ddp}, {SMALL_BUCKET_MB} MiB buckets"] = small
        if task.workload.build_using_all:
            entrants["torch DDP, running idle experts"] = bind(small, use_all=True)
        entrants["Megatron Core, overlap"] = bind(
            Megatron, overlap=True, bucket_numel=SMALL_BUCKET_MB * 2**18
        )
    return entrants


SHARDED: Entrants = {
    "FSDP2": FSDP2,
    "ZeroRedundancyOptimizer": ZeroRedundancy,
    "DeepSpeed ZeRO 1": functools.partial(DeepSpeed, stage=1),
    "DeepSpeed ZeRO 2": functools.partial(DeepSpeed, stage=2),
    "fairscale": Fairscale,
}
