"""Compiles the C++ extension for the torch that is running, once, and loads it.

setup.py runs this file on its own, so it imports nothing else from gradbuf.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import sys
import sysconfig
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch

_PACKAGE = Path(__file__).resolve().parent
_SOURCES = _PACKAGE / "csrc"
_UNITS = ("unity.cpp", "python/bindings.cpp", "kernels/cpu_kernel.cpp", "kernels/cpu_step.cpp")
PREBUILT_FOLDER = "_prebuilt"


def _extra_flags() -> list[str]:
    return shlex.split(os.environ.get("GRADBUF_CXXFLAGS", ""))


def _compile_flags() -> list[str]:
    # Without contraction the kernels round exactly as their PyTorch reference does.
    return ["-O2", "-ftree-vectorize", "-ffp-contract=off", "-fvisibility=hidden", *_extra_flags()]


def build_key() -> str:
    """Names a build by everything that it must match."""
    digest = hashlib.sha256()
    facts = [torch.version.git_version, platform.machine(), *platform.libc_ver(), *_compile_flags()]
    digest.update(repr(facts).encode())
    for source in sorted(_SOURCES.rglob("*")):
        if source.suffix in (".cpp", ".h"):
            digest.update(bytes(source.relative_to(_SOURCES)) + source.read_bytes())
    python = sysconfig.get_config_var("SOABI")
    return f"torch-{torch.__version__}-{python}-{digest.hexdigest()[:16]}"


def _compiler() -> str:
    return os.environ.get("CXX", "c++")


def cached_build() -> Path:
    """Its name has the compiler too. That of a prebuilt one cannot, since it runs without any."""
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or os.environ.get("XDG_CACHE_HOME")
    name = f"{build_key()}-{zlib.crc32(os.fsencode(_compiler())):08x}"
    return Path(root or Path.home() / ".cache") / "gradbuf" / name


@contextlib.contextmanager
def _tools_on_path() -> Iterator[None]:
    compiler = _compiler()
    if not compiler.strip() or shutil.which(shlex.split(compiler)[0]) is None:
        raise RuntimeError(
            f"gradbuf compiles a C++ extension at first use, but the compiler '{compiler}' was not "
            "found. Install g++ or clang++, or set CXX to one."
        )
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        raise RuntimeError(
            f"gradbuf compiles a C++ extension at first use, but Python.h is not in {headers}. "
            "Install Python's headers (python3-dev on Debian and Ubuntu)."
        )
    path = os.environ.get("PATH", os.defpath)
    if shutil.which("ninja") is None:
        # pip puts ninja beside Python, which is not on PATH in an environment not activated.
        import ninja

        os.environ["PATH"] = os.pathsep.join([path, ninja.BIN_DIR])
    try:
        yield
    finally:
        os.environ["PATH"] = path


def _pybind11_headers() -> list[str]:
    # torch's own copy comes first: process groups only cross between matching pybind11 versions.
    if (Path(torch.__file__).parent / "include" / "pybind11").is_dir():
        return []
    import pybind11

    return [pybind11.get_include()]


@dataclass(frozen=True)
class Extension:
    name: str
    sources: list[Path]
    flags: list[str]
    title: str

    def file_in(self, folder: Path) -> Path:
        return folder / f"{self.name}.so"

    def compile_into(self, folder: Path) -> ModuleType:
        """Builds and loads the extension. Its file appears in `folder` whole or not at all."""
        from torch.utils import cpp_extension

        folder.mkdir(parents=True, exist_ok=True)
        # A fresh folder each time: torch waits for ever on the lock file that a killed build
        # leaves, and that build's compilers may still be writing.
        with _tools_on_path(), tempfile.TemporaryDirectory(prefix="build-", dir=folder) as scratch:
            module: ModuleType = cpp_extension.load(
                self.name,
                list(map(str, self.sources)),
                extra_cflags=self.flags,
                extra_ldflags=_extra_flags(),
                extra_include_paths=[str(_SOURCES), *_pybind11_headers()],
                build_directory=scratch,
                with_cuda=False,
            )
            shutil.copy(self.file_in(Path(scratch)), Path(scratch) / "whole")
            os.replace(Path(scratch) / "whole", self.file_in(folder))
        return module

    def _import_from(self, folder: Path) -> ModuleType:
        spec = importlib.util.spec_from_file_location(self.name, self.file_in(folder))
        assert spec is not None and spec.loader is not None
        try:
            module = importlib.util.module_from_spec(spec)
        except ImportError as error:
            raise RuntimeError(
                f"gradbuf cannot load its extension: {error}. Delete {folder} to rebuild it."
            ) from error
        spec.loader.exec_module(module)
        return module

    def load(self, folder: Path) -> ModuleType:
        """Compiles it first unless the folder has it."""
        from filelock import FileLock

        if self.file_in(folder).exists():
            return self._import_from(folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RuntimeError(
                f"gradbuf cannot create its build cache: {error}. Set TORCH_EXTENSIONS_DIR to a "
                "writable folder."
            ) from error
        # The system releases this lock when its owner dies.
        with FileLock(folder / "lock"):
            if self.file_in(folder).exists():
                return self._import_from(folder)
            for leftover in folder.glob("build-*"):
                shutil.rmtree(leftover, ignore_errors=True)
            print(
                f"gradbuf: compiling {self.title} for torch {torch.__version__}. "
                "This happens once and takes a minute or two.",
                file=sys.stderr,
                flush=True,
            )
            return self.compile_into(folder)


def extension() -> Extension:
    sources = [_SOURCES / unit for unit in _UNITS]
    return Extension("gradbuf_C", sources, _compile_flags(), "the C++ extension")


@functools.cache
def load() -> ModuleType:
    """Returns the extension, and compiles it if no build matches."""
    ours, prebuilt = extension(), _PACKAGE / PREBUILT_FOLDER / build_key()
    return ours.load(prebuilt if ours.file_in(prebuilt).exists() else cached_build())
