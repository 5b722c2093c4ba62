"""RMSNorm and LayerNorm, with the add, the gate, an activation and quantising as options."""

from collections.abc import Collection, Sequence
from typing import Any, get_args

from normcupy._base.arguments import (
    choice,
    float_dtype,
    number,
)
from normcupy._base.dtypes import arithmetic_dtype, dtype_name
from normcupy._base.layout import Result, Shape, Spec, memory_order
from normcupy._formula.activations import ACTIVATIONS
from normcupy._formula.formula import Formula
from normcupy._ops import definitions
from normcupy._ops.base import Arrays, Dtypes, Names, Run, Specs, by_input, gradient_names
from normcupy._ops.named import NamedOp, QuantizingOp
from normcupy._ops.options import Activation, GatePosition, Rounding, RowNormOptions
from normcupy._ops.quantization.checks import checked_quantization
from normcupy._ops.shapes import broadcasts, own_shape, require_shape


def row_norm_options(
    axis: int | tuple[int, ...] = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    gate_position: GatePosition = "after",
    dtype: Any = None,
    activation: Activation | None = None,
    centered: bool = False,
    *,
    format: Sequence[Any] | None = None,
    scale: float | None = None,
    dependent_launch: bool = True,
    unrounded_sum: bool = False,
) -> RowNormOptions:
    """Checks a caller's options, except the types in `axis`: `arguments.axes` checks those."""
    if axis == ():
        raise ValueError("axis is empty; name at least one axis to normalise over")
    return RowNormOptions(
        centered=centered,
        axis=axis if isinstance(axis, tuple) else (axis,),
        eps=number("eps", eps, minimum=0),
        weight_offset=number("weight_offset", weight_offset),
        stepwise=choice("rounding", rounding, get_args(Rounding)) == "stepwise",
        gate_first=choice("gate_position", gate_position, get_args(GatePosition)) == "before",
        dtype=float_dtype(dtype),
        quantization=checked_quantization(format, scale),
        dependent_launch=dependent_launch,
        unrounded_sum=unrounded_sum,
        activation=choice("activation", activation, (None, *ACTIVATIONS)),
    )


def _normalised_axes(ndim: int, options: RowNormOptions) -> Shape:
    rank = ndim - options.batch
    for axis in options.axis:
        if not -rank <= axis < rank:
            raise ValueError(f"axis {axis} is out of range for x, which has {rank} axes")
    axes = sorted({axis % rank + options.batch for axis in options.axis})
    if len(axes) != len(options.axis):
        raise ValueError(f"axis {options.axis} names an axis twice; name each once")
    return tuple(axes)


def _check_parameters(inputs: Specs, axes: Shape, options: RowNormOptions) -> None:
    x = inputs["x"]
    from_right = [axis - x.ndim for axis in axes]
    for name in ("weight", "bias"):
        if name not in inputs:
            continue
        shape = own_shape(inputs[name], options)
        spans = len(shape) >= -from_right[0] and all(shape[a] == x.shape[a] for a in from_right)
        if not (spans and broadcasts(shape, own_shape(x, options))):
            fitting = tuple(x.shape[a] if a in from_right else 1 for a in range(from_right[0], 0))
            raise ValueError(
                f"{name} has shape {shape}; it must broadcast to x's {own_shape(x, options)} "
                f"and span the normalised axes in full, as {fitting} does"
            )


def _shaped_like(x: Spec, options: RowNormOptions, dtype: str) -> Result:
    return Result(x.shape, dtype, None if options.is_trailing(x.ndim) else memory_order(x))


