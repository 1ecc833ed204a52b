"""gradbuf's Trainer beside the stock one, which wraps in torch's DDP."""

import functools
import math
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.huggingface_ranks import hosted
from support.installed import installed

import gradbuf

POOL = "huggingface"
pytestmark = pytest.mark.cpu_only
ROOT = Path(__file__).parents[2]
REENTRANT = {
    "activation_checkpointing": True,
    "activation_checkpointing_kwargs": {"use_reentrant": True},
}


def trainers():
    from support import huggingface_trainer

    return huggingface_trainer


def assert_same_logs(ours, theirs, keys=("loss", "grad_norm", "learning_rate", "eval_loss")):
    for key in keys:
        found, expected = (torch.tensor(trainers().logged(each, key)) for each in (ours, theirs))
        torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("settings", "kinds"),
    [
        ({"eval_strategy": "steps", "eval_steps": 7}, ["stock", "whole", "overlapped"]),
        ({"max_grad_norm": 0, "average_tokens_across_devices": False}, ["stock", "sharded"]),
        ({"bf16": True}, ["stock"]),
    ],
)
@hosted
def test_training_with_an_unused_head_matches_torch_ddp(rank, hf, settings, kinds, tmp_path):
    t = trainers()
    theirs = t.build(t.theirs, tmp_path, ddp_find_unused_parameters=True, **settings)
    expected = t.train(theirs)
    assert type(theirs.model_wrapped) is torch.nn.parallel.DistributedDataParallel
    assert min(t.logged(theirs, "grad_norm")) < 0.7 < max(t.logged(theirs, "grad_norm"))
    for kind in kinds:
        ours = t.build(t.ours, tmp_path, kind, ddp_find_unused_parameters=False, **settings)
        hf.assert_agree(rank, t.train(ours), expected, kind == "stock")
        assert_same_logs(ours, theirs)
        report = ours.model_wrapped.report()
        assert (report.syncs, set(report.unused)) == (20, {"spare.weight", "spare.bias"})
        # The hosts meet at the end of backward, and once more for gradbuf's optimizer.
        barriers = ours.model_wrapped._engine_group.dense.reducer.barriers
        assert barriers == (20 if kind == "stock" else 40)
    if "overlapped" in kinds:
        extra = {"gradbuf_kwargs": {"shard_grads": True}}
        ours = t.build(t.ours, tmp_path, "sharded", extra=extra, **settings)
        hf.assert_agree(rank, t.train(ours), expected, False)
        assert_same_logs(ours, theirs)
        assert ours.model_wrapped.report().syncs > 20


@hosted
def test_lora_under_reentrant_checkpointing_matches(rank, hf, tmp_path):
    t = trainers()
    settings = {"ddp_find_unused_parameters": False, "max_grad_norm": 0.01, **REENTRANT}
    expected = t.train(t.build(t.theirs, tmp_path, model=t.gpt2(lora=True), **settings))
    assert not torch.equal(expected, hf.weights(t.gpt2(lora=True)))
    del settings["ddp_find_unused_parameters"]
    for kind in ("stock", "sharded"):
        ours = t.build(t.ours, tmp_path, kind, t.gpt2(lora=True), **settings)
        hf.assert_agree(rank, t.train(ours), expected, kind == "stock")


