"""Everything that happens to an optimizer's gradients between backward and the update."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gradbuf import _torch
from gradbuf._comm import stall
from gradbuf._engine import Engine, finish
from gradbuf._errors import cause_of
from gradbuf.optim import _decision, _scalings
from gradbuf.optim._binding import Binding, EngineCounts
from gradbuf.optim._decision import StepDecision, Tokens
from gradbuf.optim._loss_scale import ScaleState
from gradbuf.optim._skips import Skips
from gradbuf.optim._state import LocalParam

STEP = "optimizer.step()"

Work = list[tuple[int, LocalParam]]
"""What a step updates, each with the number of its parameter group."""


class SyncOutcome(NamedTuple):
    aborted: bool
    joined: bool


@dataclass
class _Requests:
    """What a scaler or a framework has done to this step's gradients, or has left to the step."""

    framework_scale: torch.Tensor | None = None
    max_norm: float | None = None
    unscaled: bool = False
    since: list[EngineCounts] | None = None
    """The engines' counts when `max_norm` or `unscaled` was set. A later backward is an error."""


class StepGradients:
    """Finishes, unscales, measures and clips the gradients, for the step, scaler and adapters."""

    def __init__(self, binding: Binding, scale: ScaleState) -> None:
        self.binding = binding
        self.scale = scale
        self.sharded = binding.options.shard
        self.max_grad_norm: float | None = None
        self.skips = Skips(0, scale.dynamic)
        self.last: StepDecision | None = None
        self._requests = _Requests()

    def bind(self) -> bool:
        return self.binding.bind(self._describe_options)

    def _describe_options(self) -> list[str]:
        limits = {"max_grad_norm": self.max_grad_norm, "clipping": self._requests.max_norm}
        options = vars(self.binding.options) | limits
        return [self.binding.kind, *(f"{name}={value}" for name, value in options.items())]

    def present(self) -> bool:
        return any(param.grad is not None for param in self.binding.params())

    def work(self, everything: bool = False) -> Work:
        """With `everything`, also the parameters that a step would leave out."""
        binding, unused_as_zero = self.binding, self.binding.options.unused_as_zero
        return [
            (number, local)
            for number, group in enumerate(binding.optimizer.param_groups)
            for param in group["params"]
            if everything or param.grad is not None or (unused_as_zero and param.requires_grad)
            if (local := binding.local_params.get(id(param))) is not None
        ]

    def multiply(self, factor: torch.Tensor) -> None:
        local_params = [local for _, local in self.work()]
        # Through `.data`, these writes do not look like a layer's.
        grads = [local.grad.data for local in local_params]
        # After create_graph=True `.grad` is a copy, from which the next sync would start.
        copies = (local.param.grad for local in local_params)
        grads += [grad.data for grad in copies if grad is not None and grad.requires_grad]
        if grads:
            _torch.foreach_mul_(grads, factor)

    def start_afresh(self) -> None:
        """After a step or zero_grad(), nothing that was asked of the old gradients holds."""
        self._requests = _Requests()
        for engine in self.binding.engines:
            engine.group.end_aborted_step()

    def follows_abort(self) -> bool:
        """True for the first step after an abort, if no backward or sync has come between."""
        seen = self.binding.seen.items()
        return any(then.aborts != e.group.aborts and e.group.idle_since_abort for e, then in seen)

    def counts(self) -> list[EngineCounts]:
        return list(map(EngineCounts.of, self.binding.find()))

    # Before the step, for the scaler and the adapters.

    @_torch.disable_dynamo
    def scale_for_framework(self, loss: torch.Tensor) -> torch.Tensor:
        engines = self.binding.find()
        _scalings.check_not_scaled_by_user(self.scale, engines)
        loss = self.scale.apply(loss)
        _scalings.record(self.scale, engines, loss, by_user=False)
        return loss

    def use_framework_scale(self, scale: torch.Tensor) -> None:
        """The gradients have this scale, until the next step() or zero_grad()."""
        self._requests.framework_scale = scale
        self.skips.expect_overflows()

    def has_framework_scale(self) -> bool:
        return self._requests.framework_scale is not None

    def unscale(self) -> None:
        """Collective. Finishes the sync, and leaves the true gradients in the buffer."""
        self._check_scale()
        aborted = self._finish_sync("unscale_(), or clip, as the others did").aborted
        requests, scaled = self._requests, self.scale.enabled or self.has_framework_scale()
        if scaled and not (aborted or requests.unscaled) and self.present():
            with self.binding.on_device():
                self.multiply(self._unscale_factor())
            requests.unscaled, requests.since = True, self.counts()

    def norm(self) -> torch.Tensor:
        """Collective. Finishes the sync, and returns the norm that the step will find."""
        call = "clip_grad_norm_() as the others did"
        self._check_scale()
        sync = self._finish_sync(call)
        with self.binding.on_device(), stall.during(call):
            return self._decide([] if sync.aborted else self.work(), None, sync).norm

    def clip(self, max_norm: float) -> torch.Tensor:
        """Collective. Returns the norm before clipping."""
        norm = self.norm()
        if max_norm != math.inf:
            with self.binding.on_device():
                self.multiply(_decision.clip_factor(norm, max_norm))
        return norm

    def defer_clip(self, max_norm: float) -> None:
        """Leaves the clipping to the step, where it costs nothing."""
        self._check_requests()
        requests, now = self._requests, self.counts()
        if requests.max_norm is not None:
            max_norm = min(max_norm, requests.max_norm)
        if not self.follows_abort():
            requests.max_norm, requests.since = max_norm, now

    def apply_deferred_clip(self) -> None:
        """Collective. Whatever next reads or edits the gradients must find them clipped."""
        self._check_requests()
        if (max_norm := self._requests.max_norm) is not None:
            self.clip(max_norm)
            self._requests.max_norm = None
            if not self._requests.unscaled:
                self._requests.since = None

    # The step, in this order.

    def finish_for_step(self, tokens: Tokens) -> SyncOutcome:
        """Collective. Raises on all ranks if one objects to the step, or their settings differ."""
        binding, refusal, options = self.binding, self._objection(tokens), self._describe_options()
        error = "no error" if refusal is None else f"an error: {cause_of(refusal).rstrip('.')}"
        dense = [engine for engine in binding.find() if not engine.settings.experts]
        for engine in dense:
            engine.reducer.step_checksum = binding.step_checksum(engine, error, options)
            engine.reducer.step_checksums_differ = False
        try:
            sync = self._finish_sync(STEP)
        finally:
            for engine in dense:
                engine.reducer.step_checksum = 0
        for engine in () if sync.aborted else dense:
            if engine.reducer.step_checksums_differ:
                difference = None
                if not sync.joined:
                    fingerprint = binding.step_fingerprint(engine, error, options)
                    difference = engine.comm.meet(f"call {STEP}").first_difference(fingerprint)
                refusal = refusal or RuntimeError(
                    "gradbuf: the ranks would step differently, so none has: "
                    f"{difference or 'the settings of their optimizers differ'}."
                )
        if tokens is not None and (sync.joined or binding.widest.joining):
            raise RuntimeError(
                "gradbuf: tokens= is not possible under join(). Let a rank without data call "
                "optimizer.step(tokens=0) with no backward."
            )
        if refusal is not None:
            # The ranks with other parts of the model learn of it here.
            with binding.on_device(), stall.during(STEP):
                self._decide([], None, sync, refused=True)
            raise refusal
        return sync

    def decide_step(self, work: Work, tokens: Tokens, sync: SyncOutcome) -> StepDecision:
        """Collective. From here on, the gradients count as used."""
        decision = self.last = self._decide(work, tokens, sync)
        if decision.refused.is_cpu and decision.refused:
            raise _decision.Refusal(int(decision.refused)).error("this step")
        self.start_afresh()
        self.binding.note_counts()
        for engine in self.binding.engines:
            engine.reducer.count_step()
            engine.steps.note(self.binding.optimizer)
        return decision

    def _finish_sync(self, call: str) -> SyncOutcome:
        binding, joined = self.binding, False
        binding.find()
        binding.check_all_wrapped()
        if not self.follows_abort():
            for engine in binding.engines:
                engine.reducer.sync_next_backward |= engine.steps.owes_sync(binding.optimizer)
            joined = finish(binding.engines, call)
        aborted = self.follows_abort()
        if not self._alone(aborted) and self.bind() and not aborted:
            # A 16-bit `.grad` that stayed would later undo what is now done to `main_grad`.
            for engine in binding.engines:
                engine.comm.sequencer.catch_up_with_grad(engine.reducer)
        self._check_requests()
        return SyncOutcome(aborted, joined)

    def _alone(self, aborted: bool) -> bool:
        """The rank that aborted need not come here, unless other groups hold part of the model."""
        return aborted and not self.binding.widest.settings.position.splits_model

    def _check_requests(self) -> None:
        """Raises if a backward came after unscaling or clipping, unless an abort undid those."""
        requests = self._requests
        if requests.since is None or requests.since == (now := self.counts()):
            return
        if [seen.aborts for seen in requests.since] == [seen.aborts for seen in now]:
            event = "unscale_(), so the gradients may have two scales"
            raise RuntimeError(
                f"gradbuf: a backward came after {event if requests.unscaled else 'clipping'}. "
                "Unscale and clip after the last backward, and to leave out a step call "
                "optimizer.zero_grad()."
            )
        self._requests = _Requests(requests.framework_scale)

    def _had_backward(self, engine: Engine) -> bool:
        return engine.reducer.backwards != self.binding.seen[engine].backwards

    def _check_scale(self) -> None:
        """Raises if the gradients were seen to have another scale than this optimizer's."""
        binding = self.binding
        for engine in filter(self._had_backward, binding.find()):
            _scalings.check(self.scale, engine, binding.params(), binding.seen[engine].backwards)

    def _objection(self, tokens: Tokens) -> Exception | None:
        try:
            _decision.check_tokens(tokens)
            self.binding.check_no_options_in_groups()
            self._check_scale()
        except (ValueError, RuntimeError) as error:
            return error
        return None

    def _unscale_factor(self) -> torch.Tensor:
        device, scale = self.binding.widest.inventory.device, self._requests.framework_scale
        if self._requests.unscaled:
            return torch.ones((), dtype=torch.float32, device=device)
        return (self.scale.on(device) if scale is None else scale).to(device).reciprocal()

    def _decide(
        self, work: Work, tokens: Tokens, sync: SyncOutcome, refused: bool = False
    ) -> StepDecision:
        engine, unscale = self.binding.widest, self._unscale_factor()
        local_params = [local for _, local in work]
        message = _decision.measure(local_params, engine, unscale, tokens, sync.aborted, refused)
        if engine.settings.position.splits_model:
            message = torch.cat([message, self._model_part(engine)])
        if sync.joined:
            # Joined ranks answer syncs only. Unsharded, every rank's message is the same.
            message *= engine.comm.world
        elif not self._alone(sync.aborted):
            _decision.sum_over_model(message, engine)
        limits = [n for n in (self.max_grad_norm, self._requests.max_norm) if n is not None]
        return _decision.decide(message, engine, unscale, min(limits, default=None))

    def _model_part(self, widest: Engine) -> torch.Tensor:
        binding, scale = self.binding, self.scale
        settings = [f"{self.max_grad_norm} {binding.options.unused_as_zero}"]
        settings += binding.settings_without_names()
        needs_scaling = scale.enabled and any(map(self._had_backward, binding.engines))
        has_scaled = any(_scalings.ever_scaled(scale, engine) for engine in binding.engines)
        return _decision.model_part(widest, scale, settings, needs_scaling, has_scaled)
