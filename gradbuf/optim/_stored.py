"""state_dict() and load_state_dict() for state that is fp32 whatever the weights are, and sharded.

The format is torch's. A 16-bit parameter's state has its master, a shard's key names the shard, and
the first group has one more entry, since tools that convert state keep only state and groups:

    "gradbuf": {"version", "scaler", "skipped_steps", "shared_state"}
"""

import collections
import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch

from gradbuf._buffers import Shard
from gradbuf._comm import Rendezvous, meet
from gradbuf._engine import Engine
from gradbuf._errors import warn
from gradbuf._torch import (
    in_checkpoint_tools,
    state_dict_option,
    tree_flatten,
    tree_map_only,
    tree_unflatten,
)
from gradbuf._torch.dtensors import local_of, parts_of
from gradbuf.optim import _fingerprint, _inner, _old_shards, _split_state, _state, _whole_state
from gradbuf.optim._binding import Binding
from gradbuf.optim._dcp import targets
from gradbuf.optim._gradients import StepGradients
from gradbuf.optim._skips import Skips
from gradbuf.optim._state import LocalParam, State

_Group = dict[str, Any]
_SAVING = "save the optimizer's state"


def _on(leaf: Any, device: torch.device | str | None) -> Any:
    if device is None or not torch.is_tensor(leaf) or leaf.device == torch.device(device):
        return leaf
    return _state.moved(leaf, device, copy=False)


