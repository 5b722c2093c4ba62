"""Evaluates each op's formula, and stores its results."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from normcupy import _definitions
from normcupy._dtypes import NUMPY_DTYPES, arithmetic_dtype, dtype_name
from normcupy._formula.evaluate import evaluate
from normcupy._formula.formula import Formula
from normcupy._host.library import Array, NumpyLibrary
from normcupy._host.quantize import store_quantized
from normcupy._options import (
    GatedOptions,
    GroupNormOptions,
    QuantizeOptions,
    RowNormOptions,
    unpack,
)

Arrays = Mapping[str, Array]


def _dtypes(arrays: Arrays) -> dict[str, str]:
    return {name: dtype_name(array.dtype) for name, array in arrays.items()}


def _fill(formula: Formula, arrays: Arrays, leading: int, options: Any) -> None:
    """A row is all but the `leading` axes. It works on copies, since a result may be an input."""
    formula = formula.only(arrays).lowered()
    real = NUMPY_DTYPES[arithmetic_dtype(*_dtypes(arrays).values())]
    given = {each.detail: arrays[each.detail].astype(real, order="C") for each in formula.arrays()}
    library = NumpyLibrary(leading, real)
    for name, values in evaluate(formula.results, given | {**formula.numbers}, library).items():
        if name == "y" and (how := getattr(options, "quantization", None)):
            scales = arrays.get("scale"), arrays.get("found_scale")
            store_quantized(values, leading, how, arrays["y"], *scales)
            continue
        target = arrays[name]
        summed = tuple(axis for axis, size in enumerate(target.shape) if size < values.shape[axis])
        # NumPy adds along leading axes one row after another, which float32 cannot afford.
        target[...] = values.sum(summed, np.float64, keepdims=True) if summed else values


def gated(arrays: Arrays, options: GatedOptions) -> None:
    parts = dict(arrays)
    if "up" not in arrays:
        parts["x"], parts["up"] = unpack(arrays["x"], options.packing)
        if "dx" in arrays:
            parts["dx"], parts["dup"] = unpack(arrays["dx"], options.packing)
    formula = _definitions.gated(options)
    if "dy" in arrays:
        formula = _definitions.backward(formula, arrays)
    _fill(formula, parts, parts["x"].ndim - 1, options)


def quantize(arrays: Arrays, options: QuantizeOptions) -> None:
    _fill(_definitions.IDENTITY, arrays, arrays["x"].ndim - 1, options)


def row_norm_forward(arrays: Arrays, options: RowNormOptions) -> None:
    formula = _definitions.row_norm(_dtypes(arrays), options)
    _fill(formula, arrays, arrays["x"].ndim - len(options.axis), options)


def row_norm_backward(arrays: Arrays, options: RowNormOptions) -> None:
    formula = _definitions.row_norm_backward(_dtypes(arrays), options)
    _fill(formula, arrays, arrays["x"].ndim - len(options.axis), options)


def group_norm(arrays: Arrays, options: GroupNormOptions) -> None:
    """They come as (samples..., channels, positions...). Splitting one axis never copies."""
    axis = options.batch + 1
    by_group = {
        name: array.reshape(*array.shape[:axis], options.groups, -1, *array.shape[axis + 1 :])
        for name, array in arrays.items()
    }
    formula = _definitions.group_norm(arrays, options)
    if "dy" in arrays:
        formula = _definitions.backward(formula, arrays)
    _fill(formula, by_group, axis + 1, options)
