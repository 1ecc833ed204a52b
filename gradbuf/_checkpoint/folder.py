"""A checkpoint's folder: a manifest, and the data folder that it names.

Each save fills a new data folder and then replaces the manifest, which is atomic. So whenever a
save dies, the manifest names a whole checkpoint.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

VERSION = 1
MANIFEST = "gradbuf.json"
_DATA = re.compile(r"data-[0-9a-f]{32}")
_CHUNK_BYTES = 1 << 24


@dataclass(frozen=True)
class Manifest:
    data: str
    sizes: dict[str, int]
    """Of the axes along which the model is split."""
    ranks: list[dict[str, int]]
    """Each rank's coordinates on them."""
    files: dict[str, dict[str, int]]


def data_name(unique: uuid.UUID) -> str:
    return f"data-{unique.hex}"


def _describe(file: Path) -> dict[str, int]:
    crc = 0
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            crc = zlib.crc32(chunk, crc)
    return {"bytes": file.stat().st_size, "crc32": crc}


def describe_files(data: Path, rank: int) -> dict[str, dict[str, int]]:
    """Those that this rank wrote."""
    files = [*data.glob(f"__{rank}_*"), *([data / ".metadata"] if rank == 0 else [])]
    return {file.name: _describe(file) for file in files}


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit(root: Path, manifest: Manifest) -> None:
    data = root / manifest.data
    for name in manifest.files:
        if not (data / name).exists():
            raise RuntimeError(
                f"rank 0 cannot see {data / name}. All ranks must save to one shared folder"
            )
    draft = data / MANIFEST
    draft.write_text(json.dumps({"version": VERSION, **asdict(manifest)}, indent=1) + "\n")
    for path in (draft, data, root):
        _flush(path)
    os.replace(draft, root / MANIFEST)
    _flush(root)
    # The checkpoint before this one, and what killed saves have left.
    for other in root.iterdir():
        if _DATA.fullmatch(other.name) and other != data:
            shutil.rmtree(other, ignore_errors=True)


def read_manifest(root: Path) -> Manifest:
    file = root / MANIFEST
    if not file.is_file():
        raise RuntimeError(f"there is no checkpoint in {root}: it has no {MANIFEST}")
    try:
        fields = json.loads(file.read_text())
        if (version := fields.pop("version")) <= VERSION:
            manifest = Manifest(**fields)
            if not _DATA.fullmatch(manifest.data) or ".metadata" not in manifest.files:
                raise ValueError("it names no data")
            return manifest
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RuntimeError(f"{file} is damaged ({error!r})") from error
    raise RuntimeError(
        f"the checkpoint in {root} has format version {version}, and this gradbuf reads up to "
        f"{VERSION}. Upgrade gradbuf"
    )


def verify_files(root: Path, manifest: Manifest, rank: int, world: int) -> None:
    """Checks this rank's share of them."""
    for name in sorted(manifest.files)[rank::world]:
        file, wanted = root / manifest.data / name, manifest.files[name]
        if not file.is_file():
            raise RuntimeError(f"{file} is missing from the checkpoint")
        if (size := file.stat().st_size) != wanted["bytes"]:
            state = "truncated" if size < wanted["bytes"] else "damaged"
            raise RuntimeError(f"{file} is {state}: it has {size} bytes, not {wanted['bytes']}")
        if _describe(file) != wanted:
            raise RuntimeError(f"{file} is damaged: its checksum has changed")
