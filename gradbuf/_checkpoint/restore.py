"""Checks a checkpoint against a model and an optimizer, and reads this rank's part of it.

Everything is read into host memory first, so that a failure on any rank changes nothing.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from gradbuf._buffers import LocalTensor, Region, Shard
from gradbuf._checkpoint import contents, names
from gradbuf._checkpoint.folder import Manifest
from gradbuf._checkpoint.group import CheckpointGroup
from gradbuf._torch import dtensors
from gradbuf.optim import _fingerprint, _split_state, _state, _whole_state
from gradbuf.optim._interface import check_loadable, gradients_of

if TYPE_CHECKING:
    from gradbuf._checkpoint.storage import Reader


def _check_same_names(saved: Iterable[str], ours: Iterable[str], holder: str) -> None:
    saved, ours = set(saved), set(ours)
    sides = ((ours - saved, holder, "the checkpoint"), (saved - ours, "the checkpoint", holder))
    for only, has, lacks in sides:
        if only:
            more = f" and {len(only) - 1} more" if len(only) > 1 else ""
            raise ValueError(f"{has} has '{min(only)}'{more}, which {lacks} lacks")


def _read_index(reader: Reader, rank: int) -> Any:
    return contents.from_bytes(reader.read_bytes(contents.index_key(rank)))


class Restorer:
    def __init__(self, group: CheckpointGroup, manifest: Manifest, reader: Reader) -> None:
        for axis in manifest.sizes | group.sizes:
            saved, ours = manifest.sizes.get(axis, 1), group.sizes.get(axis, 1)
            if saved != ours:
                raise ValueError(
                    f"the checkpoint was saved with {axis}={saved}, and this run has "
                    f"{axis}={ours}. Only the number of data-parallel ranks may change, and the "
                    "tensor size if DTensors alone split the model. Wrap a "
                    "split model, with its parallel_groups, before you load it"
                )
        same_world = len(manifest.ranks) == group.world
        if group.coordinates not in manifest.ranks:
            raise ValueError(f"the checkpoint lacks this rank's part, {group.coordinates}")
        same_world = same_world and manifest.ranks[group.rank] == group.coordinates
        source = group.rank if same_world else manifest.ranks.index(group.coordinates)
        self._index_of = functools.cache(functools.partial(_read_index, reader))
        self._index = self._index_of(source)
        if self._index["rank_local"] and not same_world:
            raise ValueError(
                f"'{self._index['rank_local'][0]}' differs between the {len(manifest.ranks)} ranks "
                f"that saved it, so {group.world} cannot load it"
            )
        self.extra = self._index["extra"]
        self._reader = reader
        self._tensors: dict[str, LocalTensor] = {}
        self.model_state: dict[str, Any] = {}
        self.optimizer_state: dict[str, Any] = {}

    def read(self, model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        self._plan_model(model)
        if optimizer is not None:
            self._plan_optimizer(model, optimizer)
        self._reader.fill(self._tensors)

    def _plan_leaf(
        self, leaf: dict[str, Any], like: torch.Tensor | None = None, wanted: Shard | None = None
    ) -> Any:
        if "value" in leaf:
            return leaf["value"]
        shape, dtype = self._reader.describe(leaf["key"])
        region = None if like is None else Region.of(f"'{leaf['key']}'", like)
        if like is not None and wanted is None:
            # torch's fused optimizers pair a parameter's elements with its state's by memory.
            tensor = torch.empty_like(dtensors.local_of(like), dtype=dtype, device="cpu")
        else:
            shape = shape if wanted is None else torch.Size([wanted.numel])
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        self._tensors[leaf["key"]] = LocalTensor(tensor, wanted, region)
        return tensor

    def _plan_entry(self, leaf: dict[str, Any], param: torch.Tensor, wanted: Shard | None) -> Any:
        """Reads an entry in one piece at once, since only that shows whether it is a subclass."""
        if "value" in leaf:
            return leaf["value"]
        key, per_element = leaf["key"], leaf.get("per_element")
        if leaf.get("replicated") and dtensors.is_dtensor(param):
            whole = self._plan_leaf(leaf)
            self._reader.fill({key: self._tensors.pop(key)})
            return dtensors.replicated_beside(whole, param)
        if dtensors.parts_of(param) > 1:
            if self._reader.is_bytes(key) or not per_element:
                raise ValueError(
                    f"the checkpoint's '{key}' is not one plain value for each element, so it "
                    "cannot be split as its parameter is"
                )
            return self._plan_leaf(leaf, param, wanted)
        data: bytes | None = None
        if self._reader.is_bytes(key):
            data = self._reader.read_bytes(key)
        elif wanted is None or wanted.numel > 0:
            data = self._reader.read_if_in_one_piece(key)
        if data is None:
            return self._plan_leaf(leaf, param, wanted) if per_element else self._plan_leaf(leaf)
        value = contents.from_bytes(data)
        if wanted is not None:
            _state.check_cuttable("the checkpoint", {key: value})
        if _state.is_opaque(value) or not per_element:
            return value
        if wanted is not None:
            return wanted.cut(value).clone()
        return torch.empty_like(dtensors.local_of(param), dtype=value.dtype, device="cpu").copy_(
            value
        )

    def _plan_model(self, model: nn.Module) -> None:
        # The model's own dict, since that can carry each module's version.
        self.model_state = contents.model_state(model)
        plain = {key: names.plain_name(model, key) for key in self.model_state}
        _check_same_names(self._index["model"], plain.values(), "the model")
        for name, metadata in names.module_versions(model, self.model_state).items():
            metadata.update(self._index["modules"].get(name, {}))
        for key, name in plain.items():
            ours, leaf = self.model_state[key], self._index["model"][name]
            if "key" in leaf and torch.is_tensor(ours) and not key.endswith("_extra_state"):
                shape, dtype = self._reader.describe(leaf["key"])
                # A module may resize its buffers as it loads them.
                fixed = isinstance(ours, nn.Parameter) or dtensors.is_dtensor(ours)
                if dtype != ours.dtype or (shape != ours.shape and fixed):
                    raise ValueError(
                        f"'{name}' is {dtype} of shape {tuple(shape)} in the checkpoint, and "
                        f"{ours.dtype} of shape {tuple(ours.shape)} in the model"
                    )
            if dtensors.is_dtensor(ours):
                self.model_state[key] = dtensors.placed_like(self._plan_leaf(leaf, ours), ours)
            else:
                self.model_state[key] = self._plan_leaf(leaf)

    def _plan_optimizer(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        saved = self._index["optimizer"]
        if saved is None:
            raise ValueError("the checkpoint has no optimizer state, so pass the model alone")
        ours = gradients_of(optimizer)
        named = names.names_by_group(model, optimizer)
        self._check_groups(named, names.algorithms(optimizer))
        groups, states = [], dict(saved["other_state"])
        numbers = itertools.count()
        left_out = (*_fingerprint.IMPLEMENTATION, *([] if ours else [_state.EXTRAS]))
        rows = zip(optimizer.param_groups, named, saved["groups"], strict=True)
        for group, own, saved_group in rows:
            settings = {k: v for k, v in saved_group["settings"].items() if k not in left_out}
            indices = [next(numbers) for _ in own]
            groups.append(group | settings | {"params": indices})
            for param, name, index in zip(group["params"], own, indices, strict=True):
                local = ours.binding.local_params.get(id(param)) if ours else None
                wanted = None if local is None else local.shard
                self._check_same_shard(name, param, wanted)
                if local is not None and local.elsewhere:
                    if name in saved["state"]:
                        states[index] = _whole_state.note_of(local)
                    continue
                state = {
                    key: self._plan_entry(leaf, param, wanted)
                    for key, leaf in self._saved_state(name).items()
                    if ours or key != _state.MASTER
                }
                if state:
                    state = _state.with_shard_keys(state, param, wanted)
                    states[index] = _split_state.exported(state, param)
        self.optimizer_state = {"state": states, "param_groups": groups}
        if gradients_of(optimizer):
            check_loadable(optimizer, self.optimizer_state)

    def _saved_state(self, name: str) -> dict[Any, Any]:
        holder = self._index["optimizer"].get("held_by", {}).get(name)
        index = self._index if holder is None else self._index_of(holder)
        return index["optimizer"]["state"].get(name, {})

    def _check_same_shard(self, name: str, param: torch.Tensor, wanted: Shard | None) -> None:
        saved = self._index["optimizer"].get("unjoinable", {}).get(name)
        ours = wanted and (wanted.order, wanted.start, wanted.stop)
        if saved is not None and (saved != ours or dtensors.parts_of(param) > 1):
            raise ValueError(
                f"the optimizer's state of '{name}' is not one value for each element, so its "
                "slices cannot be cut anew. Load it with shard=True, and with the ranks and the "
                "bucket size that saved it"
            )

    def _check_groups(self, named: list[list[str]], algorithms: list[str]) -> None:
        """Parameters may be reordered within a group. Groups may not: schedulers go by index."""
        groups = self._index["optimizer"]["groups"]
        saved_names = (name for group in groups for name in group["params"])
        _check_same_names(saved_names, (name for own in named for name in own), "the optimizer")
        if len(groups) != len(named):
            raise ValueError(
                f"the saved optimizer has {len(groups)} group(s), and this one {len(named)}"
            )
        rows = zip(groups, named, algorithms, strict=True)
        for number, (group, own, algorithm) in enumerate(rows):
            _check_same_names(group["params"], own, f"the optimizer's group {number}")
            if group["algorithm"] != algorithm:
                raise ValueError(
                    f"the checkpoint has the state of {group['algorithm']} for group {number}, and "
                    f"the optimizer is {algorithm}"
                )
