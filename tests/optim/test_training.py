"""200 steps of a small GPT beside torch's AdamW on fp32 masters; see docs/optimizers.md."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.gpt import GPT, sequences
from support.oracle import owned, wrap
from support.ranks import on_ranks
from support.stepping import LR, Lockstep, fused

from gradbuf.kernels.grad_kernel import DTYPES

pytestmark = [pytest.mark.heavy, pytest.mark.parametrize("dtype", DTYPES, ids=str)]
STEPS = 200


def options_for(dtype):
    scale = 1024 if dtype == torch.float16 else None
    return {"shard": True, "overlap_gather": True, "max_grad_norm": 1, "loss_scale": scale}


class SameGradients(Lockstep):
    """Gives torch the reduced gradients too, checked against plain autograd's where that ran.

    Where three ranks' gradients cancel exactly, their rounded thirds do not. Adam divides that
    remainder by eps, which would hide any error of the optimizer's own.
    """

    def gradients(self):
        params = list(self.model.parameters())
        flat = torch.zeros(sum(param.numel() for param in params), device=params[0].device)
        grads = [
            g.view_as(p)
            for g, p in zip(flat.split([p.numel() for p in params]), params, strict=True)
        ]
        for param, grad in zip(params, grads, strict=True):
            owned(param, grad).copy_(owned(param, param.main_grad))
        dist.all_reduce(flat)
        if self.plain.totals:
            means = torch.cat([mean.flatten(1) for mean in self.plain.means()], dim=1)
            assert ((flat - means[0]).abs() <= 2**-19 * means[1]).all()
        return grads


@on_ranks(2, *(pytest.param(world, marks=pytest.mark.not_sim) for world in (1, 3, 4)))
def test_masters_differ_by_rounding_alone(rank, dtype):
    wrapping = {"bucket_cap_mb": 0.02}
    pair = SameGradients(rank, GPT().to(dtype), fused, wrapping=wrapping, **options_for(dtype))
    for step in range(STEPS):
        for model in (pair.model, pair.plain) if step % 10 == 0 else (pair.model,):
            pair.optimizer.scale_loss(model(sequences(rank, step))).backward()
        pair.finish_step()
    share = pair.check(update_error=2**-20)
    assert pair.steps == STEPS and pair.model(sequences(rank, STEPS)) < 0.7
    print(f"{dtype} on {rank.world}: at most {share:.4f} of the allowance")


def losses_with_torch(rank, module, nudge=0):
    masters = [param.detach().float().clone() for param in module.parameters()]
    optimizer = torch.optim.AdamW(masters, lr=LR)
    scale, losses = options_for(module.embedding.dtype)["loss_scale"] or 1, []
    for step in range(STEPS):
        losses.append(module(sequences(rank, step)))
        grads = torch.autograd.grad(losses[-1] * scale, list(module.parameters()))
        flat = torch.cat([grad.flatten().float() for grad in grads]) / (rank.world * scale)
        dist.all_reduce(flat)
        for master, grad in zip(masters, flat.split([m.numel() for m in masters]), strict=True):
            master.grad = grad.view_as(master)
        torch.nn.utils.clip_grad_norm_(masters, 1)
        optimizer.step()
        for master, param in zip(masters, module.parameters(), strict=True):
            param.data.copy_(master.mul_(1 + nudge * (-1) ** step))
    return torch.stack(losses).detach()


@pytest.mark.not_sim
@on_ranks(2)
def test_a_run_of_its_own_strays_no_further_than_torch_does_from_itself(rank, dtype):
    module = GPT().to(rank.device, dtype)
    theirs = losses_with_torch(rank, copy.deepcopy(module))
    # Training amplifies any rounding. This measures how much, with a last bit changed at each step.
    nudged = losses_with_torch(rank, copy.deepcopy(module), nudge=2**-23)
    model = wrap(module, bucket_cap_mb=0.02)
    optimizer = fused(model.parameters(), **options_for(dtype))
    ours = []
    for step in range(STEPS):
        ours.append(model(sequences(rank, step)))
        optimizer.scale_loss(ours[-1]).backward()
        optimizer.step()
        optimizer.zero_grad()
    gap, noise = ((losses - theirs).abs().mean() for losses in (torch.stack(ours), nudged))
    print(f"{dtype}: losses differ by {gap:.1e} on average, and torch's own by {noise:.1e}")
    assert gap <= 10 * noise + 1e-6
