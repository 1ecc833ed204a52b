"""Random histories of a training run: what happens in one, and how it is drawn from a seed."""

import dataclasses
import random
from dataclasses import dataclass

import torch

SHAPES = {"a": (300,), "b": (3, 50), "c": (), "d": (130,), "e": (7, 9), "expert": (200,)}
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
OURS = ("adamw", "mixed adamw", "mixed sgd")
STOCK = ("stock sgd", "stock adamw")


@dataclass(frozen=True)
class Wrapping:
    bucket_mb: float
    wire: torch.dtype
    comm_hook: bool


@dataclass(frozen=True)
class Start:
    """Builds the model, the wrapper and the optimizer. After the first, from a checkpoint."""

    ranks: int
    wrapping: Wrapping
    optimizer: str
    shard: bool
    overlap: bool
    order: tuple  # of "wrap", "build" and "load"
    moments: torch.dtype = torch.float32
    shard_grads: bool = False  # for its later wrappings too, which then have no comm hook
    whole_tensors: bool = False


@dataclass(frozen=True)
class Microbatch:
    names: tuple
    seed: int
    sync: bool = False
    overflows: bool = False
    dropped: bool = False  # the rank zeroes its gradients after it


@dataclass(frozen=True)
class Step:
    by_rank: tuple  # of tuples of microbatches
    finish: bool = False
    assigns: bool = False  # torch.autograd.grad() and `.grad +=`, in place of backward()
    aborted_by: int | None = None
    edit: str | None = None  # "unscale", "halve" or "clip"
    tokens: tuple | None = None
    zeroing: str = "none"
    asks_norms: bool = False  # grad_norms(), just before the step


@dataclass(frozen=True)
class Join:
    steps: tuple  # a rank has joined from the first in which it has no microbatch


@dataclass(frozen=True)
class Toggle:
    name: str


@dataclass(frozen=True)
class AddGroup:
    name: str


@dataclass(frozen=True)
class WrapAgain:
    wrapping: Wrapping


@dataclass(frozen=True)
class Release:
    pass


@dataclass(frozen=True)
class History:
    world: int
    dtypes: dict  # by the names of the parameters
    frozen: frozenset
    direct: frozenset
    left_out: frozenset  # of the optimizer, at first
    loss_scale: object
    max_grad_norm: float | None
    unused_as_zero: bool
    events: tuple = ()

    @property
    def has_experts(self):
        return "expert" in self.dtypes


