import pytest
import simulator
import torch
from support.ranks import Pools

from gradbuf import _build

# The markers of the tests that each device leaves out.
_LEFT_OUT = {
    "cpu": {"accelerator", "sim", "cuda"},
    "sim": {"cpu_only", "cuda", "not_sim"},
    "cuda": {"cpu_only", "sim"},
}


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=list(_LEFT_OUT))
    parser.addoption("--backend", help="of the ranks' group; by default the device's usual one")
    parser.addoption("--programs", type=int, default=200, help="how many programs to fuzz")
    parser.addoption("--histories", type=int, default=100, help="how many histories to fuzz")
    parser.addoption("--fuzz-seed", type=int, default=0)
    parser.addoption("--other-torch", help="a version of torch to change to, by download")


def pytest_configure(config):
    if config.getoption("--device") == "sim":
        simulator.install()


def _repeats_another(item, device):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if device != "cpu":
        # An accelerator's own back end acts late, and its default kernel takes Triton's tables.
        return params.get("setup") in ("late", "triton")
    # To the kernel, more ranks are only another divisor, which other files vary.
    slow = params.get("setup") == "triton" and item.path.name == "test_patterns.py"
    return slow and params["world"] > 2


def pytest_collection_modifyitems(config, items):
    device = config.getoption("--device")
    absent = _LEFT_OUT[device] | (set() if config.getoption("--other-torch") else {"other_torch"})
    left_out = {
        item
        for item in items
        if any(map(item.get_closest_marker, absent)) or _repeats_another(item, device)
    }
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    items.sort(key=lambda item: getattr(item.module, "POOL", ""))


@pytest.fixture(scope="session")
def device(request):
    kind = request.config.getoption("--device")
    return torch.device(kind, None if kind == "cpu" else 0)


@pytest.fixture(scope="session", autouse=True)
def extension():
    return _build.load()


@pytest.fixture(autouse=True)
def no_hazard_in_this_process(device):
    yield
    if device.type == "sim":
        simulator.assert_no_hazard()


@pytest.fixture(scope="session")
def pools(device, request):
    pools = Pools(device.type, request.config.getoption("--backend"))
    yield pools
    pools.close()


@pytest.fixture(scope="module", autouse=True)
def only_the_modules_pool(request, pools):
    pools.close(keep=[getattr(request.module, "POOL", None)])
