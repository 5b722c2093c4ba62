"""Each op as normcupy, torch and other peers compute it, and the bytes that it must move."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.nn import functional

import normcupy as nc
from benchmarks.peers import liger, quack

EPS, GROUPS = 1e-6, 32
DROPOUT_RATE, DROPOUT_KEY = 0.1, 7
QKV_HEADS, POSITIONS = (32, 8, 8), 32768


class Op(NamedTuple):
    """`shapes` maps the input's shape to those of all the arguments."""

    shapes: Callable
    ours: Callable
    torch: Callable | None
    units: tuple  # the fewest bytes moved forward and backward, in inputs; None for no backward
    liger: Callable | None = None
    layout: Callable = lambda x: x
    constants: int = 0  # how many of the last arguments get no gradient
    indices: Callable = lambda shape: []  # makes the integer arguments, which follow the others
    quack: Callable | None = None


def rms(x, weight):
    return functional.rms_norm(x, x.shape[-1:], weight, EPS)


def per_head(x, weight):
    return (rms(x.float(), None) * weight).to(x.dtype)


def add_rms(x, residual, weight):
    return rms(total := x + residual, weight), total


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def geglu(x):
    gate, up = x.chunk(2, -1)
    return functional.gelu(gate, approximate="tanh") * up


def clamped_swiglu(x):
    gate, up = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def channel_norm(x, weight, bias):
    variance, mean = torch.var_mean(x.float(), 1, correction=0, keepdim=True)
    return ((x - mean) * (variance + EPS).rsqrt() * weight + bias).to(x.dtype)


def sandwich(m, x, residual, w1, w2):
    total = residual + m.rms_norm(x, w1)
    return m.rms_norm(total, w2), total


def gated_residual(m, x, residual, gate, scale, shift):
    total = residual + gate * x
    return m.layer_norm(total) * (1 + scale) + shift, total


def norm_silu(m, x, weight):
    return m.silu(m.rms_norm(x, weight))


def norm_rope(m, x, weight, cos, sin):
    return m.rope(m.rms_norm(x, weight), cos, sin)


def dropout_add_norm(m, x, residual, weight, bias, key):
    total = residual + m.dropout(x, DROPOUT_RATE, key=key)
    return m.layer_norm(total, weight, bias), total


def rope(x, cos, sin):
    """With a value for each channel in cos and sin, as transformers writes it."""
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def qk_norm_rope(qkv, q_weight, k_weight, cache, positions):
    """With a value for each pair in the cache, as vLLM keeps it."""
    cos, sin = cache[positions].chunk(2, -1)

    def turned(x):
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    q, k, _ = qkv.split(QKV_HEADS, 1)
    return turned(rms(q, q_weight)), turned(rms(k, k_weight))


def our_qk_norm_rope(qkv, q_weight, k_weight, cache, positions):
    q, k, _ = qkv.split(QKV_HEADS, 1)
    cos, sin = cache.chunk(2, -1)
    return nc.qk_norm_rope(q, k, q_weight, k_weight, cos, sin, positions=positions, out=(q, k))


def formula(function, shapes, units):
    """`function` takes a namespace of ops, so that normcupy and torch run the same lines."""
    ours = SimpleNamespace(
        rms_norm=nc.rms_norm,
        layer_norm=nc.layer_norm,
        silu=nc.math.silu,
        rope=nc.rope,
        dropout=nc.dropout,
    )
    torchs = SimpleNamespace(
        rms_norm=rms,
        layer_norm=lambda x, *affine: functional.layer_norm(x, x.shape[-1:], *affine),
        silu=functional.silu,
        rope=rope,
        dropout=lambda x, rate, key: functional.dropout(x, rate),
    )
    return Op(shapes, nc.fuse(partial(function, ours)), partial(function, torchs), units)


def to_fp8(y, block=None):
    runs = y.float().unflatten(-1, (-1, block or y.shape[-1]))
    scale = runs.abs().amax(-1, keepdim=True) / 448
    return (runs / scale).to(torch.float8_e4m3fn).flatten(-2), scale


