"""Each parameter's gradient norm, from the parts of it that the ranks hold."""

import array
import json
from collections.abc import Iterable, Sequence

import torch

from gradbuf._comm import Rendezvous, meet
from gradbuf._engine import Engine
from gradbuf.kernels import step_kernels, uploads
from gradbuf.optim import _decision
from gradbuf.optim._binding import Binding, own_norm_weight
from gradbuf.optim._work import Work

CALL = "optimizer.grad_norms()"
# The ranks sum a vector of float64. After these cells, it has each parameter's sum of squares.
_ABORTED, _ALWAYS_ZERO, _FIRST = range(3)


def _labels(binding: Binding) -> dict[Engine, list[str]]:
    """By slot. Ranks have the same label only for parts or copies of one parameter.

    Frozen parameters have one too, so that unfreezing and adding groups change nothing here.
    """
    wrappers = list(dict.fromkeys(engine.group for engine in binding.engines))
    data, labels = binding.widest.comm, {}
    for engine in binding.engines:
        # Different experts may have the same name.
        holder = data.members.index(engine.comm.members[0]) if engine.comm.world > 1 else data.rank
        prefix = f"{wrappers.index(engine.group)} {holder} "
        labels[engine] = [prefix + entry.name for entry in engine.inventory.entries]
    return labels


def _united(rendezvous: Rendezvous, labels: Iterable[str]) -> set[str]:
    lists = rendezvous.gather(json.dumps(list(labels)))
    return {label for listed in lists for label in json.loads(listed)}


def _indices(values: Sequence[int], device: torch.device) -> torch.Tensor:
    return uploads.kept_table(array.array("q", values).tobytes(), 1, device)[0]


class ParamNorms:
    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        # What the ranks last agreed on: for this rank's labels, the cell of every rank's.
        self._agreed_for: list[list[str]] | None = None
        self._cells: dict[str, int] = {}
        # By the id of the parameter, for as long as the binding has this Work.
        self._placed_for: Work | None = None
        self._places: dict[int, int] = {}

    def measure(
        self, work: Work, scaled_by: torch.Tensor, aborted: bool
    ) -> dict[torch.Tensor, torch.Tensor]:
        """Collective. Reads each gradient once, and makes the host wait for nothing."""
        binding, device = self._binding, scaled_by.device
        # Unless the gradients are sharded, each data-parallel rank has all that the others have.
        over_data = binding.options.shard or any(e.reducer.sharded for e in binding.engines)
        self._place(over_data)
        sums = torch.zeros(_FIRST + len(self._cells), dtype=torch.float64, device=device)
        if aborted:
            sums[_ABORTED].fill_(1)
        elif work:
            weights = [
                own_norm_weight(p.engine, p.param) * (1 if over_data else p.engine.comm.world)
                for p in work.local_params
            ]
            squares = step_kernels.select(device).squares(work.grads(), weights, scaled_by)
            sums.index_copy_(0, self._places_of(work.params, device), squares)
        _decision.sum_over_stage(sums, binding.widest, over_data)
        params = binding.params()
        norms = sums.index_select(0, self._places_of(params, device)).sqrt().float()
        # An abort drops the gradients of its own data group alone, which leaves a part of each sum.
        norms.masked_fill_(sums[_ABORTED] != 0, 0)
        return dict(zip(params, norms.unbind(), strict=True))

    def _places_of(self, params: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        return _indices([self._places.get(id(param), _ALWAYS_ZERO) for param in params], device)

    def _place(self, over_data: bool) -> None:
        """The hosts meet the first time, and again only if the optimizer has other models."""
        if self._placed_for is self._binding.work():
            return
        labels = _labels(self._binding)
        if self._agreed_for != list(labels.values()):
            everyones = sorted(self._of_all_ranks(labels, over_data))
            self._cells = {label: cell for cell, label in enumerate(everyones, _FIRST)}
            self._agreed_for = list(labels.values())
        self._places = {
            id(entry.outer): self._cells[label]
            for engine, own in labels.items()
            for entry, label in zip(engine.inventory.entries, own, strict=True)
        }
        self._placed_for = self._binding.work()

    def _of_all_ranks(self, labels: dict[Engine, list[str]], over_data: bool) -> set[str]:
        """Ranks may differ in the number and the names of their experts, or of their tensors."""
        widest, call = self._binding.widest, f"call {CALL}"
        found = {label for own in labels.values() for label in own}
        if over_data and widest.comm.world > 1:
            # The ranks of an engine have the same parameters, so the first speaks for all.
            spoken = (label for e, own in labels.items() if e.comm.rank == 0 for label in own)
            found = _united(widest.comm.meet(call), spoken)
        if (tensor := _decision.tensor_group(widest)) is not None:
            found = _united(meet(tensor, call), found)
        return found
