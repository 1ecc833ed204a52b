"""Lightning's Trainer with gradbuf, against the same Trainer with torch's DDP."""

import functools
import importlib
import re
import subprocess
import sys

import pytest
import torch
from support import host_checks
from support.installed import installed
from support.ranks import on_ranks
from support.scripts import ROOT, environment

import gradbuf

POOL = "lightning"
pytestmark = pytest.mark.cpu_only


def support():
    return (importlib.import_module(f"support.lightning_{name}") for name in ("models", "trainer"))


@on_ranks(2)
def test_the_name_selects_the_strategy_and_unused_heads_need_no_flag(rank):
    m, t = support()
    ours, theirs = t.Automatic(m.sgd), t.Automatic(m.sgd)
    assert type(t.fit(ours, "gradbuf").strategy) is t.GradbufStrategy
    t.fit(theirs, t.torch_ddp())
    m.assert_agree(rank, ours, theirs)
    assert type(t.trainer("ddp").strategy) is t.DDPStrategy


@on_ranks(2)
@pytest.mark.parametrize(
    ("optimizer", "clip"), [("stock", "norm"), ("sharded", "value"), ("overlapped_adamw", "norm")]
)
def test_accumulation_and_clipping(rank, optimizer, clip):
    m, t = support()
    options = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": clip}
    # The last step has one batch.
    options |= {"accumulate_grad_batches": 2, "batches": range(2 * m.STEPS - 1)}

    class Counting(t.Automatic):
        def on_train_end(self):
            if isinstance(self.trainer.model, gradbuf.DistributedDataParallel):
                barriers = self.trainer.model._engine_group.dense.reducer.barriers
                assert barriers == m.STEPS * (1 if optimizer == "stock" else 2)

    t.compare(rank, Counting, optimizer, m.ROUNDING, **options)


@on_ranks(2)
@pytest.mark.parametrize(
    ("optimizer", "options"), [("stock", {"fp16": True}), ("sharded", {"precision": "bf16-mixed"})]
)
def test_autocast_gives_the_same_bits(rank, optimizer, options):
    _, t = support()
    clip = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}
    t.compare(rank, t.Automatic, optimizer, 0, **clip, **options)


@on_ranks(2)
@pytest.mark.parametrize(
    ("optimizer", "clip"), [("whole", "norm"), ("sharded", "value"), ("sharded_adamw", "norm")]
)
def test_an_overflow_on_one_rank_skips_the_step_and_lowers_the_scale(rank, optimizer, clip):
    m, t = support()
    # In fp16, a last bit of a weight would grow past any tight bound.
    kind = functools.partial(t.Automatic, autocast=False, overflow_at=4)
    options = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": clip, "fp16": True}
    ours, theirs = t.compare(rank, kind, optimizer, m.ROUNDING, **options)
    assert ours.precision_plugin.state_dict() == theirs.precision_plugin.state_dict()
    assert ours.precision_plugin.scaler.get_scale() == 256 / 2 * 4


@on_ranks(2)
def test_bf16_weights_with_a_stock_optimizer(rank):
    _, t = support()
    t.compare(rank, t.Automatic, "stock", 0, precision="bf16-true")


