"""Checks a checkpoint against a model and an optimizer, and reads this rank's part of it.

Loading code that gradbuf does not know gets whole state dicts, which are read into host memory
first. Otherwise tensors are read one at a time, straight to where they belong.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from gradbuf._buffers import Shard
from gradbuf._checkpoint import contents, matching, names, pickles, weights
from gradbuf._checkpoint.folder import Manifest
from gradbuf._checkpoint.group import CheckpointGroup
from gradbuf._torch import dtensors, loading
from gradbuf.optim import AdamW, _fingerprint, _moments, _split_state, _state, _whole_state
from gradbuf.optim._interface import check_loadable, gradients_of

if TYPE_CHECKING:
    from gradbuf._checkpoint.storage import Reader

_Read = Callable[[], torch.Tensor]


def _read_index(reader: Reader, rank: int) -> Any:
    return pickles.from_bytes(reader.read_bytes(contents.index_key(rank)))


def _loads_in_a_known_way(optimizer: torch.optim.Optimizer) -> bool:
    """Such code reads no weights, and decides nothing by the values of per-element state."""
    # torch's load_state_dict() ends in __setstate__().
    methods = (getattr(type(optimizer), name, None) for name in ("load_state_dict", "__setstate__"))
    homes = (getattr(method, "__module__", None) or "" for method in methods)
    known = all(home.startswith(("torch.optim.", "gradbuf.")) for home in homes)
    return known and not ("load_state_dict" in vars(optimizer) or loading.has_load_hooks(optimizer))


def _can_be_filled_later(optimizer: torch.optim.Optimizer) -> bool:
    """gradbuf's optimizers copy what they load. Other packages' may keep tensor subclasses."""
    if (ours := gradients_of(optimizer)) is None or not _loads_in_a_known_way(optimizer):
        return False
    owners = map(ours.binding.owner_of_group, range(len(optimizer.param_groups)))
    return all(isinstance(o, AdamW) or type(o).__module__.startswith("torch.") for o in owners)


class Restorer:
    def __init__(
        self, group: CheckpointGroup, manifest: Manifest, reader: Reader, strict: bool = True
    ) -> None:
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
        self._mismatches = matching.Mismatches(strict)
        if (axis := self._index.get("tensor")) is not None:
            if len(axis["ranks"]) != group.placed[1]:
                self._mismatches.differed_between_tensor_ranks(axis["differing"])
                kept = self._index["model"].keys() - axis["differing"]
                self._index["model"] = {name: self._index["model"][name] for name in kept}
            elif axis["index"] != group.placed[0]:
                self._index, same_world = self._index_of(axis["ranks"][group.placed[0]]), False
        if self._index["rank_local"] and not same_world:
            raise ValueError(
                f"'{self._index['rank_local'][0]}' differs between the {len(manifest.ranks)} ranks "
                f"that saved it, so {group.world} cannot load it"
            )
        self.extra = self._index["extra"]
        self._reader = reader
        # The parameter, the key and the source of each entry that has a stand-in for now.
        self._later: list[tuple[torch.Tensor, Any, _Read]] | None = None
        self.model_state: dict[str, Any] = {}
        self.optimizer_state: dict[str, Any] = {}
        # If so, `model_state` stays empty, and weights.copy_in() loads the model.
        self.streams_model = False

    def read(
        self, model: nn.Module, optimizer: torch.optim.Optimizer | None, streaming: bool = False
    ) -> None:
        """Changes nothing. With `streaming`, only load_optimizer() may use `optimizer_state`."""
        self.weights = weights.Weights(model, self._index, self._reader, self._mismatches)
        if optimizer is not None:
            self._later = [] if streaming and _can_be_filled_later(optimizer) else None
            self._plan_optimizer(model, optimizer)
        self.weights.check_range()
        known = optimizer is None or _loads_in_a_known_way(optimizer)
        self.streams_model = streaming and known and self.weights.are_only_copied
        if not self.streams_model:
            self.model_state = self.weights.read_state_dict()
        self._mismatches.report()
        self.weights.report_meta()

    def load_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Call it inside undo.of_optimizer()."""
        if self._later is not None:
            # Its load would make a second backup of this.
            optimizer.state.clear()
        optimizer.load_state_dict(self.optimizer_state)
        self.optimizer_state = {}
        for param, key, read in self._later or ():
            target = optimizer.state[param][key]
            target.copy_(_moments.cast(read(), target.dtype))

    def _now_or_later(
        self, param: torch.Tensor, key: Any, wanted: Shard | None, dtype: torch.dtype, read: _Read
    ) -> torch.Tensor:
        """For per-element state. A stand-in has the right shape, and one element of memory."""
        if self._later is None:
            return read()
        self._later.append((param, key, read))
        shape = dtensors.local_of(param).shape if wanted is None else (wanted.numel,)
        return torch.zeros((), dtype=dtype, device="cpu").expand(shape)

    def _plan_entry(
        self, entry: Any, leaf: dict[str, Any], param: torch.Tensor, wanted: Shard | None
    ) -> Any:
        if "value" in leaf:
            return leaf["value"]
        reader, key, per_element = self._reader, leaf["key"], leaf.get("per_element")
        if leaf.get("replicated") and dtensors.is_dtensor(param):
            return dtensors.replicated_beside(reader.read(key), param)
        plain, split = per_element and not reader.is_bytes(key), dtensors.parts_of(param) > 1
        if plain and (split or self._later is not None):
            like = dtensors.local_of(param) if leaf.get("part") else param
            read = functools.partial(reader.read, key, like, wanted)
            return self._now_or_later(param, entry, wanted, reader.describe(key)[1], read)
        if split:
            raise ValueError(
                f"the checkpoint's '{key}' is not one plain value for each element, so it "
                "cannot be split as its parameter is"
            )
        # Only reading an entry in one piece shows whether it is a subclass.
        data: bytes | None = None
        if reader.is_bytes(key):
            data = reader.read_bytes(key)
        elif wanted is None or wanted.numel > 0:
            data = reader.read_if_in_one_piece(key)
        if data is None:
            return reader.read(key, param, wanted) if per_element else reader.read(key)
        value = pickles.from_bytes(data)
        if wanted is not None:
            _state.check_cuttable("the checkpoint", {key: value})
        if _state.is_opaque(value) or not per_element:
            return value
        if wanted is not None:
            return wanted.cut(value).clone()
        return torch.empty_like(dtensors.local_of(param), dtype=value.dtype, device="cpu").copy_(
            value
        )

    def _plan_state(
        self, name: str, param: torch.Tensor, wanted: Shard | None, has_masters: bool
    ) -> dict[Any, Any]:
        leaves, converted = self._saved_state(name), self.weights.changes_dtype(param)
        state = {
            key: self._plan_entry(key, leaf, param, wanted)
            for key, leaf in leaves.items()
            if key != _state.MASTER or (has_masters and not converted)
        }
        if leaves and has_masters and converted and param.dtype in weights.NARROW:
            read = functools.partial(self.weights.read_as_master, param, wanted)
            master = self._now_or_later(param, _state.MASTER, wanted, torch.float32, read)
            state[_state.MASTER] = master
        return _split_state.exported(_state.with_shard_keys(state, param, wanted), param)

    def _plan_optimizer(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        saved = self._index["optimizer"]
        if saved is None:
            raise ValueError("the checkpoint has no optimizer state, so pass the model alone")
        ours = gradients_of(optimizer)
        named = names.names_by_group(model, optimizer)
        self._mismatches.compare_groups(saved["groups"], named, names.algorithms(optimizer))
        groups, states = [], dict(saved["other_state"])
        numbers = itertools.count()
        left_out = (*_fingerprint.IMPLEMENTATION, *([] if ours else [_state.EXTRAS]))
        # A group that the checkpoint lacks keeps its settings.
        all_settings = [group["settings"] for group in saved["groups"]] + [{}] * len(named)
        for group, own, values in zip(optimizer.param_groups, named, all_settings, strict=False):
            settings = {k: v for k, v in values.items() if k not in left_out}
            indices = [next(numbers) for _ in own]
            groups.append(group | settings | {"params": indices})
            for param, name, index in zip(group["params"], own, indices, strict=True):
                if name in self._mismatches.left_out:
                    continue
                local = ours.binding.local_params.get(id(param)) if ours else None
                wanted = None if local is None else local.shard
                self._check_same_shard(name, param, wanted)
                if self.weights.changes_dtype(param):
                    self.weights.use_master(param, self._master_key(name))
                if local is not None and local.elsewhere:
                    if name in saved["state"]:
                        states[index] = _whole_state.note_of(local)
                elif state := self._plan_state(name, param, wanted, ours is not None):
                    states[index] = state
        self.optimizer_state = {"state": states, "param_groups": groups}
        if ours:
            check_loadable(optimizer, self.optimizer_state)

    def _master_key(self, name: str) -> str | None:
        if (leaf := self._saved_state(name).get(_state.MASTER)) is None:
            return None
        if "key" not in leaf or name in self._index["optimizer"].get("uneven", {}):
            raise ValueError(
                f"the optimizer's state of '{name}' was saved in slices that cannot be joined, so "
                "its dtype cannot change. Pass the model alone"
            )
        self._reader.check(leaf["key"])
        return leaf["key"]

    def _saved_state(self, name: str) -> dict[Any, Any]:
        holder = self._index["optimizer"].get("held_by", {}).get(name)
        index = self._index if holder is None else self._index_of(holder)
        return index["optimizer"]["state"].get(name, {})

    def _check_same_shard(self, name: str, param: torch.Tensor, wanted: Shard | None) -> None:
        part = self._index["optimizer"].get("uneven", {}).get(name)
        if part not in (None, dtensors.describe_part(param)):
            raise ValueError(
                f"the parts of '{name}' had taken different numbers of steps, since some tensor "
                "ranks had no gradient for it. Load the optimizer's state with the tensor size "
                "and the placements that saved it, or pass the model alone"
            )
        saved = self._index["optimizer"].get("unjoinable", {}).get(name)
        ours = wanted and (wanted.order, wanted.start, wanted.stop)
        if saved is not None and (saved != ours or dtensors.parts_of(param) > 1):
            raise ValueError(
                f"the optimizer's state of '{name}' is not one value for each element, so its "
                "slices cannot be cut anew. Load it with shard=True, and with the ranks and the "
                "bucket size that saved it"
            )
