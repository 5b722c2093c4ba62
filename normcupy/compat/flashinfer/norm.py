"""FlashInfer's norms, over the last axis."""

from typing import Any

from normcupy._arguments import choice, required_residual
from normcupy._dtypes import dtype_name
from normcupy._frameworks.dispatch import call
from normcupy._ops import ROW_NORM
from normcupy._quantizing import call_quantized
from normcupy.formats import FP8
from normcupy.norms import layer_norm

__all__ = [
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "rmsnorm",
    "rmsnorm_quant",
]

_BACKENDS = ("auto", "specialized", "cuda", "cute-dsl")


def _rms(
    input: Any,
    weight: Any,
    eps: float,
    out: Any,
    enable_pdl: bool | None,
    residual: Any = None,
    weight_offset: float = 0.0,
    quantize: FP8 | None = None,
) -> Any:
    """The residual, if there is one, becomes the sum, which is normalised before it is rounded."""
    run = call if quantize is None else call_quantized
    return run(
        ROW_NORM,
        (input, residual, weight, None, None, quantize),
        None if out is None else (out, residual),
        (),
        eps=eps,
        weight_offset=weight_offset,
        dependent_launch=enable_pdl is None or bool(enable_pdl),
        unrounded_sum=residual is not None,
    )[0]


def _as_float32(scale: Any, input: Any) -> Any:
    """FlashInfer takes a scale of any dtype, and moves it to the input's device."""
    if type(scale) in (float, int):  # Dynamo cannot trace hasattr on a symbolic number
        return scale
    if hasattr(scale, "__torch_function__"):
        return scale.float().to(input.device) if hasattr(input, "is_cuda") else scale.float()
    if hasattr(scale, "astype") and scale.dtype != "float32":
        return scale.astype("float32")
    return scale


def _fp8_of(out: Any, input: Any, scale: Any) -> FP8:
    for name, argument in (("out", out), ("scale", scale)):
        if argument is None:
            raise TypeError(f"{name} is None; it is required")
    is_e5m2 = hasattr(out, "dtype") and dtype_name(out.dtype) == "float8_e5m2"
    return FP8("e5m2" if is_e5m2 else "e4m3", _as_float32(scale, input))


def rmsnorm(
    input: Any,
    weight: Any,
    eps: float = 1e-6,
    out: Any = None,
    enable_pdl: bool | None = None,
    *,
    backend: str = "auto",
) -> Any:
    """Returns RMSNorm(input) * weight. Every `backend` runs the same kernel."""
    choice("backend", backend, _BACKENDS)
    return _rms(input, weight, eps, out, enable_pdl)


def gemma_rmsnorm(
    input: Any, weight: Any, eps: float = 1e-6, out: Any = None, enable_pdl: bool | None = None
) -> Any:
    """Returns RMSNorm(input) * (1 + weight)."""
    return _rms(input, weight, eps, out, enable_pdl, weight_offset=1.0)


def fused_add_rmsnorm(
    input: Any, residual: Any, weight: Any, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """In place: `residual` becomes input + residual, and `input` the norm of that."""
    _rms(input, weight, eps, input, enable_pdl, residual=required_residual(residual))


def gemma_fused_add_rmsnorm(
    input: Any, residual: Any, weight: Any, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """`fused_add_rmsnorm` with 1 + weight."""
    _rms(
        input,
        weight,
        eps,
        input,
        enable_pdl,
        residual=required_residual(residual),
        weight_offset=1.0,
    )


def layernorm(input: Any, gemma: Any, beta: Any, eps: float = 1e-6) -> Any:
    """Returns LayerNorm(input) * gemma + beta."""
    return layer_norm(input, gemma, beta, eps=eps)


def rmsnorm_quant(
    out: Any, input: Any, weight: Any, scale: Any, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """Writes `rmsnorm(input) / scale` to `out`, in its FP8 dtype (e4m3 if that is uint8)."""
    _rms(input, weight, eps, out, enable_pdl, quantize=_fp8_of(out, input, scale))


def fused_add_rmsnorm_quant(
    out: Any,
    input: Any,
    residual: Any,
    weight: Any,
    scale: Any,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`residual` becomes input + residual, and `out` gets `rmsnorm_quant` of that."""
    fp8 = _fp8_of(out, input, scale)
    _rms(input, weight, eps, out, enable_pdl, residual=required_residual(residual), quantize=fp8)