def gn_silu(x, weight, bias):
    return functional.silu(functional.group_norm(x, GROUPS, weight, bias, EPS))


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def queries(x):
    """The first third of each token's fused QKV projection."""
    return torch.cat([x, x, x], 1)[:, : x.shape[1]]


def with_weight(shape):
    return shape, shape[-1:]


def two_and_weight(shape):
    return shape, shape, shape[-1:]


def image(shape):
    return shape, shape[1:2], shape[1:2]


def alone(shape):
    return (shape,)


def our_gn_silu(x, weight, bias, pre_bias=None):
    return nc.group_norm(x, GROUPS, weight, bias, eps=EPS, activation="silu", pre_bias=pre_bias)


GN_SILU = Op(image, our_gn_silu, gn_silu, (2, 3))
GN_TIME = Op(
    lambda s: (*image(s), s[:2]),
    our_gn_silu,
    lambda x, w, b, t: gn_silu(x + t[..., None, None], w, b),
    (2, 3),
)
GN_MODULATED = Op(
    lambda s: (s, s[:2], s[:2]),
    our_gn_silu,
    lambda x, w, b: functional.silu(
        functional.group_norm(x, GROUPS, eps=EPS) * w[..., None, None] + b[..., None, None]
    ),
    (2, 3),
)
OUR_RMS = Op(
    with_weight, nc.rms_norm, rms, (2, 3), liger.function("rms_norm", "LigerRMSNormFunction", EPS)
)
OPS = {
    "rms": OUR_RMS,
    "rms_qkv": OUR_RMS._replace(layout=queries),
    "add_rms": Op(
        two_and_weight,
        nc.add_rms_norm,
        add_rms,
        (4, 4),
        liger.function("fused_add_rms_norm", "LigerFusedAddRMSNormFunction", EPS),
    ),
    "layer": Op(
        lambda s: (s, s[-1:], s[-1:]),
        nc.layer_norm,
        lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        (2, 3),
        liger.function("layer_norm", "LigerLayerNormFunction", 1e-5),
    ),
    "geglu": Op(
        alone, nc.geglu, geglu, (1.5, 2.5), liger.function("geglu", "LigerGELUMulFunction")
    ),
    "swiglu": Op(
        alone, nc.swiglu, swiglu, (1.5, 2.5), liger.function("swiglu", "LigerSiLUMulFunction")
    ),
    "gn_nchw": Op(
        image,
        lambda x, w, b: nc.group_norm(x, GROUPS, w, b, eps=EPS),
        lambda x, w, b: functional.group_norm(x, GROUPS, w, b, EPS),
        (2, 3),
        lambda x, w, b: liger.function("group_norm", "LigerGroupNormFunction", len(w), GROUPS, EPS)(
            x, w, b
        ),
    ),
    "gn_silu_nchw": GN_SILU,
    "gn_silu_nhwc": GN_SILU._replace(layout=channels_last),
    "gn_time_nchw": GN_TIME,
    "gn_time_nhwc": GN_TIME._replace(layout=channels_last),
    "gn_modulated_nchw": GN_MODULATED,
    "gn_modulated_nhwc": GN_MODULATED._replace(layout=channels_last),
    "per_head_qkv": Op(lambda s: (s, s[-2:]), nc.rms_norm, per_head, (2, 3), layout=queries),
    "ada_layer": Op(
        lambda s: (s, *[(s[0], 1, s[2])] * 2),
        lambda x, w, b: nc.layer_norm(x, w, b, weight_offset=1),
        lambda x, w, b: functional.layer_norm(x, x.shape[-1:]) * (1 + w) + b,
        (2, 3),
    ),
    "channel_layer": Op(
        lambda s: (s, *[(s[1], 1, 1)] * 2),
        lambda x, w, b: nc.layer_norm(x, w, b, axis=1, eps=EPS),
        channel_norm,
        (2, 3),
    ),
    "rms_gate_after": Op(
        two_and_weight,
        lambda x, z, w: nc.rms_norm(x, w, gate=z),
        lambda x, z, w: rms(x, w) * functional.silu(z),
        (3, 5),
    ),
    "rms_gate_before": Op(
        two_and_weight,
        lambda x, z, w: nc.rms_norm(x, w, gate=z, gate_position="before"),
        lambda x, z, w: rms(x * functional.silu(z), w),
        (3, 5),
    ),
    "swiglu_clamped": Op(
        alone,
        lambda x: nc.swiglu(x, packing="interleaved", limit=7, alpha=1.702, up_offset=1),
        clamped_swiglu,
        (1.5, 2.5),
    ),
    "sandwich": formula(sandwich, lambda s: (s, s, s[-1:], s[-1:]), (4, 6)),
    "gated_residual": formula(gated_residual, lambda s: (s, s, *[(s[0], 1, s[2])] * 3), (4, 6)),
    "norm_silu": formula(norm_silu, with_weight, (2, 3)),
    "norm_rope": formula(norm_rope, lambda s: (s, s[-1:], *[(s[1], 1, s[3])] * 2), (2, 3))._replace(
        constants=2
    ),
    "dropout_add_norm": formula(
        dropout_add_norm, lambda s: (s, s, s[-1:], s[-1:]), (4, 5)
    )._replace(constants=1, indices=lambda s: [torch.tensor([DROPOUT_KEY])]),
    "softmax": Op(
        alone,
        nc.softmax,
        lambda x: x.softmax(-1),
        (2, 3),
        liger.function("softmax", "LigerSoftmaxFunction"),
        quack=quack.function("softmax", "softmax"),
    ),
    "log_softmax": Op(alone, nc.log_softmax, lambda x: x.log_softmax(-1), (2, 3)),
    "qk_norm_rope": Op(
        lambda s: (s, s[-1:], s[-1:], (POSITIONS, s[-1])),
        our_qk_norm_rope,
        qk_norm_rope,
        (2 * sum(QKV_HEADS[:2]) / sum(QKV_HEADS), None),
        indices=lambda s: [torch.randint(POSITIONS, (s[0], 1))],
    ),
    "rms_fp8_row": Op(
        with_weight,
        lambda x, w: nc.rms_norm(x, w, quantize=nc.FP8()),
        lambda x, w: to_fp8(rms(x, w)),
        (1.5, None),
    ),
    "rms_fp8_block": Op(
        with_weight,
        lambda x, w: nc.rms_norm(x, w, quantize=nc.FP8(block=128)),
        lambda x, w: to_fp8(rms(x, w), 128),
        (1.5 + 1 / 64, None),
    ),
    "swiglu_fp8_row": Op(
        alone, lambda x: nc.swiglu(x, quantize=nc.FP8()), lambda x: to_fp8(swiglu(x)), (1.25, None)
    ),
    "swiglu_fp8_block": Op(
        alone,
        lambda x: nc.swiglu(x, quantize=nc.FP8(block=128)),
        lambda x: to_fp8(swiglu(x), 128),
        (1.25 + 1 / 128, None),
    ),
}

# Each format, and its bytes for an element of the result, the scales' share included.
FORMATS = {
    "int8": (nc.INT8(), 1),
    "deepgemm": (nc.FP8(block=128, power_of_two=True, row_multiple=4), 1 + 4 / 128),
    "mxfp8": (nc.MXFP8(swizzle=True), 1 + 1 / 32),
    "nvfp4": (nc.NVFP4(swizzle=True), 1 / 2 + 1 / 16),
}


def quantised_ops(name, kind, size):
    """torch has no ops for these formats, so they are held to the floor alone."""
    yield (
        f"rms_{name}",
        Op(with_weight, partial(nc.rms_norm, quantize=kind), None, (1 + size / 2, None)),
    )
    yield f"swiglu_{name}", Op(alone, partial(nc.swiglu, quantize=kind), None, (1 + size / 4, None))
    yield f"quantize_{name}", Op(alone, lambda x: nc.quantize(x, kind), None, (1 + size / 2, None))


OPS |= {key: op for name in FORMATS for key, op in quantised_ops(name, *FORMATS[name])}
