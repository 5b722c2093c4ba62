"""The private names of Dynamo's, of modules' and of checkpoints' that `patch` uses."""

import inspect
import re
from collections import OrderedDict
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch._C import _current_graph_task_id, _is_fwd_grad_enabled
from torch._C import _get_torch_function_state as torch_function_state  # type: ignore[attr-defined]
from torch._C import _set_torch_function_state as set_torch_function_state  # type: ignore[attr-defined]
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list as cache_entries
from torch._C._dynamo.eval_frame import get_eval_frame_callback as frame_callback
from torch._C._dynamo.eval_frame import reset_code
from torch._dynamo import config, mark_static_address, optimize
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import (
    CheckFunctionManager,
    GuardBuilder,
    get_guard_fail_reason_helper,
    install_guard,
)
from torch._dynamo.pgo import get_code_state
from torch._dynamo.source import AttrSource
from torch._dynamo.utils import CleanupManager
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    LazyVariableTracker,
    ListVariable,
    NestedUserFunctionVariable,
    TensorVariable,
    UnspecializedNNModuleVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
    VariableTracker,
)
from torch._dynamo.variables.functions import _spec_cache as signature_cache
from torch._dynamo.variables.misc import RandomVariable
from torch._dynamo.variables.torch import tracing_state_functions
from torch.nn.modules import module as modules

__all__ = [
    "AttrSource",
    "CheckFunctionManager",
    "CleanupManager",
    "ConstDictVariable",
    "ConstantVariable",
    "GuardBuilder",
    "LazyVariableTracker",
    "ListVariable",
    "NestedUserFunctionVariable",
    "RandomVariable",
    "TensorVariable",
    "UnspecializedNNModuleVariable",
    "UserDefinedObjectVariable",
    "UserFunctionVariable",
    "VariableTracker",
    "cache_entries",
    "comptime",
    "config",
    "frame_callback",
    "get_code_state",
    "get_guard_fail_reason_helper",
    "install_guard",
    "mark_static_address",
    "optimize",
    "reset_code",
    "set_torch_function_state",
    "signature_cache",
    "torch_function_state",
    "tracing_state_functions",
]

# This sets the flag that tells every thread that a graph is being compiled. Older torches lack it.
COMPILE_SESSION = "_compile_session_context"
# These match the names that Dynamo gives a child's forward, a module's own dicts, and a step
# through one of those dicts.
CHILDS_FORWARD = re.compile(
    r"forward|type\(module(\._modules\['\w+'\])*\)(\.__mro__\[\d+\])?\.forward"
)
MODULES_DICT = re.compile(r"(_modules|_parameters|_buffers|_hooks\w*|__dict__|kwargs)('\])?$")
STEP_TO_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]")

BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
KEYWORD_HOOKS = ("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", *BACKWARD_HOOKS)
# A non-reentrant checkpoint has one of these pack hooks in each pass. The named variable of the
# hook holds what the passes share.
_CHECKPOINT_HOOKS = {
    "_checkpoint_hook.__init__.<locals>.pack_hook": "frame",
    "_recomputation_hook.__init__.<locals>.pack_hook": "target_frame_ref",
}

# These give a module's own dicts. That of its children also holds repeats and None.
children_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
forward_hooks_of: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_hooks")
pre_hooks_of: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_pre_hooks")
_hook_tables = attrgetter(*_HOOKS)
_global_hook_tables = attrgetter(*(f"_global{name}" for name in _HOOKS))

attrgetter("_modules", "_compiled_call_impl", *_HOOKS, *KEYWORD_HOOKS)(nn.Module())
_global_hook_tables(modules)


def all_modules_have_hooks() -> bool:
    return any(_global_hook_tables(modules))


def hooks_of(module: nn.Module) -> list[Any]:
    return [hook for table in _hook_tables(module) for hook in table.values()]


def is_compiled(module: nn.Module) -> bool:
    """Whether the module's own `compile` method has been called."""
    return module._compiled_call_impl is not None


def shallow_copy(module: nn.Module) -> Any:
    """Gives a copy that shares everything with the module, except its dict of children."""
    duplicate = object.__new__(type(module))
    vars(duplicate).update(vars(module), _modules={**module._modules})
    return duplicate


def drop_forward_hooks(copy: nn.Module) -> None:
    """Removes a shallow copy's forward hooks, and leaves the original's."""
    vars(copy)["_forward_hooks"] = OrderedDict()


def call_forward_directly(copy: nn.Module) -> None:
    """Makes a call of a shallow copy run only its `forward`, with no hooks and uncompiled."""
    vars(copy).update({name: OrderedDict() for name in (*_HOOKS, *KEYWORD_HOOKS)})
    vars(copy).pop("_compiled_call_impl", None)


def translator_of(context: Any) -> Any:
    """Gives Dynamo's translator for the frame that has called `comptime`."""
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def modified_variables(side_effects: Any) -> list[Any]:
    return side_effects._get_modified_vars()


def is_in_backward() -> bool:
    return _current_graph_task_id() != -1


def is_in_custom_function() -> bool:
    """Whether an autograd.Function's `forward` is running. That switches forward mode off, which
    `no_grad` does not."""
    return not (_is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def checkpoint_pass(pack_hook: Any) -> tuple[Any, bool] | None:
    """Gives the object that a non-reentrant checkpoint's passes share, and whether this pass is a
    later one. It gives None for a hook that is no such checkpoint's."""
    if (name := _CHECKPOINT_HOOKS.get(getattr(pack_hook, "__qualname__", ""))) is None:
        return None
    function = inspect.unwrap(pack_hook)
    found = function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
    return (found, False) if name == "frame" else (found(), True)


def before_recomputing(checkpoint: Any, check: Callable[[], None]) -> None:
    """Has the checkpoint call `check` before each later pass."""
    recompute = checkpoint.recompute_fn

    def checked(*args: Any) -> None:
        check()
        recompute(*args)

    checkpoint.recompute_fn = checked
