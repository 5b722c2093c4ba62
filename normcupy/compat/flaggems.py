"""FlagGems' norms and gated activations. Statistics are float32 (float64 for float64).

FlagGems' kernels index flat memory, so an array may have any shape of the right size.
"""

import math
from collections.abc import Sequence
from typing import Any

from normcupy import activations, norms
from normcupy._base.arguments import choice, float_dtype, required_residual, trailing_axes
from normcupy._frameworks.dispatch import call
from normcupy._fuse.function import fuse
from normcupy._ops import (
    GATED_BACKWARD,
    GROUP_NORM,
    GROUP_NORM_BACKWARD,
    ROW_NORM,
    ROW_NORM_BACKWARD,
)
from normcupy._ops.options import Activation
from normcupy.math import gelu, silu

__all__ = [
    "dgeglu",
    "dreglu",
    "dswiglu",
    "fused_add_rms_norm",
    "geglu",
    "gelu_and_mul",
    "group_norm",
    "group_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "reglu",
    "rms_norm",
    "rms_norm_backward",
    "rms_norm_forward",
    "rms_norm_out",
    "silu_and_mul",
    "silu_and_mul_out",
    "skip_layer_norm",
    "swiglu",
]

_Shape = int | Sequence[int]


def _reshaped(name: str, array: Any, shape: tuple[int, ...]) -> Any:
    if math.prod(array.shape) != math.prod(shape):
        raise ValueError(f"{name} has shape {tuple(array.shape)}; it must have the size of {shape}")
    return array.reshape(shape)


def _fitted(array: Any, shape: Sequence[int]) -> Any:
    """Reshapes the array if it has the right size. Otherwise it is left for the op to check."""
    given = getattr(array, "shape", None)
    if given is None or tuple(given) == tuple(shape) or math.prod(given) != math.prod(shape):
        return array
    return array.reshape(tuple(shape))


def _shaped_as(result: Any, argument: Any) -> Any:
    return None if result is None else _fitted(result, argument.shape)


def _wanted(output_mask: Sequence[bool], x: Any, weight: Any, bias: Any) -> tuple[str, ...]:
    if len(output_mask) != 3:
        raise ValueError(f"output_mask is {output_mask!r}; it must have three entries")
    given = zip(("dx", "dweight", "dbias"), output_mask, (x, weight, bias), strict=True)
    return tuple(name for name, asked, array in given if asked and array is not None)


def rms_norm(x: Any, normalized_shape: _Shape, weight: Any, eps: float = 1e-5) -> Any:
    """Differentiable RMSNorm over the last axes."""
    axis = trailing_axes(x.shape, normalized_shape)
    return norms.rms_norm(x, _fitted(weight, x.shape[axis[0] :]), axis=axis, eps=eps)


def rms_norm_out(
    result: Any, x: Any, normalized_shape: _Shape, weight: Any, eps: float = 1e-5
) -> Any:
    """Writes `rms_norm` to `result`, in that array's dtype, and returns it."""
    axis = trailing_axes(x.shape, normalized_shape)
    weight = _fitted(weight, x.shape[axis[0] :])
    return norms.rms_norm(x, weight, axis=axis, eps=eps, dtype=result.dtype, out=result)


def rms_norm_forward(
    x: Any, normalized_shape: _Shape, weight: Any, eps: float = 1e-5
) -> tuple[Any, Any]:
    """Returns `(y, inv_rms)`; `inv_rms` is flat, with one entry a row."""
    axis = trailing_axes(x.shape, normalized_shape)
    weight = _fitted(weight, x.shape[axis[0] :])
    arrays = (x, None, weight, None, None, None)
    y, *_, inv_rms = call(ROW_NORM, arrays, None, ("rstd",), axis=axis, eps=eps)
    return y, inv_rms.reshape(math.prod(inv_rms.shape))


def rms_norm_backward(
    dy: Any, x: Any, inv_rms: Any, normalized_shape: _Shape, weight: Any, eps: float = 1e-5
) -> tuple[Any, Any]:
    """Returns `(dx, dw)`."""
    axis = trailing_axes(x.shape, normalized_shape)
    count = len(axis)
    inv_rms = _reshaped("inv_rms", inv_rms, (*x.shape[:-count], *[1] * count))
    arrays = (
        x,
        _fitted(weight, x.shape[-count:]),
        None,
        None,
        None,
        inv_rms,
        _fitted(dy, x.shape),
        None,
    )
    dx, _, dweight, *_ = call(
        ROW_NORM_BACKWARD, arrays, None, ("dx", "dweight"), axis=axis, eps=eps
    )
    return dx, _shaped_as(dweight, weight)


