"""An optimizer's state for one parameter: whole or sharded, in memory and in a state_dict()."""

import itertools
import math
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradbuf import _C
from gradbuf._buffers import Shard, is_dense
from gradbuf._engine import Engine
from gradbuf._torch import map_plain_tensors, tree_leaves, tree_map_only
from gradbuf._torch.dtensors import local_of
from gradbuf.kernels.grad_kernel import DTYPES

State = dict[Any, Any]

MASTER = "master_weight"
# The key, in the first group, and the version of what gradbuf adds to torch's state_dict().
EXTRAS = "gradbuf"
VERSION = 2
# Counters of torch's optimizers, which have the shape of a parameter that has no dimensions.
_COUNTERS = ("step", "mu_product", "eta", "mu")
SHARD_KEY = re.compile(r"(.*)@(\d+):(\d+)@([\d,]*)")


@dataclass(frozen=True)
class LocalParam:
    """A parameter, or this rank's shard of it. It holds no memory of the buffer's."""

    param: torch.Tensor
    engine: Engine
    slot: int
    bucket: int
    shard: Shard | None
    norm_weight: float
    """One over the number of ranks that count these elements."""
    holder: int | None = None
    """The one rank that updates it, if the optimizer is sharded but needs it whole."""

    @property
    def elsewhere(self) -> bool:
        """If so, `grad` and `weight` are empty."""
        return self.holder not in (None, self.engine.comm.rank)

    @property
    def name(self) -> str:
        return self.engine.inventory.entries[self.slot].name

    @property
    def plain(self) -> torch.Tensor:
        """The parameter or, for a DTensor, its stand-in."""
        return self.engine.inventory.entries[self.slot].param

    @property
    def grad(self) -> torch.Tensor:
        buffer = self.engine.buffer
        if self.holder == self.engine.comm.rank:
            return buffer.shards[self.slot].reshape(buffer.owned[self.slot])
        return buffer.owned[self.slot]

    @property
    def weight(self) -> torch.Tensor:
        weights = self.engine.weights
        if weights is None or self.holder == self.engine.comm.rank:
            return self.plain
        return weights.owned[self.slot]


def is_opaque(value: object) -> bool:
    """A subclass, such as quantized state, cannot be cut, gathered or laid out anew."""
    return isinstance(value, torch.Tensor) and type(value) not in (torch.Tensor, torch.nn.Parameter)


def moved(tensor: torch.Tensor, device: torch.device | str, *, copy: bool) -> torch.Tensor:
    # A subclass's own to() may share the tensors inside, whatever `copy` says.
    return map_plain_tensors(lambda plain: plain.detach().to(device, copy=copy), tensor)


def checksum(tensor: torch.Tensor) -> tuple[tuple[int, ...], int]:
    raw = tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8)
    return tuple(tensor.shape), zlib.crc32(raw.numpy().data)


def _is_counter(key: object, value: object) -> bool:
    return key in _COUNTERS and isinstance(value, torch.Tensor) and value.dim() == 0


def with_shard_keys(state: State, param: torch.Tensor, held: Shard | None) -> State:
    """Puts a shard's range and memory order into its key, as in "exp_avg@64:128@0,1".

    Nothing can then take it for the whole, or for another rank's shard.
    """
    if held is None:
        return dict(state)
    suffix = f"@{held.start}:{held.stop}@{','.join(map(str, held.order))}"
    return {f"{k}{suffix}" if is_per_element(k, v, param, held) else k: v for k, v in state.items()}


def with_plain_keys(state: State, param: torch.Tensor) -> tuple[State, Shard | None]:
    """Of entries that differ only in their shard, it keeps one: see check_unmixed()."""
    plain, held = {}, None
    for key, value in state.items():
        key, shard = _split_key(key, param)
        plain[key], held = value, shard or held
    return plain, held


def _split_key(key: Any, param: torch.Tensor) -> tuple[Any, Shard | None]:
    if not isinstance(key, str) or not (match := SHARD_KEY.fullmatch(key)):
        return key, None
    key, start, stop, order = match.groups()
    dims = tuple(int(dim) for dim in order.split(",") if dim)
    return key, Shard(tuple(local_of(param).shape), dims, int(start), int(stop))


