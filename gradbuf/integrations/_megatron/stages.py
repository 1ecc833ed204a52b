"""Launches a model's gathers one bucket ahead of its forward, for ranks with one hardware queue.

There, a kernel waits until all collectives launched before it have started, so gathers that are
launched together hide nothing. But ranks that meet in a collective of the model's must also have
launched the same gathers before it. So how many are launched depends only on the place in the
model, and never on which weights this rank has read. The places are in Core's own TransformerBlock,
which has no collective between them that a rank could reach by another way.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import threading
import weakref
from collections.abc import Sequence

import torch
from torch import nn

from gradbuf import _C
from gradbuf._errors import warn

# In the order in which they run. Experts are none: a rank may skip those that have no token.
_PLACES_IN_A_LAYER = ("self_attention.linear_proj", "mlp", "mlp.linear_fc2")


def _runs_as(module: nn.Module, cores_class: str) -> bool:
    """Whether its forward is that of this class of Core's."""
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return owner.__name__ == cores_class and owner.__module__.startswith("megatron.core.")


def _numel(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


class Stages:
    """The order of a model's gathers, and how many of them are due at each place."""

    def __init__(self, module: nn.Module, buckets: Sequence[Sequence[nn.Parameter]]) -> None:
        modules = dict(module.named_modules())
        blocks = [name for name, child in modules.items() if _runs_as(child, "TransformerBlock")]
        # One block only: of two, a rank may skip either, and they may run in any order.
        block = max(blocks, key=lambda name: _numel(modules[name]), default=None)
        places = [] if block is None else _places(modules, block)
        # Whatever else the model has may be read at any time, so it is needed at the start.
        needed = {name: number for number, name in enumerate(places, 1)}
        if block is not None:
            needed[_child(block, "final_layernorm")] = len(places)
            needed[_child(block.rpartition(".")[0], "output_layer")] = len(places) + 1
        first_use: dict[int, int] = {}
        for name, param in module.named_parameters(remove_duplicate=False):
            while name and name not in needed:
                name = name.rpartition(".")[0]
            number = needed.get(name, 0)
            first_use[id(param)] = min(number, first_use.get(id(param), number))
        uses = [min(first_use[id(param)] for param in bucket) for bucket in buckets]
        self.order = sorted(range(len(buckets)), key=uses.__getitem__)
        due = [bisect.bisect_right(sorted(uses), number) + 1 for number in range(len(places) + 1)]
        self.due_at_start = due[0] if places else len(buckets)
        self.due_at = weakref.WeakKeyDictionary(
            {modules[name]: count for name, count in zip(places, due[1:], strict=True)}
        )
        # All are due when it returns.
        self.block = (lambda: None) if block is None else weakref.ref(modules[block])


def _child(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def _places(modules: dict[str, nn.Module], block: str) -> list[str]:
    places = []
    for number, layer in modules[block].get_submodule("layers").named_children():
        name = _child(block, f"layers.{number}")
        inner = _PLACES_IN_A_LAYER if _runs_as(layer, "TransformerLayer") else ()
        places += [name, *(_child(name, place) for place in inner)]
    return [name for name in places if name in modules]


class Launches:
    """The gathers of one step, which are launched in their order whoever asks."""

    def __init__(
        self, jobs: Sequence[tuple[_C.Sequencer, torch.Tensor]], stream: torch.Stream | None
    ) -> None:
        self._jobs = jobs
        # The one that is ordered after the optimizer's step.
        self._stream = stream
        self._lock = threading.RLock()
        self._failed = False
        self.transfers: list[_C.Transfer] = []

    def launch_first(self, count: int) -> None:
        """After a failure it does nothing, since every backward of the process comes by here."""
        if not self._failed:
            self._launch(count)

    def _launch(self, count: int) -> None:
        if len(self.transfers) < min(count, len(self._jobs)):
            with self._lock, self._stream or contextlib.nullcontext():
                jobs = self._jobs[len(self.transfers) : count]
                try:
                    # No bytecode runs between a launch and its note, so a signal cannot part them.
                    self.transfers.extend(itertools.starmap(_C.Sequencer.gather_shards, jobs))
                except RuntimeError:
                    self._failed = True
                    raise

    def launch_all(self) -> None:
        self.launch_first(len(self._jobs))

    def transfer(self, number: int) -> _C.Transfer:
        if number >= len(self.transfers) and not self._failed:
            warn(
                "a weight was read ahead of its layer, so its gather is launched early. With one "
                "hardware queue that can deadlock, unless all ranks read it here. To launch all "
                "gathers at once, call start_param_sync() on all ranks before the forward."
            )
        self._launch(number + 1)
        return self.transfers[number]
