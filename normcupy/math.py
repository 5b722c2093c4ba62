"""Elementwise functions for formulas. On arrays, each runs as a formula of its own."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from normcupy._base.arguments import choice
from normcupy._base.dtypes import FLOATS
from normcupy._formula import functions
from normcupy._fuse.function import fuse
from normcupy._fuse.promotion import Form, Type
from normcupy._fuse.symbol import Symbol

__all__ = [
    "abs",
    "clip",
    "cos",
    "erf",
    "exp",
    "expm1",
    "floor",
    "gelu",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "relu",
    "round",
    "rsqrt",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "softplus",
    "sqrt",
    "square",
    "tanh",
    "where",
]

_Array = TypeVar("_Array")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_NOT_ARRAYS = (int, float, str, type(None), np.generic)


def _of_numbers(fused: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Runs a function on numbers alone. NumPy's scalars keep their dtypes, since arithmetic on its
    arrays of no axes gives such scalars."""
    has_scalar = any(isinstance(each, np.generic) for each in (*args, *kwargs.values()))

    def as_array(value: Any) -> Any:
        if has_scalar:
            return np.array(value) if isinstance(value, np.generic) else value
        return np.array(value, np.float64) if isinstance(value, int | float) else value

    y = fused(*map(as_array, args), **{name: as_array(each) for name, each in kwargs.items()})
    return y[()] if has_scalar else float(y)


