"""GroupNorm, with the bias before it and the activation after it as options."""

from collections.abc import Collection
from functools import partial
from typing import Any

from normcupy._base.arguments import choice, float_dtype, integer, number
from normcupy._base.dtypes import arithmetic_dtype
from normcupy._base.layout import Result, Shape, memory_order
from normcupy._formula.activations import ACTIVATIONS
from normcupy._formula.formula import Formula
from normcupy._ops import definitions
from normcupy._ops.backends import Planning, Views
from normcupy._ops.base import Arrays, Dtypes, Names, Run, Specs, by_input, gradient_names
from normcupy._ops.named import NamedOp
from normcupy._ops.options import Activation, GroupNormOptions
from normcupy._ops.shapes import own_shape, require_shape
from normcupy.kernels.group_norm import _plan as kernels

_PARAMETERS = ("weight", "bias", "pre_bias")


def group_norm_options(
    num_groups: int,
    eps: float = 1e-5,
    activation: Activation | None = None,
    channel_axis: int = 1,
    dtype: Any = None,
) -> GroupNormOptions:
    """Checks a caller's options."""
    if integer("channel_axis", channel_axis) not in (0, 1, -1):
        raise ValueError(f"channel_axis is {channel_axis}; use 1 or -1, or 0 for one sample")
    return GroupNormOptions(
        groups=integer("num_groups", num_groups, minimum=1),
        eps=number("eps", eps, minimum=0),
        activation=choice("activation", activation, (None, *ACTIVATIONS)),
        channel_axis=int(channel_axis),
        dtype=float_dtype(dtype),
    )


def _channel_axis(ndim: int, options: GroupNormOptions) -> int:
    return ndim - 1 if options.channel_axis == -1 else options.sample_axes


def _check(inputs: Specs, options: GroupNormOptions) -> None:
    shape = own_shape(inputs["x"], options)
    has_samples = options.channel_axis != 0
    if len(shape) < 1 + has_samples:
        needed = "a sample and a channel axis" if has_samples else "a channel axis"
        raise ValueError(f"x has shape {shape}; group_norm needs {needed}")
    samples, channels = shape[0], shape[options.channel_axis]
    if channels % options.groups:
        raise ValueError(
            f"num_groups is {options.groups}; it must divide x's {channels} channels "
            f"(axis {options.channel_axis} of {shape})"
        )
    for name in _PARAMETERS:
        if name not in inputs:
            continue
        given = own_shape(inputs[name], options)
        # The rank is tested first: comparing a symbolic batch size with C would add a guard.
        by_sample = has_samples and len(given) == 2 and (given[0] == samples or given[0] == 1)
        if not (len(given) == 1 or by_sample) or given[-1] != channels:
            other = f", or {(samples, channels)}, one for each sample and channel"
            raise ValueError(
                f"{name} has shape {given}; it must be {(channels,)}, one for each channel"
                f"{other if has_samples else ''}"
            )


def _shaped_like_x(inputs: Specs, dtype: str) -> Result:
    return Result(inputs["x"].shape, dtype, memory_order(inputs["x"]))


def _statistic_shape(inputs: Specs, options: GroupNormOptions) -> Shape:
    return (*inputs["x"].shape[: options.sample_axes], options.groups)


