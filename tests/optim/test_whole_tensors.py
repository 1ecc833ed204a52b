"""Sharding optimizers that need whole tensors. The oracle is the same ones on a plain fp32 copy."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.nodes import BytesLeaving, placed
from support.oracle import wrap
from support.ranks import on_ranks
from support.stepping import assert_identical, fused, masters_of
from torch import nn, optim
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dcp_state

from gradbuf import ParallelGroups, load_checkpoint, save_checkpoint
from gradbuf.optim import MixedPrecisionOptimizer

BF16, FP32 = torch.bfloat16, torch.float32
SHAPES = [(24, 16), (24,), (16, 40), (8, 8), (300,), (32, 8), (), (16, 16), (0,)]
TWO_MATRICES_MB = 4 * 1100 / 2**20


class Params(nn.ParameterList):
    __call__ = nn.Module.__call__

    def forward(self):
        """The wrapper's forward looks for unfrozen parameters, and sets up a copy."""


def module_of(rank, dtypes=(FP32,), seed=0):
    torch.manual_seed(seed)
    tensors = [torch.randn(shape, dtype=dtypes[i % len(dtypes)]) for i, shape in enumerate(SHAPES)]
    tensors[2] = tensors[2].t().contiguous().t()
    return Params(tensors).to(rank.device)


def inners_of(module, kind=optim.Muon):
    matrices = [param for param in module.parameters() if param.dim() == 2]
    others = [param for param in module.parameters() if param.dim() != 2]
    return [kind(matrices, lr=2**-4), optim.SGD(others, lr=2**-4, momentum=0.5)]


def backward(module, step, rank=None, unused=()):
    """With no rank, gives the mean. Rank r adds r - (n - 1) / 2, and every sum is exact in bf16."""
    generator = torch.Generator().manual_seed(step)
    for index, param in enumerate(params := list(module.parameters())):
        mean = torch.randint(-2, 3, param.shape, generator=generator) * 3.0
        own = mean if rank is None else mean + 3 * (rank.index - (rank.world - 1) / 2)
        params[index] = (param, torch.empty_like(param).copy_(own))
    used = [pair for i, pair in enumerate(params) if pair[0].requires_grad and i not in unused]
    torch.autograd.backward(*zip(*used, strict=True))


class Run:
    def __init__(self, rank, dtypes=(FP32,), kind=optim.Muon, seed=0, wrapping=(), **options):
        self.rank, self.module = rank, module_of(rank, dtypes, seed)
        self.plain = copy.deepcopy(self.module).float()
        self.references = inners_of(self.plain, kind)
        self.model = wrap(self.module, **{"bucket_cap_mb": TWO_MATRICES_MB} | dict(wrapping))
        options.setdefault("shard", True)
        self.optimizer = MixedPrecisionOptimizer(inners_of(self.module, kind), **options)

    def backward(self, step, unused=()):
        self.model()
        backward(self.module, step, self.rank, unused)
        backward(self.plain, step, None, unused)

    def step(self):
        for optimizer in (self.optimizer, *self.references):
            optimizer.step()
            optimizer.zero_grad()

    def train(self, *steps):
        for step in steps:
            self.backward(step, unused=[step])
            self.step()
        return self

    def check(self, oracle=None):
        oracle = oracle or self
        wanted = [p for r in oracle.references for group in r.param_groups for p in group["params"]]
        assert_identical(masters_of(self.optimizer), [param.detach() for param in wanted])
        for param, twin in zip(self.module, oracle.plain, strict=True):
            assert_identical(param.detach(), twin.detach().to(param.dtype))


@on_ranks(1, 2, 3)
@pytest.mark.parametrize(
    ("kind", "dtypes", "setup", "overlap"),
    [
        (optim.Muon, (FP32,), "plain", False),
        (optim.Muon, (BF16, FP32, FP32), "late", True),
        (optim.Adafactor, (BF16,), "plain", True),
        (optim.Muon, (BF16, BF16, FP32), "staged", False),
    ],
)
def test_the_result_is_the_unsharded_one(rank, kind, dtypes, setup, overlap):
    run = Run(rank, dtypes, kind, wrapping={"setup": setup}, overlap_gather=overlap).train(0, 1, 2)
    # A second sync without zeroing.
    run.backward(3), run.backward(4)
    run.step()
    run.check()
    states = [run.optimizer.state[param] for param in run.module if param.dim() == 2]
    here = torch.tensor(["held_by_rank" not in state for state in states], device=rank.device)
    assert (sum(rank.gather(here.int())) == 1).all() and here.any()


