"""What the benchmarks share: the model's shapes, clocks, the table and the command line."""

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

import torch
import torch.distributed as dist


def gpt2_shapes(width: int) -> list[tuple[int, ...]]:
    norm = [(width,), (width,)]
    attention = [(3 * width, width), (3 * width,), (width, width), (width,)]
    mlp = [(4 * width, width), (4 * width,), (width, 4 * width), (width,)]
    return [(50257, width), (1024, width), *12 * (norm + attention + norm + mlp), *norm]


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


@dataclass
class Result:
    name: str
    median_ms: float
    quartiles_ms: tuple[float, float]
    ratio: float


Measure = Callable[[torch.device, int, int, Clock], tuple[list[Result], str]]


def summarise(times: dict[str, list[float]], baseline: str, less: float = 0) -> list[Result]:
    unit = statistics.median(times[baseline]) - less
    results = []
    for name, samples in times.items():
        low, median, high = (value - less for value in statistics.quantiles(samples, n=4))
        results.append(Result(name, median, (low, high), median / unit))
    return results


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()}, {torch.get_num_threads()} thread(s) a rank"


def print_table(setting: str, results: list[Result]) -> None:
    print(f"{setting}\n{'':<44} {'ms':>9} {'quartiles':>19} {'ratio':>6}")
    for result in results:
        spread = "{:.2f} to {:.2f}".format(*result.quartiles_ms)
        print(f"{result.name:<44} {result.median_ms:>9.2f} {spread:>19} {result.ratio:>6.2f}")


def main(description: str, measure: Measure, default_width: int) -> None:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--width", type=int, default=default_width, help="768 is GPT-2's")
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
