"""Times what each way of handling gradients adds to zero_grad() and backward, in one run.

    python benchmarks/gradient_path.py [--json FILE]
    torchrun --nproc-per-node 2 benchmarks/gradient_path.py

The model has GPT-2's 148 bf16 tensors. Its backward hands out gradients that already exist, so the
gradient path is all that is timed. The same model with no wrapper is timed too, and subtracted.
"""

import argparse
import json
import os
import platform
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import gradbuf

BARE = "no wrapper"
BASELINE = "zero + per-tensor add + scale"


def gpt2_shapes(width: int) -> list[tuple[int, ...]]:
    norm = [(width,), (width,)]
    attention = [(3 * width, width), (3 * width,), (width, width), (width,)]
    mlp = [(4 * width, width), (4 * width,), (width, 4 * width), (width,)]
    return [(50257, width), (1024, width), *12 * (norm + attention + norm + mlp), *norm]


class HandOver(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, gradient: torch.Tensor
    ) -> torch.Tensor:
        ctx.gradient = gradient
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        # Autograd adopts a tensor that nobody else refers to without copying it.
        return grad, ctx.gradient.detach(), None


class ReadyGradients(nn.Module):
    def __init__(self, gradients: list[torch.Tensor]) -> None:
        super().__init__()
        self.sources = [gradient.clone() for gradient in gradients]
        self.weights = nn.ParameterList(torch.zeros_like(gradient) for gradient in gradients)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for weight, source in zip(self.weights, self.sources, strict=True):
            x = HandOver.apply(x, weight, source)
        return x


@dataclass
class Contender:
    model: nn.Module
    result: Callable[[nn.Parameter], torch.Tensor]
    before_backward: Callable[[], object] = lambda: None
    after_backward: Callable[[], object] = lambda: None


def per_tensor_accumulation(module: nn.Module, world: int) -> Contender:
    """Megatron's way to an fp32 main_grad, without overlap."""
    params = list(module.parameters())
    buffer = torch.zeros(sum(param.numel() for param in params), device=params[0].device)
    parts = buffer.split([param.numel() for param in params])
    views = {param: part.view_as(param) for param, part in zip(params, parts, strict=True)}

    def accumulate(param: torch.Tensor) -> None:
        views[param].add_(param.grad)
        param.grad = None

    def reduce() -> None:
        dist.all_reduce(buffer.mul_(1 / world))

    for param in params:
        param.register_post_accumulate_grad_hook(accumulate)
    return Contender(module, views.__getitem__, buffer.zero_, reduce)


def contenders(module: Callable[[], nn.Module], world: int) -> dict[str, Contender]:
    def grad(param: nn.Parameter) -> torch.Tensor:
        return param.grad

    def main_grad(param: nn.Parameter) -> torch.Tensor:
        return param.main_grad

    theirs, ours = nn.parallel.DistributedDataParallel, gradbuf.DistributedDataParallel
    return {
        BARE: Contender(module(), grad),
        BASELINE: per_tensor_accumulation(module(), world),
        "torch DDP, bf16 sums": Contender(theirs(module()), grad),
        "torch DDP, bf16 sums, bucket views": Contender(
            theirs(module(), gradient_as_bucket_view=True), grad
        ),
        "gradbuf": Contender(ours(module()), main_grad),
        "gradbuf, fp32_grads=True": Contender(ours(module(), fp32_grads=True), main_grad),
    }


def wall_ms(work: Callable[[], None], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    work()
    return 1000 * (now() - start)


def device_ms(work: Callable[[], None], device: torch.device) -> float:
    """The GPU's share alone, as in training, where the host runs ahead of it."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # About 50 ms, in which the host enqueues all of the work.
    torch.cuda._sleep(100_000_000)
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


Clock = Callable[[Callable[[], None], torch.device], float]


def time_step(contender: Contender, device: torch.device, clock: Clock) -> float:
    def work() -> None:
        contender.model.zero_grad()
        contender.before_backward()
        loss.backward()
        contender.after_backward()

    loss = contender.model(torch.zeros((), device=device, requires_grad=True))
    dist.barrier()
    return clock(work, device)


@dataclass
class Result:
    name: str
    added_ms: float
    quartiles_ms: tuple[float, float]
    ratio: float


def measure(
    device: torch.device, width: int, repeats: int, clock: Clock
) -> tuple[list[Result], str]:
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    # Small integers, which bf16 sums exactly.
    common = [torch.randint(-4, 5, shape, device=device).bfloat16() for shape in gpt2_shapes(width)]
    own = [gradient * (1 + rank % 2) for gradient in common]
    field = contenders(lambda: ReadyGradients(own), world)

    for name, contender in field.items():
        for _ in range(3):
            time_step(contender, device, clock)
        mean = 1 + rank % 2 if name == BARE else 1 + (world // 2) / world
        for param, gradient in zip(contender.model.parameters(), common, strict=True):
            result = contender.result(param)
            tolerance = 2 * world * torch.finfo(result.dtype).eps
            if not torch.allclose(result.float(), gradient.float() * mean, rtol=tolerance, atol=0):
                raise SystemExit(f"{name} gives wrong gradients.")

    times: dict[str, list[float]] = {name: [] for name in field}
    for _ in range(repeats):
        for name, contender in field.items():
            times[name].append(time_step(contender, device, clock))

    bare = statistics.median(times.pop(BARE))
    baseline = statistics.median(times[BASELINE]) - bare
    results = []
    for name, samples in times.items():
        low, median, high = (value - bare for value in statistics.quantiles(samples, n=4))
        results.append(Result(name, median, (low, high), median / baseline))
    numel = sum(gradient.numel() for gradient in common)
    kernel = field["gradbuf"].model.report().kernel
    hardware = f"{platform.machine()}, {torch.get_num_threads()} thread(s) a rank"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    return results, (
        f"{numel:,} bf16 gradients, {world} rank(s), {hardware}, torch {torch.__version__}, "
        f"kernel {kernel}, {repeats} repeats, {clock.__name__}, {bare:.1f} ms with no wrapper"
    )


def print_table(setting: str, results: list[Result]) -> None:
    print(f"{setting}\n{'':<36} {'added ms':>9} {'quartiles':>19} {'ratio':>6}")
    for result in results:
        spread = "{:.2f} to {:.2f}".format(*result.quartiles_ms)
        print(f"{result.name:<36} {result.added_ms:>9.2f} {spread:>19} {result.ratio:>6.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=768, help="768 is GPT-2's")
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    if arguments.width < 1 or arguments.repeats < 2:
        parser.error("--width must be at least 1 and --repeats at least 2")
    # Among them the fallback to the reference kernel.
    warnings.filterwarnings("error", message="gradbuf")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **alone)

    records = []
    for clock in (wall_ms, device_ms) if device.type == "cuda" else (wall_ms,):
        results, setting = measure(device, arguments.width, arguments.repeats, clock)
        records.append({"setting": setting, "results": [asdict(result) for result in results]})
        if dist.get_rank() == 0:
            print_table(setting, results)
    if arguments.json and dist.get_rank() == 0:
        arguments.json.write_text(json.dumps(records, indent=2) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
