"""gradbuf's Accelerator beside Accelerate's own, which wraps in torch's DDP."""

import functools
import gc
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import host_checks
from support.huggingface_ranks import hosted
from torch import nn

import gradbuf

POOL = "huggingface"
pytestmark = pytest.mark.cpu_only
ROOT = Path(__file__).parents[2]
OPTIMIZERS = ["stock", "whole", "sharded", "overlapped", "mixed"]


class Heads(nn.Module):
    """Two heads that take turns, one that is never used, and a tied weight."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.blocks[2].weight = self.blocks[0].weight
        self.a, self.b, self.c = (nn.Linear(8, 3) for _ in range(3))

    def forward(self, x, head="a"):
        x = x.to(self.blocks[0].weight.dtype)
        for block in self.blocks:
            x = block(x).tanh()
        self.computed_in = x.dtype
        return getattr(self, head)(x)


class Run:
    def __init__(
        self, rank, hf, host, kind="stock", dtype=torch.float32, options=None, ddp=None, **kwargs
    ):
        hf.forget_state()
        ddp = dict(ddp or {}, find_unused_parameters=host is hf.theirs)
        handlers = [hf.host.DistributedDataParallelKwargs(**ddp)]
        kwargs.setdefault("gradient_accumulation_steps", 2)
        self.rank, self.norms, self.skipped = rank, [], []
        self.accelerator = host(cpu=True, kwargs_handlers=handlers, **kwargs)
        if kwargs.get("mixed_precision") == "fp16":
            hf.use_fp16(self.accelerator, 1024.0)
        torch.manual_seed(rank.index)
        self.module = Heads().to(dtype)
        optimizer = hf.build_optimizer(kind, self.module.parameters(), **options or {})
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.99**step)
        self.scheduler, self.optimizer, self.model = self.accelerator.prepare(
            scheduler, optimizer, self.module
        )

    def loss(self, step, part):
        x = self.rank.randn(4, 8, seed=10 * step + part)
        head = "ab"[(step + self.rank.index * (step % 3 == 0)) % 2]
        return (self.model(x, head).float() - x[:, :3]).square().mean()

    def train(self, steps=range(20), clip=None, overflow_at=None):
        accelerator = self.accelerator
        for step in steps:
            for part in range(accelerator.gradient_accumulation_steps):
                with accelerator.accumulate(self.model):
                    loss = self.loss(step, part)
                    overflows = (step, part, self.rank.index) == (overflow_at, 0, 1)
                    accelerator.backward(loss * torch.inf if overflows else loss)
                    if accelerator.sync_gradients:
                        self.norms.append((clip or by_norm)(accelerator, self.model))
                    self.optimizer.step()
                    self.scheduler.step()
                    self.optimizer.zero_grad()
            self.skipped.append(accelerator.optimizer_step_was_skipped)
        return torch.cat([p.detach().float().flatten() for p in self.module.parameters()])


def by_norm(accelerator, model):
    return accelerator.clip_grad_norm_(model.parameters(), 0.7)


def by_value(accelerator, model):
    accelerator.clip_grad_value_(model.parameters(), 0.02)
    return torch.zeros(())


def not_at_all(accelerator, model):
    return torch.zeros(())


def by_largest(accelerator, model):
    return accelerator.clip_grad_norm_(model.parameters(), 0.05, torch.inf)


def blocks_only(accelerator, model):
    return accelerator.clip_grad_norm_(model.module.blocks.parameters(), 0.05)


def then_measured(accelerator, model):
    by_norm(accelerator, model)
    return accelerator.clip_grad_norm_(model.parameters(), torch.inf)


def then_by_value(accelerator, model):
    return by_norm(accelerator, model) + by_value(accelerator, model)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@hosted
def test_training_with_unused_heads_matches_torch_ddp(rank, hf, kind):
    theirs = Run(rank, hf, hf.theirs)
    expected = theirs.train()
    ours = Run(rank, hf, hf.ours, kind)
    hf.assert_agree(rank, ours.train(), expected, kind == "stock")
    assert type(theirs.model) is nn.parallel.DistributedDataParallel
    assert ours.model.report().syncs == 20
    assert min(theirs.norms) < 0.7 < max(theirs.norms), theirs.norms
    torch.testing.assert_close(ours.norms, theirs.norms)
    assert ours.scheduler.get_last_lr() == theirs.scheduler.get_last_lr()


@pytest.mark.parametrize("clip", [by_value, by_largest, blocks_only, then_measured, then_by_value])
@hosted
def test_every_way_of_clipping_matches(rank, hf, clip):
    theirs = Run(rank, hf, hf.theirs)
    expected = theirs.train(clip=clip)
    for kind, options in [("whole", {"loss_scale": 256}), ("sharded", {"loss_scale": 256})]:
        ours = Run(rank, hf, hf.ours, kind, options=options)
        hf.assert_agree(rank, ours.train(clip=clip), expected, exactly=False)
        torch.testing.assert_close(ours.norms, theirs.norms)


@hosted
def test_bf16_autocast_matches(rank, hf):
    expected = Run(rank, hf, hf.theirs, mixed_precision="bf16").train()
    ours = Run(rank, hf, hf.ours, mixed_precision="bf16")
    hf.assert_agree(rank, ours.train(), expected, exactly=True)
    assert ours.module.computed_in == torch.bfloat16
    assert ours.accelerator.unwrap_model(ours.model, keep_fp32_wrapper=False) is ours.module
    ours.module(rank.randn(1, 8))
    assert ours.module.computed_in == torch.float32


@pytest.mark.parametrize(
    ("kind", "clip"),
    [
        ("stock", by_norm),
        ("whole", by_norm),
        ("sharded", by_norm),
        ("sharded", by_value),
        ("mixed", not_at_all),
    ],
)
@hosted
def test_a_grad_scaler_skips_an_overflow_and_holds_the_scheduler(rank, hf, kind, clip):
    # fp16 would turn a last-bit difference in a weight into one of 1e-3, and so hide real faults.
    # gradbuf's optimizers therefore get the scaler without the autocast.
    def run(host, optimizer):
        run = Run(rank, hf, host, optimizer, mixed_precision="fp16")
        if kind != "stock":
            run.accelerator.unwrap_model(run.model, keep_fp32_wrapper=False)
        return run, run.train(clip=clip, overflow_at=4)

    (theirs, expected), (ours, found) = run(hf.theirs, "stock"), run(hf.ours, kind)
    hf.assert_agree(rank, found, expected, kind == "stock")
    assert ours.module.computed_in == (torch.float16 if kind == "stock" else torch.float32)
    assert ours.skipped == theirs.skipped == [step == 4 for step in range(20)]
    assert ours.accelerator.scaler.state_dict() == theirs.accelerator.scaler.state_dict()
    assert ours.scheduler.get_last_lr() == theirs.scheduler.get_last_lr()
    torch.testing.assert_close(ours.norms[5:], theirs.norms[5:])


@hosted
def test_grad_norms_leave_a_grad_scalers_scale_out(rank, hf):
    def norms(host, kind, measure):
        run = Run(rank, hf, host, kind, mixed_precision="fp16")
        run.accelerator.unwrap_model(run.model, keep_fp32_wrapper=False)
        run.train(range(3), clip=lambda *_: measure(run))
        return run.norms

    def by_torch(run):
        run.accelerator.unscale_gradients()
        return [
            torch.zeros(()) if p.grad is None else p.grad.norm() for p in run.model.parameters()
        ]

    expected = norms(hf.theirs, "stock", by_torch)
    for kind in ("whole", "sharded"):
        found = norms(hf.ours, kind, lambda run: list(run.optimizer.grad_norms().values()))
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("kind", ["whole", "sharded"])
@hosted
def test_an_optimizers_own_loss_scale_is_applied_once(rank, hf, kind):
    theirs = Run(rank, hf, hf.theirs)
    expected = theirs.train([step for step in range(20) if step != 4])
    ours = Run(rank, hf, hf.ours, kind, options={"loss_scale": "dynamic"})
    hf.assert_agree(rank, ours.train(overflow_at=4), expected, exactly=False)
    assert ours.skipped == [step == 4 for step in range(20)]
    with pytest.raises(RuntimeError, match="scaled twice"):
        ours.accelerator.backward(ours.optimizer.optimizer.scale_loss(ours.loss(0, 0)))

    both = Run(rank, hf, hf.ours, kind, options={"loss_scale": 8}, mixed_precision="fp16")
    with pytest.raises(ValueError, match="loss_scale too"):
        both.train()


@pytest.mark.parametrize(
    ("kind", "dtype", "precision"),
    [(kind, torch.bfloat16, "no") for kind in ("whole", "overlapped", "mixed")]
    + [("stock", torch.float32, "bf16"), ("sharded", torch.float32, "fp16")],
)
@hosted
def test_saved_state_resumes_bit_for_bit(rank, hf, kind, dtype, precision, tmp_path):
    start = functools.partial(Run, rank, hf, hf.ours, dtype=dtype, mixed_precision=precision)
    first = start(kind)
    first.train(range(5))
    first.accelerator.save_state(tmp_path)
    dist.barrier()
    expected = first.train(range(5, 10))
    first.accelerator.load_state(tmp_path)
    assert torch.equal(first.train(range(5, 10)), expected)

    second = start(kind)
    second.accelerator.load_state(tmp_path)
    assert torch.equal(second.train(range(5, 10)), expected)
    rank.assert_same_everywhere([expected])
    if kind != "stock":
        state = torch.load(tmp_path / "optimizer.bin")["state"][0]
        assert (state["exp_avg"].shape, state["exp_avg"].dtype) == ((8, 8), torch.float32)
        assert ("master_weight" in state) == (dtype == torch.bfloat16)


@hosted
def test_state_moves_between_the_stock_accelerator_and_a_sharded_optimizer(rank, hf, tmp_path):
    expected = Run(rank, hf, hf.theirs).train()
    for leg, (host, kind) in enumerate([(hf.theirs, "stock"), (hf.ours, "sharded")] * 2):
        run = Run(rank, hf, host, kind)
        if leg > 0:
            run.accelerator.load_state(tmp_path / str(leg - 1))
        found = run.train(range(5 * leg, 5 * leg + 5))
        run.accelerator.save_state(tmp_path / str(leg))
        dist.barrier()
    hf.assert_agree(rank, found, expected, exactly=False)


@pytest.mark.parametrize("kind", ["whole", "sharded"])
@hosted
def test_gradbufs_checkpoint_takes_a_prepared_optimizer(rank, hf, kind, tmp_path):
    first, second = (Run(rank, hf, hf.ours, kind, torch.bfloat16) for _ in range(2))
    first.train(range(5))
    gradbuf.save_checkpoint(
        tmp_path, first.model, first.optimizer, extra=first.scheduler.state_dict()
    )
    second.scheduler.load_state_dict(
        gradbuf.load_checkpoint(tmp_path, second.model, second.optimizer)
    )
    ours, theirs = (run.optimizer.optimizer.full_state_dict()["state"] for run in (first, second))
    assert "master_weight" in theirs[0]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert torch.equal(first.train(range(5, 10)), second.train(range(5, 10)))


@hosted
def test_saving_sharded_state_on_one_rank_raises(rank, hf, tmp_path):
    run = Run(rank, hf, hf.ours, "sharded")
    run.train(range(1))
    if rank.index == 0:
        with (
            hf.mock.patch("gradbuf._comm.rendezvous.patience", return_value=0.1),
            pytest.raises(RuntimeError, match="not only the main process"),
        ):
            run.accelerator.save_state(tmp_path)
    assert not any(tmp_path.iterdir())


@hosted
def test_preparing_an_optimizer_keeps_its_fp32_state(rank, hf):
    expected = Run(rank, hf, hf.ours, "sharded", torch.bfloat16).train()
    run = Run(rank, hf, hf.ours, "sharded", torch.bfloat16)
    run.train(range(10))
    run.accelerator.free_memory()
    run.model, run.optimizer = run.accelerator.prepare(run.model, run.optimizer.optimizer)
    assert torch.equal(run.train(range(10, 20)), expected)


@hosted
def test_trigger_sync_in_backward_reduces_forwards_made_under_no_sync(rank, hf):
    run = Run(rank, hf, hf.ours, gradient_accumulation_steps=1)
    (run.loss(1, 0) + run.loss(1, 1)).backward()
    expected = run.module.blocks[1].weight.grad.clone()
    run.model.zero_grad()
    with run.accelerator.no_sync(run.model):
        losses = [run.loss(1, 0), run.loss(1, 1)]
        run.accelerator.backward(losses[0])
        assert run.model.report().syncs == 1
        with run.accelerator.trigger_sync_in_backward(run.model):
            run.accelerator.backward(losses[1])
    assert run.model.report().syncs == 2
    torch.testing.assert_close(run.module.blocks[1].weight.grad, expected)


@hosted
def test_keywords_and_comm_hooks_reach_the_wrapper(rank, hf):
    ddp = {"comm_hook": hf.host.DDPCommunicationHookType.FP16, "broadcast_buffers": False}
    # The hook rounds, so only runs that both have it can agree.
    expected = Run(rank, hf, hf.theirs, ddp=ddp).train()
    keywords = {"bucket_cap_mb": 1e-4}
    ours = Run(rank, hf, hf.ours, ddp=ddp | {"bucket_cap_mb": 9}, gradbuf_kwargs=keywords)
    hf.assert_agree(rank, ours.train(), expected, exactly=True)
    assert not ours.model.broadcast_buffers
    assert len(ours.model.report().buckets) > 1
    with pytest.raises(TypeError, match="no_such"):
        hf.ours(cpu=True, gradbuf_kwargs={"no_such": 1})


def assert_reduces(rank, model, module):
    module.zero_grad()
    model(rank.randn(4, 8)).sum().backward()
    rank.assert_same_everywhere([module.blocks[1].weight.grad])


@hosted
def test_prepare_wraps_each_trainable_model_exactly_once(rank, hf):
    accelerator = hf.ours(cpu=True, mixed_precision="bf16")
    module = Heads()
    optimizer = hf.build_optimizer("sharded", module.parameters())
    model, prepared = accelerator.prepare(module, optimizer)
    assert accelerator.prepare(module, optimizer) == (model, prepared)
    assert accelerator.prepare(model, prepared) == (model, prepared)
    assert (accelerator._models, accelerator._optimizers) == ([module], [prepared])
    module.d = nn.Linear(8, 3)
    assert_reduces(rank, accelerator.prepare(module), module)

    wrapped = gradbuf.DistributedDataParallel(Heads())
    assert accelerator.prepare(wrapped) is wrapped
    assert_reduces(rank, wrapped, wrapped.module)
    assert wrapped.module.computed_in == torch.bfloat16

    evaluated = accelerator.prepare_model(Heads(), evaluation_mode=True)
    assert_reduces(rank, accelerator.prepare(evaluated), evaluated)

    frozen = Heads().requires_grad_(False)
    assert accelerator.prepare(frozen) is frozen
    accelerator.prepare(frozen.requires_grad_())
    gc.collect()
    assert_reduces(rank, frozen, frozen)

    with pytest.raises(ValueError, match="torch's DistributedDataParallel"):
        accelerator.prepare(nn.parallel.DistributedDataParallel(Heads()))
    accelerator.free_memory()
    assert type(hf.theirs(cpu=True).prepare(module)) is nn.parallel.DistributedDataParallel


@pytest.mark.parametrize("regional", [False, True])
@hosted
def test_a_compiled_model_matches(rank, hf, regional):
    expected = Run(rank, hf, hf.theirs).train()
    plugin = hf.host.utils.TorchDynamoPlugin(backend="eager", use_regional_compilation=regional)
    ours = Run(rank, hf, hf.ours, "overlapped", dynamo_plugin=plugin)
    hf.assert_agree(rank, ours.train(), expected, exactly=False)
    assert isinstance(ours.model._orig_mod, gradbuf.DistributedDataParallel)
    assert ours.model.report().syncs == 20
    assert ours.accelerator.prepare(ours.model) is ours.model
    assert ours.accelerator.unwrap_model(ours.model, keep_torch_compile=False) is ours.module
    torch.compiler.reset()


@hosted
def test_other_engines_are_refused_by_name(rank, hf):
    for name, variable in [
        ("DeepSpeed", "DEEPSPEED"),
        ("FSDP", "FSDP"),
        ("Megatron", "MEGATRON_LM"),
    ]:
        with (
            hf.launched(rank, **{f"ACCELERATE_USE_{variable}": "true"}),
            pytest.raises(ValueError, match=f"gradbuf: {name}"),
        ):
            hf.ours(cpu=True)
    for name, kwargs in {
        "FSDP": {"fsdp_plugin": hf.host.FullyShardedDataParallelPlugin()},
        "fp8": {"mixed_precision": "fp8"},
        "parallelism_config": {"parallelism_config": hf.host.ParallelismConfig(tp_size=2)},
    }.items():
        with pytest.raises(ValueError, match=f"gradbuf: .*{name}"):
            hf.ours(cpu=True, **kwargs)
    with pytest.raises(RuntimeError, match="cpu=True"):
        hf.ours()


@hosted
def test_the_example_trains_and_resumes(rank, hf, tmp_path):
    main = runpy.run_path(str(ROOT / "examples/with_accelerate.py"))["main"]
    losses = main(["--epochs", "2", "--output", str(tmp_path)])
    assert losses[1] < losses[0]
    hf.forget_state()
    assert main(["--epochs", "1", "--output", str(tmp_path), "--resume"])[0] < losses[1]


def test_the_example_runs_as_one_process_without_a_group(tmp_path):
    command = [sys.executable, "examples/with_accelerate.py", "--epochs=1", f"--output={tmp_path}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "optimizer.bin").exists()


@hosted
def test_sharded_gradients_match_torch_ddp(rank, hf):
    theirs = Run(rank, hf, hf.theirs)
    expected = theirs.train()
    ours = Run(rank, hf, hf.ours, "overlapped", gradbuf_kwargs={"shard_grads": True})
    hf.assert_agree(rank, ours.train(), expected, False)
    assert ours.model.report().syncs == 40
    torch.testing.assert_close(ours.norms, theirs.norms)


@hosted
def test_hooks_other_optimizers_and_the_total_limit_go_with_sharded_state(rank, hf, tmp_path):
    project = hf.host.utils.ProjectConfiguration(
        str(tmp_path), automatic_checkpoint_naming=True, total_limit=1, save_on_each_node=True
    )
    run = Run(rank, hf, hf.ours, "sharded", project_config=project)
    accelerator, other, seen = run.accelerator, nn.Linear(2, 2), []
    accelerator.prepare(other, torch.optim.SGD(other.parameters(), lr=0.5))
    run.train(range(1))
    accelerator.save_state()
    run.train(range(1, 2))
    expected = run.optimizer.optimizer.full_state_dict()["state"]
    accelerator.register_save_state_pre_hook(
        lambda *_: rank.index or seen.append(run.optimizer.state_dict()["state"])
    )
    folder = accelerator.save_state()
    assert list((tmp_path / "checkpoints").iterdir()) == [folder]
    for found in (*seen, torch.load(folder / "optimizer.bin")["state"]):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert len(seen) == (rank.index == 0)
    assert torch.load(folder / "optimizer_1.bin")["param_groups"][0]["lr"] == 0.5
    weights = run.train(range(2, 4))
    accelerator.load_state()
    assert torch.equal(run.train(range(2, 4)), weights)


@hosted
def test_a_failed_save_never_leaves_a_new_model_with_an_old_optimizer(rank, hf, tmp_path):
    run = Run(rank, hf, hf.ours, "sharded")
    run.train(range(1))
    run.accelerator.save_state(tmp_path)
    expected = run.train(range(1, 3))

    def fail_in(function):
        failure = OSError("No space") if rank.index == 0 else None
        with hf.mock.patch(function, side_effect=failure), pytest.raises(Exception, match="space"):
            run.accelerator.save_state(tmp_path)
        dist.barrier()
        assert not list(tmp_path.glob(".*"))

    fail_in("accelerate.utils.other.safe_save_file")
    run.accelerator.load_state(tmp_path)
    assert torch.equal(run.train(range(1, 3)), expected)
    fail_in("gradbuf._checkpoint.one_file._Draft.commit")
    with pytest.raises(ValueError, match="not an optimizer's state_dict"):
        run.accelerator.load_state(tmp_path)


@pytest.mark.parametrize("host", ["accelerate", "trainer"])
@hosted
def test_a_released_checkpoint_of_four_ranks_resumes_on_two(rank, hf, host, tmp_path):
    host_checks.resumes_from_the_release(host, tmp_path, hf.forget_state)


@pytest.mark.heavy
@pytest.mark.parametrize("host", ["accelerate", "trainer"])
@hosted
def test_no_rank_holds_the_whole_state(rank, hf, host, tmp_path):
    host_checks.keeps_the_peak_low(host, tmp_path, hf.forget_state)