@on_ranks(2)
@pytest.mark.parametrize(("precision", "scale"), [("bf16-true", None), ("16-true", "dynamic")])
def test_16_bit_weights_train_as_in_a_plain_loop(rank, precision, scale):
    m, t = support()
    make = m.optimizer_named("sharded_adamw", loss_scale=scale)
    ours = t.Automatic(make)
    t.fit(ours, precision=precision, gradient_clip_val=0.1)

    plain = gradbuf.DistributedDataParallel(m.Heads().to(ours.dtype), bucket_cap_mb=0.001)
    optimizer = make(plain.parameters(), max_grad_norm=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.5)
    for number in range(m.STEPS):
        optimizer.scale_loss(plain(m.batch(number).to(ours.dtype), number)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    assert optimizer.skipped_steps < 5
    m.assert_agree(rank, ours, plain)


@on_ranks(2)
@pytest.mark.parametrize(("optimizer", "clip"), [("whole", "norm"), ("sharded", "value")])
def test_an_optimizers_loss_scale_is_applied_and_removed(rank, optimizer, clip):
    m, t = support()
    ours, theirs = (
        t.Manual(m.optimizer_named(optimizer, loss_scale=64), clip),
        t.Manual(m.sgd, clip),
    )
    t.fit(ours)
    t.fit(theirs, t.torch_ddp())
    m.assert_agree(rank, ours, theirs, m.ROUNDING)


@on_ranks(2)
def test_hooks_see_unscaled_gradients(rank):
    m, t = support()

    class Clipping(t.Automatic):
        def on_before_optimizer_step(self, optimizer):
            torch.nn.utils.clip_grad_value_(self.parameters(), 0.1)

    ours, theirs = Clipping(m.optimizer_named("whole", loss_scale=64)), Clipping(m.sgd)
    t.fit(ours)
    t.fit(theirs, t.torch_ddp())
    m.assert_agree(rank, ours, theirs)


@on_ranks(2)
@pytest.mark.parametrize("optimizer", ["stock", "overlapped_adamw"])
def test_manual_optimization_syncs_only_when_asked(rank, optimizer):
    m, t = support()

    class Counting(t.Manual):
        def on_train_end(self):
            assert self.trainer.model.report().syncs == m.STEPS

    ours, theirs = Counting(m.optimizer_named(optimizer)), t.Manual(m.counterpart(optimizer))
    t.fit(ours, t.GradbufStrategy(static_graph=True))
    t.fit(theirs, t.torch_ddp())
    m.assert_agree(rank, ours, theirs, m.ROUNDING)


@on_ranks(2)
@pytest.mark.parametrize(("optimizer", "by_hand"), [("whole", True), ("sharded", False)])
def test_manual_clipping_under_a_grad_scaler_limits_the_true_gradients(rank, optimizer, by_hand):
    m, t = support()

    class Scaled(t.Manual):
        def manual_backward(self, loss):
            with torch.autocast("cpu", enabled=False):
                super().manual_backward(loss)

        def clip_before_step(self, optimizer):
            if by_hand:
                self.trainer.precision_plugin.scaler.unscale_(optimizer)
            super().clip_before_step(optimizer)

    ours = Scaled(m.optimizer_named(optimizer), "norm", autocast=False)
    theirs = t.Manual(m.sgd, "norm")
    t.fit(ours, fp16=True)
    t.fit(theirs, t.torch_ddp())
    m.assert_agree(rank, ours, theirs, m.ROUNDING)


@on_ranks(2)
@pytest.mark.parametrize("optimizer", ["stock", "overlapped_adamw"])
def test_two_optimizers_take_turns(rank, optimizer):
    m, t = support()
    t.compare(rank, t.Adversaries, optimizer, m.ROUNDING)


class _AddsIntoMainGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, bias):
        ctx.bias = bias
        return bias.clone()

    @staticmethod
    def backward(ctx, grad):
        if not hasattr(ctx.bias, "main_grad"):
            return grad
        ctx.bias.main_grad.add_(grad)


@on_ranks(2)
@pytest.mark.parametrize("kind", ["Automatic", "Manual"])
def test_a_layer_that_adds_into_main_grad_survives_zeroing_after_forward(rank, kind):
    m, t = support()

    class Fused(m.Heads):
        def forward(self, x, number):
            return super().forward(x + _AddsIntoMainGrad.apply(self.shift), number)

        def __init__(self, autocast):
            super().__init__(autocast)
            self.shift = torch.nn.Parameter(torch.zeros(6))

    ours, theirs = (getattr(t, kind)(m.sgd, net=Fused) for _ in range(2))
    t.fit(ours, t.GradbufStrategy(direct_grad_params=["net.shift"]), range(3))
    t.fit(theirs, t.torch_ddp(), range(3))
    m.assert_agree(rank, ours, theirs, m.ROUNDING)


