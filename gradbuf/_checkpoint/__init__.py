"""Checkpoints keyed by parameter name. docs/checkpoints.md describes the format."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradbuf._checkpoint import contents, folder, restore, undo
from gradbuf._checkpoint.party import AgreedError, Party
from gradbuf.optim._stored import StoredOptimizer


def _bare(optimizer: torch.optim.Optimizer | None) -> torch.optim.Optimizer | None:
    """Frameworks hand out wrappers of gradbuf's optimizers, which would hide masters and slices."""
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be one optimizer or None, not {type(optimizer).__name__}")
    inner = optimizer
    while isinstance(wrapped := getattr(inner, "optimizer", None), torch.optim.Optimizer):
        inner = wrapped
    return inner if isinstance(inner, StoredOptimizer) else optimizer


def _check_given_on_all(party: Party, optimizer: object, is_collective: bool) -> None:
    """Collective. Ranks with the same part of the model need each other's share of such state."""
    ranks = party.gather((party.coordinates, optimizer is None, is_collective))
    needed = [coordinates for coordinates, _, collective in ranks if collective]
    for member, (coordinates, missing, _) in zip(party.members, ranks, strict=True):
        if missing and coordinates in needed:
            raise RuntimeError(
                f"gradbuf: rank {member} called {party.call}() without the optimizer, and other "
                f"ranks with it. {party.outcome}."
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

    party = Party.of(model, process_group, "save_checkpoint", "The checkpoint was not saved")
    with party.on_device():
        with party.together():
            root = folder.locate(path)
            folder.check_replaceable(root)
            made = folder.missing_folders(root)
            optimizer = _bare(optimizer)
            mine = contents.Contents(party, model, optimizer, extra)
        sharded = isinstance(optimizer, StoredOptimizer) and optimizer._options.shard
        _check_given_on_all(party, optimizer, sharded)
        data = root / party.gather(folder.new_data_name())[0]
        try:
            checksums = party.gather(mine.checksums)
            with party.together():
                items = mine.items(checksums)
                data.mkdir(parents=True, exist_ok=True)
            with party.together():
                storage.write(data, items, party.group)
                files = folder.describe_files(data, party.rank)
            described = party.gather((party.coordinates, files))
            with party.together():
                if party.rank == 0:
                    all_files = {name: facts for _, own in described for name, facts in own.items()}
                    ranks = [coordinates for coordinates, _ in described]
                    folder.commit(root, folder.Manifest(data.name, party.sizes, ranks, all_files))
        except BaseException as error:
            # After any other error, rank 0 may still be about to commit this data.
            if party.rank == 0 or isinstance(error, AgreedError):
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

    All ranks, or all of `process_group`, call it. If the checkpoint does not fit, all raise and
    nothing changes. Returns the `extra` that this rank saved or, at another number of ranks,
    that the first with the same part of the model did.
    """
    from gradbuf._checkpoint import storage

    party = Party.of(model, process_group, "load_checkpoint", "Nothing was loaded")
    with party.on_device():
        with party.together():
            optimizer = _bare(optimizer)
            root = folder.find(path)
            manifest = folder.read_manifest(root)
            folder.verify_files(root, manifest, party.rank, party.world)
        if len(set(party.gather(manifest.data))) > 1:
            raise RuntimeError(f"gradbuf: the ranks see different checkpoints in {root}.")
        _check_given_on_all(party, optimizer, isinstance(optimizer, StoredOptimizer))
        restore.bind(optimizer)
        with party.together():
            staged = restore.Staged(party, manifest, storage.Reader(root / manifest.data))
            staged.read(model, optimizer)
        # Their own loading code and hooks may raise when part of them has changed.
        with contextlib.ExitStack() as backups:
            with party.together():
                backups.enter_context(undo.of_model(model))
                model.load_state_dict(staged.model_state)
            with party.together():
                if optimizer is not None:
                    backups.enter_context(undo.of_optimizer(optimizer))
                    optimizer.load_state_dict(staged.optimizer_state)
    return staged.extra
