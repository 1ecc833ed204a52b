"""`python -m gradbuf run`."""

import argparse
import os
import sys
from typing import NoReturn

import torch

from gradbuf._install import install

_WIRES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--report", action="store_true", help="print the wrapper's report at exit")
    add("--bucket-cap-mb", type=float, metavar="MIB", help="the size of the largest buckets")
    add("--wire-dtype", choices=_WIRES, help="the dtype in which gradients travel")
    add("--fp32-grads", action="store_true", help="make .grad fp32 for 16-bit parameters too")
    add("--shard-grads", action="store_true", help="keep only this rank's shard of the gradients")
    for flag, meaning in [
        ("--ignored-params", "that are neither broadcast nor reduced"),
        ("--direct-grad-params", "whose layers add into main_grad"),
    ]:
        options = {"type": lambda text: text.split(","), "action": "extend", "default": []}
        add(flag, metavar="NAME,...", help=f"parameters {meaning}", **options)  # type: ignore[arg-type]
    add("-m", "--module", action="store_true", help="SCRIPT is the name of a module")
    # Unlike a pair of positional arguments, this keeps a `--` that follows the script.
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS", help="the program to run")


def run(arguments: argparse.Namespace) -> NoReturn:
    """Becomes the script's own process, so that it runs exactly as under `python SCRIPT`."""
    program = arguments.program[arguments.program[:1] == ["--"] :]
    if not program:
        sys.exit("gradbuf: name a script, as in `torchrun -m gradbuf run train.py ARGS`.")
    try:
        install(
            report=arguments.report,
            bucket_cap_mb=arguments.bucket_cap_mb,
            wire_dtype=_WIRES.get(arguments.wire_dtype),
            fp32_grads=arguments.fp32_grads,
            shard_grads=arguments.shard_grads,
            ignored_params=arguments.ignored_params,
            direct_grad_params=arguments.direct_grad_params,
        )
    except ValueError as error:
        sys.exit(str(error))
    # torchrun passes -u, so that a rank's output is not lost when it is killed.
    flags = ["-u"] * ("-u" in sys.orig_argv[: -len(sys.argv)]) + ["-m"] * arguments.module
    os.execv(sys.executable, [sys.executable, *flags, *program])
