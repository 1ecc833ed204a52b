"""What a parameter shows under shard_grads: a `.grad` that is a shard, and no `main_grad`."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from gradbuf import _C, _torch
from gradbuf._buffers.shard import Shard
from gradbuf._buffers.sharded_grad import ADD, SCALE, ShardedGrad, listed
from gradbuf._comm import CommContext


@dataclass
class StagedValues:
    """A shard of the mean, and whatever this rank has added since the last sync."""

    reducer: _C.Reducer
    slot: int
    shard: Shard
    owned: torch.Tensor
    comm: CommContext

    def _await_failed_backward(self) -> None:
        """Its buckets may still be adding to the shard. On several ranks, the abort drops them."""
        if self.comm.world == 1 and self.reducer.in_pass:
            self.comm.sequencer.check_idle(self.reducer, "Editing a sharded .grad")

    def zero(self) -> None:
        self._await_failed_backward()
        self.owned.zero_()
        self.reducer.staged_slot(self.slot).note_zeroed()

    def scale(self, operator: Any, factor: Any) -> None:
        self._await_failed_backward()
        slot = self.reducer.staged_slot(self.slot)
        factor = factor.reshape(()) if torch.is_tensor(factor) else factor
        operator(self.owned, factor)
        if slot.has_extra:
            operator(slot.extra_to_edit(), factor)
        # See Note [Lineage] in csrc/slot/staged_slot.h. Reading a tensor makes the host wait.
        if slot.lineage and self.reducer.grads([]).left_local:
            slot.note_event(zlib.crc32(f"{operator} {float(factor)!r}".encode()))

    def to_add_to(self) -> torch.Tensor:
        return self.shard.reshape(self.reducer.staged_slot(self.slot).extra_to_edit())


class StagedGrad(ShardedGrad):
    """Its `_source` has only the parameter's shape."""

    _behind: StagedValues | None = None

    @staticmethod
    def of(parameter: str, values: StagedValues) -> StagedGrad:
        like = values.owned.new_empty(()).expand(values.shard.shape)
        grad = StagedGrad(parameter, like, _no_local_sums)
        grad._behind = values
        return grad

    @property
    def values_behind(self) -> StagedValues | None:
        """None once it is retired."""
        return self._source.values_behind if isinstance(self._source, StagedGrad) else self._behind

    def retire(self) -> None:
        self._behind = None
        super().retire()

    @classmethod
    def edit(cls, func: Any, args: Any, kwargs: Any, zeroes: bool) -> None:
        targets = listed(args[0])
        operands = listed(args[1]) if len(args) > 1 else [None]
        operands *= len(targets) // len(operands)
        operator: Any = (SCALE | ADD).get(func.overloadpacket)
        for grad, operand in zip(targets, operands, strict=True):
            if not isinstance(grad, StagedGrad):
                grad.zero_() if zeroes else operator(grad, operand, *args[2:], **kwargs)
            elif (values := grad.values_behind) is None:
                continue
            elif zeroes:
                values.zero()
            elif func.overloadpacket in SCALE:
                values.scale(operator, operand)
            else:
                operator(values.to_add_to(), operand, *args[2:], **kwargs)


def _no_local_sums() -> None:
    """A shard always holds a mean, so there is nothing to resume."""


class AbsentMainGrad(torch.Tensor):
    """A tensor, so that any use of it comes here for its error."""

    _parameter: str

    __torch_function__ = _torch.disabled_torch_function

    def __new__(cls, parameter: str, like: torch.Tensor) -> AbsentMainGrad:
        with torch.inference_mode(False):
            absent = _torch.make_wrapper_subclass(
                cls, like.shape, dtype=torch.float32, device=like.device
            )
        absent._parameter = parameter
        return absent

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<main_grad of '{self._parameter}', absent under shard_grads=True>"

    def refuse(self) -> NoReturn:
        raise RuntimeError(
            f"gradbuf: with shard_grads=True no rank has the whole main_grad of '{self._parameter}'"
            ". For its norm, call optimizer.grad_norms(). To read it or add into it, wrap the "
            "model without shard_grads."
        )

    def data_ptr(self) -> NoReturn:
        self.refuse()

    def tolist(self) -> NoReturn:
        self.refuse()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        leaves = _torch.tree_leaves((args, kwargs))
        next(leaf for leaf in leaves if isinstance(leaf, cls)).refuse()
