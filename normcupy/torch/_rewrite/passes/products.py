"""Respells matrix products and convolutions, so that their biases, casts and copies are light."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from normcupy.torch._rewrite.graph import sizes
from normcupy.torch._rewrite.graph.aliases import Aliases
from normcupy.torch._rewrite.graph.calls import (
    CONVOLUTIONS,
    PRODUCTS,
    insert,
    insert_contiguous,
    insert_traced,
    keywords,
    name_of,
)
from normcupy.torch._rewrite.graph.effects import Kind, declared, is_barrier, no_barrier_between
from normcupy.torch._rewrite.graph.gradient_paths import (
    MOST_ALIASES,
    outputs_reached,
    updates_a_gradients_path,
)
from normcupy.torch._rewrite.graph.tensors import example, float_meta, is_large, meta
from normcupy.torch._rewrite.ops.arithmetic import Arithmetic
from normcupy.torch._rewrite.ops.movement import SPLITS, Moved, one_slice
from normcupy.torch._rewrite.ops.operations import operation_of
from normcupy.torch._rewrite.runtime.odd_linear import has_odd_shape, odd_linear


@declared(Kind.FRESH)
def biased(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Adds a convolution's bias, as a step of its own."""
    return x + bias.to(x.dtype)


class _BiasGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return cotangent, cotangent  # Autograd sums the second to the bias's shape.


