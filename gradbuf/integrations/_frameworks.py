"""Refuses a framework that is missing, or whose version the adapter was not written for."""

import importlib.metadata
import re

_Version = tuple[int, ...]


def check_version(name: str, found: str, oldest: _Version, too_new: _Version, extra: str) -> None:
    """The bounds are those of `extra` in pyproject.toml."""
    if not oldest <= tuple(map(int, re.findall(r"\d+", found)[:3])) < too_new:
        low, high = (".".join(map(str, bound)) for bound in (oldest, too_new))
        raise ImportError(
            f"gradbuf: {name} {found} is not supported. The adapter needs {name}>={low},<{high}, "
            f"which gradbuf's '{extra}' extra installs."
        )


def missing(name: str, extra: str) -> ImportError:
    return ImportError(
        f"gradbuf: this adapter needs {name}, which gradbuf's '{extra}' extra installs."
    )


def require(name: str, oldest: _Version, too_new: _Version, extra: str) -> None:
    """`name` is the distribution's. Call this before importing from it."""
    try:
        found = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        raise missing(name, extra) from None
    check_version(name, found, oldest, too_new, extra)
