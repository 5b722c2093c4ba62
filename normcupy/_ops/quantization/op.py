"""Quantises an array along its last axis."""

from collections.abc import Mapping, Sequence
from typing import Any

from normcupy._base.layout import Result, Shape
from normcupy._formula.formula import IDENTITY, Formula
from normcupy._ops.base import Dtypes, Names, Specs
from normcupy._ops.named import QuantizingOp
from normcupy._ops.options import QuantizeOptions
from normcupy._ops.quantization.checks import checked_quantization
from normcupy._ops.quantization.shapes import scales_each_element_alone


def quantize_options(
    *,
    format: Sequence[Any] | None = None,
    scale: float | None = None,
    dependent_launch: bool = True,
    batch: int = 0,
) -> QuantizeOptions:
    """Checks a caller's options."""
    return QuantizeOptions(checked_quantization(format, scale), dependent_launch, batch)


class _Quantize(QuantizingOp):
    name = kernel = "quantize"
    inputs = ("x", "scale")
    outputs = ("y", "found_scale")
    options_type = QuantizeOptions
    make_options = staticmethod(quantize_options)

    def definition(self, dtypes: Dtypes, options: QuantizeOptions) -> Formula:
        return IDENTITY

    def independent_axes(self, ndim: int, options: QuantizeOptions) -> Shape:
        return tuple(range(ndim - 1))

    def axis_order(self, ndim: int, options: QuantizeOptions) -> Shape:
        return tuple(range(ndim))

    def shard_axes(self, shapes: Mapping[str, Shape], options: QuantizeOptions) -> Shape:
        if scales_each_element_alone(shapes, options):
            return tuple(range(len(shapes["x"])))
        return super().shard_axes(shapes, options)

    def _results(self, inputs: Specs, options: QuantizeOptions, wanted: Names) -> dict[str, Result]:
        if not options.quantization:
            raise ValueError("the call names no format")
        x = inputs["x"]
        last_axis = tuple(range(options.batch, x.ndim))[-1:]
        return self.y_results(Result(x.shape, x.dtype), last_axis, inputs, options)


QUANTIZE = _Quantize()