@declared(Kind.FRESH)
def with_bias_gradient(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Gives x, which holds the bias already, and passes its gradient to the bias too."""
    return _BiasGradient.apply(x, bias)


@declared(Kind.FRESH)
def autocast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Makes the cast that autocast would make in each of x's readers."""
    return x.to(dtype)


def _addmm_as_linear(node: Node) -> None:
    """Respells `addmm`, which GPT-2's layers call, as `linear`. That adds a view, so it is done
    only where a later pass gains by it."""
    if name_of(node) != "addmm" or len(node.args) != 3 or node.kwargs:
        return
    if not all(map(float_meta, (node, *node.args))):
        return
    bias, x, weight = node.args
    result, own = meta(node), meta(weight)
    gains = result.requires_grad or result.dtype != meta(x).dtype
    if gains and sizes.all_same(meta(bias).shape, result.shape[1:]):
        grad = own.requires_grad and result.requires_grad
        flipped = own._replace(shape=own.shape[::-1], strides=own.strides[::-1], requires_grad=grad)
        weight = insert(node, flipped, torch.transpose, weight, 0, 1)
        node.op, node.target, node.args = "call_function", functional.linear, (x, weight, bias)


def _dense_input(node: Node) -> None:
    """Makes a linear layer's input row-major. torch would copy it anyway, and then add the bias in
    another kernel."""
    if (
        name_of(node) != "linear"
        or len(node.args) != 3
        or not all(map(float_meta, (node, *node.args)))
    ):
        return
    x: Any = node.args[0]
    own = meta(x)
    is_worthwhile = own.ndim > 2 and is_large(own) and not meta(node).requires_grad
    if is_worthwhile and not own.is_row_major and meta(node).is_row_major:
        node.update_arg(0, insert_contiguous(node, x))


def _slices_as_split(node: Node, aliases: Callable[[], Aliases]) -> None:
    """Respells slices that cover a linear layer's result as one split. torch pads each slice's
    gradient with zeros and adds them up, but only concatenates a split's."""
    own, users = float_meta(node), sorted(node.users)
    if name_of(node) != "linear" or not own or not own.requires_grad or len(users) < 2:
        return
    if not sizes.is_static(width := own.shape[-1]):
        return
    parts = {}
    for user in users:
        cut = name_of(user) == "getitem" and float_meta(user) and one_slice(user.args[1], own.ndim)
        if not cut or cut[0] != own.ndim - 1 or user.all_input_nodes != [node]:
            return
        parts[user] = range(width)[cut[1]]
    users.sort(key=lambda user: parts[user].start)
    starts, stops = zip(*((parts[each].start, parts[each].stop) for each in users), strict=True)
    if (*starts, width) != (0, *stops) or not no_barrier_between(node, max(users)):
        return
    # Autograd forbids updating a part of a split in place.
    if aliases().is_written(node) or aliases().is_returned(node):
        return
    lengths = [len(parts[each]) for each in users]
    split = insert_traced(node.next, tuple(map(example, users)), torch.split, node, lengths, -1)
    for place, user in enumerate(users):
        user.args = split, place


def _meets_arithmetic(node: Node) -> bool:
    """Whether all that reads the node is one kernel's arithmetic, as far as a look ahead can
    tell."""
    users = [*node.users]
    if len(users) == 1 and name_of(users[0]) in SPLITS:
        return len(users[0].users) == 2 and all(map(_meets_arithmetic, users[0].users))
    operations = [*map(operation_of, users)]
    only = operations[0] if len(users) == 1 else None
    if (isinstance(only, Moved) and not only.selects) or getattr(only, "is_copy", False):
        return _meets_arithmetic(users[0])
    computes = any(isinstance(each, Arithmetic) and not each.is_copy for each in operations)
    return computes and all(operations)


def _bias_of(node: Node) -> Node | None:
    bias: Any = node.args[2] if len(node.args) > 2 else None
    result, own = float_meta(node), float_meta(bias)
    return bias if result and result.is_dense and own and own.ndim == 1 else None


def _without_bias(node: Node, bias: Node | None) -> Node:
    product = insert(node, meta(node).fresh(), node.target, *node.args[:2], bias, *node.args[3:])
    product.kwargs = node.kwargs
    return product


def _rounds_before_its_bias(node: Node) -> bool:
    """Whether a convolution's product is rounded as much with its bias as without. cuDNN's is, but
    torch's own depthwise and CPU kernels add the bias to a wider sum."""
    result, x, weight = meta(node), float_meta(node.args[0]), float_meta(node.args[1])
    if result.dtype in ("float32", "float64"):
        return True
    if not (x and weight and result.device.type == "cuda" and torch.backends.cudnn.enabled):
        return False
    is_ungrouped = x.ndim == weight.ndim and sizes.same(x.shape[1], weight.shape[1])
    return is_ungrouped or (x.ndim == 4 and result.is_channels_last)


def _split_convolution_bias(node: Node) -> None:
    """torch adds a convolution's bias in a kernel of its own, which a region can take over."""
    name, bias = name_of(node), _bias_of(node)
    if name not in CONVOLUTIONS or not bias or not _rounds_before_its_bias(node):
        return
    if sizes.same(meta(bias).size, meta(node).size):  # The bias would get the cotangent itself.
        return
    product, own, ones = (
        _without_bias(node, None),
        meta(bias),
        (1,) * (CONVOLUTIONS.index(name) + 1),
    )
    needs_gradient = own.requires_grad and meta(node).requires_grad
    own = own._replace(shape=own.shape + ones, strides=own.strides + ones)
    key = (..., *[None] * len(ones))
    bias = insert(node, own._replace(requires_grad=needs_gradient), operator.getitem, bias, key)
    node.op, node.target, node.args, node.kwargs = "call_function", biased, (product, bias), {}


def _split_bias_gradient(node: Node) -> None:
    """A linear layer adds its bias at no cost, and must do so before the product is rounded. But
    the bias's gradient takes a kernel of its own, which the next region's backward kernel can take
    over."""
    bias = _bias_of(node) if name_of(node) == "linear" else None
    if not bias or not (meta(node).requires_grad and meta(bias).requires_grad):
        return
    has_gradient = any(float_meta(each) and meta(each).requires_grad for each in node.args[:2])
    if has_gradient and _meets_arithmetic(node):
        constant = insert(node, meta(bias)._replace(requires_grad=False), "detach", bias)
        node.args, node.kwargs = (_without_bias(node, constant), bias), {}
        node.op, node.target = "call_function", with_bias_gradient


def _is_ours(node: Node) -> bool:
    """Whether a kernel of ours may store the node's tensor."""
    while isinstance(operation := operation_of(node), Moved):
        node = operation.source
    return operation is not None or name_of(node) == "group_norm"


def _shared_inputs(graph: Graph) -> set[Node]:
    """Gives the nodes that several products read, where any backward pass that reaches one of those
    products reaches all."""
    if updates_a_gradients_path(graph):
        return set()
    reached, found = outputs_reached(graph), set()
    for node in graph.nodes:
        ways = [reached[user] for user in node.users if name_of(user) in PRODUCTS]
        if len(ways) > 1 and len(set(ways)) == 1:
            found.add(node)
    return found


def _spell_autocast(node: Node, shared: set[Node], casts: dict[tuple[Node, str], Node]) -> None:
    """Makes autocast's casts of a product's inputs explicit. A light input of a product can then be
    stored in the dtype that the product takes, and a shared one is cast once."""
    result = float_meta(node)
    if not result or name_of(node) not in PRODUCTS or result.dtype not in ("float16", "bfloat16"):
        return
    data: list[Any] = [*node.args[: 1 if name_of(node) in ("linear", *CONVOLUTIONS) else 3]]
    for each in data + [keywords(node).get(key) for key in ("query", "key", "value")]:
        own = float_meta(each)
        if own and own.dtype == "float32" and own.is_dense and (each in shared or _is_ours(each)):
            key = each, result.dtype
            # Autograd would add any more readers' gradients in the narrow dtype.
            if key not in casts or (own.requires_grad and len(casts[key].users) == MOST_ALIASES):
                grad = own.requires_grad and result.requires_grad
                cast = own.fresh(dtype=result.dtype, requires_grad=grad)
                casts[key] = insert(node, cast, autocast, each, getattr(torch, result.dtype))
            node.replace_input_with(each, casts[key])


def respell_linear_layers(graph: Graph) -> None:
    for node in [*graph.nodes]:
        _addmm_as_linear(node)


def avoid_copies(graph: Graph) -> None:
    aliases = functools.cache(lambda: Aliases(graph))
    for node in [*graph.nodes]:
        _dense_input(node)
        _slices_as_split(node, aliases)


def split_biases(graph: Graph) -> None:
    for node in [*graph.nodes]:
        _split_convolution_bias(node)
        _split_bias_gradient(node)


def spell_autocast(graph: Graph) -> None:
    shared, casts = _shared_inputs(graph), dict[tuple[Node, str], Node]()
    for node in [*graph.nodes]:
        if is_barrier(node):
            casts.clear()
        _spell_autocast(node, shared, casts)


def align_odd_layers(graph: Graph) -> None:
    """This runs after scheduling, so that all else treats these layers as any others."""
    for node in graph.find_nodes(op="call_function", target=functional.linear):
        weight = float_meta(node.args[1]) if len(node.args) > 1 else None
        if weight and weight.ndim == 2 and has_odd_shape(*weight.hinted()[0]):
            node.target = odd_linear
