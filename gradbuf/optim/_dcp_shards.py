"""Lets torch.distributed.checkpoint fill a shard from stored ones that were cut elsewhere.

It finds a stored tensor by its key, and a shard's key has its range. So it could not otherwise read
what was saved under other buckets, such as the default ones of format 1.
"""

import collections
import dataclasses
import functools
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from gradbuf.optim._state import SHARD_KEY, State

# A stored shard's start, stop and key.
_Stored = tuple[int, int, str]


# The live shards that state_dict() has handed out, each with its parameter's number of elements.
_whole_numels = WeakTensorKeyDictionary()


def _tile(stored: list[_Stored], numel: int) -> bool:
    """Whether they hold each element of a parameter of this size once, and no other."""
    spans = sorted((start, stop) for start, stop, _ in stored if start < stop)
    return [0, *(stop for _, stop in spans)] == [*(start for start, _ in spans), numel]


def _reads(key: str, wanted: range, stored: list[_Stored]) -> list[Any]:
    from torch.distributed.checkpoint import metadata, planner

    reads = []
    for start, stop, stored_key in sorted(stored):
        first, end = max(start, wanted.start), min(stop, wanted.stop)
        if first >= end:
            continue
        reads.append(
            planner.ReadItem(
                type=planner.LoadItemType.TENSOR,
                dest_index=metadata.MetadataIndex(key, [0]),
                dest_offsets=torch.Size([first - wanted.start]),
                storage_index=metadata.MetadataIndex(stored_key, [0]),
                storage_offsets=torch.Size([first - start]),
                lengths=torch.Size([end - first]),
            )
        )
    return reads


def _reads_across(state: dict[str, Any], saved: dict[str, Any]) -> dict[str, list[Any]]:
    """For each shard in `state` that is not among the `saved` keys, but that those cover."""
    stored: dict[tuple[str, str], list[_Stored]] = collections.defaultdict(list)
    for match in filter(None, map(SHARD_KEY.fullmatch, saved)):
        stored[match[1], match[4]].append((int(match[2]), int(match[3]), match[0]))
    found = {}
    for match in filter(None, map(SHARD_KEY.fullmatch, state.keys() - saved.keys())):
        key, wanted = match[0], range(int(match[2]), int(match[3]))
        parts = stored[match[1], match[4]]
        if (
            parts
            and torch.is_tensor(state[key])
            and _tile(parts, _whole_numels.get(state[key], -1))
        ):
            found[key] = _reads(key, wanted, parts)
    return found


def allow_other_cuts(state: State, numel: int) -> None:
    """For one parameter's part of a state_dict()."""
    _extend_load_plans()
    for key, value in state.items():
        if type(value) is torch.Tensor and SHARD_KEY.fullmatch(str(key)):
            _whole_numels[value] = numel


@functools.cache
def _extend_load_plans() -> None:
    from torch.distributed.checkpoint import default_planner

    make_plan = default_planner.create_default_local_load_plan

    @functools.wraps(make_plan)
    def with_shards(state_dict: dict[str, Any], metadata: Any, *args: Any, **kwargs: Any) -> Any:
        across = _reads_across(state_dict, metadata.state_dict_metadata)
        rest = {key: value for key, value in state_dict.items() if key not in across}
        plan = make_plan(rest, metadata, *args, **kwargs)
        reads = [read for key in sorted(across) for read in across[key]]
        return dataclasses.replace(plan, items=[*plan.items, *reads])

    default_planner.create_default_local_load_plan = with_shards
