"""What a rank saves: its tensors, and an index that finds them by name.

The index is a dict. Each leaf is {"value": ...} itself or names a stored tensor, {"key": ...}.

    "model": {name: leaf}
    "modules": {name: its entry in state_dict()._metadata}
    "rank_local": [names of parameters that differed between replicas]
    "tied": {a parameter's further name: its first}
    "tensor": if DTensors alone split the model, and otherwise None,
        "index": this rank's, "ranks": [the first rank of each index that has this model part]
        "differing": [names of plain tensors that differed between those]
    "optimizer": None, or
        "groups": [{"algorithm", "params": [name], "settings"}]
        "state": {name: {entry: leaf}}, where "per_element" marks a leaf that can be sharded,
            "replicated" any other that was a DTensor, and "part" one of uneven state
        "held_by": {name: the rank whose index has its state}, if another rank holds it whole
        "other_state": the entries that belong to no parameter
        "unjoinable": {name: (order, start, stop)} of state that fits only this rank's shard, if any
        "uneven": {name: this rank's part of a DTensor whose parts had taken different steps}
    "extra": the caller's

A DTensor and its state are stored in the shape of the whole, with no tensor rank in their keys.
Uneven state is stored part by part. Earlier releases wrote no "tied", "tensor" or "uneven".
"""

import math
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gradbuf import _torch
from gradbuf._buffers import LocalTensor, Region, Shard
from gradbuf._checkpoint import names
from gradbuf._checkpoint.group import CheckpointGroup
from gradbuf._checkpoint.pickles import check_loadable, to_bytes
from gradbuf._checkpoint.pickles import from_bytes as from_bytes
from gradbuf._engine import owner_of
from gradbuf._torch import dtensors
from gradbuf.optim import _split_state, _state, _whole_state
from gradbuf.optim._interface import gradients_of

_Leaf = dict[str, Any]


def index_key(rank: int) -> str:
    return f"index/{rank}"


def model_state(model: nn.Module) -> dict[str, Any]:
    """By the model's own keys. Parameters are the Parameter objects."""
    state = model.state_dict(keep_vars=True)
    for key, value in state.items():
        if torch.is_tensor(value) and _torch.dispatches_to_python(dtensors.local_of(value)):
            raise ValueError(
                f"'{key}' is a {type(value).__name__}, and only plain tensors and DTensors are "
                "supported"
            )
    return state


