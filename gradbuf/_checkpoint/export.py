"""`python -m gradbuf export`: a checkpoint's model as one safetensors file. It needs no ranks."""

from __future__ import annotations

import argparse
import functools
import os
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from gradbuf._checkpoint import contents, folder, pickles
from gradbuf._checkpoint.weights import NARROW
from gradbuf.optim import _state

if TYPE_CHECKING:
    from gradbuf._checkpoint.storage import Reader


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(first.reshape(-1).view(torch.uint8), second.reshape(-1).view(torch.uint8))


def _ties_by_value(
    tensors: dict[str, torch.Tensor], untrained: list[str], trained: Collection[str]
) -> dict[str, str]:
    """Earlier releases recorded no ties, and stored a tied weight under each of its names."""
    twins = {a: [b for b in trained if _same_bits(tensors[a], tensors[b])] for a in untrained}
    return {name: found[0] for name, found in twins.items() if len(found) == 1}


class _Export:
    def __init__(self, manifest: folder.Manifest, reader: Reader, masters: bool) -> None:
        if "tensor" in manifest.sizes:
            raise ValueError(
                f"the model is split by hand over {manifest.sizes['tensor']} tensor ranks, and the "
                "checkpoint does not say how their parts join. Only DTensors do"
            )
        self._reader, self._masters = reader, masters
        self._index_of = functools.cache(
            lambda rank: pickles.from_bytes(reader.read_bytes(contents.index_key(rank)))
        )
        self.tensors: dict[str, torch.Tensor] = {}
        self.left_out: set[str] = set()
        self._keys: dict[str, str] = {}
        first_ranks: dict[str, int] = {}
        for rank, coordinates in enumerate(manifest.ranks):
            first_ranks.setdefault(repr(coordinates), rank)
        for rank in first_ranks.values():
            self._add_part(self._index_of(rank))

    def _add_part(self, index: dict[str, Any]) -> None:
        """For what one pipeline stage and expert rank holds."""
        if differing := index["rank_local"] + (index.get("tensor") or {}).get("differing", []):
            raise ValueError(
                f"'{differing[0]}' differs between the ranks that saved it, so there is "
                "no one model"
            )
        keys = {name: leaf["key"] for name, leaf in index["model"].items() if "key" in leaf}
        self.left_out |= index["model"].keys() - keys.keys()
        keys = {name: key for name, key in keys.items() if self._keys.get(name) != key}
        tensors = {name: self._reader.read(key) for name, key in keys.items()}
        if self._masters:
            self._put_in_masters(index, tensors)
        for name, tensor in tensors.items():
            if name not in self.tensors:
                self.tensors[name], self._keys[name] = tensor, keys[name]
            elif not _same_bits(self.tensors[name], tensor):
                raise ValueError(
                    f"the checkpoint's '{self._keys[name]}' and '{keys[name]}' differ, and would "
                    f"both be '{name}'. Pipeline stages and expert ranks can be joined only if "
                    "they use the names of the whole model"
                )

    def _master_key(self, saved: dict[str, Any], name: str) -> str | None:
        if name in saved.get("unjoinable", {}) or name in saved.get("uneven", {}):
            raise ValueError(
                f"the optimizer's state of '{name}' was saved in slices that cannot be joined. "
                "Export without --masters"
            )
        if (holder := saved.get("held_by", {}).get(name)) is not None:
            saved = self._index_of(holder)["optimizer"]
        return saved["state"].get(name, {}).get(_state.MASTER, {}).get("key")

    def _put_in_masters(self, index: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
        if (saved := index["optimizer"]) is None:
            raise ValueError("the checkpoint was saved without an optimizer, so it has no masters")
        trained = {name for group in saved["groups"] for name in group["params"]}
        narrow = [name for name in tensors if name in trained and tensors[name].dtype in NARROW]
        keys = {name: key for name in narrow if (key := self._master_key(saved, name))}
        if narrow and not any(_state.MASTER in s for s in saved["state"].values()) and not keys:
            raise ValueError(
                f"the saved optimizer has no fp32 master of '{narrow[0]}' or of any other weight. "
                "It is one of torch's, or had not stepped"
            )
        if (tied := index.get("tied")) is None:
            tied = _ties_by_value(tensors, [name for name in tensors if name not in trained], keys)
        for name, key in keys.items():
            tensors[name] = _state.merged(self._reader.read(key), tensors[name])
        # safetensors refuses tensors that share memory.
        tensors |= {name: tensors[first].clone() for name, first in tied.items() if first in keys}


def _export(source: str, file: Path, masters: bool) -> _Export:
    from safetensors.torch import save_file

    # It takes a second to import.
    from gradbuf._checkpoint import storage

    if file.suffix != ".safetensors" or file.is_dir():
        raise ValueError(f"FILE must be a file whose name ends in .safetensors, and {file} is not")
    root = folder.find(source)
    manifest = folder.read_manifest(root)
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".gradbuf-export-", dir=file.parent) as drafts:
        folder.verify_files(root, manifest, 0, 1)
        export = _Export(manifest, storage.Reader(root / manifest.data), masters)
        draft = Path(drafts, file.name)
        # safetensors would make a file that only its owner can read.
        draft.touch()
        mode = draft.stat().st_mode
        save_file(export.tensors, draft, metadata={"format": "pt"})
        draft.chmod(mode)
        folder.flush(draft)
        os.replace(draft, file)
    return export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", help="a folder that save_checkpoint() has written")
    add("file", metavar="FILE.safetensors", help="replaced only once the new file is whole")
    add("--masters", action="store_true", help="the optimizer's fp32 masters for 16-bit weights")


def run(arguments: argparse.Namespace) -> int:
    """Returns the exit status."""
    try:
        file = Path(os.path.expanduser(arguments.file))
        export = _export(arguments.folder, file, arguments.masters)
    except Exception as error:
        cause = str(error).rstrip(".") or type(error).__name__
        print(f"gradbuf: {cause}. Nothing was exported.", file=sys.stderr)
        return 1
    if export.left_out:
        names = ", ".join(f"'{name}'" for name in sorted(export.left_out))
        print(f"gradbuf: left out what is no dense tensor: {names}.", file=sys.stderr)
    print(f"Wrote {len(export.tensors)} tensors to {file}.")
    return 0
