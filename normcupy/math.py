"""Elementwise functions for formulas. On arrays, each runs as a formula of its own."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from normcupy._arguments import choice
from normcupy._fuse.function import fuse
from normcupy._fuse.symbol import Symbol

__all__ = [
    "abs",
    "clip",
    "exp",
    "gelu",
    "log",
    "maximum",
    "minimum",
    "relu",
    "rsqrt",
    "sigmoid",
    "silu",
    "softplus",
    "sqrt",
    "tanh",
    "where",
]


_NOT_ARRAYS = (int, float, str, type(None), np.generic)


def _as_array(value: Any) -> Any:
    return value if value is None or isinstance(value, str) else np.array(value, np.float64)


def _elementwise(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Of Python numbers alone, it gives a float."""
    fused = fuse(definition)

    @functools.wraps(definition)
    def function(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if not isinstance(value, _NOT_ARRAYS):
                return fused(*args, **kwargs)
        return float(fused(*map(_as_array, args), **{k: _as_array(v) for k, v in kwargs.items()}))

    return function


def _some(*operands: Any) -> Symbol:
    return next(each for each in operands if isinstance(each, Symbol))


@_elementwise
def silu(x: Any) -> Any:
    """x * sigmoid(x)."""
    return x.unary("activate", "silu")


@_elementwise
def gelu(x: Any, approximate: str = "tanh") -> Any:
    """GELU in its tanh form, or with `approximate="none"`, exactly."""
    is_exact = choice("approximate", approximate, ("tanh", "none")) == "none"
    return x.unary("activate", "gelu" if is_exact else "gelu_tanh")


@_elementwise
def relu(x: Any) -> Any:
    """max(x, 0), whose slope at 0 is 0."""
    return where(x <= 0, 0, x)


@_elementwise
def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x))."""
    return x.unary("sigmoid")


@_elementwise
def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return x.unary("tanh")


@_elementwise
def softplus(x: Any) -> Any:
    """log(1 + exp(x)), with no overflow."""
    return x.unary("softplus")


@_elementwise
def exp(x: Any) -> Any:
    """e to the power x."""
    return x.unary("exp")


@_elementwise
def log(x: Any) -> Any:
    """The natural logarithm."""
    return x.unary("log")


@_elementwise
def sqrt(x: Any) -> Any:
    """The square root."""
    return x.unary("sqrt")


@_elementwise
def rsqrt(x: Any) -> Any:
    """1 / sqrt(x)."""
    return 1 / x.unary("sqrt")


@_elementwise
def abs(x: Any) -> Any:
    """The absolute value, whose slope at 0 is 0."""
    return x.unary("abs")


@_elementwise
def _choose(a: Any, b: Any, condition: Any) -> Any:
    """The condition comes last, so that it does not set the result's dtype."""
    return _some(condition, a, b).choose(condition, a, b)


def where(condition: Any, a: Any, b: Any) -> Any:
    """a where the condition holds, else b. The other branch gets no gradient, even where it is not
    finite."""
    return _choose(a, b, condition)


@_elementwise
def maximum(a: Any, b: Any) -> Any:
    """The larger, or NaN if either is. At a tie each gets half of the gradient."""
    return where(a < b, b, where(b < a, a, 0.5 * a + 0.5 * b))


@_elementwise
def minimum(a: Any, b: Any) -> Any:
    """The smaller, or NaN if either is. At a tie each gets half of the gradient."""
    return where(a < b, a, where(b < a, b, 0.5 * a + 0.5 * b))


@_elementwise
def clip(x: Any, low: Any = None, high: Any = None) -> Any:
    """x within bounds, either of which may be None. At a bound, x gets the whole gradient."""
    if low is not None:
        x = where(x >= low, x, where(x < low, low, x + low))
    if high is not None:
        x = where(x <= high, x, where(x > high, high, x + high))
    return x
