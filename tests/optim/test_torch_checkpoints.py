"""torch.distributed.checkpoint saves and resumes gradbuf's optimizers, in its usual recipe."""

import copy
import functools
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import released
from support.oracle import wrap
from support.placed_model import Twins, mesh_of
from support.ranks import on_ranks
from support.stepping import LR, assert_identical, fused, mixed, snapshot
from torch import nn, optim
from torch.distributed.checkpoint import state_dict as tools
from torch.distributed.checkpoint.stateful import Stateful

from gradbuf.optim import DynamicLossScale, MixedPrecisionOptimizer

BF16 = torch.bfloat16
LATE_STEP = 1


class AppState(Stateful):
    def __init__(self, model, optimizer, **options):
        self.pair, self.options = (model, optimizer), tools.StateDictOptions(**options)

    def state_dict(self):
        weights, state = tools.get_state_dict(*self.pair, options=self.options)
        return {"model": weights, "optim": state}

    def load_state_dict(self, saved):
        weights, state = saved["model"], saved["optim"]
        tools.set_state_dict(
            *self.pair, model_state_dict=weights, optim_state_dict=state, options=self.options
        )


class Awkward(nn.Module):
    def __init__(self, channels_last=True):
        super().__init__()
        layout = torch.channels_last if channels_last else torch.contiguous_format
        self.matrix = nn.Parameter(torch.randn(24, 17, dtype=BF16))
        self.head = nn.ParameterDict({"tied": self.matrix})
        self.kernel = nn.Parameter(torch.randn(9, 5, 3, 3).to(BF16, memory_format=layout))
        self.wide = nn.Parameter(torch.randn(7, 40))
        self.late = nn.Parameter(torch.randn(8, 8, dtype=BF16))
        self.unused = nn.Parameter(torch.randn(4, 4, dtype=BF16))
        self.frozen = nn.Parameter(torch.randn(3), requires_grad=False)
        self.scalar, self.empty = nn.Parameter(torch.randn(())), nn.Parameter(torch.zeros(0))

    def forward(self, step):
        """Each rank has the same gradients, whose mean is exact on up to four ranks."""
        generator = torch.Generator().manual_seed(step)
        used = [self.matrix, self.kernel, self.wide, self.scalar, self.empty]
        used += [self.late] * (step >= LATE_STEP)
        slopes = (3.0 * torch.randint(-4, 5, p.shape, generator=generator) for p in used)
        return sum((p * slope.to(p.device)).sum() for p, slope in zip(used, slopes, strict=True))


def muon(params, **options):
    params = list(params)
    matrices, others = ([p for p in params if (p.dim() == 2) == wanted] for wanted in (True, False))
    return MixedPrecisionOptimizer([optim.Muon(matrices), optim.NAdam(others)], **options)


KINDS = {
    "fused": fused,
    "mixed": mixed,
    "bf16": functools.partial(fused, moments_dtype=BF16),
    "sgd": functools.partial(mixed, inner=optim.SGD),
    "muon": muon,
}


def build(rank, way, seed=0):
    """`way` is one of KINDS, and then any of sharded, staged and row-major."""
    kind, *words = way.split()
    torch.manual_seed(seed)
    module = Awkward("row-major" not in words).to(rank.device)
    model = wrap(module, "staged" if "staged" in words else "plain", bucket_cap_mb=0.002)
    shard = bool({"sharded", "staged"} & set(words))
    scale = DynamicLossScale(initial=4, growth_interval=3)
    options = {"shard": shard, "overlap_gather": shard, "loss_scale": scale}
    return model, KINDS[kind](model.parameters(), **options)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.scale_loss(model(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def assert_same_run(ours, theirs):
    assert_identical(snapshot(*ours), snapshot(*theirs))
    assert ours[1].scaler.get_scale() == theirs[1].scaler.get_scale()


def save(rank, folder, way):
    dcp.save({"app": AppState(*train(*build(rank, way), range(2)))}, checkpoint_id=folder)


def resume(rank, folder, way):
    resumed = build(rank, way, seed=1)
    app = AppState(*resumed)
    with mock.patch.object(app, "load_state_dict", wraps=app.load_state_dict) as load:
        dcp.load({"app": app}, checkpoint_id=folder)
    states = load.call_args.args[0]["optim"]["state"].values()
    read = sum(v.numel() for state in states for v in state.values() if torch.is_tensor(v))
    kept = resumed[1].state.values()
    # Beyond the rank's own share, each parameter without state has one number.
    assert read <= len(states) + sum(
        v.numel() for state in kept for v in state.values() if torch.is_tensor(v)
    )
    assert_same_run(train(*resumed, range(2, 4)), train(*build(rank, way), range(4)))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, "fused sharded"), (3, "fused staged row-major")),
        ((3, "fused staged"), (2, "fused")),
        ((2, "bf16"), (3, "bf16 sharded")),
        ((3, "mixed sharded"), (2, "mixed row-major")),
        ((2, "sgd sharded"), (3, "sgd sharded")),
        ((2, "muon sharded"), (3, "muon staged")),
        ((3, "muon sharded"), (2, "muon")),
        ((2, "muon"), (2, "muon sharded")),
    ],
    ids=str,
)
def test_a_fresh_optimizer_resumes_exactly(pools, tmp_path, before, after):
    pools.run(before[0], save, folder=tmp_path, way=before[1])
    pools.run(after[0], resume, folder=tmp_path, way=after[1])


