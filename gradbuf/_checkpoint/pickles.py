"""Turns values into bytes that load again without running code that the bytes choose."""

import io
import pickle
import types
from collections.abc import Iterable
from typing import Any

import numpy
import torch


def numpy_value(npy: bytes, is_scalar: bool) -> Any:
    """Checkpoints name this function by its path, so it must stay here."""
    array = numpy.load(io.BytesIO(npy), allow_pickle=False)
    return array[()] if is_scalar else array


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """NumPy's own pickles can hold any object, and its .npy format need not."""
        is_scalar = isinstance(value, numpy.generic)
        if not (is_scalar or type(value) is numpy.ndarray) or value.dtype.hasobject:
            return NotImplemented
        stream = io.BytesIO()
        numpy.save(stream, value, allow_pickle=False)
        return numpy_value, (stream.getvalue(), is_scalar)


_PICKLE: Any = types.SimpleNamespace(__name__="pickle", Pickler=_Pickler)


def to_bytes(value: object) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream, pickle_module=_PICKLE)
    return stream.getvalue()


def from_bytes(data: bytes) -> Any:
    with torch.serialization.safe_globals([numpy_value]):
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _failure(value: object) -> Exception | None:
    try:
        from_bytes(to_bytes(value))
    # An object that refuses to be pickled may raise anything.
    except Exception as error:
        return error
    return None


def _parts(value: object, path: str) -> Iterable[tuple[object, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield key, f"a key of {path}"
            yield item, f"{path}[{key!r}]"
    elif isinstance(value, (list, tuple)):
        yield from ((item, f"{path}[{index}]") for index, item in enumerate(value))
    elif isinstance(value, set):
        yield from ((item, f"a member of {path}") for item in value)


def check_loadable(value: object, path: str) -> None:
    """The error names the innermost part that is at fault. `path` is what `value` is called."""
    if (error := _failure(value)) is None:
        return
    # A container may hold itself.
    outer = {id(value)}
    while found := next(
        (part for part in _parts(value, path) if id(part[0]) not in outer and _failure(part[0])),
        None,
    ):
        value, path = found
        outer.add(id(value))
    raise ValueError(
        f"{path} could not be loaded again: it is a {type(value).__name__}. A checkpoint holds "
        "only tensors, NumPy arrays of numbers, plain values and containers of those, or classes "
        "given to torch.serialization.add_safe_globals()"
    ) from error
