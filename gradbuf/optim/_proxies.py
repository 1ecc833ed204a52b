"""A master, as an inner optimizer sees it for the length of one call."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from gradbuf.optim._methods import storage_of


@dataclass
class MasterProxy:
    param: torch.Tensor
    proxy: torch.Tensor
    """Stands in the optimizer's group. It has no memory outside a loan."""
    master: torch.Tensor
    grad: torch.Tensor | None
    replaced: bool = False
    """Whether the optimizer has assigned `.data`."""
    final_grad: torch.Tensor | None = None

    def begin(self) -> None:
        self.proxy.data = self.master
        self.proxy.requires_grad_(self.param.requires_grad)
        self.proxy.grad = self.grad

    def pass_on_attributes(self) -> None:
        """After end(), gives the parameter what was assigned to the proxy."""
        self.param.requires_grad_(self.proxy.requires_grad)
        if self.final_grad is self.grad:
            return
        if self.final_grad is None:
            self.param.grad = None
        elif self.grad is not None and self.param.grad_dtype in (None, self.grad.dtype):
            self.grad.copy_(self.final_grad)
        else:
            self.param.grad = self.final_grad.to(self.param.grad_dtype)


def end(loans: list[MasterProxy], optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """Leaves the optimizers' values in the masters. The groups must still have the proxies."""
    for loan in loans:
        loan.final_grad = loan.proxy.grad
        loan.replaced = storage_of(loan.proxy) != storage_of(loan.master)
    if replaced := [loan for loan in loans if loan.replaced]:
        # After a swap, an optimizer has kept the memory that is about to be overwritten.
        homes = {storage_of(loan.master) for loan in replaced}
        for optimizer in optimizers:
            listed = {id(param) for group in optimizer.param_groups for param in group["params"]}
            for kept in tree_leaves(vars(optimizer)):
                if storage_of(kept) in homes and id(kept) not in listed:
                    kept.data = kept.data.clone()
        for loan in replaced:
            loan.master.copy_(loan.proxy.detach())
    for loan in loans:
        loan.proxy.grad = None
        loan.proxy.data = loan.master.new_empty(0)