class _Draw(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def some(self, names, probability):
        return [name for name in names if self.chance(probability)]

    def wrapping(self):
        wire = self.choice([torch.float32, *DTYPES])
        hook = wire == torch.float32 and self.chance(0.25)
        return Wrapping(self.choice([0.0001, 0.002, 1]), wire, hook)

    def start(self, history, optimizers):
        sizes = (
            range(2, history.world + 1, 2) if history.has_experts else range(1, history.world + 1)
        )
        optimizer = self.choice(optimizers)
        shard = optimizer in OURS and self.chance(0.45)
        orders = [("wrap", "build", "load"), ("build", "wrap", "load")]
        orders += [] if history.has_experts else [("build", "load", "wrap")]
        ranks = self.choice([*sizes, history.world, history.world])
        overlap = shard and self.chance(0.4)
        narrow = optimizer == "adamw" and self.chance(0.6)
        moments = torch.bfloat16 if narrow else torch.float32
        modes = {
            "shard_grads": shard and not history.direct and self.chance(0.5),
            "whole_tensors": shard and optimizer != "adamw" and self.chance(0.5),
        }
        wrapping, order = self.wrapping(), self.choice(orders)
        return Start(ranks, wrapping, optimizer, shard, overlap, order, moments, **modes)

    def microbatch(self, history, **fields):
        # "a" never freezes, so that the wrapper always has something to sync.
        names = self.some(history.dtypes, 0.6)
        names += ["a"] if fields.pop("with_a", False) and "a" not in names else []
        return Microbatch(tuple(names), self.randrange(2**30), **fields)

    def microbatches(self, history, syncs):
        return [self.microbatch(history, sync=sync) for sync in syncs]

    def step(self, history, start):
        step = self._step(history, start)
        return dataclasses.replace(step, asks_norms=start.optimizer in OURS and self.chance(0.3))

    def _step(self, history, start):
        """It has at most three microbatches and two syncs, which keeps every sum exact."""
        ours, ranks = start.optimizer in OURS, range(start.ranks)
        zeroing = self.choice(["none", "none", "in place", "buffer"])
        if zeroing == "in place" and not ours and "expert" in history.left_out:
            # With no step on the expert that may be an edit of the mean, so assigning would raise.
            zeroing = "none"
        shape = self.choice(["even"] * 5 + ["uneven"] * 3 + ["abort", "assign"])
        if shape == "assign":
            own = [[self.microbatch(history, with_a=True) for _ in range(2)] for _ in ranks]
            return Step(tuple(map(tuple, own)), assigns=True, zeroing=zeroing)
        if shape == "uneven":
            patterns = [(), (False,), (True,), (False, True), (True, False), (False, True, False)]
            own = [self.microbatches(history, self.choice(patterns)) for _ in ranks]
            own[self.choice(ranks)] = [self.microbatch(history, sync=self.chance(0.5), with_a=True)]
        else:
            last = (True, True) if shape == "even" and self.chance(0.2) else (True,)
            own = [self.microbatches(history, (False,) * self.randrange(2) + last) for _ in ranks]
        if shape == "abort":
            return Step(tuple(map(tuple, own)), aborted_by=self.choice(ranks), zeroing=zeroing)
        lucky = self.choice(own)
        may_drop = shape == "even" and not (start.shard_grads and start.ranks > 1)
        if may_drop and not lucky[0].sync and self.chance(0.3):
            lucky[0] = dataclasses.replace(lucky[0], dropped=True)
        if ours and lucky and self.chance(0.2):
            lucky[-1] = dataclasses.replace(lucky[-1], overflows=True)
        edits = [None, None, "halve", "unscale"]
        reads_all = not (start.shard or history.has_experts)
        edits += ["clip"] if reads_all and (history.loss_scale or not ours) else []
        edit = self.choice(edits)
        tokens = tuple(self.randrange(1, 4) for _ in ranks) if ours and self.chance(0.2) else None
        finish = self.chance(0.2) or (shape == "uneven" and (edit is not None or not ours))
        return Step(tuple(map(tuple, own)), finish, False, None, edit, tokens, zeroing)

    def join(self, history, start):
        counts = [self.randrange(4) for _ in range(start.ranks)]
        steps = []
        for number in range(max(counts)):
            active = [rank for rank, count in enumerate(counts) if count > number]
            own = [
                self.microbatches(history, (False,) * self.randrange(2) + (True,))
                if rank in active
                else []
                for rank in range(start.ranks)
            ]
            aborted_by = self.choice(active) if self.chance(0.25) else None
            if aborted_by is None and start.optimizer in OURS and self.chance(0.15):
                own[active[0]][-1] = dataclasses.replace(own[active[0]][-1], overflows=True)
            steps.append(Step(tuple(map(tuple, own)), aborted_by=aborted_by))
        return Join(tuple(steps))


def draw(seed):
    pick = _Draw(seed)
    world = pick.choice([1, 2, 2, 2, 3, 4])
    names = [name for name in SHAPES if name != "expert" or (world % 2 == 0 and pick.chance(0.3))]
    optimizer = pick.choice([*OURS, *OURS, *STOCK])
    ours = optimizer in OURS
    history = History(
        world,
        {name: pick.choice(DTYPES) for name in names},
        frozen=frozenset(pick.some(names[1:], 0.2)),
        direct=frozenset(pick.some(names, 0.3) if pick.chance(0.4) else ()),
        left_out=frozenset(pick.some(names[1:], 0.15)),
        loss_scale=pick.choice([None, 8.0, "dynamic"]) if ours else None,
        max_grad_norm=pick.choice([None, 2.0]) if ours else None,
        unused_as_zero=ours and pick.chance(0.2),
    )
    # These two load each other's state.
    optimizers = OURS[:2] if optimizer in OURS[:2] else [optimizer]
    events = [start := pick.start(history, optimizers)]
    left_out = sorted(history.left_out)
    for _ in range(pick.randrange(4, 10)):
        kind = pick.choice(
            ["step"] * 6 + ["toggle", "group", "wrap", "release", "load", "join", "join"]
        )
        # torch's optimizers do not share their state after a join.
        can_join = not (start.shard or history.has_experts or optimizer == "stock adamw")
        if kind == "toggle":
            events.append(Toggle(pick.choice(names[1:])))
        elif kind == "group" and left_out:
            events.append(AddGroup(left_out.pop()))
        elif kind == "wrap":
            events.append(WrapAgain(pick.wrapping()))
        elif kind == "release":
            events.append(Release())
        elif kind == "load":
            events.append(start := pick.start(history, optimizers))
        elif kind == "join" and can_join:
            events.append(pick.join(history, start))
        else:
            events.append(pick.step(history, start))
    events.append(pick.step(history, start))
    return dataclasses.replace(history, events=tuple(events))
