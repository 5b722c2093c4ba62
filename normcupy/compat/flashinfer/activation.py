"""FlashInfer's gated activations. The first half of the last axis is activated."""

from typing import Any

from normcupy._base.layout import tile_counts
from normcupy._frameworks.dispatch import call
from normcupy._ops import GATED
from normcupy._ops.options import Activation
from normcupy._quantizing import call_quantized
from normcupy.compat.flashinfer._arrays import check_array, permuted, require, uses_pdl, viewed_as
from normcupy.formats import NVFP4

__all__ = [
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "silu_and_mul",
    "silu_and_mul_scaled_nvfp4_experts_quantize",
]


def _and_mul(activation: Activation, input: Any, out: Any, enable_pdl: bool | None) -> Any:
    outs = None if out is None else (out,)
    pdl = uses_pdl(enable_pdl)
    return call(GATED, (input, None, None), outs, (), activation, dependent_launch=pdl)[0]


def silu_and_mul(input: Any, out: Any = None, enable_pdl: bool | None = None) -> Any:
    """SwiGLU."""
    return _and_mul("silu", input, out, enable_pdl)


def gelu_tanh_and_mul(input: Any, out: Any = None, enable_pdl: bool | None = None) -> Any:
    """GeGLU in its tanh form."""
    return _and_mul("gelu_tanh", input, out, enable_pdl)


def gelu_and_mul(input: Any, out: Any = None, enable_pdl: bool | None = None) -> Any:
    """GeGLU in its exact form."""
    return _and_mul("gelu", input, out, enable_pdl)


def silu_and_mul_scaled_nvfp4_experts_quantize(
    a: Any, mask: Any, a_global_sf: Any, nvfp4_4over6: None = None
) -> tuple[Any, Any]:
    """SwiGLU of (experts, rows, 2 * columns) in NVFP4, with a global scale for each expert.

    The values are uint8 (rows, columns / 2, experts), and the swizzled scales are
    (32, 4, row tiles, 4, column tiles, experts). `mask` is not read: the rows past it, whose
    results FlashInfer leaves unspecified, are computed too.
    """
    if nvfp4_4over6 is not None:
        raise ValueError("nvfp4_4over6 must be None; normcupy has no search among scales")
    if a.ndim != 3:
        raise ValueError(f"a has shape {tuple(a.shape)}; it must have three axes")
    experts, rows, packed = a.shape
    require(a_global_sf=a_global_sf)
    check_array("a_global_sf", a_global_sf, (experts,), "float32")
    arrays = a, None, NVFP4(a_global_sf, swizzle=True)
    values, scale = call_quantized(GATED, arrays, None, (), "silu", batch=1)[0]
    tiles = tile_counts(rows, packed // 32)
    scale = permuted(scale.reshape(experts, *tiles, 32, 4, 4), 3, 4, 1, 5, 2, 0)
    return permuted(viewed_as(values, "uint8"), 1, 2, 0), scale
