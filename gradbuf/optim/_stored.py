"""state_dict() and load_state_dict() for state that is fp32 whatever the weights are, and sliced.

The format is torch's. A 16-bit parameter's state has its master, a slice's key names the slice, and
the first group has one more entry, since tools that convert state keep only state and groups:

    "gradbuf": {"version", "scaler", "skipped_steps", "shared_state"}
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_map_only

from gradbuf import _channel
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

    def _shared_state(self) -> list[dict[Any, Any]]:
        """Of each inner optimizer, the state that belongs to no parameter."""
        return []

    def _restore_shared_state(self, states: list[dict[Any, Any]]) -> None:
        pass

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
        for index, param in enumerate(self._params()):
            if state := saved["state"].get(index):
                # torch's optimizers would adopt our step count, and both would then advance it.
                step = {"step": state["step"].clone()} if torch.is_tensor(state.get("step")) else {}
                saved["state"][index] = _state.with_sliced_keys(
                    state | step, param, self._held.get(param)
                )
        saved["param_groups"][0][_state.EXTRAS] = {
            "version": _state.VERSION,
            "scaler": self.scaler._saved(),
            "skipped_steps": self._skips.total,
            "shared_state": self._shared_state(),
        }

    def _await_all_ranks(self) -> None:
        """Scripts often save on one rank, whose gathers would meet the others' next buckets."""
        sharded = (p.engine for p in self._binding.pieces.values() if p.slice is not None)
        for engine in dict.fromkeys(sharded):
            if engine.channel.world == 1 or (group := engine.channel.parent()) is None:
                continue
            try:
                _channel.meet(group, "save the optimizer's state").first_problem(None)
            except RuntimeError as error:
                raise RuntimeError(
                    "gradbuf: not every rank came to save. The optimizer's state is sharded, so "
                    "save it on all ranks, not only the main process."
                ) from error

    def full_state_dict(self, *, masters: bool = True) -> dict[str, Any]:
        """A copy of the whole state on the CPU, on every rank. Collective with shard=True.

        Without `masters` it holds nothing that an optimizer of torch's would carry along unused.
        """
        self._bind()
        self._await_all_ranks()
        saved = self.state_dict()
        for index, param in enumerate(self._params()):
            state, held = _state.with_plain_keys(saved["state"].pop(index, {}), param)
            whole = {}
            for key, value in state.items():
                if key == _state.MASTER and not masters:
                    continue
                if held is not None and _state.is_per_element(key, value, param, held):
                    _state.check_slice(f"parameter {index}", held, self._slice_of(param))
                    value = _state.gathered(value, self._binding.pieces[id(param)])
                if key == _state.MASTER:
                    # As the next step would, take the weight wherever it has been edited.
                    weight = param.detach().to(value.device)
                    value = torch.where(value.to(weight.dtype) == weight, value, weight.float())
                whole[key] = tree_map_only(torch.Tensor, lambda t: t.to("cpu", copy=True), value)
            if whole:
                saved["state"][index] = whole
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this rank's state_dict() or a whole one, torch's too. An error changes nothing."""
        saved = state_dict.copy()
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            saved = hook(self, saved) or saved
        self._bind()
        found = self._match(saved)
        groups = copy.deepcopy(saved["param_groups"])
        extras = groups[0].pop(_state.EXTRAS, {})
        self.scaler._restore(extras.get("scaler"))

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
        others = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
        self._restore_shared_state(extras.get("shared_state") or [copy.deepcopy(others)])
        self._restart_skips(extras.get("skipped_steps", 0))
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _match(
        self, saved: dict[str, Any]
    ) -> list[tuple[torch.Tensor, _Group, dict[Any, Any], Slice | None]]:
        """Checks the saved state, and pairs it with the parameters and their groups."""
        if not {"state", "param_groups"} <= saved.keys() or not saved["param_groups"]:
            raise ValueError("gradbuf: this is not an optimizer's state_dict().")
        extras = saved["param_groups"][0].get(_state.EXTRAS, {})
        if extras.get("version", 0) > _state.VERSION:
            raise ValueError(
                f"gradbuf: the optimizer state has format version {extras['version']}, and this "
                f"gradbuf reads up to {_state.VERSION}. Upgrade gradbuf."
            )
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
                    state, held = _state.with_plain_keys(state, param)
                    # A parameter that has no slice yet is checked by _hold() when it gets one.
                    if piece is not None:
                        _state.check_slice(name, held, piece.slice)
                    shape = tuple(param.shape) if held is None else (held.numel,)
                    self._check_state(name, state, shape)
                    found.append((param, group, state, held))
        return found
