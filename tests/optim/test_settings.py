"""What would be accepted and then ignored, or would let replicas drift, raises on all ranks."""

import functools
import math

import pytest
import torch
from support.oracle import Stack, wrap
from support.ranks import on_ranks
from support.split_model import groups_for, split_model
from support.stepping import (
    BUILDERS,
    assert_identical,
    both_optimizers,
    fused,
    loss_at,
    mixed,
    sharded_or_not,
    snapshot,
    train,
)
from torch import nn

import gradbuf

OTHER_SETTINGS = {
    "lr": 0.5,
    "weight_decay": 0.5,
    "eps": 0.5,
    "betas": (0.9, 0.5),
    "maximize": True,
}
OTHER_OPTIONS = {"max_grad_norm": 2.0, "loss_scale": 4.0, "unused_as_zero": True, "shard": True}


def errors_of_two_steps(optimizer, **options):
    """What only the device knows may be raised by the second, which has no gradients."""
    errors = []
    for given in (options, {}):
        try:
            optimizer.step(**given)
        except (ValueError, RuntimeError) as error:
            errors.append(str(error))
        optimizer.step_skipped  # noqa: B018
        optimizer.zero_grad()
    return errors


@on_ranks(2)
@both_optimizers
def test_ranks_that_build_with_other_settings(rank, kind):
    model = wrap(Stack(2).to(rank.device))
    for name, value in OTHER_SETTINGS.items():
        group = {"params": model.parameters()} | ({name: value} if rank.index else {})
        with pytest.raises(RuntimeError, match=f"different optimizers.*rank 1 has {name}="):
            BUILDERS[kind]([group])
    for name, value in OTHER_OPTIONS.items():
        with pytest.raises(RuntimeError, match=f"different optimizers.*rank 1 has {name}="):
            BUILDERS[kind](model.parameters(), **({name: value} if rank.index else {}))


@on_ranks(2)
def test_a_setting_of_the_second_inner_optimizer(rank):
    model = wrap(Stack(2).to(rank.device))
    first, second = (layer.parameters() for layer in model.layers)
    inners = [torch.optim.AdamW(first), torch.optim.SGD(second, momentum=0.5 * rank.index)]
    with pytest.raises(RuntimeError, match=r"momentum=0.5 for the group of 'layers\.1\.bias'"):
        gradbuf.optim.MixedPrecisionOptimizer(inners)


class WithoutDefaults(torch.optim.Optimizer):
    def __init__(self, groups):
        super().__init__(groups, {})


@on_ranks(2)
def test_inner_optimizers_that_differ_in_ways_that_their_defaults_hide(rank):
    model = wrap(Stack(1).to(rank.device))
    with pytest.raises(RuntimeError, match="rank 1 has decay=1"):
        mixed([{"params": model.parameters(), "decay": rank.index}], WithoutDefaults)
    twin = type("Twin", (torch.optim.SGD,), {})
    with pytest.raises(RuntimeError, match=r"rank 1 has MixedPrecisionOptimizer\(Twin\)"):
        mixed(model.parameters(), twin if rank.index else torch.optim.SGD)


@on_ranks(2)
@pytest.mark.parametrize(
    ("axis", "name", "refused"),
    [
        ("tensor", "eps", True),
        ("tensor", "max_grad_norm", True),
        ("pipeline", "loss_scale", True),
        ("pipeline", "eps", False),
    ],
)
def test_the_parts_of_a_model_differ(rank, axis, name, refused):
    model = split_model(rank, groups_for(**{axis: 2}))
    optimizer = fused(model.parameters(), **({name: 0.5} if rank.index else {}))
    before = snapshot(model, optimizer)[0]
    optimizer.scale_loss(model(0, 0)).backward()
    errors = errors_of_two_steps(optimizer)
    assert bool(errors) == refused and all("parts of the model differ" in e for e in errors)
    assert torch.equal(model.replicated, before["module.replicated"]) == refused


@on_ranks(2)
@both_optimizers
@sharded_or_not
@pytest.mark.parametrize("name", ["lr", "weight_decay", "max_grad_norm"])
def test_a_setting_that_comes_to_differ_stops_the_step(rank, kind, shard, name):
    model = wrap(Stack(2).to(rank.device))
    optimizer = BUILDERS[kind](model.parameters(), shard=shard)
    train(rank, model, optimizer, [0])
    before = snapshot(model, optimizer)

    def set_to(value):
        if name == "max_grad_norm":
            optimizer.max_grad_norm = value
        else:
            optimizer.param_groups[0][name] = value

    set_to(0.25 * (1 + rank.index))
    with pytest.raises(RuntimeError, match=f"step differently.*rank 1 has {name}=0.5"):
        train(rank, model, optimizer, [1])
    assert_identical(snapshot(model, optimizer), before)
    set_to(0.25)
    optimizer.step()
    assert not optimizer.step_skipped
    rank.assert_same_everywhere(model.parameters())


