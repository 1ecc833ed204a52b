"""Fabric with gradbuf, against Fabric with torch's DDP."""

import importlib

import pytest
import torch
from support.installed import installed
from support.ranks import on_ranks

import gradbuf

POOL = "lightning"
pytestmark = pytest.mark.cpu_only

BY_NORM, BY_VALUE = {"max_norm": 0.1}, {"clip_val": 0.1}
BY_LARGEST = BY_NORM | {"norm_type": torch.inf}


def support():
    return (importlib.import_module(f"support.lightning_{name}") for name in ("models", "fabric"))


@on_ranks(2)
def test_the_name_selects_the_strategy_and_unused_heads_need_no_flag(rank):
    m, f = support()
    ours, theirs = f.Run(m.sgd, "gradbuf").train(), f.Run(m.sgd, f.torch_ddp()).train()
    assert type(ours.fabric.strategy) is f.GradbufFabricStrategy
    m.assert_agree(rank, ours.model, theirs.model)
    assert type(f.launch("ddp").strategy) is f.DDPStrategy


@on_ranks(2)
@pytest.mark.parametrize(
    ("optimizer", "jointly", "limit"),
    [
        ("stock", True, BY_NORM),
        ("whole", False, BY_VALUE),
        ("sharded", True, BY_LARGEST),
        ("overlapped_adamw", False, BY_NORM),
    ],
)
def test_accumulation_and_clipping(rank, optimizer, jointly, limit):
    m, f = support()
    ours = f.Run(m.optimizer_named(optimizer), jointly=jointly).train(accumulate=True, **limit)
    theirs = f.Run(m.counterpart(optimizer), f.torch_ddp()).train(accumulate=True, **limit)
    m.assert_agree(rank, ours.model, theirs.model, m.ROUNDING)
    torch.testing.assert_close(ours.norms, theirs.norms, rtol=0, atol=m.ROUNDING)
    assert ours.model._forward_module.report().syncs == m.STEPS


@on_ranks(2)
@pytest.mark.parametrize(
    ("optimizer", "options"), [("stock", {"precision": "bf16-mixed"}), ("sharded", {"fp16": True})]
)
def test_autocast_gives_the_same_bits(rank, optimizer, options):
    m, f = support()
    ours = f.Run(m.optimizer_named(optimizer), **options).train(clip_val=0.1)
    theirs = f.Run(m.sgd, f.torch_ddp(), **options).train(clip_val=0.1)
    m.assert_agree(rank, ours.model, theirs.model)


@on_ranks(2)
@pytest.mark.parametrize(
    ("optimizer", "limit"), [("whole", BY_VALUE), ("sharded", {}), ("sharded_adamw", BY_NORM)]
)
def test_an_overflow_on_one_rank_skips_the_step_and_lowers_the_scale(rank, optimizer, limit):
    m, f = support()
    # In fp16, a last bit of a weight would grow past any tight bound.
    options = {"fp16": True, "autocast": False}
    ours = f.Run(m.optimizer_named(optimizer), **options)
    theirs = f.Run(m.counterpart(optimizer), f.torch_ddp(), **options)
    for run in (ours, theirs):
        run.train(overflow_at=4, **limit)
        assert run.fabric.strategy.precision.scaler.get_scale() == 256 / 2 * 4
    m.assert_agree(rank, ours.model, theirs.model, m.ROUNDING)


@on_ranks(2)
@pytest.mark.parametrize(("optimizer", "limit"), [("whole", BY_VALUE), ("sharded", BY_NORM)])
def test_an_optimizers_loss_scale_is_applied_and_removed(rank, optimizer, limit):
    m, f = support()
    ours = f.Run(m.optimizer_named(optimizer, loss_scale=64)).train(accumulate=True, **limit)
    theirs = f.Run(m.sgd, f.torch_ddp()).train(accumulate=True, **limit)
    m.assert_agree(rank, ours.model, theirs.model, m.ROUNDING)
    torch.testing.assert_close(ours.norms, theirs.norms, rtol=0, atol=m.ROUNDING)


@on_ranks(2)
@pytest.mark.parametrize("optimizer", ["whole", "sharded"])
@pytest.mark.parametrize("scaling", ["fabric", "optimizer"])
def test_a_step_that_is_clipped_and_left_out_leaves_no_trace(rank, optimizer, scaling):
    m, f = support()
    make = m.optimizer_named(optimizer, loss_scale=64 if scaling == "optimizer" else None)
    ours, plain = (f.Run(make, fp16=scaling == "fabric") for _ in range(2))
    ours.backward(0)
    ours.clip(max_norm=1e-3)
    ours.optimizer.optimizer.zero_grad()
    for run in (ours, plain):
        run.train(range(2), clip_val=0.1)
    m.assert_agree(rank, ours.model, plain.model)


