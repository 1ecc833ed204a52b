"""Times gradbuf against its peers. docs/benchmarks.md has the method.

python benchmarks/run.py [CASE ...]
python benchmarks/run.py --model my_model.py:build
torchrun --nnodes 2 --nproc-per-node 8 ... benchmarks/run.py steps
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import platform
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from datetime import timedelta
from importlib import metadata
from pathlib import Path

import launch
import models
import torch
import torch.distributed as dist
from cases import CASES
from results import Row, Table
from timing import Setting

PACKAGES = ("torch", "triton", "megatron-core", "deepspeed", "fairscale")
SIMULATOR = Path(__file__).parents[1] / "tests" / "simulator"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"by default all of: {', '.join(CASES)}")
    add("--model", metavar="FILE.py:FUNCTION", help="time whole steps of your own model")
    add("--out", type=Path, default=Path("bench-results"), help="for the JSON, plots and logs")
    add("--repeats", type=int, help="rounds, in place of each case's own number")
    add("--small", action="store_true", help="tiny sizes, to try the script")
    add("--cpu", action="store_true", help="even if there is a GPU")
    arguments = parser.parse_args()
    if unknown := [case for case in arguments.cases if case not in CASES]:
        parser.error(f"there is no case '{unknown[0]}'. Choose from: {', '.join(CASES)}")
    if arguments.repeats is not None and arguments.repeats < 2:
        parser.error("--repeats must be at least 2")
    if arguments.model:
        try:
            models.split_model_argument(arguments.model)
        except ValueError as error:
            parser.error(str(error))
        if set(arguments.cases) - {"steps", "slow-link"}:
            parser.error("--model applies to the cases steps and slow-link only")
    arguments.cases = arguments.cases or (["steps"] if arguments.model else list(CASES))
    arguments.cpu = arguments.cpu or not torch.accelerator.is_available()
    return arguments


def hardware(device: torch.device) -> str:
    if device.type == "sim":
        return "SIMULATED device: these figures say nothing about a GPU"
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_name(device)
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else platform.machine()
    cores, threads = len(os.sched_getaffinity(0)), torch.get_num_threads()
    return f"{processor}, {cores} core(s), {threads} thread(s) a rank"


def skipped(case: str, reason: str) -> Table:
    return Table(case, "not run", [Row("all contenders", skipped=reason)])


def as_a_rank(arguments: argparse.Namespace, folder: str | None) -> Iterator[Table]:
    # Among them the fallback to the reference kernel.
    warnings.filterwarnings("error", message="gradbuf")
    device = torch.device("cpu")
    if not arguments.cpu:
        device = torch.device(
            torch.accelerator.current_accelerator().type, int(os.environ["LOCAL_RANK"])
        )
        torch.accelerator.set_device_index(device.index)
    world = int(os.environ["WORLD_SIZE"])
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=dist.FileStore(f"{folder}/store") if folder else None,
        rank=int(os.environ["RANK"]),
        world_size=world,
        timeout=timedelta(minutes=10),
    )
    setting = Setting(device, arguments.repeats, arguments.small, arguments.model)
    # The memory cases change how this process allocates.
    for case in sorted(arguments.cases, key=lambda case: case.endswith("memory")):
        if CASES[case].slow_link and not folder:
            yield skipped(case, "under torchrun the link is your own")
            continue
        for table in CASES[case].run(setting):
            table.setting = f"{world} rank(s), {hardware(device)}"
            yield table
    dist.barrier()
    dist.destroy_process_group()


def with_own_ranks(arguments: argparse.Namespace) -> Iterator[Table]:
    options = [
        f"--{key}={vars(arguments)[key]}" for key in ("model", "repeats") if vars(arguments)[key]
    ]
    options += ["--small"] * arguments.small
    for name in arguments.cases:
        case = CASES[name]
        if case.slow_link and (reason := launch.why_no_slow_link()):
            yield skipped(name, reason)
            continue
        # Agreements travel as CPU tensors, and NCCL would go around the slow link.
        cpu = arguments.cpu or case.slow_link or name == "agreement"
        ranks = min(case.ranks, 4) if arguments.small else case.ranks
        ranks = ranks if cpu else min(ranks, torch.accelerator.device_count())
        command = [__file__, name, *options, *["--cpu"] * cpu]
        if case.simulated:
            ranks, command = case.ranks, [str(SIMULATOR), __file__, name, *options]
        yield from launch.run_ranks(command, ranks, case.slow_link, arguments.out / f"{name}.log")


def versions() -> dict[str, str]:
    installed = {package.name.replace("_", "-"): package for package in metadata.distributions()}
    return {name: metadata.version(name) for name in PACKAGES if name in installed}


def publish(coming: Iterable[Table], out: Path) -> None:
    """A case that fails loses none of the results before it."""
    out.mkdir(parents=True, exist_ok=True)
    tables, packages = [], versions()
    print(", ".join(f"{name} {version}" for name, version in packages.items()), end="\n\n")
    for table in coming:
        tables.append(table)
        print(table, end="\n\n", flush=True)
        record = {"versions": packages, "tables": list(map(dataclasses.asdict, tables))}
        (out / "results.json").write_text(json.dumps(record, indent=1) + "\n")
    try:
        import plots
    except ModuleNotFoundError as error:
        print(f"No plots: {error.name} is not installed.")
    else:
        plots.draw(tables, out)
    print(f"The results are in {out}.")


def main() -> None:
    arguments = parse_arguments()
    folder = os.environ.get(launch.FOLDER_VARIABLE)
    if "RANK" not in os.environ:
        return publish(with_own_ranks(arguments), arguments.out)
    tables = as_a_rank(arguments, folder)
    if os.environ["RANK"] == "0" and not folder:
        return publish(tables, arguments.out)
    for table in tables:
        if os.environ["RANK"] == "0":
            with open(f"{folder}/tables", "a") as reports:
                print(json.dumps(dataclasses.asdict(table)), file=reports)


if __name__ == "__main__":
    sys.exit(main())
