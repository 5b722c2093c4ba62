"""Seeded random combinations of shapes, strides, offsets, dtypes and options."""

import math

import numpy as np
from checks import BF16, F16, F32, F64, check, check_fp8, normal
from hypothesis import given, settings
from hypothesis import strategies as st

DTYPES = st.sampled_from([BF16, BF16, F16, F32, F64])
LEADING = st.lists(st.integers(1, 5), max_size=3)
WIDTHS = st.one_of(st.integers(4, 40), st.sampled_from([64, 96, 130, 256, 600, 1100]))
EXAMPLES = settings(max_examples=40)


@st.composite
def arrays(draw, shape):
    """Random values in a random view of a larger buffer."""
    dtype, seed = draw(DTYPES), draw(st.integers(0, 1000))
    if draw(st.booleans()) or not shape:
        return normal(shape, dtype, seed=seed)
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    starts = [draw(st.sampled_from([0, 0, 1, 8])) if n > 5 else 0 for n in shape]
    sizes = [start + n * abs(step) for n, step, start in zip(shape, steps, starts, strict=True)]
    buffer = normal([sizes[axis] for axis in order], dtype, seed=seed).transpose(np.argsort(order))
    return buffer[tuple(slice(start, None) for start in starts)][
        tuple(slice(None, None, step) for step in steps)
    ]


def check_somehow(draw, backend, name, given, shape, width, **options):
    """With FP8, or with the gradients of some of the arrays."""
    given = {key: array for key, array in given.items() if array is not None}
    if width and draw(st.integers(0, 3)) == 0:
        blocks = [n for n in range(1, width + 1) if width % n == 0]
        fp8 = {
            "format": draw(st.sampled_from(["e4m3", "e5m2"])),
            "block": draw(st.none() | st.sampled_from(blocks)),
        }
        options.pop("rounding", None)
        check_fp8(backend, name, given, fp8, **options)
        return
    wrt = draw(st.lists(st.sampled_from(sorted(given)), min_size=1, unique=True))
    dy = draw(arrays(shape))
    dy = dy if dy.dtype == given["x"].dtype else None
    check(backend, name, given, wrt=wrt, dy=dy, **options)


@EXAMPLES
@given(st.data())
def test_row_norms(backend, data):
    draw = data.draw
    shape, width = draw(LEADING), draw(WIDTHS)
    axis = draw(st.integers(0, len(shape)) | st.just(len(shape)))
    shape.insert(axis, width)
    axes = {axis} | draw(st.just(set()) | st.sets(st.integers(0, len(shape) - 1)))
    name = draw(st.sampled_from(["rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm"]))

    def parameter():
        sizes = [n if a in axes or draw(st.booleans()) else 1 for a, n in enumerate(shape)]
        return draw(st.none() | arrays(sizes[draw(st.integers(0, min(axes))) :]))

    given = {"x": draw(arrays(shape)), "weight": parameter(), "bias": parameter()}
    given["residual"] = draw(arrays(shape)) if "add" in name else None
    given["gate"] = draw(st.none() | arrays(shape))
    options = {
        "axis": tuple(axes) if len(axes) > 1 else axis,
        "eps": draw(st.sampled_from([1e-6, 0.1])),
        "weight_offset": draw(st.sampled_from([0.0, 1.0])),
        "gate_position": draw(st.sampled_from(["after", "before"])),
    }
    check_somehow(draw, backend, name, given, shape, width if len(axes) == 1 else None, **options)


@EXAMPLES
@given(st.data())
def test_group_norm(backend, data):
    draw = data.draw
    samples, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3, 8, 35]))
    channels = groups * draw(st.sampled_from([4, 5, 8, 10, 50]))
    spatial = draw(
        st.lists(st.sampled_from([1, 3, 8, 16, 21]), max_size=3).filter(
            lambda s: math.prod(s) * channels < 60_000
        )
    )
    channel_axis = draw(st.sampled_from([1, -1]))
    shape = [samples, channels, *spatial] if channel_axis == 1 else [samples, *spatial, channels]
    given = {"x": draw(arrays(shape))}
    for name in ("weight", "bias", "pre_bias"):
        given[name] = draw(st.none() | arrays([channels]) | arrays([samples, channels]))
    activation = draw(st.sampled_from([None, "silu", "gelu", "gelu_tanh"]))
    options = {"num_groups": groups, "channel_axis": channel_axis, "activation": activation}
    check_somehow(draw, backend, "group_norm", given, shape, None, **options)


@EXAMPLES
@given(st.data())
def test_gated(backend, data):
    draw = data.draw
    leading, width = draw(LEADING), draw(WIDTHS)
    name = draw(st.sampled_from(["geglu", "swiglu", "reglu"]))
    options = {"packing": draw(st.sampled_from(["gate_up", "up_gate", "interleaved"]))}
    if name == "swiglu" and draw(st.booleans()):
        options |= {"limit": 1.0, "alpha": 1.702, "up_offset": 1.0}
    up = draw(st.none() | arrays([*leading, width]))
    given = {"x": draw(arrays([*leading, width * (2 if up is None else 1)])), "up": up}
    check_somehow(draw, backend, name, given, [*leading, width], width, **options)
