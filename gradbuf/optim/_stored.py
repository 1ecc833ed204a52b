"""state_dict() and load_state_dict() for state that is fp32 whatever the weights are, and sliced.

The format is torch's, with a master weight in each 16-bit parameter's state, and one more key:

    "gradbuf": {"version", "scaler", "skipped_steps", "slices": {index: the fields of a Slice}}
"""

from __future__ import annotations

import collections
import copy
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_map_only

from gradbuf._slices import Slice
from gradbuf.optim import _state
from gradbuf.optim._binding import Binding, Piece
from gradbuf.optim._scaler import Scaler

if TYPE_CHECKING:
    from gradbuf.optim._skips import Skips

_Group = dict[str, Any]


class StoredOptimizer(torch.optim.Optimizer):
    scaler: Scaler
    _binding: Binding
    _skips: Skips
    # What the state of a parameter covers, unless that is all of it.
    _held: dict[torch.Tensor, Slice]

    def _restart_skips(self, total: int) -> None:
        raise NotImplementedError

    def _check_group(self, group: _Group, saved: _Group) -> None:
        """Raises if the saved group is of a kind that this optimizer cannot continue."""

    def _check_state(self, name: str, state: dict[Any, Any], shape: tuple[int, ...]) -> None:
        """The same for one parameter's state. `shape` is what per-element tensors must have."""

    def _counters_on_device(self, group: _Group) -> bool:
        return bool(group.get("fused") or group.get("capturable"))

    def _params(self) -> Iterator[torch.Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def _bind(self) -> None:
        self._binding.find(self._params())
        self._binding.bind()

    def _slice_of(self, param: torch.Tensor) -> Slice | None:
        piece = self._binding.pieces.get(id(param))
        return None if piece is None else piece.slice

    def _hold(self, piece: Piece, group: _Group) -> None:
        """Cuts whole state down to the piece: it was loaded before the parameter had a slice."""
        param = piece.param
        held = self._held.get(param) if self.state.get(param) else None
        _state.check_slice(f"'{piece.name}'", held, piece.slice)
        if param in self.state:
            on_device = self._counters_on_device(group)
            state = _state.converted(self.state[param], param, held, piece.slice, on_device, False)
            self.state[param] = state
        self._held.pop(param, None)
        if piece.slice is not None:
            self._held[param] = piece.slice

    def state_dict(self) -> dict[str, Any]:
        """With shard=True this is one rank's part. As in torch, the tensors are the live ones."""
        with self.register_state_dict_post_hook(StoredOptimizer._add_extras, prepend=True):  # type: ignore[arg-type]
            return super().state_dict()

    def _add_extras(self, saved: dict[str, Any]) -> None:
        slices = {}
        for index, param in enumerate(self._params()):
            if state := saved["state"].get(index):
                # torch's optimizers would adopt our step count, and both would then advance it.
                step = {"step": state["step"].clone()} if torch.is_tensor(state.get("step")) else {}
                saved["state"][index] = state | step
                if param in self._held:
                    slices[index] = dataclasses.asdict(self._held[param])
        saved[_state.EXTRAS] = {
            "version": _state.VERSION,
            "scaler": self.scaler._saved(),
            "skipped_steps": self._skips.total,
            "slices": slices,
        }

    def full_state_dict(self, *, masters: bool = True) -> dict[str, Any]:
        """A copy of the whole state on the CPU, on every rank. Collective with shard=True.

        Without `masters` it holds nothing that an optimizer of torch's would carry along unused.
        """
        self._bind()
        saved = self.state_dict()
        for index, param in enumerate(self._params()):
            held, whole = self._held.get(param), {}
            for key, value in saved["state"].get(index, {}).items():
                if key == _state.MASTER and not masters:
                    continue
                if held is not None and _state.is_per_element(key, value, param, held):
                    _state.check_slice(f"parameter {index}", held, self._slice_of(param))
                    value = _state.gathered(value, self._binding.pieces[id(param)])
                whole[key] = tree_map_only(torch.Tensor, lambda t: t.to("cpu", copy=True), value)
            if whole:
                saved["state"][index] = whole
        saved[_state.EXTRAS]["slices"] = {}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this rank's state_dict() or a whole one, torch's too. An error changes nothing."""
        saved = state_dict.copy()
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            saved = hook(self, saved) or saved
        self._bind()
        found = self._match(saved)
        extras = saved.get(_state.EXTRAS, {})
        groups = copy.deepcopy(saved["param_groups"])

        # The old state goes first, so that the device never holds both.
        self.state = collections.defaultdict(dict)
        self._held = {}
        for param, group, state, held in found:
            wanted = self._slice_of(param) or held
            on_device = self._counters_on_device(group)
            self.state[param] = _state.converted(state, param, held, wanted, on_device, True)
            if wanted is not None:
                self._held[param] = wanted
        for group, values in zip(self.param_groups, groups, strict=True):
            own = ("params", *_state.IMPLEMENTATION)
            group.update({key: value for key, value in values.items() if key not in own})
        self.scaler._restore(extras.get("scaler"))
        self._restart_skips(extras.get("skipped_steps", 0))
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _match(
        self, saved: dict[str, Any]
    ) -> list[tuple[torch.Tensor, _Group, dict[Any, Any], Slice | None]]:
        """Checks the saved state, and pairs it with the parameters and their groups."""
        extras = saved.get(_state.EXTRAS, {})
        if extras.get("version", 0) > _state.VERSION:
            raise ValueError(
                f"gradbuf: the optimizer state has format version {extras['version']}, and this "
                f"gradbuf reads up to {_state.VERSION}. Upgrade gradbuf."
            )
        slices = extras.get("slices", {})
        sizes = [
            [len(g["params"]) for g in gs] for gs in (saved["param_groups"], self.param_groups)
        ]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"gradbuf: the saved parameter groups have sizes {sizes[0]}, and the optimizer's "
                f"have {sizes[1]}."
            )
        found = []
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            self._check_group(group, saved_group)
            for param, index in zip(group["params"], saved_group["params"], strict=True):
                if state := saved["state"].get(index):
                    piece = self._binding.pieces.get(id(param))
                    name = f"parameter {index}" if piece is None else f"'{piece.name}'"
                    held = Slice(**slices[index]) if index in slices else None
                    # A parameter that has no slice yet is checked by _hold() when it gets one.
                    if piece is not None:
                        _state.check_slice(name, held, piece.slice)
                    shape = tuple(param.shape) if held is None else (held.numel,)
                    self._check_state(name, state, shape)
                    found.append((param, group, state, held))
        return found
