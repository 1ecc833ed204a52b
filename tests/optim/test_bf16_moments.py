"""AdamW with moments_dtype=torch.bfloat16."""

import copy
import functools
import pickle
from pathlib import Path
from unittest import mock

import pytest
import simulator
import torch
import torch.distributed as dist
from support import released
from support.moments_oracle import NarrowMoments
from support.oracle import Stack, wrap
from support.ranks import on_ranks
from support.resumable import Net
from support.split_model import groups_for, split_model
from support.stepping import (
    LR,
    assert_identical,
    fused,
    loss_at,
    masters_of,
    mixed,
    sharded_or_not,
    snapshot,
    train,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import gradbuf
from gradbuf.kernels import step_kernels

MOMENTS = ("exp_avg", "exp_avg_sq")
STORED = Path(__file__).parents[1] / "checkpoints"
narrow = functools.partial(fused, moments_dtype=torch.bfloat16)


def slope(name, param, step):
    """Twelve times a small integer, so that a mean over up to four ranks is exact."""
    generator = torch.Generator().manual_seed(1000 * step + sum(name.encode()) % 1000)
    return 12.0 * torch.randint(-9, 10, param.shape, generator=generator).to(param.device)


def descend(named, optimizer, steps):
    """All ranks have the same gradients, which do not depend on the weights."""
    for step in steps:
        sum((p.float() * slope(name, p, step)).sum() for name, p in named.items()).backward()
        optimizer.step()
        optimizer.zero_grad()


def awkward(rank, build=narrow, ranks=None, bucket_cap_mb=0.002, **options):
    torch.manual_seed(0)
    module = Net().to(rank.device)
    groups = ranks and gradbuf.ParallelGroups(data=ranks)
    model = wrap(module, bucket_cap_mb=bucket_cap_mb, parallel_groups=groups)
    return model, dict(module.named_parameters()), build(model.parameters(), **options)


def moments_of(state):
    return [own[key] for own in state.values() for key in MOMENTS]


@on_ranks(2)
@sharded_or_not
def test_it_is_torchs_adamw_with_rounded_moments(rank, shard):
    module = nn.ParameterDict({"a": torch.randn(40, 50).bfloat16(), "b": torch.randn(333)})
    masters = {name: p.detach().float().clone().requires_grad_() for name, p in module.items()}
    model = wrap(module.to(rank.device))
    ours = narrow(model.parameters(), shard=shard, eps=1)
    theirs = torch.optim.AdamW(masters.values(), lr=LR, eps=1)
    oracle = NarrowMoments(theirs, {master: name for name, master in masters.items()})
    oracle.load_as(torch.bfloat16)
    theirs.register_step_post_hook(lambda *_: oracle.after_step())
    descend(module, ours, range(6))
    descend(masters, theirs, range(6))
    state = ours.full_state_dict()["state"]
    for index, (mine, master) in enumerate(zip(masters_of(ours), masters.values(), strict=True)):
        # As Lockstep allows.
        allowed = 6 * (2**-22 * master.abs() + 1e-4 * LR) + oracle.slack[master]
        assert ((mine.cpu() - master).abs() <= allowed).all()
        for key in MOMENTS:
            assert state[index][key].dtype == torch.bfloat16
            # The last bit of fp32 decides one rounding in 65,536. Other random bits would change
            # every third.
            assert (state[index][key] == theirs.state[master][key]).float().mean() > 0.99


@pytest.mark.not_sim
@on_ranks(4)
def test_replicas_shards_and_resumed_runs_agree_on_any_number_of_ranks(rank, tmp_path):
    model, named, optimizer = awkward(rank)
    descend(named, optimizer, range(6))
    expected = snapshot(model, optimizer)
    rank.assert_same_everywhere([m.float() for m in moments_of(optimizer.state)])
    for part, ranks in enumerate([[0, 1, 2], [0], [0, 1, 2, 3]]):
        group = dist.new_group(ranks) if len(ranks) < 4 else dist.group.WORLD
        if rank.index in ranks:
            options = {"shard": len(ranks) > 1, "bucket_cap_mb": 0.001 * (1 + part)}
            model, named, optimizer = awkward(rank, ranks=group, **options)
            if part:
                gradbuf.load_checkpoint(tmp_path, model, optimizer, process_group=group)
            descend(named, optimizer, range(2 * part, 2 * part + 2))
            gradbuf.save_checkpoint(tmp_path, model, optimizer, process_group=group)
        dist.barrier()
    assert_identical(snapshot(model, optimizer), expected)


@pytest.mark.not_sim
@on_ranks(1)
def test_resuming_is_exact_under_other_wrappers_and_in_another_order(rank, tmp_path):
    results = []
    for resumed in (False, True):
        module = Stack(2, torch.bfloat16).to(rank.device)
        named = dict(module.named_parameters())
        if resumed:
            module.layers[0] = checkpoint_wrapper(module.layers[0])
            module.layers[1] = torch.compile(module.layers[1], backend="eager")
        model = wrap(module)
        optimizer = narrow(list(named.values())[:: -1 if resumed else 1])
        if resumed:
            gradbuf.load_checkpoint(tmp_path, model, optimizer)
        else:
            descend(named, optimizer, range(2))
            gradbuf.save_checkpoint(tmp_path, model, optimizer)
        descend(named, optimizer, range(2, 4))
        results.append([optimizer.state[param] for param in named.values()])
    assert_identical(*results)


@pytest.mark.not_sim
@on_ranks(2)
def test_parameters_have_random_bits_of_their_own_but_tied_copies_on_two_stages_do_not(rank):
    def moments(names, **wrapping):
        module = nn.ParameterDict({name: torch.ones(500, device=rank.device) for name in names})
        model = wrap(module, **wrapping)
        optimizer = narrow(model.parameters())
        for step in range(3):
            sum(p @ slope("same", p, step) for p in model.parameters()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [state["exp_avg"].float() for state in optimizer.state.values()]

    assert not torch.equal(*moments(["one", "other"]))
    name = ["embedding", "head"][rank.index]
    rank.assert_same_everywhere(moments([name], parallel_groups=groups_for(pipeline=2)))


@pytest.mark.not_sim
@on_ranks(2)
def test_state_moves_between_the_dtypes_and_the_optimizers(rank, tmp_path):
    # Each optimizer, whether it is sharded, and the form in which it gets the one before's state.
    chain = [
        (fused, True, None),
        (narrow, True, "state_dict"),
        (mixed, True, "state_dict"),
        (narrow, False, "checkpoint"),
        (fused, True, "full_state_dict"),
    ]
    last = None
    for step, (build, shard, form) in enumerate(chain):
        model, named, optimizer = awkward(rank, build, shard=shard)
        if form == "checkpoint":
            gradbuf.save_checkpoint(tmp_path, *last)
            gradbuf.load_checkpoint(tmp_path, model, optimizer)
        elif form:
            optimizer.load_state_dict(getattr(last[1], form)())
        if form:
            dtype = torch.bfloat16 if build is narrow else torch.float32
            saved, loaded = (moments_of(o.full_state_dict()["state"]) for o in (last[1], optimizer))
            assert_identical(loaded, [moment.to(dtype) for moment in saved])
        descend(named, optimizer, [step])
        assert all(state["step"] == step + 1 for state in optimizer.state.values())
        last = model, optimizer


@on_ranks(1)
def test_torchs_state_loads_and_its_largest_values_stay_finite(rank):
    module = nn.ParameterList([torch.ones(4, device=rank.device)])
    theirs = torch.optim.AdamW(copy.deepcopy(module).parameters())
    descend({"0": theirs.param_groups[0]["params"][0]}, theirs, [0])
    saved, largest = theirs.state_dict(), torch.finfo(torch.float32).max
    saved["state"][0]["exp_avg_sq"] = torch.tensor([largest, torch.inf, torch.nan, 1 + 3 / 512])
    model = wrap(module)
    ours = narrow(model.parameters())
    ours.load_state_dict(saved)
    expected = torch.tensor([torch.finfo(torch.bfloat16).max, torch.inf, torch.nan, 1 + 1 / 128])
    found = ours.state[module[0]]["exp_avg_sq"].cpu()
    torch.testing.assert_close(found, expected.bfloat16(), rtol=0, atol=0, equal_nan=True)
    theirs.load_state_dict(ours.full_state_dict(masters=False))
    assert_identical(moments_of(theirs.state)[0], moments_of(ours.state)[0].float())


@pytest.mark.cpu_only
@on_ranks(2)
@pytest.mark.parametrize("form", ["state_dict", "full_state_dict"])
def test_what_a_release_stored_loads_into_bf16(rank, form):
    path = STORED / "fec1b6c" / f"rank{rank.index}.pt"
    stored = torch.load(path, weights_only=False)["adamw-sharded"]
    model, _ = released.build("adamw", True)
    optimizer = narrow(model.parameters(), shard=True)
    optimizer.load_state_dict(stored[form])
    expected = [moment.bfloat16() for moment in moments_of(stored["full_state_dict"]["state"])]
    assert_identical(moments_of(optimizer.full_state_dict()["state"]), expected)


@pytest.mark.not_sim
@on_ranks(2)
def test_a_pickle_keeps_the_dtype_and_the_bits(rank):
    model = wrap(Stack(2, torch.bfloat16).to(rank.device))
    optimizer = narrow(model.parameters(), shard=True)
    train(rank, model, optimizer, range(2))
    twins = pickle.loads(pickle.dumps((model, optimizer)))
    for pair in ((model, optimizer), twins):
        train(rank, *pair, range(2, 4))
    assert_identical(snapshot(*twins), snapshot(model, optimizer))


@pytest.mark.not_sim
@on_ranks(2)
def test_what_is_refused(rank):
    model = wrap(Stack(1).to(rank.device))
    for bad in (torch.float16, torch.float64, "bfloat16", None):
        with pytest.raises(ValueError, match=r"must be torch.float32 or torch.bfloat16, not"):
            fused(model.parameters(), moments_dtype=bad)
    with pytest.raises((ValueError, RuntimeError), match="moments_dtype must be"):
        fused(model.parameters(), moments_dtype=[torch.bfloat16, torch.int8][rank.index])
    with pytest.raises(ValueError, match="moments_dtype is in a parameter group"):
        fused([{"params": list(model.parameters()), "moments_dtype": torch.bfloat16}])
    own = [torch.float32, torch.bfloat16][rank.index]
    with pytest.raises(RuntimeError, match=r"rank 1 has moments_dtype=torch.bfloat16"):
        fused(model.parameters(), moments_dtype=own)

    split = split_model(rank, groups_for(tensor=2))
    optimizer = fused(split.parameters(), moments_dtype=own)
    split(0, 0).backward()
    with pytest.raises(RuntimeError, match="settings of their optimizers"):
        optimizer.step()
        assert optimizer.step_skipped
        optimizer._gradients.skips.report()


@pytest.mark.not_sim
@on_ranks(1)
def test_the_second_moment_follows_for_2000_steps_where_rounding_to_nearest_stalls(rank):
    weight = nn.Parameter(torch.zeros(4096, device=rank.device))
    model = wrap(nn.ParameterList([weight]))
    optimizer = narrow(model.parameters())
    exact, nearest = (
        torch.zeros_like(weight.data, dtype=d) for d in (torch.double, torch.bfloat16)
    )
    for step in range(2000):
        grad = torch.randn_like(weight) * (1 if step < 500 else 0.1)
        weight.backward(grad)
        optimizer.step()
        model.zero_grad()
        exact.lerp_(grad.double().square(), 0.001)
        nearest = nearest.float().lerp(grad.square(), 0.001).bfloat16()
    errors = optimizer.state[weight]["exp_avg_sq"] / exact - 1
    # A rounding has a deviation of at most 2^-8 of the moment, and the errors decay as it does. So
    # they add up over all steps, as independent ones. Their mean may be off by four deviations.
    deviation = 2**-8 * 2000**0.5
    assert errors.std() < deviation and errors.mean().abs() < 4 * errors.std() / 4096**0.5
    assert (nearest / exact).min() > 3


@pytest.mark.sim
@on_ranks(1)
def test_a_step_asks_no_more_of_the_device_than_with_fp32_moments(rank):
    def counts(build):
        model = wrap(Stack(2, torch.bfloat16).to(rank.device))
        optimizer = build(model.parameters())
        train(rank, model, optimizer, [0])
        loss_at(rank, 1)(model).backward()
        return simulator.count(optimizer.step)

    assert counts(narrow) == counts(fused)


@pytest.mark.cpu_only
@on_ranks(1)
def test_a_faulty_kernel_gives_way_to_the_reference_for_bf16_moments_alone(rank):
    def trained(build):
        model, named, optimizer = awkward(rank, build)
        descend(named, optimizer, range(2))
        return snapshot(model, optimizer)

    def launch(table, blocks, coefficients, proceed, rounding):
        stuck = rounding and rounding._replace(steps=rounding.steps * 0)
        right(table, blocks, coefficients, proceed, stuck)

    kernels, expected = step_kernels.select(rank.device), trained(narrow)
    right = kernels.launch_adamw
    step_kernels.select_for_bf16_moments.cache_clear()
    try:
        with mock.patch.object(kernels, "launch_adamw", launch):
            trained(fused)
            with pytest.warns(RuntimeWarning, match="AdamW kernel is wrong"):
                assert_identical(trained(narrow), expected)
    finally:
        step_kernels.select_for_bf16_moments.cache_clear()
