"""What install() was given. It lives in the environment, where new processes find it too."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any

import torch

from gradbuf._buffers import BucketCaps
from gradbuf._ddp.arguments import check_wire_dtype
from gradbuf._errors import as_flag

_VARIABLE = "_GRADBUF_INSTALLED"


def _names(argument: str, names: Sequence[str]) -> list[str]:
    listed = [None] if isinstance(names, str) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"gradbuf: install() takes {argument} as a list of names.")
    return listed  # type: ignore[return-value]


@dataclasses.dataclass(frozen=True)
class Options:
    report: bool
    given: dict[str, Any]
    """The wrapper's keywords that were set, as JSON holds them."""

    @staticmethod
    def checked(
        report: bool,
        bucket_cap_mb: float | None,
        wire_dtype: torch.dtype | None,
        flags: dict[str, bool],
        names: dict[str, Sequence[str]],
    ) -> Options:
        BucketCaps.from_mb(bucket_cap_mb, None)
        given: dict[str, Any] = {
            "bucket_cap_mb": bucket_cap_mb and float(bucket_cap_mb),
            "wire_dtype": wire_dtype and str(check_wire_dtype(wire_dtype)).removeprefix("torch."),
        }
        given |= {name: as_flag(name, value) for name, value in flags.items()}
        given |= {name: _names(name, value) for name, value in names.items()}
        return Options(as_flag("report", report), {k: v for k, v in given.items() if v})

    def export(self) -> None:
        os.environ[_VARIABLE] = json.dumps(dataclasses.asdict(self))

    @staticmethod
    def exported() -> Options:
        if _VARIABLE not in os.environ:
            raise RuntimeError(
                f"gradbuf: the environment has lost {_VARIABLE}, which has the options of "
                "gradbuf.install(). Pass it on together with PYTHONPATH."
            )
        return Options(**json.loads(os.environ[_VARIABLE]))

    def keywords(self) -> dict[str, Any]:
        keywords = dict(self.given)
        if "wire_dtype" in keywords:
            keywords["wire_dtype"] = getattr(torch, keywords["wire_dtype"])
        if "bucket_cap_mb" in keywords:
            keywords["bucket_cap_mb_list"] = None
        return keywords