def _statistic_shape(x: Spec, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


class _RowOp(NamedOp):
    options_type = RowNormOptions
    make_options = staticmethod(row_norm_options)

    def independent_axes(self, ndim: int, options: RowNormOptions) -> Shape:
        normalised = _normalised_axes(ndim, options)
        return tuple(axis for axis in range(ndim) if axis not in normalised)

    def axis_order(self, ndim: int, options: RowNormOptions) -> Shape:
        return self.independent_axes(ndim, options) + _normalised_axes(ndim, options)


class _Forward(_RowOp, QuantizingOp):
    name = "row_norm"
    inputs = ("x", "residual", "weight", "bias", "gate", "scale")
    outputs = ("y", "total", "found_scale", "mean", "rstd")
    statistics = ("mean", "rstd")
    overwritable = ("x", "residual", "gate")
    kernel = "row_norm_forward"

    def definition(self, dtypes: Dtypes, options: RowNormOptions) -> Formula:
        return definitions.row_norm(dtypes, options)

    def _results(self, inputs: Specs, options: RowNormOptions, wanted: Names) -> dict[str, Result]:
        x = inputs["x"]
        axes = _normalised_axes(x.ndim, options)
        for name in ("residual", "gate"):
            require_shape(inputs, name, x.shape, options, "as x's is")
        _check_parameters(inputs, axes, options)

        y = _shaped_like(x, options, options.dtype or x.dtype)
        results = self.y_results(y, axes, inputs, options)
        if "residual" in inputs:
            results["total"] = y._replace(dtype=inputs["residual"].dtype)
        if "rstd" in wanted:
            real = arithmetic_dtype(y.dtype, *(spec.dtype for spec in inputs.values()))
            results["rstd"] = Result(_statistic_shape(x, axes), real)
            if options.centered:
                results["mean"] = results["rstd"]
        return results

    def save_for_backward(
        self, inputs: Arrays, results: Arrays, options: RowNormOptions
    ) -> tuple[dict[str, Any], RowNormOptions]:
        saved = {name: inputs[name] for name in ("x", "weight", "bias", "gate") if name in inputs}
        saved.update((name, results[name]) for name in self.statistics if name in results)
        dx_dtype = None
        if "total" in results:
            saved["x"] = results["total"]
            if inputs["x"].dtype != saved["x"].dtype:
                dx_dtype = dtype_name(inputs["x"].dtype)
        return saved, options if options.dtype == dx_dtype else options._replace(dtype=dx_dtype)

    def vjp(
        self,
        run: Run,
        saved: Arrays,
        options: RowNormOptions,
        cotangents: Arrays,
        needed: Collection[str],
    ) -> dict[str, Any]:
        dy, dtotal = cotangents.get("y"), cotangents.get("total")
        addends = [name for name in ("x", "residual") if name in needed]
        if dy is None:
            return {} if dtotal is None else dict.fromkeys(addends, dtotal)
        # x and the residual have equal gradients, so one array serves both if their dtypes match.
        shared = len(addends) == 2 and options.dtype is None
        wanted = gradient_names(set(needed) - {"residual"} if shared else needed, self.inputs)
        inputs = {**saved, "dy": dy}
        if dtotal is not None and addends:
            inputs["dtotal"] = dtotal
        gradients = by_input(run(ROW_NORM_BACKWARD, inputs, options, wanted))
        if shared:
            gradients["residual"] = gradients["x"]
        return gradients


ROW_NORM = _Forward()


class _Backward(_RowOp):
    """If the forward pass had a residual, x here is the stored total, x + residual."""

    name = kernel = "row_norm_backward"
    forward_op = ROW_NORM
    inputs = ("x", "weight", "bias", "gate", "mean", "rstd", "dy", "dtotal")
    outputs = ("dx", "dresidual", "dweight", "dbias", "dgate")
    sums = ("dweight", "dbias")

    def definition(self, dtypes: Dtypes, options: RowNormOptions) -> Formula:
        return definitions.row_norm_backward(dtypes, options)

    def _results(self, inputs: Specs, options: RowNormOptions, wanted: Names) -> dict[str, Result]:
        x = inputs["x"]
        axes = _normalised_axes(x.ndim, options)
        for name in ("gate", "dy", "dtotal"):
            require_shape(inputs, name, x.shape, options, "as x's is")
        for name in ("mean", "rstd"):
            require_shape(inputs, name, _statistic_shape(x, axes), options, "one for each row")
        _check_parameters(inputs, axes, options)

        results = {
            "dx": _shaped_like(x, options, options.dtype or x.dtype),
            "dresidual": _shaped_like(x, options, x.dtype),
        }
        if "gate" in inputs:
            results["dgate"] = _shaped_like(x, options, inputs["gate"].dtype)
        for name in ("weight", "bias"):
            if name in inputs:
                results[f"d{name}"] = Result(inputs[name].shape, inputs[name].dtype)
        return {name: result for name, result in results.items() if name in wanted}


ROW_NORM_BACKWARD = _Backward()
