"""Creates the development environment: python scripts/setup_env.py FOLDER [EXTRAS]

A torch that this Python already has is kept. Otherwise a machine without a GPU gets a CPU build if
its package index offers one, since the CUDA build is several GB.
"""

import importlib.util
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OLDEST_TORCH = (2, 11)
EXTRAS = "dev,megatron,lightning,transformers"


def succeeds(*command: str) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0


def has_gpu() -> bool:
    return any(shutil.which(tool) and succeeds(tool) for tool in ("nvidia-smi", "rocm-smi"))


def newest_cpu_torch(python: str) -> str | None:
    command = [python, "-m", "pip", "index", "versions", "torch"]
    listing = subprocess.run(command, capture_output=True, text=True).stdout
    for match in re.finditer(r"\b(\d+)\.(\d+)\.\d+\+cpu\b", listing):
        if (int(match[1]), int(match[2])) >= OLDEST_TORCH:
            return match[0]
    return None


def inherit_packages(python: str) -> None:
    """A venv's own switch for this would skip the packages of an environment that made it."""
    query = [python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    packages = Path(subprocess.check_output(query, text=True).strip())
    torch = importlib.util.find_spec("torch")
    if torch is not None and torch.origin is not None:
        (packages / "installed-torch.pth").write_text(f"{Path(torch.origin).parents[1]}\n")


def main(folder: Path, extras: str = EXTRAS) -> None:
    python = str(folder / "bin" / "python")
    if not Path(python).exists():
        venv.create(folder, with_pip=True, symlinks=True)
        inherit_packages(python)
    requirements = ["--editable", f"{ROOT}[{extras}]"]
    if not has_gpu() and not succeeds(python, "-m", "pip", "show", "torch"):
        if version := newest_cpu_torch(python):
            requirements.append(f"torch=={version}")
    subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:])
