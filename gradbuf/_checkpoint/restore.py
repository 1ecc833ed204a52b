"""Checks a checkpoint against a model and an optimizer, and reads this rank's share of it.

Everything is read into host memory first, so that a failure on any rank changes nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from gradbuf._checkpoint import contents, names
from gradbuf._checkpoint.folder import Manifest
from gradbuf._checkpoint.parts import Part
from gradbuf._checkpoint.party import AXES, Party
from gradbuf._slices import Slice
from gradbuf.optim import _state
from gradbuf.optim._stored import StoredOptimizer

if TYPE_CHECKING:
    from gradbuf._checkpoint.storage import Reader


def bind(optimizer: torch.optim.Optimizer | None) -> None:
    """Collective if the optimizer was built before its model was wrapped."""
    if isinstance(optimizer, StoredOptimizer):
        optimizer._bind()


def _check_same_names(saved: Iterable[str], ours: Iterable[str], holder: str) -> None:
    saved, ours = set(saved), set(ours)
    for only, has, lacks in (
        (ours - saved, holder, "the checkpoint"),
        (saved - ours, "the checkpoint", holder),
    ):
        if only:
            more = f" and {len(only) - 1} more" if len(only) > 1 else ""
            raise ValueError(f"{has} has '{min(only)}'{more}, which {lacks} lacks")


class Staged:
    def __init__(self, party: Party, manifest: Manifest, reader: Reader) -> None:
        for axis, saved, ours in zip(AXES, manifest.sizes, party.sizes, strict=True):
            if saved != ours:
                raise ValueError(
                    f"the checkpoint was saved with {axis}={saved}, and this run has "
                    f"{axis}={ours}. Only the number of data-parallel ranks may change"
                )
        same_world = len(manifest.ranks) == party.world
        source = party.rank if same_world else manifest.ranks.index(party.coordinates)
        self._index = contents.from_bytes(reader.read_bytes(contents.index_key(source)))
        if self._index["rank_local"] and not same_world:
            raise ValueError(
                f"'{self._index['rank_local'][0]}' differs between the {len(manifest.ranks)} ranks "
                f"that saved it, so {party.world} cannot load it"
            )
        self.extra = self._index["extra"]
        self._reader = reader
        self._parts: dict[str, Part] = {}
        self._model: dict[str, Any] = {}
        self._optimizer: dict[str, Any] = {}

    def read(self, model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        self._plan_model(model)
        if optimizer is not None:
            self._plan_optimizer(model, optimizer)
        self._reader.fill(self._parts)

    def apply(self, model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        if optimizer is not None:
            optimizer.load_state_dict(self._optimizer)
        model.load_state_dict(self._model)

    def _stage(self, leaf: dict[str, Any], wanted: Slice | None = None) -> Any:
        if "value" in leaf:
            return leaf["value"]
        shape, dtype = self._reader.describe(leaf["key"])
        tensor = torch.empty(
            shape if wanted is None else (wanted.numel,), dtype=dtype, device="cpu"
        )
        self._parts[leaf["key"]] = Part(tensor, wanted)
        return tensor

    def _plan_model(self, model: nn.Module) -> None:
        # The model's own dict, since it also carries each module's version.
        self._model = contents.model_state(model)
        plain = {key: names.plain_name(model, key) for key in self._model}
        _check_same_names(self._index["model"], plain.values(), "the model")
        for key, name in plain.items():
            ours, leaf = self._model[key], self._index["model"][name]
            if "key" in leaf and torch.is_tensor(ours) and not key.endswith("_extra_state"):
                shape, dtype = self._reader.describe(leaf["key"])
                if (shape, dtype) != (ours.shape, ours.dtype):
                    raise ValueError(
                        f"'{name}' is {dtype} of shape {tuple(shape)} in the checkpoint, and "
                        f"{ours.dtype} of shape {tuple(ours.shape)} in the model"
                    )
            self._model[key] = self._stage(leaf)

    def _plan_optimizer(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        saved = self._index["optimizer"]
        if saved is None:
            raise ValueError("the checkpoint has no optimizer state, so pass the model alone")
        ours = isinstance(optimizer, StoredOptimizer)
        named = names.names_by_group(model, optimizer)
        groups, states = [], {}
        slices: dict[int, dict[str, Any]] = {}
        index = 0
        matched = self._match_groups(named, names.algorithms(optimizer))
        for group, own, saved_group in zip(optimizer.param_groups, named, matched, strict=True):
            settings = saved_group["settings"].items()
            learned = {key: value for key, value in settings if key not in _state.IMPLEMENTATION}
            groups.append(group | learned | {"params": list(range(index, index + len(own)))})
            for param, name in zip(group["params"], own, strict=True):
                wanted = (
                    optimizer._slice_of(param) if isinstance(optimizer, StoredOptimizer) else None
                )
                state = {
                    key: self._stage(leaf, wanted if leaf.get("per_element") else None)
                    for key, leaf in saved["state"].get(name, {}).items()
                    if ours or key != _state.MASTER
                }
                if state:
                    states[index] = state
                    slices |= {} if wanted is None else {index: dataclasses.asdict(wanted)}
                index += 1
        self._optimizer = {"state": states, "param_groups": groups}
        if isinstance(optimizer, StoredOptimizer):
            self._optimizer[_state.EXTRAS] = (saved["extras"] or {}) | {"slices": slices}
            optimizer._match(self._optimizer)

    def _match_groups(self, named: list[list[str]], algorithms: list[str]) -> list[dict[str, Any]]:
        """The order of the groups, and of the parameters within one, may have changed."""
        unmatched = list(self._index["optimizer"]["groups"])
        saved_names = (name for group in unmatched for name in group["params"])
        _check_same_names(saved_names, (name for own in named for name in own), "the optimizer")
        matched = []
        for number, (own, algorithm) in enumerate(zip(named, algorithms, strict=True)):
            group = next((g for g in unmatched if set(g["params"]) == set(own)), None)
            if group is None:
                raise ValueError(
                    f"no group of the saved optimizer has just the parameters of group {number}"
                )
            if group["algorithm"] != algorithm:
                raise ValueError(
                    f"the checkpoint has the state of {group['algorithm']} for group {number}, and "
                    f"the optimizer is {algorithm}"
                )
            unmatched = [other for other in unmatched if other is not group]
            matched.append(group)
        return matched
