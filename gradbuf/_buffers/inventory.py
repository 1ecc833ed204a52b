"""Lists a module's parameters and buffers, and refuses those that gradbuf cannot serve."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from gradbuf import _devices, _torch
from gradbuf._buffers import aliasing
from gradbuf._buffers.layout import WIDE_DTYPES
from gradbuf._buffers.stand_in import StandIn, StandIns
from gradbuf._errors import Refusal
from gradbuf._torch import dtensors
from gradbuf.kernels.grad_kernel import DTYPES

_IGNORE_HINT = "name it in ignored_params and reduce its gradient yourself"

Selection = Iterable[str | torch.Tensor]


@dataclass(frozen=True)
class Entry:
    """A parameter that is trainable or could become so."""

    name: str
    param: nn.Parameter
    """What the buffer and the kernels see: `outer` itself or, for a DTensor, its stand-in."""
    direct: bool
    outer: nn.Parameter
    """What the model and its optimizers hold."""

    def check_trainable(self, fp32_only: str | None) -> None:
        """`fp32_only` names what cannot serve a gradient that is wider than fp32, if anything."""
        dtype = self.param.dtype
        if dtype in DTYPES or (dtype in WIDE_DTYPES and fp32_only is None):
            return
        reason = (
            f"{fp32_only} takes only float32, bfloat16 and float16"
            if dtype in WIDE_DTYPES
            else "its gradient cannot be summed"
        )
        raise Refusal(
            f"gradbuf: '{self.name}' is {dtype}, and {reason}. Convert or freeze it, or "
            f"{_IGNORE_HINT}."
        )

    def check_gradient_comes_in_time(self) -> None:
        """TransformerEngine marks the parameters whose gradient it computes after their hook."""
        if self.param.requires_grad and getattr(self.param, "skip_backward_post_hook", False):
            raise Refusal(
                f"gradbuf: '{self.name}' has skip_backward_post_hook, so its layer would write its "
                "gradient after the bucket has left. Build the layer without delay_wgrad_compute."
            )


def names_of(module: nn.Module, selection: Selection, argument: str) -> set[str]:
    """Returns every name under which the module holds the selected tensors."""
    if isinstance(selection, (str, torch.Tensor)):
        raise TypeError(
            f"gradbuf: {argument} takes a list of names or parameters, not a single one."
        )
    named = _named_tensors(module)
    held = {id(tensor) for tensor in named.values()}
    chosen = set()
    for item in selection:
        tensor = named.get(item) if isinstance(item, str) else item
        if id(tensor) not in held:
            what = repr(item) if isinstance(item, str) else f"a {type(item).__name__}"
            raise Refusal(f"gradbuf: {argument} has {what} that is not in the module.")
        chosen.add(id(tensor))
    return {name for name, tensor in named.items() if id(tensor) in chosen}


def expert_names(module: nn.Module, selection: Selection) -> set[str]:
    """The selected tensors, those with Megatron's mark, and the buffers of expert modules."""
    names = names_of(module, selection, "expert_params")
    params = dict(module.named_parameters(remove_duplicate=False))
    names |= {name for name, param in params.items() if not getattr(param, "allreduce", True)}
    for prefix, child in module.named_modules(remove_duplicate=False) if names else ():
        own = {name for name, _ in child.named_parameters(prefix, remove_duplicate=False)}
        if own and own <= names:
            names |= {name for name, _ in child.named_buffers(prefix, remove_duplicate=False)}
    return names


def _named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    params = dict(module.named_parameters(remove_duplicate=False))
    return params | dict(module.named_buffers(remove_duplicate=False))


def all_names(module: nn.Module) -> set[str]:
    return set(_named_tensors(module))


def _check_placements(name: str, dtensor: torch.Tensor) -> None:
    if dtensors.mesh_of(dtensor).get_coordinate() is None:
        raise Refusal(f"gradbuf: '{name}' is a DTensor on a mesh that lacks this rank.")
    if not dtensors.has_shards_or_copies(dtensor):
        raise Refusal(
            f"gradbuf: '{name}' is a DTensor placed as {dtensors.placements_of(dtensor)}. "
            f"Redistribute it to Shard or Replicate, or {_IGNORE_HINT}."
        )


