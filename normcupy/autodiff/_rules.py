"""The derivative of each array operation that joins normcupy's ops into a model."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from normcupy.autodiff._arrays import accumulator, array_module, on_device, wide
from normcupy.autodiff._rule import Elementwise, Rule, Shape, keeping_bfloat16
from normcupy.autodiff._tape import Masked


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

    return Elementwise(forward, *backs)


def _to_larger(g: Any, mine: Any, other: Any) -> Any:
    """Passes the gradient to `mine` where it is the larger. At a tie each operand gets half."""
    return Masked(xp.where(mine == other, 0.5 * g, g), ~(mine < other))


def _off_center(gradient: Any, distance: Any) -> Any:
    """Zeroes the gradient at the point about which a function is even, where `distance` is 0. Any
    gradient that exists there is zero, even if a square root follows. The result is not `Masked`,
    since the steps before it still count."""
    return xp.where(distance == 0, 0, gradient)


def _share(mine: Any, other: Any) -> Any:
    """Gives exp(mine) as a share of both exponentials. Equal infinities have half each."""
    return 1 / (1 + xp.exp(xp.where(mine == other, 0, other - mine)))


def _power_to_a(g: Any, a: Any, b: Any) -> Any:
    gradient = g * (b * a ** (b - 1 + (b == 0)))
    is_even = array_module(b) is np and np.ndim(b) == 0 and b > 0 and b % 2 == 0
    return _off_center(gradient, a) if is_even else gradient


def _matmul_to_a(g: Any, b: Any, shape: Shape) -> Any:
    if b.ndim == 1:
        return g[..., None] * b
    return (g[..., None, :] if len(shape) == 1 else g) @ b.swapaxes(-1, -2)


def _matmul_to_b(g: Any, a: Any, shape: Shape) -> Any:
    if len(shape) <= 2:  # one product, not one for each matrix in the batch
        rows = math.prod(a.shape[:-1])
        return (a.reshape(rows, shape[0]).T @ g.reshape(rows, math.prod(shape[1:]))).reshape(shape)
    return a[:, None] * g[..., None, :] if a.ndim == 1 else a.swapaxes(-1, -2) @ g


# The keys are the names of NumPy's ufuncs.
UFUNCS = {
    "add": _arithmetic(operator.add, lambda g: g, lambda g: g),
    "subtract": _arithmetic(operator.sub, lambda g: g, lambda g: -g),
    "multiply": _arithmetic(operator.mul, lambda g, b: g * b, lambda g, a: g * a),
    "divide": _arithmetic(operator.truediv, lambda g, b: g / b, lambda g, a, b: -g * (a / b) / b),
    # The comparisons keep 0 * inf out of the slopes of a**0 and 0**b.
    "power": _arithmetic(
        operator.pow,
        _power_to_a,
        lambda g, a, b: g * a**b * xp.log(a + (a == 0)),
    ),
    "maximum": _arithmetic(
        xp.maximum, lambda g, a, b: _to_larger(g, a, b), lambda g, a, b: _to_larger(g, b, a)
    ),
    "minimum": _arithmetic(
        xp.minimum, lambda g, a, b: _to_larger(g, b, a), lambda g, a, b: _to_larger(g, a, b)
    ),
    "logaddexp": _arithmetic(
        xp.logaddexp, lambda g, a, b: g * _share(a, b), lambda g, a, b: g * _share(b, a)
    ),
    "matmul": Rule(keeping_bfloat16(operator.matmul), _matmul_to_a, _matmul_to_b),
    "negative": Elementwise(operator.neg, lambda g: -g),
    "positive": Elementwise(operator.pos, lambda g: g),
    "absolute": Elementwise(xp.absolute, lambda g, a: _off_center(g * xp.sign(a), a)),
    "square": Elementwise(xp.square, lambda g, a: _off_center(2 * g * a, a)),
    "sqrt": Elementwise(xp.sqrt, lambda g, a: 0.5 * g / xp.sqrt(a)),
    "reciprocal": Elementwise(xp.reciprocal, lambda g, a: -(g / a) / a),
    "exp": Elementwise(xp.exp, lambda g, a: g * xp.exp(a)),
    "expm1": Elementwise(xp.expm1, lambda g, a: g * xp.exp(a)),
    "log": Elementwise(xp.log, lambda g, a: g / a),
    "log2": Elementwise(xp.log2, lambda g, a: g / a / math.log(2)),
    "log1p": Elementwise(xp.log1p, lambda g, a: g / (1 + a)),
    "tanh": Elementwise(xp.tanh, lambda g, a: g / xp.square(xp.cosh(a))),  # 1 - tanh² would cancel
    "sin": Elementwise(xp.sin, lambda g, a: g * xp.cos(a)),
    "cos": Elementwise(xp.cos, lambda g, a: -g * xp.sin(a)),
}

_SQUARED_LENGTH = Rule(keeping_bfloat16(lambda a: a @ a), lambda g, a: _off_center(2 * g * a, a))


def as_square(rule: Rule, rank: int) -> Rule | None:
    """Gives the rule for a product of an array with itself, which a square root may follow."""
    if rule is UFUNCS["matmul"] and rank == 1:
        return _SQUARED_LENGTH
    return UFUNCS["square"] if rule is UFUNCS["multiply"] else None


ASTYPE = Elementwise(lambda a, dtype, order: a.astype(dtype, order), lambda g: g)
WHERE = Elementwise(
    keeping_bfloat16(lambda a, b, condition: xp.where(condition, a, b)),
    lambda g, condition: Masked(g, condition),
    lambda g, condition: Masked(g, ~condition),
)
# This clips `a` to between `b` and `c`. At a bound, `a` gets the whole gradient.
CLIP = Elementwise(
    keeping_bfloat16(lambda a, b, c: xp.minimum(xp.maximum(a, b), c)),
    lambda g, a, b, c: Masked(g, ~((a < b) | (a > c) | (b > c))),
    lambda g, a, b, c: Masked(g, (a < b) & (b <= c)),
    lambda g, a, b, c: Masked(g, (a > c) | (b > c)),
)


def _reduction(method: str, back: Callable[..., Any]) -> Rule:
    def forward(a: Any, **options: Any) -> Any:
        return getattr(wide(a), method)(**options).astype(a.dtype, copy=False)

    return Rule(forward, back)


def _spread(g: Any, shape: Shape, axis: Any) -> Any:
    """Repeats a reduction's cotangent along the reduced axes."""
    axes = (
        range(len(shape)) if axis is None or not shape else normalize_axis_tuple(axis, len(shape))
    )
    kept = tuple(1 if each in axes else size for each, size in enumerate(shape))
    return xp.broadcast_to(g.reshape(kept), shape)


