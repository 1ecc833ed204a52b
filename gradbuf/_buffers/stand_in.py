"""Plain parameters that stand in for DTensors, so that the buffer and the kernels see local shards.

Note [Stand-ins] in csrc/torch_internals/outer_param.h says when the reducer calls these.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from gradbuf import _C, _devices
from gradbuf._torch import dtensors


class StandIn:
    """`plain` has the memory of the DTensor `outer`, and its `.grad` that of `outer.grad`."""

    def __init__(self, name: str, outer: nn.Parameter) -> None:
        self._name = name
        self.outer = outer
        self.plain = nn.Parameter(dtensors.local_of(outer).detach(), outer.requires_grad)
        self._grad_dtype: torch.dtype | None = None
        # The id and the version of `outer.grad` when the two last agreed.
        self._seen = (0, 0)
        self._hook: RemovableHandle | None = None

    def attach(self) -> None:
        """Call once any earlier wrapper has let go of the parameter."""
        self.plain.grad_dtype = self._grad_dtype = self.outer.grad_dtype
        self._hook_outer()

    def _hook_outer(self) -> None:
        """Has autograd give each gradient the parameter's placements, as by summing a Partial one.

        The ranks of a mesh run their graphs in one order. Left to a later `grad += new`, the sums
        would come in the caller's order, and torch's zero-bubble schedules take theirs from a set.
        """
        mesh, placements = dtensors.mesh_of(self.outer), dtensors.placements_of(self.outer)

        @unserializable_hook
        def place(grad: Any) -> Any:
            if not dtensors.is_dtensor(grad):
                return None
            # Autograd guards only the DTensor for this stream, and that has no memory of its own.
            _devices.retain_for_current_stream(dtensors.arrived_local_of(grad))
            return None if grad.placements == placements else grad.redistribute(mesh, placements)

        # A frozen parameter takes no hook, and keeps one that it has.
        trainable = self.outer.requires_grad
        self._hook = self.outer.requires_grad_().register_hook(place)
        self.outer.requires_grad_(trainable)

    def move_outer(self) -> None:
        """Call when `plain` has been given other memory."""
        dtensors.set_local(self.outer, self.plain.detach())

    def follow_outer(self) -> None:
        """The user may have given the local shard other memory."""
        if (local := dtensors.local_of(self.outer)).data_ptr() != self.plain.data_ptr():
            self.plain.data = local

    def _shard_of(self, grad: torch.Tensor) -> torch.Tensor:
        if not dtensors.is_dtensor(grad):
            raise RuntimeError(
                f"gradbuf: '{self._name}' is a DTensor, and its .grad is a plain tensor. Assign a "
                "DTensor, as from DTensor.from_local()."
            )
        if grad.requires_grad:
            raise RuntimeError(
                f"gradbuf: '{self._name}' is a DTensor, whose .grad cannot have a graph. In place "
                "of backward(create_graph=True), use torch.autograd.grad(create_graph=True)."
            )
        return dtensors.shard_like(grad, self.outer)

    def _shows_plain_grad(self) -> bool:
        grad = self.outer.grad
        return grad is not None and dtensors.local_of(grad) is self.plain.grad

    def _note(self, grad: torch.Tensor) -> bool:
        """Returns whether it has been edited."""
        before, self._seen = self._seen, (id(grad), dtensors.version_of(grad))
        return before != self._seen

    def read_outer(self) -> None:
        """Collective over the mesh if a `.grad` with other placements has been assigned."""
        outer, plain = self.outer, self.plain
        self.follow_outer()
        if plain.requires_grad != outer.requires_grad:
            plain.requires_grad_(outer.requires_grad)
        if (grad := outer.grad) is None:
            plain.grad = None
        elif not self._shows_plain_grad():
            plain.grad = self._shard_of(grad)
            self.write_outer()
        elif self._note(grad):
            # An operation on a DTensor does not move its local tensor's version.
            torch.autograd.graph.increment_version(dtensors.local_of(grad))

    def write_outer(self) -> None:
        if (local := self.plain.grad) is None:
            self.outer.grad = None
            return
        if not self._shows_plain_grad():
            if self.plain.grad_dtype is None:
                self.outer.grad_dtype = None
            self.outer.grad = dtensors.placed_like(local, self.outer)
        assert self.outer.grad is not None
        self._note(self.outer.grad)

    def pass_gradient_in(self) -> None:
        """Call while `outer.grad` has only what AccumulateGrad has just stored."""
        grad = self.outer.grad
        # An alias, so that the slot sees that the memory has other users before it writes there.
        self.plain.grad = None if grad is None else self._shard_of(grad).detach()

    @contextlib.contextmanager
    def releasing(self) -> Iterator[None]:
        """Around the buffer's release of `plain`. Not collective."""
        if self._hook is not None:
            self._hook.remove()
        ours = self._shows_plain_grad()
        grad, self.outer.grad = self.outer.grad, None
        if not ours:
            self.plain.grad = None
        yield
        if self._hook is not None and self.outer.grad_dtype is None:
            self.outer.grad_dtype = self._grad_dtype
        if ours:
            self.write_outer()
        elif grad is not None:
            self.outer.grad = grad.to(self.outer.grad_dtype or grad.dtype)


class StandIns:
    """Those of one reducer. The extension calls these methods by name."""

    def __init__(self, by_slot: dict[int, StandIn]) -> None:
        self.by_slot = by_slot

    def attach_to(self, reducer: _C.Reducer) -> None:
        """Before the reducer sets its own hooks."""
        for stand_in in self.by_slot.values():
            stand_in.attach()
        if self.by_slot:
            reducer.set_outer_params({slot: s.outer for slot, s in self.by_slot.items()}, self)

    def read_outer_grads(self) -> None:
        for stand_in in self.by_slot.values():
            stand_in.read_outer()

    def write_outer_grads(self) -> None:
        for stand_in in self.by_slot.values():
            stand_in.write_outer()

    def pass_gradient_in(self, slot: int) -> None:
        self.by_slot[slot].pass_gradient_in()

    @contextlib.contextmanager
    def releasing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for stand_in in self.by_slot.values():
                stack.enter_context(stand_in.releasing())
            yield
