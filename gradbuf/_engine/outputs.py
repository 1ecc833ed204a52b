"""Finds the tensors through which a backward will enter a wrapped module."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from gradbuf._torch import tree_map_only


def _tensors(value: object, seen: set[int]) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
        return
    if isinstance(value, Mapping):
        children = list(value.values())
    elif isinstance(value, (list, tuple)):
        children = list(value)
    elif dataclasses.is_dataclass(value):
        children = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        return
    if id(value) not in seen:
        seen.add(id(value))
        for child in children:
            yield from _tensors(child, seen)


def _with_node(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_inference():
        return tensor
    return (tensor if tensor.requires_grad else tensor.detach().requires_grad_()).clone()


def entry_points(output: Any, training: bool) -> tuple[Any, list[torch.Tensor]]:
    """Returns the output, and those of its tensors that have an autograd node.

    A forward that used no parameter may have none. The other ranks still need this rank's
    backward, so such outputs are given one.
    """
    tensors = list(_tensors(output, set()))
    has_nodes = any(tensor.grad_fn is not None for tensor in tensors)
    if not has_nodes and (training or any(tensor.requires_grad for tensor in tensors)):
        output = tree_map_only(torch.Tensor, _with_node, output)
        tensors = list(_tensors(output, set()))
    return output, [tensor for tensor in tensors if tensor.grad_fn is not None]
