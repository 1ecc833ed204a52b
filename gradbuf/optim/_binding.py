"""Finds the wrappers behind an optimizer's parameters, and what this rank holds of each."""

from __future__ import annotations

import bisect
import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from gradbuf import _C, _devices
from gradbuf._buffers import Shard, check_unshared_memory
from gradbuf._engine import Engine, registry, stock_steps
from gradbuf._errors import Refusal, as_flag, warn
from gradbuf._torch import dtensors
from gradbuf.kernels.grad_kernel import DTYPES
from gradbuf.optim import _fingerprint, _inner, _state, _whole_state
from gradbuf.optim._loss_scale import LossScale
from gradbuf.optim._offload import Offload
from gradbuf.optim._state import LocalParam
from gradbuf.optim._work import Item, Work


@dataclass(frozen=True)
class Options:
    loss_scale: LossScale
    unused_as_zero: bool
    shard: bool
    overlap_gather: bool
    # Each is one optimizer's alone. Older pickles lack them, and find these defaults.
    elementwise: bool = True
    moments_dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        for name in ("unused_as_zero", "shard", "overlap_gather", "elementwise"):
            vars(self)[name] = as_flag(name, vars(self)[name])


def _norm_weight(engine: Engine, param: torch.Tensor) -> float:
    # The attributes are Megatron's.
    if engine.settings.position.pipeline[1] > 1 and getattr(param, "shared", False):
        return 0.0
    return own_norm_weight(engine, param)


def own_norm_weight(engine: Engine, param: torch.Tensor) -> float:
    """With it, the ranks of a pipeline stage count each of the parameter's elements once."""
    position = engine.settings.position
    copies = 1 if engine.reducer.sharded else engine.comm.world
    if dtensors.is_dtensor(param):
        return dtensors.parts_of(param) / copies / position.tensor[1]
    split = getattr(param, "tensor_model_parallel", False)
    return 1 / copies / (1 if split else position.tensor[1])


def _reach(engine: Engine) -> tuple[int, int]:
    return engine.comm.world * engine.settings.position.parts, engine.comm.world


def _name_in(engine: Engine, param: torch.Tensor) -> str:
    return engine.inventory.entries[engine.slots[id(param)]].name


class EngineCounts(NamedTuple):
    """A wrapper's counts of backwards and of aborted steps, at some moment."""

    backwards: int = 0
    aborts: int = 0

    @staticmethod
    def of(engine: Engine) -> EngineCounts:
        return EngineCounts(engine.reducer.backwards, engine.group.aborts)


