"""Finds the wrappers behind an optimizer's parameters, and what this rank holds of each."""

from __future__ import annotations

import collections
import warnings
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from gradbuf._buffers.aliasing import check_unshared_memory
from gradbuf._buffers.shard import Shard
from gradbuf._engine.engine import Engine, changes, owner_of
from gradbuf.optim import _fingerprint

if TYPE_CHECKING:
    from gradbuf.optim._base import MainGradOptimizer


@dataclass(frozen=True)
class LocalParam:
    """A parameter, or this rank's slice of it. It holds no memory of the buffer's."""

    name: str
    param: torch.Tensor
    engine: Engine
    slot: int
    bucket: int
    shard: Shard | None
    norm_weight: float
    """One over the number of ranks that count these elements."""

    @property
    def grad(self) -> torch.Tensor:
        return self.engine.buffer.owned[self.slot]

    @property
    def weight(self) -> torch.Tensor:
        weights = self.engine.weights
        return self.param if weights is None else weights.owned[self.slot]


def _norm_weight(engine: Engine, param: torch.Tensor) -> float:
    # The attributes are Megatron's.
    position = engine.settings.position
    if position.pipeline[1] > 1 and getattr(param, "shared", False):
        return 0.0
    copies = 1 if engine.reducer.sharded else engine.comm.world
    return (
        1 / copies / (1 if getattr(param, "tensor_model_parallel", False) else position.tensor[1])
    )


def _name_in(engine: Engine, param: torch.Tensor) -> str:
    return engine.inventory.entries[engine.slots[id(param)]].name


@dataclass
class EngineCounts:
    """A wrapper's counts when this optimizer was built or last stepped."""

    backwards: int = 0
    aborts: int = 0


