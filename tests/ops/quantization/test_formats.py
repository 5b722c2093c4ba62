"""`quantize`, and the formats that came after FP8, on NumPy and on the kernels."""

import dataclasses
import pickle

import ml_dtypes
import numpy as np
import oracle
import pytest
from checks import BF16, F16, F32, F64, as_double, call, inputs, normal, padded, same_bits, shifted
from quantized import assert_quantized, decoded, description, nearest, unswizzled

import normcupy as nc

FORMATS = {
    "fp8 powers": nc.FP8("e5m2", power_of_two=True),
    "deepgemm": nc.FP8(block=128, power_of_two=True, row_multiple=4),
    "int8": nc.INT8(),
    "int8 number": nc.INT8(0.01),
    "mxfp8": nc.MXFP8(),
    "mxfp8 swizzled": nc.MXFP8("e5m2", swizzle=True),
    "nvfp4": nc.NVFP4(),
    "nvfp4 swizzled": nc.NVFP4(37.0, swizzle=True),
}
EVERY_FORMAT = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
SMALL_BLOCKS = pytest.mark.parametrize(
    "format", [nc.MXFP8(swizzle=True), nc.NVFP4(8.0, swizzle=True)], ids=["mxfp8", "nvfp4"]
)


def placed(backend, format):
    arrays = {k: backend.put(v) for k, v in vars(format).items() if isinstance(v, np.ndarray)}
    return dataclasses.replace(format, **arrays)


def quantize(backend, y, format):
    return [*map(backend.get, nc.quantize(backend.put(y), placed(backend, format)))]


def check(backend, name, arrays, format, **options):
    given = {key: backend.put(array) for key, array in arrays.items()}
    result = call(name, given, quantize=placed(backend, format), **options)
    doubles = {key: as_double(array) for key, array in arrays.items() if key != "residual"}
    if "residual" in arrays:
        result, total = result
        doubles["x"] = as_double(backend.get(total))
        assert same_bits(backend.get(total), arrays["x"] + arrays["residual"])
    axis = np.max(options.get("axis", -1))
    y = oracle.evaluate(name, doubles, options)[0].numpy()
    values, scale, y = (
        np.moveaxis(each, axis, -1) if each.ndim == y.ndim else each
        for each in (*map(backend.get, result), y)
    )
    assert_quantized(values, scale, y, format, 1e-5 * np.abs(y).max())


