"""What import-linter checks for Python, for csrc/."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu_only

CSRC = Path(__file__).parents[2] / "csrc"
# A folder may include only itself and those after it.
LAYERS = ["python", "sync", "reducer", "slot", "comm", "kernels", "torch_internals"]
TORCH_INTERNALS = re.compile(
    r"torch::autograd|torch/csrc/(?!utils/pybind)|c10::impl|at::detail|unsafeGet|TORCH_VERSION"
)


def sources():
    return {path.relative_to(CSRC): path.read_text() for path in CSRC.glob("*/*")}


def test_every_folder_is_a_layer():
    assert {path.parent.name for path in sources()} == set(LAYERS)


def test_includes_point_down():
    upward = [
        f"{path} includes {folder}/"
        for path, text in sources().items()
        for folder in re.findall(r'#include "(.+?)/', text)
        if folder not in LAYERS[LAYERS.index(path.parent.name) :]
    ]
    assert upward == []


def test_only_one_folder_uses_torchs_internals():
    users = {path.parent.name for path, text in sources().items() if TORCH_INTERNALS.search(text)}
    assert users == {"torch_internals"}
