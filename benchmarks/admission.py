"""Builds a case's contenders, and admits those whose results are plain autograd's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from contenders import Contender, Oracle, Task, Unsuited
from results import is_ours

BARE = "no wrapper"
# torch's DDP and Megatron settle on their buckets in the first two.
CHECKED_STEPS = 3


@dataclass
class Field:
    admitted: dict[str, Contender]
    skipped: dict[str, str]


def _results(contender: Contender) -> list[torch.Tensor]:
    """The last step's gradients, or how far the steps have moved the weights."""
    task = contender.task
    before = contender.weights() if task.updates else []
    for step in range(CHECKED_STEPS):
        batches = task.batches(step)
        # For dropout.
        torch.manual_seed(step)
        contender.step(batches)
    if task.updates:
        return [after - start for after, start in zip(contender.weights(), before, strict=True)]
    pairs = zip(contender.params, contender.gradients(), strict=True)
    return [torch.zeros_like(param) if grad is None else grad for param, grad in pairs]


def _is_right(contender: Contender, expected: Sequence[torch.Tensor]) -> bool:
    task = contender.task
    errors = []
    weights = contender.weights() if task.updates else [None] * len(expected)
    for param, found, want, weight in zip(
        contender.params, _results(contender), expected, weights, strict=True
    ):
        # A sum in 16 bits is rounded for each rank and microbatch.
        roundings = 2 * max(dist.get_world_size(), task.microbatches)
        rounding = max(torch.finfo(dtype).eps for dtype in (param.dtype, contender.wire_dtype))
        allowed = min(max(1e-4, roundings * rounding), 0.1) * want.norm()
        if weight is not None:
            # A small move is lost in the rounding of the weight itself.
            allowed += CHECKED_STEPS * torch.finfo(weight.dtype).eps * weight.norm()
        errors.append(~((found.float() - want).norm() <= allowed))
    wrong = torch.stack(errors).sum()
    dist.all_reduce(wrong)
    return not wrong


@contextlib.contextmanager
def assemble(task: Task, entrants: Mapping[str, Callable[[Task], Contender]]) -> Iterator[Field]:
    """A peer that is missing, fails or is wrong is skipped. A fault of gradbuf's ends the run."""
    expected = _results(Oracle(task))
    field, built = Field({}, {}), []
    for name, build in entrants.items():
        try:
            built.append(build(task))
            if name == BARE or _is_right(built[-1], expected):
                field.admitted[name] = built[-1]
            elif is_ours(name):
                raise SystemExit(f"{name} gives wrong gradients.")
            else:
                field.skipped[name] = "its gradients are wrong"
        except ModuleNotFoundError as error:
            field.skipped[name] = f"{(error.name or 'it').partition('.')[0]} is not installed"
        except Unsuited as reason:
            field.skipped[name] = str(reason)
        except Exception as error:
            if is_ours(name):
                raise
            field.skipped[name] = f"it failed with {error!r:.160}"
    del expected
    yield field
    for contender in built:
        contender.close()
