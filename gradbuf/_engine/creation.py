"""Makes a wrapper's engines on all ranks at once, or raises on all."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist

from gradbuf import _build, _failed_backward
from gradbuf._buffers.inventory import Inventory
from gradbuf._comm.context import CommContext, check_group, meet
from gradbuf._engine import stock_steps
from gradbuf._engine.engine import Engine, Settings, close_family, owners, shared_error

NEWEST_TESTED_TORCH = (2, 16)


@functools.cache
def _warn_of_an_untested_torch() -> None:
    if tuple(map(int, torch.__version__.split(".")[:2])) > NEWEST_TESTED_TORCH:
        warnings.warn(
            f"gradbuf: torch {torch.__version__} is newer than any that gradbuf was tested on "
            f"({'.'.join(map(str, NEWEST_TESTED_TORCH))}), and its hooks rely on autograd's "
            "internals. Run `make test-newest-torch` in gradbuf's source, or update gradbuf.",
            RuntimeWarning,
            stacklevel=2,
        )


def _superseded_by(inventory: Inventory) -> set[Engine]:
    """Returns the engines whose whole model is being wrapped again."""

    def earlier() -> dict[Engine, bool]:
        found = {owners.get(id(entry.param)) for entry in inventory.entries}
        return {engine: inventory.covers(engine.inventory) for engine in found if engine}

    if not all(earlier().values()):
        gc.collect()
    covered = {engine for engine, whole in earlier().items() if whole}
    for entry in inventory.entries:
        if entry.param.requires_grad and owners.get(id(entry.param)) not in (None, *covered):
            raise shared_error(entry)
    return covered


def _warn_of_lost_shards(engine: Engine) -> None:
    for member in engine.family:
        if member.reducer.sharded and (name := member.first_unused_gradient()):
            warnings.warn(
                f"gradbuf: wrapping again drops the sharded gradient of '{name}', which no "
                "optimizer has used. Wrap between steps.",
                RuntimeWarning,
                stacklevel=2,
            )


def create(
    prepare: Callable[[], tuple[Inventory, Settings]],
    group: dist.ProcessGroup | None,
    call: str = "wrap its model",
) -> Engine:
    """Collective. If `prepare` raises on any rank, or the ranks differ, all of them raise."""
    rendezvous = None
    if group is not None:
        CommContext.abort_failed_syncs(group)
        rendezvous = meet(group, call)
    with contextlib.nullcontext() if rendezvous is None else rendezvous.raising_together():
        inventory, settings = prepare()
        if settings.init_sync_buffers:
            inventory.check_buffers()
        if group is not None:
            check_group(group, inventory.device)
        superseded = _superseded_by(inventory)
        for engine in superseded:
            _warn_of_lost_shards(engine)
        _build.load()
        _warn_of_an_untested_torch()
    if rendezvous is not None:
        fingerprint = [f"a model on {inventory.device.type}", *settings.describe()]
        fingerprint += inventory.describe_params()
        fingerprint += inventory.describe_buffers() if settings.init_sync_buffers else []
        if difference := rendezvous.first_difference(fingerprint):
            raise RuntimeError(f"gradbuf: the ranks wrap different models: {difference}.")
    comm = CommContext.of(group, inventory.device)
    for engine in superseded:
        close_family(engine)
    stock_steps.watch()
    if inventory.device.type != "cpu":
        _failed_backward.watch()
    return Engine(inventory, settings, comm)


def add_experts(
    dense: Engine, take_inventory: Callable[[], Inventory], group: dist.ProcessGroup | None
) -> None:
    """Collective. Gives a wrapper's experts an engine of their own, which moves with `dense`."""
    settings = dataclasses.replace(dense.settings, experts=True)
    parent = dense.comm.parent()
    assert parent is not None
    try:
        with meet(parent, "wrap its experts").raising_together():
            experts = create(lambda: (take_inventory(), settings), group)
            dense.family = experts.family = [dense, experts]
    except Exception:
        close_family(dense)
        raise
    experts.comm.sequencer.pair(experts.reducer, dense.reducer)
