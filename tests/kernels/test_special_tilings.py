"""Tilings and pipelines that only some widths, formulas or cards get."""

import itertools

import formulas
import numpy as np
import plans
import pytest
import torch
from backends import TINY_HOPPER, Emulated, backend_named
from checks import BF16, F32, as_double, assert_close, check, inputs, normal, same_bits
from nvrtc import compiled, figure

import normcupy as nc

H200 = plans.H100._replace(bandwidth=36.5, l2_bytes=60 << 20)


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def hopper(request):
    """The emulated card has an H200's clusters and memory."""
    if request.param == "gpu":
        return backend_named("gpu")
    return Emulated("fast", TINY_HOPPER._replace(bandwidth=H200.bandwidth, largest_cluster=16))


@pytest.mark.parametrize("width", [8193, 33_800, 50_257, 151_936])
def test_softmax_in_clusters_of_small_blocks(hopper, width):
    x, dy = normal((2, width), BF16, scale=2), normal((2, width), BF16, seed=1)
    y, pullback = nc.vjp(nc.softmax, hopper.put(x))
    wanted = (leaf := as_double(x).requires_grad_()).softmax(-1)
    (gradient,) = torch.autograd.grad(wanted, leaf, as_double(dy))
    assert_close(hopper.get(y), wanted, what="y")
    assert_close(hopper.get(pullback(hopper.put(dy))[0]), gradient, what="dx")


@pytest.mark.parametrize("width", [33_000, 33_001])
def test_a_wide_row_that_is_read_twice_may_be_replaced(hopper, width):
    @nc.fuse
    def both(x, scale):
        mean = x.mean(-1, keepdims=True)
        return nc.softmax(x) * scale + mean, mean * scale

    x, scale = normal((3, width), F32, mean=0.01), normal((3, 1), F32, seed=1)
    given = hopper.put(x), hopper.put(scale)
    found = both(*given, out=given)
    x, scale = as_double(x), as_double(scale)
    mean = x.mean(-1, keepdim=True)
    for own, wanted in zip(found, (x.softmax(-1) * scale + mean, mean * scale), strict=True):
        torch.testing.assert_close(as_double(hopper.get(own)), wanted, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("with_loss", [False, True])
def test_a_wide_row_with_a_parameter_has_the_same_bits_alone(hopper, with_loss):
    @nc.fuse
    def both(x, bias, labels):
        z = x + bias
        loss = [nc.cross_entropy(z, labels, reduction="none")] if with_loss else []
        return nc.softmax(z), z.mean(-1, keepdims=True), *loss

    def results(rows):
        return map(hopper.get, both(*map(hopper.put, (x[rows], bias, labels[rows]))))

    x, bias, labels = normal((4, 33_000)), normal((33_000,), seed=1), np.arange(4)
    together = list(results(slice(None)))
    for row in (slice(k, k + 1) for k in range(4)):
        for alone, whole in zip(results(row), together, strict=True):
            assert same_bits(alone, whole[row])


@pytest.mark.no_gpu
@pytest.mark.parametrize("width", [1280, 3072])
def test_a_centred_norm_among_many_arrays_does_not_spill(width):
    def modulated(m, *arrays):
        y = m.layer_norm(total := sum(arrays[1:5], arrays[0]))
        for each in arrays[5:]:
            y = y * each + each
        return y, total

    (launch,) = plans.fused(plans.H100, [(64, width)] * 8, modulated, "float32")[0].launches
    assert figure(r"(\d+) bytes stack frame", compiled(launch.kernel, 90)[1]) == 0


@pytest.mark.parametrize("width", [1152, 1408, 2560])
@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
def test_a_row_in_few_warps(hopper, op, width):
    check(hopper, op, inputs(op, (5, width), BF16, mean=3))


@pytest.mark.parametrize(
    ("shape", "dtype", "tiling"),
    [
        ((701, 768), BF16, "32 threads per row, 3 x 8 elements per thread, 4 rows"),
        ((487, 1152), BF16, "96 threads per row, 3 x 4 elements per thread, 2 rows"),
        ((643, 1272), BF16, "64 threads per row, 5 x 4 elements per thread, 4 rows"),
        ((323, 2048), BF16, "128 threads per row, 2 x 8 elements per thread, 2 rows"),
        ((483, 2880), BF16, "192 threads per row, 2 x 8 elements per thread, 2 rows"),
        ((1283, 644), F32, "64 threads per row, 3 x 4 elements per thread, 4 rows"),
        ((19, 5124), F32, "704 threads per row, 2 x 4 elements per thread, 2 blocks"),
    ],
)
def test_partial_sums_of_blocks_that_look_ahead(hopper, shape, dtype, tiling):
    plan = plans.row_norm(H200, shape, dtype=np.dtype(dtype).name, centered=True)[1]
    rows, _ = plan.launches
    assert rows.summary.startswith(tiling)
    check(hopper, "layer_norm", inputs("layer_norm", shape, dtype))


def test_a_formula_with_too_many_arrays_for_a_lone_warp(hopper):
    def mixed(m, x, residual, weight, bias):
        y = m.layer_norm(total := x + residual, weight, bias)
        return y, y * 2, total

    shapes = [(37, 768)] * 2 + [(768,)] * 2
    dtypes = BF16, F32, F32, F32
    formulas.check(hopper, mixed, [*map(normal, shapes, dtypes)])


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("width", "centered"),
    [*itertools.product([768, 1152, 2880, 4096], [False, True]), (4608, False), (5120, False)],
)
def test_fast_memory_gets_twelve_warps_that_look_ahead_with_no_spills(width, centered):
    launch = plans.row_norm(H200, (16384, width), centered=centered)[1].launches[0]
    assert launch.blocks * launch.threads >= 12 * 32 * H200.multiprocessors
    assert "LOOKAHEAD = true" in launch.kernel.constants
    assert figure(r"(\d+) bytes stack frame", compiled(launch.kernel, 90)[1]) <= 16


@pytest.mark.no_gpu
def test_only_slower_memory_throttles_a_gated_activation():
    shapes = [(4096, 8192)] * 2
    slow, fast = (
        plans.fused(card, shapes, lambda m, gate, up: m.silu(gate) * up)[0].launches[0]
        for card in (plans.H100, H200)
    )
    assert slow.shared_bytes > fast.shared_bytes == 0


@pytest.mark.no_gpu
@pytest.mark.parametrize("width", [768, 4096])
def test_a_new_count_of_rows_compiles_nothing(width):
    few, many = (plans.row_norm(H200, (rows, width))[1] for rows in (16, 16384))
    assert few.kernels == many.kernels