@on_ranks(2)
def test_a_plain_backward_is_allowed_unless_the_optimizer_scales(rank):
    m, f = support()
    run = f.Run(m.optimizer_named("whole"))
    run.model(m.batch(0), 0).backward()
    rank.assert_same_everywhere([run.model.trunk[0].weight.main_grad])
    run = f.Run(m.optimizer_named("whole", loss_scale=64))
    with pytest.raises(RuntimeError, match="scaled twice"):
        run.fabric.backward(run.optimizer.scale_loss(run.model(m.batch(0), 0)))
    with pytest.raises(RuntimeError, match=r"call `fabric.backward\(loss\)`"):
        run.model(m.batch(0), 0).backward()


@on_ranks(2)
@pytest.mark.parametrize("optimizer", ["stock", "whole", "sharded"])
def test_a_norm_that_is_not_finite_raises_by_default(rank, optimizer):
    m, f = support()
    run = f.Run(m.optimizer_named(optimizer))
    run.backward(0, torch.inf if rank.index else 1.0)
    with pytest.raises(RuntimeError, match="non-finite"):
        run.clip(max_norm=1.0)


@on_ranks(2)
@pytest.mark.parametrize("optimizer", ["stock", "overlapped_adamw"])
def test_resuming_with_bf16_weights_is_exact(rank, optimizer, tmp_path):
    m, f = support()
    straight, resumed = (f.Run(m.optimizer_named(optimizer), precision="bf16-true") for _ in "ab")
    straight.train(range(4), max_norm=0.1).fabric.save(tmp_path / "saved", straight.state)
    assert torch.load(tmp_path / "saved")["model"].keys() == m.Heads().state_dict().keys()
    resumed.fabric.load(tmp_path / "saved", resumed.state)
    for run in (straight, resumed):
        run.train(range(4, 8), max_norm=0.1)
    m.assert_agree(rank, resumed.model, straight.model)
    m.assert_same_state(resumed.optimizer.state_dict(), straight.optimizer.state_dict())


@on_ranks(2)
def test_gradbufs_checkpoint_takes_fabrics_optimizer(rank, tmp_path):
    m, f = support()
    make = m.optimizer_named("sharded_adamw")
    straight, resumed = (f.Run(make, precision="bf16-true") for _ in "ab")
    straight.train(range(4))
    gradbuf.save_checkpoint(tmp_path, straight.model.module, straight.optimizer)
    gradbuf.load_checkpoint(tmp_path, resumed.model.module, resumed.optimizer)
    for run in (straight, resumed):
        run.train(range(4, 8))
    m.assert_agree(rank, resumed.model, straight.model)
    m.assert_same_state(resumed.optimizer.state_dict(), straight.optimizer.state_dict())


@on_ranks(2)
def test_a_sharded_optimizer_saves_the_state_that_torchs_has(rank, tmp_path):
    m, f = support()
    ours = f.Run(m.optimizer_named("sharded_adamw")).train()
    theirs = f.Run(m.counterpart("sharded_adamw"), f.torch_ddp()).train()
    ours.fabric.save(tmp_path / "saved", ours.state)
    saved = torch.load(tmp_path / "saved")["optimizer"]
    m.assert_same_state(saved, theirs.optimizer.state_dict(), m.ROUNDING)


@on_ranks(2)
def test_a_group_is_added_and_loaded_through_lightnings_wrapper(rank):
    from lightning.pytorch.core.optimizer import LightningOptimizer

    model = gradbuf.DistributedDataParallel(torch.nn.Linear(4, 4))
    inner = torch.optim.SGD([model.module.weight], lr=0.1)
    optimizer = LightningOptimizer(gradbuf.optim.MixedPrecisionOptimizer(inner))
    optimizer.add_param_group({"params": [model.module.bias]})
    optimizer.load_state_dict(optimizer.state_dict())
    expected = model.module.bias.detach() - 0.1
    model(rank.randn(4)).sum().backward()
    optimizer.optimizer.step()
    torch.testing.assert_close(model.module.bias, expected)


@on_ranks(2)
def test_sharded_gradients_with_accumulation_and_clipping(rank):
    m, f = support()
    ours = f.Run(m.optimizer_named("sharded"), f.GradbufFabricStrategy(shard_grads=True))
    theirs = f.Run(m.counterpart("sharded"), f.torch_ddp())
    for run in (ours, theirs):
        run.train(accumulate=True, **BY_LARGEST)
    m.assert_agree(rank, ours.model, theirs.model, m.ROUNDING)
    assert ours.model._forward_module.report().syncs == 2 * m.STEPS


@on_ranks(2)
def test_the_stock_strategy_runs_on_gradbuf_once_it_is_installed(rank):
    m, f = support()
    with installed():
        ours = f.Run(m.sgd, "ddp").train(accumulate=True, **BY_NORM)
    theirs = f.Run(m.sgd, f.torch_ddp()).train(accumulate=True, **BY_NORM)
    assert type(ours.model._forward_module) is gradbuf.DistributedDataParallel
    m.assert_agree(rank, ours.model, theirs.model)
