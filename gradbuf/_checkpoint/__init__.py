"""Checkpoints keyed by parameter name. docs/checkpoints.md describes the format."""

import contextlib
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradbuf import _devices
from gradbuf._checkpoint import contents, folder, restore, undo
from gradbuf._checkpoint.group import AgreedError, CheckpointGroup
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
) -> None:
    """Replaces the checkpoint in the folder `path`. The earlier one stays whole until this one is.

    All ranks, or all of `process_group`, call it with a folder that they share. `extra` is this
    rank's own tensors and plain values, such as a scheduler's state. Loading returns it.
    """
    # It takes a second to import.
    from gradbuf._checkpoint import storage

    outcome = "The checkpoint was not saved"
    group = CheckpointGroup(model, process_group, "save_checkpoint", outcome)
    with _devices.made_current(group.device):
        with group.together():
            root = folder.locate(path)
            folder.check_replaceable(root)
            made = folder.missing_folders(root)
            optimizer = _bare(optimizer)
        group.leave_tensor_axis_to_dtensors(model)
        with group.together():
            mine = contents.Contents(group, model, optimizer, extra)
        _check_given_on_all(group, optimizer, is_sharded(optimizer))
        data = root / group.gather(folder.new_data_name())[0]
        try:
            checksums = group.gather(mine.checksums)
            with group.together():
                items = mine.items(checksums)
                data.mkdir(parents=True, exist_ok=True)
            with group.together():
                storage.write(data, items, group.group)
                files = folder.describe_files(data, group.rank)
            described = group.gather((group.coordinates, files))
            with group.together():
                if group.rank == 0:
                    all_files = {name: file for _, own in described for name, file in own.items()}
                    ranks = [coordinates for coordinates, _ in described]
                    folder.commit(root, folder.Manifest(data.name, group.sizes, ranks, all_files))
        except BaseException as error:
            # After any other error, rank 0 may still be about to commit this data.
            if group.rank == 0 or isinstance(error, AgreedError):
                folder.abandon(data, made)
            raise


def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    process_group: dist.ProcessGroup | None = None,
) -> Any:
    """Loads at any number of data-parallel ranks, bucket size and choice of sharding.

    If DTensors alone split the model, the tensor size and the placements may change too.

    All ranks, or all of `process_group`, call it. If the checkpoint does not fit, all raise and
    nothing changes. Returns the `extra` that this rank saved or, at another number of ranks,
    that the first with the same part of the model did.
    """
    from gradbuf._checkpoint import storage

    group = CheckpointGroup(model, process_group, "load_checkpoint", "Nothing was loaded")
    with _devices.made_current(group.device):
        with group.together():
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
            restorer = restore.Restorer(group, manifest, storage.Reader(root / manifest.data))
            restorer.read(model, optimizer)
        # Their own loading code and hooks may raise when part of them has changed.
        with contextlib.ExitStack() as backups:
            with group.together():
                backups.enter_context(undo.of_model(model))
                model.load_state_dict(restorer.model_state)
            with group.together():
                if optimizer is not None:
                    backups.enter_context(undo.of_optimizer(optimizer))
                    optimizer.load_state_dict(restorer.optimizer_state)
    return restorer.extra
