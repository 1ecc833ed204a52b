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
    def __init__(self, task: Task, bucket_mb: int | None) -> None:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        use_all = task.workload.build_using_all is not None
        super().__init__(task, use_all, bucket_cap_mb=bucket_mb)
        self.optimizer = ZeroRedundancyOptimizer(
            self.params,
            torch.optim.AdamW,
            parameters_as_bucket_view=True,
            fused=True,
            **ADAMW,
        )


class FSDP2(Contender):
    """By default it keeps whole weights and gradients from the first forward to the last backward.

    FSDP2's own default is to keep neither. In a step with an optimizer, 16-bit weights get fp32
    masters.
    """

    def __init__(
        self, task: Task, keeps_weights: bool = True, keeps_gradients: bool = True
    ) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        super().__init__(task, task.build_using_all())
        self._keeps_weights, self._keeps_gradients = keeps_weights, keeps_gradients
        options: dict[str, Any] = {"reshard_after_forward": False} if keeps_weights else {}
        self._dtypes = [param.dtype for param in self.params]
        if task.updates and self._dtypes[0] != torch.float32:
            self.wire_dtype = self._dtypes[0]
            self.module.float()
            options["mp_policy"] = MixedPrecisionPolicy(param_dtype=self.wire_dtype)
        mesh = init_device_mesh(task.device.type, (dist.get_world_size(),))
        kinds = (nn.ModuleList, nn.Sequential)
        lists = [child for child in self.module.children() if isinstance(child, kinds)]
        for unit in (*(block for blocks in lists for block in blocks), self.module):
            fully_shard(unit, mesh=mesh, **options)
        self.params = [param for param in self.module.parameters() if param.requires_grad]

    @contextlib.contextmanager
    def microbatch(self, last: bool) -> Iterator[None]:
        self.module.set_requires_gradient_sync(last or not self._keeps_gradients)
        self.module.set_reshard_after_backward(last or not self._keeps_weights)
        yield

    def gradients(self) -> list[torch.Tensor | None]:
        return [param.grad.full_tensor() for param in self.params]

    def weights(self) -> list[torch.Tensor]:
        pairs = zip(self.params, self._dtypes, strict=True)
        return [param.detach().full_tensor().to(dtype, copy=True) for param, dtype in pairs]


class Fairscale(Contender):
    def __init__(self, task: Task, bucket_mb: int | None) -> None:
        from fairscale.nn.data_parallel import ShardedDataParallel
        from fairscale.optim.oss import OSS

        super().__init__(task, task.build_using_all())
        self.optimizer = OSS(self.params, torch.optim.AdamW, fused=True, **ADAMW)
        self.model = ShardedDataParallel(
            self.module,
            self.optimizer,
            auto_refresh_trainable=False,
            **{"reduce_buffer_size": bucket_mb * 2**18} if bucket_mb else {},
        )

    def zero(self) -> None:
        self.model.zero_grad()

    def update(self) -> None:
        self.optimizer.clip_grad_norm(MAX_NORM)
        self.optimizer.step()


class DeepSpeed(Contender):
    def __init__(self, task: Task, bucket_mb: int | None, stage: int, **options: Any) -> None:
        os.environ["DS_ACCELERATOR"] = task.device.type
        import deepspeed

        # Its CPU back end would compile shared-memory collectives, which no link can slow down.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        super().__init__(task, task.build_using_all())
        zero = {"stage": stage, "overlap_comm": task.device.type == "cuda"} | options
        if bucket_mb:
            zero["reduce_bucket_size"] = bucket_mb * 2**18
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": task.microbatches,
            "gradient_clipping": MAX_NORM,
            "zero_optimization": zero,
            "bf16": {"enabled": self.params[0].dtype == torch.bfloat16},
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


class PerTensorAdd(Contender):
    """Megatron's way without overlap, for a machine that lacks it."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        numels = [param.numel() for param in self.params]
        self._buffer = torch.zeros(sum(numels), device=task.device)
        parts = zip(self.params, self._buffer.split(numels), strict=True)
        self._views = views = {param: part.view_as(param) for param, part in parts}

        def accumulate(param: torch.Tensor) -> None:
            views[param].add_(param.grad)
            param.grad = None

        for param in self.params:
            param.register_post_accumulate_grad_hook(accumulate)

    def zero(self) -> None:
        self._buffer.zero_()

    def finish(self) -> None:
        if dist.get_world_size() > 1:
            dist.all_reduce(self._buffer.div_(dist.get_world_size()))

    def gradients(self) -> list[torch.Tensor | None]:
        return list(self._views.values())


def _ddp(task: Task) -> str:
    return "torch DDP, finding unused" if task.workload.leaves_unused else "torch DDP"


def unsharded(task: Task) -> Entrants:
    """With their default bucket sizes."""
    return {
        f"{_ddp(task)}, bucket views": TorchDDP,
        f"{_ddp(task)}, batched copy": functools.partial(TorchDDP, batched_grad_copy=True),
        "torch DDP, static graph": functools.partial(TorchDDP, static_graph=True),
        "Megatron Core": functools.partial(Megatron, overlap=False),
        "Megatron Core, overlap": functools.partial(Megatron, overlap=True),
    }


def with_small_buckets(task: Task) -> Entrants:
    ddp = functools.partial(TorchDDP, bucket_cap_mb=SMALL_BUCKET_MB)
    megatron = functools.partial(Megatron, overlap=True, bucket_numel=SMALL_BUCKET_MB * 2**18)
    entrants: Entrants = {_ddp(task): ddp, "Megatron Core, overlap": megatron}
    if task.workload.build_using_all:
        entrants["torch DDP, running idle experts"] = functools.partial(ddp, use_all=True)
    return {f"{name}, {SMALL_BUCKET_MB} MiB buckets": build for name, build in entrants.items()}


def sharded(bucket_mb: int | None) -> Entrants:
    entrants = {
        "ZeroRedundancyOptimizer": ZeroRedundancy,
        "DeepSpeed ZeRO 1": functools.partial(DeepSpeed, stage=1),
        "DeepSpeed ZeRO 2": functools.partial(DeepSpeed, stage=2),
        "fairscale": Fairscale,
    }
    suffix = f", {bucket_mb} MiB buckets" if bucket_mb else ""
    return {
        name + suffix: functools.partial(build, bucket_mb=bucket_mb)
        for name, build in entrants.items()
    }