@on_ranks(2)
@pytest.mark.parametrize("way", ["fused sharded", "muon sharded"])
def test_the_checkpoint_decides_which_parameters_have_state(rank, tmp_path, way):
    """A run goes back to before a parameter was used, and forward to after."""
    source = build(rank, way)
    for steps in range(3):
        dcp.save({"app": AppState(*source)}, checkpoint_id=tmp_path / str(steps))
        train(*source, [steps])
    for saved, taken in ((0, 2), (1, 2), (2, 1)):
        resumed = train(*build(rank, way, seed=1), range(taken))
        dcp.load({"app": AppState(*resumed)}, checkpoint_id=tmp_path / str(saved))
        weights = train(*resumed, range(saved, 3))[0].state_dict()
        assert_identical(weights, source[0].state_dict())


@on_ranks(2)
@pytest.mark.parametrize("way", ["fused", "fused sharded", "muon sharded"])
def test_getting_the_state_of_a_fresh_optimizer_changes_nothing(rank, way):
    asked, spared = build(rank, way), build(rank, way)
    with asked[1].register_step_pre_hook(lambda *_: pytest.fail("it has stepped")):
        AppState(*asked).state_dict()
        AppState(*asked, full_state_dict=True).state_dict()
    assert not asked[1].state
    assert_same_run(train(*asked, range(2)), train(*spared, range(2)))


@on_ranks(2)
@pytest.mark.parametrize("way", ["fused sharded", "muon sharded"])
@pytest.mark.parametrize(
    "option", ["flatten_optimizer_state_dict", "cpu_offload", "full_state_dict"]
)
def test_torchs_options(rank, tmp_path, way, option):
    first, second = train(*build(rank, way), range(3)), build(rank, way.split()[0], seed=1)
    dcp.save({"app": AppState(*first, **{option: True})}, checkpoint_id=tmp_path / "first")
    dcp.load({"app": AppState(*second, **{option: True})}, checkpoint_id=tmp_path / "first")
    dcp.save({"app": AppState(*second, **{option: True})}, checkpoint_id=tmp_path / "second")
    third = build(rank, way, seed=2)
    dcp.load({"app": AppState(*third, **{option: True})}, checkpoint_id=tmp_path / "second")
    assert_same_run(train(*third, [3]), train(*first, [3]))


@on_ranks(2)
def test_a_flattened_state_needs_no_key_around_it(rank, tmp_path):
    first, second = train(*build(rank, "fused"), range(2)), build(rank, "mixed sharded")
    options = tools.StateDictOptions(flatten_optimizer_state_dict=True)
    dcp.save(tools.get_optimizer_state_dict(*first, options=options), checkpoint_id=tmp_path)
    state = tools.get_optimizer_state_dict(*second, options=options)
    dcp.load(state, checkpoint_id=tmp_path)
    tools.set_optimizer_state_dict(*second, state, options=options)
    second[0].load_state_dict(first[0].state_dict())
    assert_same_run(second, first)


@on_ranks(2)
@pytest.mark.cpu_only
@pytest.mark.parametrize("own_writer", [False, True], ids=["default stager", "writer's stager"])
def test_an_async_save_holds_the_state_at_the_call(rank, tmp_path, own_writer):
    first = train(*build(rank, "fused sharded"), range(2))
    group, writer = dist.new_group(), dcp.FileSystemWriter(tmp_path) if own_writer else None
    pending = dcp.async_save(
        {"app": AppState(*first)},
        checkpoint_id=tmp_path,
        storage_writer=writer,
        process_group=group,
    )
    train(*first, range(2, 4))
    pending.result()
    dist.destroy_process_group(group)
    second = build(rank, "fused", seed=1)
    dcp.load({"app": AppState(*second)}, checkpoint_id=tmp_path)
    assert_same_run(train(*second, range(2, 4)), first)


