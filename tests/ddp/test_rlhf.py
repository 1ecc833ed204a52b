"""An actor and a critic that generate with their buffers released, and then train."""

import copy

import pytest
import torch
from support.ranks import on_ranks
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import gradbuf

POOL = "huggingface"
pytestmark = pytest.mark.cpu_only
MAX_NORM = 0.2


def wrapped(modules, **options):
    from examples.rlhf import SETTINGS

    models = [gradbuf.DistributedDataParallel(module) for module in modules]
    return models, [
        gradbuf.optim.AdamW(model.parameters(), **SETTINGS, shard=True, **options)
        for model in models
    ]


@pytest.mark.parametrize("overlap_gather", [False, True])
@on_ranks(2)
def test_the_buffers_are_gone_during_generate(rank, overlap_gather):
    from examples import rlhf

    models, optimizers = wrapped(rlhf.build(), overlap_gather=overlap_gather)
    params = [param for model in models for param in model.parameters()]
    torch.manual_seed(rank.index)
    calls = []

    def look(module, inputs):
        if not torch.is_grad_enabled():
            calls.append(module)
            assert all(storage.expired() for storage in storages)
            assert not any(hasattr(p, "main_grad") or p.grad is not None for p in params)

    models[0].module.register_forward_pre_hook(look)
    for _ in range(3):
        storages = [StorageWeakRef(param.main_grad.untyped_storage()) for param in params]
        rlhf.iterate(*models, optimizers)
        assert not any(optimizer.step_skipped for optimizer in optimizers)
    # A forward for each token, and one for the old probabilities.
    assert len(calls) == 3 * (rlhf.ANSWER + 1)
    rank.assert_same_everywhere(params)


@on_ranks(2)
def test_twenty_steps_match_torch_ddp(rank):
    from examples import rlhf

    modules = rlhf.build()
    start = copy.deepcopy(modules)
    theirs = [nn.parallel.DistributedDataParallel(module) for module in copy.deepcopy(modules)]
    references = [torch.optim.AdamW(model.parameters(), **rlhf.SETTINGS) for model in theirs]
    norms = []

    def clip(optimizer, *_):
        norms.append(nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], MAX_NORM))

    for reference in references:
        reference.register_step_pre_hook(clip)
    ours, optimizers = wrapped(modules, max_grad_norm=MAX_NORM)
    torch.manual_seed(rank.index)
    for _ in range(20 // rlhf.EPOCHS):
        # Both learn from one rollout, since a last bit could tip a draw.
        rlhf.learn(*theirs, references, rlhf.iterate(*ours, optimizers))

    assert min(norms) < MAX_NORM < max(norms)
    for models in zip(ours, theirs, start, strict=True):
        mine, torchs, first = (nn.utils.parameters_to_vector(m.parameters()) for m in models)
        print("difference", (mine - torchs).abs().max().item())
        assert (mine - first).abs().max() > 1e-2
        # Adam turns a gradient's rounding error, about 1e-9, into up to lr / eps times as much.
        torch.testing.assert_close(mine, torchs, rtol=0, atol=1e-5)
        rank.assert_same_everywhere([mine])


@on_ranks(2)
def test_the_example_raises_its_reward(rank):
    from examples import rlhf

    rewards = rlhf.main()
    assert rewards[0] < 0.65
    assert rewards[-1] > 0.9
