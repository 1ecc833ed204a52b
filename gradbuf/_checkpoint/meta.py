"""Gives memory to the tensors of a model that was built on the meta device."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from gradbuf._torch import dtensors


def _twin_with_memory(tensor: torch.Tensor) -> torch.Tensor:
    device = torch.get_default_device()
    if dtensors.is_dtensor(tensor):
        device = torch.device(dtensors.mesh_of(tensor).device_type)
    twin = torch.empty_like(tensor, device="cpu" if device.type == "meta" else device)
    if isinstance(tensor, nn.Parameter):
        twin = nn.Parameter(twin, tensor.requires_grad)
    twin.__class__ = type(tensor)
    vars(twin).update(vars(tensor))
    return twin


@contextlib.contextmanager
def materialised(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """They stay the same objects, so ties and optimizers hold. An error makes them meta again."""
    swapped = []
    try:
        for tensor in tensors:
            if tensor.is_meta:
                twin = _twin_with_memory(tensor)
                torch.utils.swap_tensors(tensor, twin)
                swapped.append((tensor, twin))
        yield
    except BaseException:
        for tensor, twin in swapped:
            torch.utils.swap_tensors(tensor, twin)
        raise
