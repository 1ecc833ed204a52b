"""Measures how far the mean gradient is from the exact one, for each way of sending 16 bits.

    torchrun --nproc-per-node 4 benchmarks/wire_error.py

Each rank's gradient is 2^20 independent normal values. The error is the L2 norm of the difference
from the float64 mean, over that mean's norm.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import gradbuf

NUMEL = 2**20
HOOKS = {
    torch.bfloat16: default_hooks.bf16_compress_hook,
    torch.float16: default_hooks.fp16_compress_hook,
}


def error(grad: torch.Tensor, wire: torch.dtype, way: str) -> float:
    """Over rank 0's shard."""
    weights = nn.ParameterList([torch.zeros(NUMEL)])
    model = gradbuf.DistributedDataParallel(
        weights, wire_dtype=torch.float32 if way == "hook" else wire
    )
    if way == "hook":
        model.register_comm_hook(None, HOOKS[wire])
    if way == "sharded":
        gradbuf.optim.AdamW(model.parameters(), shard=True)
    weights[0].backward(grad)
    exact = grad.double() / dist.get_world_size()
    dist.all_reduce(exact)
    shard = slice(NUMEL // dist.get_world_size())
    return float((weights[0].main_grad - exact)[shard].norm() / exact[shard].norm())


def main() -> None:
    dist.init_process_group("gloo")
    grad = torch.randn(NUMEL, generator=torch.Generator().manual_seed(dist.get_rank()))
    lines = [f"{dist.get_world_size()} ranks", f"fp32: {error(grad, torch.float32, 'whole'):.1e}"]
    for wire in HOOKS:
        sharded, whole, hook = (error(grad, wire, way) for way in ("sharded", "whole", "hook"))
        lines.append(
            f"{wire}: sharded {sharded:.1e}, unsharded {whole:.1e}, torch's hook {hook:.1e}"
        )
    if dist.get_rank() == 0:
        print(*lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
