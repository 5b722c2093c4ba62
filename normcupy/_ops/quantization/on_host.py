"""Quantising on NumPy arrays, with the float32 steps of kernels/include/scales.cuh."""

import math

import ml_dtypes
import numpy as np

from normcupy._base.dtypes import LARGEST_VALUE, NUMPY_DTYPES, SCALE_DTYPES, VALUE_DTYPES
from normcupy._base.layout import TILE_COLUMNS, TILE_ROWS, round_up
from normcupy._base.quantization import Quantization
from normcupy._ops.numpy_library import Array

_SMALLEST_NORMAL, _LARGEST = np.finfo(np.float32).tiny, np.finfo(np.float32).max
_E4M3, _E8M0_BIAS = NUMPY_DTYPES["float8_e4m3fn"], 127


def _saturated(factor: Array) -> Array:
    """Keeps a factor finite, since an infinite one would turn zeros to NaN."""
    return factor.clip(-_LARGEST, _LARGEST)


def _exponent(amax: Array, largest: float) -> Array:
    """Gives ceil(log2(amax / largest)) exactly. It is -inf for zero."""
    return np.ceil(np.log2(amax.astype(np.float64) / largest))


def _found(amax: Array, factor: Array, how: Quantization) -> tuple[Array, Array]:
    """Finds the scales from amax, and the factors that y is multiplied by. `factor` is NVFP4's
    global scale."""
    largest = LARGEST_VALUE[how.values]
    if how.scales == "e8m0":
        exponent = _exponent(amax, largest).clip(-_E8M0_BIAS, _E8M0_BIAS)
        codes = np.nan_to_num(exponent + _E8M0_BIAS, nan=255).astype(np.uint8)
        inverse = np.maximum(np.exp2(-exponent), _SMALLEST_NORMAL).astype(np.float32)
        return codes.view(NUMPY_DTYPES[SCALE_DTYPES["e8m0"]]), inverse
    if how.scales == "e4m3":
        scale = np.minimum(amax / largest * _saturated(factor), LARGEST_VALUE["e4m3"]).astype(_E4M3)
        return scale, np.where(scale == 0, 0, _saturated(factor / scale.astype(np.float32)))
    exact = np.exp2(_exponent(amax, largest)) if how.power_of_two else amax / largest
    scale = np.where(amax == 0, 1, np.maximum(exact, _SMALLEST_NORMAL)).astype(np.float32)
    return scale, 1 / scale


def _encoded(scaled: Array, how: Quantization, finds_scales: bool) -> Array:
    largest = LARGEST_VALUE[how.values]
    scaled = scaled.clip(-largest, largest)
    if how.values == "int8":
        return np.nan_to_num(np.rint(scaled), nan=0 if finds_scales else -128).astype(np.int8)
    if how.values == "e2m1":
        codes = np.nan_to_num(scaled).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
        return codes[..., 0::2] | codes[..., 1::2] << 4
    return scaled.astype(NUMPY_DTYPES[VALUE_DTYPES[how.values]])


def store_quantized(
    y: Array,
    leading: int,
    how: Quantization,
    values: Array,
    given: Array | None,
    found: Array | None,
) -> None:
    """Fills `values` and `found`. All have y's rank, and a row is all but the `leading` axes."""
    y, finds_scales = y.astype(np.float32), how.finds_scales(given is not None)
    scale = np.full((1,) * y.ndim, how.factor, np.float32) if given is None else given
    inverse = _saturated(1 / scale)
    if finds_scales:
        if how.block:
            runs = y.reshape(*y.shape[:-1], -1, how.block)
        else:
            runs = y.reshape(*y.shape[:leading], *[1] * (y.ndim - leading), -1)
        # FP8 with float32 scales shows a NaN in the values alone.
        larger = np.fmax if how.scales == "float32" and how.values != "int8" else np.maximum
        scale, inverse = _found(larger.reduce(np.abs(runs), axis=-1, initial=0), scale, how)
    if found is not None:
        found.view(scale.dtype)[...] = scale
    if how.block and inverse.shape[-1] != 1:
        inverse = inverse.repeat(how.block, axis=-1)
    encoded = _encoded(y * inverse, how, finds_scales)
    values.view(encoded.dtype)[...] = encoded


def swizzled(scales: Array, axis: int, batch: int) -> Array:
    """Swizzles scales into padded tiles, which are flat after the `batch` leading axes. In the
    given scales `axis` holds the columns, and the others the rows."""
    outer, columns = scales.shape[:batch], scales.shape[axis]
    matrices = np.moveaxis(scales, axis, -1).reshape(math.prod(outer), -1, columns)
    count, rows, _ = matrices.shape
    shape = count, round_up(rows, TILE_ROWS), round_up(columns, TILE_COLUMNS)
    padded = np.zeros(shape, scales.dtype)
    padded[:, :rows, :columns] = matrices
    tiles = padded.reshape(-1, 4, TILE_ROWS // 4, shape[2] // TILE_COLUMNS, TILE_COLUMNS)
    return tiles.swapaxes(1, 3).reshape(*outer, -1)
