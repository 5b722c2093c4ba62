"""Scratch stays under a tenth of a large input: nothing is copied, and a call may run in pieces."""

import math

import numpy as np
import plans
import pytest
import torch
from backends import Emulated, backend_named
from checks import (
    BF16,
    F32,
    VIEWS,
    assert_close,
    channels_last,
    check,
    check_fp8,
    inputs,
    normal,
    padded,
    same_bits,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import normcupy as nc
from normcupy._base.quantization import Quantization
from normcupy._frameworks.cache import BoundedCache
from normcupy._ops import GROUP_NORM, OPS, ROW_NORM
from normcupy.kernels import _pieces
from normcupy.kernels._builder import Builder
from normcupy.kernels.utility._sum import plan_sums

JUST_LARGE = 51_000_000  # bfloat16 elements


def assert_under_a_tenth(planned, shape):
    for plan in planned:
        assert plan.scratch_bytes < 0.1 * 2 * math.prod(shape)


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("plan", "shape", "options", "whole"),
    [
        (plans.row_norm, (16384, 4096), {"centered": True}, True),
        (plans.row_norm, (512, 131072), {"centered": True}, True),
        (plans.row_norm, (64, 1_000_003), {}, True),
        (plans.row_norm, (2, 30_000_000), {"centered": True}, True),
        (plans.row_norm, (4, 4096, 4096), {"weight": (4, 4096, 4096)}, True),
        (plans.row_norm, (524288, 128), {"quantization": Quantization(block=128)}, True),
        (plans.row_norm, (16384, 3840), {"quantization": Quantization(block=96)}, True),
        (plans.row_norm, (1, 60_000_000), {"quantization": Quantization(block=100)}, True),
        (plans.row_norm, (10**7, 6), {"quantization": Quantization(block=3)}, False),
        (plans.row_norm, (32, 64, 512, 64), {"axis": (1, 3), "weight": (64, 1, 64)}, True),
        (plans.group_norm, (1, 128, 1024, 1024), {"channels_last": True}, True),
        (plans.group_norm, (256, 1280, 16, 16), {"pre_bias": True}, True),
        (plans.group_norm, (4096, 1024, 4, 4), {"pre_bias": True}, False),
        (plans.group_norm, (1 << 20, 64), {}, False),
        (plans.group_norm, (1024, 65536), {"groups": 1}, False),
    ],
)
def test_scratch_is_under_a_tenth_of_a_large_input(plan, shape, options, whole):
    for times in (1, 10):
        larger = (shape[0] * times, *shape[1:])
        weight = {"weight": larger} if options.get("weight") == shape else {}
        planned = plan(plans.H100, larger, **options | weight)
        assert_under_a_tenth(planned, larger)
        assert all(len(each.launches) <= 3 for each in planned) == whole


