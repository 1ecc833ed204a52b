"""Saves and loads Lightning's checkpoint file without holding a sharded optimizer's whole state.

That takes the place of Lightning's own CheckpointIO, for a local file. Another plugin, or a URL,
gets the whole state.
"""

import contextlib
import copy
import os
from collections.abc import Iterator, Sequence
from typing import Any

import fsspec  # type: ignore[import-untyped]
import torch
from lightning.fabric.plugins import TorchCheckpointIO
from torch.optim import Optimizer

from gradbuf.integrations import _saving
from gradbuf.optim._interface import whole_state

# The strategy's attribute that has the save in progress.
_SAVE = "_gradbuf_save"


def _local_file(path: object) -> str | None:
    if isinstance(path, (str, os.PathLike)):
        if fsspec.utils.get_protocol(text := os.fspath(path)) == "file":
            return fsspec.core.url_to_fs(text)[1]
    return None


@contextlib.contextmanager
def saving(strategy: Any) -> Iterator[None]:
    """Around state_of() and wrote(), on all ranks."""
    outer = vars(strategy).get(_SAVE)
    with _saving.Save() as vars(strategy)[_SAVE]:
        try:
            yield
        finally:
            vars(strategy)[_SAVE] = outer


def state_of(strategy: Any, optimizer: Optimizer, wrapper_closed: bool = False) -> dict[str, Any]:
    save = vars(strategy).get(_SAVE)
    return (whole_state if save is None else save.state_dict)(optimizer, wrapper_closed)


def wrote(strategy: Any, checkpoint: dict[str, Any], path: object, options: object) -> bool:
    """If not, the checkpoint has the whole state, and is left to the strategy's CheckpointIO."""
    save, file = vars(strategy).get(_SAVE), _local_file(path)
    plain = type(strategy.checkpoint_io) is TorchCheckpointIO and file and options is None
    if save is None or save.made_whole(wanted=strategy.is_global_zero and not plain):
        return False
    save.write(checkpoint, file if strategy.is_global_zero else None)
    return True


class _MappingIO(TorchCheckpointIO):
    def __init__(self, keys: Sequence[str] | None) -> None:
        super().__init__()
        self._keys = keys

    def load_checkpoint(self, path: Any, weights_only: bool | None = None) -> Any:
        file = _local_file(path)
        if file is None or not os.path.isfile(file):
            return super().load_checkpoint(path, weights_only=weights_only)
        checkpoint = _saving.load_mapped(torch.load, file, weights_only=weights_only)
        if self._keys is None:
            return checkpoint
        # Hooks may keep the rest. The pages that its copy reads go with the first mapping.
        kept = [key for key in self._keys if key in checkpoint]
        checkpoint.update(dict.fromkeys(kept))
        checkpoint = copy.deepcopy(checkpoint)
        if kept:
            again = _saving.load_mapped(torch.load, file, weights_only=weights_only)
            checkpoint.update({key: again[key] for key in kept})
        return checkpoint


@contextlib.contextmanager
def mapping(strategy: Any, keys: Sequence[str] | None) -> Iterator[None]:
    """Inside, these entries of a checkpoint, or all if None, are views of the mapped file."""
    plugin = strategy.checkpoint_io
    if type(plugin) is TorchCheckpointIO and (keys is None or keys):
        strategy.checkpoint_io = _MappingIO(keys)
    try:
        yield
    finally:
        strategy.checkpoint_io = plugin
