"""The frameworks' saving and loading, together with features that were built apart from them."""

import errno
from unittest import mock

import pytest
import torch
from support.huggingface_ranks import hosted
from support.oracle import Stack
from support.stepping import assert_identical, snapshot, train

POOL = "huggingface"


@pytest.mark.cpu_only
@hosted
def test_a_disk_that_is_full_from_the_start_raises_on_all_of_the_trainers_ranks(rank, hf, tmp_path):
    from support import huggingface_trainer as trainers

    trainer = trainers.build(trainers.ours, tmp_path, "sharded", max_steps=1)
    trainer.train()
    with (
        mock.patch.object(torch, "save", side_effect=OSError(errno.ENOSPC, "No space")),
        pytest.raises((OSError, RuntimeError), match="No space"),
    ):
        trainer._save_optimizer_and_scheduler(str(tmp_path))


@pytest.mark.accelerator
@hosted
def test_preparing_anew_leaves_offloaded_state_alone(rank, hf):
    def prepare(module, optimizer, **options):
        accelerator = hf.ours(cpu=True, device_placement=False, gradbuf_kwargs=options)
        return accelerator.prepare(optimizer, module)[1], optimizer

    module = Stack(2).to(rank.device)
    run = prepare(module, hf.build_optimizer("sharded", module.parameters()))
    train(rank, *run, [0])
    expected = snapshot(*run)
    run[1].offload_state()
    run = prepare(module, run[1], bucket_cap_mb=0.0001)
    assert_identical(snapshot(*run), expected)
    assert all(value.is_cpu for state in run[1].state.values() for value in state.values())
