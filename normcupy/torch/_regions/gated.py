"""activation(gate) * up, from two tensors or from the halves of one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch.fx import Node

from normcupy import activations
from normcupy._formula.activations import GELU_CUBIC, GELU_LINEAR
from normcupy.torch._regions import layout
from normcupy.torch._regions.direct import OneCall
from normcupy.torch._regions.nodes import either_way, is_number, parse, plus_number, uncast
from normcupy.torch._regions.region import ROUNDS_ON_THE_WAY, Dtypes, Pattern, rounds_only_to

_Options = tuple[tuple[str, Any], ...]
# A GELU is x / 2 * (1 + f(a polynomial in x)). By f: its `approximate`, and the coefficients.
_GELUS = {
    "tanh": ("tanh", (0, GELU_LINEAR / 2, 0, GELU_CUBIC / 2)),
    "erf": ("none", (0, math.sqrt(0.5))),
}


@dataclass(frozen=True)
class _Gated:
    function: str
    options: _Options

    def describe(self, dtypes: Dtypes) -> str:
        return f"{self.function}({', '.join(f'{key}={value}' for key, value in self.options)})"

    def prepare(self, dtypes: Dtypes, *operands: Any) -> Callable[..., Any] | str:
        x, up = operands
        dtype = dtypes.result
        if not rounds_only_to(dtypes) or torch.promote_types(x.dtype, dtype) != dtype:
            return ROUNDS_ON_THE_WAY
        if not x.ndim or (x.shape[-1] % 2 if up is None else up.shape != x.shape):
            return "its gate and up differ in shape"
        order = layout.common_order(x, x.ndim, (up,))
        if order is None or (up is None and order[-1] != x.ndim - 1):
            return layout.MIXED_LAYOUTS
        there, back = layout.there_and_back(order)
        function, options = getattr(activations, self.function), dict(self.options)
        widens = x.dtype != dtype

        def run(x: Any, up: Any, *_: Any) -> Any:
            if there:
                x, up = layout.permuted(x, there), layout.permuted(up, there)
            y = function(x.to(dtype) if widens else x, up, **options)
            return y.permute(back) if back else y

        return run if there or back or widens else OneCall(run)


def _polynomial(node: Any, x: Node, depth: int = 6) -> Any:
    """The node as a polynomial in x, or None. No activation of ours needs more depth."""
    if is_number(node):
        return Polynomial([node])
    if uncast(node) is x:
        return Polynomial([0, 1])
    if not depth:
        return None
    if (power := parse(node, "pow")) and power[1] in (2, 3):
        base = _polynomial(power[0], x, depth - 1)
        return base ** int(power[1]) if base and base.degree() <= 1 else None
    if (quotient := parse(node, "div")) and is_number(quotient[1]) and quotient[1]:
        return (dividend := _polynomial(quotient[0], x, depth - 1)) and dividend / quotient[1]
    for name, combine in (("add", Polynomial.__add__), ("mul", Polynomial.__mul__)):
        if operands := parse(node, name):
            a, b = (_polynomial(each, x, depth - 1) for each in operands)
            return a and b and combine(a, b)
    return None


def _factors(node: Any, depth: int) -> Iterator[tuple[Any, ...]]:
    """Each way of reading it as a product. The gate may be a product itself."""
    yield (node,)
    if depth and (operands := parse(node, "mul")):
        for left in _factors(operands[0], depth - 1):
            for right in _factors(operands[1], depth - 1):
                yield *left, *right


def _spelled_out(x: Node, other: Node, constant: float) -> tuple[str, _Options] | None:
    """The activation that is constant * x * other."""
    if constant == 1 and (sigmoid := parse(other, "sigmoid")):
        slope = _polynomial(sigmoid[0], x)
        if slope and slope.degree() == 1 and slope.coef[0] == 0 and is_number(slope.coef[1]):
            return "swiglu", (("alpha", float(slope.coef[1])),) * bool(slope.coef[1] != 1)
    curve, one = plus_number(other)
    for name, (approximate, expected) in _GELUS.items():
        if (constant, one) == (0.5, 1) and (argument := parse(curve, name)):
            found = _polynomial(argument[0], x)
            if found and len(found) == len(expected) and np.allclose(found.coef, expected, 1e-9, 0):
                return "geglu", (("approximate", approximate),)
    return None


def activation_of(node: Any) -> tuple[Node, str, _Options] | None:
    """What the node activates, the gated op that has its activation, and that op's options."""
    node = uncast(node)
    for name, function in (("silu", "swiglu"), ("relu", "reglu")):
        if arguments := parse(node, name):
            return uncast(arguments[0]), function, ()
    if (arguments := parse(node, "gelu")) and arguments[1] in ("tanh", "none"):
        return uncast(arguments[0]), "geglu", (("approximate", arguments[1]),)
    for factors in _factors(node, 2):
        nodes = [each for each in factors if not is_number(each)]
        if len(nodes) == 2 and all(isinstance(each, Node) for each in nodes):
            constant = math.prod(each for each in factors if is_number(each))
            for x, other in (nodes, nodes[::-1]):
                if found := _spelled_out(uncast(x), other, constant):
                    return uncast(x), *found
    return None


