"""The arithmetic that the host's norms share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from normcupy._dtypes import NUMPY_DTYPES

Array = np.ndarray[Any, Any]
Arrays = Mapping[str, Array]


def widened(arrays: Arrays, *names: str) -> list[Any]:
    """Row-major copies in the call's arithmetic dtype; None for an absent operand."""
    is_double = any(array.dtype.itemsize == 8 for array in arrays.values())
    real = np.float64 if is_double else np.float32
    return [arrays[name].astype(real, order="C") if name in arrays else None for name in names]


def rounded(values: Array, dtype: str) -> Array:
    return values.astype(NUMPY_DTYPES[dtype]).astype(values.dtype)


def row_mean(values: Array, leading: int) -> Array:
    """The mean over all but the first axes, summed pairwise whatever the number of rows."""
    rows = np.ascontiguousarray(values).reshape(*values.shape[:leading], -1)
    means: Array = np.asarray(rows.sum(-1) / values.dtype.type(rows.shape[-1]))
    return means.reshape(values.shape[:leading] + (1,) * (values.ndim - leading))


def normalize(values: Array, leading: int, eps: float, centered: bool) -> tuple[Array, Any, Array]:
    """The normalised values, the mean (None unless centred) and 1 / deviation."""
    mean = None
    if centered:
        mean = row_mean(values, leading)
        # The second step takes out the first one's rounding, so a constant row centres to zero.
        mean = mean + row_mean(values - mean, leading)
        values = values - mean
    variance = row_mean(values * values, leading)
    rstd = np.where(np.isfinite(variance), 1 / np.sqrt(variance + eps), np.nan)
    return values * rstd, mean, rstd


def normalize_backward(g: Array, n: Array, rstd: Array, leading: int, centered: bool) -> Array:
    """The gradient of what was normalised to n, from n's gradient g."""
    correction = n * row_mean(g * n, leading)
    if centered:
        correction += row_mean(g, leading)
    gradient: Array = rstd * (g - correction)
    return gradient


def store(arrays: Arrays, name: str, values: Any) -> None:
    """Write a result, if it is wanted, summed over the axes along which it broadcasts."""
    if name not in arrays:
        return
    target = arrays[name]
    axes = tuple(axis for axis, size in enumerate(target.shape) if size != values.shape[axis])
    # NumPy adds along leading axes one row after another, which float32 cannot afford.
    target[...] = values.sum(axes, np.float64, keepdims=True) if axes else values
