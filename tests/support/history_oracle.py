"""What a history must lead to: one process, plain autograd and torch's optimizers, no gradbuf."""

import functools
import math
import zlib

import torch

from support.histories import OURS, SHAPES, AddGroup, Join, Start, Step, Toggle
from support.moments_oracle import NarrowMoments

EXPERTS = 2
CLIP = 1.5
DYNAMIC = {"initial": 16.0, "growth_interval": 2, "hysteresis": 1}
# So large an eps makes the update follow the gradient's scale, which Adam would hide.
ADAMW = {"lr": 0.25, "eps": 1.0, "weight_decay": 0.1}
ADDED_GROUP = {"lr": 0.125}


def torch_optimizer(kind):
    # The default is foreach on a device alone, and that rounds 16-bit weights at other points.
    if kind.endswith("adamw"):
        return functools.partial(torch.optim.AdamW, **ADAMW, foreach=False)
    return functools.partial(
        torch.optim.SGD, lr=0.03125, momentum=0.5 * (kind in OURS), foreach=False
    )


def _generator(*identity):
    return torch.Generator().manual_seed(zlib.crc32(repr(identity).encode()))


def initial(name, expert):
    generator = _generator(name, expert if name == "expert" else 0)
    return torch.randn(SHAPES[name], generator=generator) / 8


def slope(name, microbatch, ranks):
    """The gradient. Its means over `ranks`, taken twice, are exact in 16 bits."""
    values = torch.randint(-1, 2, SHAPES[name], generator=_generator(name, microbatch.seed))
    values = values.float() * (9 if ranks == 3 else 1)
    if microbatch.overflows:
        values.view(-1)[-1] = math.inf
    return values


class Oracle:
    def __init__(self, history, device):
        self._history = history
        kind = history.events[0].optimizer
        self._ours = kind in OURS
        # Each is the fp32 master, or for a stock optimizer the weight itself.
        self.weights = {}
        for name, dtype in history.dtypes.items():
            for expert in range(EXPERTS if name == "expert" else 1):
                weight = initial(name, expert).to(device, dtype)
                weight = weight.float() if self._ours else weight
                self.weights[name, expert] = weight.requires_grad_(name not in history.frozen)
        names = [name for name in history.dtypes if name not in history.left_out]
        self._optimizer = torch_optimizer(kind)(self._copies(names))
        self.moments = NarrowMoments(self._optimizer, {w: n for (n, _), w in self.weights.items()})
        self._ranks = None
        self.scale = (
            DYNAMIC["initial"] if history.loss_scale == "dynamic" else history.loss_scale or 1
        )
        self._clean_steps = 0
        self.skipped = False
        self.norm = None
        self.norms = {}

    def _copies(self, names):
        return [weight for (name, _), weight in self.weights.items() if name in names]

    def weight(self, name, rank):
        return self.weights[name, rank % EXPERTS if name == "expert" else 0]

    def follow(self, event):
        if isinstance(event, Step):
            return self._step(event)
        if isinstance(event, Toggle):
            for weight in self._copies([event.name]):
                weight.requires_grad_(not weight.requires_grad)
        elif isinstance(event, AddGroup):
            self._optimizer.add_param_group({"params": self._copies([event.name]), **ADDED_GROUP})
        else:
            self._zero(in_place=False)
            if isinstance(event, Start):
                self._ranks = event.ranks
                self.moments.load_as(event.moments)
            for step in event.steps if isinstance(event, Join) else ():
                self._step(step)

    def _zero(self, in_place):
        for weight in self.weights.values():
            weight.grad = weight.grad.zero_() if in_place and weight.grad is not None else None

    def _backward(self, rank, microbatch):
        for name in microbatch.names:
            if (weight := self.weight(name, rank)).requires_grad:
                share = (
                    slope(name, microbatch, self._ranks) / self._ranks * (not microbatch.dropped)
                )
                (weight.float() * share.to(weight.device)).sum().backward()

    def _step(self, step):
        if step.aborted_by is not None:
            self.skipped, self.norm, self.norms = True, None, {}
            return self._zero(in_place=False)
        for rank, microbatches in enumerate(step.by_rank):
            for microbatch in microbatches:
                self._backward(rank, microbatch)
        stepped = [weight for group in self._optimizer.param_groups for weight in group["params"]]
        if step.edit == "clip":
            torch.nn.utils.clip_grad_norm_(stepped, CLIP)
        factor = 0.5 if step.edit == "halve" else 1
        self.norms = {w: w.grad.norm() * factor for w in stepped if w.grad is not None}
        factor *= self._ranks / sum(step.tokens) if step.tokens else 1
        unused = [
            w
            for w in stepped
            if w.grad is None and w.requires_grad and self._history.unused_as_zero
        ]
        for weight in unused:
            weight.grad = torch.zeros_like(weight)
        for weight in stepped:
            weight.grad = None if weight.grad is None else weight.grad * factor
        self.norm = torch.nn.utils.get_total_norm([w.grad for w in stepped if w.grad is not None])
        self.skipped = not self.norm.isfinite()
        if not self.skipped:
            if self._history.max_grad_norm:
                torch.nn.utils.clip_grad_norm_(stepped, self._history.max_grad_norm)
            self._optimizer.step()
            self.moments.after_step()
        self._adjust_scale()
        for weight in unused:
            weight.grad = None
        self._zero(in_place=step.zeroing == "in place")

    def _adjust_scale(self):
        if self._history.loss_scale == "dynamic":
            self._clean_steps = 0 if self.skipped else self._clean_steps + 1
            if self.skipped:
                self.scale = max(self.scale / 2, 1)
            elif self._clean_steps == DYNAMIC["growth_interval"]:
                self.scale, self._clean_steps = self.scale * 2, 0
