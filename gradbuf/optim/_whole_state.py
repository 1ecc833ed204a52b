"""The state of a parameter that one rank updates whole, such as Muon's under shard=True.

That rank is its holder. In place of the state, the others have a note that names the holder, so
that nothing takes their lack of state for a fresh start.
"""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradbuf._engine import Engine
from gradbuf._torch import tree_flatten, tree_unflatten
from gradbuf.optim import _state
from gradbuf.optim._state import LocalParam, State

# Its value is a global rank.
HELD_BY = "held_by_rank"


def note_of(local: LocalParam) -> State:
    assert local.holder is not None
    return {HELD_BY: local.engine.comm.members[local.holder]}


def check_is_here(name: str, state: State) -> None:
    if HELD_BY in state:
        raise ValueError(
            f"gradbuf: the optimizer state of {name} is that of a rank which left it to rank "
            f"{state[HELD_BY]}, and this rank needs all of it. gradbuf.save_checkpoint() and "
            "load_checkpoint() move state between ranks and layouts."
        )


def broadcast(state: State, root: int, engine: Engine, device: torch.device | str) -> State:
    """Collective. A copy of the root's state. What that has off the host is put on `device`."""
    comm, stream = engine.comm, io.BytesIO()
    if comm.rank == root:
        leaves, structure = tree_flatten(state)
        off_host = [torch.is_tensor(leaf) and not leaf.is_cpu for leaf in leaves]
        # A view would take its whole storage along.
        copies = [_state.moved(x, "cpu", copy=True) if torch.is_tensor(x) else x for x in leaves]
        torch.save((tree_unflatten(copies, structure), off_host), stream)
    size = torch.tensor([stream.tell()])
    comm.broadcast([size], root)
    data = stream.getbuffer() if comm.rank == root else memoryview(bytearray(int(size)))
    comm.broadcast([torch.frombuffer(data, dtype=torch.uint8)], root)
    # It comes from a rank of this job, as in torch's broadcast_object_list().
    received, off_host = torch.load(io.BytesIO(data), weights_only=False)
    leaves, structure = tree_flatten(received)
    pairs = zip(leaves, off_host, strict=True)
    placed = [_state.moved(leaf, device, copy=False) if off else leaf for leaf, off in pairs]
    return tree_unflatten(placed, structure)


def rehome(
    engine: Engine,
    params: Sequence[torch.Tensor],
    local_params: Mapping[int, LocalParam],
    states: Any,
) -> None:
    """Collective. Moves each state to its holder, after the buckets were cut anew.

    A frozen parameter has no holder, and all ranks get its state. State that these ranks do not
    hold exactly once stays as it is, and the step refuses a note in its place.
    """
    rank, device = engine.comm.rank, engine.inventory.device
    present = [local_params.get(id(param)) for param in params]
    rows = []
    for param, local in zip(params, present, strict=True):
        has = HELD_BY not in states.get(param, {})
        rows.append([has, has * rank, not has and not (local and local.elsewhere)])
    sums = engine.comm.sum(torch.tensor(rows, dtype=torch.int32).to(device)).tolist()
    for param, local, (copies, root, needed) in zip(params, present, sums, strict=True):
        if needed and copies == 1:
            states[param] = broadcast(states.get(param, {}), root, engine, device)
        if local is not None and local.elsewhere and param in states:
            states[param] = note_of(local)
