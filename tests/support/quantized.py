"""The quantised formats in float64, from their definitions. It shares no code with normcupy."""

import numpy as np
import torch


def on_host(array):
    """A torch or JAX result as a NumPy array. torch's one-byte dtypes become their bits."""
    if not isinstance(array, torch.Tensor):
        return np.asarray(array)
    return (array.view(torch.uint8) if array.itemsize == 1 else array.float()).cpu().numpy()


def _magnitudes(exponent_bits, mantissa_bits, count):
    """What the first `count` codes of a small float stand for."""
    exponent, mantissa = np.divmod(np.arange(count), 1 << mantissa_bits)
    bias = (1 << exponent_bits - 1) - 1
    return ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)


MAGNITUDES = {
    "e4m3": _magnitudes(4, 3, 127),
    "e5m2": _magnitudes(5, 2, 124),
    "e2m1": _magnitudes(2, 1, 8),
    "int8": np.arange(128.0),
}


def nearest(x, name):
    """Saturating, with ties to the even code."""
    table, size = MAGNITUDES[name], np.abs(x)
    middles = (table[1:] + table[:-1]) / 2
    below, above = (np.searchsorted(middles, size, side) for side in ("left", "right"))
    return np.copysign(table[np.where(below % 2, above, below)], x)


def decoded(array, name):
    """An array of one-byte elements, whatever its dtype, along its last axis."""
    codes = np.ascontiguousarray(array).view(np.uint8).astype(int)
    if name == "int8":
        return np.where(codes < 128, codes, codes - 256).astype(float)
    if name == "e8m0":
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127))
    sign = 8 if name == "e2m1" else 128
    if name == "e2m1":
        codes = np.stack([codes % 16, codes // 16], -1).reshape(*codes.shape[:-1], -1)
    table = np.append(MAGNITUDES[name], [np.nan] * 4)
    return np.where(codes < sign, 1, -1) * table[codes % sign]


def unswizzled(flat, rows, columns):
    """It checks the length, and that the padding is zeros."""
    flat, tiles = np.array(flat).view(np.uint8), -(-columns // 4)
    assert flat.shape == (-(-rows // 128) * tiles * 512,)
    r, c = np.indices((rows, columns))
    places = ((r // 128) * tiles + c // 4) * 512 + (r % 32) * 16 + ((r % 128) // 32) * 4 + c % 4
    assert not np.delete(flat, places.ravel()).any()
    return flat[places]


def description(format):
    """The values' format, the scales', the block, and NVFP4's global scale."""
    kind = type(format).__name__
    if kind == "NVFP4":
        return "e2m1", "e4m3", 16, np.asarray(format.global_scale, float)
    if kind == "MXFP8":
        return format.format, "e8m0", 32, 1.0
    return getattr(format, "format", "int8"), "float32", getattr(format, "block", None), 1.0


def _scales(amax, format):
    name, scales, _, factor = description(format)
    exact = amax / MAGNITUDES[name][-1]
    if scales == "e4m3":
        return nearest(exact * factor, "e4m3")
    if scales == "e8m0" or getattr(format, "power_of_two", False):
        exact = 2.0 ** np.ceil(np.log2(np.maximum(exact, 2.0**-127)))
    return exact if scales == "e8m0" else np.where(amax == 0, 1, exact)


def assert_quantized(values, scale, y, format, noise=0.0):
    """That they are what `format` makes of some array within `noise` of y.
    Rows are the last axis. Float32's own rounding may add 3e-7 of each quotient."""
    name, scales, block, factor = description(format)
    y = np.asarray(y, float)
    blocks = y.reshape(*y.shape[:-1], -1, block or y.shape[-1])
    amax = np.abs(blocks).max(-1)
    if getattr(format, "swizzle", False):
        scale = unswizzled(scale, amax.size // amax.shape[-1], amax.shape[-1]).reshape(amax.shape)
    assert scale.itemsize == 1 or scale.dtype == scales
    scale = scale.astype(float) if scales == "float32" else decoded(scale, scales)
    if getattr(format, "scale", None) is not None:
        np.testing.assert_array_equal(scale, np.float32(format.scale))
    else:
        assert scale.shape == amax.shape
        slack = noise * (amax > 0) + 3e-7 * amax
        low, high = (
            _scales(np.maximum(amax - slack, 1e-30 * (amax > 0)), format),
            _scales(amax + slack, format),
        )
        assert ((low <= scale) & (scale <= high)).all(), "a scale is wrong"

    inverse = np.divide(factor, scale, out=np.zeros(scale.shape), where=scale != 0)[..., None]
    found, slack = decoded(values, name).reshape(blocks.shape), noise + 3e-7 * np.abs(blocks)
    low, high = (nearest((blocks + sign * slack) * inverse, name) for sign in (-1, 1))
    assert ((low <= found) & (found <= high)).all(), "a value is wrong"
