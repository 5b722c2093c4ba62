"""A linear layer, for any framework's arrays."""

from typing import Any, TypeVar

from normcupy._base.arguments import float_dtype
from normcupy._base.dtypes import arithmetic_dtype
from normcupy._formula.graph import apply, rounded
from normcupy._fuse.function import fuse
from normcupy._fuse.named_ops import float_array
from normcupy._fuse.promotion import Type
from normcupy._fuse.symbol import NO_SECOND_REDUCTION

_Array = TypeVar("_Array")


@fuse
def _linear(x: Any, weight: Any, bias: Any, dtype: Any) -> Any:
    given = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
    if any(float_array(name, each).dropped for name, each in given.items()):
        raise TypeError(NO_SECOND_REDUCTION)
    if weight.node.op != "array":
        raise TypeError("weight must be one of the formula's arguments, as it was passed")
    if not x.ndim or weight.ndim != 2:
        raise ValueError(
            f"weight has {weight.ndim} axes and x {x.ndim}; they must be (outputs, width) and "
            "(..., width)"
        )
    promotion, own = x.trace.promotion, x.common_type(*given.values()).dtype
    result = own if dtype is None else promotion.held(str(float_dtype(dtype)))
    factors = [Type(each, ndim=1) for each in (x.type.dtype, weight.type.dtype, result)]
    dtype_of_sum = promotion.common(factors).dtype
    # A framework's product adds only a plain bias before it rounds. Any other needs the wide sum.
    if bias is not None and (bias.node.op, bias.ndim, bias.type.dtype) != (
        "array",
        1,
        dtype_of_sum,
    ):
        dtype_of_sum = arithmetic_dtype(dtype_of_sum)
    h = x.value_of(x)
    h = (
        h
        if h.op == "array" or (h.op, h.detail) == ("round", x.type.dtype)
        else rounded(h, x.type.dtype)
    )
    node = apply("linear", h, weight.node, detail=dtype_of_sum)
    x.trace.products.append(node)
    node = node if bias is None else node + x.value_of(bias)
    node = node if dtype is None else rounded(node, result)
    ndim = x.ndim if bias is None else max(x.ndim, bias.ndim)
    return x.made(node, Type(result, ndim=ndim), *given.values())


def linear(
    x: _Array, weight: Any, bias: Any = None, *, dtype: Any = None, out: Any = None
) -> _Array:
    """Computes `x @ weight.T + bias`, summed in float32, or in float64 for float64 arrays.

    Up to 8 rows take one kernel of ours, which inside `fuse` also runs the steps before and after
    it. More rows, and all gradients, take the framework's product.

    Args:
        x: A float array of shape (..., width).
        weight: A float array of shape (outputs, width).
        bias: A float array that broadcasts against the result, or None.
        dtype: The result's dtype. By default it is the one that the framework would give.
        out: Receives the result. Not allowed under differentiation.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.linear(np.array([1.0, 2.0]), np.array([[1.0, 1.0], [0.0, 3.0]]), np.ones(2))
        array([4., 7.])
    """
    return _linear(x, weight, bias, dtype, out=out)
