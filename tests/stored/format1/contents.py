"""What format 1's files hold. Like them, it never changes."""

from typing import NamedTuple

import numpy as np

N = None  # the batch size, which is dynamic in torch's forward programs
BATCH = 3  # its value in the others


class Call(NamedTuple):
    function: str  # its name in normcupy
    shapes: dict
    options: dict = {}  # noqa: RUF012 - never written
    dtypes: dict = {}  # noqa: RUF012 - of the arrays that are not float32
    fp8: dict | None = None  # FP8's arguments; an array named "scale" is one too
    mapped: bool = False  # under vmap, over the arrays that have a batch axis
    flashinfer: str | None = None  # made by this wrapper, with enable_pdl=False


ROWS, ROW = (N, 16), (16,)
DIFFERENTIABLE = {
    "two axes": Call(
        "rms_norm",
        {"x": (N, 4, 8), "weight": (4, 8)},
        {"axis": (-2, -1), "eps": 0.25, "weight_offset": 1.0},
    ),
    "inner axis": Call("layer_norm", {"x": (N, 8, 3), "weight": (8, 1)}, {"axis": 1}),
    "wide residual": Call(
        "add_layer_norm",
        {"x": ROWS, "residual": ROWS, "weight": ROW, "bias": ROW, "gate": ROWS},
        {"dtype": "float32"},
        {"x": "bfloat16"},
    ),
    "gate first": Call(
        "add_rms_norm", {"x": ROWS, "residual": ROWS, "gate": ROWS}, {"gate_position": "before"}
    ),
    "stepwise": Call(
        "rms_norm",
        {"x": ROWS, "weight": ROW},
        {"rounding": "stepwise"},
        {"x": "bfloat16", "weight": "bfloat16"},
    ),
    "channels first": Call(
        "group_norm",
        {"x": (N, 4, 3, 2), "weight": (4,), "bias": (4,), "pre_bias": (4,)},
        {"num_groups": 2, "eps": 0.25, "activation": "silu"},
    ),
    "channels last": Call(
        "group_norm",
        {"x": (N, 5, 6)},
        {"num_groups": 3, "activation": "gelu", "channel_axis": -1, "dtype": "float32"},
        {"x": "float16"},
    ),
    "one group": Call("group_norm", {"x": (N, 2, 8)}, {"num_groups": 1, "activation": "relu"}),
    "clamped": Call(
        "swiglu", {"x": ROWS, "up": ROWS}, {"limit": 0.75, "alpha": 1.702, "up_offset": 1.0}
    ),
    "interleaved": Call("geglu", {"x": ROWS}, {"packing": "interleaved"}),
    "up first": Call("geglu", {"x": ROWS}, {"approximate": "none", "packing": "up_gate"}),
    "reglu": Call("reglu", {"x": ROWS}),
    "mapped rows": Call("layer_norm", {"x": (N, 8, 2), "bias": (8, 1)}, {"axis": 0}, mapped=True),
    "mapped groups": Call(
        "group_norm",
        {"x": (N, 2, 4, 5), "weight": (4,), "pre_bias": (2, 4)},
        {"num_groups": 2, "activation": "gelu_tanh"},
        mapped=True,
    ),
    "mapped gate": Call("swiglu", {"x": ROWS}, mapped=True),
    "norm without PDL": Call("rms_norm", {"x": ROWS, "weight": ROW}, flashinfer="rmsnorm"),
    "gate without PDL": Call("swiglu", {"x": ROWS}, flashinfer="silu_and_mul"),
}
QUANTIZED = {
    "norm by rows": Call("rms_norm", {"x": ROWS}, fp8={}),
    "norm by blocks": Call("layer_norm", {"x": ROWS}, fp8={"format": "e5m2", "block": 8}),
    "norm by a number": Call("rms_norm", {"x": ROWS}, fp8={"scale": 0.25}),
    "norm by an array": Call("rms_norm", {"x": ROWS, "scale": (N, 1)}, fp8={}),
    "gate by blocks": Call("swiglu", {"x": ROWS}, fp8={"format": "e5m2", "block": 4}),
    "gate by a number": Call("geglu", {"x": ROWS}, fp8={"scale": 0.25}),
    "gate by an array": Call("swiglu", {"x": ROWS, "scale": (N, 1)}, fp8={}),
}

# The class, its arguments, and the call that it stands for.
IMAGE, AFFINE = (N, 4, 4), {"weight": (4,), "bias": (4,)}
GATES = {
    "GeGLU": (
        ("none", "up_gate"),
        {},
        Call("geglu", {"x": ROWS}, {"approximate": "none", "packing": "up_gate"}),
    ),
    "SwiGLU": (("interleaved",), {}, Call("swiglu", {"x": ROWS}, {"packing": "interleaved"})),
}
MODULES = {
    "RMSNorm": ((4, 0.25), {}, Call("rms_norm", {"x": IMAGE, "weight": (4,)}, {"eps": 0.25})),
    "LayerNorm": (
        ((4, 4), 0.25),
        {},
        Call(
            "layer_norm",
            {"x": IMAGE, "weight": (4, 4), "bias": (4, 4)},
            {"axis": (1, 2), "eps": 0.25},
        ),
    ),
    "GroupNorm": (
        (2, 4, 0.25),
        {"activation": "silu"},
        Call(
            "group_norm",
            {"x": IMAGE, **AFFINE},
            {"num_groups": 2, "eps": 0.25, "activation": "silu"},
        ),
    ),
    **GATES,
}
LAYERS = MODULES | {
    "RMSNorm": (
        (4, 0.25),
        {"weight_offset": 1.0},
        Call("rms_norm", {"x": IMAGE, "weight": (4,)}, {"eps": 0.25, "weight_offset": 1.0}),
    ),
    "GroupNorm": (
        (2, 4, 0.25),
        {"activation": "silu", "channel_axis": -1},
        Call(
            "group_norm",
            {"x": IMAGE, **AFFINE},
            {"num_groups": 2, "eps": 0.25, "activation": "silu", "channel_axis": -1},
        ),
    ),
}


def parameter(name, shape):
    """The value of every stored weight and bias."""
    ends = (0.5, 1.5) if name.endswith("weight") else (0.75, -0.25)
    return np.linspace(*ends, np.prod(shape), dtype=np.float32).reshape(shape)


def model(nn):
    """What was patched. It takes an IMAGE, and its last module was left alone."""
    return nn.Sequential(
        nn.GroupNorm(2, 4, 0.25),
        nn.LayerNorm((4, 4), 0.25),
        nn.RMSNorm(4, 0.25),
        nn.LocalResponseNorm(1, alpha=0.0),
    )
