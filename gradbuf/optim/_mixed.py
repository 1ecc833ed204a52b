"""Runs any optimizer of torch's on fp32 masters and `main_grad`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import optim

from gradbuf import _torch
from gradbuf._torch import tree_leaves, tree_map
from gradbuf._torch.dtensors import local_of
from gradbuf.kernels.decision_reference import Outcome
from gradbuf.kernels.reference import Op
from gradbuf.optim import _fingerprint, _inner, _moments, _split_state, _state, _whole_state
from gradbuf.optim._base import Decide, MainGradOptimizer
from gradbuf.optim._binding import Options
from gradbuf.optim._decision import Tokens
from gradbuf.optim._inner import MasterProxy
from gradbuf.optim._loss_scale import LossScale
from gradbuf.optim._state import LocalParam, State
from gradbuf.optim._work import Work

# Per-element state of torch's optimizers, whose shapes a load can therefore check.
_PER_ELEMENT = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", _state.MASTER)
_NARROW = (torch.bfloat16, torch.float16)

# The wrapper of each inner optimizer.
_wrapped: weakref.WeakKeyDictionary[optim.Optimizer, weakref.ref[MixedPrecisionOptimizer]]
_wrapped = weakref.WeakKeyDictionary()


def _check_inner(inner: object) -> None:
    name = type(inner).__name__
    if not isinstance(inner, optim.Optimizer):
        raise TypeError(f"gradbuf: MixedPrecisionOptimizer takes torch optimizers, not a {name}.")
    if isinstance(inner, MainGradOptimizer) or (inner in _wrapped and _wrapped[inner]()):
        raise ValueError(f"gradbuf: this {name} has fp32 masters already, so do not wrap it.")
    if isinstance(inner, (optim.LBFGS, optim.SparseAdam)) or name == "ZeroRedundancyOptimizer":
        raise ValueError(
            f"gradbuf: MixedPrecisionOptimizer cannot run {name}. It needs an optimizer that "
            "updates the tensors in its param_groups once, from dense gradients."
        )
    try:
        inspect.signature(type(inner).step).bind(inner)
    except TypeError as error:
        raise ValueError(
            f"gradbuf: MixedPrecisionOptimizer cannot run {name}, whose step() needs arguments "
            f"({error}). Use a variant that steps from the gradients alone."
        ) from None


def _refuse_direct_use(inner: optim.Optimizer, *_: object) -> None:
    outer = _wrapped[inner]()
    if outer is not None and not outer._stepping:  # noqa: SLF001
        raise RuntimeError(
            "gradbuf: step, save and load through the MixedPrecisionOptimizer, not the "
            f"{type(inner).__name__} inside it."
        )


def _call_on_masters(inner: optim.Optimizer, name: str, /, *args: Any, **kwargs: Any) -> Any:
    method = functools.partial(getattr(type(inner), name), inner)
    outer = _wrapped[inner]() if inner in _wrapped else None
    if outer is None:
        return method(*args, **kwargs)
    return outer._call_inner(inner, name, method, args, kwargs)  # noqa: SLF001


class MixedPrecisionOptimizer(MainGradOptimizer):
    """Megatron's way of stepping, around an optimizer that was built on the model's parameters.

    Several, such as Muon and AdamW, share one norm and one loss scale. The wrapper shares their
    group objects, so a scheduler may be attached to either. The keywords are those of AdamW.

    With `shard`, an optimizer that is known to treat each element by itself gets flat slices, and
    `elementwise` says that an unknown one does. Any other gets whole tensors, each on one rank.

    Methods that an inner optimizer adds, such as eval(), act on the masters and then reach the
    weights. They may be called on either optimizer.
    """

    _group_owners: list[optim.Optimizer]

    def __init__(
        self,
        optimizer: optim.Optimizer | Sequence[optim.Optimizer],
        *,
        max_grad_norm: float | None = None,
        loss_scale: LossScale = None,
        unused_as_zero: bool = False,
        shard: bool = False,
        overlap_gather: bool = False,
        elementwise: bool = False,
    ) -> None:
        self._inners = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        with _fingerprint.checking_arguments(self._inners):
            options = Options(loss_scale, unused_as_zero, shard, overlap_gather, elementwise)
            for inner in self._inners:
                _check_inner(inner)
            groups = [(inner, group) for inner in self._inners for group in inner.param_groups]
            self._group_owners = [inner for inner, _ in groups]
            self._building = True
            super().__init__([group for _, group in groups], {})
            self._building = False
            self.defaults = self._inners[0].defaults
            self._configure(max_grad_norm, options)
        self._set_up()
        for inner, group in groups:
            on_device = self._counters_on_device(group)
            for param in group["params"]:
                if state := inner.state.get(param):
                    state = _split_state.imported("a parameter", state, param)
                    converted = _state.converted(state, param, None, None, on_device, to_fp32=True)
                    self.state[param] = converted
        self._claim_inners()

    def _claim_inners(self) -> None:
        self._showing = self._stepping = False
        # What the inner optimizers see for each parameter. They may keep these as keys.
        self._proxy_tensors: dict[torch.Tensor, torch.Tensor] = {}
        for inner in self._inners:
            for name in _inner.added_methods(inner):
                vars(inner).setdefault(name, functools.partial(_call_on_masters, inner, name))
            # The inner optimizer keeps only state that is no parameter's, such as one step count.
            for param in self._binding.params():
                inner.state.pop(param, None)
            inner.register_step_pre_hook(_refuse_direct_use)
            inner.register_state_dict_pre_hook(_refuse_direct_use)
            inner.register_load_state_dict_pre_hook(_refuse_direct_use)
            _wrapped[inner] = weakref.ref(self)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """An inner optimizer's own method. If several have it, their results come as a list."""
        inners = () if name.startswith("_") else vars(self).get("_inners", ())
        methods = [getattr(inner, name) for inner in inners if name in _inner.added_methods(inner)]
        if not methods:
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return methods[0] if len(methods) == 1 else lambda *a, **k: [m(*a, **k) for m in methods]

    def _call_inner(
        self, inner: optim.Optimizer, name: str, method: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Parameters among the arguments become proxies, and proxies in the result parameters."""
        if self._showing:
            return method(*args, **kwargs)

        def shown(value: object) -> object:
            proxy = self._proxy_tensors.get(value) if torch.is_tensor(value) else None
            return proxy if proxy is not None and proxy in inner.state else value

        def call() -> Any:
            result = method(*map(shown, args), **{key: shown(v) for key, v in kwargs.items()})
            params = {id(proxy): param for param, proxy in self._proxy_tensors.items()}
            has_proxies = any(id(leaf) in params for leaf in tree_leaves(result))
            if has_proxies and result is not inner.param_groups:
                return tree_map(lambda leaf: params.get(id(leaf), leaf), result)
            return result

        return _inner.call_within(functools.partial(self._show_to_method, name), call)

    def __getstate__(self) -> dict[str, Any]:
        kept = ("_inners", "_group_owners", "_building")
        return super().__getstate__() | {name: vars(self)[name] for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._claim_inners()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """With several optimizers, the last gets the group."""
        if self._building:
            return super().add_param_group(param_group)
        inner = self._inners[-1]
        if isinstance(param_group, dict):
            _fingerprint.check_no_options_in(param_group, inner.defaults)
        # Its own methods, which this may call, must see the parameters and not proxies.
        self._showing = True
        try:
            inner.add_param_group(param_group)
        finally:
            self._showing = False
        group = inner.param_groups[-1]
        if not set(self._binding.params()).isdisjoint(group["params"]):
            inner.param_groups.pop()
            raise ValueError("gradbuf: a parameter of the new group is in another group already.")
        self.param_groups.append(group)
        self._group_owners.append(inner)

    def _check_group(self, number: int, saved: dict[str, Any]) -> None:
        inner, decoupled = self._group_owners[number], "decoupled_weight_decay"
        ours = self.param_groups[number].get(decoupled)
        if saved.get("weight_decay") and saved.get(decoupled, ours) != ours:
            raise ValueError(
                f"gradbuf: the saved state has {decoupled}={saved[decoupled]}, so it is not this "
                f"{type(inner).__name__}'s."
            )
        optional = (*_fingerprint.IMPLEMENTATION, "maximize", decoupled)
        required = (key for key in inner.defaults if key not in optional)
        _state.check_keys("the saved state", saved, required, type(inner).__name__)

    def _in_own_dtypes(self, state: State) -> State:
        """gradbuf's AdamW may have saved bf16 moments. Other packages keep such ones by choice."""
        return state if self._has_foreign_state() else _moments.in_dtype(state, torch.float32)

    def _has_foreign_state(self) -> bool:
        return not all(type(inner).__module__.startswith("torch.") for inner in self._inners)

    def _shared_state(self) -> list[State]:
        states = (inner.state.items() for inner in self._inners)
        return [{key: value for key, value in s if not torch.is_tensor(key)} for s in states]

    def _restore_shared_state(self, states: list[State]) -> None:
        # torch's tools for state drop empty containers, or leave None in their place.
        padded = itertools.chain(states, itertools.repeat(None))
        for inner, state in zip(self._inners, padded, strict=False):
            for key in [key for key in inner.state if not torch.is_tensor(key)]:
                del inner.state[key]
            inner.state.update(state or {})

    def _check_state(self, name: str, state: State, shape: tuple[int, ...]) -> None:
        known = not self._has_foreign_state()
        tensors = {key: value for key, value in state.items() if value is not None}
        _state.check_shapes(name, tensors, _PER_ELEMENT if known else [_state.MASTER], shape)

    @_torch.disable_dynamo
    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, *, tokens: Tokens = None
    ) -> tuple[bool, float | None, int | None]:
        """Returns (True, the norm, the number of zeros), or (False, None, None) if it skipped.

        The gradients are unscaled and clipped in place. On a GPU the host waits for the norm.
        """
        for inner in self._inners:
            pairs = zip(self.param_groups, self._group_owners, strict=True)
            ours = [id(group) for group, owner in pairs if owner is inner]
            if list(map(id, inner.param_groups)) != ours:
                raise RuntimeError(
                    "gradbuf: add groups through the MixedPrecisionOptimizer, not "
                    f"the {type(inner).__name__} inside it."
                )
        if closure is not None:
            with torch.enable_grad():
                closure()
        decision = self._step(tokens)
        if not decision.read(Outcome.PROCEED):
            self._gradients.skips.report()
            return False, None, None
        return True, decision.read(Outcome.NORM), round(decision.read(Outcome.ZEROS))

    def _prepare(self, everything: bool = False) -> Work:
        work = super()._prepare(everything)
        for local in work.local_params:
            if local.holder is not None and not local.elsewhere:
                _whole_state.check_is_here(f"'{local.name}'", self.state.get(local.param, {}))
        return work

    def _note_holders(self) -> None:
        """Call it on all ranks before any of them makes state."""
        for local in self._binding.local_params.values() if self._gradients.sharded else ():
            if local.elsewhere:
                self.state[local.param] = _whole_state.note_of(local)

    def _update(self, work: Work, decide: Decide) -> None:
        decision = decide(None)
        if not decision.read(Outcome.PROCEED):
            return
        if (factor := decision.read(Outcome.FACTOR)) != 1:
            self._gradients.multiply(factor)
        self._note_holders()
        proxies, narrow = [], []
        for local in work.local_params:
            if local.elsewhere:
                proxies.append(self._idle_proxy(local))
                continue
            master, weight = _state.master_of(local, self.state[local.param]), local.weight
            master = (weight if master is None else master).detach()
            # Through `.data`, the optimizer's writes do not look like a layer's.
            proxies.append(self._proxy(local.param, master, local.grad.data))
            if weight.dtype != master.dtype:
                narrow.append((master, weight, _state.dense_weight(weight, master)))
        kernel = work.local_params[0].engine.grad_kernel.kernel
        # A weight that is not its master's cast has been loaded or edited since the last step.
        kernel.run([(master, dense, Op.MERGE.value, 1) for master, _, dense in narrow])
        self._stepping = True
        try:
            with contextlib.ExitStack() as stack:
                for inner in self._inners:
                    stack.enter_context(_inner.overrides_carried(inner, proxies))
                stack.enter_context(self._show_masters(proxies))
                for inner in self._inners:
                    inner.step()
        finally:
            self._stepping = False
        kernel.run([(master, dense, Op.CAST.value, 1) for master, _, dense in narrow])
        for _, weight, dense in narrow:
            if dense is not weight:
                weight.copy_(dense)

    def _proxy(
        self, param: torch.Tensor, master: torch.Tensor, grad: torch.Tensor | None
    ) -> MasterProxy:
        proxy = self._proxy_tensors.get(param)
        if proxy is None or proxy.device != master.device or proxy.dtype != master.dtype:
            proxy = self._proxy_tensors[param] = master.new_empty(0)
        return MasterProxy(param, proxy, master, grad)

    def _idle_proxy(self, local: LocalParam) -> MasterProxy:
        """For a parameter that another rank updates. It is empty, and has no gradient or state."""
        proxy = self._proxy(local.param, local.weight.detach().float(), None)
        proxy.idle = True
        return proxy

    @contextlib.contextmanager
    def _show_masters(self, proxies: list[MasterProxy]) -> Iterator[None]:
        """Shows the optimizers masters in place of the parameters, and the state, for one call.

        At all other times their groups have the model's parameters, so that zero_grad() and a
        framework's search for gradients work on either optimizer.
        """
        by_param = {proxy.param: proxy for proxy in proxies}
        groups = list(zip(self.param_groups, self._group_owners, strict=True))
        originals = [group["params"] for group in self.param_groups]
        shown = [(by_param[p], inner) for g, inner in groups for p in g["params"] if p in by_param]
        for proxy, inner in shown:
            proxy.begin()
            state = {} if proxy.idle else self.state.get(proxy.param, {})
            inner.state[proxy.tensor] = {k: v for k, v in state.items() if k != _state.MASTER}
        for group in self.param_groups:
            group["params"] = [by_param[p].tensor if p in by_param else p for p in group["params"]]
        self._showing = True
        try:
            yield
        finally:
            self._showing = False
            _inner.end_proxies(proxies, self._inners)
            for (group, _), params in zip(groups, originals, strict=True):
                group["params"] = params
            for proxy, inner in shown:
                returned = inner.state.pop(proxy.tensor, {})
                if not proxy.idle and (returned or proxy.param in self.state):
                    state = self.state[proxy.param]
                    for key in state.keys() - returned.keys() - {_state.MASTER}:
                        del state[key]
                    state.update(returned)

    @contextlib.contextmanager
    def _show_to_method(self, name: str) -> Iterator[None]:
        """With shard=True it is collective if the method may write to another rank's weights."""
        if self._showing:
            yield
            return
        self._binding.restore_state()
        grad_enabled = torch.is_grad_enabled()
        # No step could update a master that was made in inference mode.
        with torch.inference_mode(False), torch.no_grad():
            local_params = {}
            if self._gradients.sharded:
                self._gradients.bind()
                work = self._prepare(everything=True)
                local_params = dict(zip(work.params, work.local_params, strict=True))
            params = (p for p in self._binding.params() if p.requires_grad or self.state.get(p))
            proxies = [self._proxy_for_method(param, local_params.get(param)) for param in params]
            writes = _inner.Writes()
            try:
                with self._show_masters(proxies), torch.set_grad_enabled(grad_enabled), writes:
                    yield
            finally:
                for proxy in proxies:
                    proxy.pass_on_attributes()
                active = (proxy for proxy in proxies if not proxy.idle)
                written = [p for p in active if p.replaced or writes.touched(p.master)]
                self._publish(written, local_params, f"call the optimizer's {name}()")

    def _publish(
        self, written: list[MasterProxy], local_params: dict[torch.Tensor, LocalParam], call: str
    ) -> None:
        """Brings the masters' values to the weights of all ranks."""
        for proxy in written:
            param = proxy.param
            if param.dtype in _NARROW:
                self.state[param][_state.MASTER] = proxy.master
                local = local_params.get(param)
                (local_of(param) if local is None else local.weight).copy_(proxy.master)
        torch.autograd.graph.increment_version([proxy.param for proxy in written])
        changed = [local_params[p.param] for p in written if p.param in local_params]
        # A rank that holds no part of a tensor cannot see whether the method writes to it.
        unseen = [local for local in local_params.values() if local.holder is not None]
        if changed or unseen:
            meetings = self._meet(call, sharded=False)
            if any(
                [rendezvous.first_problem(call if changed else None) for rendezvous, _ in meetings]
            ):
                self._note_holders()
                torch.autograd.graph.increment_version([local.param for local in unseen])
                with self._binding.on_device():
                    self._gather(changed + unseen)

    def _proxy_for_method(self, param: torch.Tensor, local: LocalParam | None) -> MasterProxy:
        """Needs no gradient buffer, which may be released, and no wrapper yet."""
        if local is not None and local.elsewhere:
            return self._idle_proxy(local)
        state = self.state.get(param, {})
        if local is None:
            _whole_state.check_is_here("a parameter that is not wrapped", state)
            _state.check_shard("a parameter that is not wrapped", self._held_of(param), None)
        master = weight = (local_of(param) if local is None else local.weight).detach()
        if weight.dtype in _NARROW and _state.MASTER in state:
            master = state[_state.MASTER].copy_(_state.merged(state[_state.MASTER], weight))
        elif weight.dtype in _NARROW:
            master = master.float()
        grad = local_of(param.grad) if param.grad is None or local is None else local.grad
        return self._proxy(param, master, None if grad is None else grad.data.to(master))
