"""Gives a template the entries that the checkpoint has, each cut as this rank needs it."""

import collections
import contextlib
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import BytesStorageMetadata, ReadItem
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType

from gradbuf._errors import warn
from gradbuf._torch import dtensors, set_nested
from gradbuf.optim import _fingerprint, _state
from gradbuf.optim._dcp import flat, stored, targets
from gradbuf.optim._dcp.stored import Piece, StoredKeys
from gradbuf.optim._dcp.targets import Target
from gradbuf.optim._state import EXTRAS, SHARD_KEY, State
from gradbuf.optim._whole_state import HELD_BY

# Keys of a group that only some versions and kinds of an optimizer have.
_OPTIONAL = (*_fingerprint.IMPLEMENTATION, "maximize", "decoupled_weight_decay", "param_names")


class Root(NamedTuple):
    """One state_dict() in the template. A stored key is the prefix, a section and a key below."""

    prefix: str
    states: dict[Any, State]
    groups: dict[Any, State]
    """By number or, if the state is flattened, by the name of each parameter."""


def roots_in(value: Any, prefix: str = "") -> Iterator[contextlib.AbstractContextManager[Root]]:
    if isinstance(value, dict):
        groups = value.get("param_groups")
        if isinstance(value.get("state"), dict) and isinstance(groups, list):
            if any(isinstance(group, dict) and EXTRAS in group for group in groups):
                yield contextlib.nullcontext(Root(prefix, value["state"], dict(enumerate(groups))))
            return
        if any(k.startswith(flat.GROUPS) and k.endswith(f".{EXTRAS}") for k in map(str, value)):
            yield _nested(value, prefix)
            return
    if isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from roots_in(item, f"{prefix}{key}.")


@contextlib.contextmanager
def _nested(flattened: dict[str, Any], prefix: str) -> Iterator[Root]:
    """The stored keys are the same for both forms."""
    parts = flat.take_apart(flattened)
    flattened.update(parts)
    try:
        yield Root(prefix, flat.section(parts, flat.STATE), flat.section(parts, flat.GROUPS))
    finally:
        flat.put_together(flattened, {key: flattened.pop(key) for key in parts})


class Read(NamedTuple):
    item: ReadItem
    deliver: Callable[[Any], None]
    """Takes the bytes, or a host tensor of `dtype` with all of the stored piece."""
    dtype: torch.dtype | None = None


def _empty(metadata: Any) -> torch.Tensor | None:
    if isinstance(metadata, BytesStorageMetadata):
        return None
    return torch.empty(metadata.size, dtype=metadata.properties.dtype, device="cpu")


def _scatter(piece: Piece, boxes: dict[torch.Size, torch.Tensor], values: torch.Tensor) -> None:
    for ours, theirs in stored.overlaps(boxes, piece.boxes(values)):
        ours.copy_(theirs)


def _entry_name(key: object) -> str | None:
    """None unless the key is a slice's."""
    match = SHARD_KEY.fullmatch(str(key))
    return match[1].partition("#")[0] if match else None


