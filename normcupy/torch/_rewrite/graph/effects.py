"""The allow-list: what each known call may alias and write.

Any other call may alias and write all that it is given, and nothing moves past it. The tests hold
these tables to ATen's schemas, and to what torch's own sample inputs show.
"""

import enum
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx import Node, map_arg
from torch.nn import functional

from normcupy._frameworks.torch.private import graphs
from normcupy.torch._rewrite.graph.calls import CASTS, NAMES, name_of
from normcupy.torch._rewrite.graph.tensors import example, float_meta, is_plain, tensors_in

_F = TypeVar("_F", bound=Callable[..., Any])
NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


class Kind(enum.Enum):
    FRESH = "writes nothing, and its results have memory of their own"
    VIEW = "writes nothing, and may return its first argument's memory"
    ANY_VIEW = "writes nothing, and may return any argument's memory"
    UPDATE = "writes its first argument, and returns it"
    UNKNOWN = "may alias and write all that it is given, or switch a mode"


_TABLE = {
    Kind.FRESH: """
        abs acos add addcdiv addcmul asin atan atan2 bitwise_and bitwise_not bitwise_or bitwise_xor
        ceil clamp clamp_max clamp_min copysign cos cosh div eq erf erfc exp exp2 expm1 floor
        floor_divide fmod ge gt isfinite isinf isnan le lerp log log10 log1p log2 logical_and
        logical_not logical_or logical_xor lt masked_fill maximum minimum mul nan_to_num ne neg pow
        reciprocal remainder round rsqrt sigmoid sign sin sinh sqrt square sub tan tanh trunc where
        and_ floordiv invert lshift mod not_ or_ rshift xor complex polar

        celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu log_softmax mish
        prelu relu relu6 selu silu softmax softplus

        all amax amin any argmax argmin argsort bincount count_nonzero cumprod cumsum diff histc
        logsumexp max mean min nonzero norm prod sort std sum topk var var_mean vector_norm

        group_norm layer_norm normalize rms_norm

        addmm baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
        grouped_mm linear matmul mm outer scaled_dot_product_attention

        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d
        grid_sample interpolate max_pool1d max_pool2d max_pool3d pad pixel_shuffle pixel_unshuffle

        cat clone flip gather index_add index_copy index_select masked_scatter one_hot repeat
        repeat_interleave roll scatter scatter_add stack take_along_dim tile tril triu

        arange bernoulli empty empty_like eye full full_like linspace new_empty new_full new_ones
        new_zeros ones ones_like rand rand_like randint randn randn_like scalar_tensor tensor zeros
        zeros_like

        cross_entropy mse_loss nll_loss

        dim is_contiguous item numel size stride sym_float sym_int sym_max sym_min sym_not
    """,
    Kind.VIEW: f"""
        as_strided broadcast_to chunk contiguous detach diagonal expand expand_as flatten getitem
        movedim narrow permute reshape reshape_as select split split_with_sizes squeeze t
        tensor_split transpose unbind unflatten unfold unsqueeze view view_as view_as_complex
        view_as_real pos

        alpha_dropout dropout dropout1d dropout2d dropout3d

        {" ".join(CASTS)}
    """,
    Kind.ANY_VIEW: "broadcast_tensors einsum meshgrid",
    Kind.UPDATE: """
        add_ addcmul_ bernoulli_ clamp_ copy_ div_ fill_ floor_ index_add_ index_copy_ index_put_
        masked_fill_ mul_ neg_ relu_ scatter_ scatter_add_ sigmoid_ sub_ tanh_ zero_
        iadd iand imul ior isub itruediv ixor setitem
    """,
}
TORCH_KINDS = {name: kind for kind, names in _TABLE.items() for name in names.split()}
_VIEW_ATTRIBUTES = ("T", "mT", "real", "imag")
_CHECKS = re.compile(r"(_assert|_check|_log_api_usage|sym_constrain)(_|$)")
_INTEGERS = (torch.int32, torch.int64, torch.bool)
_own_kinds: dict[Any, Kind] = {}


class Effect(NamedTuple):
    aliases: tuple[Node, ...] = ()  # the arguments whose memory its results may share
    writes: tuple[Node, ...] = ()
    is_known: bool = True


def declared(kind: Kind) -> Callable[[_F], _F]:
    """Adds a function of ours to the allow-list, under its own name."""

    def declare(function: _F) -> _F:
        NAMES[function], _own_kinds[function] = function.__name__, kind
        return function

    return declare


def _nodes_in(value: Any) -> tuple[Node, ...]:
    found: list[Node] = []
    map_arg(value, found.append)
    return tuple(found)


def holds_tensor(node: Node) -> bool:
    return float_meta(node) is not None or any(True for _ in tensors_in(example(node)))


