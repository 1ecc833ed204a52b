"""Brings small tensors to a device without making the host wait."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from gradbuf import _devices

# A step has up to four tables and grad_norms() three more, and a process seldom more than a few
# optimizers.
_KEPT_TABLES = 32


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """torch.tensor(values, device=...) would make the host wait for the device."""
    pinned = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type != "cpu")
    return pinned.to(device, non_blocking=True)


def upload_together(
    vectors: Sequence[Sequence[float | torch.Tensor]], device: torch.device
) -> tuple[torch.Tensor, ...]:
    """As float64, in one copy. A value that is on a device already is copied there, not read."""
    values = [value for vector in vectors for value in vector]
    remote = {i: v for i, v in enumerate(values) if isinstance(v, torch.Tensor) and not v.is_cpu}
    numbers = [0.0 if index in remote else float(value) for index, value in enumerate(values)]
    uploaded = upload(numbers, torch.float64, device)
    for index, value in remote.items():
        uploaded[index].copy_(value.detach().reshape(()))
    return uploaded.split_with_sizes(list(map(len, vectors)))


def kept_table(cells: bytes, rows: int, device: torch.device) -> torch.Tensor:
    """A read-only int64 table. It is uploaded only if this stream has not had it lately.

    Its contents are all that says whether it is current, and it keeps no tensor alive.
    """
    return _kept_table(cells, rows, device, _devices.current_stream(device))


def drop_kept_tables() -> None:
    """Each was used only on the stream that allocated it, so its memory may be reused at once."""
    _kept_table.cache_clear()


@functools.lru_cache(_KEPT_TABLES)
def _kept_table(cells: bytes, rows: int, device: torch.device, stream: object) -> torch.Tensor:
    table = torch.frombuffer(bytearray(cells), dtype=torch.int64).view(rows, -1)
    return table if device.type == "cpu" else table.pin_memory().to(device, non_blocking=True)
