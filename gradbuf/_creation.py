"""Makes a wrapper's engines on all ranks at once, or raises on all."""

from __future__ import annotations

import dataclasses
import functools
import gc
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist

from gradbuf import _build, _channel
from gradbuf._engine import Engine, Settings, close_family, owners, shared_error
from gradbuf._inventory import Inventory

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


def create(
    prepare: Callable[[], tuple[Inventory, Settings]], group: dist.ProcessGroup | None
) -> Engine:
    """Collective. If `prepare` raises on any rank, or the ranks differ, all of them raise."""
    meeting = None
    if group is not None:
        _channel.Channel.abort_failed_rounds(group)
        meeting = _channel.meet(group, "wrap its model")
    try:
        inventory, settings = prepare()
        if settings.init_sync_buffers:
            inventory.check_buffers()
        if group is not None:
            _channel.check_group(group, inventory.device)
        superseded = _superseded_by(inventory)
        _build.load()
        _warn_of_an_untested_torch()
    except Exception as error:
        if meeting is not None:
            meeting.first_problem(f"rank {dist.get_rank()} cannot wrap its model: {error}")
        raise
    if meeting is not None:
        if problem := meeting.first_problem(None):
            raise RuntimeError(f"gradbuf: {problem}")
        facts = [f"a model on {inventory.device.type}", *settings.describe()]
        facts += inventory.describe_params()
        facts += inventory.describe_buffers() if settings.init_sync_buffers else []
        if difference := meeting.first_difference(facts):
            raise RuntimeError(f"gradbuf: the ranks wrap different models: {difference}.")
    channel = _channel.Channel.of(group, inventory.device)
    for engine in superseded:
        close_family(engine)
    return Engine(inventory, settings, channel)


def add_experts(
    dense: Engine, take_inventory: Callable[[], Inventory], group: dist.ProcessGroup | None
) -> None:
    """Collective. Gives a wrapper's experts an engine of their own, which moves with `dense`."""
    settings = dataclasses.replace(dense.settings, experts=True)
    parent = dense.channel.parent()
    assert parent is not None
    meeting = _channel.meet(parent, "wrap its experts")
    try:
        experts = create(lambda: (take_inventory(), settings), group)
    except Exception as error:
        meeting.first_problem(f"rank {dist.get_rank()} cannot wrap its experts: {error}")
        dense.close()
        raise
    dense.family = experts.family = [dense, experts]
    if problem := meeting.first_problem(None):
        close_family(dense)
        raise RuntimeError(f"gradbuf: {problem}")
    experts.channel.sequencer.pair(experts.reducer, dense.reducer)
