"""Warnings, the wording of errors, and the checks of arguments that several layers share."""

import numbers
import warnings
from collections.abc import Sequence


class Refusal(ValueError, RuntimeError):
    """Of a model or an argument. torch's wrapper raises either kind, and programs catch both."""


def warn(message: str) -> None:
    warnings.warn(f"gradbuf: {message}", RuntimeWarning, stacklevel=3)


def cause_of(error: BaseException) -> str:
    """Its text, for use inside another error's."""
    return str(error).removeprefix("gradbuf: ")


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def as_flag(name: str, value: object) -> bool:
    """A setting read from a file or a command line may still be text, and "false" is true."""
    if isinstance(value, (str, bytes)):
        raise ValueError(f"gradbuf: {name} must be True or False, not the text {value!r}.")
    return bool(value)


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(f"gradbuf: {name} must be a positive number, not {value!r}.")