@pytest.mark.no_gpu
@settings(max_examples=60)
@given(
    st.sampled_from(list(plans.DEVICES.values())),
    st.builds(lambda a, b: a << b, st.integers(1, 30), st.integers(0, 11)),
    st.integers(1, 40),
)
def test_scratch_on_any_backend_at_any_width(device, width, group_channels):
    rows = (JUST_LARGE // width + 1, width)
    assert_under_a_tenth(plans.row_norm(device, rows, centered=True), rows)
    assert_under_a_tenth(plans.row_norm(device, rows, quantization=Quantization(block=width)), rows)
    images = (JUST_LARGE // (8 * group_channels * width) + 1, 8 * group_channels, width)
    for last in (False, True):
        assert_under_a_tenth(plans.group_norm(device, images, "bfloat16", last, True, 8), images)


@pytest.mark.no_gpu
def test_pieces_do_not_share_a_large_gradient():
    def shifted(m, shift, x, weight):
        return m.rms_norm(x * weight + shift)

    shape = (2, 8192, 6460)
    planned = plans.fused(plans.H100, [(1, *shape[1:]), shape, shape[2:]], shifted)
    assert_under_a_tenth(planned, shape)


@st.composite
def large_shapes(draw, most_channels=2**30):
    """Four axes, of which any may be the long one."""
    shape = [draw(st.sampled_from([1, 2, 3, 8, 30])) for _ in range(4)]
    shape[1] = min(shape[1] << draw(st.integers(1, 20)), most_channels)
    long = draw(st.sampled_from([0, 2, 3]))
    shape[long] *= JUST_LARGE // math.prod(shape) + 1
    return tuple(shape)


def layouts(shape):
    return st.builds(
        plans.spec, st.just(shape), order=st.permutations(range(4)), padding=st.integers(0, 1)
    )


@pytest.mark.no_gpu
@settings(max_examples=100)
@given(large_shapes(), st.sets(st.integers(0, 3), min_size=1), st.data())
def test_scratch_of_rows_in_any_layout(shape, axes, data):
    draw, axes = data.draw, tuple(sorted(axes))
    specs = {"x": draw(layouts(shape))}
    for name in ("weight", "bias"):
        sizes = [n if axis in axes or draw(st.booleans()) else 1 for axis, n in enumerate(shape)]
        specs[name] = draw(layouts(tuple(sizes)))
    for fp8 in ({}, {"quantization": Quantization(block=math.gcd(shape[axes[-1]], 6))}):
        options = ROW_NORM.options_type(centered=True, axis=axes, **fp8)
        planned = plans.both_passes(ROW_NORM, specs, options, plans.H100, draw(layouts(shape)))
        assert_under_a_tenth(planned, shape)


@pytest.mark.no_gpu
@settings(max_examples=100)
@given(large_shapes(most_channels=250_000), st.sampled_from([1, 2, 64]), st.data())
def test_scratch_of_images_in_any_layout(shape, groups, data):
    specs = {"x": data.draw(layouts(shape))}
    for name in ("weight", "bias", "pre_bias"):
        specs[name] = plans.spec(shape[data.draw(st.integers(0, 1)) : 2])
    options = GROUP_NORM.options_type(math.gcd(groups, shape[1]))
    planned = plans.both_passes(GROUP_NORM, specs, options, plans.H100, data.draw(layouts(shape)))
    assert_under_a_tenth(planned, shape)


@pytest.fixture(
    params=[
        pytest.param("hopper", marks=pytest.mark.no_gpu),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def frugal(request, monkeypatch):
    """A back end on which every input counts as large."""
    backend = backend_named(request.param)
    if isinstance(backend, Emulated):
        runner = backend.emulator
    else:
        from normcupy._frameworks.cupy import ADAPTER as runner
    monkeypatch.setattr(runner, "_launchers", BoundedCache())
    monkeypatch.setattr(_pieces, "_LARGE_BYTES", 0)
    monkeypatch.setattr(_pieces, "_MOST_PIECES", 1)
    return backend


@pytest.fixture
def cutting(frugal, monkeypatch):
    """As `frugal`, and the test must cut a call up."""
    cuts, plan_pieces = [], _pieces._plan_pieces

    def noting(builder, planner, views, sums, lengths, ends_only=False):
        if lengths and not ends_only:
            cuts.append(lengths)
        return plan_pieces(builder, planner, views, sums, lengths, ends_only=ends_only)

    monkeypatch.setattr(_pieces, "_MOST_PIECES", 12)
    monkeypatch.setattr(_pieces, "_plan_pieces", noting)
    yield frugal
    assert cuts


@pytest.mark.parametrize("view", VIEWS)
def test_images_in_any_layout_need_no_copy(frugal, view):
    arrays = inputs("group_norm", (2, 16, 4, 6), BF16)
    dy = VIEWS[view](normal((2, 16, 4, 6), BF16, seed=1))
    check(frugal, "group_norm", arrays, num_groups=4, dy=dy)
    arrays["x"] = VIEWS[view](arrays["x"])
    check(frugal, "group_norm", arrays, num_groups=4, dy=channels_last(dy))
    assert not nc.explain(nc.group_norm, arrays["x"], 4).copies


@pytest.mark.parametrize(
    ("shape", "x_layout", "dy_layout"),
    [
        ((1, 16, 181, 183), np.array, channels_last),  # unaligned ends
        ((1, 16, 181, 183), channels_last, np.array),
        ((1, 8, 384, 400), VIEWS["cropped"], VIEWS["column-major"]),
        ((2, 6, 7, 9, 11), VIEWS["cropped"], VIEWS["width before height"]),
    ],
)
def test_large_groups_in_mixed_layouts(frugal, shape, x_layout, dy_layout):
    arrays, dy = inputs("group_norm", shape, BF16), dy_layout(normal(shape, BF16, seed=1))
    check(frugal, "group_norm", arrays | {"x": x_layout(arrays["x"])}, num_groups=2, dy=dy)


def test_a_cropped_image_in_place(frugal):
    arrays = {"x": padded(normal((1, 8, 300, 200)), 3)}
    expected, _ = check(frugal, "group_norm", arrays, num_groups=1, wrt=[])
    x = frugal.put(arrays["x"])
    nc.group_norm(x, 1, out=x)
    assert same_bits(frugal.get(x), expected)


def test_a_gradient_that_spans_segments_takes_its_own_pass(frugal):
    arrays = inputs("layer_norm", (3, 5, 40)) | {"gate": normal((3, 5, 40), seed=7)}
    check(frugal, "layer_norm", arrays | {"weight": normal((3, 1, 40), seed=2)})
    crossed = {"weight": normal((5, 40), seed=2), "bias": normal((3, 1, 40), BF16, seed=3)}
    check(frugal, "layer_norm", arrays | crossed, wrt=crossed)


@pytest.mark.parametrize("layout", [np.array, channels_last])
def test_pieces_of_tiny_images(cutting, layout):
    arrays = inputs("group_norm", (23, 32, 2, 2), BF16) | {"pre_bias": normal((23, 32), seed=6)}
    check(cutting, "group_norm", arrays | {"x": layout(arrays["x"])}, num_groups=4)


def test_pieces_of_samples_with_few_channels(cutting):
    check(cutting, "group_norm", inputs("group_norm", (35, 6, 2), F32), num_groups=2)


@pytest.mark.no_gpu
@pytest.mark.parametrize(("start", "vec"), [(0, 4), (1, 1), (2, 2)])
def test_a_sum_over_part_of_a_running_total_reads_only_aligned_packs(start, vec):
    builder = Builder(plans.H100, 0, "float32", math.inf)
    pair = builder.scratch("total", (16, 2), "float32", (1, 0)).cut(0, slice(start, start + 8))
    plan_sums(builder, [(pair, pair[..., :1])])
    assert f"VEC = {vec};" in builder.finish().kernels[0].constants


@pytest.mark.parametrize("scale", [None, 0.01])
def test_pieces_of_short_rows_with_odd_fp8_blocks(cutting, scale):
    arrays = inputs("add_layer_norm", (4, 50, 12), BF16)
    check_fp8(cutting, "add_layer_norm", arrays, {"block": 3, "scale": scale})


@pytest.mark.no_gpu
def test_a_stored_jax_program_makes_do_with_the_scratch_that_it_holds():
    from normcupy._frameworks.jax.handlers import _plan_within

    op, options = OPS["row_norm_backward"], ROW_NORM.options_type()
    specs = dict.fromkeys(("x", "dy", "dx"), plans.spec((4096, 1024)))
    specs |= dict.fromkeys(("weight", "dweight"), plans.spec((1024,)))
    specs["rstd"] = plans.spec((4096, 1), "float32")
    half = op.plan(specs, options, plans.H100).scratch_bytes // 2
    assert 0 < _plan_within(op, specs, options, plans.H100, half).scratch_bytes <= half
    with pytest.raises(RuntimeError, match="trace it again"):
        _plan_within(op, specs, options, plans.H100, 100)


@pytest.mark.gpu
def test_pieces_at_full_size():
    shapes = ((50_001, 256, 2, 2), (256,), (256,))
    tensors = [torch.randn(s, device="cuda").bfloat16().requires_grad_() for s in shapes]
    y = nc.group_norm(tensors[0], 8, *tensors[1:])
    dy = torch.randn_like(y)
    torch.cuda.reset_peak_memory_stats()
    found = torch.autograd.grad(y, tensors, dy)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 0.1 * y.nbytes

    doubles = [tensor.detach().double().requires_grad_() for tensor in tensors]
    expected = torch.nn.functional.group_norm(doubles[0], 8, *doubles[1:])
    for a, b in zip(found, torch.autograd.grad(expected, doubles, dy.double()), strict=True):
        assert_close(a, b)
