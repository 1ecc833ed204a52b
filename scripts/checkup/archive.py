"""Packs the logs into one file of bounded size."""

from __future__ import annotations

import zipfile
from pathlib import Path

# Before compression, so that the archive stays under 16 MiB whatever the logs hold.
ROOM = 15 * 2**20
_GAP = b"\n[... the middle is left out ...]\n"


def _clipped(file: Path, room: int) -> bytes:
    size, half = file.stat().st_size, (room - len(_GAP)) // 2
    with file.open("rb") as source:
        if size <= room:
            return source.read(room)
        head = source.read(half)
        source.seek(size - half)
        return head + _GAP + source.read(half)


def pack(folder: Path, target: Path) -> None:
    """The largest files lose their middles if there is too little room."""
    files = sorted(filter(Path.is_file, folder.rglob("*")), key=lambda file: file.stat().st_size)
    room = ROOM
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for index, file in enumerate(files):
            data = _clipped(file, room // (len(files) - index))
            archive.writestr(str(file.relative_to(folder)), data)
            room -= len(data)
