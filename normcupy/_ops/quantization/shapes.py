"""The shapes and layouts of quantised values and scales, for every op that can quantise."""

import math
from collections.abc import Mapping
from typing import Any

from normcupy._base.dtypes import SCALE_DTYPES, VALUE_DTYPES
from normcupy._base.layout import (
    TILE_COLUMNS,
    TILE_ROWS,
    Result,
    Shape,
    Spec,
    round_up,
)
from normcupy._base.quantization import Quantization
from normcupy._ops.shapes import broadcasts


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _check_given(scale: Spec, target: Shape, quantization: Quantization, batch: int) -> None:
    name = "global_scale" if quantization.values == "e2m1" else "scale"
    if (
        quantization.number is not None
        or quantization.power_of_two
        or quantization.scales == "e8m0"
    ):
        raise ValueError("this format takes no array of scales")
    if scale.dtype != "float32":
        raise TypeError(f"{name} has dtype {scale.dtype}; it must be float32")
    shape, target = tuple(scale.shape[batch:]), target[batch:]
    if not broadcasts(shape, target):
        raise ValueError(f"{name} has shape {shape}; it must broadcast to {target}")


def quantized(
    y: Result, row_axes: Shape, quantization: Quantization, given: Spec | None, batch: int
) -> tuple[Result, Result | None]:
    """Describes y's quantised values, and its scales unless they are the `given` array. Blocks run
    along the last of the row's axes, and vmap has added `batch` leading ones."""
    if not row_axes:
        raise ValueError("x has shape (); quantising needs an array with at least one axis")
    axis, block, whole = row_axes[-1], quantization.block, tuple(y.shape)
    if block and whole[axis] % block:
        raise ValueError(f"block is {block}; it must divide the row's {whole[axis]} columns")
    by_row = tuple(1 if each in row_axes else n for each, n in enumerate(whole))
    shape = _with_length(whole, axis, whole[axis] // block) if block else by_row
    packed = _with_length(whole, axis, whole[axis] // quantization.per_byte)
    values = y._replace(shape=packed, dtype=VALUE_DTYPES[quantization.values])
    dtype = SCALE_DTYPES[quantization.scales]
    if given:
        _check_given(given, shape if dtype == "float32" else by_row, quantization, batch)

    if not quantization.finds_scales(given is not None):
        fill = quantization.number
        return values, None if fill is None else Result(whole[:batch], dtype, fill=fill)
    if quantization.swizzle:
        rows = round_up(math.prod(_with_length(shape, axis, 1)[batch:]), TILE_ROWS)
        return values, Result((*whole[:batch], rows * round_up(shape[axis], TILE_COLUMNS)), dtype)
    if not block or dtype != "float32":
        return values, Result(shape, dtype, fill=1.0)
    rows_fastest = (axis, *(each for each in range(len(shape)) if each != axis))
    if quantization.row_multiple == 1:
        rows_fastest = (*row_axes, *(each for each in range(len(shape)) if each not in row_axes))
    return values, Result(shape, dtype, rows_fastest, 1.0, quantization.row_multiple)


def block_scale_shape(values: Shape, axis: int, quantization: Quantization) -> Shape:
    """Gives the shape of the scales before any swizzling, from the shape of the values."""
    assert quantization.block
    return _with_length(values, axis, values[axis] * quantization.per_byte // quantization.block)


def scales_each_element_alone(shapes: Mapping[str, Shape], options: Any) -> bool:
    """Whether an elementwise op's last axis can be sharded, as far as quantising goes."""
    how = options.quantization
    spans = how and (how.block or how.finds_scales("scale" in shapes))
    # An axis of length 1 cannot be, since a scale of shape (..., 1) would seem sharded with it.
    return not spans and shapes["x"][-1:] != (1,)
