"""TRL's trainers with gradbuf's Trainer as a first base, beside the same run on torch's DDP."""

import pytest
import torch
import torch.distributed as dist
from support.huggingface_ranks import hosted

import gradbuf

POOL = "huggingface"
pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
@hosted
def test_it_matches_torch_ddp_and_resumes_a_sharded_optimizer(rank, hf, method, tmp_path):
    from support.huggingface_trainer import gpt2, train
    from support.huggingface_trl import build

    theirs = build(method, tmp_path / "theirs")
    expected = train(theirs)
    assert type(theirs.model_wrapped) is torch.nn.parallel.DistributedDataParallel
    assert (expected - hf.weights(gpt2())).abs().max() > hf.LR

    settings = {"lr": hf.LR, "eps": hf.EPS}
    ours = build(method, tmp_path / "stock", (torch.optim.AdamW, settings))
    hf.assert_agree(rank, train(ours), expected, exactly=True)
    assert ours.model_wrapped.report().syncs == 4

    sharded = (gradbuf.optim.AdamW, settings | {"shard": True})
    found = train(build(method, tmp_path, sharded))
    hf.assert_agree(rank, found, expected, exactly=False)
    dist.barrier()
    resumed = build(method, tmp_path / "resumed", sharded)
    with hf.mock.patch("torch.load", wraps=torch.load) as load:
        checkpoint = str(tmp_path / "checkpoint-2")
        assert torch.equal(train(resumed, resume_from_checkpoint=checkpoint), found)
    (call,) = (call for call in load.call_args_list if "optimizer" in str(call.args[0]))
    assert call.kwargs["mmap"] and isinstance(resumed.optimizer.optimizer, gradbuf.optim.AdamW)