def _describe_shape(tensor: torch.Tensor) -> str:
    local = dtensors.local_of(tensor)
    return (
        f"shape {tuple(tensor.shape)}"
        f"{f', shard {dtensors.describe_part(tensor)}' if dtensors.parts_of(tensor) > 1 else ''}"
        f"{'' if local.is_contiguous() else f', strides {local.stride()}'}"
    )


def _check_tensor(name: str, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise Refusal(
            f"gradbuf: '{name}' is a lazy module's and has no shape yet. Run one forward pass "
            "before wrapping."
        )
    if tensor.is_meta:
        raise Refusal(
            f"gradbuf: '{name}' is on the meta device. Materialise the model before wrapping it, "
            "for example with to_empty()."
        )
    if _torch.dispatches_to_python(tensor):
        raise Refusal(
            f"gradbuf: '{name}' is a {type(tensor).__name__}, and only plain tensors are "
            f"supported. Use its local tensor, or {_IGNORE_HINT}."
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Refusal(f"gradbuf: '{name}' is not a dense tensor. Make it so, or {_IGNORE_HINT}.")


class _Registrations:
    """Counts registrations in any module, so that a forward need not walk its own each time."""

    def __init__(self) -> None:
        self.count = 0
        nn.modules.module.register_module_parameter_registration_hook(self._add)
        nn.modules.module.register_module_module_registration_hook(self._add)

    def _add(self, module: nn.Module, name: str, value: object) -> None:
        self.count += 1


_registrations = functools.cache(_Registrations)


class Inventory:
    """Holds no strong reference to the module, which may itself refer to its wrapper."""

    def __init__(
        self,
        module: nn.Module,
        ignored: set[str],
        direct: set[str],
        takes_dtensors: bool = False,
        fp32_only: str | None = "a Megatron wrapper",
    ) -> None:
        self.module = weakref.ref(module)
        self._ignored = ignored
        self.params = {n: p for n, p in module.named_parameters() if n not in ignored}
        # Each buffer's dict and its key there, since modules often replace the tensor.
        self.buffers = {
            name: (module.get_submodule(name.rpartition(".")[0])._buffers, name.split(".")[-1])
            for name, _ in module.named_buffers(remove_duplicate=False)
            if name not in ignored
        }
        self.entries: list[Entry] = []
        self.stand_ins = StandIns({})
        for name, param in self.params.items():
            if takes_dtensors and dtensors.is_dtensor(param):
                _check_placements(name, param)
            _check_tensor(name, dtensors.local_of(param) if takes_dtensors else param)
            if param.is_floating_point() or param.is_complex():
                # Megatron's and TransformerEngine's fused layers look for this attribute.
                self._add(name, param, name in direct or hasattr(param, "grad_added_to_main_grad"))
        self.restrict(fp32_only)
        self.device = self._one_device()
        self._use_counts = {n: _torch.use_count(t) for n, t in self._outer_buffers().items()}
        self._checked_at = _registrations().count
        self._added: dict[str, nn.Parameter] = {}

    def restrict(self, fp32_only: str | None, allocated: Iterable[Entry] = ()) -> None:
        """See Entry.check_trainable(). Parameters that are unfrozen later are held to it too.

        Those that are `allocated` keep their slots while they are frozen.
        """
        for entry in (*(e for e in self.entries if e.param.requires_grad), *allocated):
            entry.check_trainable(fp32_only)
        self.fp32_only = fp32_only

    def _add(self, name: str, param: nn.Parameter, direct: bool) -> None:
        plain = param
        if dtensors.is_dtensor(param):
            if direct:
                raise Refusal(
                    f"gradbuf: '{name}' is a DTensor, which has no main_grad for its layer to add "
                    "into. Build the layer without fused gradient accumulation."
                )
            stand_in = self.stand_ins.by_slot[len(self.entries)] = StandIn(name, param)
            plain = stand_in.plain
        self.entries.append(Entry(name, plain, direct, param))

    def plain_params(self) -> dict[str, torch.Tensor]:
        """With the local shard of each DTensor."""
        local = {name: dtensors.local_of(param) for name, param in self.params.items()}
        return local | {entry.name: entry.param for entry in self.entries}

    def _one_device(self) -> torch.device:
        if not self.entries:
            raise Refusal("gradbuf: the module has no parameter that could be trained.")
        first = self.entries[0]
        for name, param in self.params.items():
            if param.device != first.param.device:
                raise Refusal(
                    f"gradbuf: '{first.name}' is on {first.param.device} but '{name}' is on "
                    f"{param.device}. Wrap each device's part of the model separately."
                )
        if not first.param.is_cpu and first.param.device not in _devices.accelerators():
            raise Refusal(
                f"gradbuf: '{first.name}' is on {first.param.device}, and the model must be on "
                "the CPU or on torch's accelerator."
            )
        return first.param.device

    def covers(self, other: Inventory) -> bool:
        """Whether this model includes the other's module, or else all its parameters."""
        ours, theirs = self.module(), other.module()
        if ours is not None and any(module is theirs for module in ours.modules()):
            return True
        return set(map(id, other.params.values())) <= set(map(id, self.params.values()))

    def check_unshared_memory(self, written: Iterable[torch.Tensor]) -> None:
        """Call before moving weights, since moving one of two such tensors would untie them."""
        named = self.plain_params() | self.buffer_tensors()
        aliasing.check_unshared_memory(named.items(), set(map(id, written)))

    def buffer_tensors(self) -> dict[str, torch.Tensor]:
        """With the local shard of each DTensor."""
        return {name: dtensors.local_of(tensor) for name, tensor in self._outer_buffers().items()}

    def _outer_buffers(self) -> dict[str, torch.Tensor]:
        found = ((name, owner.get(key)) for name, (owner, key) in self.buffers.items())
        return {name: tensor for name, tensor in found if tensor is not None}

    def unshare_saved_buffers(self) -> None:
        """A graph that is still to be run must keep the values that its forward used."""
        tensors = self._outer_buffers()
        saved = (t for name, t in tensors.items() if _torch.use_count(t) > self._use_counts[name])
        copies = {id(tensor): tensor.detach().clone() for tensor in saved}
        for owner, key in self.buffers.values():
            if id(owner.get(key)) in copies:
                owner[key] = copies[id(owner[key])]

    def check_buffers(self) -> None:
        for name, tensor in self.buffer_tensors().items():
            _check_tensor(name, tensor)

    def describe_params(self) -> list[str]:
        direct = {entry.name for entry in self.entries if entry.direct}
        return [
            f"{'trainable' if param.requires_grad else 'frozen'} parameter '{name}' "
            f"({param.dtype}, {_describe_shape(param)}"
            f"{', written directly' if name in direct else ''})"
            for name, param in self.params.items()
        ]

    def describe_buffers(self) -> list[str]:
        return [
            f"buffer '{name}' ({tensor.dtype}, shape {tuple(tensor.shape)})"
            for name, tensor in self.buffer_tensors().items()
        ]

    def check_no_new_parameters(self, module: nn.Module) -> None:
        """Raises for a trainable parameter whose gradient would silently stay local."""
        if self._checked_at != _registrations().count:
            self._checked_at = _registrations().count
            known = {id(param) for param in self.params.values()}
            named = ((n, p) for n, p in module.named_parameters() if n not in self._ignored)
            self._added = {name: param for name, param in named if id(param) not in known}
        for name, param in self._added.items():
            if param.requires_grad:
                raise RuntimeError(
                    f"gradbuf: '{name}' was added or replaced after wrapping, so its gradient "
                    "would not be reduced. Wrap the model again."
                )
