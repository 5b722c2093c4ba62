"""FlagGems' norms and gated activations. Statistics are float32 (float64 for float64)."""

import math
from collections.abc import Sequence
from typing import Any

from normcupy import activations, norms
from normcupy._frameworks.dispatch import call
from normcupy._ops import (
    GATED_BACKWARD,
    GROUP_NORM,
    GROUP_NORM_BACKWARD,
    ROW_NORM,
    ROW_NORM_BACKWARD,
)
from normcupy._options import trailing_axes

__all__ = [
    "dgeglu",
    "dswiglu",
    "fused_add_rms_norm",
    "geglu",
    "group_norm",
    "group_norm_backward",
    "rms_norm",
    "rms_norm_backward",
    "rms_norm_forward",
    "swiglu",
]

_Shape = int | Sequence[int]


def _rms_arguments(x: Any, normalized_shape: _Shape, eps: float) -> tuple[Any, ...]:
    return False, trailing_axes(x.shape, normalized_shape), eps, 0.0, "once", "after", None


def _reshaped(name: str, array: Any, shape: tuple[int, ...]) -> Any:
    if math.prod(array.shape) != math.prod(shape):
        raise ValueError(f"{name} has shape {tuple(array.shape)}; it must have the size of {shape}")
    return array.reshape(shape)


def rms_norm(x: Any, normalized_shape: _Shape, weight: Any, eps: float = 1e-5) -> Any:
    """Differentiable RMSNorm over the last axes."""
    return norms.rms_norm(x, weight, axis=trailing_axes(x.shape, normalized_shape), eps=eps)


def rms_norm_forward(
    x: Any, normalized_shape: _Shape, weight: Any, eps: float = 1e-5
) -> tuple[Any, Any]:
    """Returns `(y, inv_rms)`; `inv_rms` is flat, with one entry a row."""
    arguments = _rms_arguments(x, normalized_shape, eps)
    y, *_, inv_rms = call(ROW_NORM, (x, None, weight, None, None, None), arguments, None, ("rstd",))
    return y, inv_rms.reshape(math.prod(inv_rms.shape))


def rms_norm_backward(
    dy: Any, x: Any, inv_rms: Any, normalized_shape: _Shape, weight: Any, eps: float = 1e-5
) -> tuple[Any, Any]:
    """Returns `(dx, dw)`."""
    arguments = _rms_arguments(x, normalized_shape, eps)
    count = len(arguments[1])
    inv_rms = _reshaped("inv_rms", inv_rms, (*x.shape[:-count], *[1] * count))
    arrays = (x, weight, None, None, None, inv_rms, dy, None)
    dx, _, dweight, *_ = call(ROW_NORM_BACKWARD, arrays, arguments, None, ("dx", "dweight"))
    return dx, dweight


def fused_add_rms_norm(
    x: Any, residual: Any, normalized_shape: _Shape, weight: Any, eps: float = 1e-5
) -> tuple[Any, Any]:
    """In place: `residual` becomes x + residual and `x` its norm. Returns `(x, residual)`."""
    axis = trailing_axes(x.shape, normalized_shape)
    return norms.add_rms_norm(x, residual, weight, axis=axis, eps=eps, out=x, residual_out=residual)


def _check_image(input: Any, samples: int, channels: int, positions: int) -> None:
    shape = tuple(input.shape)
    if (*shape[:2], math.prod(shape[2:])) != (samples, channels, positions):
        raise ValueError(
            f"N, C and HxW are {samples}, {channels} and {positions}; they must describe input, "
            f"which has shape {shape}"
        )


def group_norm(
    input: Any, weight: Any, bias: Any, N: int, C: int, HxW: int, group: int, eps: float = 1e-5
) -> tuple[Any, Any, Any]:
    """Returns `(y, mean, rstd)`, the last two of shape (N, group)."""
    _check_image(input, N, C, HxW)
    arguments = (group, eps, None, 1, None)
    y, mean, rstd = call(GROUP_NORM, (input, weight, bias, None), arguments, None, ("mean", "rstd"))
    return y, mean, rstd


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
    _check_image(input, N, C, HxW)
    if len(output_mask) != 3:
        raise ValueError(f"output_mask is {output_mask!r}; it must have three entries")
    # With no activation the bias is never read: any array of its shape and dtype can stand in.
    bias = weight
    if weight is None and output_mask[2]:
        first = (0, slice(None), *[0] * (input.ndim - 2))
        bias = input[first] if N * HxW else input.sum((0, *range(2, input.ndim)))
    given = zip(("dx", "dweight", "dbias"), output_mask, (input, weight, bias), strict=True)
    wanted = tuple(name for name, asked, array in given if asked and array is not None)
    if not wanted:
        return None, None, None
    statistics = _reshaped("mean", mean, (N, group)), _reshaped("rstd", rstd, (N, group))
    arrays = (input, weight, bias, None, *statistics, grad_out)
    dx, dweight, dbias, _ = call(
        GROUP_NORM_BACKWARD, arrays, (group, 0.0, None, 1, None), None, wanted
    )
    return dx, dweight, dbias


def _refuse(quantizer: Any) -> None:
    if quantizer is not None:
        raise ValueError(
            "quantizer must be None; for FP8 use quantize= of normcupy's own functions"
        )


def _gated_backward(activation: str, grad_output: Any, input_tensor: Any, quantizer: Any) -> Any:
    _refuse(quantizer)
    arrays = (input_tensor, None, grad_output)
    return call(GATED_BACKWARD, arrays, (activation, "gate_up"), None, ("dx",))[0]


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
