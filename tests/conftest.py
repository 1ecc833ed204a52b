import pytest
import torch
from support.ranks import Pools

from gradbuf import _build


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"])
    parser.addoption("--programs", type=int, default=200, help="how many programs to fuzz")
    parser.addoption("--fuzz-seed", type=int, default=0)
    parser.addoption("--other-torch", help="a version of torch to change to, by download")


def pytest_collection_modifyitems(config, items):
    absent = {"cuda" if config.getoption("--device") == "cpu" else "host"}
    if not config.getoption("--other-torch"):
        absent.add("other_torch")
    left_out = [item for item in items if any(map(item.get_closest_marker, absent))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
    items.sort(key=lambda item: getattr(item.module, "POOL", ""))
    if config.getoption("--device") == "cuda":
        items.sort(key=_urgency_on_a_gpu)


def _urgency_on_a_gpu(item):
    """`make gpu-check` may run out of time, so what only a GPU can show comes first."""
    only_here = item.get_closest_marker("cuda") or "kernel" in item.path.name
    # On one GPU, only a single rank uses NCCL.
    world = getattr(item, "callspec", None) and item.callspec.params.get("world")
    return not only_here, bool(item.get_closest_marker("heavy")), world or 2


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


@pytest.fixture(scope="module", autouse=True)
def only_the_modules_pool(request, pools):
    pools.close(keep=[getattr(request.module, "POOL", None)])