class Binding:
    """Follows wrappers that are made later, unfrozen parameters and added groups."""

    def __init__(self, optimizer: Optimizer, options: Options, inners: Sequence[Optimizer]) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.options = options
        # The inner optimizer of each group. Empty unless the optimizer wraps others.
        self._group_owners = inners
        kinds = ", ".join(type(inner).__name__ for inner in dict.fromkeys(inners))
        self.kind = type(optimizer).__name__ + (f"({kinds})" if inners else "")
        # What the state of a parameter covers, unless that is all of it.
        self.held: dict[torch.Tensor, Shard] = {}
        self.offload = Offload()
        self._params: list[torch.Tensor] = []
        # The registry's version and each group's parameters, when find() last saw a change.
        self._found_at: int | None = None
        self._by_group: list[list[torch.Tensor]] = []
        self._bound = False
        self._work: Work | None = None
        self._owners: list[Engine | None] = []
        self._agreed: weakref.WeakSet[Engine] = weakref.WeakSet()
        # The slots that each engine kept whole when the state was last moved to fit its shards.
        self._fitted: weakref.WeakKeyDictionary[Engine, frozenset[int]]
        self._fitted = weakref.WeakKeyDictionary()
        self._ever_bound = False
        # With the other engines of the same wrappers, which finish their syncs together.
        self.engines: list[Engine] = []
        # Those of the optimizer's parameters, in each of them.
        self.slots: dict[Engine, list[int]] = {}
        # When the optimizer was built or last stepped.
        self.seen: dict[Engine, EngineCounts] = {}
        # By the id of the parameter.
        self.local_params: dict[int, LocalParam] = {}
        # For each engine, the groups that have its parameters: their numbers and those names.
        self._groups: dict[Engine, dict[int, list[str]]] = {}
        self._contents: dict[Engine, int] = {}

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    def params(self) -> list[torch.Tensor]:
        return registry.params_of(self.optimizer)

    def owner_of_group(self, number: int) -> Optimizer:
        """The optimizer that gives this group's settings and state their meaning."""
        return self._group_owners[number] if self._group_owners else self.optimizer

    def offload_state(self) -> None:
        self.offload.move_out(list(self.optimizer.state.values()))

    def restore_state(self) -> None:
        if self.offload.active:
            self.offload.bring_back(list(self.optimizer.state.values()))

    def check_no_options_in_groups(self) -> None:
        for number, group in enumerate(self.optimizer.param_groups):
            _fingerprint.check_no_options_in(group, self.owner_of_group(number).defaults)

    def serves(self, engine: Engine) -> bool:
        return engine in self._agreed

    def will_shard(self) -> bool:
        return self.options.shard and not self._ever_bound

    def shard_of(self, param: torch.Tensor) -> Shard | None:
        local = self.local_params.get(id(param))
        return None if local is None else local.shard

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        with torch.no_grad(), _devices.made_current(self.widest.inventory.device):
            yield

    def find(self) -> list[Engine]:
        """Not collective. Brings `engines` up to date, and returns them."""
        now = registry.version
        if now != self._found_at or not self._has_same_groups():
            self._found_at, self._bound, self._work = None, False, None
            self._params = self.params()
            self._by_group = [list(group["params"]) for group in self.optimizer.param_groups]
            self._owners = [registry.owner_of(param) for param in self._params]
            wrappers = (owner.group for owner in dict.fromkeys(self._owners) if owner)
            self.engines = list(dict.fromkeys(e for group in wrappers for e in group.engines))
            self.seen = {e: self.seen.get(e, EngineCounts()) for e in self.engines}
            self._sort_into_groups()
            self.slots = {engine: engine.slots_of(self._params) for engine in self.engines}
            self._found_at = now
        return self.engines

    def _has_same_groups(self) -> bool:
        listed = [group["params"] for group in self.optimizer.param_groups]
        return len(listed) == len(self._by_group) and all(
            map(_C.same_objects, listed, self._by_group)
        )

    def dense_engines(self) -> list[Engine]:
        return [engine for engine in self.engines if not engine.settings.experts]

    def work(self) -> Work:
        """All parameters that have a place in a buffer."""
        self.find()
        if self._work is None:
            groups = enumerate(self.optimizer.param_groups)
            listed = [(number, id(param)) for number, group in groups for param in group["params"]]
            found = ((self.local_params.get(key), n, at) for at, (n, key) in enumerate(listed))
            self._work = Work([Item(local, n, at) for local, n, at in found if local is not None])
        return self._work

    def note_counts(self) -> None:
        self.seen = {engine: EngineCounts.of(engine) for engine in self.engines}

    def _sort_into_groups(self) -> None:
        self._groups = {engine: collections.defaultdict(list) for engine in self.engines}
        owners = iter(self._owners)
        for number, group in enumerate(self.optimizer.param_groups):
            for param in group["params"]:
                if (owner := next(owners)) is not None:
                    bisect.insort(self._groups[owner][number], _name_in(owner, param))
        self._contents = {
            engine: _fingerprint.checksum(map(" ".join, groups.values()))
            for engine, groups in self._groups.items()
        }

    def _group_settings(self, number: int, label: str, may_wait: bool) -> list[str]:
        group, defaults = self.optimizer.param_groups[number], self.owner_of_group(number).defaults
        return _fingerprint.settings_of(group, defaults, label, may_wait)

    def _settings(self, engine: Engine, may_wait: bool = False) -> Iterator[str]:
        for number, names in self._groups[engine].items():
            yield from self._group_settings(number, f"the group of '{names[0]}'", may_wait)

    def settings_without_names(self) -> list[str]:
        """For ranks that hold other parameters. Experts, and sharding, are each rank's own."""
        dense = (n for e, groups in self._groups.items() if not e.settings.experts for n in groups)
        return sorted({" ".join(self._group_settings(number, "", False)) for number in dense})

    def step_checksum(self, engine: Engine, error: str, options: list[str]) -> int:
        """Equal on all ranks if step_fingerprint() is, and much quicker."""
        settings = self._settings(engine)
        return _fingerprint.checksum([error, str(self._contents[engine]), *options, *settings])

    def step_fingerprint(self, engine: Engine, error: str, options: list[str]) -> list[str]:
        groups = self._groups[engine].values()
        members = [f"'{name}' in the group of '{names[0]}'" for names in groups for name in names]
        return [error, *members, *options, *self._settings(engine)]

    def check_all_wrapped(self) -> None:
        pairs = () if all(self._owners) else zip(self._params, self._owners, strict=True)
        for index, (param, owner) in enumerate(pairs):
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
        return max(self.engines, key=_reach)

    def bind(self, describe_options: Callable[[], list[str]]) -> bool:
        """Collective over each wrapper that is new to this optimizer. False if nothing changed."""
        self.find()
        if self._bound:
            return False
        used = [engine for engine in dict.fromkeys(self._owners) if engine]
        new = [engine for engine in used if engine not in self._agreed]
        whole = {engine: self._whole_slots(engine) for engine in used}
        for engine in used:
            if engine in new or not whole[engine] <= engine.buffer.kept_whole:
                self._agree(engine, describe_options())
        for engine in used:
            self._check_fits(engine)
        self._check_shards_suffice()
        named = [(n, dtensors.local_of(p)) for engine in used for n, p in self._named(engine)]
        check_unshared_memory(named, {id(param) for _, param in named})
        self.local_params, self._work = {}, None
        for engine in used:
            if self.options.shard:
                engine.shard(whole[engine])
            self._agreed.add(engine)
            self._ever_bound = True
            self._add_local_params(engine, whole[engine])
        self.find()
        self._bound, self._work = True, None
        for engine in used if self.options.shard else ():
            if self._fitted.get(engine) != engine.buffer.kept_whole:
                with self.on_device():
                    self._move_state(engine, whole[engine])
                self._fitted[engine] = engine.buffer.kept_whole
        if new and self.widest in new:
            self._warn_if_the_model_may_be_split()
            self._warn_if_no_part_is_marked()
        return True

    def _whole_slots(self, engine: Engine) -> frozenset[int]:
        """Of the parameters that cannot be updated in slices, frozen ones too."""
        slots: set[int] = set()
        for number, inner in enumerate(self._group_owners if self.options.shard else ()):
            if _inner.needs_whole_tensors(inner, self.options.elementwise):
                params = self.optimizer.param_groups[number]["params"]
                slots.update(engine.slots[id(p)] for p in params if registry.owner_of(p) is engine)
        return frozenset(slots)

    def _check_shards_suffice(self) -> None:
        """An inner optimizer sees a DTensor's local shard, and would take it for the whole."""
        for inner, group in zip(self._group_owners, self.optimizer.param_groups, strict=False):
            if _inner.needs_whole_tensors(inner, self.options.elementwise):
                unknown = not _inner.needs_whole_tensors(inner, elementwise=True)
                hint = " If this one does, pass elementwise=True." if unknown else ""
                stock_steps.check_unsplit(inner, group["params"], hint)

    def _add_local_params(self, engine: Engine, whole: frozenset[int]) -> None:
        buffer, mine = engine.buffer, {id(param) for _, param in self._named(engine)}
        for bucket, layout in enumerate(buffer.buckets):
            for slot, offset in zip(layout.slots, layout.offsets, strict=True):
                if id(param := engine.inventory.entries[slot].outer) in mine:
                    buffer.use_fp32_grads([slot])
                    shard, weight = buffer.shards.get(slot), _norm_weight(engine, param)
                    holder = None
                    if slot in whole:
                        shard, holder = None, buffer.holder_of(bucket, offset)
                    local = LocalParam(param, engine, slot, bucket, shard, weight, holder)
                    self.local_params[id(param)] = local

    def _move_state(self, engine: Engine, whole: frozenset[int]) -> None:
        """Collective. Brings it to the ranks that own the parameters now."""
        params, states = [param for _, param in self._named(engine)], self.optimizer.state
        offloaded = self.offload.active
        self.restore_state()
        if sliced := [param for param in params if param in self.held]:
            _state.reshard(engine, sliced, list(map(self.shard_of, sliced)), states, self.held)
        if whole:
            params = [param for param in params if engine.slots[id(param)] in whole]
            _whole_state.rehome(engine, params, self.local_params, states)
        if offloaded:
            self.offload_state()

    def _warn_if_the_model_may_be_split(self) -> None:
        comm = self.widest.comm
        world = 1 if comm.parent() is None else dist.get_world_size()
        position = self.widest.settings.position
        known = comm.world * (position.parts if position.inferred else 1)
        if known < world and (position.other_parts is None or position.inferred):
            holders = "and the DTensors' mesh have" if position.inferred else "has"
            warn(
                f"the wrapper's group {holders} {known} of the {world} ranks, and the "
                "optimizer's norm, clipping and skips cover only what those hold. Say where the "
                "rest of the model is: wrap it with parallel_groups=gradbuf.ParallelGroups("
                "data=..., tensor=..., pipeline=...), or with data= alone if it is whole."
            )

    def _warn_if_no_part_is_marked(self) -> None:
        params = (entry.outer for engine in self.engines for entry in engine.inventory.entries)
        marked = (hasattr(p, "tensor_model_parallel") or dtensors.is_dtensor(p) for p in params)
        if self.widest.settings.position.tensor[1] > 1 and not any(marked):
            warn(
                "the model has a tensor group, but no parameter says whether it is "
                "split, so the norm takes all for replicated. Set tensor_model_parallel = True on "
                "the split ones, or False on any to confirm this."
            )

    def _named(self, engine: Engine) -> list[tuple[str, torch.Tensor]]:
        pairs = zip(self._params, self._owners, strict=True)
        return [(_name_in(engine, p), p) for p, owner in pairs if owner is engine]

    def _agree(self, engine: Engine, options: list[str]) -> None:
        engine.comm.sequencer.check_idle(engine.reducer, "Building an optimizer")
        # A rank that has joined would not come. Each step compares the settings anyway.
        if not engine.joining:
            fingerprint = [f"parameter '{name}'" for name, _ in self._named(engine)]
            fingerprint += [*options, *self._settings(engine, may_wait=True)]
            if difference := engine.comm.meet(_fingerprint.BUILDING).first_difference(fingerprint):
                raise RuntimeError(f"gradbuf: the ranks build different optimizers: {difference}.")

    def _check_fits(self, engine: Engine) -> None:
        named, widest = self._named(engine), self.widest
        name = named[0][0]
        if not engine.settings.own_optimizers:
            raise ValueError(
                f"gradbuf: '{name}' is in a wrapper for Megatron, which takes Megatron's "
                "optimizers. For gradbuf's, use gradbuf.DistributedDataParallel."
            )
        for wide, param in named:
            # One that has a slot can be unfrozen without the optimizer's noticing.
            trains = param.requires_grad or registry.main_grad_owner(param)
            if trains and param.dtype not in DTYPES:
                raise Refusal(
                    f"gradbuf: '{wide}' is {param.dtype}, and gradbuf's optimizers take float32, "
                    "bfloat16 and float16. Give that parameter to an optimizer of torch's."
                )
        if engine.settings.shard_grads and not self.options.shard:
            raise ValueError(
                f"gradbuf: the wrapper of '{name}' has shard_grads=True, so each rank has only a "
                "shard of its gradient. Give the optimizer shard=True."
            )
        if engine.reducer.sharded and not self.options.shard:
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
        own, whole = engine.settings.position, widest.settings.position
        if whole.splits_model and (own.tensor, own.pipeline) != (whole.tensor, whole.pipeline):
            raise ValueError(
                f"gradbuf: the wrapper of '{name}' has other tensor or pipeline groups than that "
                "of other parameters, so their norm is not known. Give all the same "
                "parallel_groups, or use one optimizer for each."
            )
        if self.options.shard and engine.joining:
            raise RuntimeError("gradbuf: shard=True is not possible under join().")
        counts = collections.Counter(name for name, _ in named)
        if len(counts) < len(named):
            raise ValueError(
                f"gradbuf: the optimizer has '{counts.most_common(1)[0][0]}' twice. List a tied "
                "weight once, as model.parameters() does."
            )
