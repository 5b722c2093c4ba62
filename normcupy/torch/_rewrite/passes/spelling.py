"""Respells parts of a graph so that more of it is light. Each step keeps the graph's results."""

import math
import operator
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch.fx import Graph, Node, Proxy, map_arg

from normcupy._base.dtypes import arithmetic_dtype
from normcupy.torch._rewrite.graph import sizes
from normcupy.torch._rewrite.graph.calls import CASTS, insert, insert_traced, name_of, replace
from normcupy.torch._rewrite.graph.effects import (
    Kind,
    declared,
    holds_tensor,
    is_barrier,
    no_barrier_between,
)
from normcupy.torch._rewrite.graph.tensors import (
    example,
    float_meta,
    is_large,
    is_plain,
    meta,
    symbols_of,
)
from normcupy.torch._rewrite.ops.operations import HELD_NUMBERS

_LARGEST_EPS = 1e-3
_MASK_SHARE = 8


@declared(Kind.FRESH)
def complex_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(torch.view_as_complex(a) * torch.view_as_complex(b))


@declared(Kind.FRESH)
def filled(x: torch.Tensor, mask: torch.Tensor, value: float) -> torch.Tensor:
    """Does `masked_fill` with a float mask of ones and zeros."""
    return x.masked_fill(mask > 0, value)


@declared(Kind.FRESH)
def one_plus_erf(x: torch.Tensor) -> torch.Tensor:
    return 1 + torch.erf(x)


