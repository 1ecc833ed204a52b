"""Megatron Core's GPT, schedule and DistributedOptimizer on gradbuf, dropping random layers.

torchrun --nproc-per-node 2 examples/with_megatron.py
"""

import os
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

if not torch.cuda.is_available():
    # Megatron assumes CUDA.
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    __import__("support.megatron_on_cpu")

from megatron.core import distributed, parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.transformer_config import TransformerConfig

from gradbuf.integrations.megatron import DistributedDataParallel  # in place of Core's

VOCABULARY, LENGTH, BATCH = 32, 16, 4


def forward_step(batches: Iterator[torch.Tensor], model: Any) -> tuple[torch.Tensor, Callable]:
    tokens = next(batches)
    positions = torch.arange(LENGTH, device=tokens.device).expand(BATCH, LENGTH)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=tokens.device).triu(1)
    decoder = model.module.decoder
    layers = decoder.layers
    decoder.layers = torch.nn.ModuleList([layers[0], random.choice(layers[1:])])
    losses = model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:].contiguous())
    decoder.layers = layers
    return losses, lambda losses: (losses.mean(), {"loss": losses.mean().item()})


def counting(device: torch.device) -> Iterator[torch.Tensor]:
    while True:
        first = torch.randint(VOCABULARY, (BATCH, 1))
        yield ((first + torch.arange(LENGTH + 1)) % VOCABULARY).to(device)


def main(steps: int = 20) -> list[float]:
    device = torch.device(torch.cuda.current_device())
    torch.manual_seed(dist.get_rank())
    config = TransformerConfig(
        num_layers=3, hidden_size=32, num_attention_heads=4, use_cpu_initialization=True
    )
    gpt = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH).to(device)
    gpt.model_type = ModelType.encoder_or_decoder
    ddp_config = distributed.DistributedDataParallelConfig(
        overlap_grad_reduce=True, use_distributed_optimizer=True, bucket_size=10_000
    )
    model = DistributedDataParallel(config, ddp_config, gpt)
    model.broadcast_params()
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=0.01, use_distributed_optimizer=True), [model]
    )
    config.no_sync_func = model.no_sync
    config.finalize_model_grads_func = distributed.finalize_model_grads

    losses, batches = [], counting(device)
    for step in range(1, steps + 1):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=batches,
            model=[model],
            num_microbatches=2,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
        )
        optimizer.step()
        losses.append(reports[-1]["loss"])
        if dist.get_rank() == 0 and (step == 1 or step % 5 == 0):
            print(f"step {step:>3}  loss {losses[-1]:.3f}")
    if dist.get_rank() == 0:
        print(model.report())
    return losses


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    parallel_state.initialize_model_parallel()
    if torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    main()
    dist.destroy_process_group()