@hosted
def test_an_overflow_skips_the_step_and_holds_the_scheduler(rank, hf, tmp_path):
    t = trainers()

    def run(host, kind, **settings):
        class Overflowing(host):
            def compute_loss(self, model, *args, **kwargs):
                # fp16 would turn last-bit differences into ones that hide faults.
                self.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
                loss = super().compute_loss(model, *args, **kwargs)
                return loss * math.inf if (self.state.global_step, rank.index) == (4, 1) else loss

        trainer = t.build(Overflowing, tmp_path, kind, **settings)
        return trainer, t.train(trainer)

    theirs, expected = run(t.theirs, "stock", fp16=True)
    assert theirs.lr_scheduler.last_epoch == 19
    for settings in ({"fp16": True}, {"options": {"loss_scale": "dynamic"}}):
        ours, found = run(t.ours, "sharded", **settings)
        hf.assert_agree(rank, found, expected, exactly=False)
        assert_same_logs(ours, theirs, ["learning_rate"])


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        ("stock", {}),
        ("overlapped", {"dtype": torch.bfloat16}),
        ("mixed", {"dtype": torch.bfloat16}),
        ("sharded", {"lora": True}),
    ],
)
@hosted
def test_a_checkpoint_resumes_bit_for_bit(rank, hf, kind, model, tmp_path):
    t = trainers()
    build = functools.partial(
        t.build, t.ours, tmp_path, kind, max_steps=8, save_strategy="steps", save_steps=5
    )
    expected = t.train(build(t.gpt2(dropout=0.1, **model)))
    dist.barrier()
    checkpoint = tmp_path / "checkpoint-5"
    resumed = build(t.gpt2(dropout=0.1, **model))
    assert torch.equal(t.train(resumed, resume_from_checkpoint=str(checkpoint)), expected)
    assert resumed.model_wrapped.report().syncs == 3
    rank.assert_same_everywhere([expected])
    state = torch.load(checkpoint / "optimizer.pt")["state"][0]
    assert state["exp_avg"].shape == resumed.optimizer.param_groups[0]["params"][0].shape


@hosted
def test_training_twice_and_loading_the_best_model_match(rank, hf, tmp_path):
    t = trainers()

    def run(host, kind):
        schedule = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 3}
        # The highest loss counts as the best, so that an early checkpoint is loaded.
        best = {"metric_for_best_model": "loss", "greater_is_better": True, "save_steps": 3}
        trainer = t.build(
            host,
            tmp_path / kind,
            kind,
            max_steps=6,
            load_best_model_at_end=True,
            **schedule,
            **best,
        )
        trainer.train()
        assert trainer.state.best_global_step == 3
        assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
        return t.train(trainer)

    hf.assert_agree(rank, run(t.ours, "overlapped"), run(t.theirs, "stock"), exactly=False)


@pytest.mark.parametrize("backend", [None, "eager"])
@hosted
def test_evaluating_first_does_not_leave_the_model_unwrapped(rank, hf, backend, tmp_path):
    t = trainers()
    expected = t.train(t.build(t.theirs, tmp_path, max_steps=3))
    ours = t.build(t.ours, tmp_path, max_steps=3, torch_compile_backend=backend)
    # Tracing GPT-2 takes long, and what is tested is the order of the wrappers.
    with torch.compiler.set_stance("force_eager"):
        ours.evaluate()
        hf.assert_agree(rank, t.train(ours), expected, exactly=True)
    assert hasattr(ours.model_wrapped, "_orig_mod") == (backend is not None)
    assert ours.model_wrapped.report().syncs == 3


@hosted
def test_a_second_trainer_takes_the_model_over(rank, hf, tmp_path):
    t = trainers()

    def run(host, kinds):
        model = t.gpt2()
        both = [t.build(host, tmp_path, kind, model, max_steps=2) for kind in kinds]
        return [t.train(trainer) for trainer in both][-1]

    found = run(t.ours, ["sharded", "whole"])
    hf.assert_agree(rank, found, run(t.theirs, ["stock", "stock"]), exactly=False)


@hosted
def test_a_subclass_gets_the_wrapper_and_its_keywords(rank, hf, tmp_path):
    t = trainers()

    class Mine(t.ours, t.transformers.Seq2SeqTrainer):
        pass

    arguments = t.transformers.Seq2SeqTrainingArguments(
        tmp_path, max_steps=2, use_cpu=True, ddp_broadcast_buffers=False, save_strategy="no"
    )
    keywords = {"bucket_cap_mb": 1e-3}
    trainer = Mine(t.gpt2(rank.index), arguments, None, t.passages(44), gradbuf_kwargs=keywords)
    rank.assert_same_everywhere([t.train(trainer)])
    assert isinstance(trainer.model_wrapped, gradbuf.DistributedDataParallel)
    assert not trainer.model_wrapped.broadcast_buffers
    assert len(trainer.model_wrapped.report().buckets) > 1


