"""Random training programs: how they are drawn, and how a rank runs one against plain autograd."""

import contextlib
import dataclasses
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.main_grad_only import MainGradTwins
from support.oracle import ONE_LAYER_MB, WIDTH, ZEROING_STYLES, Stack, Twins, batch, loss_of

DEPTH = 4
LEAVES = ("layer", "layer", "bypass", "empty call", "penalty", "lookup")
BRANCHES = ("chain", "sum", "dropped", "reentrant", "reentrant", "checkpoint")


@dataclass(frozen=True)
class Model:
    dtypes: tuple
    tie: tuple  # the second layer takes the first one's weight
    frozen: frozenset
    bucket_layers: float
    fp32_grads: bool


@dataclass(frozen=True)
class Backward:
    graph: tuple  # (leaf, model, layer) or (branch, graph, ...)
    sync: bool
    twice: bool
    wrapper_last: bool


@dataclass(frozen=True)
class Step:
    backwards_by_rank: tuple
    finish: bool
    toggled: frozenset  # layers that are frozen or unfrozen first
    zeroing: str


@dataclass(frozen=True)
class Program:
    world: int
    setup: str
    models: tuple
    steps: tuple
    contract: str = "torch"  # or Megatron's, with a "mean" or a "sum"


# Layer 0 always trains, so that every wrapper has something to sync.
_layer_sets = st.just(frozenset()) | st.frozensets(st.integers(1, DEPTH - 1))
_dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
_models = st.builds(
    Model,
    dtypes=st.tuples(*[_dtypes] * DEPTH),
    tie=st.tuples(st.integers(0, DEPTH - 1), st.integers(1, DEPTH - 1)),
    frozen=_layer_sets,
    bucket_layers=st.sampled_from([1, 0.1, 2, 100]),
    fp32_grads=st.booleans(),
)
_leaves = st.tuples(st.sampled_from(LEAVES), st.integers(0, 1), st.integers(0, DEPTH - 1))


def _graphs(depth):
    if depth == 0:
        return _leaves
    parts = st.lists(_graphs(depth - 1), min_size=1, max_size=3)
    branches = st.builds(lambda kind, parts: (kind, *parts), st.sampled_from(BRANCHES), parts)
    return branches if depth == 3 else _leaves | branches


_any_graph = _graphs(3)


def _backwards(sync, twice):
    return st.builds(Backward, _any_graph, sync, twice, st.booleans())


_free = st.lists(_backwards(st.booleans(), st.booleans()), max_size=2)
_local = st.lists(_backwards(st.just(False), st.booleans()), max_size=1)
_syncing = {twice: _backwards(st.just(True), st.just(twice)) for twice in (False, True)}


@st.composite
def _steps(draw, world, contract):
    # Without finish_grad_sync() all ranks must sync equally often, and last of all.
    finish = contract != "torch" or draw(st.booleans())
    twice = draw(st.booleans())
    backwards = [
        tuple(draw(_free) if finish else [*draw(_local), draw(_syncing[twice])])
        for _ in range(world)
    ]
    styles = ZEROING_STYLES if contract == "torch" else ["buffer"]
    zeroing = draw(st.sampled_from([*styles, "never"]))
    return Step(tuple(backwards), finish, draw(_layer_sets), zeroing)


@st.composite
def programs(draw):
    world = draw(st.sampled_from([2, 1, 3, 4]))
    setup = draw(st.sampled_from(["plain"] * 40 + ["triton"] + ["late"] * 40 + ["sharded"] * 40))
    models = draw(st.lists(_models, min_size=1, max_size=2))
    contract = draw(st.sampled_from(["torch"] * 6 + ["mean", "sum"]))
    if contract == "torch" and draw(st.integers(0, 3)) == 3:
        setup = draw(st.sampled_from(["staged", "staged beside plain"]))
    steps = draw(st.lists(_steps(world, contract), min_size=2, max_size=3))
    return Program(world, setup, tuple(models), tuple(steps), contract)


