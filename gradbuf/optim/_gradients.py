"""Everything that happens to an optimizer's gradients between backward and the update."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gradbuf import _devices, _torch
from gradbuf._comm import stall
from gradbuf._engine import Engine, finish
from gradbuf._errors import cause_of
from gradbuf.kernels import step_kernels, uploads
from gradbuf.kernels.decision_reference import AdamSchedule, Evidence, clip_factor
from gradbuf.optim import _decision, _fingerprint, _norms, _scalings
from gradbuf.optim._binding import Binding, EngineCounts
from gradbuf.optim._decision import AdamSettings, StepDecision, Tokens
from gradbuf.optim._loss_scale import ScaleState
from gradbuf.optim._skips import Skips
from gradbuf.optim._work import Work

STEP = "optimizer.step()"
_NO_ERROR = "no error"


class SyncOutcome(NamedTuple):
    aborted: bool
    joined: bool
    refusal: Exception | None = None
    """This rank's, of a step that others have begun. It goes through the motions with them."""


@dataclass
class _Requests:
    """What a scaler or a framework has done to this step's gradients, or has left to the step."""

    framework_scale: torch.Tensor | None = None
    max_norm: float | None = None
    unscaled: bool = False
    since: list[EngineCounts] | None = None
    """The engines' counts when `max_norm` or `unscaled` was set. A later backward is an error."""
    agreed: list[int] | None = None
    """The checksums of the settings, if all ranks had them in the finish that sealed this step."""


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
        self._sealing = False
        self._norms = _norms.ParamNorms(binding)
        # From a step until the optimizer's zero_grad().
        self._stepped = False

    def bind(self) -> bool:
        return self.binding.bind(self._describe_options)

    def _describe_options(self) -> list[str]:
        limits = {"max_grad_norm": self.max_grad_norm, "clipping": self._requests.max_norm}
        options = vars(self.binding.options) | limits
        return [self.binding.kind, *(f"{name}={value}" for name, value in options.items())]

    def present(self) -> bool:
        return any(param.grad is not None for param in self.binding.params())

    def work(self) -> Work:
        return self.binding.work().with_gradients(self.binding.options.unused_as_zero)

    def multiply(self, factor: torch.Tensor | float) -> None:
        local_params = self.work().local_params
        # Through `.data`, these writes do not look like a layer's.
        grads = [local.grad.data for local in local_params]
        # After create_graph=True `.grad` is a copy, from which the next sync would start.
        copies = (local.param.grad for local in local_params)
        grads += [grad.data for grad in copies if grad is not None and grad.requires_grad]
        if grads:
            _torch.foreach_mul_(grads, factor)

    def start_afresh(self) -> None:
        """After a step or zero_grad(), nothing that was asked of the old gradients holds."""
        self._requests, self._stepped = _Requests(), False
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

    @contextlib.contextmanager
    def undisturbed(self, until_step: bool = False) -> Iterator[None]:
        """No code of the user's runs inside, so only the first finish waits for the other ranks.

        `until_step`: none runs between here and step() either. The ranks may differ in that.
        """
        self._sealing, self._requests.agreed, lasts = True, None, False
        try:
            yield
            lasts = until_step and not _torch.has_step_pre_hooks(self.binding.optimizer)
        finally:
            self._sealing = False
            if not lasts:
                self._requests.agreed = None

    def has_framework_scale(self) -> bool:
        return self._requests.framework_scale is not None

    def unscale(self) -> None:
        """Collective. Finishes the sync, and leaves the true gradients in the buffer."""
        self._check_scale()
        aborted = self._finish_sync("unscale_(), or clip, as the others did").aborted
        requests, scaled = self._requests, self.scale.enabled or self.has_framework_scale()
        if scaled and not (aborted or requests.unscaled) and self.present():
            with self.binding.on_device():
                self.multiply(
                    self._scaled_by(self.binding.widest.inventory.device).float().reciprocal()
                )
            requests.unscaled, requests.since = True, self.counts()

    def norm(self) -> torch.Tensor:
        """Collective. Finishes the sync, and returns the norm that the step will find."""
        call = "clip_grad_norm_() as the others did"
        self._check_scale()
        sync = self._finish_sync(call)
        with self.binding.on_device(), stall.during(call):
            return self._decide(Work() if sync.aborted else self.work(), None, sync).norm

    def norms(self) -> dict[torch.Tensor, torch.Tensor]:
        """Collective. Finishes the sync, and returns each parameter's norm."""
        binding, spent = self.binding, self._are_spent()
        self._check_scale()
        self.apply_deferred_clip()
        sync = self._finish_sync(_norms.CALL)
        device = binding.widest.inventory.device
        with binding.on_device(), stall.during(_norms.CALL):
            if self._alone(sync.aborted):
                params = binding.params()
                zeros = torch.zeros(len(params), dtype=torch.float32, device=device)
                return dict(zip(params, zeros.unbind(), strict=True))
            self._check_none_steps(sync)
            scaled_by = self._scaled_by(device)
            _devices.retain_for_current_stream(scaled_by)
            scaled_by = torch.ones_like(scaled_by) if self._requests.unscaled else scaled_by
            norms = self._norms.measure(self.work(), scaled_by, sync.aborted)
        # Only now, since a rank whose parameters were all unused cannot tell, and would wait.
        if spent:
            raise RuntimeError(
                "gradbuf: grad_norms() came after step(), which may have clipped these gradients "
                "or changed the loss scale. Call it between the last backward and step()."
            )
        return norms

    def _are_spent(self) -> bool:
        """Whether there are gradients, and they are as the last step has left them."""
        binding, found = self.binding, []
        for engine in binding.find():
            if not (self._stepped and binding.optimizer in engine.steps.on_present_gradients()):
                return False
            found.append(engine.reducer.grads(binding.slots[engine]))
        return any(g.present for g in found) and not any(g.changed or g.assigned for g in found)

    def _check_none_steps(self, sync: SyncOutcome) -> None:
        """Scripts often log on one rank. The others have then met it in step(), and raise too."""
        dense = () if sync.aborted else self.binding.dense_engines()
        if differing := [engine for engine in dense if engine.reducer.step_checksums_differ]:
            for engine in differing:
                self._first_difference(engine, sync, [f"a call of {_norms.CALL}"])
            refusal = RuntimeError(
                "gradbuf: this rank has called grad_norms(), and others have gone on to step(). "
                "Call it on all ranks, even if only one logs the result."
            )
            self._decide(Work(), None, sync._replace(refusal=refusal))
            raise refusal

    def clip(self, max_norm: float) -> torch.Tensor:
        """Collective. Returns the norm before clipping."""
        norm = self.norm()
        if max_norm != math.inf:
            with self.binding.on_device():
                self.multiply(clip_factor(norm, max_norm))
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
        binding, refusal = self.binding, self._objection(tokens)
        error = _NO_ERROR if refusal is None else f"an error: {cause_of(refusal).rstrip('.')}"
        sync = self._finish_sync(STEP, error)
        dense = binding.dense_engines()
        for engine in () if sync.aborted else dense:
            if engine.reducer.step_checksums_differ:
                fingerprint = binding.step_fingerprint(engine, error, self._describe_options())
                difference = self._first_difference(engine, sync, fingerprint)
                refusal = refusal or RuntimeError(
                    "gradbuf: the ranks would step differently, so none has: "
                    f"{difference or 'the settings of their optimizers differ'}."
                )
        if tokens is not None and (sync.joined or binding.widest.joining):
            raise RuntimeError(
                "gradbuf: tokens= is not possible under join(). Let a rank without data call "
                "optimizer.step(tokens=0) with no backward."
            )
        sync = sync._replace(refusal=refusal)
        if refusal is not None and not any(e.reducer.others_went_ahead for e in dense):
            # The ranks with other parts of the model learn of it here.
            with binding.on_device(), stall.during(STEP):
                self._decide(Work(), None, sync)
            raise refusal
        return sync

    def decide_step(
        self, work: Work, tokens: Tokens, sync: SyncOutcome, adam: AdamSettings | None = None
    ) -> StepDecision:
        """Collective. From here on, the gradients count as used."""
        decision = self.last = self._decide(work, None if sync.refusal else tokens, sync, adam)
        decision.start_download()
        if decision.outcome.is_cpu:
            if sync.refusal is not None:
                raise sync.refusal
            decision.check_not_refused("this step")
        self.scale.update(decision.outcome)
        if sync.refusal is None:
            self.skips.record(decision)
        self.start_afresh()
        self._stepped = True
        self.binding.note_counts()
        for engine in self.binding.engines:
            engine.reducer.count_step()
            engine.steps.note(self.binding.optimizer)
        return decision

    @staticmethod
    def _first_difference(engine: Engine, sync: SyncOutcome, fingerprint: list[str]) -> str | None:
        """For ranks whose checksums differ. They meet unless some cannot come."""
        if sync.joined or engine.reducer.others_went_ahead:
            return None
        return engine.comm.meet(f"call {STEP}").first_difference(fingerprint)

    def _finish_comparing(self, call: str, error: str) -> bool:
        """The ranks also compare their settings, in the step and in a finish that seals it."""
        binding, requests, dense = self.binding, self._requests, self.binding.dense_engines()
        seals = call != STEP and self._sealing and not any(e.joining for e in dense)
        options = self._describe_options()
        compared = dense if seals or call == STEP else []
        checksums = [binding.step_checksum(engine, error, options) for engine in compared]
        if call == _norms.CALL:
            # It differs only from that of a rank that is in step().
            compared, checksums = dense, [_fingerprint.checksum([call])] * len(dense)
        trusts_seal, requests.agreed = requests.agreed == checksums, None
        for engine, checksum in zip(compared, checksums, strict=True):
            engine.reducer.step_checksum = checksum
        try:
            joined = finish(binding.engines, call, trusts_seal, seals)
        finally:
            for engine in compared:
                engine.reducer.step_checksum = 0
        if seals and not any(engine.reducer.step_checksums_differ for engine in dense):
            requests.agreed = checksums
        return joined

    def _finish_sync(self, call: str, error: str = _NO_ERROR) -> SyncOutcome:
        binding, joined = self.binding, False
        for engine in binding.find():
            engine.reducer.step_checksums_differ = engine.reducer.others_went_ahead = False
        binding.check_all_wrapped()
        if not self.follows_abort():
            for engine in binding.engines:
                owes = engine.steps.owes_sync(binding.optimizer, binding.slots[engine])
                engine.reducer.sync_next_backward |= owes
            joined = self._finish_comparing(call, error)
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
            since = binding.seen[engine].backwards
            _scalings.check(self.scale, engine, binding.slots[engine], since)

    def _objection(self, tokens: Tokens) -> Exception | None:
        try:
            _decision.check_tokens(tokens)
            self.binding.check_no_options_in_groups()
            self._check_scale()
            # Here, so that all ranks learn if one has no room for it.
            self.binding.restore_state()
        except (ValueError, RuntimeError) as error:
            return error
        return None

    def _scaled_by(self, device: torch.device) -> torch.Tensor:
        scale = self._requests.framework_scale
        return self.scale.state_on(device)[0] if scale is None else scale.to(device).reshape(())

    def _decide(
        self,
        work: Work,
        tokens: Tokens,
        sync: SyncOutcome,
        adam: AdamSettings | None = None,
    ) -> StepDecision:
        """Reads each gradient once."""
        engine = self.binding.widest
        device, position = engine.inventory.device, engine.settings.position
        blank = _decision.blank_message(engine, tokens, sync.aborted, sync.refusal is not None)
        blank += self._model_part(engine) if position.splits_model else []
        limits = [n for n in (self.max_grad_norm, self._requests.max_norm) if n is not None]
        limit = min(limits, default=math.inf)
        settings = [limit, engine.data_size, position.tensor[1], *self.scale.rules()]
        message, rules, one, groups = uploads.upload_together(
            [blank, settings, [1], adam.groups if adam else []], device
        )
        scaled_by = one[0] if self._requests.unscaled else self._scaled_by(device)

        kernels, (stage, stages) = step_kernels.select(device), position.pipeline
        kernels.total(kernels.norm(work.grads(), work.norm_weights, scaled_by), message, stage)
        if sync.joined:
            # Joined ranks answer syncs only. Unsharded, every rank's message is the same.
            message *= engine.comm.world
        elif not self._alone(sync.aborted):
            _decision.sum_over_model(message, engine)
        history = self.scale.state_on(device), self.skips.counts_on(device)
        for earlier in history:
            _devices.retain_for_current_stream(earlier)
        evidence = Evidence(message, stages, rules, scaled_by, *history)
        schedule = None
        if adam is not None:
            keys = uploads.kept_table(work.keys, len(work), device)
            schedule = AdamSchedule(groups, keys, adam.steps)
        return StepDecision(*kernels.decide(evidence, schedule))

    def _model_part(self, widest: Engine) -> list[int]:
        binding, scale = self.binding, self.scale
        options = binding.options
        settings = [f"{self.max_grad_norm} {options.unused_as_zero} {options.moments_dtype}"]
        settings += binding.settings_without_names()
        needs_scaling = scale.enabled and any(map(self._had_backward, binding.engines))
        has_scaled = any(_scalings.ever_scaled(scale, engine) for engine in binding.engines)
        return _decision.model_part(widest, scale, settings, needs_scaling, has_scaled)
