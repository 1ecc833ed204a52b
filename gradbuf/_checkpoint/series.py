"""The checkpoints in one parent folder: which is the latest, and which `keep` lets go.

A save's first file is a note of when it began and of its series. A save without `keep` is in none.
"""

import contextlib
import json
import numbers
import re
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from gradbuf._checkpoint import folder
from gradbuf._errors import warn


@dataclass(frozen=True)
class _Note:
    time_ns: int
    series: str | None


def check_keep(keep: object) -> None:
    if keep is not None:
        if isinstance(keep, bool) or not isinstance(keep, numbers.Integral) or int(keep) < 1:
            raise ValueError(f"keep must be None or a whole number from 1 up, not {keep!r}")


def _series_of(root: Path, first_rank: int) -> str:
    """The rank tells process groups apart. A number before the last may tell runs apart."""
    return f"{first_rank}/{re.sub('[0-9]+(?=[^0-9]*$)', '#', root.name)}"


def _read_note(data: Path) -> _Note | None:
    try:
        fields = json.loads((data / folder.NOTE).read_bytes())
        return _Note(int(fields["time_ns"]), fields["series"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _saves_in_series(root: Path, first_rank: int) -> Iterator[tuple[int, Path]]:
    """The time and the data folder of each, finished or not. One that was renamed has left it."""
    series = _series_of(root, first_rank)
    for other in root.parent.iterdir():
        if _series_of(other, first_rank) == series and not other.is_symlink():
            for data in folder.signed_data(other):
                if (note := _read_note(data)) and note.series == series:
                    yield note.time_ns, data


def write_note(data: Path, first_rank: int, in_series: bool) -> None:
    note = _Note(time.time_ns(), None)
    if in_series:
        # The clock of the node that ran the last job may have been ahead.
        after = [when + 1 for when, _ in _saves_in_series(data.parent, first_rank)]
        note = _Note(max([note.time_ns, *after]), _series_of(data.parent, first_rank))
    (data / folder.NOTE).write_text(json.dumps(asdict(note)) + "\n")
    folder.flush(data / folder.NOTE)


def prune(root: Path, first_rank: int, keep: int) -> None:
    """Call it once `root` is whole. A failure here is no failure of that save."""
    with contextlib.suppress(OSError):
        # The new folder must outlast a power cut before the old ones go.
        folder.flush(root.parent)
        kept = 1
        for _, data in sorted(_saves_in_series(root, first_rank), reverse=True):
            other = data.parent
            if other.samefile(root):
                continue
            if not (other / folder.MANIFEST).exists():
                folder.abandon(data, [other])
            elif folder.data_of(other) == data:
                if kept >= keep:
                    folder.delete(other)
                elif folder.damage_in(other) is None:
                    kept += 1


def _saved_at(root: Path) -> int | None:
    """None if no save has finished there. Earlier releases wrote no note."""
    with contextlib.suppress(PermissionError, FileNotFoundError):
        if folder.has_manifest(root):
            note = (data := folder.data_of(root)) and _read_note(data)
            return note.time_ns if note else (root / folder.MANIFEST).stat().st_mtime_ns
    return None


def _natural(root: Path) -> list[str]:
    """Orders checkpoints without a note that were copied at one moment."""
    return [part.zfill(30) for part in re.split("([0-9]+)", root.name)]


def latest(parent: Path) -> Path | None:
    try:
        roots = [parent, *parent.iterdir()]
    except FileNotFoundError:
        return None
    times = {root: when for root in roots if (when := _saved_at(root)) is not None}
    order = sorted(times, key=lambda root: (times[root], not root.is_symlink(), _natural(root)))
    damages: list[str] = []
    for root in reversed(order):
        if (damage := folder.damage_in(root)) is None:
            for passed_over in damages:
                warn(f"a later checkpoint than {root} is passed over: {passed_over}.")
            return root
        damages.append(damage)
    if damages:
        # None would start the run afresh.
        raise RuntimeError(f"gradbuf: no checkpoint in {parent} is whole: {damages[0]}.")
    return None
