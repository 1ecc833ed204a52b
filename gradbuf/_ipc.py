"""Lets another process open a weight or a `.grad` whose storage lies inside one of our tensors.

CUDA's allocator makes a handle only for the address at which an allocation begins. So the whole
allocation is shared, and the handle is narrowed to the part.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

_wholes: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


@functools.cache
def _narrow_handles() -> None:
    storages: Any = torch.UntypedStorage
    share = storages._share_cuda_

    def share_part(part: torch.UntypedStorage) -> Any:
        for whole in _wholes:
            start = part.data_ptr() - whole.data_ptr()
            # The receiver keeps one storage for each offset, so offset 0 stays the whole's.
            if part.device == whole.device and 0 <= start < whole.nbytes():
                device, handle, _, offset, *rest = share(whole)
                return device, handle, (part if start else whole).nbytes(), offset + start, *rest
        return share(part)

    storages._share_cuda_ = share_part


def allow_sharing_parts(whole: torch.Tensor) -> torch.Tensor:
    if not whole.is_cpu:
        _narrow_handles()
        _wholes.add(whole.untyped_storage())
    return whole
