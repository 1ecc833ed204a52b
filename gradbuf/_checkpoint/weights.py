"""Which of a model's tensors a checkpoint has, and how they get there."""

from __future__ import annotations

import copy
import itertools
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from gradbuf._buffers import Shard
from gradbuf._checkpoint import contents, matching, names
from gradbuf._errors import warn
from gradbuf._torch import dtensors, loading
from gradbuf.optim import _state

if TYPE_CHECKING:
    from gradbuf._checkpoint.storage import Reader

NARROW = (torch.bfloat16, torch.float16)


class Weights:
    """Not collective. Making it checks the names, shapes and files, and changes nothing."""

    def __init__(
        self, model: nn.Module, index: Any, reader: Reader, mismatches: matching.Mismatches
    ) -> None:
        self._model, self._reader = model, reader
        # The model's own dict, since that can carry each module's version.
        self._state = contents.model_state(model)
        plain = {key: names.plain_name(model, key) for key in self._state}
        mismatches.compare_names(index["model"], plain.values(), "the model")
        for name, metadata in names.module_versions(model, self._state).items():
            metadata.update(index["modules"].get(name, {}))
        particular = [module for module in model.modules() if not loading.only_copies(module)]
        # Such a module may resize its buffers as it loads them.
        resizable = {id(buffer) for module in particular for buffer in module.buffers()}
        self._live = {id(t): t for t in itertools.chain(model.parameters(), model.buffers())}
        # By the model's own keys.
        self._leaves: dict[str, dict[str, Any]] = {}
        # By the id of each tensor that changes its dtype: the key that it is stored under.
        self._converted: dict[int, str] = {}
        # By the same: the key of its master, if that is to be used.
        self._masters: dict[int, str] = {}
        for key, name in plain.items():
            if (leaf := index["model"].get(name)) is None:
                continue
            ours = self._state[key]
            if "key" in leaf and self._is_weight(key):
                shape, dtype = reader.describe(leaf["key"])
                may_resize = id(ours) in resizable or id(ours) not in self._live
                fixed = (
                    isinstance(ours, nn.Parameter) or dtensors.is_dtensor(ours) or not may_resize
                )
                if not matching.converts(dtype, ours.dtype) or (shape != ours.shape and fixed):
                    mismatches.unlike(name, shape, dtype, ours)
                    continue
                if dtype != ours.dtype:
                    self._converted[id(ours)] = leaf["key"]
            if "key" in leaf:
                reader.check(leaf["key"], ours if dtensors.is_dtensor(ours) else None)
            self._leaves[key] = leaf
        loaded = {id(self._state[key]) for key in self._leaves}
        self.targets = [tensor for at, tensor in self._live.items() if at in loaded]
        # Whether copy_in() does all that the model's load_state_dict() would.
        self.are_only_copied = not particular and all(
            "key" in leaf and id(self._state[key]) in self._live
            for key, leaf in self._leaves.items()
        )

    def _is_weight(self, key: str) -> bool:
        return torch.is_tensor(self._state[key]) and not key.endswith("_extra_state")

    def changes_dtype(self, param: torch.Tensor) -> bool:
        return id(param) in self._converted

    def use_master(self, param: torch.Tensor, key: str | None) -> None:
        """A weight that changes its dtype is then rounded from its master, and so only once."""
        if key is not None and self._reader.describe(self._converted[id(param)])[1] in NARROW:
            self._masters[id(param)] = key

    def _read_exact(self, ours: torch.Tensor, key: str, wanted: Shard | None) -> torch.Tensor:
        like = ours if dtensors.is_dtensor(ours) else None
        value = self._reader.read(key, like, wanted)
        if (master := self._masters.get(id(ours))) is None:
            return value
        return _state.merged(self._reader.read(master, like, wanted), value)

    def read_as_master(self, param: torch.Tensor, wanted: Shard | None) -> torch.Tensor:
        """For a parameter that changes its dtype."""
        return self._read_exact(param, self._converted[id(param)], wanted).float()

    def _read(self, key: str) -> Any:
        ours, leaf = self._state[key], self._leaves[key]
        if "value" in leaf:
            return leaf["value"]
        if not self._is_weight(key):
            return self._reader.read(leaf["key"])
        value = self._read_exact(ours, leaf["key"], None).to(ours.dtype)
        return dtensors.placed_like(value, ours) if dtensors.is_dtensor(ours) else value

    def check_range(self) -> None:
        """float16 ends at 65504."""
        for name, param in self._model.named_parameters():
            if param.dtype is torch.float16 and self.changes_dtype(param):
                exact = self._read_exact(param, self._converted[id(param)], None)
                if (exact.isfinite() & exact.half().isinf()).any():
                    name = names.plain_name(self._model, name)
                    raise ValueError(f"'{name}' has values that are too large for torch.float16")

    def report_meta(self) -> None:
        loaded = set(map(id, self.targets))
        named = itertools.chain(self._model.named_parameters(), self._model.named_buffers())
        left = [name for name, tensor in named if tensor.is_meta and id(tensor) not in loaded]
        if left:
            listed = ", ".join(f"'{names.plain_name(self._model, name)}'" for name in left)
            warn(f"the checkpoint has no values for {listed}, which stay on the meta device.")

    def read_state_dict(self) -> dict[str, Any]:
        """All of it, in host memory. What is left out is the model's own."""
        state = copy.copy(self._state)
        state.update({key: self._read(key) for key in self._leaves})
        return state

    @torch.no_grad()
    def copy_in(self) -> None:
        """One tensor at a time."""
        for key in self._leaves:
            self._state[key].copy_(self._read(key))