class StoredOptimizer(torch.optim.Optimizer):
    """A subclass may override the methods up to _counters_on_device()."""

    _binding: Binding
    _gradients: StepGradients

    def _check_group(self, number: int, saved: _Group) -> None:
        """Raises if the saved group is of a kind that this optimizer cannot continue."""

    def _check_state(self, name: str, state: State, shape: tuple[int, ...]) -> None:
        """The same for one parameter's state. `shape` is what per-element tensors must have."""

    def _in_own_dtypes(self, state: State) -> State:
        """For one parameter's state that is being loaded."""
        return state

    def _initial_state(self, param: torch.Tensor, target: targets.Target) -> State:
        """On the host, what is as good as no state. Empty if that is not known."""
        return {}

    def _has_foreign_state(self) -> bool:
        """Whether another package's optimizer makes it, perhaps of tensor subclasses."""
        return False

    def _shared_state(self) -> list[State]:
        """Of each inner optimizer, the state that belongs to no parameter."""
        return []

    def _restore_shared_state(self, states: list[State]) -> None:
        """Replaces it."""

    def _counters_on_device(self, group: _Group) -> bool:
        return bool(group.get("fused") or group.get("capturable"))

    def _held_of(self, param: torch.Tensor) -> Shard | None:
        return self._binding.held.get(param) if self.state.get(param) else None

    def _hold(self, local: LocalParam, group: _Group) -> None:
        """Cuts whole state down to this rank's shard. It was loaded before there was one."""
        param, held = local.param, self._held_of(local.param)
        _state.check_shard(f"'{local.name}'", held, local.shard)
        if (state := self.state.get(param)) is not None:
            if held != local.shard:
                _state.check_cuttable(f"'{local.name}'", state)
            on_device = self._counters_on_device(group)
            self.state[param] = _state.converted(state, param, held, local.shard, on_device)
        self._binding.held.pop(param, None)
        if local.shard is not None:
            self._binding.held[param] = local.shard

    def state_dict(self) -> dict[str, Any]:
        """With shard=True this is one rank's part. As in torch, the tensors are the live ones."""
        sharded = self._gradients.sharded
        if sharded and in_checkpoint_tools():
            self._gradients.bind()
        with self.register_state_dict_post_hook(StoredOptimizer._add_extras, prepend=True):  # type: ignore[arg-type]
            saved = super().state_dict()
        if sharded and state_dict_option("full_state_dict"):
            return self._made_whole(saved, masters=True)
        return saved

    def _add_extras(self, saved: dict[str, Any]) -> None:
        whole = state_dict_option("full_state_dict")
        # torch would make these copies after we have noted which tensors are ours.
        device = "cpu" if state_dict_option("cpu_offload") and not whole else None
        for index, param in enumerate(self._binding.params()):
            local = self._binding.local_params.get(id(param))
            if local is not None and local.elsewhere:
                saved["state"][index] = _whole_state.note_of(local)
            elif state := saved["state"].get(index):
                # torch's optimizers would adopt our step count, and both would then advance it.
                step = {"step": state["step"].clone()} if torch.is_tensor(state.get("step")) else {}
                state = {key: _on(value, device) for key, value in (state | step).items()}
                state = _state.with_shard_keys(state, param, self._binding.held.get(param))
                saved["state"][index] = _split_state.exported(state, param)
        if not (whole and self._gradients.sharded):
            self._make_template(saved["state"], whole)
        groups = saved["param_groups"]
        if state_dict_option("flatten_optimizer_state_dict"):
            # That form has a group's entries under each of its parameters, so drops an empty one.
            groups = [group for group in groups if group["params"]] or groups
        groups[0][_state.EXTRAS] = {
            "version": _state.VERSION,
            "scaler": self._gradients.scale.saved(),
            "skipped_steps": self._gradients.skips.total,
            "shared_state": self._shared_state(),
        }

    def _make_template(self, states: dict[Any, State], whole: bool) -> None:
        """Lets torch.distributed.checkpoint load into them, for which no parameter may lack one."""
        filling, fresh = in_checkpoint_tools(), not any(self.state.values())
        subclasses = self._has_foreign_state()
        for index, param in enumerate(self._binding.params()):
            if whole:
                target = targets.Target.whole(param, subclasses)
            else:
                shard = self._binding.shard_of(param) or self._held_of(param)
                target = targets.Target.of(param, shard, subclasses)
            if filling and (shape := self._shape_of_part(param)) is not None:
                # torch would store one rank's tensor for all.
                _split_state.check_not_nested(f"parameter {index}", states.get(index, {}), shape)
            if filling and not states.get(index):
                starts = fresh and param.requires_grad
                initial = self._initial_state(param, target) if starts else {}
                states[index] = initial or targets.no_state()
            targets.remember(states.get(index, {}), target)

    def _shape_of_part(self, param: torch.Tensor) -> tuple[int, ...] | None:
        """That of this rank's elements of the state, if other ranks have others."""
        local, held = self._binding.local_params.get(id(param)), self._held_of(param)
        shared = held is not None and local is not None and local.engine.comm.world > 1
        if not shared and parts_of(param) == 1:
            return None
        return local_of(param).shape if held is None else (held.numel,)

    def _by_engine(self, sharded: bool) -> dict[Engine, list[LocalParam]]:
        by_engine = collections.defaultdict(list)
        for local in self._binding.local_params.values():
            if local.shard is not None or local.holder is not None or not sharded:
                by_engine[local.engine].append(local)
        return by_engine

    def _meet(self, call: str, sharded: bool) -> Iterator[tuple[Rendezvous, list[LocalParam]]]:
        """Collective. One for each engine, with its parameters or only the `sharded` ones."""
        for engine, own in self._by_engine(sharded).items():
            yield meet(engine.comm.parent() if engine.comm.world > 1 else None, call), own

    def _agree_to_gather(self) -> None:
        """Collective. All ranks raise unless each is here, and would gather the same tensors."""
        split = [x for x in self._binding.local_params.values() if parts_of(x.param) > 1]
        steps = [
            f"{_split_state.progress(self.state.get(x.param, {}))} for '{x.name}'" for x in split
        ]
        with contextlib.ExitStack() as together:
            for parts in _split_state.meet_other_parts([x.param for x in split], _SAVING):
                if difference := parts.first_difference(steps):
                    raise RuntimeError(
                        f"gradbuf: the tensor ranks' parts of the optimizer's state cannot be "
                        f"joined: {difference}. Use save_checkpoint()."
                    )
                together.enter_context(parts.raising_together())
            self._agree_on_slices()

    def _agree_on_slices(self) -> None:
        for rendezvous, local_params in self._meet(_SAVING, sharded=True):
            fingerprint = []
            for local in local_params:
                state, held = self.state.get(local.param, {}), self._held_of(local.param)
                entries = _state.outline(state, local.param, held) if local.holder is None else []
                fingerprint += [f"{entry} in '{local.name}'" for entry in entries]
            try:
                difference = rendezvous.first_difference(fingerprint)
            except RuntimeError as error:
                # Scripts often save on one rank, whose gathers would meet the others' next buckets.
                raise RuntimeError(
                    "gradbuf: not every rank came to save. The optimizer's state is sharded, so "
                    "save it on all ranks, not only the main process."
                ) from error
            if difference:
                raise RuntimeError(
                    f"gradbuf: the ranks' slices of the optimizer's state cannot be joined: "
                    f"{difference}. Use save_checkpoint(), or this optimizer without shard=True."
                )
            with rendezvous.raising_together():
                for local in local_params:
                    if held := self._held_of(local.param):
                        _state.check_shard(f"'{local.name}'", held, local.shard)
                        _state.check_cuttable(f"'{local.name}'", self.state[local.param])
                    if not local.elsewhere:
                        state = self.state.get(local.param, {})
                        _whole_state.check_is_here(f"'{local.name}'", state)

    def full_state_dict(self, *, masters: bool = True) -> dict[str, Any]:
        """A copy of the whole state on the CPU, on every rank.

        Collective with shard=True, and for DTensors, whose state is that of the unsplit model.
        Without `masters` it holds nothing that an optimizer of torch's would carry along unused.
        """
        self._gradients.bind()
        return self._made_whole(self.state_dict(), masters)

    def _made_whole(self, saved: dict[str, Any], masters: bool) -> dict[str, Any]:
        self._agree_to_gather()
        to_cpu = functools.partial(_state.moved, device="cpu", copy=True)
        for index, param in enumerate(self._binding.params()):
            state = saved["state"].pop(index, {})
            # What _make_template() has filled in is no state.
            state = state if self.state.get(param) or _whole_state.HELD_BY in state else {}
            state = _split_state.imported(f"parameter {index}", state, param)
            state, held = _state.with_plain_keys(state, param)
            local = self._binding.local_params.get(id(param))
            if local is not None and local.holder is not None:
                state = _whole_state.broadcast(state, local.holder, local.engine, "cpu")
            whole = {}
            for key, value in state.items():
                if key == _state.MASTER and not masters:
                    continue
                if held is not None and _state.is_per_element(key, value, param, held):
                    _state.check_shard(f"parameter {index}", held, self._binding.shard_of(param))
                    engine = self._binding.local_params[id(param)].engine
                    value = _state.gathered(value, held, engine)
                if key == _state.MASTER:
                    value = _state.merged(value, param)
                value = _split_state.joined(key, value, param)
                whole[key] = tree_map_only(torch.Tensor, to_cpu, value)
            if whole:
                saved["state"][index] = whole
        # A scheduler writes into a learning rate that is a tensor.
        saved["param_groups"] = copy.deepcopy(saved["param_groups"])
        self._make_template(saved["state"], whole=True)
        return saved

    @contextlib.contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """The old state waits on the host, so that a device never holds it beside the new."""
        owners = list(self.state)
        leaves, structure = tree_flatten(list(self.state.values()))
        devices = [leaf.device if torch.is_tensor(leaf) else None for leaf in leaves]
        leaves = [_on(leaf, "cpu") for leaf in leaves]
        groups = [(group, dict(group)) for group in self.param_groups]
        held, skips = dict(self._binding.held), self._gradients.skips
        offload = self._binding.offload
        scale, shared = self._gradients.scale.saved(), self._shared_state()
        try:
            yield
        except BaseException:
            self.state = collections.defaultdict(dict)
            states = tree_unflatten(map(_on, leaves, devices), structure)
            self.state.update(zip(owners, states, strict=True))
            for group, settings in groups:
                group.clear()
                group.update(settings)
            self._binding.held, self._gradients.skips = held, skips
            self._binding.offload = offload
            self._gradients.scale.restore(scale)
            self._restore_shared_state(shared)
            raise

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this rank's state_dict() or a whole one, torch's too. An error changes nothing."""
        # Binding may move shards between the ranks, which must not be undone.
        self._gradients.bind()
        with self._undone_on_error():
            saved = state_dict.copy()
            for hook in self._optimizer_load_state_dict_pre_hooks.values():
                saved = hook(self, saved) or saved
            self._gradients.bind()
            self._take(self._with_present_shards(saved))
            for post_hook in self._optimizer_load_state_dict_post_hooks.values():
                post_hook(self)

    def _with_present_shards(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Collective for shards of format 1, on a wrapper with the default buckets."""
        groups = saved.get("param_groups") or [{}]
        if groups[0].get(_state.EXTRAS, {}).get("version") != 1 or "state" not in saved:
            return saved
        if [len(g["params"]) for g in groups] != [len(g["params"]) for g in self.param_groups]:
            return saved
        states, indices = dict(saved["state"]), {}
        for number, group in enumerate(groups):
            owner = self._binding.owner_of_group(number)
            for param, index in zip(
                self.param_groups[number]["params"], group["params"], strict=True
            ):
                state = _inner.unpacked(owner, states.get(index, {}))
                if _state.with_plain_keys(state, param)[1] is not None:
                    states[index], indices[id(param)] = state, index
        if not indices:
            return saved
        for engine, own in self._by_engine(sharded=True).items():
            own = [local for local in own if id(local.param) in indices]
            if own and _old_shards.are_cut_elsewhere(engine):
                numbers = [indices[id(local.param)] for local in own]
                rendezvous = engine.comm.meet("load its part of the optimizer's state")
                with self._binding.on_device():
                    cut = _old_shards.recut(rendezvous, own, [states[n] for n in numbers])
                states.update(zip(numbers, cut, strict=True))
        return saved | {"state": states}

    def _take(self, saved: dict[str, Any]) -> None:
        found = self._match(saved)
        groups = copy.deepcopy(saved["param_groups"])
        extras = groups[0].pop(_state.EXTRAS, {})
        self._gradients.scale.restore(extras.get("scaler"))

        # The old state goes first, so that the device never holds both.
        self.state = collections.defaultdict(dict)
        self._binding.held = {}
        offload = self._binding.offload = self._binding.offload.emptied()
        for param, group, state, held in found:
            wanted = self._binding.shard_of(param) or held
            on_device = self._counters_on_device(group)
            # An optimizer of torch's carries the extras along, but rounds the master with the rest.
            for_master = bool(extras) and state.get(_state.MASTER, param).dtype is torch.float32
            self.state[param] = _state.converted(
                state, param, held, wanted, on_device, copy=True, to_fp32=not for_master
            )
            self.state[param] = self._in_own_dtypes(self.state[param])
            if offload.active:
                offload.move_out([self.state[param]])
            if wanted is not None:
                self._binding.held[param] = wanted
        for number, values in enumerate(groups):
            self._take_settings(number, values)
        numbers = {index for group in groups for index in group["params"]}
        unnumbered = (key for key in saved["state"] if not isinstance(key, int))
        others = {key: saved["state"][key] for key in unnumbered if key not in numbers}
        self._restore_shared_state(extras.get("shared_state") or [copy.deepcopy(others)])
        self._gradients.skips = Skips(extras.get("skipped_steps", 0), self._gradients.scale.dynamic)

    def _take_settings(self, number: int, saved: _Group) -> None:
        group, defaults = self.param_groups[number], self._binding.owner_of_group(number).defaults
        for name in (ignored := _fingerprint.options_in(saved, defaults)):
            warn(
                f"the saved state has {name} in a parameter group, where it had no "
                "effect, so it is left out. Pass it to the optimizer as a keyword."
            )
        for key, value in saved.items():
            if key not in ("params", *_fingerprint.IMPLEMENTATION, *ignored):
                group[key] = _on(value, getattr(group.get(key), "device", None))

    def _match(self, saved: dict[str, Any]) -> list[tuple[torch.Tensor, _Group, Any, Shard | None]]:
        """Checks the saved state, and pairs it with the parameters and their groups."""
        if not {"state", "param_groups"} <= saved.keys() or not saved["param_groups"]:
            raise ValueError("gradbuf: this is not an optimizer's state_dict().")
        extras = saved["param_groups"][0].get(_state.EXTRAS, {})
        if extras.get("version", 0) > _state.VERSION:
            raise ValueError(
                f"gradbuf: the optimizer state has format version {extras['version']}, and this "
                f"gradbuf reads up to {_state.VERSION}. Upgrade gradbuf."
            )
        saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
        if saved_sizes != (sizes := [len(group["params"]) for group in self.param_groups]):
            raise ValueError(
                f"gradbuf: the saved parameter groups have sizes {saved_sizes}, and the "
                f"optimizer's have {sizes}."
            )
        found: list[tuple[torch.Tensor, _Group, Any, Shard | None]] = []
        for number, saved_group in enumerate(saved["param_groups"]):
            group, owner = self.param_groups[number], self._binding.owner_of_group(number)
            self._check_group(number, saved_group)
            for param, index in zip(group["params"], saved_group["params"], strict=True):
                if state := targets.without_marker(saved["state"].get(index) or {}):
                    local = self._binding.local_params.get(id(param))
                    name = f"parameter {index}" if local is None else f"'{local.name}'"
                    if local is not None and local.elsewhere:
                        found.append((param, group, _whole_state.note_of(local), None))
                        continue
                    if local is not None or not self._gradients.sharded:
                        _whole_state.check_is_here(name, state)
                    state = _split_state.imported(name, state, param)
                    _state.check_unmixed(name, state, param)
                    state, held = _state.with_plain_keys(_inner.unpacked(owner, state), param)
                    # A parameter that has no shard yet is checked by _hold() when it gets one.
                    if local is not None:
                        _state.check_shard(name, held, local.shard)
                        if held != local.shard:
                            _state.check_cuttable(name, state)
                    shape = tuple(local_of(param).shape) if held is None else (held.numel,)
                    self._check_state(name, state, shape)
                    found.append((param, group, state, held))
        return found
