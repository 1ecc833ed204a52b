"""PPO on a tiny GPT-2, with an actor and a critic whose gradient buffers are freed to generate.

    torchrun --standalone --nproc-per-node 2 examples/rlhf.py

The reward is the share of generated tokens that are even. It needs transformers, and no download.
"""

import os
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from transformers import GPT2Config, GPT2ForTokenClassification, GPT2LMHeadModel

import gradbuf

VOCABULARY, PROMPT, ANSWER, BATCH, EPOCHS = 16, 2, 4, 32, 2
SETTINGS = {"lr": 3e-3, "eps": 1e-5, "weight_decay": 0.01}


def build() -> tuple[nn.Module, nn.Module]:
    shape = {"vocab_size": VOCABULARY, "n_positions": PROMPT + ANSWER, "n_embd": 32, "n_head": 2}
    options = {"n_layer": 1, "bos_token_id": None, "eos_token_id": None, "num_labels": 1}
    config = GPT2Config(**shape, **options)
    # PPO compares the probabilities of two passes, so dropout stays off.
    return GPT2LMHeadModel(config).eval(), GPT2ForTokenClassification(config).eval()


def generate(actor: nn.Module) -> torch.Tensor:
    prompts = torch.randint(VOCABULARY, (BATCH, PROMPT), device=actor.device)
    mask = torch.ones_like(prompts)
    return actor.generate(prompts, attention_mask=mask, do_sample=True, max_new_tokens=ANSWER)


def rewards_of(tokens: torch.Tensor) -> torch.Tensor:
    return (tokens[:, PROMPT:] % 2 == 0) / ANSWER


def judge(
    actor: nn.Module, critic: nn.Module, tokens: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each generated token's log-probability, and the value of the text before it."""
    logits, values = (model(tokens).logits[:, PROMPT - 1 : -1] for model in (actor, critic))
    return logits.log_softmax(-1).gather(-1, tokens[:, PROMPT:, None])[..., 0], values[..., 0]


def learn(
    actor: nn.Module,
    critic: nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    tokens: torch.Tensor,
) -> None:
    returns = rewards_of(tokens).flip(1).cumsum(1).flip(1)
    with torch.no_grad():
        old_log_probs, old_values = judge(actor, critic, tokens)
    advantages = returns - old_values
    advantages -= advantages.mean(0)
    for _ in range(EPOCHS):
        log_probs, values = judge(actor, critic, tokens)
        ratio = (log_probs - old_log_probs).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        (nn.functional.mse_loss(values, returns) - gain).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def iterate(
    actor: gradbuf.DistributedDataParallel,
    critic: gradbuf.DistributedDataParallel,
    optimizers: Sequence[torch.optim.Optimizer],
) -> torch.Tensor:
    actor.release_grad_buffer()
    critic.release_grad_buffer()
    tokens = generate(actor)
    # The first forward with gradients enabled brings the buffers back.
    learn(actor, critic, optimizers, tokens)
    return tokens


def main(iterations: int = 20) -> list[float]:
    device = torch.device("cpu")
    if dist.get_backend() == "nccl":
        device = torch.device("cuda", torch.cuda.current_device())
    torch.manual_seed(dist.get_rank())
    actor, critic = (gradbuf.DistributedDataParallel(model.to(device)) for model in build())
    optimizers = [
        gradbuf.optim.AdamW(model.parameters(), **SETTINGS, max_grad_norm=1.0, shard=True)
        for model in (actor, critic)
    ]
    rewards = []
    for iteration in range(1, iterations + 1):
        reward = rewards_of(iterate(actor, critic, optimizers)).sum(1).mean()
        dist.all_reduce(reward)
        rewards.append(reward.item() / dist.get_world_size())
        if dist.get_rank() == 0 and (iteration == 1 or iteration % 5 == 0):
            print(f"iteration {iteration:>3}  reward {rewards[-1]:.2f}")
    return rewards


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    main()
    dist.destroy_process_group()