def spread(shape, dtype=BF16):
    """Each run of 16 has a size of its own."""
    sizes = np.exp2(3 * normal((*shape[:-1], shape[-1] // 16), seed=1)).repeat(16, -1)
    return (normal(shape) * sizes).astype(dtype)


@EVERY_FORMAT
def test_alone(backend, format):
    y = spread((2, 67, 384))
    assert_quantized(*quantize(backend, y, format), y, format)


@EVERY_FORMAT
@pytest.mark.parametrize("name", ["add_layer_norm", "swiglu"])
def test_after_an_op(backend, name, format):
    check(backend, name, inputs(name, (2, 5, 1280), BF16), format)


@SMALL_BLOCKS
@pytest.mark.parametrize(("dtype", "width"), [(F16, 32), (F32, 96), (F64, 32)], ids=str)
def test_other_dtypes_in_narrow_rows(backend, format, dtype, width):
    y = spread((131, width), dtype)
    assert_quantized(*quantize(backend, y, format), y, format)
    check(backend, "rms_norm", {"x": y}, format)


@pytest.mark.parametrize("format", [nc.INT8(), nc.NVFP4(swizzle=True)], ids=["int8", "nvfp4"])
@pytest.mark.parametrize("width", [20_016, 300_000])
def test_wide_rows(backend, format, width):
    y = normal((2, width), BF16)
    assert_quantized(*quantize(backend, y, format), y, format)
    check(backend, "rms_norm", {"x": y}, format)


@SMALL_BLOCKS
def test_any_layout_gives_the_same_bits(backend, format):
    y = spread((3, 5, 64))
    for function in (nc.quantize, lambda y, format: nc.rms_norm(y, quantize=format)):
        expected = [*map(backend.get, function(backend.put(y), format))]
        for view in (shifted(y), padded(y, 3), np.asfortranarray(y)):
            assert all(
                map(same_bits, map(backend.get, function(backend.put(view), format)), expected)
            )


@SMALL_BLOCKS
@pytest.mark.parametrize("axis", [1, (0, 1), (1, 3)], ids=str)
def test_blocks_run_along_the_last_normalised_axis(backend, format, axis):
    check(backend, "layer_norm", {"x": normal((2, 32, 3, 96), mean=1)}, format, axis=axis)


def test_interleaved_halves(backend):
    check(backend, "geglu", {"x": normal((3, 96), BF16)}, nc.NVFP4(), packing="interleaved")


@pytest.mark.parametrize("kind", [nc.INT8, nc.NVFP4])
@pytest.mark.parametrize("shape", [(), (3, 1, 1), (5, 1)], ids=str)
def test_a_scale_that_is_an_array(backend, kind, shape):
    y, format = spread((3, 5, 32)), kind(np.asarray(np.exp(normal(shape)) / 8))
    assert_quantized(*quantize(backend, y, format), y, format)
    check(backend, "rms_norm", {"x": y}, format)


def test_int8_rounds_every_bfloat16_to_even_and_marks_nan(backend):
    y = np.arange(1 << 16, dtype=np.uint16).view(BF16).reshape(64, -1)
    with np.errstate(invalid="ignore"):
        exact = y.astype(F64)
    expected = np.where(np.isnan(exact), -128, nearest(exact, "int8"))
    np.testing.assert_array_equal(quantize(backend, y, nc.INT8(1.0))[0], expected)


def test_e2m1_rounds_ties_to_even_and_saturates(backend):
    sizes = np.arange(0, 6.25, 1 / 16, dtype=F32)
    near = np.concatenate(
        [np.nextafter(sizes, F32.type(-9)), sizes, np.nextafter(sizes, F32.type(9))]
    )
    y = np.stack([near, -near, *[np.full_like(near, 6)] * 14], -1)
    values, scale = quantize(backend, y, nc.NVFP4())
    assert (decoded(scale, "e4m3") == 1).all()
    np.testing.assert_array_equal(decoded(values, "e2m1"), nearest(y.astype(F64), "e2m1"))


@pytest.mark.parametrize(("name", "largest"), [("e4m3", 448), ("e5m2", 57344)])
def test_a_power_of_two_steps_up_just_past_the_largest_value(backend, name, largest):
    edge = F32.type(largest / 8)
    y = (
        np.array([np.nextafter(edge, 0), edge, np.nextafter(edge, np.inf)])
        .repeat(32)
        .reshape(3, 32)
    )
    expected = [[1 / 8], [1 / 8], [1 / 4]]
    assert decoded(quantize(backend, y, nc.MXFP8(name))[1], "e8m0").tolist() == expected
    assert quantize(backend, y, nc.FP8(name, power_of_two=True))[1].tolist() == expected


@pytest.mark.parametrize("name", ["deepgemm", "int8", "mxfp8", "nvfp4"])
def test_zeros_stay_zeros_and_nan_shows(backend, name):
    format, y = FORMATS[name], normal((2, 67, 384), BF16)
    y[0, 0], y[0, 1, 5], y[0, 2, 5], y[0, 3] = 0, np.nan, np.inf, 1e-30
    values, scale = quantize(backend, y, format)
    kind, scales, block, _ = description(format)
    sizes = scale.astype(F64) if scales == "float32" else decoded(scale, scales)
    with np.errstate(invalid="ignore"):
        back = (decoded(values, kind) * sizes.repeat(block or 384, -1))[0]
    assert not back[0].any()
    assert np.isnan(back[1, 5])
    assert not back[2, 5] < 6 * 448
    assert (np.abs(back[3]) < 2e-30).all()
    assert_quantized(values[1], scale[1], y[1], format)


@pytest.mark.parametrize(
    ("rows", "stride"), [((5,), 8), ((2, 3), 8), ((8,), 8), ((1,), 4)], ids=str
)
def test_row_multiple_pads_the_scales_columns(backend, rows, stride):
    y, format = normal((*rows, 96)), nc.FP8(block=32, row_multiple=4)
    values, scale = nc.quantize(backend.put(y), format)
    assert scale.strides[-1] == 4 * stride
    assert rows == (1,) or scale.strides[-2] == 4
    assert_quantized(backend.get(values), backend.get(scale), y, format)


@EVERY_FORMAT
def test_empty_arrays(backend, format):
    values, scale = quantize(backend, normal((0, 128)), format)
    assert values.shape == (0, 64 if isinstance(format, nc.NVFP4) else 128)
    assert scale.size == (format is FORMATS["int8 number"])


def test_numpys_dtypes():
    found = [[each.dtype for each in nc.quantize(normal(128), f)] for f in FORMATS.values()]
    assert found[2] == [np.int8, F32]
    assert found[4] == [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu]
    assert found[6] == [np.uint8, ml_dtypes.float8_e4m3fn]


def test_out_takes_the_values_in_any_layout(backend):
    y, out = backend.put(spread((3, 64))), backend.put(np.zeros((32, 3), np.uint8).T)
    assert nc.quantize(y, nc.NVFP4(), out=out)[0] is out
    assert same_bits(backend.get(out), backend.get(nc.quantize(y, nc.NVFP4())[0]))


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("nc.MXFP8()", ValueError, "block is 32; it must divide the row's 48 columns"),
        ("nc.MXFP8('e2m1')", ValueError, "format is 'e2m1'"),
        ("nc.MXFP8(swizzle=1)", TypeError, "swizzle is 1"),
        ("nc.NVFP4(-1.0)", ValueError, "global_scale must be at least"),
        ("nc.NVFP4(None)", TypeError, "global_scale is None"),
        ("nc.NVFP4(np.ones(3, 'f4'))", ValueError, r"global_scale has shape \(3,\)"),
        ("nc.INT8(np.ones(1))", TypeError, "scale has dtype float64"),
        ("nc.INT8(True)", TypeError, "scale must be a Python number"),
        ("nc.FP8(scale=1.0, power_of_two=True)", ValueError, "used as it is"),
        ("nc.FP8(row_multiple=0)", ValueError, "row_multiple must be at least 1"),
        ("'int8'", TypeError, "format must be a normcupy.FP8"),
    ],
)
def test_bad_input_writes_nothing(code, error, message):
    out = np.zeros((2, 48), np.uint8)
    with pytest.raises(error, match=message):
        nc.quantize(normal((2, 48)), eval(code), out=out)
    assert not out.any()


def test_out_may_not_overlap_y(backend):
    y = backend.put(normal((2, 48)))
    with pytest.raises(ValueError, match="an output must share no memory"):
        nc.quantize(y, nc.INT8(), out=y.view(np.int8)[:, :48])


@EVERY_FORMAT
def test_a_format_survives_pickling(format):
    assert vars(pickle.loads(pickle.dumps(format))) == vars(format)


def test_the_check_notices_faults():
    y, format = spread((3, 64)), nc.NVFP4(swizzle=True)
    values, scale = (each.view(np.uint8) for each in nc.quantize(y, format))
    with pytest.raises(AssertionError, match="a value is wrong"):
        assert_quantized(values << 4 | values >> 4, scale, y, format)
    with pytest.raises(AssertionError, match="a scale is wrong"):
        assert_quantized(values, scale + (scale > 0), y, format)
    with pytest.raises(AssertionError):
        unswizzled(scale + 1, 3, 4)


@pytest.mark.parametrize(
    "format",
    [
        nc.NVFP4(np.array([[np.inf], [448]], F32)),
        nc.NVFP4(np.array([[3e38], [448]], F32)),
        nc.FP8(scale=np.array([[0], [1]], F32)),
        nc.FP8("e5m2", block=16, scale=np.array([[0, 1e-45], [1, 1]], F32)),
        nc.INT8(np.array([[0], [1]], F32)),
    ],
)
def test_zeros_stay_zeros_under_a_scale_from_their_own_amax(backend, format):
    y = np.array([[0], [6]], F32).repeat(32, 1)
    values, scale = quantize(backend, y, format)
    name, scales, *_ = description(format)
    assert decoded(values, name).tolist() == y.tolist()
    if scales == "e4m3":
        assert decoded(scale, scales).tolist() == [[0, 0], [448, 448]]


@pytest.mark.parametrize("format", [nc.NVFP4, nc.INT8, lambda scale: nc.FP8(scale=scale)])
def test_an_extreme_scale_acts_alike_as_a_number_and_as_an_array(backend, format):
    y = backend.put(np.array([[0], [6], [-1e-38]], F32).repeat(32, 1))
    in_formula = nc.fuse(lambda y, scale: nc.quantize(y * 1, format(scale)))
    for scale in (0.0, 0, 1e-41, 1e-60, float("inf"), 1e60):
        with np.errstate(over="ignore"):
            array = backend.put(np.array(scale, F32))
        wanted = nc.quantize(y, format(array))
        for found in (nc.quantize(y, format(scale)), in_formula(y, scale), in_formula(y, array)):
            assert all(map(same_bits, map(backend.get, found), map(backend.get, wanted))), scale


@pytest.mark.parametrize("global_scale", [float("inf"), np.float32("inf")])
def test_a_tensor_of_zeros_takes_an_infinite_global_scale(backend, global_scale):
    y = backend.put(np.zeros((2, 32), F32))
    in_formula = nc.fuse(lambda y, scale: nc.quantize(y * 2, nc.NVFP4(scale)))
    for found in (nc.quantize(y, nc.NVFP4(global_scale)), in_formula(y, global_scale)):
        assert not any(backend.get(each).view(np.uint8).any() for each in found)
