"""The arithmetic that joins ops into a model.

Each rule takes plain arrays and returns the result, then for each operand a function from the
result's cotangent to the operand's.
"""

import math
import sys
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

Ruled = tuple[Any, ...]


def array_module(*arrays: Any) -> Any:
    cupy = sys.modules.get("cupy")
    return cupy.get_array_module(*arrays) if cupy else np


def _wide(array: Any) -> Any:
    """Sums of 16-bit floats are formed in float32."""
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array


def _sum_to(gradient: Any, operand: Any) -> Any:
    added = gradient.ndim - operand.ndim
    stretched = (added + a for a, n in enumerate(operand.shape) if n != gradient.shape[added + a])
    axes = (*range(added), *stretched)
    return _wide(gradient).sum(axes).reshape(operand.shape) if axes else gradient


def _broadcasting(result: Any, a: Any, b: Any, to_a: Any, to_b: Any) -> Ruled:
    # ml_dtypes lets a Python number widen bfloat16, which no other float dtype allows.
    for array, other in ((a, b), (b, a)):
        if type(other) in (int, float):
            result = result.astype(array.dtype, copy=False)
    return result, lambda g: _sum_to(to_a(g), a), lambda g: _sum_to(to_b(g), b)


def add(a: Any, b: Any) -> Ruled:
    return _broadcasting(a + b, a, b, lambda g: g, lambda g: g)


def subtract(a: Any, b: Any) -> Ruled:
    return _broadcasting(a - b, a, b, lambda g: g, lambda g: -g)


def multiply(a: Any, b: Any) -> Ruled:
    return _broadcasting(a * b, a, b, lambda g: g * b, lambda g: g * a)


def divide(a: Any, b: Any) -> Ruled:
    return _broadcasting(a / b, a, b, lambda g: g / b, lambda g: -(g / b) * (a / b))


def power(a: Any, b: Any) -> Ruled:
    # The comparisons keep 0 * inf out of the slopes of a**0 and 0**b.
    return _broadcasting(
        a**b,
        a,
        b,
        lambda g: g * b * a ** (b - 1 + (b == 0)),
        lambda g: g * a**b * array_module(g).log(a + (a == 0)),
    )


def matmul(a: Any, b: Any) -> Ruled:
    left, right = (a[None] if a.ndim == 1 else a), (b[:, None] if b.ndim == 1 else b)
    shape = (
        *np.broadcast_shapes(left.shape[:-2], right.shape[:-2]),
        left.shape[-2],
        right.shape[-1],
    )

    def to_a(g: Any) -> Any:
        return _sum_to(_product(g.reshape(shape), right.swapaxes(-1, -2)), left).reshape(a.shape)

    def to_b(g: Any) -> Any:
        if right.ndim == 2:  # one product, not one for each matrix in the batch
            rows = math.prod(shape[:-1])
            return _product(left.reshape(rows, a.shape[-1]).T, g.reshape(rows, shape[-1])).reshape(
                b.shape
            )
        return _sum_to(_product(left.swapaxes(-1, -2), g.reshape(shape)), right)

    return _product(a, b), to_a, to_b


def _product(a: Any, b: Any) -> Any:
    if "bfloat16" not in (a.dtype.name, b.dtype.name):
        return a @ b
    product = _wide(a) @ _wide(b)  # CuPy has no bfloat16 matrix product
    return product.astype(a.dtype) if a.dtype == b.dtype else product


def negative(a: Any) -> Ruled:
    return -a, lambda g: -g


def exp(a: Any) -> Ruled:
    return array_module(a).exp(a), lambda g: g * array_module(a).exp(a)


def log(a: Any) -> Ruled:
    return array_module(a).log(a), lambda g: g / a


def astype(a: Any, dtype: Any) -> Ruled:
    return a.astype(dtype), lambda g: g


def reshape(a: Any, shape: Any) -> Ruled:
    return a.reshape(*shape), lambda g: g.reshape(a.shape)


def transpose(a: Any, axes: Any) -> Ruled:
    order = normalize_axis_tuple(axes, a.ndim)
    return a.transpose(order), lambda g: g.transpose([order.index(i) for i in range(a.ndim)])


def index(a: Any, key: Any) -> Ruled:
    parts = key if isinstance(key, tuple) else (key,)
    may_repeat = not all(p is None or p is ... or isinstance(p, int | slice) for p in parts)

    def scatter(g: Any) -> Any:
        xp = array_module(a)
        gradient = xp.zeros(a.shape, _wide(g).dtype)
        if not may_repeat:
            gradient[key] = g
        elif xp is np:
            np.add.at(gradient, key, g)
        else:
            _add_at_in_order(xp, gradient, key, g)
        return gradient

    return a[key], scatter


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


def _reducing(a: Any, axis: Any, keepdims: bool, kept: Any, share: Any) -> Ruled:
    result = (kept if keepdims else kept.squeeze(axis)).astype(a.dtype, copy=False)
    return result, lambda g: array_module(a).broadcast_to(share(g.reshape(kept.shape)), a.shape)


def sum(a: Any, axis: Any, keepdims: bool) -> Ruled:
    return _reducing(a, axis, keepdims, _wide(a).sum(axis, keepdims=True), lambda g: g)


def mean(a: Any, axis: Any, keepdims: bool) -> Ruled:
    kept = _wide(a).mean(axis, keepdims=True)
    return _reducing(a, axis, keepdims, kept, lambda g: _wide(g) * (kept.size / (a.size or 1)))


def maximum(a: Any, axis: Any, keepdims: bool) -> Ruled:
    kept = _wide(a).max(axis, keepdims=True)

    def share(g: Any) -> Any:  # ties share the gradient equally
        is_largest = (_wide(a) == kept).astype(kept.dtype)
        return g * (is_largest / is_largest.sum(axis, keepdims=True))

    return _reducing(a, axis, keepdims, kept.copy(), share)
