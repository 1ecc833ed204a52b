"""A framework's checkpoint file has an optimizer's whole state, which no rank need ever hold."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from gradbuf._checkpoint import one_file
from gradbuf._comm import Rendezvous, meet
from gradbuf.optim._interface import whole_state
from gradbuf.optim._outline import Outline, outline_state


def _meet_to_write() -> Rendezvous:
    return meet(dist.group.WORLD if dist.is_initialized() else None, "write the checkpoint")


def raising_together() -> contextlib.AbstractContextManager[None]:
    """Collective. For what one rank writes before the others would wait for it."""
    return _meet_to_write().raising_together()


class _Deferred(collections.UserDict[Any, Any]):
    """The "state" of a state_dict(), for a framework's hooks. Reading it gathers it."""

    # None once the save is over.
    source: _ShardedState | None = None

    @functools.cached_property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        if self.source is None:
            raise RuntimeError(
                "gradbuf: the checkpoint has been saved, and its sharded optimizer state was never "
                "gathered. Read that state in the hook that gets the checkpoint, or from the file."
            )
        self.source.save.made_whole(wanted=True)
        self.source.gather()
        return vars(self)["data"]

    def copy(self) -> Any:
        return dict(self.data)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[Any, Any]:
        return deepcopy(self.data, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        source = None if "data" in vars(self) else self.source
        state = source.blanks if source is not None and source.save.is_writing else self.data
        return collections.OrderedDict, (), None, None, iter(state.items())


class _ShardedState:
    """One optimizer's part in a Save."""

    def __init__(self, save: Save, outline: Outline, whole: Callable[[], dict[str, Any]]) -> None:
        self.save, self._whole = save, whole
        self._state_dict, self.tensors = outline
        self.blanks = self._state_dict["state"]
        self._state_dict["state"] = self.deferred = _Deferred.__new__(_Deferred)
        self.deferred.source = self

    def gather(self) -> None:
        """Collective the first time."""
        if "data" not in vars(self.deferred):
            self.deferred.data = self._whole()["state"]
            if self._state_dict.get("state") is self.deferred:
                self._state_dict["state"] = self.deferred.data


class Save(contextlib.AbstractContextManager["Save"]):
    """One save of a framework's. All ranks enter it, ask for the same optimizers, and write."""

    def __init__(self) -> None:
        self._state_dicts: dict[Optimizer, dict[str, Any]] = {}
        self._sharded: list[_ShardedState] = []
        self._whole: bool | None = None
        self.is_writing = False

    def __exit__(self, *_: object) -> None:
        while self._sharded:
            self._sharded.pop().deferred.source = None
        self._state_dicts.clear()

    def state_dict(self, optimizer: Optimizer, wrapper_closed: bool = False) -> dict[str, Any]:
        """The whole state, to put into what is written. Collective the first time, if sharded."""
        if optimizer not in self._state_dicts:
            gather = functools.partial(whole_state, optimizer, wrapper_closed)
            outline = None
            if self._whole is None:
                outline = outline_state(optimizer, one_file.blank_like, wrapper_closed)
            if outline is not None:
                self._sharded.append(_ShardedState(self, outline, gather))
            self._state_dicts[optimizer] = gather() if outline is None else outline.state_dict
        return self._state_dicts[optimizer]

    def made_whole(self, wanted: bool) -> bool:
        """Gathers all states if any rank wants that. Returns whether they are ordinary dicts now.

        The ranks meet once for this: where one first reads a state, or else where it comes to
        write. So a hook may read on one rank alone.
        """
        if self._sharded and self._whole is None:
            self._whole = bool(_meet_to_write().first_problem("whole" if wanted else None))
            for state in self._sharded if self._whole else ():
                state.gather()
        return self._whole is not False

    @contextlib.contextmanager
    def writing(self, value: object, path: str | os.PathLike[str] | None) -> Iterator[None]:
        """Collective. As torch.save() on each rank with a `path`, which is replaced at the end."""
        self.made_whole(wanted=False)
        states = [state.tensors for state in self._sharded]
        file = None if path is None else Path(path)
        with contextlib.ExitStack() as stack:
            self.is_writing = True
            try:
                stack.enter_context(one_file.writing(value, file, states, _meet_to_write()))
            finally:
                self.is_writing = False
            yield

    def write(self, value: object, path: str | os.PathLike[str] | None) -> None:
        with self.writing(value, path):
            pass


def load_mapped(load: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
    """`load` is torch's. Only the parts that are then used are read, such as a rank's shard.

    Copy whatever is kept, as gradbuf's optimizers do: a later save may overwrite the file.
    """
    try:
        return load(os.fspath(path), "cpu", *args, **kwargs | {"mmap": True})
    except RuntimeError:
        # The file system cannot map files, or this one is from before torch 1.6. Any other error
        # comes again.
        return load(path, "cpu", *args, **kwargs)


@contextlib.contextmanager
def mapping(names: Collection[str]) -> Iterator[None]:
    """Inside, torch.load() maps the files with these names, and puts nothing of them on a device.

    Accelerate and the Trainer call it amid other work, which subclasses wrap or leave out. So no
    override could take the place of just that call.
    """
    original = torch.load

    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(f, (str, os.PathLike)) and Path(f).name in names:
            return load_mapped(original, f, *args, **kwargs)
        return original(f, map_location, *args, **kwargs)

    if names:
        torch.load = load
    try:
        yield
    finally:
        torch.load = original
