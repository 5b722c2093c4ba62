"""Each forward op's formula in torch's own functions, as far as its ONNX exporters know them."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from normcupy._base.dtypes import LARGEST_VALUE, VALUE_DTYPES
from normcupy._base.layout import Result
from normcupy._base.quantization import Quantization
from normcupy._frameworks.torch import decomposed
from normcupy._ops.base import Arrays, Op


class _OnnxLibrary(decomposed.TorchLibrary):
    """Nothing differentiates an exported graph, so this library may use the fused norms."""

    def normal_cdf(self, x: Tensor) -> Tensor:
        return (torch.erf(x * math.sqrt(0.5)) + 1) * 0.5  # ONNX has no erfc

    def rounded(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype)).to(x.dtype)

    def normalize(self, x: Tensor, eps: float, centered: bool) -> Tensor:
        if not centered and torch.jit.is_tracing():  # type: ignore[attr-defined]
            # The TorchScript exporter has no RMSNorm.
            return x * (self.row_mean(x * x) + eps).rsqrt()
        axes, last = sorted(self.axes), list(range(x.ndim - len(self.axes), x.ndim))
        x = x if axes == last else x.movedim(axes, last)
        shape = [int(n) if torch.is_tensor(n) else n for n in x.shape[last[0] :]]
        y = (functional.layer_norm if centered else functional.rms_norm)(x, shape, eps=eps)
        return y if axes == last else y.movedim(last, axes)


def _quantized(y: Tensor, axes: list[int], inputs: Arrays, how: Quantization) -> Arrays:
    if how.scales != "float32":
        raise TypeError("MXFP8 and NVFP4 results cannot be exported to ONNX; use FP8 or INT8")
    y, largest, block, is_int8 = (
        y.float(),
        LARGEST_VALUE[how.values],
        how.block,
        how.values == "int8",
    )
    if "scale" in inputs:
        scale = inputs["scale"].float()
    elif how.number is not None:
        scale = y.new_full((), how.number)
    else:
        sizes = torch.where(y.isnan(), 0, y.abs())
        if block:
            peak = sizes.unflatten(axes[-1], (-1, block)).amax(axes[-1] + 1)
        else:
            peak = sizes.amax(axes, keepdim=True)
        scale = (peak / largest).clamp(min=torch.finfo(y.dtype).tiny)
        if how.power_of_two:  # the logarithm is not exact, so it only finds the nearest power
            nearest = 2 ** scale.log2().round()
            scale = torch.where(nearest < scale, 2 * nearest, nearest)
        scale = torch.where(peak == 0, 1, scale)
        if is_int8:
            scale = torch.where(y.isnan().float().amax(axes, keepdim=True) > 0, math.nan, scale)
    most = torch.finfo(y.dtype).max  # an infinite factor would turn zeros to NaN
    inverse, along = (1 / scale).clamp(-most, most), axes[-1] - y.ndim
    if block and scale.ndim >= -along and scale.shape[along] != 1:
        inverse = inverse.repeat_interleave(block, scale.ndim + along)
    scaled = y * inverse
    values = scaled.clamp(-largest, largest)
    if is_int8:
        for_nan = 0 if how.finds_scales("scale" in inputs) else -128
        values = torch.where(scaled.isnan(), for_nan, values.round())
    return {"y": values.to(getattr(torch, VALUE_DTYPES[how.values])), "found_scale": scale}


def is_exporting() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def takes(op: Op) -> bool:
    return is_exporting() and not op.forward_op


def call(op: Op, inputs: Arrays, options: Any, results: Mapping[str, Result]) -> dict[str, Tensor]:
    """Gives the op's results, with their dtypes and layouts."""
    wide, dtypes, real = decomposed.widened(inputs, results, op.arithmetic((), options))
    x = wide["x"]
    with torch.autocast(x.device.type, enabled=False):
        wanted = [name for name in results if name not in op.statistics]
        found = op.decomposed(wide, dtypes, options, _OnnxLibrary(real), wanted)
        if how := getattr(options, "quantization", None):
            independent = op.independent_axes(x.ndim, options)
            row = [axis for axis in range(x.ndim) if axis not in independent]
            found |= _quantized(found["y"], row, wide, how)
    # Only a backward pass reads the statistics, and ONNX has none.
    return {
        name: x.new_full(result.shape, torch.nan)
        if name in op.statistics
        else decomposed.stored(found[name], result)
        for name, result in results.items()
    }