def _is_stored_apart(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _check_state_joinable(name: str, key: object, value: object, per_element: bool) -> None:
    """For an entry of a split DTensor's state."""
    shaped = any(torch.is_tensor(leaf) and leaf.dim() > 0 for leaf in _torch.tree_leaves(value))
    if _state.is_opaque(value) or (shaped and not per_element):
        raise ValueError(
            f"'{name}' is a split DTensor, and the optimizer's {key} for it is not one plain value "
            "for each element, so the tensor ranks' parts cannot be joined"
        )


class Contents:
    """Collects this rank's tensors and their index. Not collective."""

    def __init__(
        self, group: CheckpointGroup, model: nn.Module, optimizer: Optimizer | None, extra: Any
    ) -> None:
        self._group = group
        self._extra = extra
        state = model_state(model)
        self._modules = names.module_versions(model, state)
        self._model = {names.plain_name(model, key): value for key, value in state.items()}
        self._in_subgroups: set[str] = set()
        self._keys = {name: self._key(name, value) for name, value in self._model.items()}
        # Only a wrapper's parameters are sure to be the same on all replicas.
        self.checksums: dict[str, object] = {
            self._copies_key(name, value): _state.checksum(dtensors.local_of(value))
            for name, value in self._model.items()
            if _is_stored_apart(value) and owner_of(value) is None
        }
        self._optimizer: dict[str, Any] | None = None
        self._held_by: dict[str, int] = {}
        self._split: dict[str, torch.Tensor] = {}
        self._state: dict[str, tuple[torch.Tensor, dict[Any, Any], Shard | None]] = {}
        if optimizer is not None:
            self._read_optimizer(model, optimizer)
        self._check_loadable()

    def _check_loadable(self) -> None:
        """For all that is not stored as a plain tensor."""

        def inline(state: dict[Any, Any]) -> dict[Any, Any]:
            return {key: value for key, value in state.items() if not _is_stored_apart(value)}

        states = {name: state for name, (_, state, _) in self._state.items()}
        check_loadable(self._extra, "extra")
        values = (dtensors.local_of(value) for state in states.values() for value in state.values())
        for kind, example in {type(v): v for v in values if _state.is_opaque(v)}.items():
            check_loadable(example, f"the optimizer's {kind.__name__}")
        check_loadable(inline(self._model), "the model's state")
        check_loadable(self._modules, "the model's metadata")
        check_loadable({name: inline(s) for name, s in states.items()}, "the optimizer's state")
        check_loadable(self._optimizer, "optimizer")

    def _ties(self) -> dict[str, str]:
        firsts: dict[int, str] = {}
        params = {n: value for n, value in self._model.items() if isinstance(value, nn.Parameter)}
        found = {name: firsts.setdefault(id(param), name) for name, param in params.items()}
        return {name: first for name, first in found.items() if first != name}

    def _key(self, name: str, value: object) -> str:
        """Ranks with the same key hold the same tensor, or shards of it."""
        owner = owner_of(value) if isinstance(value, nn.Parameter) else None
        axes = dict(self._group.coordinates)
        tensor_ranks = self._group.placed[1]
        if dtensors.is_dtensor(value) and axes.pop("tensor", None) is not None:
            tensor_ranks = self._group.sizes["tensor"]
        if owner is not None:
            if not owner.settings.experts:
                axes.pop("expert", None)
            sharers = self._group.world // math.prod(self._group.sizes[axis] for axis in axes)
            if owner.comm.world * tensor_ranks < sharers:
                # It is reduced over a group of the user's own, so other groups have other values.
                self._in_subgroups.add(name)
                axes["group"] = owner.comm.members[0] if owner.comm.world > 1 else self._group.rank
        return "".join(f"{axis}{coordinate}/" for axis, coordinate in axes.items()) + name

    def _copies_key(self, name: str, value: torch.Tensor) -> str:
        """Ranks with the same key should hold the same elements."""
        return self._keys[name] + (f"#{part}" if (part := dtensors.describe_part(value)) else "")

    def _is_ours_to_write(self, value: object) -> bool:
        """Tensor ranks cut a replica's state at different places, so only one may write it."""
        if dtensors.is_dtensor(value) and dtensors.mesh_of(value).size() > 1:
            return dtensors.is_first_copy(value)
        owner = owner_of(value) if isinstance(value, nn.Parameter) else None
        return owner is None or self._group.placed[0] == 0

    def _check_joinable(self, name: str, value: torch.Tensor, varies: bool) -> None:
        """For a DTensor."""
        ranks = dtensors.mesh_of(value).mesh.flatten().tolist()
        if not set(ranks) <= set(self._group.members):
            raise ValueError(
                f"'{name}' is a DTensor on ranks {ranks}, and process_group lacks some of them"
            )
        if varies or name in self._in_subgroups:
            raise ValueError(
                f"'{name}' is a DTensor that may differ between ranks which hold the same shard. "
                "Wrap the model with parallel_groups that describe all ranks, or give each "
                "replica a process_group and a folder of its own"
            )

    def _read_optimizer(self, model: nn.Module, optimizer: Optimizer) -> None:
        named = names.names_by_group(model, optimizer)
        saved = optimizer.state_dict()
        groups = []
        rows = zip(saved["param_groups"], named, names.algorithms(optimizer), strict=True)
        for group, (values, own, algorithm) in zip(optimizer.param_groups, rows, strict=True):
            settings = {k: v for k, v in values.items() if k not in ("params", "param_names")}
            groups.append({"algorithm": algorithm, "params": own, "settings": settings})
            for param, index, name in zip(group["params"], values["params"], own, strict=True):
                state = saved["state"].get(index, {})
                if dtensors.parts_of(param) > 1:
                    self._split[name] = param
                    self.checksums[self._progress_key(name)] = _split_state.progress(state)
                if _whole_state.HELD_BY in state:
                    self._held_by[name] = self._rank_of_holder(name, state[_whole_state.HELD_BY])
                elif state:
                    if gradients_of(optimizer):
                        state = _split_state.imported(f"'{name}'", state, param)
                    state, held = _state.with_plain_keys(state, param)
                    if held is None and (gradients := gradients_of(optimizer)):
                        held = gradients.binding.held.get(param)
                    self._check_covered(name, param, held)
                    self._state[name] = (param, state, held)
                    self._keys.setdefault(name, self._key(name, param))
                    if held is not None:
                        self.checksums[self._outline_key(name)] = _state.outline(state, param, held)
        others = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
        self._optimizer = {"groups": groups, "other_state": others}

    def _rank_of_holder(self, name: str, holder: int) -> int:
        if holder not in self._group.members:
            raise ValueError(
                f"the state of '{name}' is on rank {holder}, which process_group lacks"
            )
        return self._group.members.index(holder)

    def _outline_key(self, name: str) -> str:
        # No name in a model starts with a dot.
        return f".optimizer/{self._group.placed[0]}/{self._copies_key(name, self._state[name][0])}"

    def _progress_key(self, name: str) -> str:
        return f".progress/{self._key(name, self._split[name])}"

    def _tensor_axis(self, checksums_by_rank: list[dict[str, Any]]) -> dict[str, Any] | None:
        if not (ranks := self._group.tensor_ranks):
            return None
        keys = {name: self._keys[name] for name in self._model}
        found = {n: {checksums_by_rank[r].get(key) for r in ranks} for n, key in keys.items()}
        differing = [name for name, checksums in found.items() if len(checksums) > 1]
        return {"index": self._group.placed[0], "ranks": ranks, "differing": differing}

    def _check_covered(self, name: str, param: torch.Tensor, held: Shard | None) -> None:
        owner = owner_of(param)
        if held is not None and owner is not None and owner.comm.world > 1:
            if not set(owner.comm.members) <= set(self._group.members):
                raise ValueError(
                    f"the state of '{name}' is sharded over ranks {owner.comm.members}, and "
                    "process_group lacks some of them"
                )

    def items(self, checksums_by_rank: list[dict[str, Any]]) -> dict[str, LocalTensor | bytes]:
        varying = {
            key
            for key, own in self.checksums.items()
            if any(others.get(key, own) != own for others in checksums_by_rank)
        }
        ungatherable = {
            name: (held.order, held.start, held.stop)
            for name, (_, state, held) in self._state.items()
            if held is not None
            and (self._outline_key(name) in varying or any(map(_state.is_opaque, state.values())))
        }
        uneven = {
            name: dtensors.describe_part(param)
            for name, param in self._split.items()
            if self._progress_key(name) in varying
        }
        items: dict[str, LocalTensor | bytes] = {}

        for name, value in self._model.items():
            if dtensors.is_dtensor(value):
                self._check_joinable(name, value, self._copies_key(name, value) in varying)

        def leaf(
            kind: str, name: str, suffix: str, value: Any, held: Shard | None, like: Any
        ) -> _Leaf:
            """`like` is the tensor whose placements, or whose wrapper, say who writes it."""
            if not _is_stored_apart(value):
                return {"value": value}
            mine = f"rank{self._group.rank}/" if self._keys[name] in varying else ""
            key = f"{kind}/{mine}{self._keys[name]}{suffix}"
            value, region = dtensors.local_of(value), Region.of(f"'{name}{suffix}'", like)
            if name in self._in_subgroups or self._is_ours_to_write(like):
                opaque = kind == "optimizer" and _state.is_opaque(value)
                items[key] = (
                    to_bytes(value) if opaque else LocalTensor(value.detach(), held, region)
                )
            return {"key": key}

        def entry(name: str, key: Any) -> _Leaf:
            param, state, held = self._state[name]
            value = state[key]
            local, suffix, placed = dtensors.local_of(value), f"/{key}", dtensors.is_dtensor(value)
            if name in uneven and (placed or _state.is_per_element(key, value, param, held)):
                _check_state_joinable(name, key, local, name not in ungatherable)
                suffix, like = f"{suffix}#{uneven[name]}", dtensors.local_of(param)
                return leaf("optimizer", name, suffix, local, held, like) | {
                    "per_element": True,
                    "part": True,
                }
            if placed and not _state.is_opaque(local):
                kind = "per_element" if value.shape == param.shape else "replicated"
                return leaf("optimizer", name, suffix, value, None, value) | {kind: True}
            per_element = _state.is_per_element(key, value, param, held)
            if dtensors.parts_of(param) > 1:
                _check_state_joinable(name, key, local, per_element and name not in ungatherable)
            if name in ungatherable:
                return {"value": value}
            if per_element:
                return leaf("optimizer", name, suffix, value, held, param) | {"per_element": True}
            if torch.is_tensor(value) and value.dim() == 0:
                return {"value": value}
            return leaf("optimizer", name, suffix, value, None, param)

        states = {n: {key: entry(n, key) for key in s} for n, (_, s, _) in self._state.items()}
        # A reader that does not know "held_by" must fail, and not start without that state.
        states |= {name: {_whole_state.HELD_BY: {}} for name in self._held_by}
        params = (name for name, value in self._model.items() if isinstance(value, nn.Parameter))
        local = (n for n in params if self._keys[n] in varying or n in self._in_subgroups)
        optimizer = {
            "state": states,
            "unjoinable": ungatherable,
            "held_by": self._held_by,
            "uneven": uneven,
        }
        index = {
            "model": {name: leaf("model", name, "", v, None, v) for name, v in self._model.items()},
            "modules": self._modules,
            "rank_local": list(local),
            "tied": self._ties(),
            "tensor": self._tensor_axis(checksums_by_rank),
            "optimizer": self._optimizer and self._optimizer | optimizer,
            "extra": self._extra,
        }
        return items | {index_key(self._group.rank): to_bytes(index)}
