"""What the simulated device has found wrong."""

import contextlib
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from simulator import build

_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parent))


@dataclass(frozen=True)
class Hazard:
    kind: str
    """One of race, reuse, pinned, wild and wait."""
    text: str
    where: str

    def __str__(self) -> str:
        return f"sim: {self.kind}: {self.text} ({self.where})"


_found: list[Hazard] = []


def note(kind: str, text: str) -> None:
    frames = ((f.f_code.co_filename, line) for f, line in traceback.walk_stack(sys._getframe()))
    places = [f"{Path(file).name}:{n}" for file, n in frames if not file.startswith(_LIBRARIES)]
    _found.append(Hazard(kind, text, " < ".join(places[:4]) or "on autograd's thread"))


def take_hazards() -> list[Hazard]:
    """Those found since the last call."""
    build.load().check_uploads()
    taken, _found[:] = list(dict.fromkeys(_found)), []
    return taken


def assert_no_hazard() -> None:
    hazards = take_hazards()
    assert not hazards, "\n".join(map(str, hazards[:10]))


@contextlib.contextmanager
def excusing(kind: str, words: str) -> Iterator[None]:
    """For a hazard that a test provokes, or one in code that is not ours."""
    yield
    _found[:] = [found for found in _found if found.kind != kind or words not in found.text]


@contextlib.contextmanager
def no_host_waits() -> Iterator[None]:
    """In this block, it is a hazard for the host to wait for the device."""
    before = build.load().report_waits(True)
    try:
        yield
    finally:
        build.load().report_waits(before)
