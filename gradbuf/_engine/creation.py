"""Makes a wrapper's engines on all ranks at once, or raises on all."""

import dataclasses
import functools
import gc
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from gradbuf import _build
from gradbuf._buffers import Inventory
from gradbuf._comm import CommContext, check_group, meet
from gradbuf._engine import stock_steps
from gradbuf._engine.engine import Engine, Settings, shared_error
from gradbuf._engine.group import EngineGroup
from gradbuf._engine.registry import main_grad_owner
from gradbuf._errors import warn
from gradbuf._torch import patches

NEWEST_TESTED_TORCH = (2, 16)
_WRAP = "wrap its model"

Prepare = Callable[[], tuple[Inventory, Settings]]


@functools.cache
def _warn_of_an_untested_torch() -> None:
    if tuple(map(int, torch.__version__.split(".")[:2])) > NEWEST_TESTED_TORCH:
        warn(
            f"torch {torch.__version__} is newer than any that gradbuf was tested on "
            f"({'.'.join(map(str, NEWEST_TESTED_TORCH))}), and its hooks rely on autograd's "
            "internals. Run `make test-newest-torch` in gradbuf's source, or update gradbuf."
        )


def _superseded_by(inventory: Inventory) -> set[Engine]:
    """Returns the engines whose whole model is being wrapped again."""

    def earlier() -> dict[Engine, bool]:
        found = {main_grad_owner(entry.outer) for entry in inventory.entries}
        return {engine: inventory.covers(engine.inventory) for engine in found if engine}

    if not all(earlier().values()):
        gc.collect()
    covered = {engine for engine, whole in earlier().items() if whole}
    for entry in inventory.entries:
        if entry.param.requires_grad and main_grad_owner(entry.outer) not in (None, *covered):
            raise shared_error(entry)
    return covered


def _warn_of_lost_shards(group: EngineGroup) -> None:
    for member in group.engines:
        if member.reducer.sharded and (name := member.first_unused_gradient()):
            warn(
                f"wrapping again drops the sharded gradient of '{name}', which no "
                "optimizer has used. Wrap between steps."
            )


def _add_engine(
    engines: EngineGroup, prepare: Prepare, group: dist.ProcessGroup | None, call: str
) -> None:
    if group is not None:
        CommContext.abort_failed_syncs(group)
    rendezvous = meet(group, call)
    with rendezvous.raising_together():
        inventory, settings = prepare()
        if settings.init_sync_buffers:
            inventory.check_buffers()
        if group is not None:
            check_group(group, inventory.device)
        superseded = _superseded_by(inventory)
        for engine in superseded:
            _warn_of_lost_shards(engine.group)
        _build.load()
        _warn_of_an_untested_torch()
    fingerprint = [f"a model on {inventory.device.type}", *settings.describe()]
    fingerprint += inventory.describe_params()
    fingerprint += inventory.describe_buffers() if settings.init_sync_buffers else []
    if difference := rendezvous.first_difference(fingerprint):
        raise RuntimeError(f"gradbuf: the ranks wrap different models: {difference}.")
    comm = CommContext.of(group, inventory.device)
    for engine in superseded:
        engine.group.close()
    stock_steps.watch()
    if inventory.device.type != "cpu":
        patches.delay_backward_errors()
    engines.engines.append(Engine(inventory, settings, comm, engines))


def create(
    wrapper: object, prepare: Prepare, group: dist.ProcessGroup | None, call: str = _WRAP
) -> EngineGroup:
    """Collective. If `prepare` raises on any rank, or the ranks differ, all of them raise.

    The engines are closed when `wrapper` is collected.
    """
    engines = EngineGroup()
    _add_engine(engines, prepare, group, call)
    # At exit the memory goes anyway, and closing would copy every gradient.
    weakref.finalize(wrapper, engines.close).atexit = False
    return engines


def add_experts(
    engines: EngineGroup, take_inventory: Callable[[], Inventory], group: dist.ProcessGroup | None
) -> None:
    """Collective. Gives a wrapper's experts an engine, which syncs whenever the dense one does."""
    settings = dataclasses.replace(engines.dense.settings, experts=True)
    try:
        with engines.dense.comm.meet("wrap its experts").raising_together():
            _add_engine(engines, lambda: (take_inventory(), settings), group, _WRAP)
    except Exception:
        engines.close()
        raise
    dense, experts = engines.engines
    experts.comm.sequencer.pair(experts.reducer, dense.reducer)
