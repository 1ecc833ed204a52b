"""The host memory that background saves copy their tensors to.

One save leaves it to the next, since a copy into fresh pages takes about ten times as long. A save
calls stage() only once the one before it is over.
"""

import collections

import torch
from torch.distributed.checkpoint import staging

_copies: list[torch.Tensor] = []


def release() -> None:
    _copies.clear()


@torch.inference_mode(False)
def _make_room(tensors: list[torch.Tensor]) -> None:
    spare = collections.defaultdict(list)
    while _copies:
        spare[_copies[-1].shape, _copies[-1].dtype].append(_copies.pop())
    fitting = (spare[tensor.shape, tensor.dtype] for tensor in tensors)
    reused = [candidates.pop() if candidates else None for candidates in fitting]
    # What does not fit goes before anything is allocated.
    spare.clear()
    for tensor, copy in zip(tensors, reused, strict=True):
        if copy is None:
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        _copies.append(copy)


def stage(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copies them on the current stream, and waits. The copies last until the next call."""
    _make_room(tensors)
    # DefaultStager would copy the whole storage of each view. This one's own cache would be pinned
    # for good, and needs an accelerator.
    stager = staging.BlockingAsyncStager(cache_staged_state_dict=True)
    stager.state_dict_cache = {"tensors": list(_copies)}
    return stager.stage({"tensors": tensors})["tensors"]