@on_ranks(4)
@pytest.mark.parametrize("names", ["aaaa", "abab"])
def test_on_a_16_bit_wire(rank, names):
    with placed(rank, names) as group:
        for shard_grads in (False, True):
            wrapping = {"process_group": group, "wire_dtype": BF16, "shard_grads": shard_grads}
            Run(rank, wrapping=wrapping | {"bucket_cap_mb": 0.002}).train(0, 1).check()


@on_ranks(2)
def test_the_gradient_is_unscaled_and_clipped_before_muon_sees_it(rank):
    runs = [Run(rank, shard=shard, max_grad_norm=1, loss_scale=4.0) for shard in (False, True)]
    for run in runs:
        run.optimizer.scale_loss(
            sum((rank.index + 1) * p.sin().sum() for p in run.module)
        ).backward()
        run.optimizer.step()
    torch.testing.assert_close(runs[1].optimizer.grad_norm, runs[0].optimizer.grad_norm)
    torch.testing.assert_close(*(run.optimizer.full_state_dict()["state"] for run in runs))


@pytest.mark.cpu_only
@on_ranks(4)
def test_the_traffic_is_adamws(rank):
    def bytes_sent(kind):
        module = nn.ParameterList(torch.zeros(64, 96, dtype=BF16) for _ in range(8))
        optimizer = MixedPrecisionOptimizer(kind(module.parameters()), shard=True)
        model = wrap(module, process_group=group, bucket_cap_mb=0.05)
        with model.no_sync():
            backward(module, 0, rank)
        with BytesLeaving(rank, "abcd") as counter:
            optimizer.step()
        total = torch.tensor(counter.of_this_node())
        dist.all_reduce(total)
        return total.item()

    with placed(rank, "abcd") as group:
        assert bytes_sent(optim.Muon) == pytest.approx(bytes_sent(optim.AdamW), rel=0.01)


@on_ranks(3)
def test_state_moves_between_ranks_buckets_and_modes(rank, tmp_path):
    straight = Run(rank, (BF16,), optim.Adafactor).train(*range(5))
    pair = dist.new_group([0, 1])
    stages = [(3, True, 1), (2, True, 0.001), (3, False, 1), (3, True, 0.004), (2, False, 1)]
    for step, (world, shard, cap) in enumerate(stages):
        group = pair if world == 2 else dist.group.WORLD
        if rank.index < world:
            wrapping = {"parallel_groups": ParallelGroups(data=group), "bucket_cap_mb": cap}
            among = type(rank)(rank.index, world, rank.device)
            run = Run(among, (BF16,), optim.Adafactor, step, wrapping, shard=shard)
            if step:
                load_checkpoint(tmp_path, run.model, run.optimizer, process_group=group)
            save_checkpoint(tmp_path, run.train(step).model, run.optimizer, process_group=group)
        dist.barrier()
    if rank.index < 2:
        run.check(straight)


@on_ranks(2)
@pytest.mark.parametrize("way", ["own", "full", "pickle", "torch's checkpoint", "torch's full"])
def test_each_way_of_saving_resumes_exactly(rank, way, tmp_path):
    first, second = Run(rank, (BF16,)).train(0, 1), Run(rank, (BF16,), seed=1)
    if way == "pickle":
        second.model, second.optimizer = copy.deepcopy((first.model, first.optimizer))
        second.module = second.model.module
    elif way == "torch's checkpoint":
        saved, read = (
            dcp_state.get_optimizer_state_dict(r.model, r.optimizer) for r in (first, second)
        )
        dcp.save(saved, checkpoint_id=tmp_path)
        dcp.load(read, checkpoint_id=tmp_path)
        dcp_state.set_optimizer_state_dict(second.model, second.optimizer, read)
    elif way == "torch's full":
        full = {"options": dcp_state.StateDictOptions(full_state_dict=True)}
        saved = dcp_state.get_optimizer_state_dict(first.model, first.optimizer, **full)
        dcp_state.set_optimizer_state_dict(second.model, second.optimizer, saved, **full)
    else:
        get = first.optimizer.state_dict if way == "own" else first.optimizer.full_state_dict
        second.optimizer.load_state_dict(get())
    second.model.load_state_dict(first.model.state_dict())
    second.train(2, 3).check(first.train(2, 3))


