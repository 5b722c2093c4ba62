"""The arithmetic that joins ops into a model, as a table of rules.

A rule is a function of plain arrays, then for each operand a function from the result's cotangent
`g` to that operand's. The latter's other parameters name all that the tape keeps for it: the
operands `a` and `b`, its own operand's `shape`, and options of the call. They get 16-bit arrays
as float32, and may leave the axes that broadcasting added for `apply` to sum.
"""

import copy
import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from normcupy.autodiff._arrays import array_module, wide
from normcupy.autodiff._tape import CONSTANT, Tape, Value

Shape = tuple[int, ...]
Options = Mapping[str, Any]

_OPERANDS = ("a", "b")


class Rule:
    def __init__(self, forward: Callable[..., Any], *backs: Callable[..., Any]) -> None:
        self.forward = forward
        self.backs = [(back, list(inspect.signature(back).parameters)[1:]) for back in backs]


def apply(tape: Tape, rule: Rule, operands: Sequence[Value], options: Options) -> Value:
    result = rule.forward(*(operand.array for operand in operands), **options)
    named = dict(zip(_OPERANDS, operands, strict=False))

    def saved(name: str, shape: Shape) -> Any:
        if name in named:
            return tape.save(named[name].array, named[name].node is CONSTANT)
        return shape if name == "shape" else copy.deepcopy(options[name])  # an index may change

    needed = [
        (node, back, {name: saved(name, node.shape) for name in names})
        for (_, node), (back, names) in zip(operands, rule.backs, strict=True)
        if node is not CONSTANT
    ]
    inputs = [node for node, *_ in needed]
    return tape.record(inputs, [result], functools.partial(_pull_back, needed))[0]


def _pull_back(needed: Sequence[Any], cotangents: list[Any]) -> list[Any]:
    g = wide(cotangents[0])
    return [
        _sum_to(
            back(g, **{name: wide(v) if name in _OPERANDS else v for name, v in saved.items()}),
            node.shape,
        )
        for node, back, saved in needed
    ]


def _sum_to(gradient: Any, shape: Shape) -> Any:
    added = gradient.ndim - len(shape)
    stretched = (added + a for a, n in enumerate(shape) if n != gradient.shape[added + a])
    axes = (*range(added), *stretched)
    return gradient.sum(axes).reshape(shape) if axes else gradient


def _arithmetic(operation: Callable[[Any, Any], Any], *backs: Callable[..., Any]) -> Rule:
    def forward(a: Any, b: Any) -> Any:
        result = operation(a, b)
        # ml_dtypes lets a Python number widen bfloat16, which no other float dtype allows.
        for array, other in ((a, b), (b, a)):
            if type(other) in (int, float):
                result = result.astype(array.dtype, copy=False)
        return result

    return Rule(forward, *backs)


def _matmul(a: Any, b: Any) -> Any:
    if "bfloat16" not in (a.dtype.name, b.dtype.name):
        return a @ b
    product = wide(a) @ wide(b)  # CuPy has no bfloat16 matrix product
    return product.astype(a.dtype) if a.dtype == b.dtype else product


def _matmul_to_a(g: Any, b: Any, shape: Shape) -> Any:
    if b.ndim == 1:
        return g[..., None] * b
    return (g[..., None, :] if len(shape) == 1 else g) @ b.swapaxes(-1, -2)


def _matmul_to_b(g: Any, a: Any, shape: Shape) -> Any:
    if len(shape) <= 2:  # one product, not one for each matrix in the batch
        rows = math.prod(a.shape[:-1])
        return (a.reshape(rows, shape[0]).T @ g.reshape(rows, math.prod(shape[1:]))).reshape(shape)
    return a[:, None] * g[..., None, :] if a.ndim == 1 else a.swapaxes(-1, -2) @ g


