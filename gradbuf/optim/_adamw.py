"""AdamW on `main_grad` and fp32 masters, in one kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from gradbuf import _C, _torch
from gradbuf._errors import as_flag
from gradbuf._torch.dtensors import local_of
from gradbuf.kernels import step_kernels, uploads
from gradbuf.kernels.decision_reference import Outcome
from gradbuf.kernels.rounding_reference import Rounding
from gradbuf.kernels.step_reference import AdamColumns, AdamRow
from gradbuf.optim import _fingerprint, _moments, _state
from gradbuf.optim._base import Decide, MainGradOptimizer
from gradbuf.optim._binding import Options
from gradbuf.optim._dcp.targets import Target
from gradbuf.optim._decision import AdamSettings, Tokens
from gradbuf.optim._loss_scale import LossScale, ScaleState
from gradbuf.optim._state import LocalParam, State
from gradbuf.optim._step_counts import StepCounts
from gradbuf.optim._work import Work


def _settings_of(group: dict[str, Any]) -> list[Any]:
    sign = -1.0 if group.get("maximize") else 1.0
    beta1, beta2 = group["betas"]
    return [group["lr"], beta1, beta2, group["eps"], group["weight_decay"], sign]


def _check_settings(group: dict[str, Any]) -> None:
    as_flag("maximize", group.get("maximize"))
    if group.get("amsgrad"):
        raise ValueError(
            "gradbuf: AdamW has no amsgrad. Use MixedPrecisionOptimizer(torch.optim.AdamW(...))."
        )
    if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
        raise ValueError("gradbuf: this is the state of Adam with an L2 penalty, not of AdamW.")
    for name in ("lr", "eps", "weight_decay"):
        if not 0 <= group[name] < float("inf"):
            raise ValueError(f"gradbuf: {name} must be zero or more, not {group[name]!r}.")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"gradbuf: betas must be two numbers in [0, 1), not {group['betas']!r}.")


class AdamW(MainGradOptimizer):
    """torch's AdamW for a model that gradbuf wraps. All ranks build it and step it together.

    Args:
        max_grad_norm: clips the gradients' global norm.
        loss_scale: a number, "dynamic" or a DynamicLossScale. Pass the loss through scale_loss().
        unused_as_zero: a parameter that no rank used decays and moves as with a zero gradient.
        shard: each rank keeps and updates a shard of the state.
        overlap_gather: with `shard`, the next forward waits for each bucket as it needs it.
        moments_dtype: torch.bfloat16 halves the moments' memory, and rounds them stochastically.
        foreach, fused: accepted for torch's sake, and without effect.
    """

    _rounding_keys: _moments.RoundingKeys | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        loss_scale: LossScale = None,
        unused_as_zero: bool = False,
        shard: bool = False,
        overlap_gather: bool = False,
        moments_dtype: torch.dtype = torch.float32,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            # torch's Adam takes a saved group without this for one with an L2 penalty.
            "decoupled_weight_decay": True,
        }
        listed: Any = params if torch.is_tensor(params) else list(params)
        with _fingerprint.checking_arguments(listed):
            super().__init__(listed, defaults)
            _moments.check_dtype(moments_dtype)
            options = Options(
                loss_scale, unused_as_zero, shard, overlap_gather, moments_dtype=moments_dtype
            )
            self._configure(max_grad_norm, options)
        self._set_up()

    def _assemble(self, options: Options, scale: ScaleState, max_grad_norm: float | None) -> None:
        super()._assemble(options, scale, max_grad_norm)
        self._counts = StepCounts()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            _check_settings(self.defaults | param_group)
            _fingerprint.check_no_options_in(param_group, self.defaults)
        super().add_param_group(param_group)

    def _check_group(self, number: int, saved: dict[str, Any]) -> None:
        _state.check_keys("the saved state", saved, ("lr", "betas", "eps", "weight_decay"), "AdamW")
        _check_settings(saved)

    def _check_state(self, name: str, state: State, shape: tuple[int, ...]) -> None:
        if set(state) != {_state.MASTER}:
            _state.check_keys(f"the state of {name}", state, ("step", *_moments.NAMES), "AdamW")
        _state.check_shapes(name, state, (*_moments.NAMES, _state.MASTER), shape)

    def _in_own_dtypes(self, state: State) -> State:
        return _moments.in_dtype(state, self._binding.options.moments_dtype)

    def _initial_state(self, param: torch.Tensor, target: Target) -> State:
        dtype = self._binding.options.moments_dtype
        state = dict(target.empty_entry(name, dtype) for name in _moments.NAMES)
        for moment in state.values():
            local_of(moment).zero_()
        # A DTensor's whole master would need a collective. A step makes one that is missing.
        weight = local_of(param).detach()
        if param.dtype is not torch.float32 and weight.shape == local_of(target.param).shape:
            key, state[key] = target.empty_entry(_state.MASTER, torch.float32)
            local_of(state[key]).copy_(target.shard.cut(weight) if target.shard else weight)
        return {"step": torch.zeros((), dtype=torch.float32, device="cpu")} | state

    def _counters_on_device(self, group: dict[str, Any]) -> bool:
        return True

    @_torch.disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None, *, tokens: Tokens = None) -> Any:
        """Finishes the sync, then updates unless a gradient is not finite. Returns closure().

        Args:
            tokens: this rank's count, if its loss was a sum over tokens. The gradients are then
                divided by the count of all ranks.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._step(tokens)
        return loss

    def _update(self, work: Work, decide: Decide) -> None:
        states, weights = _C.values_at(self.state, work.params), work.weights()
        masters = _C.entries(states, _state.MASTER, weights)
        moments = (_C.entries(states, key, None) for key in _moments.NAMES)
        columns = AdamColumns(work.grads(), weights, masters, *moments)
        device, dtype = columns.grads[0].device, self._binding.options.moments_dtype
        exact = dtype is torch.float32
        kernels = (step_kernels.select if exact else step_kernels.select_for_bf16_moments)(device)
        copied = []
        if (update := kernels.plan_adamw(columns, dtype)) is None:
            for index in _C.unfit_adam_rows(columns, dtype):
                row = self._fit_row(work.local_params[index], states[index])
                if row.weight is not weights[index]:
                    copied.append((weights[index], row.weight))
                for column, tensor in zip(columns, row, strict=True):
                    column[index] = tensor
            update = kernels.plan_adamw(columns, dtype)
        steps = self._counts.adopt(self._binding, work, states, device)

        settings = [value for group in self.param_groups for value in _settings_of(group)]
        decision = decide(AdamSettings(settings, steps))
        assert update is not None and decision.coefficients is not None
        rounding = None if exact else self._rounding(work, steps)
        update(decision.coefficients, decision.outcome[Outcome.PROCEED], rounding)
        # The decision is kept, for its norm.
        decision.coefficients = None
        for weight, dense in copied:
            weight.copy_(dense)

    def _drop_device_tables(self) -> None:
        super()._drop_device_tables()
        self._counts = StepCounts()

    def _rounding(self, work: Work, steps: torch.Tensor) -> Rounding:
        if self._rounding_keys is None or self._rounding_keys.work is not work:
            self._rounding_keys = _moments.RoundingKeys.of(work)
        keys = uploads.kept_table(self._rounding_keys.cells, len(work), steps.device)
        return Rounding(keys, steps)

    def _fit_row(self, local: LocalParam, state: dict[str, Any]) -> AdamRow:
        """Makes state that is missing, and converts what was loaded, moved or left behind."""
        master = _state.master_of(local, state)
        grad, weight = local.grad, _state.dense_weight(local.weight, local.grad)
        dtype = self._binding.options.moments_dtype
        for key in _moments.NAMES:
            if not _state.fits(state.get(key), grad, dtype):
                zeros = grad.new_zeros((), dtype=dtype).expand(grad.shape)
                moment = _moments.cast(state.get(key, zeros), dtype)
                state[key] = _state.laid_out(moment, local, key, dtype)
        master = weight if master is None else master
        return AdamRow(grad, weight, master, state["exp_avg"], state["exp_avg_sq"])
