"""What the last sync did, as data and as a table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradbuf._engine.engine import Engine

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


def report(engines: Sequence[Engine]) -> Report:
    """A wrapper's experts follow its other parameters."""
    dense, *others = map(_report_one, engines)
    for experts in others:
        first = len(dense.buckets)
        renumbered = (replace(b, index=first + b.index) for b in experts.buckets)
        summed = ("unused", "late", "kernel_launches", "collectives", "buffer_bytes", "cast_bytes")
        dense = replace(
            dense,
            buckets=(*dense.buckets, *renumbered),
            exposed_ms=max(dense.exposed_ms, experts.exposed_ms),
            **{field: getattr(dense, field) + getattr(experts, field) for field in summed},
        )
    return dense


def _report_one(engine: Engine) -> Report:
    record = engine.comm.sequencer.record(engine.reducer)
    names = [entry.name for entry in engine.inventory.entries]
    launched = dict(enumerate(record.buckets))
    buckets = []
    for index, layout in enumerate(engine.buffer.buckets):
        held_by = launched[index].held_by if index in launched else None
        buckets.append(
            BucketReport(
                index=index,
                parameters=tuple(names[slot] for slot in layout.slots),
                nbytes=4 * layout.numel,
                left_early=index in launched and launched[index].left_early,
                held_back_by=None if held_by is None else names[held_by],
            )
        )
    positions = {index: bucket.position for index, bucket in launched.items()}
    buckets.sort(key=lambda b: positions.get(b.index, len(names) + b.index))
    grads = (entry.param.grad for entry in engine.buffer.placed)
    return Report(
        kernel=engine.grad_kernel.name,
        world_size=engine.comm.world,
        syncs=record.syncs,
        buckets=tuple(buckets),
        unused=tuple(names[slot] for slot in record.unused),
        late=tuple(names[slot] for slot in record.late),
        exposed_ms=record.exposed_ms(),
        kernel_launches=record.launches,
        collectives=record.collectives,
        buffer_bytes=sum(segment.nbytes for segment in engine.buffer.segments),
        cast_bytes=sum(
            grad.nbytes for grad in grads if grad is not None and not engine.buffer.holds(grad)
        ),
    )
