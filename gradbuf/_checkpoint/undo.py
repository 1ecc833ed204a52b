"""Puts a model and an optimizer back as they were, when a load fails on any rank."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from gradbuf._torch.dtensors import is_dtensor, local_of, placed_like
from gradbuf.optim import _state
from gradbuf.optim._interface import gradients_of, undone_on_error


@contextlib.contextmanager
def of_model(model: nn.Module) -> Iterator[None]:
    before = model.state_dict()
    for key, value in before.items():
        if torch.is_tensor(value) and value.is_meta:
            continue
        if is_dtensor(value):
            before[key] = placed_like(local_of(value).to("cpu", copy=True), value)
        elif torch.is_tensor(value):
            before[key] = value.to("cpu", copy=True)
        else:
            before[key] = copy.deepcopy(value)
    try:
        yield
    except BaseException:
        model.load_state_dict(before)
        raise


def of_optimizer(optimizer: torch.optim.Optimizer) -> contextlib.AbstractContextManager[None]:
    """It calls no load_state_dict(), whose hooks could fail again and which may round the state."""
    if gradients_of(optimizer):
        return undone_on_error(optimizer)
    return _of_everything_in(optimizer)


def _reachable(optimizer: torch.optim.Optimizer) -> list[Any]:
    """The containers and tensors in its attributes, and in those of optimizers that it wraps."""
    params = {id(param) for group in optimizer.param_groups for param in group["params"]}
    found: dict[int, Any] = {}
    pending: list[Any] = [vars(optimizer)]
    while pending:
        value = pending.pop()
        if id(value) in found or id(value) in params:
            continue
        if isinstance(value, torch.optim.Optimizer):
            pending.append(vars(value))
        elif isinstance(value, (dict, list, tuple)):
            found[id(value)] = value
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, torch.Tensor):
            found[id(value)] = local_of(value)
    return list(found.values())


@contextlib.contextmanager
def _of_everything_in(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    values = _reachable(optimizer)
    dicts = [(value, dict(value)) for value in values if isinstance(value, dict)]
    lists = [(value, list(value)) for value in values if isinstance(value, list)]
    tensors = [(v, _state.moved(v, "cpu", copy=True)) for v in values if torch.is_tensor(v)]
    try:
        yield
    except BaseException:
        for mapping, items in dicts:
            mapping.clear()
            mapping.update(items)
        for sequence, elements in lists:
            sequence[:] = elements
        with torch.no_grad():
            for tensor, backup in tensors:
                tensor.copy_(backup)
        raise
