"""Lets torch.distributed.checkpoint fill a shard from stored ones that were cut elsewhere.

It finds a stored tensor by its key, and a shard's key has its range. So it could not otherwise read
what was saved under other buckets, such as the default ones of format 1.
"""

import collections
import dataclasses
import functools
from typing import Any

import torch

from gradbuf.optim._state import SHARD_KEY

# A stored shard's start, stop and key.
_Stored = tuple[int, int, str]


def _reads(key: str, wanted: range, stored: list[_Stored]) -> list[Any] | None:
    """None unless the stored shards hold each wanted element exactly once."""
    from torch.distributed.checkpoint import metadata, planner

    reads, position = [], wanted.start
    for start, stop, stored_key in sorted(stored):
        first, end = max(start, wanted.start), min(stop, wanted.stop)
        if first >= end:
            continue
        if first != position:
            return None
        position = end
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
    return reads if stored and position == wanted.stop else None


def _reads_across(state: dict[str, Any], saved: dict[str, Any]) -> dict[str, list[Any]]:
    """For each shard in `state` that is not among the `saved` keys, but that those cover."""
    stored: dict[tuple[str, str], list[_Stored]] = collections.defaultdict(list)
    for match in filter(None, map(SHARD_KEY.fullmatch, saved)):
        stored[match[1], match[4]].append((int(match[2]), int(match[3]), match[0]))
    found = {}
    for match in filter(None, map(SHARD_KEY.fullmatch, state.keys() - saved.keys())):
        key, wanted = match[0], range(int(match[2]), int(match[3]))
        if type(state[key]) is torch.Tensor and state[key].shape == (len(wanted),):
            if (reads := _reads(key, wanted, stored[match[1], match[4]])) is not None:
                found[key] = reads
    return found


@functools.cache
def extend_load_plans() -> None:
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