def _elementwise(definition: _Function) -> _Function:
    """Makes a definition callable on arrays too. On Python numbers alone it gives a float."""

    @fuse
    @functools.wraps(definition)
    def fused(*args: Any, **kwargs: Any) -> Any:
        """Gives the result the type that it would have outside a formula, which is never weak."""
        y = definition(*args, **kwargs)
        if y.type.is_array:
            return y.made(y.node, y.type._replace(form=Form.ARRAY))
        is_scalar = y.type.form == Form.SCALAR
        return y.made(y.value_of(y), y.type if is_scalar else Type("float64", Form.NUMBER))

    @functools.wraps(definition)
    def function(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if not isinstance(value, _NOT_ARRAYS):
                return fused(*args, **kwargs)
        return _of_numbers(fused, args, kwargs)

    return cast(_Function, function)


def _unary(x: Any, *step: str) -> Any:
    return x.unary(*step)


def _unchanged(x: Any) -> Any:
    x.type_of(x)
    return x.made(x.node, x.type)


def _some(*operands: Any) -> Symbol:
    return next(each for each in operands if isinstance(each, Symbol))


@_elementwise
def silu(x: _Array) -> _Array:
    """x * sigmoid(x).

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.silu(np.array([0.0, 100.0]))
        array([  0., 100.])
    """
    return _unary(x, "activate", "silu")


@_elementwise
def gelu(x: _Array, approximate: str = "tanh") -> _Array:
    """GELU in its tanh form, or with `approximate="none"`, exactly.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.gelu(np.array([0.0, 1.0]))
        array([0.        , 0.84119199])
    """
    is_exact = choice("approximate", approximate, ("tanh", "none")) == "none"
    return _unary(x, "activate", "gelu" if is_exact else "gelu_tanh")


@_elementwise
def relu(x: _Array) -> _Array:
    """max(x, 0), whose slope at 0 is 0.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.relu(np.array([-1.0, 2.0]))
        array([0., 2.])
    """
    y: Any = x
    return y.choose(y <= 0, 0, y) if y.type.category else _unary(y, "abs")


@_elementwise
def sigmoid(x: _Array) -> _Array:
    """1 / (1 + exp(-x)).

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.sigmoid(np.array([0.0]))
        array([0.5])
    """
    return _unary(x, "sigmoid")


@_elementwise
def tanh(x: _Array) -> _Array:
    """The hyperbolic tangent.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.tanh(np.array([0.0, 100.0]))
        array([0., 1.])
    """
    return _unary(x, "tanh")


@_elementwise
def softplus(x: _Array) -> _Array:
    """log(1 + exp(x)), with no overflow.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.softplus(np.array([1000.0]))
        array([1000.])
    """
    return _unary(x, "softplus")


@_elementwise
def exp(x: _Array) -> _Array:
    """e to the power x.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.exp(np.array([0.0]))
        array([1.])
    """
    return _unary(x, "exp")


@_elementwise
def log(x: _Array) -> _Array:
    """The natural logarithm.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.log(np.array([1.0]))
        array([0.])
    """
    return _unary(x, "log")


@_elementwise
def sqrt(x: _Array) -> _Array:
    """The square root.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.sqrt(np.array([9.0]))
        array([3.])
    """
    return _unary(x, "sqrt")


@_elementwise
def rsqrt(x: _Array) -> _Array:
    """1 / sqrt(x).

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.rsqrt(np.array([4.0]))
        array([0.5])
    """
    root = _unary(x, "sqrt")
    return root.made(functions.rsqrt(root.value_of(x)), root.type)


@_elementwise
def abs(x: _Array) -> _Array:
    """The absolute value, whose slope is 0 at 0 and at NaN.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.abs(np.array([-2.0, 3.0]))
        array([2., 3.])
    """
    return cast(Any, x).magnitude()


@_elementwise
def sin(x: _Array) -> _Array:
    """The sine.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.sin(np.array([0.0]))
        array([0.])
    """
    return _unary(x, "sin")


@_elementwise
def cos(x: _Array) -> _Array:
    """The cosine.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.cos(np.array([0.0]))
        array([1.])
    """
    return _unary(x, "cos")


@_elementwise
def erf(x: _Array) -> _Array:
    """The error function.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.erf(np.array([0.0, 10.0]))
        array([0., 1.])
    """
    return _unary(x, "erf")


@_elementwise
def log1p(x: _Array) -> _Array:
    """log(1 + x), with all its digits near 0.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.log1p(np.array([1e-20]))
        array([1.e-20])
    """
    return _unary(x, "log1p")


@_elementwise
def expm1(x: _Array) -> _Array:
    """exp(x) - 1, with all its digits near 0.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.expm1(np.array([1e-20]))
        array([1.e-20])
    """
    return _unary(x, "expm1")


@_elementwise
def square(x: _Array) -> _Array:
    """x * x.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.square(np.array([-3.0]))
        array([9.])
    """
    return cast(Any, x) * x


@_elementwise
def sign(x: _Array) -> _Array:
    """Gives -1, 0 or 1, and NaN for NaN. Its slope is 0.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.sign(np.array([-3.0, 0.0, 2.0]))
        array([-1.,  0.,  1.])
    """
    y: Any = x
    if not y.type.category:
        return _unchanged(y)
    positive = y.choose(y > 0, 1, y.magnitude())
    return y.choose(y < 0, -1, positive).detach()


@_elementwise
def floor(x: _Array) -> _Array:
    """Rounds down. Its slope is 0.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.floor(np.array([-0.5, 1.5]))
        array([-1.,  1.])
    """
    return _unary(x, "floor") if cast(Any, x).type.dtype in FLOATS else _unchanged(x)


@_elementwise
def round(x: _Array) -> _Array:
    """Rounds to the nearest whole number, and a tie to the even one. Its slope is 0.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.round(np.array([0.5, 1.5, 2.6]))
        array([0., 2., 3.])
    """
    return _unary(x, "rint") if cast(Any, x).type.dtype in FLOATS else _unchanged(x)


@_elementwise
def _choose(a: Any, b: Any, condition: Any) -> Any:
    """Implements `where`. The condition comes last, so that it does not set the result's
    framework."""
    return _some(condition, a, b).choose(condition, a, b)


def where(condition: Any, a: Any, b: Any) -> Any:
    """Gives `a` where the condition holds, else `b`. The other branch gets no gradient, even where
    it is not finite.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.where(np.array([True, False]), np.array([1.0, 2.0]), 0.0)
        array([1., 0.])
    """
    return _choose(a, b, condition)


@_elementwise
def maximum(a: Any, b: Any) -> Any:
    """Gives the larger of a and b, or NaN if either is. At a tie each gets half of the gradient.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.maximum(np.array([1.0, 3.0]), 2.0)
        array([2., 3.])
    """
    return _some(a, b).extreme(a, b, is_larger=True)


@_elementwise
def minimum(a: Any, b: Any) -> Any:
    """Gives the smaller of a and b, or NaN if either is. At a tie each gets half of the gradient.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.minimum(np.array([1.0, 3.0]), 2.0)
        array([1., 2.])
    """
    return _some(a, b).extreme(a, b, is_larger=False)


@_elementwise
def clip(x: _Array, low: Any = None, high: Any = None) -> _Array:
    """Clips x to bounds, either of which may be None. At a bound, x gets the whole gradient.
    A NaN in x stays NaN, and gets no gradient.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.math.clip(np.array([-9.0, 1.0, 9.0]), -2.0, 2.0)
        array([-2.,  1.,  2.])
    """
    some, y = _some(x, low, high), cast(Any, x)
    if not isinstance(y, Symbol):
        y = some.made(some.value_of(y), some.type_of(y))
    return cast(_Array, y.between(low, high))
