"""A checkpoint's folder: a manifest, and the data folder that it names.

Each save fills a new data folder and then replaces the manifest, which is atomic. So whenever a
save dies, the manifest names a whole checkpoint.

A save deletes only files that are known to be gradbuf's: those that the manifest lists, and those
with a save's names in a data folder whose own name is signed.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

VERSION = 1
MANIFEST = "gradbuf.json"
NOTE = "note.json"
_DATA = re.compile(r"data-[0-9a-f]{32}")
_WRITTEN = re.compile(r"__\d+(_\d+\.distcp|\.report)|\.metadata(\.tmp)?|(gradbuf|note)\.json")
# How each manifest begins.
_OPENING = b'{\n "version": 1,\n "data": "data-'
# Path() leaves one slash of a URL's two.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]+:/")
_CHUNK_BYTES = 1 << 24


@dataclass(frozen=True)
class Manifest:
    data: str
    sizes: dict[str, int]
    """Of the axes along which the model is split."""
    ranks: list[dict[str, int]]
    """Each rank's coordinates on them."""
    files: dict[str, dict[str, int]]


def locate(path: str | os.PathLike[str]) -> Path:
    text = os.fsdecode(path)
    if _URL.match(text):
        raise ValueError(
            f"'{text}' is a URL, and a checkpoint needs a folder that all ranks see. Mount the "
            "storage, or copy the folder"
        )
    return Path(os.path.expanduser(text))


def find(path: str | os.PathLike[str]) -> Path:
    """Also finds a checkpoint in a folder that is really called `~` or `s3:`."""
    literal = Path(os.fsdecode(path))
    if (literal / MANIFEST).is_file():
        if not (Path(os.path.expanduser(literal)) / MANIFEST).is_file() or _URL.match(str(literal)):
            return literal
    return locate(path)


def _signed(half: str) -> str:
    return f"data-{half}{hashlib.sha256(f'gradbuf {half}'.encode()).hexdigest()[:16]}"


def new_data_name() -> str:
    """Its second half signs the first, so the folder is known as ours from the moment it exists."""
    return _signed(secrets.token_hex(8))


def missing_folders(root: Path) -> list[Path]:
    """Those that making `root` would make, the innermost first."""
    return [path for path in (root, *root.parents) if not os.path.lexists(path)]


def _listed(root: Path) -> tuple[str, set[str]] | None:
    """The data folder and the files that a manifest of any version names."""
    try:
        fields = json.loads((root / MANIFEST).read_bytes())
        return (fields["data"], set(fields["files"])) if _DATA.fullmatch(fields["data"]) else None
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


def data_of(root: Path) -> Path | None:
    return None if (listed := _listed(root)) is None else root / listed[0]


def signed_data(root: Path) -> list[Path]:
    """The data folders that saves have made in it, finished or not."""
    named = (data for data in root.glob("data-*") if _DATA.fullmatch(data.name))
    return [data for data in named if data.name == _signed(data.name[5:21])]


def has_manifest(root: Path) -> bool:
    """One that is damaged or cut short is ours all the same."""
    file = root / MANIFEST
    return file.is_file() and bool(
        _listed(root) or _OPENING.startswith(file.read_bytes()[: len(_OPENING)])
    )


def check_replaceable(root: Path) -> None:
    file = root / MANIFEST
    if not os.path.lexists(file) or has_manifest(root):
        return
    raise FileExistsError(
        f"{file} is not a checkpoint's manifest, and a save would replace it. Move it, or save to "
        "another folder"
    )


def _remove(data: Path, listed: set[str] | None = None) -> None:
    """The folder stays if it holds anything else. Several ranks may do this at once."""
    if data.is_symlink():
        return
    with contextlib.suppress(OSError):
        # Up to the end, the note says which series the rest belongs to.
        for file in sorted(data.iterdir(), key=lambda file: file.name == NOTE):
            if _WRITTEN.fullmatch(file.name) if listed is None else file.name in listed:
                with contextlib.suppress(OSError):
                    file.unlink()
        data.rmdir()


