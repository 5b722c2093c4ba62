"""Softmax and cross-entropy, for any framework's arrays. Each is a short formula."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast, get_args

import numpy as np

from normcupy._base.arguments import axes, choice, flag, float_dtype, integer, number_or_array
from normcupy._base.dtypes import FLOATS, INTEGERS, arithmetic_dtype, dtype_name
from normcupy._formula import softmax as steps
from normcupy._formula.derivative import vjp
from normcupy._formula.graph import ONE, ROW_WIDTH, Node, apply, rounded, substituted
from normcupy._fuse.function import fuse
from normcupy._fuse.named_ops import float_array
from normcupy._fuse.promotion import Type
from normcupy._fuse.symbol import Symbol, Total

__all__ = ["cross_entropy", "log_softmax", "logsumexp", "softmax"]

Reduction = Literal["mean", "sum", "none"]
_Axis = int | tuple[int, ...]
_Array = TypeVar("_Array")
_LEAST_SOFTCAP = 1e-30  # Its reciprocal must be finite.


def _over_rows(x: Symbol, step: Any, axis: Any, dtype: str | None) -> Symbol:
    float_array("x", x).reduce_over(axis)
    y: Node = step(x.value_of(x))
    return x.made(rounded(y, dtype) if dtype else y, Type(dtype or x.type.dtype, ndim=x.ndim))


@fuse
def _softmax(x: Any, axis: Any, dtype: str | None) -> Any:
    return _over_rows(x, lambda node: apply("softmax", node), axis, dtype)


@fuse
def _log_softmax(x: Any, axis: Any, dtype: str | None) -> Any:
    return _over_rows(x, steps.log_softmax, axis, dtype)


@fuse
def _logsumexp(x: Any, axis: Any, dtype: str | None, keepdims: bool) -> Any:
    y = _over_rows(x, lambda node: apply("logsumexp", node), axis, dtype)
    return y if keepdims else y.without_reduced_axes()


def _has_empty_rows(x: Any, along: tuple[int, ...]) -> bool:
    if isinstance(x, Symbol) or 0 not in getattr(x, "shape", ()):
        return False
    is_valid = dtype_name(x.dtype) in FLOATS and all(-x.ndim <= each < x.ndim for each in along)
    return is_valid and any(x.shape[each] == 0 for each in along)


def softmax(x: _Array, *, axis: _Axis = -1, dtype: Any = None, out: Any = None) -> _Array:
    """Computes exp(x) / sum(exp(x)), with each row's maximum subtracted first.

    An entry of -inf gives 0 and gets no gradient. A row of nothing else gives NaN.

    Args:
        x: A float array of any framework.
        axis: The axis or axes to sum over.
        dtype: The result's dtype, if not x's.
        out: Receives the result. It may be x. Not allowed under differentiation.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.softmax(np.array([1000.0, 1000.0, -np.inf]))
        array([0.5, 0.5, 0. ])
    """
    return _softmax(x, axes(axis), float_dtype(dtype), out=out)


def log_softmax(x: _Array, *, axis: _Axis = -1, dtype: Any = None, out: Any = None) -> _Array:
    """Computes x - logsumexp(x). It takes the arguments of `softmax`.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.log_softmax(np.array([0.0, -1000.0]))
        array([    0., -1000.])
    """
    return _log_softmax(x, axes(axis), float_dtype(dtype), out=out)


def logsumexp(x: _Array, *, axis: _Axis = -1, keepdims: bool = False, dtype: Any = None) -> _Array:
    """Computes log(sum(exp(x))) with no overflow. `keepdims` leaves the axes in, with length 1.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.logsumexp(np.array([[1000.0, -np.inf], [-np.inf, -np.inf]]))
        array([1000.,  -inf])
    """
    given: Any = x
    along, dtype = axes(axis), float_dtype(dtype)
    if _has_empty_rows(given, along):  # A kernel takes no such rows, and one -inf acts alike.
        dtype = dtype or dtype_name(given.dtype)
        given = given.sum(along, keepdims=True) - math.inf
    return _logsumexp(given, along, dtype, flag("keepdims", keepdims))


def as_labels(labels: Any) -> Any:
    """NumPy gives a scalar for one row's label, where the other frameworks give an array."""
    return np.asarray(labels) if isinstance(labels, np.integer) else labels


def is_counted(labels: Any, ignore_index: Any) -> Any:
    """Compares in 64 bits, since a narrower dtype would wrap `ignore_index` around."""
    return labels.astype("int64") != ignore_index