def silu_of(node: Any) -> Node | None:
    found = activation_of(node)
    return found[0] if found and found[1:] == ("swiglu", ()) else None


def _first_half(key: Any, source: Node) -> Node | None:
    """h, if the key is `[..., :h]` and h is `source.shape[-1] // 2`."""
    half = getattr(key[-1], "stop", None) if isinstance(key, tuple) and key else None
    if key == (..., slice(half)) and (quotient := parse(half, "floordiv")) and quotient[1] == 2:
        size = parse(quotient[0], "getitem")
        if size and size[1] == -1 and parse(size[0], "getattr") == (source, "shape"):
            return half
    return None


def _packing(gate: Node, up: Node) -> tuple[Node, str] | None:
    """The tensor whose last axis holds both, and how."""
    first, second = parse(gate, "getitem"), parse(up, "getitem")
    if not (first and second and first[0] is second[0]):
        return None
    source, keys = first[0], (first[1], second[1])
    if (chunks := parse(source, "chunk")) and chunks[1:] == (2, -1) and keys in ((0, 1), (1, 0)):
        return chunks[0], "gate_up" if keys == (0, 1) else "up_gate"
    if (half := _first_half(keys[0], source)) and keys[1] == (..., slice(half, None)):
        return source, "gate_up"
    odd = (..., slice(1, None, 2))
    if keys in (((..., slice(start, None, 2)), odd) for start in (0, None)):
        return source, "interleaved"
    return None


def _swiglu_options(gate: Node, up: Node) -> tuple[Node, Node, _Options]:
    """Takes in the offset of up, and a clamp of both."""
    up, offset = plus_number(up)
    options: _Options = (("up_offset", offset),) * bool(offset)
    upper, both = parse(gate, "clamp"), parse(up, "clamp")
    limit: Any = upper[2] if upper and both and is_number(upper[2]) else -1
    if limit >= 0 and (upper[1], *both[1:]) == (None, -limit, limit):
        return upper[0], both[0], (*options, ("limit", limit))
    return gate, up, options


def patterns(root: Node) -> Iterator[Pattern]:
    """The larger come first."""

    def pattern(function: str, options: _Options, *tensors: Any) -> Pattern:
        return Pattern(lambda _: _Gated(function, options), tensors)

    for activated, up in either_way(root, "mul"):
        if not isinstance(up, Node) or not (found := activation_of(activated)):
            continue
        gate, function, options = found
        up = uncast(up)
        more: _Options = ()
        if function == "swiglu":
            gate, up, more = _swiglu_options(gate, up)
        if packed := _packing(gate, up):
            packing = (("packing", packed[1]),)
            ordered = packing + more + options if function == "swiglu" else options + packing
            yield pattern(function, ordered, packed[0], None)
        yield pattern(function, more + options, gate, up)