@on_ranks(2)
def test_a_run_of_torchs_adamw_is_continued(rank, tmp_path):
    """Its bf16 weights have no masters, and its unused parameter no state."""
    module = Awkward().to(rank.device)
    stock = optim.AdamW(module.parameters(), lr=2 * LR, foreach=False)
    for step in range(2):
        module(step).backward()
        stock.step(), stock.zero_grad()
    dcp.save({"app": AppState(module, stock)}, checkpoint_id=tmp_path)
    masters = copy.deepcopy(module).float()
    oracle = optim.AdamW(masters.parameters())
    oracle.load_state_dict(copy.deepcopy(stock.state_dict()))
    masters(2).backward()
    oracle.step()
    for way, taken in (("fused", 0), ("fused sharded", 1), ("mixed staged", 0)):
        model, optimizer = train(*build(rank, way, seed=1), range(taken))
        dcp.load({"app": AppState(model, optimizer)}, checkpoint_id=tmp_path)
        loaded = optimizer.full_state_dict()["state"]
        torch.testing.assert_close(
            loaded,
            stock.state_dict()["state"],
            rtol=0,
            atol=0,
            check_dtype=False,
            check_device=False,
        )
        state = train(model, optimizer, [2])[1].full_state_dict()["state"]
        for index, (ours, theirs) in enumerate(
            zip(model.parameters(), masters.parameters(), strict=True)
        ):
            master = state.get(index, {}).get("master_weight", ours.detach().float())
            torch.testing.assert_close(master.cpu(), theirs.detach().cpu())


@on_ranks(2)
def test_torchs_adamw_takes_the_state_back(rank, tmp_path):
    model, optimizer = train(*build(rank, "fused"), [0])
    module = Awkward().to(rank.device)
    stock = optim.AdamW(module.parameters())
    tools.set_optimizer_state_dict(module, stock, tools.get_optimizer_state_dict(model, optimizer))
    assert_identical(stock.state[module.wide], optimizer.state[model.module.wide])
    module(1).backward()
    stock.step()
    assert [stock.state[param]["step"] for param in (module.wide, module.late)] == [2, 1]

    sharded = AppState(*train(*build(rank, "fused sharded"), [0]), full_state_dict=True)
    dcp.save({"app": sharded}, checkpoint_id=tmp_path)
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(
        {"app": AppState(module, stock, strict=False)}, checkpoint_id=tmp_path, planner=partial
    )
    assert_identical(stock.state[module.wide], optimizer.state[model.module.wide])


@on_ranks(2)
def test_groups_are_matched_by_their_parameters(rank, tmp_path):
    """The first is empty and has the loss scale. Only the second run lists a frozen weight."""

    def built(first, second):
        torch.manual_seed(0)
        model = wrap(Awkward().to(rank.device))
        groups = [
            {"params": [getattr(model.module, n) for n in names]} for names in (first, second)
        ]
        scale = DynamicLossScale(initial=4, growth_interval=1)
        return model, fused([{"params": []}, *groups], shard=True, loss_scale=scale)

    source, resumed = (
        built(["wide"], ["matrix", "kernel"]),
        built(["kernel", "frozen", "matrix"], ["wide"]),
    )
    source[1].param_groups[1]["lr"] = 0.5
    dcp.save({"app": AppState(*train(*source, [0]))}, checkpoint_id=tmp_path)
    dcp.load({"app": AppState(*resumed)}, checkpoint_id=tmp_path)
    assert_identical(*(train(*pair, [1])[0].state_dict() for pair in (resumed, source)))
    assert resumed[1].scaler.get_scale() == 16