@on_ranks(2)
def test_another_ranks_state_dict_is_not_taken_for_a_fresh_start(rank):
    def build(**options):
        model = wrap(nn.ParameterList(torch.ones(16, 16, device=rank.device) for _ in range(2)))
        return model, MixedPrecisionOptimizer(optim.Muon(model.parameters()), **options)

    model, optimizer = build(shard=True)
    backward(model, 0, rank)
    optimizer.step()
    saved = optimizer.state_dict()
    swapped = saved | {"state": {1 - index: state for index, state in saved["state"].items()}}
    for (_model, other), state in ((build(), saved), (build(shard=True), swapped)):
        with pytest.raises(ValueError, match="left it to rank"):
            other.load_state_dict(state)


@on_ranks(3)
def test_state_follows_new_buckets_and_freezing(rank):
    run = Run(rank, (BF16,), optim.Adafactor).train(0)
    for step, (cap, frozen) in enumerate([(0.001, True), (None, False), (1, False)], 1):
        for module in (run.module, run.plain):
            module[2].requires_grad_(not frozen)
        if cap:
            run.model = wrap(run.module, bucket_cap_mb=cap)
        else:
            run.model.release_grad_buffer()
        run.train(10 + step).check()


@on_ranks(3)
@pytest.mark.parametrize("pending", ["nothing", "a mean", "local sums", "sums on one rank"])
@pytest.mark.parametrize("setup", ["plain", "staged"])
def test_a_later_optimizer_cuts_the_buckets_anew_and_nothing_is_lost(rank, pending, setup):
    module = module_of(rank)
    plain, model = copy.deepcopy(module), wrap(module, setup, bucket_cap_mb=1)
    (muon, sgd), references = inners_of(module), inners_of(plain)
    first = MixedPrecisionOptimizer(sgd, shard=True, overlap_gather=True)
    backward(module, 0, rank), backward(plain, 0)
    first.step(), references[1].step()
    module.zero_grad(), plain.zero_grad()
    if pending != "nothing":
        backward(module, 1, rank), backward(plain, 1)
    if pending == "local sums":
        with model.no_sync():
            backward(module, 2, rank), backward(plain, 2)
    if pending == "sums on one rank":
        plain[0].sum().backward()
        if rank.index == 1:
            with model.no_sync():
                (3 * module[0]).sum().backward()
        elif setup == "staged":
            # There every backward is collective.
            with model.no_sync():
                (0 * module[0]).sum().backward()
    second = MixedPrecisionOptimizer(muon, shard=True)
    if pending == "nothing":
        backward(module, 1, rank), backward(plain, 1)
    for optimizer in (first, second, *references):
        optimizer.step()
    assert_identical(module.state_dict(), plain.state_dict())


@on_ranks(2)
def test_an_added_group_and_then_an_optimizer_of_slices(rank):
    module = module_of(rank)
    plain, model = copy.deepcopy(module), wrap(module, bucket_cap_mb=1)
    ours = MixedPrecisionOptimizer(optim.Muon([module[0], module[3]]), shard=True)
    reference = optim.Muon([plain[0], plain[3]])
    for step in range(3):
        backward(model, step, rank), backward(plain, step)
        for optimizer, params in ((ours, module), (reference, plain)):
            if step == 1:
                optimizer.add_param_group({"params": [params[2], params[7]]})
            optimizer.step()
            params.zero_grad()
    assert_identical(module.state_dict(), plain.state_dict())
    backward(model, 3, rank), backward(plain, 3)
    fused(module.parameters(), shard=True).step()
    optim.AdamW(plain.parameters(), lr=0.01).step()
    torch.testing.assert_close(module.state_dict(), plain.state_dict())
