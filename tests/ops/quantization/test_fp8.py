import itertools

import ml_dtypes
import numpy as np
import oracle
import pytest
from checks import BF16, F32, as_double, call, check_fp8, inputs, normal, padded, same_bits

import normcupy as nc

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


@pytest.mark.parametrize("name", ["add_rms_norm", "swiglu"])
@pytest.mark.parametrize(
    "fp8",
    [
        {},
        {"format": "e5m2"},
        {"block": 128},  # a run of lanes
        {"block": 96},  # whole packs, but not a power of two
        {"block": 3},  # not whole packs
        {"scale": 0.004},  # small enough to saturate
        {"scale": np.array([0.5], F32)},
        {"scale": np.array([[0.5], [2], [3], [0.1], [1]], F32)},
        {"scale": np.array([0.5, 2, 3], F32), "block": 128},
    ],
    ids=lambda fp8: " ".join(f"{key}={np.shape(value) or value}" for key, value in fp8.items()),
)
def test_every_kind_of_scale(backend, name, fp8):
    check_fp8(backend, name, inputs(name, (2, 5, 768 if name == "swiglu" else 384), BF16), fp8)


@pytest.mark.parametrize(("width", "block"), [(128, 128), (384, 128), (40, 20)])
def test_blocks_of_narrow_rows(backend, width, block):
    check_fp8(backend, "rms_norm", inputs("rms_norm", (19, width), BF16), {"block": block})


@pytest.mark.parametrize("block", [7, 20_001, 270_001])
def test_odd_blocks_of_any_length(any_backend, block):
    check_fp8(
        any_backend, "add_layer_norm", inputs("add_layer_norm", (2, 2 * block)), {"block": block}
    )


def test_odd_blocks_with_the_sum_written_over_the_gate(backend):
    x, residual, gate = (backend.put(normal((5, 36), seed=seed)) for seed in range(3))
    options = {"gate": gate, "gate_position": "before", "quantize": nc.FP8(block=9)}
    (values, scale), total = nc.add_rms_norm(x, residual, **options)
    in_place, _ = nc.add_rms_norm(x, residual, residual_out=gate, **options)
    for found, expected in zip((*in_place, gate), (values, scale, total), strict=True):
        assert same_bits(backend.get(found), backend.get(expected))


@pytest.mark.parametrize("block", [32, 3])
def test_found_scales_over_several_normalised_axes(backend, block):
    x = padded(normal((2, 4, 96), mean=1), 8)
    values, scale = nc.layer_norm(backend.put(x), axis=(1, 2), quantize=nc.FP8(block=block))
    y = oracle.evaluate("layer_norm", {"x": as_double(x)}, {"axis": (1, 2)})[0].numpy()
    blocks, scale = y.reshape(2, 4, -1, block), backend.get(scale)
    np.testing.assert_allclose(scale * 448, np.abs(blocks).max(-1), atol=1e-5)
    found = backend.get(values).view(E4M3).astype(F32).reshape(blocks.shape)
    np.testing.assert_allclose(found * scale[..., None], blocks, rtol=1 / 16, atol=1e-5)


@pytest.mark.parametrize("width", [111, 14_336, 40_000, 300_000])
@pytest.mark.parametrize("name", ["add_layer_norm", "geglu"])
def test_a_scale_for_each_row_at_any_width(any_backend, name, width):
    check_fp8(any_backend, name, inputs(name, (2, width * (2 if name == "geglu" else 1)), BF16), {})


