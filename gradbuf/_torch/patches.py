"""The private functions of torch's that gradbuf replaces, each once and only when it is needed."""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from gradbuf import _C, _torch

_wholes: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


@functools.cache
def _narrow_handles() -> None:
    storages: Any = torch.UntypedStorage
    share = storages._share_cuda_

    def share_part(part: torch.UntypedStorage) -> Any:
        for whole in _wholes:
            start = part.data_ptr() - whole.data_ptr()
            # The receiver keeps one storage for each offset, so offset 0 stays the whole's.
            if part.device == whole.device and 0 <= start < whole.nbytes():
                device, handle, _, offset, *rest = share(whole)
                return device, handle, (part if start else whole).nbytes(), offset + start, *rest
        return share(part)

    storages._share_cuda_ = share_part


def allow_sharing_parts(whole: torch.Tensor) -> torch.Tensor:
    """Lets another process open a weight or a `.grad` whose storage lies inside `whole`.

    CUDA's allocator makes a handle only for the address at which an allocation begins. So the whole
    allocation is shared, and the handle is narrowed to the part.
    """
    if not whole.is_cpu:
        _narrow_handles()
        _wholes.add(whole.untyped_storage())
    return whole


@functools.cache
def delay_backward_errors() -> None:
    """Holds a backward's exception back until the reducer has put `.grad` in order.

    On a device that happens on autograd's own thread, and could undo the user's zero_grad().
    """
    run = torch.autograd._engine_run_backward

    @functools.wraps(run)
    def run_and_wait(*args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        except Exception:
            _C.await_failed_tasks()
            raise

    _torch.skip_frames_of(run_and_wait)
    torch.autograd._engine_run_backward = run_and_wait


@functools.cache
def before_backwards(hook: Callable[[], None]) -> None:
    """From now on, calls `hook` before each backward that accumulates gradients."""
    run = torch.autograd._engine_run_backward

    @functools.wraps(run)
    def hook_first(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad", True):
            hook()
        return run(*args, **kwargs)

    _torch.skip_frames_of(hook_first)
    torch.autograd._engine_run_backward = hook_first


@functools.cache
def _extend_stages(stages: Any, hook: Callable[[torch.nn.Module], None]) -> None:
    perform_reduce_grad = stages.perform_reduce_grad

    @functools.wraps(perform_reduce_grad)
    def hook_first(stage: Any, *args: Any, **kwargs: Any) -> Any:
        hook(stage.submod)
        return perform_reduce_grad(stage, *args, **kwargs)

    stages.perform_reduce_grad = hook_first


def before_stages_reduce(hook: Callable[[torch.nn.Module], None]) -> None:
    """From now on, torch's pipeline stages call `hook` with their module before they reduce."""
    # Importing the package takes a second, and a program that runs a schedule has done so.
    if (module := sys.modules.get("torch.distributed.pipelining.stage")) is not None:
        _extend_stages(module._PipelineStageBase, hook)


def replace_optimizer_setters(
    ours_in: Callable[[Any], Any],
    arrange: Callable[..., Iterable[dict[str, Any]]],
    for_others: Callable[[dict[str, Any]], dict[str, Any]],
) -> None:
    """For the optimizers in which `ours_in` finds one, changes get_state_dict() and the like.

    They no longer step it to make state. To load, they pass it what `arrange` makes of those
    optimizers, the saved state, each parameter's names and the options. Other optimizers get what
    `for_others` makes of the saved state.
    """
    from torch.distributed.checkpoint import state_dict

    tools: Any = state_dict
    initialize, load = tools._init_optim_state, tools._load_optim_state_dict

    @functools.wraps(initialize)
    def initialize_others(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if ours_in(optimizer) is None:
            initialize(optimizer, *args, **kwargs)

    @functools.wraps(load)
    @torch.no_grad()
    def load_apart(model: Any, optimizers: Any, saved: Any, info: Any, *args: Any) -> None:
        ours = [optimizer for optimizer in optimizers if ours_in(optimizer) is not None]
        others = tuple(optimizer for optimizer in optimizers if ours_in(optimizer) is None)
        load(model, others, for_others(saved), info, *args)
        if ours and info.handle_optim:
            states = arrange(ours, saved, info.fqn_param_mapping, info)
            for optimizer, state in zip(ours, states, strict=True):
                tools._state_dict_fn(optimizer, "load_state_dict")(state_dict=state)

    tools._init_optim_state, tools._load_optim_state_dict = initialize_others, load_apart


def around_checkpoint_loads(
    scope: Callable[[dict[str, Any], Any], contextlib.AbstractContextManager[Any]],
) -> None:
    """Runs torch.distributed.checkpoint.load() in scope(state, planner), which yields a planner."""
    from torch.distributed.checkpoint import DefaultLoadPlanner, state_dict_loader

    load = state_dict_loader._load_state_dict

    @functools.wraps(load)
    def load_in_scope(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(load).bind(*args, **kwargs).arguments
        state, keys = given["state_dict"], set(given["state_dict"])
        with scope(state, given.get("planner") or DefaultLoadPlanner()) as planner:
            result = load(**given | {"planner": planner})
        # load() has passed a copy of the user's dict, and takes back only the keys that it had.
        if keys != set(state) and (users := sys._getframe(1).f_locals.get("state_dict")):
            for key in keys.difference(state):
                users.pop(key, None)
            users.update({key: value for key, value in state.items() if key not in keys})
        return result

    state_dict_loader._load_state_dict = load_in_scope
