"""Checkpoints keyed by parameter name. docs/checkpoints.md describes the format."""

from __future__ import annotations

import os
import uuid
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradbuf._checkpoint import contents, folder, restore
from gradbuf._checkpoint.party import Party


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
) -> None:
    """Collective. Replaces the checkpoint in the folder `path`, which all ranks must see.

    The earlier one stays whole until the new one is. `extra` is this rank's own tensors and plain
    values, such as a scheduler's or a generator's state, which load_checkpoint() returns.
    """
    # It takes a second to import.
    from gradbuf._checkpoint import storage

    party = Party.of(model)
    with party.together("The checkpoint was not saved"):
        root = Path(path)
        mine = contents.Contents(party, model, optimizer, extra)
        root.mkdir(parents=True, exist_ok=True)
    data = root / party.gather(folder.data_name(uuid.uuid4()))[0]
    items = mine.items(party.gather(mine.checksums))
    with party.together("The checkpoint was not saved"):
        storage.write(data, items, party.group)
    with party.together("The checkpoint was not saved"):
        files = folder.describe_files(data, party.rank)
    described = party.gather((party.coordinates, files))
    with party.together("The checkpoint was not saved"):
        if party.rank == 0:
            all_files = {name: facts for _, own in described for name, facts in own.items()}
            ranks = [coordinates for coordinates, _ in described]
            folder.commit(root, folder.Manifest(data.name, party.sizes, ranks, all_files))


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> Any:
    """Collective. Loads at any number of data-parallel ranks, bucket size and choice of sharding.

    Returns the `extra` that this rank saved or, at another number of ranks, that the first with the
    same part of the model did. If the checkpoint does not fit, all ranks raise and nothing changes.
    """
    from gradbuf._checkpoint import storage

    party = Party.of(model)
    restore.bind(optimizer)
    with party.together("Nothing was loaded"):
        root = Path(path)
        manifest = folder.read_manifest(root)
        folder.verify_files(root, manifest, party.rank, party.world)
    if len(set(party.gather(manifest.data))) > 1:
        raise RuntimeError(f"gradbuf: the ranks see different checkpoints in {root}.")
    with party.together("Nothing was loaded"):
        staged = restore.Staged(party, manifest, storage.Reader(root / manifest.data))
        staged.read(model, optimizer)
    with party.together("The checkpoint was not loaded whole"):
        staged.apply(model, optimizer)
    return staged.extra