def row_losses(
    logits: Symbol, labels: Any, ignore_index: Any, smoothing: Any, softcap: Any, z_loss: Any
) -> tuple[Symbol, Symbol, Callable[[], Node]]:
    """Gives each row's loss, whether it counts, and a maker of the loss's gradient in a row that
    does. That is for a kernel that stores both in one pass."""
    z, labels = logits.value_of(logits), labels.astype("int64").with_reduced_axes()
    counted, cap_slope = is_counted(labels, ignore_index), ONE
    # An ignored label is out of range, and its NaN would reach a framework's own derivatives.
    column = logits.integer_of(labels * counted, "int64")
    if softcap is not None:
        cap = logits.value_of(softcap)
        tanh = apply("tanh", z * apply("divide", 1, cap))
        z, cap_slope = tanh * cap, ONE - tanh * tanh
    options = [None if each is None else logits.value_of(each) for each in (smoothing, z_loss)]
    real = Type(arithmetic_dtype(logits.type.dtype), ndim=logits.ndim)
    losses = logits.made(steps.cross_entropy(z, column, *options), real).without_reduced_axes()

    def slope() -> Node:
        # The labels stay out of the cotangent, whose mean over the row would be a reduction.
        loss, width = steps.loss_if_in_range(z, column, *options), apply("row_count", z)
        terms = substituted(vjp([(loss, ONE / width)], {"z": z}), {ROW_WIDTH: width})
        return terms["z"] * steps.one_if_in_range(z, column) * cap_slope

    return losses.choose(counted, losses, 0), counted, slope


@fuse
def _cross_entropy(
    logits: Any,
    labels: Any,
    ignore_index: Any,
    smoothing: Any,
    softcap: Any,
    z_loss: Any,
    reduction: str,
) -> Any:
    float_array("logits", logits).reduce_over(-1)
    kind = logits.type_of(labels)
    if kind.dtype not in INTEGERS or not kind.is_array:
        given = f"has dtype {kind.dtype}" if kind.is_array else "is a number"
        raise TypeError(f"labels {given}; pass an array of integers")
    if labels.ndim != logits.ndim - 1:
        raise ValueError(f"labels has {labels.ndim} axes; it must have one fewer than the logits")
    logits.trace.require_between("label_smoothing", smoothing, 0, 1)
    logits.trace.require_between("softcap", softcap, _LEAST_SOFTCAP)
    logits.trace.require_between("z_loss", z_loss, 0)

    losses, counted, _ = row_losses(logits, labels, ignore_index, smoothing, softcap, z_loss)
    return (
        losses if reduction == "none" else Total(losses, counted if reduction == "mean" else None)
    )


def loss_options(
    ignore_index: int, label_smoothing: float, softcap: float | None, z_loss: float, reduction: str
) -> tuple[Any, ...]:
    """Checks a loss's options. One that is switched off becomes None, and costs the kernel
    nothing."""
    smoothing = number_or_array("label_smoothing", label_smoothing, 0, 1)
    z_loss = number_or_array("z_loss", z_loss, 0)
    return (
        ignore_index if hasattr(ignore_index, "ndim") else integer("ignore_index", ignore_index),
        None if type(smoothing) is float and not smoothing else smoothing,
        None if softcap is None else number_or_array("softcap", softcap, _LEAST_SOFTCAP),
        None if type(z_loss) is float and not z_loss else z_loss,
        choice("reduction", reduction, get_args(Reduction)),
    )


def cross_entropy(
    logits: _Array,
    labels: Any,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: Reduction = "mean",
) -> _Array:
    """Computes logsumexp(logits) - logits[label], in float32, or in float64 for float64 logits.

    The logits are read once in each pass, and are neither overwritten nor widened in memory.

    Args:
        logits: A float array whose last axis holds the classes.
        labels: Integers, with the shape of the other axes. One out of range gives NaN for its row.
        ignore_index: A label with this value has a loss of 0, and does not count in the mean.
        label_smoothing: This share of the target is spread evenly over all classes.
        softcap: With a number c, the logits are first replaced by c * tanh(logits / c).
        z_loss: Adds z_loss * logsumexp(logits)² to each loss.
        reduction: "mean" over the labels that count, "sum", or "none" for each label's loss.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> logits = np.array([[0.0, -np.inf], [0.0, -1000.0], [1.0, 2.0]])
        >>> nc.cross_entropy(logits, np.array([0, 1, -100]), reduction="none")
        array([   0., 1000.,    0.])
    """
    options = loss_options(ignore_index, label_smoothing, softcap, z_loss, reduction)
    return cast(_Array, _cross_entropy(logits, as_labels(labels), *options))
