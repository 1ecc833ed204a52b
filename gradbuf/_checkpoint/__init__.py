"""Checkpoints keyed by parameter name. docs/checkpoints.md describes the format."""

from __future__ import annotations

import functools
import os
import uuid
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradbuf._checkpoint import contents, folder, restore
from gradbuf._checkpoint.party import Party
from gradbuf.optim._stored import StoredOptimizer


def _bare(optimizer: torch.optim.Optimizer | None) -> torch.optim.Optimizer | None:
    """Frameworks hand out wrappers of gradbuf's optimizers, which would hide masters and slices."""
    inner = optimizer
    while isinstance(wrapped := getattr(inner, "optimizer", None), torch.optim.Optimizer):
        inner = wrapped
    return inner if isinstance(inner, StoredOptimizer) else optimizer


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

    party = Party.of(model, process_group)
    together = functools.partial(party.together, "The checkpoint was not saved")
    with party.on_device():
        with together():
            root = Path(path)
            mine = contents.Contents(party, model, _bare(optimizer), extra)
            root.mkdir(parents=True, exist_ok=True)
        data = root / party.gather(folder.data_name(uuid.uuid4()))[0]
        items = mine.items(party.gather(mine.checksums))
        with together():
            storage.write(data, items, party.group)
            files = folder.describe_files(data, party.rank)
        described = party.gather((party.coordinates, files))
        with together():
            if party.rank == 0:
                all_files = {name: facts for _, own in described for name, facts in own.items()}
                ranks = [coordinates for coordinates, _ in described]
                folder.commit(root, folder.Manifest(data.name, party.sizes, ranks, all_files))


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

    party = Party.of(model, process_group)
    optimizer = _bare(optimizer)
    together = functools.partial(party.together, "Nothing was loaded")
    with party.on_device():
        restore.bind(optimizer)
        with together():
            root = Path(path)
            manifest = folder.read_manifest(root)
            folder.verify_files(root, manifest, party.rank, party.world)
        if len(set(party.gather(manifest.data))) > 1:
            raise RuntimeError(f"gradbuf: the ranks see different checkpoints in {root}.")
        with together():
            staged = restore.Staged(party, manifest, storage.Reader(root / manifest.data))
            staged.read(model, optimizer)
        # A module's own loading code may raise when part of the model has changed.
        with restore.undone_on_error(model), together():
            model.load_state_dict(staged.model_state)
        if optimizer is not None:
            optimizer.load_state_dict(staged.optimizer_state)
    return staged.extra
