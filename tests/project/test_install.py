"""gradbuf as users get it: installed by pip outside the checkout, and built at first use."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from support.scripts import ROOT, environment

from gradbuf import _build

pytestmark = [pytest.mark.cpu_only, pytest.mark.heavy]

TRAIN = """
import torch, torch.distributed as dist
import gradbuf

assert "site-packages" in gradbuf.__file__
dist.init_process_group("gloo")
model = gradbuf.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(60):
    optimizer.zero_grad()
    (model(torch.ones(1)) - 2 * dist.get_rank()).square().backward()
    optimizer.step()
if dist.get_rank() == 0:
    print(f"learned {model(torch.ones(1)).item():.3f} on torch {torch.__version__}")
dist.destroy_process_group()
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@dataclass
class Site:
    """An environment that borrows the running one's torch, and has a build cache of its own."""

    folder: Path

    def __post_init__(self):
        run(sys.executable, "-m", "venv", self.folder / "env")
        self.python = self.folder / "env" / "bin" / "python"
        self.packages = next((self.folder / "env").glob("lib/*/site-packages"))
        borrowed = self.folder / "borrowed"
        borrowed.mkdir()
        # Not gradbuf's own editable install, which would make pip skip ours.
        sources = [Path(torch.__file__).parents[1], Path(sysconfig.get_path("purelib"))]
        entries = {entry.name: entry for source in sources for entry in source.iterdir()}
        for name, entry in entries.items():
            if "gradbuf" not in name:
                (borrowed / name).symlink_to(entry)
        (self.packages / "borrowed.pth").write_text(str(borrowed))
        (self.folder / "train.py").write_text(TRAIN)
        self.cache = self.folder / "cache"
        self.options = {
            "cwd": self.folder,
            "env": environment(TORCH_EXTENSIONS_DIR=str(self.cache), PYTHONPATH=""),
        }

    def pip(self, *arguments):
        return run(self.python, "-m", "pip", *arguments, **self.options)

    def build_quickly(self):
        self.options["env"]["GRADBUF_CXXFLAGS"] = "-O0"

    def reuse_build(self):
        """The same sources and torch share a build, wherever they are installed."""
        build = _build.cached_build()
        shutil.copytree(build, self.cache / "gradbuf" / build.name)

    def train(self):
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        output = run(self.python, *launcher, "--nproc-per-node=2", "train.py", **self.options)
        assert "learned 1.000" in output
        return output


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("csrc", "gradbuf", "kernels"):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignored)
    for name in ("LICENSE", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "snapshot"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, f"git+file://{repository}")
    return next(folder.glob("gradbuf-*-py3-none-any.whl"))


def test_the_wheel_has_sources_and_types_under_one_top_level_name(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"gradbuf"}
    wanted = ["py.typed", "_C.pyi", "kernels/accumulate.py"]
    wanted += [str(source.relative_to(ROOT)) for source in (ROOT / "csrc").rglob("*.*")]
    assert {f"gradbuf/{name}" for name in wanted} <= names


def test_two_ranks_build_at_once_after_a_killed_build(wheel, tmp_path):
    site = Site(tmp_path)
    site.build_quickly()
    site.pip("install", wheel)
    command = [site.python, "-m", "gradbuf", "check"]
    build = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, start_new_session=True, **site.options
    )
    try:
        while not list(site.cache.glob("**/cpu_kernel.o")):
            assert build.poll() is None
            time.sleep(0.1)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(build.pid, signal.SIGKILL)
        build.wait()
    assert list(site.cache.glob("**/build-*"))

    assert site.train().count("compiling the C++ extension") == 1
    assert not list(site.cache.glob("**/build-*"))
    assert "kernels match the reference" in run(*command, **site.options)


def test_installed_from_a_git_url(repository, tmp_path):
    site = Site(tmp_path)
    site.pip("install", f"git+file://{repository}")
    site.reuse_build()
    assert "compiling" not in site.train()


def test_built_ahead_of_time_it_needs_no_compiler(repository, tmp_path):
    site = Site(tmp_path)
    site.build_quickly()
    site.pip("install", "--upgrade", "setuptools")
    site.pip("install", "--no-build-isolation", f"git+file://{repository}")
    site.options["env"]["CXX"] = "no-such-compiler"
    assert "compiling" not in site.train()


@pytest.mark.other_torch
def test_torch_is_changed_to_another_version(wheel, tmp_path, request):
    version = request.config.getoption("--other-torch")
    site = Site(tmp_path)
    site.pip("install", wheel)
    site.reuse_build()
    assert f"on torch {torch.__version__}" in site.train()
    site.pip("install", f"torch=={version}")
    output = site.train()
    assert f"extension for torch {version}" in output and f"on torch {version}" in output


def test_another_torch_needs_another_build(monkeypatch):
    keys = {_build.build_key()}
    monkeypatch.setattr(torch, "__version__", "9.9.9")
    keys.add(_build.build_key())
    monkeypatch.setattr(torch.version, "git_version", "another commit")
    assert len(keys | {_build.build_key()}) == 3


def test_a_source_in_any_folder_is_part_of_the_key(monkeypatch, tmp_path):
    monkeypatch.setattr(_build, "_SOURCES", tmp_path)
    source = tmp_path / "one" / "two" / "three.h"
    moved = tmp_path / "one" / source.name
    source.parent.mkdir(parents=True)
    keys = {_build.build_key()}
    for change in (source.touch, lambda: source.write_text(";"), lambda: source.rename(moved)):
        change()
        keys.add(_build.build_key())
    assert len(keys) == 4


def test_another_compiler_needs_another_build(monkeypatch):
    before = _build.cached_build()
    monkeypatch.setenv("CXX", "another++")
    assert _build.cached_build() != before


def test_a_missing_compiler_is_named_and_the_model_left_alone(tmp_path):
    script = """
import torch, gradbuf, gradbuf.__main__
module = torch.nn.Linear(1, 1)
try:
    gradbuf.DistributedDataParallel(module)
except RuntimeError as error:
    print("refused:", error, vars(module.weight))
raise SystemExit(gradbuf.__main__.main())
"""
    env = environment(TORCH_EXTENSIONS_DIR=str(tmp_path), CXX="no-such-compiler")
    done = subprocess.run(
        [sys.executable, "-c", script, "check"], cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert "the compiler 'no-such-compiler' was not found" in done.stdout
    assert "set CXX to one. {}" in done.stdout
    assert done.returncode == 1 and "extension  FAILED" in done.stdout