def check_unmixed(name: str, state: State, param: torch.Tensor) -> None:
    plain, held = with_plain_keys(state, param)
    if held is None:
        return
    for key, value in state.items():
        shard = _split_key(key, param)[1]
        whole = param.dim() > 0 and is_per_element(key, value, param, None)
        unlike = shard != held if shard else whole and not is_per_element(key, value, param, held)
        if unlike or len(plain) < len(state):
            raise ValueError(
                f"gradbuf: the saved state of {name} mixes a slice with whole tensors or other "
                f"slices: it has {', '.join(map(str, state))}. Load one rank's state_dict(), or a "
                "full_state_dict()."
            )


def outline(state: State, param: torch.Tensor, held: Shard | None) -> list[str]:
    """The shards of a parameter's state can be gathered only if their outlines are equal."""
    if held is None:
        return ["whole state" if state else "no state"]

    def describe(key: object, value: object) -> str:
        tensors = [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf) and leaf.dim()]
        for tensor in tensors:
            if is_opaque(tensor):
                return f"{key} as a {type(tensor).__name__} of elements {held.start} to {held.stop}"
        if is_per_element(key, value, param, held):
            return f"{key} as a {tensors[0].dtype} for each element"
        sums = (f" of shape {shape} and CRC {crc}" for shape, crc in map(checksum, tensors))
        return f"{key}{','.join(sums)}"

    return [describe(key, value) for key, value in state.items()]


def is_per_element(key: object, value: object, param: torch.Tensor, held: Shard | None) -> bool:
    shape = local_of(param).shape if held is None else (held.numel,)
    return torch.is_tensor(value) and value.shape == shape and not _is_counter(key, value)


def fits(
    value: torch.Tensor | None, grad: torch.Tensor, dtype: torch.dtype = torch.float32
) -> bool:
    """Whether a kernel can take it beside the gradient."""
    if value is None or value.dtype is not dtype or value.device != grad.device:
        return False
    return value.shape == grad.shape and value.stride() == grad.stride()


def master_of(local: LocalParam, state: State) -> torch.Tensor | None:
    """Makes or converts the master in `state`. An fp32 weight has none."""
    if local.param.dtype not in DTYPES:
        raise ValueError(
            f"gradbuf: '{local.name}' has become {local.param.dtype}, and the optimizer takes "
            "float32, bfloat16 and float16."
        )
    weight = local.weight
    if weight.dtype is torch.float32:
        state.pop(MASTER, None)
    elif not fits(state.get(MASTER), local.grad):
        state[MASTER] = laid_out(state.get(MASTER, weight), local, MASTER)
    return state.get(MASTER)


