"""The shapes and dtypes of a row norm's or gated op's results when y is quantised to FP8."""

from typing import Any

from normcupy._dtypes import FP8_DTYPES
from normcupy._layout import Result, Shape
from normcupy._ops.base import Specs
from normcupy._ops.shapes import broadcasts, own_shape


def quantized(y: Result, row_axes: Shape, inputs: Specs, options: Any) -> dict[str, Result]:
    """y, and with FP8 also `found_scale`, unless the caller passed an array as `scale`."""
    if not options.fp8:
        return {"y": y}
    if not row_axes:
        raise ValueError("x has shape (); quantize= needs an array with at least one axis")
    shape = list(y.shape)
    if options.fp8_block is None:
        for axis in row_axes:
            shape[axis] = 1
    elif shape[row_axes[-1]] % options.fp8_block:
        raise ValueError(
            f"block is {options.fp8_block}; it must divide the row's {shape[row_axes[-1]]} columns"
        )
    else:
        shape[row_axes[-1]] //= options.fp8_block

    results = {"y": y._replace(dtype=FP8_DTYPES[options.fp8])}
    if "scale" in inputs:
        scale, target = inputs["scale"], tuple(shape[options.batch :])
        if scale.dtype != "float32":
            raise TypeError(f"scale has dtype {scale.dtype}; it must be float32")
        if not broadcasts(own_shape(scale, options), target):
            raise ValueError(
                f"scale has shape {own_shape(scale, options)}; it must broadcast to {target}"
            )
    elif options.fp8_scale is not None:
        shape = shape[: options.batch]
        results["found_scale"] = Result(tuple(shape), "float32", fill=options.fp8_scale)
    else:
        rows_fastest = (*row_axes, *(axis for axis in range(len(shape)) if axis not in row_axes))
        order = rows_fastest if options.fp8_block else None
        results["found_scale"] = Result(tuple(shape), "float32", order, fill=1.0)
    return results
