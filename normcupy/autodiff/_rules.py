"""The derivative of each array operation that joins normcupy's ops into a model."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from normcupy.autodiff._arrays import array_module, on_device, wide
from normcupy.autodiff._rule import Rule, Shape, keeping_bfloat16


class _ByOperands:
    """`xp.exp(a)` is CuPy's function if an operand is a CuPy array, and otherwise NumPy's."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *operands, **options: getattr(array_module(*operands), name)(
            *operands, **options
        )


xp = _ByOperands()


def _arithmetic(operation: Callable[[Any, Any], Any], *backs: Callable[..., Any]) -> Rule:
    def forward(a: Any, b: Any) -> Any:
        result = operation(a, b)
        # ml_dtypes lets a Python number widen bfloat16, which no other float dtype allows.
        for array, other in ((a, b), (b, a)):
            if type(other) in (int, float):
                result = result.astype(array.dtype, copy=False)
        return result

    return Rule(forward, *backs)


def _to_larger(g: Any, mine: Any, other: Any) -> Any:
    """At a tie each gets half."""
    return xp.where(mine == other, 0.5 * g, xp.where(mine < other, 0, g))


def _matmul_to_a(g: Any, b: Any, shape: Shape) -> Any:
    if b.ndim == 1:
        return g[..., None] * b
    return (g[..., None, :] if len(shape) == 1 else g) @ b.swapaxes(-1, -2)


def _matmul_to_b(g: Any, a: Any, shape: Shape) -> Any:
    if len(shape) <= 2:  # one product, not one for each matrix in the batch
        rows = math.prod(a.shape[:-1])
        return (a.reshape(rows, shape[0]).T @ g.reshape(rows, math.prod(shape[1:]))).reshape(shape)
    return a[:, None] * g[..., None, :] if a.ndim == 1 else a.swapaxes(-1, -2) @ g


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
        lambda g, a, b: g * a**b * xp.log(a + (a == 0)),
    ),
    "maximum": _arithmetic(
        xp.maximum, lambda g, a, b: _to_larger(g, a, b), lambda g, a, b: _to_larger(g, b, a)
    ),
    "minimum": _arithmetic(
        xp.minimum, lambda g, a, b: _to_larger(g, b, a), lambda g, a, b: _to_larger(g, a, b)
    ),
    "matmul": Rule(keeping_bfloat16(operator.matmul), _matmul_to_a, _matmul_to_b),
    "negative": Rule(operator.neg, lambda g: -g),
    "positive": Rule(operator.pos, lambda g: g),
    "absolute": Rule(xp.absolute, lambda g, a: g * xp.sign(a)),
    "square": Rule(xp.square, lambda g, a: 2 * g * a),
    "sqrt": Rule(xp.sqrt, lambda g, a: 0.5 * g / xp.sqrt(a)),
    "reciprocal": Rule(xp.reciprocal, lambda g, a: -(g / a) / a),
    "exp": Rule(xp.exp, lambda g, a: g * xp.exp(a)),
    "expm1": Rule(xp.expm1, lambda g, a: g * xp.exp(a)),
    "log": Rule(xp.log, lambda g, a: g / a),
    "log1p": Rule(xp.log1p, lambda g, a: g / (1 + a)),
    "tanh": Rule(xp.tanh, lambda g, a: g * (1 - xp.tanh(a) ** 2)),
    "sin": Rule(xp.sin, lambda g, a: g * xp.cos(a)),
    "cos": Rule(xp.cos, lambda g, a: -g * xp.sin(a)),
}

ASTYPE = Rule(lambda a, dtype, order: a.astype(dtype, order), lambda g: g)
WHERE = Rule(
    keeping_bfloat16(lambda a, b, condition: xp.where(condition, a, b)),
    lambda g, condition: xp.where(condition, g, 0),
    lambda g, condition: xp.where(condition, 0, g),
)
# a within b and c. At a bound, a gets the whole gradient.
CLIP = Rule(
    keeping_bfloat16(lambda a, b, c: xp.minimum(xp.maximum(a, b), c)),
    lambda g, a, b, c: xp.where((a < b) | (a > c) | (b > c), 0, g),
    lambda g, a, b, c: xp.where((a < b) & (b <= c), g, 0),
    lambda g, a, b, c: xp.where((a > c) | (b > c), g, 0),
)


def _reduction(method: str, back: Callable[..., Any]) -> Rule:
    def forward(a: Any, **options: Any) -> Any:
        return getattr(wide(a), method)(**options).astype(a.dtype, copy=False)

    return Rule(forward, back)


def _spread(g: Any, shape: Shape, axis: Any) -> Any:
    """A reduction's cotangent, repeated along the reduced axes."""
    axes = (
        range(len(shape)) if axis is None or not shape else normalize_axis_tuple(axis, len(shape))
    )
    kept = tuple(1 if each in axes else size for each, size in enumerate(shape))
    return xp.broadcast_to(g.reshape(kept), shape)


