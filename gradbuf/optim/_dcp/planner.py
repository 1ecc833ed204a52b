"""Stands between torch's load() and its planner, and reads what that planner cannot."""

import contextlib
import dataclasses
import io
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import LoadPlan, Metadata, ReadItem
from torch.distributed.checkpoint.planner import LoadItemType

from gradbuf.optim._dcp import template
from gradbuf.optim._dcp.stored import StoredKeys


@contextlib.contextmanager
def fitting_templates(state_dict: dict[str, Any], inner: Any) -> Iterator[Any]:
    """Yields the planner for one load. It is `inner` unless the state has one of our optimizers."""
    with contextlib.ExitStack() as stack:
        roots = [stack.enter_context(root) for root in list(template.roots_in(state_dict))]
        fitting = template.Fitting(getattr(inner, "allow_partial_load", False))
        stack.callback(fitting.unhide)
        yield _Planner(inner, roots, fitting) if roots else inner


class _Planner:
    """It is no subclass of LoadPlanner, so that every method which it lacks is the inner one's."""

    def __init__(self, inner: Any, roots: list[template.Root], fitting: template.Fitting) -> None:
        self._inner, self._roots, self._fitting = inner, roots, fitting
        self._unread_objects = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Metadata, *args: Any, **kwargs: Any
    ) -> None:
        keys = StoredKeys(metadata)
        for root in self._roots:
            self._fitting.fit(root, keys)
        self._inner.set_up_planner(state_dict, metadata, *args, **kwargs)

    def create_local_plan(self) -> LoadPlan:
        plan = self._inner.create_local_plan()
        own = (read.item for read in self._fitting.reads.values())
        return dataclasses.replace(plan, items=[*plan.items, *own])

    def finish_plan(self, plan: LoadPlan) -> LoadPlan:
        plan = self._inner.finish_plan(plan)
        self._unread_objects = sum(item.type == LoadItemType.BYTE_IO for item in plan.items)
        return plan

    def load_bytes(self, item: ReadItem, value: io.BytesIO) -> None:
        if read := self._fitting.reads.get(item.dest_index.fqn):
            read.deliver(value)
        else:
            self._inner.load_bytes(item, value)
        self._unread_objects -= 1
        if self._unread_objects == 0:
            # The groups have been read, and torch still passes an error on to all ranks.
            self._fitting.settle_stateless()

    def resolve_tensor(self, item: ReadItem) -> torch.Tensor:
        if read := self._fitting.reads.get(item.dest_index.fqn):
            return torch.empty(item.lengths, dtype=read.dtype, device="cpu")
        return self._inner.resolve_tensor(item)

    def commit_tensor(self, item: ReadItem, tensor: torch.Tensor) -> None:
        if read := self._fitting.reads.get(item.dest_index.fqn):
            read.deliver(tensor)
        else:
            self._inner.commit_tensor(item, tensor)
