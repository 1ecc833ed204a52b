import pytest
import torch
from support.ranks import Pools

from gradbuf import _build


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"])
    parser.addoption("--programs", type=int, default=200, help="how many programs to fuzz")
    parser.addoption("--fuzz-seed", type=int, default=0)


def pytest_collection_modifyitems(config, items):
    other = "cuda" if config.getoption("--device") == "cpu" else "host"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(other)])
    items[:] = [item for item in items if not item.get_closest_marker(other)]


@pytest.fixture(scope="session")
def device(request):
    return torch.device("cpu" if request.config.getoption("--device") == "cpu" else "cuda:0")


@pytest.fixture(scope="session", autouse=True)
def extension():
    return _build.load()


@pytest.fixture(scope="session")
def pools(device):
    pools = Pools(device.type)
    yield pools
    pools.close()
