"""The command line, and `check`, which builds the extension and verifies the kernels."""

import argparse
import functools
import platform
import sys
from collections.abc import Callable
from importlib import metadata

import torch

import gradbuf
from gradbuf import _build, _devices
from gradbuf._checkpoint import export
from gradbuf._install import command
from gradbuf.kernels import grad_kernel, step_kernels


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _build_extension() -> str:
    _build.load()
    return _build.build_key()


def _check_device(device: torch.device) -> str:
    chosen = grad_kernel.native(device)
    grad_kernel.verify(chosen, device)
    for moments in (torch.float32, torch.bfloat16):
        step_kernels.verify(step_kernels.native(device), device, moments)
    name = "" if device.type == "cpu" else f" on {_devices.name_of(device)}"
    return f"{chosen.name} kernels match the reference{name}"


def _passes(subject: str, step: Callable[[], str]) -> bool:
    try:
        print(f"{subject:<10} ok: {step()}", flush=True)
    except Exception as error:
        print(f"{subject:<10} FAILED: {error}", flush=True)
        return False
    return True


def check() -> bool:
    print(f"{'gradbuf':<10} {gradbuf.__version__}")
    print(f"{'python':<10} {platform.python_version()}")
    print(f"{'torch':<10} {torch.__version__}")
    print(f"{'triton':<10} {_version('triton')}", flush=True)
    if not _passes("extension", _build_extension):
        return False
    gpus = _devices.accelerators()
    devices = (torch.device("cpu"), *gpus)
    results = [_passes(str(device), functools.partial(_check_device, device)) for device in devices]
    if not gpus:
        print(f"{'gpu':<10} none")
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m gradbuf")
    commands = parser.add_subparsers(dest="command", required=True)
    checking = commands.add_parser("check", help="build the extension and verify the kernels")
    checking.set_defaults(run=lambda _: 0 if check() else 1)
    for name, module, summary in [
        ("run", command, "run a script with gradbuf in place of torch's DistributedDataParallel"),
        ("export", export, "write a checkpoint's model to one safetensors file"),
    ]:
        subparser = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    arguments = parser.parse_args()
    return arguments.run(arguments)


if __name__ == "__main__":
    sys.exit(main())