@on_ranks(1)
@both_optimizers
def test_an_option_inside_a_group(rank, kind):
    model = wrap(Stack(2).to(rank.device))
    first, second = (list(layer.parameters()) for layer in model.layers)
    optimizer = BUILDERS[kind](first)
    for name, value in OTHER_OPTIONS.items():
        for add in (lambda group: BUILDERS[kind]([group]), optimizer.add_param_group):
            with pytest.raises(ValueError, match=f"{name} is in a parameter group"):
                add({"params": second, name: value})
    optimizer.add_param_group({"params": second, "name": "labels of your own are fine"})
    train(rank, model, optimizer, [0])
    optimizer.param_groups[1]["max_grad_norm"] = 1.0
    with pytest.raises(ValueError, match="max_grad_norm is in a parameter group"):
        optimizer.step()


@on_ranks(1)
@both_optimizers
def test_saved_state_that_has_an_option_inside_a_group(rank, kind):
    model = wrap(Stack(1).to(rank.device))
    optimizer = BUILDERS[kind](model.parameters())
    saved = optimizer.state_dict()
    saved["param_groups"][0] |= {"max_grad_norm": 1.0, "lr": 0.25}
    with pytest.warns(RuntimeWarning, match="max_grad_norm in a parameter group"):
        optimizer.load_state_dict(saved)
    train(rank, model, optimizer, [0])
    assert optimizer.param_groups[0]["lr"] == 0.25 and not optimizer.step_skipped


@on_ranks(2)
def test_a_bad_argument_on_one_rank_raises_on_all(rank):
    model = wrap(Stack(2).to(rank.device))
    params = list(model.parameters())
    for build, name, value in [
        (functools.partial(fused, params), "shard", "false"),
        (functools.partial(fused, params), "maximize", "no"),
        (functools.partial(fused, params), "eps", -1.0),
        (functools.partial(fused, params), "loss_scale", math.inf),
        (functools.partial(mixed, params), "unused_as_zero", "False"),
        (functools.partial(mixed, params), "elementwise", "false"),
        (functools.partial(mixed, params), "max_grad_norm", math.nan),
        (functools.partial(wrap, Stack(1).to(rank.device)), "fp32_grads", "false"),
        (functools.partial(wrap, Stack(1).to(rank.device)), "init_sync", "0"),
    ]:
        whose = "" if rank.index else "rank 1 cannot .*"
        with pytest.raises((TypeError, ValueError, RuntimeError), match=whose + name):
            build(**({name: value} if rank.index else {}))
    train(rank, model, fused(params), [0])


@on_ranks(2)
@both_optimizers
@pytest.mark.parametrize("as_tensor", [False, True])
def test_tokens_that_are_no_count_on_one_rank(rank, kind, as_tensor):
    model = wrap(Stack(2).to(rank.device))
    optimizer = BUILDERS[kind](model.parameters())
    train(rank, model, optimizer, [0])
    before = snapshot(model, optimizer)
    for bad in (math.nan, math.inf, -1):
        tokens = bad if rank.index else 5
        loss_at(rank, 1)(model).backward()
        given = torch.tensor(tokens).to(rank.device) if as_tensor else tokens
        errors = errors_of_two_steps(optimizer, tokens=given)
        assert_identical(snapshot(model, optimizer), before)
        assert len(errors) == 1 and "tokens" in errors[0]


SHARING = {
    "a shifted slice": lambda memory: (memory[0, :5], memory[0, 3:]),
    "a transpose": lambda memory: (memory, memory.t()),
    "a row and a column": lambda memory: (memory[2], memory[:, 3]),
    "two strides": lambda memory: (memory.view(-1)[1::2], memory.view(-1)[::3]),
    "another dtype": lambda memory: (memory[0], memory.view(torch.bfloat16)[0, 15:]),
    "itself": lambda memory: (memory[0, :1].expand(4), memory[1]),
}
APART = {
    "neighbours": lambda memory: (memory[:3], memory[3:]),
    "columns": lambda memory: (memory[:, :3], memory[:, 3:]),
    "interleaved": lambda memory: (memory.view(-1)[::2], memory.view(-1)[1::2]),
}


def over_one_memory(rank, cut):
    views = cut(torch.zeros(8, 8, device=rank.device))
    return nn.ParameterDict(dict(zip("ab", map(nn.Parameter, views), strict=True)))


@on_ranks(1)
@pytest.mark.parametrize("case", SHARING)
def test_parameters_that_overlap_in_memory(rank, case):
    model = wrap(over_one_memory(rank, SHARING[case]), init_sync=False)
    with pytest.raises(ValueError, match=r"'a'.*the same memory"):
        fused(model.parameters())


@on_ranks(2)
@pytest.mark.parametrize("case", APART)
def test_parameters_that_only_interleave(rank, case):
    model = wrap(over_one_memory(rank, APART[case]))
    a, b = model.parameters()
    optimizer = mixed([a, b], functools.partial(torch.optim.SGD, lr=1))
    (a.sum() + 2 * b.sum()).backward()
    optimizer.step()
    assert (a == -1).all() and (b == -2).all()


@on_ranks(1)
def test_parameters_of_two_wrappers_overlap(rank):
    a, b = over_one_memory(rank, SHARING["a shifted slice"]).values()
    models = [wrap(nn.ParameterList([param])) for param in (a, b)]
    with pytest.raises(ValueError, match="the same memory"):
        fused([param for model in models for param in model.parameters()])
