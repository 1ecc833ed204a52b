import enum
from collections.abc import Callable, Sequence
from typing import overload

import torch
from torch.distributed import ProcessGroup

from gradbuf._engine import Engine
from gradbuf._stall import StallMonitor

class Kernel:
    def run(self, rows: Sequence[tuple[torch.Tensor, torch.Tensor | None, int, int]], /) -> int: ...

def has_avx2() -> bool: ...
def cpu_kernel(portable: bool, /) -> Kernel: ...
def table_kernel(
    launch: Callable[[torch.Tensor, int, torch.dtype], None], block: int, /
) -> Kernel: ...
def reference_kernel(
    apply: Callable[[torch.Tensor, torch.Tensor | None, int, int], None], /
) -> Kernel: ...

class BucketRecord:
    position: int
    left_early: bool
    held_by: int | None

class SyncRecord:
    syncs: int
    buckets: list[BucketRecord]
    unused: list[int]
    late: list[int]
    launches: int
    collectives: int
    def exposed_ms(self) -> float: ...

class Joining(enum.Enum):
    NO = 0
    DIVIDE_BY_WORLD = 1
    DIVIDE_BY_ACTIVE = 2

class Reducer:
    require_sync: bool
    has_comm_hook: bool
    has_buffers: bool
    joining: Joining
    @property
    def passes(self) -> int: ...
    def __init__(
        self,
        parameters: Sequence[tuple[str, torch.Tensor, bool]],
        fp32_grads: bool,
        device: torch.device,
        kernel: Kernel,
        host: Engine,
        /,
    ) -> None: ...
    def count_update(self) -> None: ...
    def add_bucket(
        self, flat: torch.Tensor, slots: Sequence[int], offsets: Sequence[int], /
    ) -> list[torch.Tensor]: ...

class Sequencer:
    @overload
    def __init__(self, device: torch.device, /) -> None: ...
    @overload
    def __init__(
        self,
        device: torch.device,
        buckets: ProcessGroup,
        agreements: ProcessGroup,
        agreement_device: torch.device,
        monitor: StallMonitor,
        /,
    ) -> None: ...
    def add(self, reducer: Reducer, /) -> None: ...
    def retire(self, reducer: Reducer, /) -> None: ...
    def shut_down(self) -> bool: ...
    def abort_failed_round(self) -> None: ...
    def prepare_forward(self, reducer: Reducer, /) -> bool: ...
    def mark_outputs(self, reducer: Reducer, outputs: Sequence[torch.Tensor], /) -> None: ...
    def zero(self, reducer: Reducer, /) -> None: ...
    def finish(self, reducer: Reducer, /) -> None: ...
    def abort(self, reducer: Reducer, /) -> None: ...
    def serve_as_joined(self) -> None: ...
    def leave_join(self, reducer: Reducer, served: bool, /) -> None: ...
    def record(self, reducer: Reducer, /) -> SyncRecord: ...
