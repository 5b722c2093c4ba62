"""What format 4's files hold: RoPE's operators, and a formula that rotates and quantises."""

import numpy as np

SHAPES = [(3, 2, 32), (3, 1, 32), (32,), (5, 8), (5, 16)]
POSITIONS = np.array([[4], [0], [4]], np.int32)
SCALE = 0.125


def rotated(m, q, k, weight, cos, sin, positions):
    options = {"eps": 0.25, "weight_offset": 1.0, "rotary_dim": 16, "interleaved": True}
    return m.qk_norm_rope(q, k, weight, None, cos, sin, positions=positions, **options)


def formula(m, x, sin, positions):
    return m.rope(m.layer_norm(x), sin * 0.5, sin, positions=positions)


def formats(nc, scale):
    return nc.INT8(scale), nc.FP8("e5m2", block=16, power_of_two=True)