@declared(Kind.FRESH)
def held_number(value: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Puts a number where a kernel can read it, so that a new value needs no new plan."""
    held = value if abs(value) <= torch.finfo(dtype).max else value * math.inf
    return torch.full((), held, dtype=dtype, device=device)


def _size_from_symbols(node: Node, symbols: Mapping[Any, Node]) -> None:
    """Computes a size from the graph's symbols. A tensor that is only asked for its size need not
    exist."""
    source: Any = node.args[0] if node.args else None
    asks = name_of(node) == "getitem" and isinstance(example(source), torch.Size)
    if not isinstance(example(node), int | torch.SymInt) or not (asks or name_of(node) == "size"):
        return
    size = sizes.expression(example(node))
    if sizes.can_evaluate(size) and {*getattr(size, "free_symbols", ())} <= {*symbols}:
        tracer = torch.fx.proxy.GraphAppendingTracer(node.graph)
        with node.graph.inserting_before(node):
            value = sizes.evaluate(size, {s: Proxy(n, tracer) for s, n in symbols.items()})
        new = value.node if isinstance(value, Proxy) else insert(node, None, operator.pos, value)
        new.meta["example_value"] = example(node)
        replace(node, new)
        if asks and not source.users:
            node.graph.erase_node(source)


def _pin_float(node: Node) -> None:
    """With `dynamic=True`, even an eps is symbolic. Floats that look like settings get a guard."""
    value = example(node)
    seen = value.node.hint if isinstance(value, torch.SymFloat) else None
    if name_of(node) == "item" and seen is not None and (0 < seen <= _LARGEST_EPS or seen == 1):
        for user in filter(name_of, [*node.users]):
            given = user.args, user.kwargs
            user.args, user.kwargs = map_arg(given, lambda n: float(value) if n is node else n)


def _keep_number(node: Node) -> None:
    """fx would write `size += x` as it stands, and so change the size for its later readers."""
    name = getattr(node.target, "__name__", "")
    is_augmented = node.target is getattr(operator, name, None) and hasattr(
        operator, f"__{name[1:]}__"
    )
    if name.startswith("i") and is_augmented and not holds_tensor(cast(Node, node.args[0])):
        node.target = getattr(operator, f"__{name[1:]}__")


def _simplify_cast(node: Node) -> None:
    """A cast to the same dtype is its argument, and a cast to another tensor's dtype need not read
    that tensor."""
    name, source = name_of(node), node.args[0] if node.args else None
    if not (result := float_meta(node)) or not isinstance(source, Node) or not float_meta(source):
        return
    is_idle = name in CASTS and "memory_format" not in node.kwargs
    takes_dtype = name in ("type_as", "to") and len(node.args) == 2 and float_meta(node.args[1])
    if is_idle and meta(source).storage is result.storage:
        replace(node, source)
    elif takes_dtype and meta(source).device == result.device:
        node.target, node.args = "to", (source, getattr(torch, result.dtype))


def _real_product(node: Node) -> None:
    """Respells `view_as_real(view_as_complex(x) * table)` as a product of real tensors."""
    result = float_meta(node)
    product: Any = node.args[0] if name_of(node) == "view_as_real" and node.args else None
    if not result or name_of(product) != "mul" or len(product.users) > 1 or product.kwargs:
        return
    x, table = product.args if name_of(product.args[0]) == "view_as_complex" else product.args[::-1]
    fake = example(table)
    if (
        name_of(x) != "view_as_complex"
        or len(x.users) > 1
        or not (x.args and float_meta(x.args[0]))
    ):
        return
    if table is x or not is_plain(fake) or fake.dtype != example(x).dtype or fake.is_conj():
        return
    if not no_barrier_between(x, node):
        return
    with fake.fake_mode, torch.set_grad_enabled(result.requires_grad):
        parts = insert_traced(product, torch.view_as_real(fake), torch.view_as_real, table)
    replace(node, insert(node, result, complex_product, x.args[0], parts))
    node.graph.erase_node(product)
    node.graph.erase_node(x)


def _float_mask(node: Node) -> None:
    """A formula takes only floats, and a mask that is much smaller than x costs little to cast."""
    if name_of(node) != "masked_fill" or len(node.args) != 3 or not (result := float_meta(node)):
        return
    x, mask, value = node.args
    largest = torch.finfo(getattr(torch, result.dtype)).max
    fake, is_finite = example(mask), isinstance(value, int | float) and abs(value) <= largest
    if not (float_meta(x) and is_plain(fake) and is_finite and is_large(result)):
        return
    count = sizes.hint(fake.numel())
    if count and count * _MASK_SHARE <= sizes.hint(result.size):
        dtype = getattr(torch, result.dtype)
        as_floats = insert_traced(node, fake.to(dtype), "to", mask, dtype)
        node.op, node.target, node.args = "call_function", filled, (x, as_floats, value)


def _erf_as_cdf(node: Node) -> None:
    """A GELU that is spelled out holds `1 + erf(x)`, which is twice a normal CDF."""
    if name_of(node) != "add" or len(node.args) != 2 or node.kwargs or not float_meta(node):
        return
    erf, one = cast(Any, node.args if name_of(node.args[0]) == "erf" else node.args[::-1])
    if name_of(erf) != "erf" or one != 1 or len(erf.users) > 1 or len(erf.args) != 1:
        return
    if float_meta(erf.args[0]) and no_barrier_between(erf, node):
        node.op, node.target, node.args = "call_function", one_plus_erf, erf.args
        node.graph.erase_node(erf)


def _hold_numbers(node: Node, held: dict[Any, Node]) -> None:
    """Puts a node's symbolic floats in tensors, which a kernel can read. Layers that differ only in
    a float, such as a LoRA scale, share a graph in which it is symbolic."""
    result = float_meta(node)
    if not result or name_of(node) not in ("add", "sub", "mul", "div", "keyed_dropout"):
        return
    dtype = arithmetic_dtype(result.dtype)
    for number in node.args:
        if isinstance(number, Node) and isinstance(example(number), torch.SymFloat):
            if (key := (number, dtype, result.device)) not in held:
                own = result.fresh(shape=(), strides=(), dtype=dtype, requires_grad=False)
                arguments = number, getattr(torch, dtype), result.device
                held[key] = insert(node, own, held_number, *arguments)
            node.meta[HELD_NUMBERS] = {number: held[key]}


def simplify(graph: Graph) -> None:
    symbols = symbols_of(graph)
    for node in [*graph.nodes]:
        _pin_float(node)
        _keep_number(node)
        _size_from_symbols(node, symbols)
    for node in [*graph.nodes]:
        _simplify_cast(node)


def respell(graph: Graph) -> None:
    for node in [*graph.nodes]:
        _real_product(node)
        _erf_as_cdf(node)


def make_operands_float(graph: Graph) -> None:
    """A formula takes only float tensors, so small masks and symbolic numbers are turned into
    those."""
    held: dict[Any, Node] = {}
    for node in [*graph.nodes]:
        _float_mask(node)
        _hold_numbers(node, held)
        if is_barrier(node):  # It may switch streams.
            held.clear()
