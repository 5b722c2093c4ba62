"""Respells parts of a graph so that more of it is light. Each step keeps the graph's results."""

import operator
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy, map_arg

from normcupy._layout import dense_strides
from normcupy.torch._compile import sizes
from normcupy.torch._compile.arithmetic import ARITHMETIC, COPIES, Arithmetic
from normcupy.torch._compile.calls import (
    has_effects,
    is_calm,
    keywords,
    name_of,
    named,
    tensors_in,
    written_by,
)
from normcupy.torch._compile.movement import SPLITS, VIEW_OR_COPY, Moved
from normcupy.torch._compile.operations import operation_of
from normcupy.torch._compile.tensors import Tensor, describe, described, example, is_plain, tensor

MOST_ALIASES = 3  # of a result; each has a cotangent of its own, which takes registers
CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_PRODUCTS = ("linear", "matmul", "bmm", "mm", "scaled_dot_product_attention", *CONVOLUTIONS)
# Autocast treats each of these as it does the function that is not in place.
_UPDATES = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div"} | {
    f"{name}_": name
    for name in ("add", "sub", "mul", "div", "neg", "relu", "clamp", "sigmoid", "tanh")
}
_LARGEST_EPS = 1e-3


@named
def biased(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """The last step of a convolution or a linear layer."""
    return x + bias.to(x.dtype)


@named
def complex_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(torch.view_as_complex(a) * torch.view_as_complex(b))


@named
def autocast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A cast that its readers would make themselves."""
    return x.to(dtype)


def _insert(before: Node, result: Tensor | None, target: Any, *args: Any) -> Node:
    with before.graph.inserting_before(before):
        kind = "call_method" if isinstance(target, str) else "call_function"
        return describe(before.graph.create_node(kind, target, args), result)


def _replace(node: Node, new: Node) -> None:
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)


def symbols_of(graph: Graph) -> dict[Any, Node]:
    """Dynamo passes each symbolic size as an input."""
    inputs = graph.find_nodes(op="placeholder")
    return {example(n).node.expr: n for n in inputs if isinstance(example(n), torch.SymInt)}


def _size_from_symbols(node: Node, symbols: Mapping[Any, Node]) -> None:
    """A tensor that is only asked for its size need not exist."""
    source: Any = node.args[0] if node.args else None
    asks = name_of(node) == "getitem" and isinstance(example(source), torch.Size)
    if not isinstance(example(node), int | torch.SymInt) or not (asks or name_of(node) == "size"):
        return
    size = sizes.expression(example(node))
    if sizes.can_evaluate(size) and {*getattr(size, "free_symbols", ())} <= {*symbols}:
        tracer = torch.fx.proxy.GraphAppendingTracer(node.graph)
        with node.graph.inserting_before(node):
            value = sizes.evaluate(size, {s: Proxy(n, tracer) for s, n in symbols.items()})
        new = value.node if isinstance(value, Proxy) else _insert(node, None, operator.pos, value)
        new.meta["example_value"] = example(node)
        _replace(node, new)
        if asks and not source.users:
            node.graph.erase_node(source)


def _pin_float(node: Node) -> None:
    """With `dynamic=True`, even an eps is symbolic. Floats that look like settings get a guard."""
    value = example(node)
    seen = value.node.hint if isinstance(value, torch.SymFloat) else None
    if name_of(node) == "item" and seen is not None and (0 <= seen <= _LARGEST_EPS or seen == 1):
        for user in filter(name_of, [*node.users]):
            given = user.args, user.kwargs
            user.args, user.kwargs = map_arg(given, lambda n: float(value) if n is node else n)


def _simplify_cast(node: Node) -> None:
    """A cast to the same dtype is its argument, and one to another tensor's need not read that."""
    name, source = name_of(node), node.args[0] if node.args else None
    if not (result := described(node)) or not isinstance(source, Node) or not described(source):
        return
    is_idle = name in COPIES and name != "contiguous" and "memory_format" not in node.kwargs
    takes_dtype = name in ("type_as", "to") and len(node.args) == 2 and described(node.args[1])
    if is_idle and tensor(source).storage is result.storage:
        _replace(node, source)
    elif takes_dtype and tensor(source).device == result.device:
        node.target, node.args = "to", (source, getattr(torch, result.dtype))


def _out_of_place(node: Node, sharers: Counter[Any], place: Mapping[Node, int]) -> None:
    """Respells an update of a tensor that the graph has made, and of which it has no view."""
    name, target = name_of(node) or "", node.args[0] if node.args else None
    is_activation = name in ("relu", "silu") and bool(written_by(node))
    plain = name if is_activation else _UPDATES.get(name)
    if not plain or not isinstance(target, Node) or not described(target):
        return
    old = tensor(target)
    made_here = name_of(target) in (*ARITHMETIC, *_PRODUCTS, "group_norm", "clone")
    operands = [each for each in node.all_input_nodes if isinstance(example(each), torch.Tensor)]
    if (
        not made_here
        or written_by(target)
        or not is_calm(target.next, node)
        or not all(described(n) and tensor(n).dtype == old.dtype for n in operands)
        or not old.is_dense
        or sharers[example(target).untyped_storage()]
    ):
        return
    function = getattr(torch, plain, None) or getattr(torch.nn.functional, plain)
    node.op, node.target = "call_function", function
    if is_activation:
        node.args, node.kwargs = (target,), {}
    describe(node, old.fresh(requires_grad=example(node).requires_grad))
    for user in [*target.users]:
        if place[user] > place[node]:
            user.replace_input_with(target, node)


def _interleave(node: Node) -> None:
    """out = empty_like(x); out[..., 0::2] = a; out[..., 1::2] = b."""
    result, writes = described(node), sorted(node.users)[:2]
    if not result or name_of(node) != "empty_like" or result.order != tuple(range(result.ndim)):
        return
    halves: list[Any] = [None, None]
    for write in writes:
        for side in (0, 1):
            keys = [(..., slice(start, None, 2)) for start in {side, side or None}]
            if name_of(write) == "setitem" and write.args[0] is node and write.args[1] in keys:
                halves[side] = write.args[2]
    if not all(map(described, halves)) or node in halves or not is_calm(writes[0].next, writes[1]):
        return
    a, b = map(tensor, halves)
    shapes = [(*each.shape[:-1], 2 * each.shape[-1]) for each in (a, b) if each.ndim]
    fit = len(shapes) == 2 and all(sizes.all_same(shape, result.shape) for shape in shapes)
    if not fit or a.dtype != b.dtype or not a.device == b.device == result.device:
        return
    shape, grad = (*a.shape, 2), result.requires_grad
    pairs = a.fresh(shape=shape, strides=dense_strides(shape), requires_grad=grad)
    if a.dtype == result.dtype:
        pairs = pairs._replace(storage=result.storage)
    stacked = _insert(writes[1], pairs, torch.stack, halves, -1)
    new = _insert(writes[1], pairs._replace(shape=result.shape, strides=result.strides),
                  "flatten", stacked, -2)  # fmt: skip
    if a.dtype != result.dtype:
        new = _insert(writes[1], result, "to", new, getattr(torch, result.dtype))
    for write in writes:
        node.graph.erase_node(write)
    _replace(node, new)


def _real_product(node: Node) -> None:
    """view_as_real(view_as_complex(x) * table)."""
    result = described(node)
    product: Any = node.args[0] if name_of(node) == "view_as_real" and node.args else None
    if not result or name_of(product) != "mul" or len(product.users) > 1 or product.kwargs:
        return
    x, table = product.args if name_of(product.args[0]) == "view_as_complex" else product.args[::-1]
    fake = example(table)
    if name_of(x) != "view_as_complex" or len(x.users) > 1 or not described(x.args[0]):
        return
    if (
        not is_plain(fake)
        or fake.dtype != example(x).dtype
        or fake.is_conj()
        or product.next is not node
    ):
        return
    with fake.fake_mode:
        parts = _insert(product, None, torch.view_as_real, table)
        parts.meta = {"example_value": torch.view_as_real(fake)}
    _replace(node, _insert(node, result, complex_product, x.args[0], parts))
    node.graph.erase_node(product)
    node.graph.erase_node(x)


def _meets_arithmetic(node: Node) -> bool:
    """Whether all that reads it is one kernel's arithmetic, as far as a look ahead can tell."""
    users = [*node.users]
    if len(users) == 1 and name_of(users[0]) in SPLITS:
        return len(users[0].users) == 2 and all(map(_meets_arithmetic, users[0].users))
    operations = [*map(operation_of, users)]
    only = operations[0] if len(users) == 1 else None
    if (isinstance(only, Moved) and not only.selects) or getattr(only, "is_copy", False):
        return _meets_arithmetic(users[0])
    computes = any(isinstance(each, Arithmetic) and not each.is_copy for each in operations)
    return computes and all(operations)


def _split_bias(node: Node) -> None:
    """torch adds a convolution's bias in a pass of its own. A linear layer's is free, but its
    gradient is a pass."""
    name, result = name_of(node), described(node)
    bias: Any = node.args[2] if name in (*CONVOLUTIONS, "linear") and len(node.args) > 2 else None
    if not result or not (own := described(bias)) or own.ndim != 1 or not result.is_dense:
        return
    if name == "linear" and not (
        result.requires_grad and own.requires_grad and _meets_arithmetic(node)
    ):
        return
    bare = _insert(node, result.fresh(), node.target, *node.args[:2], None, *node.args[3:])
    bare.kwargs = node.kwargs
    if name != "linear":
        ones = (1,) * (CONVOLUTIONS.index(name) + 1)
        spread = own._replace(shape=own.shape + ones, strides=own.strides + ones)
        spread = spread._replace(requires_grad=own.requires_grad and result.requires_grad)
        bias = _insert(node, spread, operator.getitem, bias, (..., *[None] * len(ones)))
    node.op, node.target, node.args, node.kwargs = "call_function", biased, (bare, bias), {}


def _is_ours(node: Node) -> bool:
    """Whether a kernel of ours may store it."""
    while isinstance(operation := operation_of(node), Moved):
        node = operation.source
    return operation is not None or name_of(node) == "group_norm"


def _spell_autocast(node: Node, casts: dict[tuple[Node, str], Node]) -> None:
    """A light input of a matrix product can then be stored in the dtype that the product takes."""
    result = described(node)
    if not result or name_of(node) not in _PRODUCTS or result.dtype not in ("float16", "bfloat16"):
        return
    data: list[Any] = [*node.args[: 1 if name_of(node) in ("linear", *CONVOLUTIONS) else 3]]
    for each in data + [keywords(node).get(key) for key in ("query", "key", "value")]:
        own = described(each)
        if own and own.dtype == "float32" and own.is_dense and _is_ours(each):
            key = each, result.dtype
            # Autograd would add any more readers' gradients in the narrow dtype.
            if key not in casts or (own.requires_grad and len(casts[key].users) == MOST_ALIASES):
                grad = own.requires_grad and result.requires_grad
                cast = own.fresh(dtype=result.dtype, requires_grad=grad)
                casts[key] = _insert(node, cast, autocast, each, getattr(torch, result.dtype))
            node.replace_input_with(each, casts[key])


def _views(graph: Graph) -> Counter[Any]:
    """For each storage, how many nodes show it through another tensor than the first to have it."""
    first: dict[Any, Any] = {}
    count: Counter[Any] = Counter()
    for node in graph.nodes:
        for fake in filter(is_plain, tensors_in(example(node))):
            storage = fake.untyped_storage()
            count[storage] += first.setdefault(storage, fake) is not fake
        if name_of(node) in VIEW_OR_COPY:
            fakes = filter(is_plain, map(example, (node, *node.all_input_nodes)))
            count.update(each.untyped_storage() for each in fakes)
    return count


def respell(graph: Graph) -> None:
    symbols = symbols_of(graph)
    for node in [*graph.nodes]:
        _pin_float(node)
        _size_from_symbols(node, symbols)
    for node in [*graph.nodes]:
        _simplify_cast(node)
    sharers, place = _views(graph), {node: place for place, node in enumerate(graph.nodes)}
    for node in [*graph.nodes]:
        _out_of_place(node, sharers, place)
    for step in (_interleave, _real_product, _split_bias):
        for node in [*graph.nodes]:
            step(node)
    casts: dict[tuple[Node, str], Node] = {}
    for node in [*graph.nodes]:
        if has_effects(node):
            casts.clear()
        _spell_autocast(node, casts)