@st.composite
def repetitive_programs(draw):
    """All ranks run one step again and again, and once each has a step of its own."""
    program = draw(programs().filter(lambda program: program.world == 2))
    first, own, *_ = program.steps
    alike = (first.backwards_by_rank[0],) * 2
    same = dataclasses.replace(first, backwards_by_rank=alike, toggled=frozenset())
    return dataclasses.replace(program, steps=(same, same, same, own, same, same))


def _build(model):
    module = Stack(DEPTH)
    module.table = nn.Embedding(DEPTH, WIDTH, sparse=True)
    source, target = model.tie
    for index, layer in enumerate(module.layers):
        layer.to(model.dtypes[source if index == target else index])
    module.layers[target].weight = module.layers[source].weight
    _toggle(module, model.frozen)
    return module


def _toggle(module, layers):
    for index in sorted(layers):
        module.layers[index].requires_grad_(not module.layers[index].bias.requires_grad)


def _evaluate(graph, models, x):
    kind, *parts = graph
    if kind in LEAVES:
        model, layer = models[parts[0] % len(models)], parts[1]
        if kind == "penalty":
            return x + model.module.layers[layer].weight.float().square().mean()
        if kind == "lookup":
            return x * model.module.table(torch.tensor(layer, device=x.device))
        call = model.module if kind == "bypass" else model
        return call(x * 1, [] if kind == "empty call" else [layer])
    if kind == "sum":
        return sum(_evaluate(part, models, x) for part in parts)
    if kind == "dropped":
        _evaluate(parts[0], models, x)
        parts = parts[1:]

    def chain(x):
        for part in parts:
            x = _evaluate(part, models, x)
        return x * 1

    if kind in ("reentrant", "checkpoint") and torch.is_grad_enabled():
        return checkpoint(chain, x, use_reentrant=kind == "reentrant", preserve_rng_state=False)
    return chain(x)


def _run_backward(backward, models, must_reach, x):
    def through_wrappers(x):
        for model in must_reach:
            x = model(x * 1, [])
        return x

    with contextlib.ExitStack() as stack:
        for model in () if backward.sync else models:
            stack.enter_context(model.no_sync())
        if backward.wrapper_last:
            output = through_wrappers(_evaluate(backward.graph, models, x))
        else:
            output = _evaluate(backward.graph, models, through_wrappers(x))
        if backward.twice:
            output.sin().mean().backward(retain_graph=True)
        loss_of(output).backward()


def _twins(rank, program, model):
    setup = program.setup
    if setup == "staged beside plain":
        setup = "staged" if model is program.models[0] else "plain"
    arguments = (rank, _build(model), setup)
    cap = model.bucket_layers * ONE_LAYER_MB
    if program.contract == "torch":
        return Twins(*arguments, bucket_cap_mb=cap, fp32_grads=model.fp32_grads)
    divisor = 1 if program.contract == "sum" else rank.world
    return MainGradTwins(*arguments, divisor=divisor, bucket_cap_mb=cap)


def run(rank, program):
    """Returns what the program made the reducer do, for the fuzzer's statistics."""
    twins = [_twins(rank, program, model) for model in program.models]
    seen = set()
    for number, step in enumerate(program.steps):
        syncs_before = [pair.wrapped.report().syncs for pair in twins]
        for models in ([t.wrapped for t in twins], [t.plain for t in twins]):
            for model in models:
                _toggle(model.module, step.toggled)
            for index, backward in enumerate(step.backwards_by_rank[rank.index]):
                # One rank that reaches a wrapper is enough for all to sync it.
                must_reach = () if step.finish else models if rank.index == 0 else models[:1]
                _run_backward(backward, models, must_reach, batch(rank, 10 * number + index))
            for model in models if step.finish else ():
                model.finish_grad_sync()
        for pair in twins:
            report = pair.wrapped.report()
            pair.check(synced=report.syncs > syncs_before.pop(0))
            seen |= {f"with {what}" for what in ("late", "unused") if getattr(report, what)}
            seen |= {"with an early bucket" for bucket in report.buckets if bucket.left_early}
            pair.update()
            if step.zeroing != "never":
                pair.zero(step.zeroing)
    return seen
