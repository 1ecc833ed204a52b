"""A pytest plugin that puts the most informative tests first."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable

import pytest


def _groups(
    items: Iterable[pytest.Item], key: Callable[[pytest.Item], Hashable]
) -> list[list[pytest.Item]]:
    groups: dict[Hashable, list[pytest.Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _in_turns(groups: Iterable[list[pytest.Item]]) -> list[pytest.Item]:
    return [item for turn in itertools.zip_longest(*groups) for item in turn if item is not None]


def _has_two_ranks(item: pytest.Item) -> bool:
    return hasattr(item, "callspec") and item.callspec.params.get("world") == 2


def _by_function(items: list[pytest.Item]) -> list[pytest.Item]:
    functions = _groups(items, lambda item: item.name.partition("[")[0])
    return _in_turns(sorted(cases, key=_has_two_ranks, reverse=True) for cases in functions)


def _tier(item: pytest.Item) -> int:
    if item.get_closest_marker("cuda") or item.get_closest_marker("accelerator"):
        return 0
    return 1 if "kernel" in item.path.name else 2


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    spread = _in_turns(map(_by_function, _groups(items, lambda item: item.path)))
    items[:] = sorted(spread, key=_tier)