def fused_add_rms_norm(
    x: Any, residual: Any, normalized_shape: _Shape, weight: Any, eps: float = 1e-5
) -> tuple[Any, Any]:
    """In place: `residual` becomes x + residual, and `x` the norm of that sum before it is rounded.

    Returns `(x, residual)`.
    """
    axis = trailing_axes(x.shape, normalized_shape)
    weight = _fitted(weight, x.shape[axis[0] :])
    arrays = (x, required_residual(residual), weight, None, None, None)
    y, total, *_ = call(ROW_NORM, arrays, (x, residual), (), axis=axis, eps=eps, unrounded_sum=True)
    return y, total


def layer_norm(
    input: Any, normalized_shape: _Shape, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> tuple[Any, Any, Any]:
    """Returns `(y, mean, rstd)`; the last two are flat, with one entry a row."""
    axis = trailing_axes(input.shape, normalized_shape)
    row = input.shape[axis[0] :]
    arrays = (input, None, _fitted(weight, row), _fitted(bias, row), None, None)
    y, *_, mean, rstd = call(
        ROW_NORM, arrays, None, ("mean", "rstd"), axis=axis, eps=eps, centered=True
    )
    rows = math.prod(mean.shape)
    return y, mean.reshape(rows), rstd.reshape(rows)


def layer_norm_backward(
    grad_out: Any,
    input: Any,
    normalized_shape: _Shape,
    mean: Any,
    rstd: Any,
    weight: Any = None,
    bias: Any = None,
    output_mask: Sequence[bool] | None = None,
) -> tuple[Any, Any, Any]:
    """Returns `(dx, dw, db)`, with None where `output_mask` is false or there is no such array."""
    axis = trailing_axes(input.shape, normalized_shape)
    wanted = _wanted((True,) * 3 if output_mask is None else output_mask, input, weight, bias)
    if not wanted:
        return None, None, None
    row, by_row = input.shape[axis[0] :], (*input.shape[: axis[0]], *[1] * len(axis))
    statistics = _reshaped("mean", mean, by_row), _reshaped("rstd", rstd, by_row)
    parameters, dy = (_fitted(weight, row), _fitted(bias, row)), _fitted(grad_out, input.shape)
    arrays = (input, *parameters, None, *statistics, dy, None)
    dx, _, dweight, dbias, _ = call(
        ROW_NORM_BACKWARD, arrays, None, wanted, axis=axis, centered=True
    )
    return dx, _shaped_as(dweight, weight), _shaped_as(dbias, bias)


@fuse
def _norm_of_sum(x: Any, residual: Any, weight: Any, bias: Any, axis: Any, eps: float) -> Any:
    return norms.layer_norm(x + residual, weight, bias, axis=axis, eps=eps).stored_like(x)


def skip_layer_norm(
    x: Any, residual: Any, normalized_shape: _Shape, weight: Any, bias: Any, eps: float = 1e-5
) -> Any:
    """Differentiable LayerNorm of x + residual. The sum is neither rounded nor stored."""
    axis = trailing_axes(x.shape, normalized_shape)
    row, residual = (
        x.shape[axis[0] :],
        _reshaped("residual", required_residual(residual), tuple(x.shape)),
    )
    parameters = (
        None if array is None else _reshaped(name, array, tuple(row))
        for name, array in (("weight", weight), ("bias", bias))
    )
    return _norm_of_sum(x, residual, *parameters, axis, eps)


def _image(input: Any, samples: int, channels: int, positions: int) -> Any:
    shape = tuple(input.shape)
    if (*shape[:2], math.prod(shape[2:])) == (samples, channels, positions):
        return input
    if min(samples, channels, positions) < 0 or math.prod(shape) != samples * channels * positions:
        raise ValueError(
            f"N, C and HxW are {samples}, {channels} and {positions}; they must describe input, "
            f"which has shape {shape}"
        )
    return input.reshape(samples, channels, positions)


def group_norm(
    input: Any, weight: Any, bias: Any, N: int, C: int, HxW: int, group: int, eps: float = 1e-5
) -> tuple[Any, Any, Any]:
    """Returns `(y, mean, rstd)`, the last two of shape (N, group)."""
    arrays = (_image(input, N, C, HxW), _fitted(weight, (C,)), _fitted(bias, (C,)), None)
    y, mean, rstd = call(GROUP_NORM, arrays, None, ("mean", "rstd"), num_groups=group, eps=eps)
    return _shaped_as(y, input), mean, rstd


def group_norm_backward(
    grad_out: Any,
    input: Any,
    mean: Any,
    rstd: Any,
    weight: Any,
    N: int,
    C: int,
    HxW: int,
    group: int,
    output_mask: Sequence[bool],
) -> tuple[Any, Any, Any]:
    """Returns `(dx, dw, db)`, with None where `output_mask` is false, and for dw with no weight."""
    x = _image(input, N, C, HxW)
    # With no activation the bias is never read: any array of its shape and dtype can stand in.
    bias = weight
    if weight is None and any(output_mask[2:3]):
        first = (0, slice(None), *[0] * (x.ndim - 2))
        bias = x[first] if N * HxW else x.sum((0, *range(2, x.ndim)))
    wanted = _wanted(output_mask, input, weight, bias)
    if not wanted:
        return None, None, None
    statistics = _reshaped("mean", mean, (N, group)), _reshaped("rstd", rstd, (N, group))
    parameters = _fitted(weight, (C,)), _fitted(bias, (C,))
    arrays = (x, *parameters, None, *statistics, _fitted(grad_out, x.shape))
    dx, dweight, dbias, _ = call(
        GROUP_NORM_BACKWARD, arrays, None, wanted, num_groups=group, eps=0.0
    )
    return _shaped_as(dx, input), _shaped_as(dweight, weight), _shaped_as(dbias, bias)


def _refuse(quantizer: Any) -> None:
    if quantizer is not None:
        raise ValueError(
            "quantizer must be None; for FP8 use quantize= of normcupy's own functions"
        )


def _gated_backward(
    activation: Activation, grad_output: Any, input_tensor: Any, quantizer: Any
) -> Any:
    _refuse(quantizer)
    shape = tuple(input_tensor.shape)
    arrays = (
        input_tensor,
        None,
        _fitted(grad_output, (*shape[:-1], *(n // 2 for n in shape[-1:]))),
    )
    return call(GATED_BACKWARD, arrays, None, ("dx",), activation=activation)[0]


def geglu(input_tensor: Any, quantizer: None = None) -> Any:
    """GeGLU in its tanh form; the first half is activated."""
    _refuse(quantizer)
    return activations.geglu(input_tensor)


def swiglu(input_tensor: Any, quantizer: None = None) -> Any:
    """SwiGLU; the first half is activated."""
    _refuse(quantizer)
    return activations.swiglu(input_tensor)


def dgeglu(grad_output: Any, input_tensor: Any, quantizer: None = None) -> Any:
    """The packed gradient of `geglu`."""
    return _gated_backward("gelu_tanh", grad_output, input_tensor, quantizer)


def dswiglu(grad_output: Any, input_tensor: Any, quantizer: None = None) -> Any:
    """The packed gradient of `swiglu`."""
    return _gated_backward("silu", grad_output, input_tensor, quantizer)


def reglu(input_tensor: Any, quantizer: None = None) -> Any:
    """ReGLU; the first half is activated."""
    _refuse(quantizer)
    return activations.reglu(input_tensor)


def dreglu(grad_output: Any, input_tensor: Any, quantizer: None = None) -> Any:
    """The packed gradient of `reglu`."""
    return _gated_backward("relu", grad_output, input_tensor, quantizer)


@fuse
def _and_mul(gate: Any, up: Any, approximate: str | None, dtype: Any = None) -> Any:
    """Computes act(gate) * up as a formula, since FlagGems broadcasts them and promotes dtypes."""
    y = (silu(gate) if approximate is None else gelu(gate, approximate)) * up
    return y.astype(dtype or y.dtype)


def silu_and_mul(A: Any, B: Any) -> Any:
    """Returns silu(A) * B, which is differentiable."""
    return _and_mul(A, B, None)


def silu_and_mul_out(A: Any, B: Any, out: Any) -> Any:
    """Writes `silu_and_mul` to `out`, in that array's dtype, and returns it."""
    return _and_mul(A, B, None, float_dtype(out.dtype), out=out)


def gelu_and_mul(x: Any, y: Any, approximate: str = "none") -> Any:
    """Returns gelu(x) * y, differentiably. The GELU is exact unless `approximate` is "tanh"."""
    return _and_mul(x, y, choice("approximate", approximate, ("none", "tanh")))
