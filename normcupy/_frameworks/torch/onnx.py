"""Each forward op in torch's own functions, which its ONNX exporters know."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from normcupy._dtypes import FP8_DTYPES, FP8_LARGEST, arithmetic_dtype, dtype_name, narrower
from normcupy._layout import Result
from normcupy._ops.base import Arrays, Op
from normcupy._options import GatedOptions, GroupNormOptions, RowNormOptions, unpack

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def _rounded(values: Tensor, dtype: str) -> Tensor:
    return values.to(getattr(torch, dtype)).to(values.dtype)


def _row_norm(inputs: Arrays, dtypes: Mapping[str, str], options: RowNormOptions) -> Arrays:
    total, weight, bias, gate = map(inputs.get, ("x", "weight", "bias", "gate"))
    assert total is not None
    total_dtype, y_dtype = dtypes.get("residual", dtypes["x"]), options.dtype or dtypes["x"]

    def step(values: Tensor, dtype: str = y_dtype) -> Tensor:
        return _rounded(values, dtype) if options.stepwise else values

    if "residual" in inputs:
        total = _rounded(total + inputs["residual"], total_dtype)
    if weight is not None and options.weight_offset:
        weight = weight + options.weight_offset
    y = total * functional.silu(gate) if gate is not None and options.gate_first else total

    axes = sorted(axis % y.ndim for axis in options.axis)
    last = list(range(y.ndim - len(axes), y.ndim))
    y = y if axes == last else y.movedim(axes, last)
    shape = [int(n) if torch.is_tensor(n) else n for n in y.shape[last[0] :]]
    # ONNX's norms take parameters that have just the row's axes.
    inside = axes == last and not options.stepwise
    inside &= all(each is None or each.ndim == len(axes) for each in (weight, bias))
    own_weight, own_bias = (weight, bias) if inside else (None, None)
    if options.centered:
        y = functional.layer_norm(y, shape, own_weight, own_bias, options.eps)
    elif torch.jit.is_tracing():  # type: ignore[attr-defined]
        # The TorchScript exporter has no RMSNorm.
        y, inside = y * (y.square().mean(last, keepdim=True) + options.eps).rsqrt(), False
    else:
        y = functional.rms_norm(y, shape, own_weight, options.eps)
    y = step(y if axes == last else y.movedim(last, axes), narrower(total_dtype, y_dtype))

    if weight is not None and not inside:
        y = step(y * weight)
    if bias is not None and not (inside and options.centered):
        y = step(y + bias)
    if gate is not None and not options.gate_first:
        y = step(y * functional.silu(gate))
    return {"total": total, **_quantized(y, axes, inputs, options)}


def _group_norm(inputs: Arrays, dtypes: Mapping[str, str], options: GroupNormOptions) -> Arrays:
    last = inputs["x"].ndim - 1

    def per_channel(name: str) -> Tensor:
        return inputs[name][(..., *[None] * (last - 1))]

    y = inputs["x"] if options.channel_axis == 1 else inputs["x"].permute(0, last, *range(1, last))
    if "pre_bias" in inputs:
        y = y + per_channel("pre_bias")
    weight, bias = inputs.get("weight"), inputs.get("bias")
    inside = all(each is None or each.ndim == 1 for each in (weight, bias))
    own_weight, own_bias = (weight, bias) if inside else (None, None)
    y = torch.group_norm(y, options.groups, own_weight, own_bias, options.eps)
    if weight is not None and not inside:
        y = y * per_channel("weight")
    if bias is not None and not inside:
        y = y + per_channel("bias")
    y = _ACTIVATIONS[options.activation](y)
    return {"y": y if options.channel_axis == 1 else y.permute(0, *range(2, last + 1), 1)}


def _gated(inputs: Arrays, dtypes: Mapping[str, str], options: GatedOptions) -> Arrays:
    x = inputs["x"]
    gate, up = (x, inputs["up"]) if "up" in inputs else unpack(x, options.packing)
    if options.limit is not None:
        gate, up = gate.clamp(max=options.limit), up.clamp(-options.limit, options.limit)
    if options.alpha == 1:
        gate = _ACTIVATIONS[options.activation](gate)
    else:  # only SiLU takes one
        gate = gate * (options.alpha * gate).sigmoid()
    y = gate * (up + options.up_offset if options.up_offset else up)
    return _quantized(y, [y.ndim - 1], inputs, options)


def _quantized(y: Tensor, axes: list[int], inputs: Arrays, options: Any) -> Arrays:
    if not options.fp8:
        return {"y": y}
    y, largest, block = y.float(), FP8_LARGEST[options.fp8], options.fp8_block
    if "scale" in inputs:
        scale = inputs["scale"].float()
    elif options.fp8_scale is not None:
        scale = y.new_full((), options.fp8_scale)
    else:
        sizes = torch.where(y.isnan(), 0, y.abs())
        if block:
            peak = sizes.unflatten(axes[-1], (-1, block)).amax(axes[-1] + 1)
        else:
            peak = sizes.amax(axes, keepdim=True)
        scale = torch.where(peak == 0, 1, (peak / largest).clamp(min=torch.finfo(y.dtype).tiny))
    inverse, along = 1 / scale, axes[-1] - y.ndim
    if block and scale.ndim >= -along and scale.shape[along] != 1:
        inverse = inverse.repeat_interleave(block, scale.ndim + along)
    values = (y * inverse).clamp(-largest, largest)
    return {"y": values.to(getattr(torch, FP8_DTYPES[options.fp8])), "found_scale": scale}


_FORMULAS: dict[str, Callable[..., Arrays]] = {
    "row_norm": _row_norm,
    "group_norm": _group_norm,
    "gated": _gated,
}


def takes(op: Op) -> bool:
    exporting = "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
    return exporting and op.name in _FORMULAS


def call(op: Op, inputs: Arrays, options: Any, results: Mapping[str, Result]) -> dict[str, Tensor]:
    """The op's results, with their dtypes and layouts."""
    dtypes = {name: dtype_name(tensor.dtype) for name, tensor in inputs.items()}
    real = getattr(torch, arithmetic_dtype(results["y"].dtype, *dtypes.values()))
    with torch.autocast(inputs["x"].device.type, enabled=False):
        found = _FORMULAS[op.name]({n: t.to(real) for n, t in inputs.items()}, dtypes, options)

    def finished(name: str, result: Result) -> Tensor:
        if name in op.statistics:  # only a backward pass reads them, and ONNX has none
            return inputs["x"].new_full(result.shape, torch.nan, dtype=real)
        tensor, order = found[name].to(getattr(torch, result.dtype)), result.order
        if order is None or list(order) == sorted(order):
            return tensor.contiguous()
        return tensor.permute(order).contiguous().permute([*map(order.index, sorted(order))])

    return {name: finished(name, result) for name, result in results.items()}