class _GroupOp(NamedOp):
    options_type = GroupNormOptions
    make_options = staticmethod(group_norm_options)

    def independent_axes(self, ndim: int, options: GroupNormOptions) -> Shape:
        return tuple(range(options.sample_axes))

    def axis_order(self, ndim: int, options: GroupNormOptions) -> Shape:
        front = (*range(options.sample_axes), _channel_axis(ndim, options))
        return (*front, *(axis for axis in range(ndim) if axis not in front))

    def placement(self, name: str, ndim: int, x_ndim: int, options: GroupNormOptions) -> Shape:
        if name in ("x", "y", "dy", "dx"):
            return tuple(range(x_ndim))
        return (*range(ndim - 1), _channel_axis(x_ndim, options))

    def _formula_arrays(
        self, inputs: Arrays, options: GroupNormOptions
    ) -> tuple[dict[str, Any], Shape]:
        """The channel axis is split into groups and their channels. A row is one sample's group."""
        ndim, groups = inputs["x"].ndim, options.groups
        axis = _channel_axis(ndim, options)
        arrays = {
            name: a.reshape(*a.shape[:axis], groups, a.shape[axis] // groups, *a.shape[axis + 1 :])
            for name, a in self._aligned(inputs, options).items()
        }
        row = self.axis_order(ndim, options)[options.sample_axes :]
        return arrays, tuple(each + (each >= axis) for each in row)

    def _planning(self, views: Views, options: GroupNormOptions) -> Planning:
        planner = partial(
            kernels.plan,
            sample_axes=options.batch + 1,
            groups=options.groups,
            eps=options.eps,
            activation=options.activation,
        )
        return self.arranged(views, options), planner, options.sample_axes

    def arranged(self, arrays: Arrays, options: GroupNormOptions) -> dict[str, Any]:
        """The planner takes a sample axis, so a lone sample gets one."""
        arranged, ndim = super().arranged(arrays, options), arrays["x"].ndim
        if options.channel_axis != 0:
            return arranged
        order = (*range(options.batch), ndim, *range(options.batch, ndim))
        return {name: array[..., None].transpose(order) for name, array in arranged.items()}


class _Forward(_GroupOp):
    name = "group_norm"
    inputs = ("x", *_PARAMETERS)
    outputs = ("y", "mean", "rstd")
    statistics = ("mean", "rstd")
    overwritable = ("x",)

    def definition(self, dtypes: Dtypes, options: GroupNormOptions) -> Formula:
        return definitions.group_norm(dtypes, options)

    def _results(
        self, inputs: Specs, options: GroupNormOptions, wanted: Names
    ) -> dict[str, Result]:
        _check(inputs, options)
        y = _shaped_like_x(inputs, options.dtype or inputs["x"].dtype)
        if "rstd" not in wanted:
            return {"y": y}
        real = arithmetic_dtype(y.dtype, *(spec.dtype for spec in inputs.values()))
        statistic = Result(_statistic_shape(inputs, options), real)
        return {"y": y, "mean": statistic, "rstd": statistic}

    def save_for_backward(
        self, inputs: Arrays, results: Arrays, options: GroupNormOptions
    ) -> tuple[dict[str, Any], GroupNormOptions]:
        return {**inputs, "mean": results["mean"], "rstd": results["rstd"]}, options

    def vjp(
        self,
        run: Run,
        saved: Arrays,
        options: GroupNormOptions,
        cotangents: Arrays,
        needed: Collection[str],
    ) -> dict[str, Any]:
        if cotangents.get("y") is None:
            return {}
        inputs = {**saved, "dy": cotangents["y"]}
        wanted = gradient_names(needed, self.inputs)
        return by_input(run(GROUP_NORM_BACKWARD, inputs, options, wanted))


GROUP_NORM = _Forward()


class _Backward(_GroupOp):
    name = "group_norm_backward"
    forward_op = GROUP_NORM
    inputs = ("x", *_PARAMETERS, "mean", "rstd", "dy")
    outputs = ("dx", "dweight", "dbias", "dpre_bias")
    sums = ("dweight", "dbias", "dpre_bias")

    def _results(
        self, inputs: Specs, options: GroupNormOptions, wanted: Names
    ) -> dict[str, Result]:
        _check(inputs, options)
        require_shape(inputs, "dy", inputs["x"].shape, options, "as x's is")
        for name in ("mean", "rstd"):
            shape = _statistic_shape(inputs, options)
            require_shape(inputs, name, shape, options, "one for each sample and group")
        results = {"dx": _shaped_like_x(inputs, inputs["x"].dtype)}
        for name in _PARAMETERS:
            if name in inputs:
                results[f"d{name}"] = Result(inputs[name].shape, inputs[name].dtype)
        return {name: result for name, result in results.items() if name in wanted}


GROUP_NORM_BACKWARD = _Backward()
