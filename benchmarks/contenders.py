"""One interface to every way of reducing gradients, with the bare model and gradbuf's own ways."""

from __future__ import annotations

import contextlib
import functools
import gc
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from workloads import Workload

import gradbuf

# With these a step moves each weight by LR * g / (|g| + 1), so the weights show the gradients that
# a sharded contender cannot. The kernels do the same work as with any other settings.
ADAMW: dict[str, Any] = {"lr": 0.02, "betas": (0.0, 0.0), "eps": 1.0, "weight_decay": 0.0}
MAX_NORM = 1e3

_spare_groups: list[dist.ProcessGroup] = []


class Unsuited(Exception):
    """Why a contender cannot run a case."""


@dataclass(frozen=True)
class Task:
    workload: Workload
    device: torch.device
    microbatches: int = 1
    updates: bool = False
    """Whether a step ends with clipping and AdamW."""
    autocast: torch.dtype | None = None

    def batches(self, step: int) -> list[Any]:
        first = step * self.microbatches
        return [self.workload.batch(first + index) for index in range(self.microbatches)]

    def build_using_all(self) -> nn.Module:
        workload = self.workload
        if workload.leaves_unused and workload.build_using_all is None:
            raise Unsuited("it needs every parameter in every backward")
        return (workload.build_using_all or workload.build)()


class Contender:
    """The model with no wrapper."""

    wire_dtype = torch.float32

    def __init__(self, task: Task, module: nn.Module | None = None) -> None:
        self.task = task
        self.module = self.model = task.workload.build() if module is None else module
        self.params = [param for param in self.module.parameters() if param.requires_grad]
        self._groups: list[dist.ProcessGroup] = []

    @functools.cached_property
    def optimizer(self) -> Any:
        return torch.optim.AdamW(self.params, fused=True, **ADAMW)

    def own_group(self) -> dist.ProcessGroup:
        """Several of gradbuf's wrappers on one group cost a message that a lone one does not."""
        self._groups.append(_spare_groups.pop() if _spare_groups else dist.new_group())
        return self._groups[-1]

    def close(self) -> None:
        _spare_groups.extend(self._groups)
        vars(self).clear()
        gc.collect()

    def zero(self) -> None:
        for param in self.params:
            param.grad = None

    def microbatch(self, last: bool) -> contextlib.AbstractContextManager[object]:
        local = not last and self.model is not self.module
        return self.model.no_sync() if local else contextlib.nullcontext()

    def forward(self, batch: Any) -> torch.Tensor:
        if self.task.autocast is None:
            return self.model(batch)
        with torch.autocast(self.task.device.type, self.task.autocast):
            return self.model(batch)

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def finish(self) -> None:
        """Whatever else it takes until the gradients are reduced."""

    def update(self) -> None:
        nn.utils.clip_grad_norm_(self.params, MAX_NORM, foreach=True)
        self.optimizer.step()

    def gradients(self) -> list[torch.Tensor | None]:
        return [param.grad for param in self.params]

    def weights(self) -> list[torch.Tensor]:
        return [param.detach().clone() for param in self.params]

    def step(self, batches: Sequence[Any]) -> None:
        self.zero()
        for number, batch in enumerate(batches, 1):
            with self.microbatch(last=number == len(batches)):
                self.backward(self.forward(batch))
        self.finish()
        if self.task.updates:
            self.update()


class Oracle(Contender):
    """Plain autograd, and then an all-reduce of each gradient in fp32."""

    def finish(self) -> None:
        self.means = []
        for param in self.params:
            grad = torch.zeros_like(param) if param.grad is None else param.grad.to_dense()
            mean = grad.float().contiguous() / dist.get_world_size()
            dist.all_reduce(mean)
            self.means.append(mean)
            param.grad = torch.empty_like(param).copy_(mean)

    def gradients(self) -> list[torch.Tensor | None]:
        return list(self.means)


class Gradbuf(Contender):
    """With torch's clipping and AdamW."""

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(task)
        self.wire_dtype = options.get("wire_dtype", torch.float32)
        self.model = gradbuf.DistributedDataParallel(
            self.module, process_group=self.own_group(), **options
        )

    def gradients(self) -> list[torch.Tensor | None]:
        return [param.main_grad for param in self.params]


class GradbufAdamW(Gradbuf):
    def __init__(
        self,
        task: Task,
        shard: bool = False,
        overlap_gather: bool = False,
        moments_dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> None:
        super().__init__(task, **options)
        self.optimizer = gradbuf.optim.AdamW(
            self.params,
            max_grad_norm=MAX_NORM,
            shard=shard,
            overlap_gather=overlap_gather,
            moments_dtype=moments_dtype,
            **ADAMW,
        )

    def update(self) -> None:
        self.optimizer.step()


@contextlib.contextmanager
def _megatron_on(device: torch.device) -> Iterator[None]:
    real = torch.cuda.current_device, torch.cuda.current_stream
    if device.type == "cpu":
        torch.cuda.current_device, torch.cuda.current_stream = lambda: device, lambda: None
    try:
        yield
    finally:
        torch.cuda.current_device, torch.cuda.current_stream = real


class Megatron(Contender):
    """Core's wrapper, or gradbuf's in its place. Core's optimizers need CUDA, so torch's steps."""

    def __init__(
        self, task: Task, overlap: bool, ours: bool = False, bucket_numel: int | None = None
    ) -> None:
        from megatron.core import distributed, process_groups_config, transformer

        from gradbuf.integrations import megatron

        super().__init__(task, task.build_using_all() if overlap and not ours else None)
        data = self.own_group() if ours else dist.group.WORLD
        alone = types.SimpleNamespace(rank=lambda: 0, size=lambda: 1)
        groups = process_groups_config.ProcessGroupCollection(
            dp=data, dp_cp=data, expt_dp=data, tp=alone, pp=alone, ep=alone
        )
        config = transformer.TransformerConfig(
            num_layers=1, num_attention_heads=1, gradient_accumulation_fusion=False
        )
        ddp_config = distributed.DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, overlap_grad_reduce=overlap, bucket_size=bucket_numel
        )
        wrapper = (megatron if ours else distributed).DistributedDataParallel
        with _megatron_on(task.device):
            self.model = wrapper(config, ddp_config, self.module, pg_collection=groups)

    def zero(self) -> None:
        self.model.zero_grad_buffer()

    def backward(self, loss: torch.Tensor) -> None:
        with _megatron_on(self.task.device):
            loss.backward()

    def finish(self) -> None:
        with _megatron_on(self.task.device):
            self.model.finish_grad_sync()

    def update(self) -> None:
        for param in self.params:
            param.grad = param.main_grad
        super().update()
        super().zero()

    def gradients(self) -> list[torch.Tensor | None]:
        return [param.main_grad for param in self.params]