def _bound(node: Node) -> dict[str, Any]:
    """Gives a call's arguments by name. For a built-in function it gives only the keywords."""
    if inspect.isfunction(node.target):
        return inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments
    return dict(node.kwargs)


def _is_about_numbers(node: Node) -> bool:
    is_check = bool(_CHECKS.match(getattr(node.target, "__name__", "")))
    takes_tensor = any(map(holds_tensor, node.all_input_nodes))
    gives_numbers = isinstance(example(node), NUMBERS) or node.target is torch.Size
    return not takes_tensor and (gives_numbers or is_check)


def _converts(node: Node) -> bool:
    """Whether a cast changes the dtype or the device, so that it cannot return its argument."""
    source, result = (float_meta(each) or example(each) for each in (node.args[0], node))
    if not all(float_meta(each) or is_plain(example(each)) for each in (node.args[0], node)):
        return False
    dtypes = {str(each.dtype).removeprefix("torch.") for each in (source, result)}
    return len(dtypes) > 1 or source.device != result.device


def custom_schemas(target: Any) -> list[Any]:
    """Gives the schemas that a call of a registered op outside ATen may have."""
    if isinstance(target, graphs.OpOverloadPacket):
        overloads = [getattr(target, each) for each in target.overloads()]
    else:
        overloads = [target] if isinstance(target, graphs.OpOverload) else []
    return [graphs.schema_of(each) for each in overloads if each.namespace != "aten"]


def _may_be_returned(argument: Node, node: Node) -> bool:
    """Whether an op that may return any of its arguments may return this one. Integers, such as the
    offsets that two grouped products share, do not come back as floats."""
    is_float = float_meta(node) is not None
    return not (is_float and is_plain(example(argument)) and example(argument).dtype in _INTEGERS)


def kind_of(node: Node) -> Kind:
    target, name = node.target, name_of(node)
    if target in _own_kinds:
        return _own_kinds[target]
    if _is_about_numbers(node):
        return Kind.FRESH
    if schemas := custom_schemas(target):  # torch.library requires them to declare their writes.
        return Kind.UNKNOWN if any(each.is_mutable for each in schemas) else Kind.ANY_VIEW
    if graphs.is_grouped_mm(target):
        return Kind.FRESH
    if isinstance(target, graphs.OpOverload):
        is_out = any(each.is_out for each in graphs.schema_of(target).arguments)
        name = None if is_out else graphs.name_of_op(target).removeprefix("sym_")
    if name == "getattr":
        is_view = node.args[1] in _VIEW_ATTRIBUTES or not holds_tensor(node)
        return Kind.VIEW if is_view else Kind.UNKNOWN
    if target is functional.embedding:
        return Kind.FRESH if _bound(node).get("max_norm") is None else Kind.UNKNOWN
    if name not in TORCH_KINDS:
        return Kind.UNKNOWN
    kind, arguments = TORCH_KINDS[name], _bound(node)
    if arguments.get("out") is not None or isinstance(arguments.get("inplace"), Node):
        return Kind.UNKNOWN
    kind = Kind.UPDATE if arguments.get("inplace") else kind
    if kind is not Kind.FRESH and not node.args:  # Its first argument is one of the keywords.
        return Kind.ANY_VIEW if kind is not Kind.UPDATE else Kind.UNKNOWN
    return Kind.FRESH if name in CASTS and _converts(node) else kind


def effect_of(node: Node) -> Effect:
    if not node.op.startswith("call"):
        return Effect()
    if node.target is functional.batch_norm:
        arguments = _bound(node)
        statistics = _nodes_in([arguments["running_mean"], arguments["running_var"]])
        return Effect(writes=statistics if arguments.get("training") else ())
    match kind_of(node):
        case Kind.FRESH:
            return Effect()
        case Kind.VIEW:
            return Effect(_nodes_in(node.args[0]))
        case Kind.ANY_VIEW:
            return Effect(tuple(n for n in node.all_input_nodes if _may_be_returned(n, node)))
        case Kind.UPDATE:
            return Effect(_nodes_in(node.args[0]), _nodes_in(node.args[0]))
    return Effect(tuple(node.all_input_nodes), tuple(node.all_input_nodes), is_known=False)


def is_barrier(node: Node) -> bool:
    """Whether nothing may move past the node, as it may update a tensor or switch a mode or
    stream."""
    effect = effect_of(node)
    runs_for_its_effect = bool(custom_schemas(node.target)) and example(node) is None
    return not effect.is_known or bool(effect.writes) or runs_for_its_effect


def no_barrier_between(start: Node, end: Node) -> bool:
    """Whether nothing from `start` up to `end` could change what a node reads, or how it runs."""
    while start is not end and not is_barrier(start):
        start = start.next
    return start is end
