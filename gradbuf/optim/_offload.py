"""Keeps an optimizer's state in host memory while the device is needed for something else."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gradbuf import _devices
from gradbuf._torch import map_plain_tensors, tree_leaves, tree_map
from gradbuf.optim._state import State


def _tensors_in(states: Sequence[State]) -> dict[int, torch.Tensor]:
    """By id, so that a tensor which several parameters share stays one."""
    leaves = tree_leaves([list(state.values()) for state in states])
    return {id(leaf): leaf for leaf in leaves if torch.is_tensor(leaf)}


def _start_copy(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """A copy to the host goes into pinned memory, which torch keeps for the next time."""
    return map_plain_tensors(lambda plain: plain.detach().to(device, non_blocking=True), tensor)


def _retain(plain: torch.Tensor) -> torch.Tensor:
    _devices.retain_for_current_stream(plain)
    return plain


def _await(devices: Iterable[torch.device]) -> None:
    for device in devices:
        torch.accelerator.synchronize(device)


def _replace(states: Sequence[State], copies: dict[int, torch.Tensor]) -> None:
    def copy_of(leaf: Any) -> Any:
        return copies.get(id(leaf), leaf)

    for state in states:
        for key, value in state.items():
            if any(id(leaf) in copies for leaf in tree_leaves(value)):
                state[key] = tree_map(copy_of, value)


class Offload:
    """Each move makes all copies before it replaces any tensor, so a failure changes nothing."""

    def __init__(self) -> None:
        self.active = False
        # From bring_back() until the next step.
        self._just_back = False
        # Each copy on the host, with the device that it left. Other host tensors belong there.
        self._homes: list[tuple[torch.Tensor, torch.device]] = []

    def homes(self) -> dict[int, torch.device]:
        """By the id of each tensor that was moved out."""
        return {id(tensor): device for tensor, device in self._homes}

    def emptied(self) -> "Offload":
        """For state that replaces the present one."""
        twin = Offload()
        twin.active = self.active
        return twin

    # No step could update a tensor that was made in inference mode.
    @torch.inference_mode(False)
    def move_out(self, states: Sequence[State]) -> None:
        leaving = {key: tensor for key, tensor in _tensors_in(states).items() if not tensor.is_cpu}
        devices = {tensor.device for tensor in leaving.values()}
        # The last step may be running on another stream.
        _await(devices)
        try:
            copies = {key: _start_copy(tensor, "cpu") for key, tensor in leaving.items()}
        finally:
            # Whoever reads the copies, or writes or frees the originals, waits for nothing.
            _await(devices)
        self._homes += [(copies[key], tensor.device) for key, tensor in leaving.items()]
        self.active = True
        _replace(states, copies)

    @torch.inference_mode(False)
    def bring_back(self, states: Sequence[State]) -> None:
        present = _tensors_in(states)
        homes = [(tensor, device) for tensor, device in self._homes if id(tensor) in present]
        copies = {}
        try:
            for tensor, device in homes:
                copies[id(tensor)] = _start_copy(tensor, device)
        except BaseException:
            # The traceback would hold this memory while the caller handles its lack.
            copies.clear()
            raise
        # The next step may run on another stream.
        _await({device for _, device in homes})
        _replace(states, copies)
        self._homes, self.active, self._just_back = [], False, True

    def hand_to_current_stream(self, states: Iterable[State]) -> None:
        """A step frees what it replaces, which the stream that brought it back could then reuse."""
        if self._just_back:
            map_plain_tensors(_retain, list(_tensors_in(list(states)).values()))
            self._just_back = False
