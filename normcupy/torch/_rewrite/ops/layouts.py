"""Which of a graph's traced strides can be relied on.

Fake tensors mispredict the strides of many ops, such as `roll` of a channels-last image. So strides
are certain only where they follow from the graph's inputs, which Dynamo guards, through ops whose
rule is known. All others are a guess, which must be checked when the graph runs.
"""

import functools
from collections.abc import Container
from typing import Any

import torch
from torch.fx import Graph, Interpreter, Node

from normcupy._base.layout import Shape, dense_strides
from normcupy.torch._rewrite.graph import sizes
from normcupy.torch._rewrite.graph.calls import CONVOLUTIONS, REROUTED, name_of
from normcupy.torch._rewrite.graph.effects import effect_of, holds_tensor
from normcupy.torch._rewrite.graph.tensors import (
    TensorMeta,
    channels_last,
    example,
    float_meta,
    is_dense_in,
    is_plain,
    meta,
    tensors_in,
)
from normcupy.torch._rewrite.ops.movement import SPLITS

UNGUARDED = "normcupy_unguarded"  # This key in an input's `meta` says that its strides are a guess.
REAL_ORDER = "normcupy_real_order"  # This key has the order of axes that torch's GroupNorm gives.
_ALWAYS_ROW_MAJOR = ("linear", "linear_gelu", "addmm", "mm", "bmm", "matmul")
# These give their results the traced strides themselves, or choose them by a rule that tracing has.
_FOLLOW_SOURCES = (*CONVOLUTIONS, "empty_like", "cast_together")
_BROADCASTING = ("add", "sub", "mul", "div", "addcmul", "biased")
_RESTORED = (*REROUTED, "grouped_attention")
_CHOOSE_OWN_LAYOUT = ("scaled_dot_product_attention", "einsum")  # even for row-major operands


def _is_row_major(node: Node) -> bool:
    if own := float_meta(node):
        return own.is_row_major
    fakes = tensors_in(example(node))
    return all(is_plain(each) and is_dense_in(each.shape, each.stride()) for each in fakes)


def _decides_layout(first: TensorMeta, result: TensorMeta) -> bool:
    """Whether an elementwise op's result takes its first operand's layout. It does if that operand
    is dense and has the result's shape."""
    return first.is_dense and sizes.all_same(first.shape, result.shape)


def suggests_channels_last(shape: Shape, strides: Shape) -> bool:
    if len(shape) not in (4, 5):
        return False
    return strides == dense_strides(shape, channels_last(len(shape))) != dense_strides(shape)


def _leaves_format_open(own: TensorMeta) -> bool:
    """Whether an image has one channel or one pixel. Only the strides of its axes of length 1 can
    then show that it is channels-last."""
    shape, _ = own.hinted()
    return own.ndim in (4, 5) and (shape[1] == 1 or max(shape[2:]) == 1)


def has_doubtful_format(node: Node) -> bool:
    """Whether a node's memory format depends on the strides of axes of length 1, which tracing and
    our kernels do not keep as torch's ops do."""
    if not (own := float_meta(node)):
        return False
    given = [*filter(None, map(float_meta, node.all_input_nodes))]
    if _leaves_format_open(own):
        return any(suggests_channels_last(*each.hinted()) for each in (own, *given))
    image = given[0] if name_of(node) in CONVOLUTIONS and given else own
    return _leaves_format_open(image) and suggests_channels_last(*image.hinted())


def _stand_in(node: Node) -> Any:
    if own := float_meta(node):
        shape, strides = own.hinted()
        return torch.empty_strided(
            shape, strides, dtype=getattr(torch, own.dtype), device=own.device
        )
    return torch.fx.node.map_aggregate(example(node), sizes.hint)


def is_mispredicted(node: Node, operands: list[Node], is_arithmetic: bool) -> bool:
    """Whether a light op's real strides differ from the traced ones. It runs the op to find out,
    but only where they can differ: some operand is not row-major, and the op interpolates or is
    arithmetic whose first operand does not decide the layout."""
    name, own, given = name_of(node), meta(node), [*map(meta, operands)]
    # torch gives such a stack's axes of length 1 strides that change its memory format.
    if name == "stack":
        return own.is_channels_last
    interpolates = name == "interpolate"
    if not interpolates and not (is_arithmetic and len(operands) > 1):
        return False
    if all(each.is_row_major for each in given):
        return False
    if not interpolates and _decides_layout(given[0], own):
        return False
    interpreter = Interpreter(torch.nn.Module(), graph=node.graph)
    interpreter.env = {each: _stand_in(each) for each in node.all_input_nodes}
    real = interpreter.run_node(node)
    return tuple(sorted(own.long_axes, key=real.stride, reverse=True)) != own.long_axes


@functools.cache
def _order_of_group_norm(shape: Shape, order: Shape, device: torch.device) -> Shape:
    x = torch.empty_permuted(shape, order, device=device, dtype=torch.float32)
    strides = torch.group_norm(x, 1).stride()
    return tuple(sorted(order, key=lambda axis: (-strides[axis], shape[axis] == 1)))


def group_norm_order(x: TensorMeta) -> Shape:
    """Asks torch for the order of its GroupNorm's axes, which differs by version and device."""
    if x.is_row_major:
        return tuple(range(x.ndim))
    return _order_of_group_norm(tuple(min(sizes.hint(n), 2) for n in x.shape), x.order, x.device)


def _is_certain(node: Node, certain: Container[Node], light: Container[Node]) -> bool:
    name, effect, own = name_of(node) or "", effect_of(node), float_meta(node)
    if not node.op.startswith("call") or not holds_tensor(node):
        return UNGUARDED not in node.meta
    if not effect.aliases and has_doubtful_format(node):
        return False
    if name in _RESTORED or (name in _ALWAYS_ROW_MAJOR and _is_row_major(node)):
        return True
    weight: Any = node.args[1] if name in CONVOLUTIONS and len(node.args) > 1 else None
    if own and float_meta(weight) and weight in certain and meta(weight).is_channels_last:
        return True
    first = node.args[0] if node in light and name in _BROADCASTING else None
    if own and float_meta(first) and first in certain and _decides_layout(meta(first), own):
        return True
    sources = [*filter(holds_tensor, node.all_input_nodes)]
    if not effect.is_known or not all(each in certain for each in sources):
        return False
    if own and name in ("group_norm", "fused_group_norm") and (x := float_meta(sources[0])):
        return own.is_in_order(node.meta.get(REAL_ORDER) or group_norm_order(x))
    storages = {meta(each).storage for each in effect.aliases if float_meta(each)}
    is_view = own is not None and own.storage in storages
    is_part = name == "getitem" and isinstance(example(node.args[0]), tuple | list)
    if node in light or is_view or is_part or name in (*_FOLLOW_SOURCES, *SPLITS):
        return True
    keeps_row_major = bool(name) and name not in _CHOOSE_OWN_LAYOUT
    return keeps_row_major and all(map(_is_row_major, (node, *sources)))


def certain_layouts(graph: Graph, light: Container[Node]) -> set[Node]:
    """The nodes whose tensors surely have their traced order of axes."""
    certain: set[Node] = set()
    for node in graph.nodes:
        if _is_certain(node, certain, light):
            certain.add(node)
    return certain