class Fitting:
    """torch's planner reads the entries that are stored under their own keys, and we the rest."""

    def __init__(self, partial: bool) -> None:
        self._partial = partial
        # By the name in the item's dest_index.
        self.reads: dict[str, Read] = {}
        # Entries that stay out of the template during the load, since torch would miss their keys.
        self._hidden: list[tuple[State, Any, Any]] = []
        # Parameters of which nothing is stored, each with its name.
        self._stateless: list[tuple[Root, Any, Target]] = []

    def unhide(self) -> None:
        for entries, key, value in self._hidden:
            entries[key] = value

    def _hide(self, entries: State, key: Any) -> None:
        self._hidden.append((entries, key, entries.pop(key)))

    def fit(self, root: Root, keys: StoredKeys) -> None:
        if not keys.under(root.prefix + flat.GROUPS):
            # The planner renames keys, or this is no checkpoint of the optimizer.
            return
        if not root.states and keys.under(root.prefix + flat.STATE):
            warn(
                "the state_dict() of an optimizer that has not stepped is empty, so the saved "
                "moments are not loaded. Pass the optimizer itself, or use get_state_dict()."
            )
        for key, group in root.groups.items():
            self._fit_group(group, f"{root.prefix}{flat.GROUPS}{key}.", keys)
        for name, entries in root.states.items():
            prefix = f"{root.prefix}{flat.STATE}{name}."
            if HELD_BY in entries:
                self._hide(entries, HELD_BY)
            elif target := targets.target_of(entries):
                if found := keys.under(prefix):
                    self._fit_state(entries, target, prefix, found, keys)
                else:
                    self._stateless.append((root, name, target))
                    for key in list(entries):
                        self._hide(entries, key)

    def settle_stateless(self) -> None:
        """A parameter that is in a saved group was never used. Any other is new, or renamed."""
        roots = {root.prefix: root for root, *_ in self._stateless}
        listed = {prefix: _listed(root) for prefix, root in roots.items()}
        unused = set()
        for root, name, target in self._stateless:
            if name in listed[root.prefix]:
                root.states[name].update(targets.no_state())
                unused.add(id(root.states[name]))
            elif target.trainable and not self._partial:
                raise ValueError(
                    f"gradbuf: the checkpoint's optimizer has no parameter '{name}'. To leave its "
                    "state as it is, pass planner=DefaultLoadPlanner(allow_partial_load=True)."
                )
        self._hidden = [hidden for hidden in self._hidden if id(hidden[0]) not in unused]

    def _fit_group(self, group: State, prefix: str, keys: StoredKeys) -> None:
        if not (found := keys.under(prefix)):
            return
        group.pop(EXTRAS, None)
        present = set(group)
        for key in present.intersection(_OPTIONAL).difference(found):
            self._hide(group, key)
        for rest, metadata in found.items():
            if (path := keys.path(prefix, rest))[0] not in present:
                set_nested(group, path, _empty(metadata))

    def _fit_state(
        self, entries: State, target: Target, prefix: str, found: dict[str, Any], keys: StoredKeys
    ) -> None:
        if set(found) == {HELD_BY}:
            raise ValueError(
                f"gradbuf: for '{prefix[:-1]}' the checkpoint has only a note that another rank "
                "held the state. Save the result of get_state_dict(), on all ranks."
            )
        before = dict(entries)
        entries.clear()
        slices, sliced_here = collections.defaultdict(list), set(map(_entry_name, before))
        for rest, metadata in found.items():
            if match := SHARD_KEY.fullmatch(rest):
                slices[_entry_name(rest)].append((match, metadata))
                continue
            if rest in (HELD_BY, targets.NO_STATE):
                continue
            path, shape = keys.path(prefix, rest), target.param.shape
            if isinstance(metadata, BytesStorageMetadata):
                self._read_object(entries, path, MetadataIndex(prefix + rest), weights_only=False)
            elif path[0] in before:
                entries[path[0]] = before[path[0]]
            elif len(path) == 1 and _may_be_subclass(target, metadata):
                index = MetadataIndex(prefix + rest, metadata.chunks[0].offsets)
                self._read_object(entries, path, index, weights_only=True)
            elif len(path) == 1 and (rest in sliced_here or _per_element(rest, metadata, shape)):
                pieces = functools.partial(stored.boxes_of, prefix + rest, metadata, shape)
                self._fit_entry(entries, before, target, rest, metadata, pieces, prefix, found)
            else:
                set_nested(entries, path, _empty(metadata))
        for name, parts in slices.items():
            assert name is not None
            pieces = functools.partial(stored.slices_of, prefix, parts, target.param.shape)
            self._fit_entry(entries, before, target, name, parts[0][1], pieces, prefix, found)
        if set(found) <= {HELD_BY, targets.NO_STATE}:
            self._hidden += [(entries, *item) for item in targets.no_state().items()]

    def _fit_entry(
        self,
        entries: State,
        before: State,
        target: Target,
        name: str,
        metadata: Any,
        pieces: Callable[[], list[Piece]],
        prefix: str,
        found: dict[str, Any],
    ) -> None:
        """For an entry that has one value for each element."""
        key, value = target.empty_entry(name, metadata.properties.dtype)
        entries[key] = value = before.get(key, value)
        if key in found and found[key].size == value.shape:
            return
        self._hide(entries, key)
        wanted = target.place(value)
        _state.check_cuttable(f"'{prefix[:-1]}'", {name: wanted.tensor})
        boxes, covered = wanted.boxes(), 0
        for piece in (piece for piece in pieces() if piece.may_touch(wanted)):
            outline = piece.boxes(torch.empty(piece.size, device="meta"))
            if count := sum(ours.numel() for ours, _ in stored.overlaps(boxes, outline)):
                deliver = functools.partial(_scatter, piece, boxes)
                self._add(LoadItemType.TENSOR, piece.address, piece.size, deliver, piece.dtype)
                covered += count
        if covered != wanted.tensor.numel():
            raise ValueError(
                f"gradbuf: the checkpoint does not have each element of '{prefix}{name}' once. "
                "Save the optimizer's state on all ranks."
            )

    def _read_object(
        self, entries: State, path: Sequence[str | int], index: MetadataIndex, weights_only: bool
    ) -> None:
        """torch's planner would put it under "0" where the template has 0."""

        def deliver(data: io.BytesIO) -> None:
            value = torch.load(data, map_location="cpu", weights_only=weights_only)
            set_nested(entries, path, value)

        self._add(LoadItemType.BYTE_IO, index, torch.Size([0]), deliver)

    def _add(
        self,
        kind: LoadItemType,
        index: MetadataIndex,
        size: torch.Size,
        deliver: Callable[[Any], None],
        dtype: torch.dtype | None = None,
    ) -> None:
        name, origin = f"{index.fqn} (read {len(self.reads)})", torch.Size([0] * len(size))
        item = ReadItem(kind, MetadataIndex(name), origin, index, origin, size)
        self.reads[name] = Read(item, deliver, dtype)


def _listed(root: Root) -> set[Any]:
    groups = root.groups.items()
    return {name for key, group in groups for name in group.get("params", [key])}


def _per_element(name: str, metadata: Any, shape: torch.Size) -> bool:
    value, param = (torch.empty(size, device="meta") for size in (metadata.size, shape))
    return _state.is_per_element(name, value, param, None)


def _may_be_subclass(target: Target, metadata: Any) -> bool:
    """The metadata does not say, so such a tensor is taken as torch.save() wrote it."""
    whole = target.shard is None and dtensors.parts_of(target.param) == 1
    return target.subclasses and whole and len(metadata.chunks) == 1