def dense_weight(weight: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The weight if a kernel can take it, or else a copy that the caller must write back."""
    if weight.stride() == like.stride() or is_dense(weight):
        return weight
    return torch.empty_like(like, dtype=weight.dtype).copy_(weight)


def check_shard(name: str, held: Shard | None, wanted: Shard | None) -> None:
    if held is not None and held != wanted:
        needed = "all of it" if wanted is None else f"elements {wanted.start} to {wanted.stop}"
        raise ValueError(
            f"gradbuf: the optimizer state of {name} is a slice, elements {held.start} to "
            f"{held.stop}, and this rank needs {needed}. gradbuf.save_checkpoint() and "
            "load_checkpoint() move state between ranks and layouts."
        )


def check_cuttable(name: str, state: State) -> None:
    for key, value in state.items():
        if is_opaque(value):
            raise ValueError(
                f"gradbuf: the {key} of {name} is a {type(value).__name__}, which cannot be cut "
                "into slices or joined from them. Use this optimizer without shard=True."
            )


def converted(
    state: State,
    param: torch.Tensor,
    held: Shard | None,
    wanted: Shard | None,
    counters_on_device: bool,
    *,
    copy: bool = False,
    to_fp32: bool = False,
) -> State:
    """Returns the state on the parameter's device, cut down to `wanted` if it is whole.

    `to_fp32` is for state that was not made for a master, and so has the weight's dtype.
    """
    param = local_of(param)

    def convert(tensor: torch.Tensor, copy: bool = copy) -> torch.Tensor:
        dtype = torch.float32 if to_fp32 and tensor.is_floating_point() else tensor.dtype
        if is_opaque(tensor):
            return moved(tensor, param.device, copy=copy).to(dtype)
        return tensor.detach().to(param.device, dtype, copy=copy)

    result = {}
    for key, value in state.items():
        whole = is_per_element(key, value, param, None) and not is_opaque(value)
        if whole and wanted is not None and held is None:
            result[key] = convert(wanted.cut(value), copy=True)
        elif whole and wanted is None:
            result[key] = convert(value)
            if result[key].stride() != param.stride():
                # torch's fused optimizers pair elements by their place in memory.
                result[key] = torch.empty_like(param, dtype=result[key].dtype).copy_(value)
        elif _is_counter(key, value) and not counters_on_device:
            result[key] = value.to("cpu", copy=copy)
        else:
            result[key] = tree_map_only(torch.Tensor, convert, value)
    return result


def merged(master: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The master, except where the weight has been loaded or edited since. Those elements win."""
    weight = local_of(weight).detach().to(master.device)
    return torch.where(master.to(weight.dtype) == weight, master, weight.float())


def laid_out(
    value: torch.Tensor, local: LocalParam, key: str, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """Returns a copy with the gradient's strides and device, as the kernels need."""
    grad = local.grad
    if value.shape != grad.shape:
        raise ValueError(
            f"gradbuf: the optimizer's {key} for '{local.name}' has shape {tuple(value.shape)}, "
            f"and must have {tuple(grad.shape)}."
        )
    empty = grad.new_empty_strided(grad.shape, grad.stride(), dtype=dtype)
    return _C.prefer_huge_pages(empty).copy_(value)


def gathered(shard: torch.Tensor, held: Shard, engine: Engine) -> torch.Tensor:
    """Collective. Returns the whole of a sharded tensor."""
    flat = shard.new_zeros(math.prod(held.shape), device=engine.inventory.device)
    flat[held.start : held.stop] = shard
    # Adding zeros to the bits changes none of them.
    engine.comm.sum(flat.view(torch.uint8))
    return held.reshape(flat)


def check_keys(subject: str, saved: State, keys: Iterable[str], kind: str) -> None:
    if missing := [key for key in keys if key not in saved]:
        raise ValueError(f"gradbuf: {subject} has no '{missing[0]}', so it is not {kind}'s.")


def check_shapes(name: str, state: State, keys: Iterable[str], shape: tuple[int, ...]) -> None:
    for key in keys:
        if key in state and getattr(state[key], "shape", None) != shape:
            found = tuple(state[key].shape) if torch.is_tensor(state[key]) else state[key]
            raise ValueError(
                f"gradbuf: the saved {key} of {name} has shape {found!r}, and must have {shape}."
            )


def reshard(
    engine: Engine,
    params: Sequence[torch.Tensor],
    targets: Sequence[Shard | None],
    states: Any,
    held: dict[torch.Tensor, Shard],
) -> None:
    """Collective. Moves state between ranks, when the parameters have been cut elsewhere.

    `held` says what each state covers. One without a target becomes whole. State that these ranks
    do not hold exactly once stays as it is, and the step refuses it.
    """
    device = engine.inventory.device
    moves = [held[param] != target for param, target in zip(params, targets, strict=True)]
    anywhere = engine.comm.sum(torch.tensor(moves, dtype=torch.int32).to(device)).tolist()
    for param, target in itertools.compress(zip(params, targets, strict=True), anywhere):
        shard, state = held[param], states.get(param, {})
        ones = torch.ones(shard.numel, dtype=torch.uint8, device=device)
        if not (gathered(ones, shard, engine) == 1).all():
            continue
        for key in sorted(state, key=str):
            if is_per_element(key, state[key], param, shard):
                whole = gathered(state[key], shard, engine)
                state[key] = whole if target is None else target.cut(whole).clone()
        del held[param]
        if target is not None:
            held[param] = target