def _scatter(g: Any, shape: Shape, key: Any) -> Any:
    xp = array_module(g)
    gradient = xp.zeros(shape, g.dtype)
    parts = key if isinstance(key, tuple) else (key,)
    if all(part is None or part is ... or isinstance(part, int | slice) for part in parts):
        gradient[key] = g
    elif xp is np:
        np.add.at(gradient, key, g)
    else:
        _add_at_in_order(xp, gradient, key, g)
    return gradient


def _add_at_in_order(xp: Any, target: Any, key: Any, values: Any) -> None:
    """CuPy's add.at uses atomics, whose order varies. This sorts, then adds runs by doubling."""
    places = xp.arange(target.size).reshape(target.shape)[key].ravel()
    order = places.argsort()
    places, sums = places[order], values.ravel()[order].astype(target.dtype)
    for level in range(max(places.size - 1, 0).bit_length()):
        gap = 1 << level
        sums[gap:] += xp.where(places[gap:] == places[:-gap], sums[:-gap], 0)
    last = xp.searchsorted(places, places, side="right") - 1
    target.reshape(-1)[places] = sums[last]


def _reduction(method: str, back: Callable[..., Any]) -> Rule:
    def forward(a: Any, axis: Any, keepdims: bool) -> Any:
        return getattr(wide(a), method)(axis, keepdims=keepdims).astype(a.dtype, copy=False)

    return Rule(forward, back)


def _spread(g: Any, shape: Shape, axis: Any) -> Any:
    """A reduction's cotangent, repeated along the reduced axes."""
    axes = (
        range(len(shape)) if axis is None or not shape else normalize_axis_tuple(axis, len(shape))
    )
    kept = tuple(1 if each in axes else size for each, size in enumerate(shape))
    return array_module(g).broadcast_to(g.reshape(kept), shape)


def _max_to_a(g: Any, a: Any, axis: Any) -> Any:
    """Ties share the gradient equally."""
    is_largest = (a == a.max(axis, keepdims=True)).astype(a.dtype)
    return _spread(g, a.shape, axis) * (is_largest / is_largest.sum(axis, keepdims=True))


# By the name of NumPy's ufunc.
UFUNCS = {
    "add": _arithmetic(operator.add, lambda g: g, lambda g: g),
    "subtract": _arithmetic(operator.sub, lambda g: g, lambda g: -g),
    "multiply": _arithmetic(operator.mul, lambda g, b: g * b, lambda g, a: g * a),
    "divide": _arithmetic(operator.truediv, lambda g, b: g / b, lambda g, a, b: -(g / b) * (a / b)),
    # The comparisons keep 0 * inf out of the slopes of a**0 and 0**b.
    "power": _arithmetic(
        operator.pow,
        lambda g, a, b: g * b * a ** (b - 1 + (b == 0)),
        lambda g, a, b: g * a**b * array_module(g).log(a + (a == 0)),
    ),
    "matmul": Rule(_matmul, _matmul_to_a, _matmul_to_b),
    "negative": Rule(operator.neg, lambda g: -g),
    "exp": Rule(lambda a: array_module(a).exp(a), lambda g, a: g * array_module(a).exp(a)),
    "log": Rule(lambda a: array_module(a).log(a), lambda g, a: g / a),
}
UFUNCS["true_divide"] = UFUNCS["divide"]

ASTYPE = Rule(lambda a, dtype: a.astype(dtype), lambda g: g)
SUM = _reduction("sum", _spread)
MEAN = _reduction(
    "mean", lambda g, shape, axis: _spread(g * (g.size / (math.prod(shape) or 1)), shape, axis)
)
MAX = _reduction("max", _max_to_a)

# These may give views.
RESHAPE = Rule(lambda a, sizes: a.reshape(*sizes), lambda g, shape: g.reshape(shape))
TRANSPOSE = Rule(
    lambda a, axes: a.transpose(axes),
    lambda g, axes: g.transpose([axes.index(axis) for axis in range(g.ndim)]),
)
INDEX = Rule(lambda a, key: a[key], _scatter)
