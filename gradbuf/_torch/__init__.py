"""Every use of torch's private APIs, so that a new version of torch is checked in one place.

Process groups are in c10d.py, and the functions of torch's that gradbuf replaces in patches.py.
"""

import functools
import inspect
import operator
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch.distributed.utils import _to_kwargs as to_kwargs
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames = torch._C._dynamo.eval_frame

# None of these imports torch.compile, which takes seconds.
disable_dynamo = torch._disable_dynamo
frame_compiler = _frames.get_eval_frame_callback
# Module.__call__ looks here first, outside any compiled region, and a module's pickle omits it.
COMPILED_CALL = "_compiled_call_impl"
plain_call_of = operator.attrgetter("_call_impl")
children_of = operator.attrgetter("_modules")
own_params_of = operator.attrgetter("_parameters")
# Takes a device's index, and skips the parsing that is most of the public function's time.
current_stream_of = torch._C._accelerator_getStream

TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
Future = torch._C.Future
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
disabled_torch_function: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
foreach_mul_ = torch._foreach_mul_
queue_after_backward = torch.autograd.Variable._execution_engine.queue_callback
join_config_of = operator.attrgetter("_join_config")
schema_of = operator.attrgetter("_schema")


def skip_frames_of(function: Callable[..., Any]) -> None:
    """The compiler leaves the function's own frame alone, and compiles what it calls."""
    skip = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
    _frames.set_code_exec_strategy(function.__code__, skip)


def passed_over(function: _Function) -> _Function:
    """As skip_frames_of(), and the compiler does not trace into the function from a caller."""
    # The decorator alone is asked again at each call, which counts as a recompilation.
    skip_frames_of(function)
    return cast(_Function, torch._disable_dynamo(recursive=False)(function))


def _only_under_dynamo(decorated: _Function, plain: _Function) -> _Function:
    """torch's decorators cost microseconds a call, also where nothing is being compiled."""
    tracing = torch.compiler.is_dynamo_compiling

    @functools.wraps(plain)
    def choose(*args: Any, **kwargs: Any) -> Any:
        if tracing() or frame_compiler() is not None:
            return decorated(*args, **kwargs)
        return plain(*args, **kwargs)

    skip_frames_of(choose)
    return cast(_Function, choose)


def hidden_from_dynamo(function: _Function) -> _Function:
    """disable_dynamo() for a function that runs for each layer."""
    return _only_under_dynamo(cast(_Function, disable_dynamo(function)), function)


def passed_over_by_dynamo(function: _Function) -> _Function:
    """passed_over() for a function that runs for each layer."""
    return _only_under_dynamo(passed_over(function), function)


def has_step_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def dispatches_to_python(tensor: torch.Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def use_count(tensor: torch.Tensor) -> int:
    """Counts the graphs and views that hold the tensor, and all of Python as one."""
    return tensor._use_count()  # type: ignore[attr-defined]


def storage_id(tensor: torch.Tensor) -> int:
    """Unlike an address, it tells empty tensors apart."""
    return tensor.untyped_storage()._cdata


def storage_use_count(tensor: torch.Tensor) -> int:
    return torch._C._storage_Use_Count(storage_id(tensor))


def storage_use_counts(tensors: Iterable[torch.Tensor]) -> Iterator[int]:
    ids = map(operator.attrgetter("_cdata"), map(torch.Tensor.untyped_storage, tensors))
    return map(torch._C._storage_Use_Count, ids)


def map_plain_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """Also reaches those inside a subclass, such as the codes and scales of quantized state."""

    def visit(tensor: torch.Tensor) -> torch.Tensor:
        if not is_traceable_wrapper_subclass(tensor):
            return function(tensor)
        return transform_subclass(tensor, lambda _, inner: visit(inner))

    return tree_map_only(torch.Tensor, visit, tree)


def initializing_optimizer_state() -> bool:
    """torch.distributed.checkpoint makes a step on zeros for that, perhaps on one rank alone."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in frames)


def in_checkpoint_tools() -> bool:
    """Whether torch.distributed.checkpoint is saving or loading, or getting or setting state."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
    return any(name.startswith("torch.distributed.checkpoint.state_dict") for name in modules)


def set_nested(root: dict[Any, Any], path: Iterable[str | int], value: object) -> None:
    """Makes the dicts and lists on the way, as torch.distributed.checkpoint does."""
    from torch.distributed.checkpoint._traverse import set_element

    set_element(root, tuple(path), value)


def state_dict_option(name: str) -> bool:
    """Whether torch's get_state_dict() or the like is running, with this of its StateDictOptions.

    They call an optimizer's state_dict() and load_state_dict() without arguments, and take all that
    is no DTensor to be whole. So only their frames tell that the caller wants the full state.
    """
    return any(
        frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict"
        and getattr(frame.f_locals.get("options"), name, False)
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
