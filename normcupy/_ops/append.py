"""Writes one token's key and value into a layer's caches, and readies the mask of its attention.

x is the key, and the outs y0 and y1 are the caches, of which only one position is written. y2 is 0
where the mask is true, and -inf elsewhere. Only the rewriter calls this op, and only in eager mode.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from normcupy._base.dtypes import FLOATS
from normcupy._base.layout import Result, Shape
from normcupy._cuda.device import Device
from normcupy._cuda.plan import Plan
from normcupy._ops.base import Arrays, Names, Op, Specs
from normcupy.kernels._builder import Builder
from normcupy.kernels._view import BufferView
from normcupy.kernels.utility._append import plan_append


class AppendOptions(NamedTuple):
    axis: int  # along which the caches' positions lie
    length: int
    dependent_launch: bool = True
    batch: int = 0


class _Append(Op):
    name = "append"
    inputs, outputs = ("x", "value", "position", "mask"), ("y0", "y1", "y2")
    options_type = AppendOptions
    make_options = staticmethod(AppendOptions)

    def dtypes_of(self, name: str, options: Any) -> Names:
        return {"position": ("int64",), "mask": ("bool",)}.get(name, FLOATS)

    def independent_axes(self, ndim: int, options: Any) -> Shape:
        return ()

    def _results(self, inputs: Specs, options: AppendOptions, wanted: Names) -> dict[str, Result]:
        key, value, shape = inputs["x"], inputs["value"], [*inputs["x"].shape]
        is_alike = (key.shape, key.dtype) == (value.shape, value.dtype)
        if not is_alike or shape[options.axis] != 1 or inputs["position"].shape != (1,):
            raise ValueError("the key and the value must be alike, and have one position")
        if not options.length or not all(each.size for each in inputs.values()):
            raise ValueError("no array may be empty")
        shape[options.axis] = options.length
        results = dict.fromkeys(("y0", "y1"), Result(tuple(shape), key.dtype))
        if mask := inputs.get("mask"):
            results["y2"] = Result(mask.shape, key.dtype)
            axes = zip(mask.shape, mask.strides, results["y2"].spec().strides, strict=True)
            if any(size > 1 and own != dense for size, own, dense in axes):
                raise ValueError("the mask must be row-major")
        return results

    def run_on_host(self, arrays: Arrays, options: AppendOptions) -> None:
        if not 0 <= (position := arrays["position"].item()) < options.length:
            raise IndexError(f"index {position} is out of bounds for a cache of {options.length}")
        for cache, token in (("y0", "x"), ("y1", "value")):
            target = arrays[cache].swapaxes(0, options.axis)[position : position + 1]
            target[...] = arrays[token].swapaxes(0, options.axis)
        if "mask" in arrays:
            arrays["y2"][...] = np.where(arrays["mask"], 0, -np.inf)

    def plan(
        self, specs: Specs, options: Any, device: Device, scratch_limit: float | None = None
    ) -> Plan:
        builder = Builder(device, len(specs), "float32", math.inf)
        views = {name: BufferView.of(name, i, each) for i, (name, each) in enumerate(specs.items())}
        names = {"KEY": "x", "VALUE": "value", "KEYS": "y0", "VALUES": "y1"}
        copied = {operand: views[name] for operand, name in names.items()}
        masks = views.get("mask"), views.get("y2")
        plan_append(builder, copied, views["position"], options.axis, *masks)
        return builder.finish()


APPEND = _Append()
