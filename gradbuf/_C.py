"""The C++ extension. It is built and loaded when a name is first used; _C.pyi describes it."""

from typing import Any

from gradbuf._build import load


def __getattr__(name: str) -> Any:
    # Tools that inspect modules probe for private names, which must not start a build.
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(load(), name)
