"""A master, as an inner optimizer sees it for the length of one call."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from gradbuf._torch import tree_leaves
from gradbuf.optim._methods import storage_of


@dataclass
class MasterProxy:
    param: torch.Tensor
    tensor: torch.Tensor
    """Stands in the optimizer's group. It has no memory between calls."""
    master: torch.Tensor
    grad: torch.Tensor | None
    replaced: bool = False
    """Whether the optimizer has assigned `.data`."""
    final_grad: torch.Tensor | None = None

    def begin(self) -> None:
        self.tensor.data = self.master
        self.tensor.requires_grad_(self.param.requires_grad)
        self.tensor.grad = self.grad

    def pass_on_attributes(self) -> None:
        """After end(), gives the parameter what was assigned to the proxy."""
        self.param.requires_grad_(self.tensor.requires_grad)
        if self.final_grad is self.grad:
            return
        if self.final_grad is None:
            self.param.grad = None
        elif self.grad is not None and self.param.grad_dtype in (None, self.grad.dtype):
            self.grad.copy_(self.final_grad)
        else:
            self.param.grad = self.final_grad.to(self.param.grad_dtype)


def end(proxies: list[MasterProxy], optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """Leaves the optimizers' values in the masters. The groups must still have the proxies."""
    for proxy in proxies:
        proxy.final_grad = proxy.tensor.grad
        proxy.replaced = storage_of(proxy.tensor) != storage_of(proxy.master)
    if replaced := [proxy for proxy in proxies if proxy.replaced]:
        # After a swap, an optimizer has kept the memory that is about to be overwritten.
        homes = {storage_of(proxy.master) for proxy in replaced}
        for optimizer in optimizers:
            listed = {id(param) for group in optimizer.param_groups for param in group["params"]}
            for kept in tree_leaves(vars(optimizer)):
                if storage_of(kept) in homes and id(kept) not in listed:
                    kept.data = kept.data.clone()
        for proxy in replaced:
            proxy.master.copy_(proxy.tensor.detach())
    for proxy in proxies:
        proxy.tensor.grad = None
        proxy.tensor.data = proxy.master.new_empty(0)
