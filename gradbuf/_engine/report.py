"""What the last sync did, as data and as a table."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradbuf import _C
from gradbuf._engine.engine import Engine
from gradbuf._torch import dtensors

_MIB = 2**20


@dataclass(frozen=True, kw_only=True)
class BucketReport:
    index: int
    """As in profiler traces."""
    parameters: tuple[str, ...]
    nbytes: int
    left_early: bool
    """Whether its all-reduce started before backward ended."""
    held_back_by: str | None
    """The parameter that it waited for last, if it waited for any."""


@dataclass(frozen=True, kw_only=True)
class Report:
    kernel: str
    world_size: int
    syncs: int
    """How many have completed. The other fields describe the last."""
    buckets: tuple[BucketReport, ...]
    """In the order in which they were launched."""
    unused: tuple[str, ...]
    """Parameters that no rank used."""
    late: tuple[str, ...]
    """Parameters whose gradient came, on some rank, after their bucket was launched."""
    exposed_ms: float
    """From the end of backward until the gradients were reduced, waits for other ranks included."""
    kernel_launches: int
    collectives: int
    """Buckets, late gradients and agreements of the whole process group, but not a comm hook's."""
    buffer_bytes: int
    cast_bytes: int
    """Held at present by `.grad`s that are not views of the buffer."""

    def __str__(self) -> str:
        early = sum(bucket.left_early for bucket in self.buckets)
        lines = [
            f"gradbuf: {self.world_size} rank(s), kernel {self.kernel}, {self.syncs} sync(s)",
            f"memory: {self.buffer_bytes / _MIB:.1f} MiB of buffer, "
            f"{self.cast_bytes / _MIB:.1f} MiB of .grad casts",
            f"last sync: {early} of {len(self.buckets)} buckets left before backward ended, "
            f"{self.exposed_ms:.2f} ms exposed",
            f"{'bucket':>6} {'MiB':>8} {'tensors':>7}  {'left':<6}  held back by",
        ]
        lines += [
            f"{bucket.index:>6} {bucket.nbytes / _MIB:>8.2f} {len(bucket.parameters):>7}  "
            f"{'early' if bucket.left_early else 'at end':<6}  {bucket.held_back_by or '-'}"
            for bucket in self.buckets
        ]
        lines += [f"unused: {_abridged(self.unused)}", f"late: {_abridged(self.late)}"]
        return "\n".join(lines)


def _abridged(names: tuple[str, ...], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more or "none"


def _buckets(engine: Engine, record: _C.SyncRecord, first: int) -> Iterator[BucketReport]:
    entries, layouts, launched = engine.inventory.entries, engine.buffer.buckets, record.buckets
    # Buckets that were added since the last sync come last.
    positions = [*(bucket.position for bucket in launched), *[math.inf] * len(layouts)]
    for index in sorted(range(len(layouts)), key=positions.__getitem__):
        bucket = launched[index] if index < len(launched) else None
        held_by = None if bucket is None else bucket.held_by
        yield BucketReport(
            index=first + index,
            parameters=tuple(entries[slot].name for slot in layouts[index].slots),
            nbytes=4 * layouts[index].numel,
            left_early=bucket is not None and bucket.left_early,
            held_back_by=None if held_by is None else entries[held_by].name,
        )


def make_report(engines: Sequence[Engine]) -> Report:
    """A wrapper's experts follow its other parameters."""
    records = {engine: engine.comm.sequencer.record(engine.reducer) for engine in engines}
    buckets: list[BucketReport] = []
    for engine, record in records.items():
        buckets.extend(_buckets(engine, record, first=len(buckets)))
    shown = ((e.buffer, entry.outer.grad) for e in engines for entry in e.buffer.allocated)
    grads = ((buffer, dtensors.local_of(grad)) for buffer, grad in shown if grad is not None)
    return Report(
        kernel=engines[0].grad_kernel.name,
        world_size=engines[0].comm.world,
        syncs=records[engines[0]].syncs,
        buckets=tuple(buckets),
        unused=tuple(e.inventory.entries[slot].name for e in engines for slot in records[e].unused),
        late=tuple(e.inventory.entries[slot].name for e in engines for slot in records[e].late),
        exposed_ms=max(record.exposed_ms() for record in records.values()),
        kernel_launches=sum(record.launches for record in records.values()),
        collectives=sum(record.collectives for record in records.values()),
        buffer_bytes=sum(segment.nbytes for e in engines for segment in e.buffer.segments),
        cast_bytes=sum(g.nbytes for buffer, g in grads if not buffer.holds(g)),
    )