def _among(g: Any, a: Any, chosen: Any, axis: Any) -> Any:
    """Shares the gradient equally among the elements that equal `chosen`. If that is NaN, none
    equals it, and all get NaN."""
    is_chosen = a == chosen
    count = is_chosen.sum(axis, keepdims=True).astype(g.dtype)
    share = g.reshape(count.shape) / xp.where(count == 0, np.nan, count)
    return Masked(xp.broadcast_to(share, a.shape), is_chosen | (count == 0))


def _deviations(a: Any, axis: Any) -> tuple[Any, Any]:
    """Gives `a` minus its mean, and its range. A second mean takes out the first one's rounding."""
    if not a.size:
        return a, a
    extent = a.max(axis, keepdims=True) - a.min(axis, keepdims=True)
    for _ in range(2):
        a = a - a.mean(axis, accumulator(a), keepdims=True).astype(a.dtype)
    return a, extent


def _variance_to_a(g: Any, a: Any, axis: Any, ddof: float) -> Any:
    deviations, extent = _deviations(a, axis)
    factor = 2 * g / max(a.size // (g.size or 1) - ddof, 0)
    return _off_center(_spread(factor, a.shape, axis) * deviations, extent)


def _standard_deviation_to_a(g: Any, a: Any, axis: Any, ddof: float) -> Any:
    """Gives std's gradient. It does not depend on a's scale, so that is taken out before anything
    is squared."""
    deviations, extent = _deviations(a, axis)
    scaled = deviations / extent
    squares = xp.square(scaled).sum(axis, accumulator(a), keepdims=True).astype(g.dtype)
    length = xp.sqrt(squares * (a.size // (g.size or 1) - ddof))
    return _off_center(_spread(g, a.shape, axis) * (scaled / length), extent)


def _product_to_a(g: Any, a: Any, axis: Any) -> Any:
    """Gives each element the product of the others, with no division, since it may be zero."""
    if not a.size or not a.ndim:
        return _spread(g, a.shape, axis)
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    last = tuple(range(-len(axes), 0))
    moved = xp.moveaxis(a, axes, last)
    rows = moved.reshape(g.size, -1)
    others = xp.ones_like(rows)
    others[:, 1:] *= rows[:, :-1].cumprod(1)
    others[:, :-1] *= rows[:, :0:-1].cumprod(1)[:, ::-1]
    return xp.moveaxis((others * g.reshape(-1, 1)).reshape(moved.shape), last, axes)


def _norm(a: Any, ord: float, axis: Any, keepdims: bool) -> Any:
    return (abs(a) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)


def _norm_to_a(g: Any, a: Any, ord: float, axis: Any) -> Any:
    """Gives a norm's gradient. Like std's, it does not depend on a's scale."""
    if not a.size:
        return a
    scale = (xp.max if ord > 0 else xp.min)(abs(a), axis, keepdims=True)
    scaled = abs(a) / scale
    slope = xp.sign(a) * (scaled / _norm(scaled, ord, axis, keepdims=True)) ** (ord - 1)
    return _off_center(_off_center(_spread(g, a.shape, axis) * slope, a), scale)


NORM = Rule(_norm, _norm_to_a)
SUM = _reduction("sum", _spread)
PROD = _reduction("prod", _product_to_a)
MEAN = _reduction(
    "mean", lambda g, shape, axis: _spread(g * (g.size / (math.prod(shape) or 1)), shape, axis)
)
MAX = _reduction("max", lambda g, a, axis: _among(g, a, a.max(axis, keepdims=True), axis))
MIN = _reduction("min", lambda g, a, axis: _among(g, a, a.min(axis, keepdims=True), axis))
VAR = _reduction("var", _variance_to_a)
STD = _reduction("std", _standard_deviation_to_a)
CUMSUM = _reduction(
    "cumsum", lambda g, axis: xp.flip(xp.flip(g, axis).cumsum(axis, accumulator(g)), axis)
)


def scatter(g: Any, shape: Shape, key: Any) -> Any:
    """Gives an array of zeros with g added at the index `key`."""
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
    """Adds values at an index in a fixed order, by sorting and then summing runs by doubling.
    CuPy's add.at uses atomics, whose order varies."""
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
    """Gives the gradient of any function that only picks elements. It finds which were picked by
    running `select` on the elements' numbers."""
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
        axis + 1, accumulator(g)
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
