"""Makes Triton serve the device, through its interpreter, whose loads and stores are tracked.

This replaces private names of Triton's, which are the same from 3.6 to 3.9.
"""

import os
import types
from collections.abc import Callable
from typing import Any

import torch

from simulator import build


def _launch_in_place(executor: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The interpreter would copy the tensors, and addresses in a table would miss the copies."""
    library = build.load()
    library.launch(f"Triton's {executor.fn.__name__}")
    return [library.host_alias(arg) if torch.is_tensor(arg) else arg for arg in args], kwargs


def _tracked(access: Callable[..., Any], write: bool) -> Callable[..., Any]:
    def tracked(builder: Any, pointers: Any, *rest: Any) -> Any:
        mask = rest[1] if write else rest[0]
        addresses = pointers.data[mask.data.astype(bool)]
        if addresses.size:
            width = pointers.get_element_ty().primitive_bitwidth // 8
            build.load().touch(int(addresses.min()), int(addresses.max()) + width, write)
        return access(builder, pointers, *rest)

    return tracked


def serve(device: torch.device) -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.backends import backends
    from triton.runtime import interpreter

    class Driver:
        is_active = staticmethod(lambda: True)
        get_active_torch_device = staticmethod(lambda: device)

    backends.clear()
    backends[device.type] = types.SimpleNamespace(driver=Driver)
    interpreter.GridExecutor._init_args_hst = _launch_in_place
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    builder = interpreter.InterpreterBuilder
    builder.create_masked_load = _tracked(builder.create_masked_load, write=False)
    builder.create_masked_store = _tracked(builder.create_masked_store, write=True)
