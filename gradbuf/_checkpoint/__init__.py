"""Checkpoints keyed by parameter name. docs/checkpoints.md describes the format."""

import contextlib
import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradbuf import _devices
from gradbuf._checkpoint import background, contents, folder, meta, restore, series, undo
from gradbuf._checkpoint.group import CheckpointGroup
from gradbuf._errors import as_flag
from gradbuf.optim._interface import gradients_of, is_sharded


def _bare(optimizer: torch.optim.Optimizer | None) -> torch.optim.Optimizer | None:
    """Frameworks hand out wrappers of gradbuf's optimizers, which would hide masters and shards."""
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be one optimizer or None, not {type(optimizer).__name__}")
    inner = optimizer
    while isinstance(wrapped := getattr(inner, "optimizer", None), torch.optim.Optimizer):
        inner = wrapped
    return inner if gradients_of(inner) else optimizer


def _check_given_on_all(group: CheckpointGroup, optimizer: object, is_collective: bool) -> None:
    """Collective. Ranks with the same part of the model need each other's shards of such state."""
    ranks = group.gather((group.coordinates, optimizer is None, is_collective))
    needed = [coordinates for coordinates, _, collective in ranks if collective]
    for member, (coordinates, missing, _) in zip(group.members, ranks, strict=True):
        if missing and coordinates in needed:
            raise RuntimeError(
                f"gradbuf: rank {member} called {group.call}() without the optimizer, and other "
                f"ranks with it. {group.outcome}."
            )


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
    process_group: dist.ProcessGroup | None = None,
    keep: int | None = None,
    blocking: bool = True,
) -> Future[None] | None:
    """Replaces the checkpoint in the folder `path`. The earlier one stays whole until this one is.

    All ranks, or all of `process_group`, call it with a folder that they share.

    Args:
        extra: this rank's own tensors, NumPy arrays and plain values, such as a scheduler's state.
            Loading returns it.
        keep: once this checkpoint is whole, only so many of its series stay, itself included. Those
            are the ones beside it that were saved with `keep`, and whose names differ from its own
            only in the last number.
        blocking: if False, it copies the state to host memory, and returns a future while a thread
            writes it. The next save or load waits for that, and so does exit.
    """
    # It takes a second to import.
    from gradbuf._checkpoint import saving

    outcome = "The checkpoint was not saved"
    group = CheckpointGroup(model, process_group, "save_checkpoint", outcome)
    with _devices.made_current(group.device):
        with group.together():
            background.settle()
            blocking = as_flag("blocking", blocking)
            series.check_keep(keep)
            # The working directory may change before a thread has finished.
            root = folder.locate(path).absolute()
            folder.check_replaceable(root)
            made = folder.missing_folders(root)
            optimizer = _bare(optimizer)
        group.leave_tensor_axis_to_dtensors(model)
        with group.together():
            mine = contents.Contents(group, model, optimizer, extra)
        _check_given_on_all(group, optimizer, is_sharded(optimizer))
        save = saving.Save(group, root, made, keep)
        save.prepare(mine, staged=not blocking)
        if not blocking:
            return background.start(root, save.finish)
        save.finish()
        return None


def latest_checkpoint(path: str | os.PathLike[str]) -> Path | None:
    """The whole checkpoint that was saved last in `path` or directly under it, if there is one.

    Not collective. It first waits for this process's background save.
    """
    background.wait()
    return series.latest(folder.find(path))


def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    process_group: dist.ProcessGroup | None = None,
    strict: bool = True,
) -> Any:
    """Loads at any number of data-parallel ranks, bucket size and choice of sharding.

    If DTensors alone split the model, the tensor size and the placements may change too.
    Floating-point tensors take the model's dtype, and those on the meta device get memory. Unless
    `strict`, tensors that one side lacks or that do not fit are left out, and a warning names them.

    All ranks, or all of `process_group`, call it. If the checkpoint does not fit, all raise and
    nothing changes. Returns the `extra` that this rank saved or, at another number of ranks,
    that the first with the same part of the model did.
    """
    from gradbuf._checkpoint import host_copies, storage

    group = CheckpointGroup(model, process_group, "load_checkpoint", "Nothing was loaded")
    with _devices.made_current(group.device):
        with group.together():
            background.settle()
            host_copies.release()
            strict = as_flag("strict", strict)
            optimizer = _bare(optimizer)
            root = folder.find(path)
            manifest = folder.read_manifest(root)
            folder.verify_files(root, manifest, group.rank, group.world)
        if len(set(group.gather(manifest.data))) > 1:
            raise RuntimeError(f"gradbuf: the ranks see different checkpoints in {root}.")
        group.leave_tensor_axis_to_dtensors(model)
        gradients = gradients_of(optimizer)
        _check_given_on_all(group, optimizer, gradients is not None)
        if gradients is not None:
            # Collective if the optimizer was built before its model was wrapped.
            gradients.bind()
        with group.together():
            reader = storage.Reader(root / manifest.data)
            restorer = restore.Restorer(group, manifest, reader, strict)
            restorer.read(model, optimizer, streaming=True)
        _apply(group, restorer, model, optimizer)
    return restorer.extra


def _apply(
    group: CheckpointGroup,
    restorer: restore.Restorer,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
) -> None:
    """Collective. Loading code and hooks may raise when part of the state has changed."""
    with contextlib.ExitStack() as backups:
        with group.together():
            backups.enter_context(meta.materialised(restorer.weights.targets))
            if not restorer.streams_model:
                backups.enter_context(undo.of_model(model))
                model.load_state_dict(restorer.model_state)
                restorer.model_state = {}
        with group.together():
            if optimizer is not None:
                backups.enter_context(undo.of_optimizer(optimizer))
                restorer.load_optimizer(optimizer)
        # A streamed model has no backup, so it comes after all else that can fail on any rank.
        group.outcome = "The model may be partly loaded, so load a checkpoint before you use it"
        with group.together():
            if restorer.streams_model:
                restorer.weights.copy_in()
