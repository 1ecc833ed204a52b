"""Compares a checkpoint's index with a model and an optimizer."""

from collections.abc import Iterable
from typing import Any

import torch

from gradbuf._errors import warn

# The 8-bit formats are not here: their values mean something only beside a scale.
_CONVERTIBLE = (
    {torch.float16, torch.bfloat16, torch.float32, torch.float64},
    {torch.complex64, torch.complex128},
)


def converts(saved: torch.dtype, ours: torch.dtype) -> bool:
    return saved == ours or any({saved, ours} <= family for family in _CONVERTIBLE)


def _check_same_names(saved: set[str], ours: set[str], holder: str) -> None:
    sides = ((ours - saved, holder, "the checkpoint"), (saved - ours, "the checkpoint", holder))
    for only, has, lacks in sides:
        if only:
            more = f" and {len(only) - 1} more" if len(only) > 1 else ""
            raise ValueError(f"{has} has '{min(only)}'{more}, which {lacks} lacks")


class Mismatches:
    """Raises at the first if `strict`, and otherwise collects what is left out."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        # The reason for each name.
        self.left_out: dict[str, str] = {}

    def compare_names(self, saved: Iterable[str], ours: Iterable[str], holder: str) -> None:
        saved, ours = set(saved), set(ours)
        if self._strict:
            _check_same_names(saved, ours, holder)
        for name in sorted(saved ^ ours):
            reason = f"only in {holder}" if name in ours else f"not in {holder}"
            self.left_out.setdefault(name, reason)

    def unlike(self, name: str, shape: torch.Size, dtype: torch.dtype, ours: torch.Tensor) -> None:
        if self._strict:
            raise ValueError(
                f"'{name}' is {dtype} of shape {tuple(shape)} in the checkpoint, and "
                f"{ours.dtype} of shape {tuple(ours.shape)} in the model"
            )
        self.left_out[name] = "of another shape" if shape != ours.shape else "of another dtype"

    def differed_between_tensor_ranks(self, names: list[str]) -> None:
        if names and self._strict:
            raise ValueError(
                f"'{names[0]}' differs between the tensor ranks that saved it, so another tensor "
                "size cannot load it. strict=False leaves it out"
            )
        self.left_out |= dict.fromkeys(names, "different on each tensor rank")

    def compare_groups(
        self, groups: list[dict[str, Any]], named: list[list[str]], algorithms: list[str]
    ) -> None:
        """Parameters may be reordered within a group. Groups may not: schedulers go by index."""
        saved = {name for group in groups for name in group["params"]}
        ours = {name for own in named for name in own}
        self.compare_names(saved, ours, "the optimizer")
        if self._strict and len(groups) != len(named):
            raise ValueError(
                f"the saved optimizer has {len(groups)} group(s), and this one {len(named)}"
            )
        loaded = (saved & ours) - self.left_out.keys()
        rows = zip(groups, named, algorithms, strict=False)
        for number, (group, own, algorithm) in enumerate(rows):
            holder = f"the optimizer's group {number}"
            _check_same_names(loaded & set(group["params"]), loaded & set(own), holder)
            if group["algorithm"] != algorithm:
                raise ValueError(
                    f"the checkpoint has the state of {group['algorithm']} for group {number}, and "
                    f"the optimizer is {algorithm}"
                )

    def report(self) -> None:
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.left_out.items():
            by_reason.setdefault(reason, []).append(f"'{name}'")
        if by_reason:
            lists = (f"{reason}: {', '.join(names)}" for reason, names in by_reason.items())
            warn(f"load_checkpoint() leaves out what is {'; '.join(lists)}.")
