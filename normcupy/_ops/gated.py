"""GeGLU, SwiGLU and ReGLU: activation(gate) * up, from one packed array or from two."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from normcupy._base.arguments import choice, number
from normcupy._base.layout import Result, Shape
from normcupy._formula.formula import Formula
from normcupy._formula.library import Library
from normcupy._ops import definitions
from normcupy._ops.backends import Views
from normcupy._ops.base import Arrays, Dtypes, Names, Run, Specs, by_input, gradient_names
from normcupy._ops.named import NamedOp, QuantizingOp
from normcupy._ops.options import PACKINGS, Activation, GatedOptions, Packing, unpack
from normcupy._ops.quantization.checks import checked_quantization
from normcupy._ops.quantization.shapes import scales_each_element_alone
from normcupy._ops.shapes import own_shape, require_shape
from normcupy.kernels.rows._call import Call


def gated_options(
    activation: Activation,
    packing: Packing = "gate_up",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    *,
    format: Sequence[Any] | None = None,
    scale: float | None = None,
    dependent_launch: bool = True,
    batch: int = 0,
) -> GatedOptions:
    """Checks a caller's options."""
    unlimited = limit is None or (isinstance(limit, float) and limit == math.inf)
    return GatedOptions(
        activation=activation,
        packing=choice("packing", packing, PACKINGS),
        limit=None if unlimited else number("limit", limit, minimum=0),
        alpha=number("alpha", alpha),
        up_offset=number("up_offset", up_offset),
        quantization=checked_quantization(format, scale),
        dependent_launch=dependent_launch,
        batch=batch,
    )


def _result_shape(inputs: Specs, options: GatedOptions) -> Shape:
    x = inputs["x"]
    if "up" in inputs:
        require_shape(inputs, "up", x.shape, options, "as the gate x's is")
        return x.shape
    if x.ndim == options.batch or x.shape[-1] % 2:
        raise ValueError(
            f"x has shape {own_shape(x, options)}; without `up` its last axis holds both "
            "gate and up, so its length must be even"
        )
    return (*x.shape[:-1], x.shape[-1] // 2)


class _GatedOp(NamedOp):
    options_type = GatedOptions
    make_options = staticmethod(gated_options)

    def independent_axes(self, ndim: int, options: GatedOptions) -> Shape:
        return tuple(range(max(ndim - 1, options.batch)))

    def axis_order(self, ndim: int, options: GatedOptions) -> Shape:
        return tuple(range(ndim))

    def _formula_arrays(
        self, inputs: Arrays, options: GatedOptions
    ) -> tuple[dict[str, Any], Shape]:
        arrays, row = super()._formula_arrays(inputs, options)
        if "up" not in arrays:
            arrays["x"], arrays["up"] = unpack(arrays["x"], options.packing)
        return arrays, row

    def kernel_call(self, views: Views, options: GatedOptions) -> tuple[Views, Call]:
        if "up" not in views:
            views = dict(views)
            for packed, up in (("x", "up"), ("dx", "dup")):
                if packed in views:
                    views[packed], views[up] = unpack(views[packed], options.packing)
        views, call = super().kernel_call(views, options)
        return views, call._replace(flushes_sigmoid=True)

    def shard_axes(self, shapes: Mapping[str, Shape], options: GatedOptions) -> Shape:
        """The last axis can be cut too, unless gate and up are packed in it or scales span it."""
        if "up" in shapes and scales_each_element_alone(shapes, options):
            return tuple(range(len(shapes["x"])))
        return super().shard_axes(shapes, options)


class _Forward(_GatedOp, QuantizingOp):
    name = "gated"
    inputs = ("x", "up", "scale")
    outputs = ("y", "found_scale")
    overwritable = ("x", "up")
    kernel = "gated_forward"

    def definition(self, dtypes: Dtypes, options: GatedOptions) -> Formula:
        return definitions.gated(options)

    def _results(self, inputs: Specs, options: GatedOptions, wanted: Names) -> dict[str, Result]:
        y = Result(_result_shape(inputs, options), inputs["x"].dtype)
        last_axis = tuple(range(options.batch, len(y.shape)))[-1:]
        return self.y_results(y, last_axis, inputs, options)

    def save_for_backward(
        self, inputs: Arrays, results: Arrays, options: GatedOptions
    ) -> tuple[dict[str, Any], GatedOptions]:
        return dict(inputs), options

    def vjp(
        self,
        run: Run,
        saved: Arrays,
        options: GatedOptions,
        cotangents: Arrays,
        needed: Collection[str],
    ) -> dict[str, Any]:
        if cotangents.get("y") is None:
            return {}
        inputs = {**saved, "dy": cotangents["y"]}
        return by_input(run(GATED_BACKWARD, inputs, options, gradient_names(needed, self.inputs)))


GATED = _Forward()


class _Backward(_GatedOp):
    name = kernel = "gated_backward"
    forward_op = GATED
    inputs = ("x", "up", "dy")
    outputs = ("dx", "dup")

    def decomposed(
        self,
        inputs: Arrays,
        dtypes: Dtypes,
        options: GatedOptions,
        library: Library,
        wanted: Collection[str],
    ) -> dict[str, Any]:
        """If x holds both the gate and up, their gradients are packed as they were."""
        if "up" in inputs:
            return super().decomposed(inputs, dtypes, options, library, wanted)
        found = super().decomposed(inputs, dtypes, options, library, self.outputs)
        halves = [found["dx"], found["dup"]][:: -1 if options.packing == "up_gate" else 1]
        if options.packing == "interleaved":
            halves = [half.reshape(*half.shape, 1) for half in halves]
        return {"dx": library.concatenate(halves, -1)} if "dx" in wanted else {}

    def _results(self, inputs: Specs, options: GatedOptions, wanted: Names) -> dict[str, Result]:
        require_shape(inputs, "dy", _result_shape(inputs, options), options, "as the result's is")
        return {
            f"d{name}": Result(spec.shape, spec.dtype)
            for name, spec in inputs.items()
            if f"d{name}" in wanted
        }


GATED_BACKWARD = _Backward()
