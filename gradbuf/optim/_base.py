"""What gradbuf's optimizers share: everything in a step but the update itself."""

from __future__ import annotations

import abc
import contextlib
import itertools
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gradbuf import _devices
from gradbuf._comm import stall
from gradbuf._ddp import arguments
from gradbuf._engine.engine import Engine, all_optimizers, finish
from gradbuf.kernels import step_kernels
from gradbuf.optim import _decision, _fingerprint, _model_parts, _reshard, _scalings
from gradbuf.optim._binding import Binding, EngineCounts, LocalParam
from gradbuf.optim._decision import StepDecision, Tokens
from gradbuf.optim._scaler import LossScale, Scaler, check_positive
from gradbuf.optim._skips import Skips
from gradbuf.optim._stored import StoredOptimizer

_numbers = itertools.count()
_STEP = "optimizer.step()"

Work = list[tuple[int, LocalParam]]
"""The pieces to update, each with the number of its group."""


@dataclass(frozen=True)
class Options:
    loss_scale: LossScale
    unused_as_zero: bool
    shard: bool
    overlap_gather: bool

    def __post_init__(self) -> None:
        for name in ("unused_as_zero", "shard", "overlap_gather"):
            vars(self)[name] = arguments.as_flag(name, vars(self)[name])


@dataclass
class Requests:
    """What a scaler or a host has done to this step's gradients, or has left for the step to do."""

    scale: torch.Tensor | None = None
    """A host's loss scale."""
    max_norm: float | None = None
    unscaled: bool = False
    since: list[EngineCounts] | None = None
    """The wrappers' counts when `max_norm` or `unscaled` was set. Both are of those gradients."""


