"""What gradbuf asks of a device: the CPU, or whichever accelerator torch has."""

import contextlib
import importlib.util
from collections.abc import Callable

import torch


def accelerators() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    count = 0 if kind is None else torch.accelerator.device_count()
    return [torch.device(kind.type, index) for index in range(count) if kind is not None]


def made_current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, and NCCL sends objects from it."""
    return torch.accelerator.device_index(None if device.type == "cpu" else device.index)


def current_stream(device: torch.device) -> torch.Stream | None:
    """None on a CPU, where work is over when its call returns."""
    return None if device.type == "cpu" else torch.accelerator.current_stream(device)


def event_now(device: torch.device) -> torch.Event | None:
    stream = current_stream(device)
    return None if stream is None else stream.record_event()


def retain_for_current_stream(tensor: torch.Tensor) -> None:
    """Keeps its memory from being reused under this stream's work, if another allocated it."""
    if (stream := current_stream(tensor.device)) is not None:
        tensor.record_stream(stream)


def name_of(device: torch.device) -> str:
    ask = getattr(torch.get_device_module(device), "get_device_name", str)
    return str(ask(device))


def capture_check(device: torch.device) -> Callable[[], bool]:
    return getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)


def is_capturing(device: torch.device) -> bool:
    return bool(capture_check(device)())


def triton_serves(device: torch.device) -> bool:
    if importlib.util.find_spec("triton") is None:
        return False
    from triton.backends import backends
    from triton.runtime import driver

    if not any(backend.driver.is_active() for backend in backends.values()):
        return False
    return bool(driver.active.get_active_torch_device().type == device.type)