@hosted
def test_unsupported_options_are_refused_by_name(rank, hf, tmp_path):
    t = trainers()
    for name, settings in {
        "FSDP": {"fsdp": True},
        "lomo": {"optim": "lomo"},
        "layerwise": {"optim": "galore_adamw_layerwise"},
    }.items():
        with hf.launched(rank), pytest.raises(ValueError, match=f"gradbuf: .*{name}"):
            t.build(t.ours, tmp_path, **settings)
    with pytest.raises(RuntimeError, match="no parameter is trainable"):
        t.build(t.ours, tmp_path, model=t.gpt2().requires_grad_(False)).train()
    trainer = t.build(t.ours, tmp_path, "sharded")
    # Set late, so that the Trainer installs no signal handler in this process.
    trainer.args.enable_jit_checkpoint = True
    with pytest.raises(ValueError, match="enable_jit_checkpoint"):
        trainer.train()


@pytest.mark.parametrize("flags", [[], ["--lora"]])
@hosted
def test_the_example_lowers_the_held_out_loss(rank, hf, flags, tmp_path):
    model, text = tmp_path / "model", tmp_path / "text"
    if rank.index == 0:
        trainers().save_tiny_pretrained(model)
        text.write_text("a bad cab " * 60)
    dist.barrier()
    main = runpy.run_path(str(ROOT / "examples/finetune_gpt2.py"))["main"]
    paths = [f"--model={model}", f"--text={text}", f"--output={tmp_path / 'out'}"]
    before, after = main([*paths, "--steps=4", "--length=10", *flags])
    assert after < before
    saved = "adapter_model.safetensors" if flags else "model.safetensors"
    assert (tmp_path / "out/checkpoint-4" / saved).exists()


@hosted
def test_a_subclass_takes_the_optimizers_class_whatever_its_other_base(rank, hf, tmp_path):
    t = trainers()

    class Forwarding(t.transformers.Seq2SeqTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

        def _save_optimizer_and_scheduler(self, output_dir):
            if self.args.should_save:
                torch.save(self.optimizer.state_dict(), tmp_path / "elsewhere.pt")

    class Mine(t.ours, Forwarding):
        pass

    arguments = t.transformers.Seq2SeqTrainingArguments(tmp_path, max_steps=1, use_cpu=True)
    sharded = {"optimizer_cls_and_kwargs": (gradbuf.optim.AdamW, {"shard": True})}
    trainer = Mine(t.gpt2(), arguments, train_dataset=t.passages(44), **sharded)
    trainer.train()
    expected = trainer.optimizer.optimizer.full_state_dict()["state"]
    found = torch.load(tmp_path / "elsewhere.pt")["state"]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="not both"):
        Mine(t.gpt2(), arguments, optimizers=(trainer.optimizer, None), **sharded)


@pytest.mark.parametrize("only_model", [False, True])
@hosted
def test_old_checkpoints_of_a_sharded_run_are_rotated(rank, hf, only_model, tmp_path):
    t = trainers()
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 2}
    listings = []
    for host, kind in ((t.theirs, "stock"), (t.ours, "sharded")):
        folder = tmp_path / kind
        t.build(host, folder, kind, max_steps=3, save_only_model=only_model, **saving).train()
        dist.barrier()
        listings.append({str(path.relative_to(folder)) for path in folder.rglob("*")})
    assert listings[0] == listings[1] and "checkpoint-1" not in listings[1]
    assert ("checkpoint-3/optimizer.pt" in listings[1]) != only_model


@hosted
def test_the_stock_trainer_runs_on_gradbuf_once_it_is_installed(rank, hf, tmp_path):
    t = trainers()
    expected = t.train(t.build(t.theirs, tmp_path, ddp_find_unused_parameters=True))
    with installed():
        unedited = t.build(t.theirs, tmp_path, ddp_find_unused_parameters=False)
        hf.assert_agree(rank, t.train(unedited), expected, exactly=True)
    assert type(unedited.model_wrapped) is gradbuf.DistributedDataParallel
