"""Tells torch, torch.distributed and Triton of the device, as a vendor's package would."""

import atexit
import contextlib
import functools
import types
from datetime import timedelta

import torch
import torch.distributed as dist

from simulator import build, hazards, interpreter

DEVICE = "sim"


def _device_module() -> types.ModuleType:
    module = types.ModuleType(f"torch.{DEVICE}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: contextlib.nullcontext(),
        get_device_name=lambda device=None: "the simulated device",
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # Random numbers come from the CPU's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        Stream=torch.Stream,
        Event=torch.Event,
        stream=lambda stream: stream,
        current_stream=torch.accelerator.current_stream,
        synchronize=torch.accelerator.synchronize,
        is_current_stream_capturing=lambda: False,
    )
    return module


def _communicator(store: dist.Store, rank: int, world: int, timeout: timedelta) -> object:
    options = dist.ProcessGroupGloo._Options()
    options._timeout, options._threads = timeout, 1
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return build.load().Communicator(dist.ProcessGroupGloo(store, rank, world, options))


@functools.cache
def install() -> None:
    """Makes "sim" this process's accelerator, for good. Call it before any backward."""
    library = build.load()
    library.listen(hazards.note)
    atexit.register(library.listen, None)
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch._register_device_module(DEVICE, _device_module())
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    dist.Backend.register_backend("simccl", _communicator, devices=[DEVICE])
    interpreter.serve(torch.device(DEVICE, 0))