@on_ranks(2)
def test_the_hook_registration_that_lightning_makes_on_a_gpu(rank):
    from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    m, t = support()

    buckets = []

    def counting(hook):
        def counted(state, bucket):
            buckets.append(bucket.index())
            return hook(state, bucket)

        return counted

    class Hooked(t.Automatic):
        def on_fit_start(self):
            _register_ddp_comm_hook(
                self.trainer.model, None, default_hooks.allreduce_hook, counting
            )

    ours, theirs = Hooked(m.sgd), t.Automatic(m.sgd)
    t.fit(ours)
    t.fit(theirs, t.torch_ddp())
    m.assert_agree(rank, ours, theirs)
    assert buckets.count(0) == m.STEPS


@on_ranks(2)
@pytest.mark.parametrize(
    ("optimizer", "scale", "options"),
    [
        ("sharded", None, {"fp16": True}),
        (
            "overlapped_adamw",
            gradbuf.optim.DynamicLossScale(growth_interval=3),
            {"precision": "bf16-true"},
        ),
    ],
)
def test_resuming_is_exact_from_during_and_after_fit(rank, optimizer, scale, options, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    m, t = support()
    make = m.optimizer_named(optimizer, **{"loss_scale": scale} if scale else {})
    options = options | {"batches": range(4), "gradient_clip_val": 0.1}

    def final_state(module, **more):
        trainer = t.fit(module, max_epochs=2, **options, **more)
        trainer.save_checkpoint(tmp_path / "end.ckpt")
        return torch.load(tmp_path / "end.ckpt")

    straight = t.Automatic(make)
    expected = final_state(straight)
    saver = ModelCheckpoint(tmp_path, "during")
    first = t.fit(t.Automatic(make), enable_checkpointing=True, callbacks=[saver], **options)
    first.save_checkpoint(tmp_path / "after.ckpt")
    for name in ("during", "after"):
        resumed = t.Automatic(make)
        found = final_state(resumed, resume=tmp_path / f"{name}.ckpt")
        m.assert_agree(rank, resumed, straight)
        (ours,), (theirs,) = found["optimizer_states"], expected["optimizer_states"]
        m.assert_same_state(ours, theirs)
        assert ours["param_groups"] == theirs["param_groups"]
        assert found.get("MixedPrecision") == expected.get("MixedPrecision")


@on_ranks(2)
def test_checkpoints_pass_between_torch_and_the_sharded_optimizer(rank, tmp_path):
    m, t = support()
    kind = functools.partial(t.Automatic, autocast=False)
    trainers = t.compare(rank, kind, "sharded_adamw", m.ROUNDING, fp16=True)
    paths = [tmp_path / "ours.ckpt", tmp_path / "theirs.ckpt"]
    for trainer, path in zip(trainers, paths, strict=True):
        trainer.save_checkpoint(path)
    m.assert_same_state(*(torch.load(path)["optimizer_states"][0] for path in paths), m.ROUNDING)

    ours, theirs = kind(m.optimizer_named("sharded_adamw")), kind(m.counterpart("sharded_adamw"))
    options = {"max_epochs": 2, "fp16": True}
    resumed = t.fit(ours, resume=paths[1], **options)
    t.fit(theirs, t.torch_ddp(), resume=paths[0], **options)
    m.assert_agree(rank, ours, theirs, m.ROUNDING)
    assert resumed.precision_plugin.scaler.get_scale() == 256 * 2 ** (2 * m.STEPS // 6)


@on_ranks(2)
def test_an_early_optimizer_serves_two_fits_with_evaluation_between(rank, tmp_path):
    m, t = support()
    optimizer = "overlapped_adamw"

    def run(make, strategy):
        module = t.Automatic(None)
        made = make(module.parameters())
        module.configure_optimizers = lambda: made
        trainer = t.trainer(strategy, gradient_clip_val=0.1, val_check_interval=5)
        trainer.fit(module, range(10), range(2))
        assert trainer.model is module
        assert not any(hasattr(param, "main_grad") for param in module.parameters())
        calls = (trainer.validate, trainer.test)
        losses = [call(module, range(3), verbose=False)[0]["loss"] for call in calls]
        losses += map(float, trainer.predict(module, range(3)))
        trainer.save_checkpoint(tmp_path / "between.ckpt")
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module, range(10, 20), range(2))
        assert trainer.global_step == m.STEPS
        return module, losses

    ours, found = run(m.optimizer_named(optimizer), None)
    theirs, expected = run(m.counterpart(optimizer), t.torch_ddp())
    m.assert_agree(rank, ours, theirs, m.ROUNDING)
    assert found == pytest.approx(expected, abs=m.ROUNDING)


@on_ranks(2)
def test_a_failed_fit_leaves_the_model_and_the_plugin_as_they_were(rank):
    m, t = support()

    class Failing(t.Automatic):
        def training_step(self, number):
            return self.loss(number) + 1 / (3 - number)

    module = Failing(m.optimizer_named("overlapped_adamw"))
    trainer = t.trainer(fp16=True)
    before = dict(vars(trainer.precision_plugin))
    with pytest.raises(ZeroDivisionError) as kept:
        trainer.fit(module, range(5))
    assert kept.traceback and vars(trainer.precision_plugin) == before
    assert not any(hasattr(param, "main_grad") for param in module.parameters())
    m.assert_agree(rank, module, module)
    with pytest.raises(RuntimeError, match="has no main_grad"):
        trainer.optimizers[0].step()


@on_ranks(2)
def test_what_cannot_work_is_refused_by_name(rank):
    m, t = support()
    scaled = m.optimizer_named("sharded", loss_scale=64)

    class ScalingTwice(t.Manual):
        def loss(self, number):
            return self.optimizers().scale_loss(super().loss(number))

    with pytest.raises(ValueError, match="model_averaging_period"):
        t.GradbufStrategy(model_averaging_period=4)
    with pytest.raises(TypeError, match="bucket_size"):
        t.fit(t.Automatic(m.sgd), t.GradbufStrategy(bucket_size=1))
    with pytest.raises(ValueError, match="float64"):
        t.fit(t.Automatic(scaled), precision="64-true")
    with pytest.raises(ValueError, match="has a loss_scale too"):
        t.fit(t.Automatic(scaled), fp16=True)
    with pytest.raises(ValueError, match="several optimizers"):
        t.fit(t.Adversaries(scaled))
    with pytest.raises(RuntimeError, match="scaled twice"):
        t.fit(ScalingTwice(scaled))


@pytest.mark.parametrize("version", ["2.5.5", "3.0.0"])
def test_another_version_is_refused_before_lightning_is_imported(version, tmp_path, monkeypatch):
    folder = tmp_path / f"lightning-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Name: lightning\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "gradbuf.integrations.lightning", raising=False)
    with pytest.raises(ImportError, match=rf"lightning {version} is not .*>=2\.6,<3"):
        importlib.import_module("gradbuf.integrations.lightning")


@pytest.mark.heavy
def test_the_example_learns_on_ranks_that_lightning_starts(tmp_path):
    env = environment(PYTHONPATH=str(ROOT), CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, ROOT / "examples/with_lightning.py"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", done.stdout))
    assert last < first / 4 and "identical weights" in done.stdout


@on_ranks(2)
def test_sharded_gradients_with_accumulation_and_clipping(rank):
    m, t = support()
    options = {
        "gradient_clip_val": 0.1,
        "accumulate_grad_batches": 2,
        "batches": range(2 * m.STEPS),
    }
    strategy = t.GradbufStrategy(shard_grads=True)
    ours = t.fit(t.Automatic(m.optimizer_named("sharded_adamw")), strategy, **options)
    theirs = t.fit(t.Automatic(m.counterpart("sharded_adamw")), t.torch_ddp(), **options)
    m.assert_agree(rank, ours.lightning_module, theirs.lightning_module, m.ROUNDING)


@on_ranks(2)
@pytest.mark.parametrize("save_last", [True, "link"])
def test_lightnings_housekeeping_goes_with_sharded_state(rank, save_last, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    m, t = support()
    make = m.optimizer_named("sharded_adamw")
    best = {"monitor": "epoch", "mode": "max", "save_top_k": 2}
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_last=save_last, **best)
    options = {"batches": range(2), "callbacks": [saver]}
    straight, first, resumed = (t.Automatic(make) for _ in range(3))
    t.fit(straight, batches=range(2), max_epochs=4)
    t.fit(first, max_epochs=3, enable_checkpointing=True, **options)
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"epoch=1.ckpt", "epoch=2.ckpt", "last.ckpt"}
    loaded = t.Automatic.load_from_checkpoint(tmp_path / "last.ckpt", make_optimizer=make)
    m.assert_agree(rank, loaded, first)
    trainer = t.fit(resumed, resume="last", max_epochs=4, enable_checkpointing=True, **options)
    m.assert_agree(rank, resumed, straight)
    trainer.save_checkpoint(tmp_path / "weights", weights_only=True)
    assert "optimizer_states" not in torch.load(tmp_path / "weights")


@on_ranks(2)
@pytest.mark.parametrize("way", ["hook", "plugin", "url", "strategy"])
def test_whatever_handles_the_state_itself_gets_all_of_it(rank, way, tmp_path):
    import fsspec
    from lightning.pytorch.plugins import TorchCheckpointIO

    m, t = support()
    seen = []

    class Hooked(t.Automatic):
        def on_save_checkpoint(self, checkpoint):
            if way == "hook" and rank.index == 0:
                seen.append({"state": dict(checkpoint["optimizer_states"][0]["state"])})

    class Plugin(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            assert type(checkpoint["optimizer_states"][0]["state"]) is dict
            seen.extend(checkpoint["optimizer_states"])

    plugins = [Plugin()] if way == "plugin" else []
    trainer = t.fit(Hooked(m.optimizer_named("sharded_adamw")), None, range(2), plugins=plugins)
    path = f"memory://{tmp_path.name}" if way == "url" else tmp_path / "saved"
    if way == "strategy":
        seen.append(trainer.strategy.optimizer_state(trainer.optimizers[0]))
    else:
        trainer.save_checkpoint(path)
    theirs = t.fit(t.Automatic(m.counterpart("sharded_adamw")), t.torch_ddp(), range(2))
    if rank.index == 0:
        if way == "url":
            with fsspec.open(path) as stream:
                seen += torch.load(stream)["optimizer_states"]
        m.assert_same_state(*seen, theirs.optimizers[0].state_dict(), m.ROUNDING)


@on_ranks(2)
def test_a_stock_optimizer_keeps_nothing_of_the_mapped_file(rank, tmp_path):
    m, t = support()
    make, path = m.counterpart("sharded_adamw"), tmp_path / "saved"
    t.fit(t.Automatic(make), batches=range(2)).save_checkpoint(path)
    resumed = t.fit(t.Automatic(make), batches=range(2), max_epochs=2, resume=path)
    assert max(int(state["step"]) for state in resumed.optimizers[0].state.values()) == 4
    with open("/proc/self/maps") as maps:
        assert str(path) not in maps.read()


@on_ranks(2)
@pytest.mark.parametrize("host", ["lightning", "fabric"])
def test_a_released_checkpoint_of_four_ranks_resumes_on_two(rank, host, tmp_path):
    host_checks.resumes_from_the_release(host, tmp_path)


@pytest.mark.heavy
@on_ranks(2)
@pytest.mark.parametrize("host", ["lightning", "fabric"])
def test_no_rank_holds_the_whole_state(rank, host, tmp_path):
    host_checks.keeps_the_peak_low(host, tmp_path)


@on_ranks(2)
@pytest.mark.parametrize("kind", ["Automatic", "Manual"])
def test_the_stock_strategy_runs_on_gradbuf_once_it_is_installed(rank, kind):
    m, t = support()

    class Unedited(getattr(t, kind)):
        def on_train_end(self):
            self.wrapper = type(self.trainer.model)

    ours, theirs = Unedited(m.sgd), Unedited(m.sgd)
    with installed():
        t.fit(ours, "ddp")
    t.fit(theirs, t.torch_ddp())
    assert ours.wrapper is gradbuf.DistributedDataParallel
    m.assert_agree(rank, ours, theirs)


@on_ranks(2)
def test_double_precision(rank):
    _, t = support()
    t.compare(rank, t.Automatic, "stock", 0, precision="64-true")
