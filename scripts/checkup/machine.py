"""Names the device and the versions, and fails if torch has no such device."""

import os
import platform
import sys
from importlib import metadata

import torch


def main(kind: str) -> None:
    found = torch.accelerator.current_accelerator(check_available=True)
    if kind != (found.type if found else "cpu"):
        sys.exit(f"{sys.executable} has no torch that sees a {kind} device.")
    name = torch.get_device_module(kind).get_device_name(0) if found else "the CPU"
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    versions += [f"Triton {triton.version}" for triton in metadata.distributions(name="triton")]
    if kind == "cuda":
        name += f", {torch.cuda.get_device_properties(0).total_memory / 2**30:.0f} GiB"
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        versions += [f"CUDA {torch.version.cuda}", f"NCCL {nccl}"]
    print(f"Device: {name}; {len(os.sched_getaffinity(0))} cores")
    print(f"Versions: {', '.join(versions)}")


if __name__ == "__main__":
    main(sys.argv[1])
