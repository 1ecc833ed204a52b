import enum
from collections.abc import Callable, Sequence
from typing import Final, overload

import torch
from torch.distributed import ProcessGroup

from gradbuf._comm.stall import StallMonitor
from gradbuf._engine.callbacks import ReducerCallbacks

_Write = tuple[torch.Tensor, torch.Tensor | None, int, int]
_WriteWithCopy = tuple[torch.Tensor, torch.Tensor, int, int, torch.Tensor]

class Kernel:
    def run(self, rows: Sequence[_Write | _WriteWithCopy], /) -> int: ...

def prefer_huge_pages(dense: torch.Tensor, /) -> torch.Tensor: ...
def has_avx2() -> bool: ...
def cpu_kernel(portable: bool, /) -> Kernel: ...
def table_kernel(
    launch: Callable[[torch.Tensor, int, torch.dtype], None], block: int, /
) -> Kernel: ...
def reference_kernel(
    apply: Callable[[torch.Tensor, torch.Tensor | None, int, int, torch.Tensor | None], None], /
) -> Kernel: ...

CPU_STEP_BLOCK: int

def norm_table(
    grads: Sequence[torch.Tensor], weights: Sequence[float], block: int, /
) -> tuple[bytes, int]: ...
def adam_table(
    columns: Sequence[Sequence[torch.Tensor]], moments: torch.dtype, block: int, /
) -> tuple[bytes, int]: ...
def unfit_adam_rows(
    columns: Sequence[Sequence[torch.Tensor | None]], moments: torch.dtype, /
) -> list[int]: ...
def have_grads(params: Sequence[torch.Tensor], or_trainable: bool, /) -> bytes: ...
def cpu_norm(
    portable: bool, table: torch.Tensor, blocks: int, scaled_by: torch.Tensor, /
) -> torch.Tensor: ...
def cpu_adamw(
    portable: bool,
    table: torch.Tensor,
    blocks: int,
    coefficients: torch.Tensor,
    proceed: torch.Tensor,
    rounding: tuple[torch.Tensor, torch.Tensor] | None,
    /,
) -> None: ...

class Transfer: ...  # A Handle of collectives in flight.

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

def abort_together(groups: Sequence[ProcessGroup], /) -> None: ...
def await_failed_tasks() -> None: ...

class Joining(enum.Enum):
    NO = 0
    DIVIDE_BY_WORLD = 1
    DIVIDE_BY_ACTIVE = 2

class Grads:
    left_local: bool
    present: bool
    changed: bool
    assigned: bool

class Reducer:
    require_sync: bool
    sync_next_backward: bool
    has_comm_hook: bool
    has_buffers: bool
    sharded: bool
    joining: Joining
    step_checksum: int
    step_checksums_differ: bool
    others_went_ahead: bool
    finishes_later: bool
    syncs: Final[int]
    in_pass: Final[bool]
    backwards: Final[int]
    passes: Final[int]
    launches: Final[int]
    barriers: Final[int]
    def __init__(
        self,
        parameters: Sequence[tuple[str, torch.Tensor, bool]],
        publishes_grad: bool,
        divisor: int,
        wire: torch.dtype,
        device: torch.device,
        kernel: Kernel,
        callbacks: ReducerCallbacks,
        /,
    ) -> None: ...
    def last_backward_of(self, slot: int, /) -> int: ...
    def grads(self, slots: Sequence[int], /) -> Grads: ...
    def count_step(self) -> None: ...
    def use_fp32_grad(self, slot: int, /) -> None: ...
    def shard(self, slot: int, grad: torch.Tensor | None, begin: int, end: int, /) -> None: ...
    def refill_bucket(
        self, index: int, flat: torch.Tensor, offsets: Sequence[int], /
    ) -> list[torch.Tensor]: ...
    def add_bucket(
        self, flat: torch.Tensor, slots: Sequence[int], offsets: Sequence[int], /
    ) -> list[torch.Tensor]: ...

class Abilities:
    waits_on_stream: Final[bool]
    def __init__(self, *, waits_on_stream: bool, polls: bool, needs_own_routes: bool) -> None: ...

class Sequencer:
    @overload
    def __init__(self, device: torch.device, /) -> None: ...
    @overload
    def __init__(
        self,
        device: torch.device,
        buckets: ProcessGroup,
        buckets_can: Abilities,
        agreements: Sequence[ProcessGroup],
        agreements_can: Abilities,
        agreement_device: torch.device,
        needs_one_order: bool,
        monitor: StallMonitor,
        /,
    ) -> None: ...
    def add(self, reducer: Reducer, /) -> None: ...
    def pair(self, experts: Reducer, dense: Reducer, /) -> None: ...
    def retire(self, reducer: Reducer, /) -> None: ...
    def disconnect(self) -> bool: ...
    def shut_down(self) -> None: ...
    def abort_failed_sync(self) -> None: ...
    def prepare_forward(self, reducer: Reducer, /) -> bool: ...
    def mark_outputs(self, reducer: Reducer, outputs: Sequence[torch.Tensor], /) -> None: ...
    def zero(self, reducer: Reducer, /) -> None: ...
    def check_idle(self, reducer: Reducer, call: str, /) -> None: ...
    def drop_memory(self, reducer: Reducer, /) -> None: ...
    def catch_up_with_grad(self, reducer: Reducer, /) -> None: ...
    def resume_local_sums(self, reducer: Reducer, /) -> None: ...
    def rehearse(self, reducer: Reducer, /) -> None: ...
    @staticmethod
    def finish(
        members: Sequence[tuple[Sequencer, Reducer]], trusts_seal: bool, seals: bool, /
    ) -> bool: ...
    def abort(self, reducer: Reducer, /) -> None: ...
    def connect_nodes(
        self, node: ProcessGroup, peers: ProcessGroup, ranks_by_index: torch.Tensor, /
    ) -> None: ...
    def sum(self, tensor: torch.Tensor, /) -> Transfer: ...
    def gather_shards(self, flat: torch.Tensor, /) -> Transfer: ...
    def wait(self, handle: Transfer, /) -> None: ...
    def serve_as_joined(self) -> None: ...
    def leave_join(self, reducer: Reducer, served: bool, /) -> None: ...
    def record(self, reducer: Reducer, /) -> SyncRecord: ...
