"""AdamW's moments in bf16: converting them, and keying the random bits that round them."""

import array
import zlib
from typing import NamedTuple

import torch

from gradbuf.kernels.rounding_reference import LARGEST
from gradbuf.optim._state import LocalParam, State, is_opaque
from gradbuf.optim._work import Work

NAMES = ("exp_avg", "exp_avg_sq")
# What torch.compile and activation checkpointing put into a parameter's name.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def check_dtype(dtype: object) -> None:
    if dtype is not torch.float32 and dtype is not torch.bfloat16:
        why = " Squared gradients underflow in it." if dtype is torch.float16 else ""
        raise ValueError(
            f"gradbuf: moments_dtype must be torch.float32 or torch.bfloat16, not {dtype!r}.{why}"
        )


def cast(moment: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounds to nearest, except that a finite value stays finite."""
    if dtype is torch.bfloat16 and moment.dtype in (torch.float32, torch.float64):
        moment = torch.where(moment.isinf(), moment, moment.clamp(-LARGEST, LARGEST))
    return moment.to(dtype)


def in_dtype(state: State, dtype: torch.dtype) -> State:
    plain = (n for n in NAMES if torch.is_tensor(state.get(n)) and not is_opaque(state[n]))
    return state | {name: cast(state[name], dtype) for name in plain}


def _key_of(local: LocalParam) -> int:
    """Equal wherever the parameter has a copy, and in every run that can load its checkpoint."""
    if local.engine.settings.position.pipeline[1] > 1:
        # The copies of a tied weight have a name of their own on each stage.
        return zlib.crc32(repr(tuple(local.param.shape)).encode())
    parts = (part for part in local.name.split(".") if part not in _WRAPPERS)
    return zlib.crc32(".".join(parts).encode())


class RoundingKeys(NamedTuple):
    """The keys of a kernel's Rounding, for one Work."""

    work: Work
    cells: bytes

    @staticmethod
    def of(work: Work) -> "RoundingKeys":
        cells = array.array("q")
        for local, _, position in work:
            cells.extend((position, _key_of(local), local.shard.start if local.shard else 0))
        return RoundingKeys(work, cells.tobytes())
