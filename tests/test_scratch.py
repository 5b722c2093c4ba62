"""Scratch stays under a tenth of a large input, if need be by running the call in pieces."""

import math

import numpy as np
import plans
import pytest
import torch
from backends import Emulated, backend_named
from checks import BF16, BOUND, channels_last, check, check_fp8, inputs, normal, padded, same_bits
from hypothesis import given, settings
from hypothesis import strategies as st

import normcupy as nc
from normcupy._frameworks.gpu import BoundedCache
from normcupy.kernels import _pieces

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
        (plans.row_norm, (524288, 128), {"fp8": "e4m3", "fp8_block": 128}, True),
        (plans.row_norm, (16384, 3840), {"fp8": "e4m3", "fp8_block": 96}, False),
        (plans.row_norm, (32, 64, 512, 64), {"axis": (1, 3), "weight": (64, 1, 64)}, False),
        (plans.group_norm, (1, 128, 1024, 1024), {"channels_last": True}, True),
        (plans.group_norm, (256, 1280, 16, 16), {"pre_bias": True}, True),
        (plans.group_norm, (4096, 1024, 4, 4), {"pre_bias": True}, False),
        (plans.group_norm, (1 << 20, 64), {}, False),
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
    st.sampled_from(list(plans.CARDS.values())),
    st.builds(lambda a, b: a << b, st.integers(1, 30), st.integers(0, 11)),
    st.integers(1, 40),
)
def test_scratch_on_any_card_at_any_width(card, width, group_channels):
    rows = (JUST_LARGE // width + 1, width)
    assert_under_a_tenth(plans.row_norm(card, rows, centered=True), rows)
    assert_under_a_tenth(plans.row_norm(card, rows, fp8="e4m3", fp8_block=width), rows)
    images = (JUST_LARGE // (8 * group_channels * width) + 1, 8 * group_channels, width)
    for last in (False, True):
        assert_under_a_tenth(plans.group_norm(card, images, "bfloat16", last, True, 8), images)


@pytest.fixture(
    params=[
        pytest.param("hopper", marks=pytest.mark.no_gpu),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def cutting(request, monkeypatch):
    """A back end on which every input counts as large. The test must cut a call up."""
    backend = backend_named(request.param)
    if isinstance(backend, Emulated):
        runner = backend.emulator
    else:
        from normcupy._frameworks.cupy import ADAPTER as runner
    cuts, plan_pieces = [], _pieces._plan_pieces

    def noting(builder, planner, views, sums, lengths, ends_only=False):
        if lengths and not ends_only:
            cuts.append(lengths)
        return plan_pieces(builder, planner, views, sums, lengths, ends_only=ends_only)

    monkeypatch.setattr(runner, "_routines", BoundedCache())
    monkeypatch.setattr(_pieces, "_LARGE_BYTES", 0)
    monkeypatch.setattr(_pieces, "_MOST_PIECES", 12)
    monkeypatch.setattr(_pieces, "_plan_pieces", noting)
    yield backend
    assert cuts


def test_pieces_of_rows_that_need_a_copy(cutting):
    shape = (3, 5, 4, 16)
    arrays = {
        "x": padded(normal(shape), 4),
        "residual": normal(shape, seed=1),
        "weight": normal((5, 4, 16), seed=2),
        "bias": normal((4, 16), BF16, seed=3),
    }
    check(cutting, "add_layer_norm", arrays, axis=(2, 3))


def test_pieces_in_place(cutting):
    host = padded(normal((11, 4, 16)), 4)
    x, expected = cutting.put(host), nc.rms_norm(cutting.put(host.copy()), axis=(1, 2))
    nc.rms_norm(x, axis=(1, 2), out=x)
    assert same_bits(cutting.get(x), cutting.get(expected))


@pytest.mark.parametrize("layout", [np.array, channels_last])
def test_pieces_of_tiny_images(cutting, layout):
    arrays = inputs("group_norm", (23, 32, 2, 2), BF16) | {"pre_bias": normal((23, 32), seed=6)}
    check(cutting, "group_norm", arrays | {"x": layout(arrays["x"])}, num_groups=4)


@pytest.mark.parametrize("scale", [None, 0.01])
def test_pieces_of_odd_fp8_blocks(cutting, scale):
    arrays = inputs("add_rms_norm", (2, 5, 48), BF16)
    check_fp8(cutting, "add_rms_norm", arrays, {"block": 3, "scale": scale})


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
        assert (a - b).norm() <= BOUND[BF16] * b.norm()
