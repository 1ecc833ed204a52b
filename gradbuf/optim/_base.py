"""What gradbuf's optimizers share: everything in a step but the update itself."""

import abc
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradbuf import _torch
from gradbuf._comm import stall
from gradbuf._engine import registry
from gradbuf._errors import check_positive
from gradbuf.kernels import uploads
from gradbuf.kernels.decision_reference import Outcome
from gradbuf.optim import _dcp
from gradbuf.optim._binding import Binding, Options
from gradbuf.optim._decision import AdamSettings, StepDecision, Tokens
from gradbuf.optim._gradients import STEP, StepGradients
from gradbuf.optim._loss_scale import ScaleState
from gradbuf.optim._offload import Offload
from gradbuf.optim._scaler import Scaler
from gradbuf.optim._skips import Skips
from gradbuf.optim._state import LocalParam
from gradbuf.optim._stored import StoredOptimizer
from gradbuf.optim._work import Work

_numbers = itertools.count()

Decide = Callable[[AdamSettings | None], StepDecision]


class MainGradOptimizer(StoredOptimizer, abc.ABC):
    """A subclass writes _update(), and a step() that calls _step().

    Its constructor calls torch's and then _configure() inside _fingerprint.checking_arguments(),
    and _set_up() after that block.
    """

    scaler: Scaler
    # The inner optimizer of each group, if it wraps others. No default: Lightning's wrappers derive
    # from our class, and would find that in place of the instance's.
    _group_owners: Sequence[torch.optim.Optimizer]

    def _configure(self, max_grad_norm: float | None, options: Options) -> None:
        """Not collective."""
        if options.overlap_gather and not options.shard:
            raise ValueError("gradbuf: overlap_gather needs shard=True.")
        self._assemble(options, ScaleState(options.loss_scale), max_grad_norm)
        self.scaler = Scaler(self._gradients)
        self._binding.check_no_options_in_groups()

    def _assemble(self, options: Options, scale: ScaleState, max_grad_norm: float | None) -> None:
        self._binding = Binding(self, options, vars(self).get("_group_owners", ()))
        self._gradients = StepGradients(self._binding, scale)
        self.max_grad_norm = max_grad_norm
        _dcp.install()

    def _set_up(self) -> None:
        """Collective if the model is wrapped already."""
        registry.optimizers[next(_numbers)] = self
        self._binding.find()
        self._binding.note_counts()
        self._gradients.bind()

    @property
    def max_grad_norm(self) -> float | None:
        return self._gradients.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        if value is not None:
            check_positive("max_grad_norm", value)
        self._gradients.max_grad_norm = value if value is None else float(value)

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The last step's global norm: unscaled, normalised by tokens, and not yet clipped."""
        return None if (last := self._gradients.last) is None else last.norm

    @property
    def step_skipped(self) -> bool:
        """Whether the last step changed nothing. On a GPU, waits for it."""
        return (last := self._gradients.last) is not None and not last.read(Outcome.PROCEED)

    @property
    def skipped_steps(self) -> int:
        """How many steps had non-finite gradients. On a GPU, waits for the last."""
        return self._gradients.skips.total

    @_torch.disable_dynamo
    def grad_norms(self) -> dict[torch.Tensor, torch.Tensor]:
        """Each parameter's gradient norm: reduced, unscaled and whole, as a tensor on the device.

        All ranks call it, after the step's last backward and before step(). It is 0 for a parameter
        without a gradient, and does not include what step() does for max_grad_norm and tokens.
        """
        return self._gradients.norms()

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        return self.scaler.scale(loss)

    @_torch.disable_dynamo
    def offload_state(self) -> None:
        """Moves this rank's state to host memory until the next step. It waits for the device."""
        self._binding.offload_state()
        self._drop_device_tables()

    @_torch.disable_dynamo
    def restore_state(self) -> None:
        """Brings offloaded state back to the device. step() does this by itself."""
        self._binding.restore_state()

    def _drop_device_tables(self) -> None:
        """The next step makes them again."""
        uploads.drop_kept_tables()

    def zero_grad(self, set_to_none: bool = True) -> None:
        # torch reads each `.grad` first, and the reducer cannot reuse one that Python has seen.
        for param in self._binding.params() if set_to_none else ():
            param.grad = None
        super().zero_grad(set_to_none)
        self._gradients.start_afresh()

    @abc.abstractmethod
    def _update(self, work: Work, decide: Decide) -> None:
        """Calls `decide` once, which is collective, and then updates as the decision says."""

    def _step(self, tokens: Tokens) -> StepDecision:
        gradients = self._gradients
        sync = gradients.finish_for_step(tokens)
        with self._binding.on_device(), stall.during(STEP):
            self._binding.offload.hand_to_current_stream(self.state.values())
            work = Work() if sync.aborted else self._prepare()
            if self._binding.offload.active:
                # This rank has refused the step, perhaps for want of room.
                work = Work()
            decide = functools.partial(gradients.decide_step, work, tokens, sync)
            if work:
                self._update(work, decide)
                torch.autograd.graph.increment_version(work.params)
            else:
                decide(None)
            if not sync.aborted:
                self._gather(work.local_params)
        if sync.refusal is not None:
            raise sync.refusal
        gradients.skips.report()
        assert gradients.last is not None
        return gradients.last

    def _prepare(self, everything: bool = False) -> Work:
        """Brings sharded weights and state to where an update expects them."""
        for engine in self._binding.engines:
            if engine.weights is not None:
                engine.weights.adopt()
        work = self._binding.work() if everything else self._gradients.work()
        held = self._binding.held
        for local, number, _ in work if held or self._gradients.sharded else ():
            if held.get(local.param) is not local.shard:
                self._hold(local, self.param_groups[number])
        return work

    def _gather(self, updated: list[LocalParam]) -> None:
        binding = self._binding
        for engine in binding.engines:
            if engine.weights is not None:
                # Not only the buckets that changed here: a rank may have set a `.grad` to None.
                buckets = {p.bucket for p in binding.local_params.values() if p.engine is engine}
                changed = {local.slot for local in updated if local.engine is engine}
                engine.weights.gather(buckets, changed, binding.options.overlap_gather)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_max_grad_norm": self.max_grad_norm,
            "scaler": self.scaler,
            "_options": self._binding.options,
            "_held": self._binding.held,
            "_offload": self._binding.offload,
            "skipped_steps": self.skipped_steps,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        options, held, skipped_steps = map(state.pop, ("_options", "_held", "skipped_steps"))
        max_grad_norm, scale = state.pop("_max_grad_norm"), state["scaler"]._scale  # noqa: SLF001
        offload = state.pop("_offload", None) or Offload()
        super().__setstate__(state)
        self._assemble(options, scale, max_grad_norm)
        self._binding.held, self._gradients.skips = held, Skips(skipped_steps, scale.dynamic)
        self._binding.offload = offload
        self.scaler._gradients = weakref.ref(self._gradients)  # noqa: SLF001
        registry.optimizers[next(_numbers)] = self