@on_ranks(2)
def test_several_optimizers_in_one_call_and_an_optimizer_by_itself(rank, tmp_path):
    def several(seed, shard):
        torch.manual_seed(seed)
        first, second = (nn.Linear(8, 9, dtype=BF16, device=rank.device) for _ in range(2))
        models = nn.ModuleList([wrap(first), wrap(second), wrap(copy.deepcopy(first).float())])
        makers = (functools.partial(make, shard=shard) for make in (fused, mixed))
        pairs = zip((*makers, optim.AdamW), models, strict=True)
        return models, [make(model.parameters()) for make, model in pairs]

    def step(models, optimizers):
        for model, optimizer in zip(models, optimizers, strict=True):
            model(torch.ones_like(model.module.weight)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
        return copy.deepcopy(models.state_dict())

    first, second, third = several(0, True), several(1, False), several(2, False)
    step(*first)
    dcp.save({"app": AppState(*first)}, checkpoint_id=tmp_path / "together")
    dcp.load({"app": AppState(*second)}, checkpoint_id=tmp_path / "together")
    third[0].load_state_dict(first[0].state_dict())
    third[1][2].load_state_dict(copy.deepcopy(first[1][2].state_dict()))
    for use, (_, optimizers) in ((dcp.save, first), (dcp.load, third)):
        use({"a": optimizers[0], "b": optimizers[1]}, checkpoint_id=tmp_path / "apart")
    expected = step(*first)
    assert_identical(step(*second), expected), assert_identical(step(*third), expected)
    with pytest.warns(RuntimeWarning, match="has not stepped is empty"):
        dcp.load({"a": several(3, False)[1][0].state_dict()}, checkpoint_id=tmp_path / "apart")


@on_ranks(2)
@pytest.mark.parametrize("kind", ["fused", "mixed"])
def test_a_checkpoint_of_another_model_is_refused_on_all_ranks(rank, tmp_path, kind):
    def built(shard, **shapes):
        params = {name: torch.ones(shape, device=rank.device) for name, shape in shapes.items()}
        model = wrap(nn.ParameterDict(params))
        return model, KINDS[kind](model.parameters(), shard=shard)

    def load(pair, folder, **options):
        state = tools.get_optimizer_state_dict(*pair)
        dcp.load(state, checkpoint_id=tmp_path / folder, **options)
        tools.set_optimizer_state_dict(*pair, state, options=tools.StateDictOptions(strict=False))

    for folder, shard in (("whole", False), ("sliced", True)):
        model, optimizer = built(shard, a=(16, 16))
        model.module["a"].sum().backward()
        optimizer.step()
        dcp.save(tools.get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path / folder)
    for folder, shapes, message in [
        ("sliced", {"a": (16, 20)}, r"do not make up a tensor of shape \(16, 20\)"),
        ("whole", {"a": (16, 20)}, r"has shape \(16, 16\)"),
        ("sliced", {"a": (16, 16), "b": (3,)}, "has no parameter 'b'"),
    ]:
        pair = built(True, **shapes)
        with pytest.raises((dcp.CheckpointException, ValueError), match=message):
            load(pair, folder)
        assert not pair[1].state
    load(pair, "sliced", planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert_identical(pair[1].full_state_dict()["state"][0], optimizer.full_state_dict()["state"][0])


@on_ranks(2)
@pytest.mark.cpu_only
@pytest.mark.parametrize("case", released.CASES)
def test_a_checkpoint_of_the_releases_state_is_read(rank, tmp_path, case):
    path = Path(__file__).parents[1] / "checkpoints" / "fec1b6c" / f"rank{rank.index}.pt"
    stored = torch.load(path, weights_only=False)[case]
    dcp.save({"optim": stored["state_dict"]}, checkpoint_id=tmp_path)
    for shard in (False, True):
        model, optimizer = released.build(released.CASES[case][0], shard)
        dcp.load({"optim": optimizer}, checkpoint_id=tmp_path)
        model.load_state_dict(stored["weights"])
        assert_identical(optimizer.full_state_dict()["state"], stored["full_state_dict"]["state"])
        saved = stored["state_dict"]["param_groups"][0]["gradbuf"]["scaler"]
        assert optimizer.state_dict()["param_groups"][0]["gradbuf"]["scaler"] == saved


@on_ranks(4)
@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, "sharded"), (4, "ours")),
        ((4, "stock"), (2, "shard_grads")),
        ((2, "sharded"), (1, "mixed sharded")),
    ],
    ids=str,
)
def test_dtensors_resume_at_another_tensor_size(rank, tmp_path, before, after):
    sizes = {1: {"dp": 4}, 2: {"dp": 2, "tp": 2}, 4: {"dp": 1, "tp": 4}}

    def state_of(run):
        state = tools.get_optimizer_state_dict(run.model, run.optimizer)
        if before[1] == "stock":
            # torch stores a DTensor's shard as one box, which a strided one is not.
            del state["state"]["strided.weight"]
        return state

    run = Twins(mesh_of(**sizes[before[0]]), before[1])
    run.train(1)
    dcp.save(state_of(run), checkpoint_id=tmp_path)
    resumed = Twins(mesh_of(**sizes[after[0]]), after[1])
    state = state_of(resumed)
    dcp.load(state, checkpoint_id=tmp_path)
    tools.set_optimizer_state_dict(resumed.model, resumed.optimizer, state)
    expected = run.twins_optimizer.state_dict()["state"]
    if before[1] == "stock":
        del expected[max(expected)]
    torch.testing.assert_close(resumed.optimizer.full_state_dict()["state"], expected)
