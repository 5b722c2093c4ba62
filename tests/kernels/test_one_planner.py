"""A named op and the formula that calls it get one plan."""

import re

import plans
import pytest

import normcupy as nc
from normcupy._base.dtypes import NUMPY_DTYPES
from normcupy._base.quantization import Quantization
from normcupy._fuse import trace
from normcupy._ops import FUSED, GATED, QUANTIZE, ROW_NORM

pytestmark = pytest.mark.no_gpu

TUNING = "MIN_BLOCKS|LOOKAHEAD|PREFETCH_ROWS|CROSS_PREFETCH|VOLATILE_LOADS|RELOADS_PARAMETERS"
FORMATS = {
    nc.FP8(): Quantization(),
    nc.FP8(block=128): Quantization(block=128),
    nc.FP8(block=24): Quantization(block=24),
    nc.MXFP8(swizzle=False): Quantization("e4m3", "e8m0", 32),
}
# Each has the op, its options, its arrays, and the same call as a function of those arrays.
CALLS = {
    "rms": (ROW_NORM, {}, "x weight", nc.rms_norm),
    "layer": (ROW_NORM, {"centered": True}, "x weight bias", nc.layer_norm),
    "add + rms": (ROW_NORM, {}, "x residual weight", nc.add_rms_norm),
    "add + layer": (ROW_NORM, {"centered": True}, "x residual weight bias", nc.add_layer_norm),
    "gated rms": (ROW_NORM, {}, "x weight gate", lambda x, w, z: nc.rms_norm(x, w, gate=z)),
    "swiglu": (GATED, {}, "x up", nc.swiglu),
}
for format, how in FORMATS.items():
    options = {"quantization": how}
    CALLS |= {
        f"rms to {format}": (
            ROW_NORM,
            options,
            "x weight",
            lambda x, w, format=format: nc.rms_norm(x, w, quantize=format),
        ),
        f"swiglu to {format}": (
            GATED,
            options,
            "x up",
            lambda x, up, format=format: nc.swiglu(x, up, quantize=format),
        ),
        f"{format}": (QUANTIZE, options, "x", lambda x, format=format: nc.quantize(x, format)),
    }


def outline(planned):
    """Each launch's shape and tuning, and how many rows it loads and stores."""
    return [
        (
            (each.blocks, each.threads, each.cluster, each.shared_bytes),
            re.sub(r"\bd(weight|bias|a\d)\b", "a gradient", each.summary),
            re.findall(f"(?:{TUNING}) = \\w+", each.kernel.constants),
            len(re.findall(r"Fragment<|store_fragment|\.store<VEC>", each.kernel.formula)),
        )
        for each in plans.launches(planned)
    ]


def formula_plans(function, specs, device):
    kinds = [trace.ArrayKind(NUMPY_DTYPES[each.dtype], each.ndim) for each in specs]
    traced = trace.trace(lambda *arrays: function(*arrays), specs, (), kinds)
    inputs = {
        name: specs[place] for name, (place,) in zip(FUSED.inputs, traced.arrays, strict=False)
    }
    options = FUSED.options_type(traced.formula, traced.numbers, traced.axis)
    return plans.both_passes(FUSED, inputs, options, device)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_named_op_and_its_formula_get_one_plan(name, dtype):
    op, options, arrays, function = CALLS[name]
    for capability in (89, 90):
        device = plans.DEVICES[capability]
        for width in (384, 3072, 6144, 24576, 98304):
            inputs = {
                each: plans.spec((width,) if each in ("weight", "bias") else (500, width), dtype)
                for each in arrays.split()
            }
            named = plans.both_passes(op, inputs, op.options_type(**options), device)
            fused = formula_plans(function, [*inputs.values()], device)
            assert outline(fused) == outline(named), (capability, width)