def abandon(data: Path, made: list[Path]) -> None:
    """Removes what a failed save has made, unless it got as far as replacing the manifest."""
    with contextlib.suppress(OSError):
        if (listed := _listed(data.parent)) is None or listed[0] != data.name:
            _remove(data)
    for path in made:
        with contextlib.suppress(OSError):
            path.rmdir()


def delete(root: Path) -> None:
    """The manifest goes first, so that what a kill leaves is not taken for a checkpoint."""
    if (listed := _listed(root)) is not None:
        (root / MANIFEST).unlink()
        _remove(root / listed[0], listed[1])
        _remove_leftovers(root, [listed[0]])
        with contextlib.suppress(OSError):
            root.rmdir()


def _remove_leftovers(root: Path, spared: list[str]) -> None:
    """What killed saves have left."""
    for data in signed_data(root):
        if data.name not in spared:
            _remove(data)


def _describe(file: Path) -> dict[str, int]:
    crc = 0
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            crc = zlib.crc32(chunk, crc)
    return {"bytes": file.stat().st_size, "crc32": crc}


def describe_files(data: Path, rank: int) -> dict[str, dict[str, int]]:
    """Those that this rank wrote."""
    return {file.name: _describe(file) for file in data.glob(f"__{rank}_*")}


def describe_common_files(data: Path) -> dict[str, dict[str, int]]:
    return {name: _describe(data / name) for name in (".metadata", NOTE)}


def report_of(data: Path, rank: int) -> Path:
    """Where a rank tells rank 0 what it has written. That is too much for the group's store."""
    return data / f"__{rank}.report"


def take_report(data: Path, rank: int) -> bytes:
    file = report_of(data, rank)
    _check_visible(file)
    report = file.read_bytes()
    file.unlink()
    return report


def _check_visible(file: Path) -> None:
    if not file.exists():
        raise RuntimeError(f"rank 0 cannot see {file}. All ranks must save to one shared folder")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit(root: Path, manifest: Manifest) -> None:
    data = root / manifest.data
    for name in manifest.files:
        _check_visible(data / name)
    draft = data / MANIFEST
    draft.write_text(json.dumps({"version": VERSION, **asdict(manifest)}, indent=1) + "\n")
    for path in (draft, data, root):
        flush(path)
    earlier = _listed(root)
    os.replace(draft, root / MANIFEST)
    flush(root)
    if earlier is not None:
        _remove(root / earlier[0], earlier[1])
    _remove_leftovers(root, [data.name] if earlier is None else [data.name, earlier[0]])


def read_manifest(root: Path) -> Manifest:
    file = root / MANIFEST
    if not file.is_file():
        raise RuntimeError(f"there is no checkpoint in {root}: it has no {MANIFEST}")
    try:
        fields = json.loads(file.read_bytes())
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


def _wrong_size(file: Path, wanted: int) -> str | None:
    if not file.is_file():
        return f"{file} is missing from the checkpoint"
    if (size := file.stat().st_size) != wanted:
        state = "truncated" if size < wanted else "damaged"
        return f"{file} is {state}: it has {size} bytes, not {wanted}"
    return None


def damage_in(root: Path) -> str | None:
    """What shows without reading the data. A newer format is left for a load to refuse."""
    try:
        fields = json.loads((root / MANIFEST).read_bytes())
        files = fields["files"] if fields["version"] <= VERSION else {}
        found = (_wrong_size(root / fields["data"] / n, file["bytes"]) for n, file in files.items())
        return next(filter(None, found), None)
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{root / MANIFEST} is damaged"


def verify_files(root: Path, manifest: Manifest, rank: int, world: int) -> None:
    """The ranks divide the files among them."""
    for name in sorted(manifest.files)[rank::world]:
        file, wanted = root / manifest.data / name, manifest.files[name]
        if problem := _wrong_size(file, wanted["bytes"]):
            raise RuntimeError(problem)
        if _describe(file) != wanted:
            raise RuntimeError(f"{file} is damaged: its checksum has changed")