@pytest.mark.parametrize("block", [32, 3])
@pytest.mark.parametrize("varies", list(itertools.product((False, True), repeat=3)), ids=str)
def test_given_scales_broadcast_over_several_normalised_axes(backend, block, varies):
    x = normal((2, 4, 96))
    shape = [n if each else 1 for n, each in zip((2, 4, 96 // block), varies, strict=True)]
    scale = np.exp(normal(shape, seed=1)) / 16
    quantize = nc.FP8(scale=backend.put(scale), block=block)
    values, _ = nc.rms_norm(backend.put(x), axis=(1, 2), quantize=quantize)
    y = oracle.evaluate("rms_norm", {"x": as_double(x)}, {"axis": (1, 2)})[0].numpy()
    expected = (y.reshape(2, 4, -1, block) / scale[..., None]).clip(-448, 448).reshape(x.shape)
    found = backend.get(values).view(E4M3).astype(F32)
    np.testing.assert_allclose(found, expected, rtol=1 / 16, atol=2.0**-10)  # half a step


@pytest.mark.parametrize("block", [None, 16, 2])
def test_with_the_other_options(backend, block):
    shape = (2, 32, 5, 8)
    arrays = {"x": normal(shape), "weight": normal((2, 32, 1, 1)), "gate": normal(shape, seed=1)}
    check_fp8(backend, "layer_norm", arrays, {"block": block}, axis=1, weight_offset=1.0)
    check_fp8(
        backend,
        "swiglu",
        {"x": normal((3, 64))},
        {"block": block},
        packing="interleaved",
        limit=1.0,
    )


@pytest.mark.parametrize(("format", "dtype"), [("e4m3", E4M3), ("e5m2", E5M2)])
def test_every_bfloat16_rounds_to_nearest_even_saturates_and_keeps_nan(backend, format, dtype):
    up = np.arange(1 << 16, dtype=np.uint16).view(BF16).reshape(64, -1)
    values, _ = nc.reglu(
        backend.put(np.ones_like(up)), backend.put(up), quantize=nc.FP8(format, 1.0)
    )
    largest = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(invalid="ignore"):
        expected = up.astype(F32).clip(-largest, largest).astype(dtype)
    np.testing.assert_array_equal(backend.get(values).view(dtype).astype(F32), expected.astype(F32))


def test_zeros_get_a_scale_of_one_and_nan_stays(backend):
    x = normal((3, 32))
    x[0], x[1, 5] = 0, np.nan
    values, scale = map(backend.get, nc.rms_norm(backend.put(x), quantize=nc.FP8()))
    values = values.view(E4M3).astype(F32)
    assert scale[0] == 1
    assert not values[0].any()
    assert np.isnan(values[1]).all()
    assert np.abs(values[2]).max() == 448


def test_block_scales_are_column_major_and_out_takes_the_values(backend):
    x, out = backend.put(normal((2, 3, 64))), backend.put(np.zeros((2, 3, 64), np.uint8))
    values, scale = nc.rms_norm(x, quantize=nc.FP8(block=16), out=out)
    assert values is out
    assert scale.strides == (12, 4, 24)
    assert same_bits(
        backend.get(out), backend.get(nc.rms_norm(x, quantize=nc.FP8(block=16))[0]).view(np.uint8)
    )


def test_empty_input(backend):
    values, scale = nc.rms_norm(backend.put(normal((0, 8))), quantize=nc.FP8(scale=0.25))
    assert (values.shape, float(backend.get(scale))) == ((0, 8), 0.25)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [{"scale": 0.02}, {}, {"block": 128}], ids=str)
def test_torchs_scaled_matmul_takes_the_results_as_they_come(fp8):
    import torch

    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("torch's scaled matmul takes all three only on compute capability 9.0")
    x, weight = (torch.randn(rows, 512, device="cuda").bfloat16() for rows in (256, 128))
    (a, a_scale), (b, b_scale) = (
        call("rms_norm", {"x": t}, quantize=nc.FP8(**fp8)) for t in (x, weight)
    )
    product = torch._scaled_mm(a, b.t(), a_scale, b_scale.t(), out_dtype=torch.bfloat16)
    left, right = (
        oracle.row_norm(as_double(t.float().cpu().numpy()), centered=False, eps=1e-6)[0]
        for t in (x, weight)
    )
    expected = left @ right.T
    errors = (product.cpu() - expected).abs()
    assert errors.norm() < 0.05 * expected.norm()
    # Rounding both factors to e4m3 gives each term an independent error of 0.038 of itself.
    deviations = 0.038 * (left**2 @ right.T**2).sqrt()
    assert (errors <= 7 * deviations + 2**-8 * expected.abs()).all()
