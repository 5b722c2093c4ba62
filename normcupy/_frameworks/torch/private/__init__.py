"""Every private name of torch's that normcupy uses is in this package.

This module has those that a call of an op uses, which only save time. If one is missing, `PRESENT`
is false, and every call goes by its registered operator. Only `dynamo_state`, `is_inductor_loaded`
and `is_called_by_inductor` may be used then.

The other modules are imported when they are needed, since Dynamo and Inductor take seconds to load.
Importing one checks its names. `graphs` serves the rewriter, `capture` serves `patch`, `replay`
serves CUDA graphs, and `inductor` serves our lowering.
"""

import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend

from normcupy._base.code_builder import CodeBuilder

NAMES = (
    "_C.TensorBase._version",
    "_C._FunctionBase.apply",
    "_C._FunctionBase.materialize_grads",
    "_C._FunctionBase.to_save",
    "_C._are_functorch_transforms_active",
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._dispatch_tls_local_include_set",
    "_C._dynamo.eval_frame._FrameAction.SKIP",
    "_C._dynamo.eval_frame._FrameExecStrategy",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._dynamo.guards.TensorGuards",
    "_C._dynamo.guards._empty_strided_cuda",
    "_C._increment_version",
    "_C._len_torch_dispatch_stack",
    "DispatchKeySet.raw_repr",
    "_addmm_activation",
    "_foreach_copy_",
    "_fused_sdp_choice",
    "autograd.Function._backward_cls",
    "autograd.forward_ad._current_level",
    *(["_C._cuda_getCurrentRawStream"] if torch.backends.cuda.is_built() else []),
)
# These are attributes of Dynamo's translator for the current frame, in the order of DynamoState.
TRANSLATOR_NAMES = (
    "one_graph",
    "output.side_effects.store_attr_mutations",
    "output.side_effects.id_to_variable",
    "output.side_effects.is_modified",
    "output.root_tracer",
)
try:
    attrgetter(*NAMES)(torch)
    PRESENT = True
except AttributeError:
    PRESENT = False

_C: Any = torch._C
_USUAL_KEYS = torch.DispatchKeySet(torch.DispatchKey.BackendSelect).add(
    torch.DispatchKey.ADInplaceOrView
)


class DynamoState(NamedTuple):
    """What Dynamo knows of the frame that it is tracing. It has a variable for each object that it
    tracks, and defers the writes to them."""

    needs_one_graph: bool
    assigned: Any  # for each variable, the names of the attributes that were assigned
    variables: Any  # the variables, by their objects' ids
    is_modified: Callable[[Any], bool]
    tracer: Any  # builds the graph


def dynamo_state() -> DynamoState | None:
    """Gives the state of the current trace, or None if this torch lacks one of the names."""
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        return DynamoState(*attrgetter(*TRANSLATOR_NAMES)(InstructionTranslator.current_tx()))
    except (ImportError, AttributeError):
        return None


def is_inductor_loaded() -> bool:
    return "torch._inductor.compile_fx" in sys.modules


def is_called_by_inductor() -> bool:
    """Whether Inductor's code is on the stack. Nothing else tells its calls from other code's."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith("torch._inductor") for module in modules)


def has_mode() -> bool:
    """Whether a dispatch mode or forward mode is active. Guards on tensors notice tracers and
    transforms, but not these."""
    return _C._len_torch_dispatch_stack() > 0 or torch.autograd.forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether a tracer, transform, dispatch mode or forward mode is active and must see each op."""
    return has_mode() or bool((_C._dispatch_tls_local_include_set() - _USUAL_KEYS).raw_repr())


def version_of(tensor: torch.Tensor) -> int:
    """Counts the updates in place of a tensor and its views. It must be no inference tensor."""
    return tensor._version


def may_have_been_written(tensor: torch.Tensor) -> bool:
    """Whether torch's ops may have updated the tensor. An inference tensor keeps no count."""
    return tensor.is_inference() or version_of(tensor) > 0


def is_under_torch_func() -> bool:
    return _C._are_functorch_transforms_active()


if PRESENT:
    # This gives the active pack and unpack hooks, or None. Autograd checks no versions under them.
    saved_tensor_hooks = partial(_C._autograd._top_saved_tensors_default_hooks, True)


def tensor_guards(*tensors: torch.Tensor) -> Callable[..., bool]:
    """Gives a guard that checks, in one C call, that its tensors are all distinct and like these.

    It compares types, layouts, devices, `requires_grad` and dispatch keys. The thread's keys count
    too, such as those of autocast and inference mode. A nested tensor aborts the process, so the
    caller must rule those out.
    """
    guards = _C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def write_eager_guard(code: CodeBuilder) -> None:
    """Writes `not has_mode()` as a guard. `tensor_guards` has the rest of `is_intercepted`."""
    modes = code.bind("dispatch_modes", _C._len_torch_dispatch_stack)
    forward_ad = code.bind("forward_ad", torch.autograd.forward_ad)
    code.require(f"not {modes}() and {forward_ad}._current_level < 0")


def write_version_bumps(code: CodeBuilder, tensors: str) -> None:
    code.add(f"{code.bind('bump_versions', _C._increment_version)}({tensors})")


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """Gives a maker of empty tensors. torch's private one costs half as much as its public one, but
    knows only the current GPU."""
    if device.type == "cuda" and torch.cuda.device_count() == 1:
        return partial(_C._dynamo.guards._empty_strided_cuda, (*shape,), (*strides,), dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copies each source to its target, in one kernel if each pair has the same dense layout."""
    torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]


def addmm_gelu(bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Computes GELU(a @ b + bias). On a GPU that is the tanh form, and takes one kernel."""
    return torch._addmm_activation(bias, a, b, use_gelu=True)


def grouped_attention_backend(*operands: Any, **options: Any) -> SDPBackend:
    """Gives the back end that would run grouped-query attention on these operands. torch's public
    functions ignore the back ends' priorities."""
    return SDPBackend(torch._fused_sdp_choice(*operands, **options, enable_gqa=True))


def stream_getter() -> Callable[[int], int]:
    """Gives a function that finds a device's current stream without making a
    `torch.cuda.Stream`."""
    return _C._cuda_getCurrentRawStream


def recorder(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a function that records results, which are already made, as one node of autograd's
    graph.

    It takes the node's inputs and then one tuple: `ctx.backward_state`, the tensors to save, and
    the results. `backward` gets None for a cotangent of zeros.
    """

    class _Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
            # This does what save_for_backward and set_materialize_grads do, and saves two calls.
            ctx.backward_state, ctx.to_save, results = arguments[-1]
            ctx.materialize_grads = False
            return results

    _Eager.backward = staticmethod(backward)  # type: ignore[method-assign]
    # The node's own `apply` would only look up `backward` and call it, so this saves a call.
    _Eager._backward_cls.apply = backward  # type: ignore[attr-defined]
    # A backward pass may run inside a compiled function, and Dynamo must not trace this one.
    backward._torchdynamo_disable = True  # type: ignore[attr-defined]
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(backward.__code__, skip)
    # This skips Function.apply, which only adds support for torch.func. Calls under torch.func use
    # the registered operators.
    return super(torch.autograd.Function, _Eager).apply
