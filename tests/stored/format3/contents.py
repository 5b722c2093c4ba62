"""What format 3's files hold: every quantised format, and the norms' newer options."""

import normcupy as nc

SHAPE = (3, 64)
FORMATS = [
    nc.FP8("e5m2", block=32, power_of_two=True, row_multiple=4),
    nc.INT8(),
    nc.INT8(0.25),
    nc.MXFP8(swizzle=True),
    nc.NVFP4(8.0, swizzle=True),
]
FOR_TORCH = FORMATS[:3]  # torch 2.10 cannot save its E8M0 and FP4 dtypes
CALLS = [
    ("layer_norm", {"activation": "gelu"}),
    ("group_norm", {"num_groups": 3, "channel_axis": 0}),
    ("l2_norm", {}),
]


def program(x, formats):
    """The results of CALLS, and then for each format, pairs from x, its norm and its ReGLU."""
    plain = [getattr(nc, name)(x, **options) for name, options in CALLS]
    return plain, [
        (nc.quantize(x, each), nc.rms_norm(x, quantize=each), nc.reglu(x, x, quantize=each))
        for each in formats
    ]
