"""RMSNorm, LayerNorm and GroupNorm, for any framework's arrays."""

from typing import Any, Literal

from normcupy import _fp8
from normcupy._fp8 import FP8
from normcupy._frameworks.dispatch import call
from normcupy._ops import GROUP_NORM, ROW_NORM

__all__ = ["add_layer_norm", "add_rms_norm", "group_norm", "layer_norm", "rms_norm"]

_Axis = int | tuple[int, ...]
_Rounding = Literal["once", "stepwise"]
_GatePosition = Literal["after", "before"]


def _row_norm(
    arrays: tuple[Any, ...], arguments: tuple[Any, ...], quantize: Any, out: Any, residual_out: Any
) -> tuple[Any, Any]:
    outs = None if out is None and residual_out is None else (out, residual_out)
    if quantize is None:
        results = call(ROW_NORM, (*arrays, None), arguments, outs)
        return results[0], results[1]
    scale, fp8 = _fp8.split(quantize)
    values, total, found_scale, *_ = call(ROW_NORM, (*arrays, scale), arguments + fp8, outs)
    return (values, found_scale if scale is None else scale), total


def _required(residual: Any) -> Any:
    if residual is None:
        raise TypeError("residual is None; pass an array, or call the norm without the add")
    return residual


def rms_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: _Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    rounding: _Rounding = "once",
    gate: Any = None,
    gate_position: _GatePosition = "after",
    quantize: FP8 | None = None,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """x / sqrt(mean(x²) + eps) * (weight + weight_offset) + bias.

    Args:
        x: A float array of any framework. The result is of the same kind, on the same device.
        weight: Broadcasts against x from the right and spans the normalised axes in full.
        bias: Likewise.
        axis: The axis or axes to normalise over.
        eps: Added to the mean square.
        weight_offset: Added to the weight, if there is one, in float32. Gemma's norm uses 1.
        rounding: "once" rounds only the result. "stepwise" also rounds the normalised value and
            after each of weight, bias and gate, as eager Llama does.
        gate: An array z of x's shape.
        gate_position: "after" gives norm(x) * silu(z); "before" gives norm(x * silu(z)).
        quantize: Makes the result the pair `(values, scale)`; see `FP8`.
        dtype: The result's dtype, if not x's.
        out: Receives the result. It may be x or gate. Not allowed under differentiation.
    """
    arguments = (False, axis, eps, weight_offset, rounding, gate_position, dtype)
    if quantize is None and out is None:
        return call(ROW_NORM, (x, None, weight, bias, gate, None), arguments)[0]
    return _row_norm((x, None, weight, bias, gate), arguments, quantize, out, None)[0]


def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: _Axis = -1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    rounding: _Rounding = "once",
    gate: Any = None,
    gate_position: _GatePosition = "after",
    quantize: FP8 | None = None,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """`rms_norm` of x - mean(x), with the same arguments. The variance is the biased one."""
    arguments = (True, axis, eps, weight_offset, rounding, gate_position, dtype)
    if quantize is None and out is None:
        return call(ROW_NORM, (x, None, weight, bias, gate, None), arguments)[0]
    return _row_norm((x, None, weight, bias, gate), arguments, quantize, out, None)[0]


def add_rms_norm(
    x: Any,
    residual: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: _Axis = -1,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    rounding: _Rounding = "once",
    gate: Any = None,
    gate_position: _GatePosition = "after",
    quantize: FP8 | None = None,
    dtype: Any = None,
    out: Any = None,
    residual_out: Any = None,
) -> tuple[Any, Any]:
    """`(rms_norm(total), total)`, where total is x + residual rounded to the residual's dtype.

    `residual_out` receives the total, so `out=x, residual_out=residual` works in place. The other
    arguments are `rms_norm`'s.
    """
    arrays = (x, _required(residual), weight, bias, gate)
    arguments = (False, axis, eps, weight_offset, rounding, gate_position, dtype)
    return _row_norm(arrays, arguments, quantize, out, residual_out)


def add_layer_norm(
    x: Any,
    residual: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: _Axis = -1,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    rounding: _Rounding = "once",
    gate: Any = None,
    gate_position: _GatePosition = "after",
    quantize: FP8 | None = None,
    dtype: Any = None,
    out: Any = None,
    residual_out: Any = None,
) -> tuple[Any, Any]:
    """`(layer_norm(total), total)`; see `add_rms_norm`."""
    arrays = (x, _required(residual), weight, bias, gate)
    arguments = (True, axis, eps, weight_offset, rounding, gate_position, dtype)
    return _row_norm(arrays, arguments, quantize, out, residual_out)


def group_norm(
    x: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    activation: Literal["silu", "relu", "gelu", "gelu_tanh"] | None = None,
    channel_axis: int = 1,
    pre_bias: Any = None,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """Normalises each sample's groups of channels over all positions, then scales and activates.

    Args:
        x: (N, C, ...) or, with `channel_axis=-1`, (N, ..., C). The result keeps its memory layout.
        num_groups: It must divide C.
        weight: (C,), or (N, C) for one a sample.
        bias: Likewise.
        eps: Added to the variance.
        activation: Applied last.
        channel_axis: 1 or -1.
        pre_bias: (N, C) or (C,), added to x before the statistics are taken.
        dtype: The result's dtype, if not x's.
        out: Receives the result. It may be x. Not allowed under differentiation.
    """
    arguments = (num_groups, eps, activation, channel_axis, dtype)
    outs = None if out is None else (out,)
    return call(GROUP_NORM, (x, weight, bias, pre_bias), arguments, outs)[0]