class Binding:
    """Follows wrappers that are made later, unfrozen parameters and added groups."""

    def __init__(self, optimizer: MainGradOptimizer, shard: bool) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._shard = shard
        self._params: list[torch.Tensor] = []
        self._found_at: tuple[int, list[int]] | None = None
        self._bound_at: tuple[int, list[int]] | None = None
        self._owners: list[Engine | None] = []
        self._agreed: weakref.WeakSet[Engine] = weakref.WeakSet()
        self.has_met_a_wrapper = False
        # With the other engines of the same wrappers, which finish their syncs together.
        self.engines: list[Engine] = []
        self.seen: dict[Engine, EngineCounts] = {}
        # By the id of the parameter.
        self.local_params: dict[int, LocalParam] = {}
        # For each engine, the groups that have its parameters: their numbers and those names.
        self._groups: dict[Engine, dict[int, list[str]]] = {}
        self._contents: dict[Engine, int] = {}

    @property
    def _owner(self) -> MainGradOptimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    def current_engines(self) -> list[Engine]:
        self.find(self._owner._params())
        return self.engines

    def serves(self, engine: Engine) -> bool:
        return engine in self._agreed

    def find(self, params: Iterable[torch.Tensor], just_built: bool = False) -> None:
        """Not collective."""
        self._params = list(params)
        now = (changes(), list(map(id, self._params)))
        if now != self._found_at:
            self._owners = [owner_of(param) for param in self._params]
            families = (owner.family for owner in dict.fromkeys(self._owners) if owner)
            self.engines = list(dict.fromkeys(e for family in families for e in family))
            self.seen = {
                e: EngineCounts(e.reducer.backwards, e.abort.count)
                if just_built
                else self.seen.get(e, EngineCounts())
                for e in self.engines
            }
            self._sort_into_groups()
            self._found_at = now

    def _sort_into_groups(self) -> None:
        self._groups = {engine: collections.defaultdict(list) for engine in self.engines}
        sizes = (len(group["params"]) for group in self._owner.param_groups)
        numbers = (number for number, size in enumerate(sizes) for _ in range(size))
        for number, param, owner in zip(numbers, self._params, self._owners, strict=True):
            if owner is not None:
                self._groups[owner][number].append(_name_in(owner, param))
        for groups in self._groups.values():
            for names in groups.values():
                names.sort()
        self._contents = {
            engine: _fingerprint.checksum(map(" ".join, groups.values()))
            for engine, groups in self._groups.items()
        }

    def _settings(self, engine: Engine, may_wait: bool) -> list[str]:
        fingerprint = self._owner._describe_options()
        for number, names in self._groups[engine].items():
            group, label = self._owner.param_groups[number], f"the group of '{names[0]}'"
            fingerprint += _fingerprint.settings_of(
                group, self._owner._defaults_of(number), label, may_wait
            )
        return fingerprint

    def settings_without_names(self) -> list[str]:
        """For ranks that hold other parameters. Experts, and sharding, are each rank's own."""
        owner = self._owner
        dense = (groups for engine, groups in self._groups.items() if not engine.settings.experts)
        settings = {
            " ".join(
                _fingerprint.settings_of(owner.param_groups[n], owner._defaults_of(n), "", False)
            )
            for groups in dense
            for n in groups
        }
        return [f"{owner.max_grad_norm} {owner._options.unused_as_zero}", *sorted(settings)]

    def step_terms(self, engine: Engine, extra: str) -> int:
        """A checksum of step_facts()."""
        return _fingerprint.checksum(
            [extra, str(self._contents[engine]), *self._settings(engine, False)]
        )

    def step_facts(self, engine: Engine, extra: str) -> list[str]:
        groups = self._groups[engine].values()
        members = [f"'{name}' in the group of '{names[0]}'" for names in groups for name in names]
        return [extra, *members, *self._settings(engine, False)]

    def check_all_wrapped(self) -> None:
        for index, (param, owner) in enumerate(zip(self._params, self._owners, strict=True)):
            if owner is None and param.requires_grad:
                raise RuntimeError(
                    f"gradbuf: the optimizer's parameter {index}, of shape {tuple(param.shape)}, "
                    "has no main_grad, so its gradient is not reduced. Put it in a module that "
                    "gradbuf.DistributedDataParallel wraps, and keep that wrapper. Ignored "
                    "parameters need an optimizer of torch's."
                )
        if not self.engines:
            raise RuntimeError("gradbuf: none of the optimizer's parameters is in a wrapped model.")

    @property
    def widest(self) -> Engine:
        """The engine whose groups include all the others'."""

        def reach(engine: Engine) -> tuple[int, int]:
            position, world = engine.settings.position, engine.comm.world
            return world * position.pipeline[1] * position.tensor[1], world

        return max(self.engines, key=reach)

    def bind(self) -> bool:
        """Collective over each wrapper that is new to this optimizer. False if nothing changed."""
        self.find(self._params)
        if self._bound_at == self._found_at:
            return False
        used = [engine for engine in dict.fromkeys(self._owners) if engine]
        new = [engine for engine in used if engine not in self._agreed]
        for engine in new:
            self._agree(engine)
        for engine in used:
            self._check_fits(engine)
        named = [pair for engine in used for pair in self._named(engine)]
        check_unshared_memory(named, {id(param) for _, param in named})
        mine = {id(p): owner for p, owner in zip(self._params, self._owners, strict=True)}
        self.local_params = {}
        for engine in used:
            if self._shard:
                engine.shard()
            self._agreed.add(engine)
            self.has_met_a_wrapper = True
            for bucket, layout in enumerate(engine.buffer.buckets):
                for slot in layout.slots:
                    entry = engine.inventory.entries[slot]
                    if mine.get(id(entry.param)) is engine:
                        engine.buffer.use_fp32_grads([slot])
                        self.local_params[id(entry.param)] = LocalParam(
                            entry.name,
                            entry.param,
                            engine,
                            slot,
                            bucket,
                            engine.buffer.shards.get(slot),
                            _norm_weight(engine, entry.param),
                        )
        self.find(self._params)
        self._bound_at = self._found_at
        for engine in new:
            self._owner._meet(engine, [param for _, param in self._named(engine)])
        if new and self.widest in new:
            self._warn_if_the_model_may_be_split()
            self._warn_if_no_part_is_marked()
        return True

    def _warn_if_the_model_may_be_split(self) -> None:
        comm = self.widest.comm
        world = 1 if comm.parent() is None else dist.get_world_size()
        if comm.world < world and self.widest.settings.position.other_parts is None:
            warnings.warn(
                f"gradbuf: the wrapper's group has {comm.world} of the {world} ranks, and the "
                "optimizer's norm, clipping and skips cover only what those hold. Say where the "
                "rest of the model is: wrap it with parallel_groups=gradbuf.ParallelGroups("
                "data=..., tensor=..., pipeline=...), or with data= alone if it is whole.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _warn_if_no_part_is_marked(self) -> None:
        params = (entry.param for engine in self.engines for entry in engine.inventory.entries)
        marked = (hasattr(param, "tensor_model_parallel") for param in params)
        if self.widest.settings.position.tensor[1] > 1 and not any(marked):
            warnings.warn(
                "gradbuf: the model has a tensor group, but no parameter says whether it is "
                "split, so the norm takes all for replicated. Set tensor_model_parallel = True on "
                "the split ones, or False on any to confirm this.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _named(self, engine: Engine) -> list[tuple[str, torch.Tensor]]:
        pairs = zip(self._params, self._owners, strict=True)
        return [(_name_in(engine, p), p) for p, owner in pairs if owner is engine]

    def _agree(self, engine: Engine) -> None:
        engine.comm.sequencer.check_idle(engine.reducer, "Building an optimizer")
        # A rank that has joined would not come. Each step compares the settings anyway.
        if not engine.joining:
            fingerprint = [f"parameter '{name}'" for name, _ in self._named(engine)]
            fingerprint += self._settings(engine, may_wait=True)
            if difference := _fingerprint.first_difference(
                engine, fingerprint, _fingerprint.BUILDING
            ):
                raise RuntimeError(f"gradbuf: the ranks build different optimizers: {difference}.")

    def _check_fits(self, engine: Engine) -> None:
        named, widest = self._named(engine), self.widest
        name = named[0][0]
        if not engine.settings.own_optimizers:
            raise ValueError(
                f"gradbuf: '{name}' is in a wrapper for Megatron, which takes Megatron's "
                "optimizers. For gradbuf's, use gradbuf.DistributedDataParallel."
            )
        if engine.reducer.sharded and not self._shard:
            raise RuntimeError(
                f"gradbuf: an optimizer with shard=True has sharded the gradient of '{name}'. Give "
                "shard=True to all optimizers of that wrapper, or wrap the model again."
            )
        if engine.inventory.device != widest.inventory.device:
            raise ValueError(
                f"gradbuf: '{name}' is on {engine.inventory.device}, and other parameters are on "
                f"{widest.inventory.device}. Give each device an optimizer of its own."
            )
        if not set(engine.comm.members) <= set(widest.comm.members):
            raise ValueError(
                f"gradbuf: '{name}' is reduced over ranks {engine.comm.members} and other "
                f"parameters over {widest.comm.members}, so no group can form their norm. Use "
                "one optimizer for each."
            )
        position, whole = engine.settings.position, widest.settings.position
        if whole.splits_model and (position.tensor, position.pipeline) != (
            whole.tensor,
            whole.pipeline,
        ):
            raise ValueError(
                f"gradbuf: the wrapper of '{name}' has other tensor or pipeline groups than that "
                "of other parameters, so their norm is not known. Give all the same "
                "parallel_groups, or use one optimizer for each."
            )
        if self._shard and engine.joining:
            raise RuntimeError("gradbuf: shard=True is not possible under join().")
        counts = collections.Counter(name for name, _ in named)
        if len(counts) < len(named):
            raise ValueError(
                f"gradbuf: the optimizer has '{counts.most_common(1)[0][0]}' twice. List a tied "
                "weight once, as model.parameters() does."
            )