def _among(g: Any, is_chosen: Any, axis: Any) -> Any:
    """Ties share the gradient equally."""
    shares = is_chosen.astype(g.dtype)
    return _spread(g, shares.shape, axis) * (shares / shares.sum(axis, keepdims=True))


def _variance_to_a(g: Any, a: Any, axis: Any, ddof: float) -> Any:
    count = a.size // (g.size or 1)
    return _spread(2 * g / (count - ddof), a.shape, axis) * (a - a.mean(axis, keepdims=True))


SUM = _reduction("sum", _spread)
MEAN = _reduction(
    "mean", lambda g, shape, axis: _spread(g * (g.size / (math.prod(shape) or 1)), shape, axis)
)
MAX = _reduction("max", lambda g, a, axis: _among(g, a == a.max(axis, keepdims=True), axis))
MIN = _reduction("min", lambda g, a, axis: _among(g, a == a.min(axis, keepdims=True), axis))
VAR = _reduction("var", _variance_to_a)
CUMSUM = _reduction("cumsum", lambda g, axis: xp.flip(xp.flip(g, axis).cumsum(axis), axis))


def scatter(g: Any, shape: Shape, key: Any) -> Any:
    """Zeros, to which g is added at an index."""
    gradient = array_module(g).zeros(shape, g.dtype)
    parts = key if isinstance(key, tuple) else (key,)
    if all(part is None or part is ... or isinstance(part, int | slice) for part in parts):
        gradient[key] = g
    elif array_module(g) is np:
        np.add.at(gradient, key, g)
    elif g.size:
        _add_at_in_order(gradient, key, g)
    return gradient


def _add_at_in_order(target: Any, key: Any, values: Any) -> None:
    """CuPy's add.at uses atomics, whose order varies. This sorts, then adds runs by doubling."""
    cupy = array_module(target)
    if hasattr(key, "dtype") and key.dtype.kind in "iu":  # whole rows, as an embedding takes
        places = cupy.asarray(key, "int64").ravel() % len(target)
    else:
        places = cupy.arange(target.size).reshape(target.shape)[key].ravel()
    order = places.argsort()
    places, sums = places[order], values.reshape(places.size, -1)[order].astype(target.dtype)
    for level in range((places.size - 1).bit_length()):
        gap = 1 << level
        sums[gap:] += xp.where((places[gap:] == places[:-gap])[:, None], sums[:-gap], 0)
    last = xp.searchsorted(places, places, side="right") - 1
    target.reshape(-1, sums.shape[1])[places] = sums[last]


def scatter_selected(g: Any, shape: Shape, select: Callable[[Any], Any]) -> Any:
    """The derivative of any function that only picks elements, found by giving it their numbers."""
    size = math.prod(shape)
    return scatter(g, (size,), select(array_module(g).arange(size).reshape(shape))).reshape(shape)


def selection(name: str) -> Rule:
    def forward(a: Any, arguments: Any) -> Any:
        return getattr(xp, name)(a, *arguments)

    return Rule(
        forward,
        lambda g, shape, arguments: scatter_selected(g, shape, lambda a: forward(a, arguments)),
    )


def _reshaping(forward: Callable[..., Any]) -> Rule:
    return Rule(forward, lambda g, shape: g.reshape(shape))


def along(axis: int, part: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, part)


def transfer(source: Any, target: Any) -> Rule:
    return Rule(lambda a: on_device(a, target), lambda g: on_device(g, source))


def concatenation(axis: int, starts: list[int]) -> Rule:
    return Rule(
        lambda *arrays: array_module(*arrays).concatenate(arrays, axis),
        lambda g, position: g[along(axis, slice(*starts[position : position + 2]))],
    )


REPEAT = Rule(
    lambda a, count, axis: a.repeat(count, axis),
    lambda g, shape, count, axis: g.reshape(*shape[: axis + 1], count, *shape[axis + 1 :]).sum(
        axis + 1
    ),
)
PAD = Rule(
    keeping_bfloat16(lambda a, widths, values: xp.pad(a, widths, constant_values=values)),
    lambda g, shape, widths: g[
        tuple(slice(w[0], w[0] + n) for w, n in zip(widths, shape, strict=True))
    ],
)

# These may give views.
RESHAPE = _reshaping(lambda a, sizes: a.reshape(*sizes))
RAVEL = _reshaping(lambda a: a.ravel())
SQUEEZE = _reshaping(lambda a, axis: a.squeeze(axis))
EXPAND_DIMS = _reshaping(lambda a, axis: xp.expand_dims(a, axis))
BROADCAST = Rule(lambda a, sizes: xp.broadcast_to(a, sizes), lambda g: g)
TRANSPOSE = Rule(
    lambda a, axes: a.transpose(axes),
    lambda g, axes: g.transpose([axes.index(axis) for axis in range(g.ndim)]),
)
INDEX = Rule(lambda a, key: a[key], scatter)