class MainGradOptimizer(StoredOptimizer, abc.ABC):
    def _configure(self, max_grad_norm: float | None, options: Options) -> None:
        """Not collective. _set_up() follows."""
        if options.overlap_gather and not options.shard:
            raise ValueError("gradbuf: overlap_gather needs shard=True.")
        self.max_grad_norm = max_grad_norm
        self.scaler = Scaler(options.loss_scale)
        self._options = options
        self._held = {}
        for number, group in enumerate(self.param_groups):
            _fingerprint.check_no_options_in(group, self._defaults_of(number))

    def _set_up(self) -> None:
        self._start(skipped_steps=0)
        self._binding.find(self._params(), just_built=True)
        self._binding.bind()

    def _start(self, skipped_steps: int) -> None:
        """Makes what a copy of the optimizer does not take along."""
        self._binding = Binding(self, self._options.shard)
        all_optimizers[next(_numbers)] = self
        self._last: StepDecision | None = None
        self._requests = Requests()
        self.scaler._optimizer = weakref.ref(self)
        self._restart_skips(skipped_steps)

    def _describe_kind(self) -> str:
        return type(self).__name__

    def _describe_options(self) -> list[str]:
        options = vars(self._options) | {"max_grad_norm": self.max_grad_norm}
        options |= {"clipping": self._requests.max_norm}
        return [self._describe_kind(), *(f"{name}={value}" for name, value in options.items())]

    def _meet(self, engine: Engine, params: list[torch.Tensor]) -> None:
        """Collective. The engine is new to this optimizer, and has these of its parameters."""
        if self._options.shard and (sharded := [param for param in params if param in self._held]):
            with self._on_device():
                _reshard.reshard(engine, sharded, self.state, self._held)

    def _restart_skips(self, total: int) -> None:
        self._skips = Skips(total)
        if self.scaler._is_dynamic:
            self._skips.expect_overflows()

    @property
    def max_grad_norm(self) -> float | None:
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        if value is not None:
            check_positive("max_grad_norm", value)
        self._max_grad_norm = value if value is None else float(value)

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The last step's global norm: unscaled, normalised by tokens, and not yet clipped."""
        return None if self._last is None else self._last.norm

    @property
    def step_skipped(self) -> bool:
        """Whether the last step changed nothing. On a GPU, waits for it."""
        return self._last is not None and not self._last.proceed

    @property
    def skipped_steps(self) -> int:
        """How many steps had non-finite gradients. On a GPU, waits for the last."""
        return self._skips.total

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        return self.scaler.scale(loss)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._requests = Requests()
        for engine in self._binding.engines:
            engine.end_aborted_step()

    @abc.abstractmethod
    def _update(self, work: Work, decision: StepDecision) -> None:
        """Changes the pieces' weights and state if the verdict says so."""

    def _finish_sync(self, call: str) -> tuple[bool, bool]:
        """Returns whether the step was aborted, and whether a rank has joined."""
        binding = self._binding
        binding.find(self._params())
        binding.check_all_wrapped()
        joined = False
        if not self._meets_abort():
            for engine in binding.engines:
                engine.reducer.sync_next_backward |= engine.steps.owes_sync(self)
            with stall.during(call):
                joined = finish(binding.engines)
        aborted = self._meets_abort()
        if not self._alone(aborted) and binding.bind() and not aborted:
            # A 16-bit `.grad` that stayed would later undo what is now done to `main_grad`.
            for engine in binding.engines:
                engine.comm.sequencer.catch_up_with_grad(engine.reducer)
        self._check_requests()
        return aborted, joined

    def _alone(self, aborted: bool) -> bool:
        # The rank that aborted need not come here, unless other groups hold part of the model.
        return aborted and not self._binding.widest.settings.position.splits_model

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        with torch.no_grad(), _devices.made_current(self._binding.widest.inventory.device):
            yield

    def _counts(self) -> list[EngineCounts]:
        return [
            EngineCounts(e.reducer.backwards, e.abort.count)
            for e in self._binding.current_engines()
        ]

    def _check_requests(self) -> None:
        """Drops what was asked of gradients that an abort has since dropped."""
        requests = self._requests
        if requests.since is None or requests.since == (now := self._counts()):
            return
        if [seen.aborts for seen in requests.since] == [seen.aborts for seen in now]:
            event = "unscale_(), so the gradients may have two scales"
            raise RuntimeError(
                f"gradbuf: a backward came after {event if requests.unscaled else 'clipping'}. "
                "Unscale and clip after the last backward, and to leave out a step call "
                "optimizer.zero_grad()."
            )
        self._requests = Requests(requests.scale)

    def _unscale_factor(self) -> torch.Tensor:
        device, requests = self._binding.widest.inventory.device, self._requests
        if requests.unscaled:
            return torch.ones((), dtype=torch.float32, device=device)
        scale = self.scaler._scale_on(device) if requests.scale is None else requests.scale
        return scale.to(device).reciprocal()

    def _multiply_gradients(self, factor: torch.Tensor) -> None:
        # Through `.data`, these writes do not look like a layer's.
        local_params = [local for _, local in self._pieces_to_update()]
        grads = [local.grad.data for local in local_params]
        # After create_graph=True `.grad` is a copy, from which the next sync would start.
        copies = (local.param.grad for local in local_params)
        grads += [grad.data for grad in copies if grad is not None and grad.requires_grad]
        if grads:
            torch._foreach_mul_(grads, factor)

    def _has_gradients(self) -> bool:
        return any(param.grad is not None for param in self._params())

    def _unscale_now(self) -> None:
        """Collective. Finishes the sync, and leaves the true gradients in the buffer."""
        self._check_scale()
        aborted, _ = self._finish_sync("unscale_(), or clip, as the others did")
        requests = self._requests
        scaled = self.scaler.is_enabled() or requests.scale is not None
        if scaled and not (aborted or requests.unscaled) and self._has_gradients():
            with self._on_device():
                self._multiply_gradients(self._unscale_factor())
            requests.unscaled, requests.since = True, self._counts()

    def _norm_now(self) -> torch.Tensor:
        """Collective. Finishes the sync, and returns the norm that the step will find."""
        call = "clip_grad_norm_() as the others did"
        self._check_scale()
        aborted, joined = self._finish_sync(call)
        with self._on_device(), stall.during(call):
            work = [] if aborted else list(self._pieces_to_update())
            return self._judge(work, None, aborted, joined).norm

    def _clip_now(self, max_norm: float) -> torch.Tensor:
        """Collective. Returns the norm before clipping."""
        norm = self._norm_now()
        if max_norm != math.inf:
            with self._on_device():
                self._multiply_gradients((max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def _clip_in_step(self, max_norm: float) -> None:
        self._check_requests()
        requests, now = self._requests, self._counts()
        if requests.max_norm is not None:
            max_norm = min(max_norm, requests.max_norm)
        if not self._meets_abort():
            requests.max_norm, requests.since = max_norm, now

    def _catch_up_with_clipping(self) -> None:
        """Collective. Whatever next reads or edits the gradients must find them clipped."""
        self._check_requests()
        if (max_norm := self._requests.max_norm) is not None:
            self._clip_now(max_norm)
            self._requests.max_norm = None
            if not self._requests.unscaled:
                self._requests.since = None

    def _judge(
        self, work: Work, tokens: Tokens, aborted: bool, joined: bool, refused: bool = False
    ) -> StepDecision:
        engine, unscale = self._binding.widest, self._unscale_factor()
        kernels = step_kernels.select(engine.inventory.device)
        local_params = [local for _, local in work]
        message = _decision.measure(
            local_params, kernels, engine, unscale, tokens, aborted, refused
        )
        if engine.settings.position.splits_model:
            message = torch.cat([message, self._part().message(engine)])
        if joined:
            # Joined ranks answer syncs only. Unsharded, every rank's share is the same.
            message *= engine.comm.world
        elif not self._alone(aborted):
            _decision.share(message, engine)
        limits = [n for n in (self.max_grad_norm, self._requests.max_norm) if n is not None]
        return _decision.decide(message, engine, unscale, min(limits, default=None))

    def _part(self) -> _model_parts.ModelPart:
        engines = self._binding.engines
        return _model_parts.ModelPart(
            loss_scale=repr(self.scaler._setting),
            settings=self._binding.settings_without_names(),
            needs_scaling=self.scaler.is_enabled() and any(map(self._had_backward, engines)),
            scales=any(_scalings.ever_scaled(self.scaler, engine) for engine in engines),
        )

    def _objection(self, tokens: Tokens) -> Exception | None:
        try:
            _decision.check_tokens(tokens)
            for number, group in enumerate(self.param_groups):
                _fingerprint.check_no_options_in(group, self._defaults_of(number))
            self._check_scale()
        except (ValueError, RuntimeError) as error:
            return error
        return None

    def _finish_and_compare(self, tokens: Tokens) -> tuple[bool, bool, Exception | None]:
        """_finish_sync(), and why this rank refuses the step, if it does."""
        binding, refusal = self._binding, self._objection(tokens)
        cause = str(refusal).removeprefix("gradbuf: ").rstrip(".")
        extra = "no error" if refusal is None else f"an error: {cause}"
        dense = [engine for engine in binding.current_engines() if not engine.settings.experts]
        for engine in dense:
            engine.reducer.step_terms = binding.step_terms(engine, extra)
            engine.reducer.step_terms_differ = False
        try:
            aborted, joined = self._finish_sync(_STEP)
        finally:
            for engine in dense:
                engine.reducer.step_terms = 0
        for engine in () if aborted else dense:
            if engine.reducer.step_terms_differ:
                fingerprint = binding.step_facts(engine, extra)
                difference = (
                    None
                    if joined
                    else _fingerprint.first_difference(engine, fingerprint, f"call {_STEP}")
                )
                refusal = refusal or RuntimeError(
                    "gradbuf: the ranks would step differently, so none has: "
                    f"{difference or 'the settings of their optimizers differ'}."
                )
        if tokens is not None and (joined or binding.widest.joining):
            raise RuntimeError(
                "gradbuf: tokens= is not possible under join(). Let a rank without data call "
                "optimizer.step(tokens=0) with no backward."
            )
        return aborted, joined, refusal

    def _step(self, tokens: Tokens) -> StepDecision:
        binding = self._binding
        aborted, joined, refusal = self._finish_and_compare(tokens)
        with self._on_device(), stall.during(_STEP):
            if refusal is not None:
                # The ranks with other parts of the model learn of it here.
                self._judge([], None, aborted, joined, refused=True)
                raise refusal
            work = [] if aborted else self._prepare()
            decision = self._last = self._judge(work, tokens, aborted, joined)
            if decision.refused.is_cpu and decision.refused:
                raise _decision.Refusal(int(decision.refused)).error("this step")
            self._requests = Requests()
            for member in binding.engines:
                member.reducer.count_update()
                member.note_step(self)
                binding.seen[member] = EngineCounts(member.reducer.backwards, member.abort.count)
            local_params = [local for _, local in work]
            if work:
                self._update(work, decision)
                torch.autograd.graph.increment_version([local.param for local in local_params])
            if not aborted:
                self._gather(local_params)
            self.scaler._update(decision.overflowed, decision.proceed)
            self._skips.record(decision)
        self._skips.report()
        return decision

    def _had_backward(self, engine: Engine) -> bool:
        return engine.reducer.backwards != self._binding.seen[engine].backwards

    def _check_scale(self) -> None:
        """Raises if the gradients were seen to have another scale than this optimizer's."""
        for engine in filter(self._had_backward, self._binding.current_engines()):
            _scalings.check(
                self.scaler, engine, self._params(), self._binding.seen[engine].backwards
            )

    def _meets_abort(self) -> bool:
        """True for the first step after an abort, if no backward or sync has come between."""
        return any(
            self._binding.seen[engine].aborts != engine.abort.count
            and engine.abort.passes == engine.reducer.passes
            for engine in self._binding.engines
        )

    def _prepare(self) -> Work:
        for engine in self._binding.engines:
            if engine.weights is not None:
                engine.weights.adopt()
        work = list(self._pieces_to_update())
        for number, local in work if self._held or self._options.shard else ():
            if self._held.get(local.param) is not local.shard:
                self._hold(local, self.param_groups[number])
        return work

    def _pieces_to_update(self) -> Iterator[tuple[int, LocalParam]]:
        local_params, unused_as_zero = self._binding.local_params, self._options.unused_as_zero
        for number, group in enumerate(self.param_groups):
            for param in group["params"]:
                if param.grad is not None or (unused_as_zero and param.requires_grad):
                    if (local := local_params.get(id(param))) is not None:
                        yield number, local

    def _gather(self, updated: list[LocalParam]) -> None:
        for engine in self._binding.engines:
            if engine.weights is not None:
                # Not only the pieces that changed here: a rank may have set a `.grad` to None.
                buckets = {
                    p.bucket for p in self._binding.local_params.values() if p.engine is engine
                }
                changed = {local.slot for local in updated if local.engine is engine}
                engine.weights.gather(buckets, changed, self._options.overlap_gather)

    def __getstate__(self) -> dict[str, Any]:
        kept = ("_max_grad_norm", "scaler", "_options", "_held")
        state = super().__getstate__() | {name: vars(self)[name] for name in kept}
        return state | {"skipped_steps": self.skipped_steps}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        skipped_steps = state.pop("skipped_steps")
        super().__setstate__(state)
        self._start(skipped_steps)
