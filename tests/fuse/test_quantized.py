"""Quantised results of formulas, against the formats' definitions in float64."""

import io

import jax
import numpy as np
import pytest
import torch
from checks import BF16, F32, normal, same_bits
from formulas import OURS, assert_near, expected, gated_residual
from quantized import assert_quantized

import normcupy as nc
from normcupy._formula import text
from normcupy._ops import FUSED

FORMATS = [
    nc.FP8(),
    nc.FP8("e5m2", block=128, power_of_two=True, row_multiple=4),
    nc.FP8(block=96),
    nc.INT8(0.05),
    nc.MXFP8(swizzle=True),
    nc.NVFP4(8.0),
]


def randoms(*shapes, dtype=BF16):
    return [normal(shape, dtype, seed=seed) for seed, shape in enumerate(shapes)]


def assert_pair(backend, pair, y, format):
    y = y.detach().numpy()
    assert_quantized(*map(backend.get, pair), y, format, 1e-5 * np.abs(y).max())


def launches(function, *arguments):
    return [step.kernel for step in nc.explain(function, *arguments).steps if step.kernel != "copy"]


@nc.fuse
def modulated(x, residual, gate, scale, shift, format):
    y, total = gated_residual(OURS, x, residual, gate, scale, shift)
    return nc.quantize(y, format), total


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_after_a_norm_and_in_place(backend, format):
    arrays = randoms(*[(2, 5, 384)] * 2, *[(2, 1, 384)] * 3)
    given = [*map(backend.put, arrays)]
    pair, total = modulated(*given, format, out=(None, given[1]))
    y, wanted = expected(gated_residual, arrays)
    assert_pair(backend, pair, y, format)
    assert total is given[1]
    assert_near(backend.get(total), wanted, "total", F32)
    assert len(launches(modulated, *given, format)) == 1 + (getattr(format, "block", 0) == 96)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_with_no_norm(backend, format):
    arrays = randoms((7, 768), (7, 1))
    pair = nc.fuse(lambda x, w: nc.quantize(nc.swiglu(x) * w, format))(*map(backend.put, arrays))
    assert_pair(backend, pair, *expected(lambda m, x, w: m.swiglu(x) * w, arrays), format)


@pytest.mark.parametrize(
    ("format", "options", "count"),
    [
        (nc.FP8(block=128), {}, 1),
        (nc.NVFP4(swizzle=True), {"rotary_dim": 64}, 1),
        (nc.MXFP8(), {"interleaved": True}, 1),
        (nc.MXFP8(swizzle=True), {"rotary_dim": 32}, 2),
    ],
    ids=str,
)
def test_after_rope(backend, format, options, count):
    def formula(m, x, table):
        return m.rope(m.rms_norm(x), table, table * 2, **options)

    arrays = randoms((3, 2, 128), (3, 1, options.get("rotary_dim", 128) // 2))
    function = nc.fuse(lambda *given: nc.quantize(formula(OURS, *given), format))
    assert_pair(backend, function(*map(backend.put, arrays)), *expected(formula, arrays), format)
    assert len(launches(function, *arrays)) == count


@pytest.mark.parametrize("width", [64, 20_000])
def test_several_in_one_formula(any_backend, width):
    def formula(m, x, weight):
        return x * weight, m.layer_norm(x), m.rms_norm(x + weight)

    formats = nc.INT8(), nc.FP8(), nc.MXFP8()
    function = nc.fuse(lambda *given: tuple(map(nc.quantize, formula(OURS, *given), formats)))
    arrays = randoms((3, width), (width,))
    pairs = function(*map(any_backend.put, arrays))
    for each in zip(pairs, expected(formula, arrays), formats, strict=True):
        assert_pair(any_backend, *each)


@pytest.mark.parametrize("axis", [1, (1, 2)])
@pytest.mark.parametrize("format", [nc.INT8(), nc.NVFP4(swizzle=True), nc.FP8(block=32)], ids=str)
def test_a_norm_quantises_over_its_own_axes(backend, axis, format):
    (x,) = randoms((3, 32, 64))
    pair = nc.fuse(lambda x: nc.rms_norm(x + 1, axis=axis, quantize=format))(backend.put(x))
    (y,) = expected(lambda m, x: m.rms_norm(x + 1, axis=axis), [x])
    values, scale, y = (*map(backend.get, pair), y.detach().numpy())
    if axis == 1:
        values, scale, y = (a.swapaxes(1, 2) if a.ndim == 3 else a for a in (values, scale, y))
    elif isinstance(format, nc.INT8):
        values, scale, y = (a.reshape(3, -1) for a in (values, scale, y))
    assert_quantized(values, scale, y, format, 1e-5 * np.abs(y).max())


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (nc.INT8, (4, 1)),
        (lambda scale: nc.FP8(scale=scale, block=32), (2,)),
        (nc.NVFP4, (1,)),
        (nc.NVFP4, None),
        (lambda scale: nc.FP8(scale=scale * 2), None),
    ],
)
def test_a_scale_may_be_an_argument(backend, make, shape):
    (x,) = randoms((4, 64))
    function = nc.fuse(lambda x, scale: nc.swiglu(x, x, quantize=make(scale)))
    for size in (0.25, 0.125):
        scale = size if shape is None else size + np.abs(normal(shape))
        pair = function(backend.put(x), scale if shape is None else backend.put(scale))
        assert_pair(backend, pair, *expected(lambda m, x: m.swiglu(x, x), [x]), make(scale))


@pytest.mark.parametrize("is_alone", [False, True])
def test_a_result_may_replace_a_scale_for_each_element(backend, is_alone):
    def function(x, scale):
        pair = nc.rms_norm(x, quantize=nc.FP8(scale=scale, block=1))
        return (x * 2, pair) if is_alone else (x * 2, pair, nc.quantize(x, nc.INT8()))

    x, scale = normal((5, 12)), np.full((5, 12), 0.25, F32)
    target = backend.put(scale)
    out = (target, None, None)[: 3 - is_alone]
    _, (values, _), *_ = nc.fuse(function)(backend.put(x), target, out=out)
    (y,) = expected(lambda m, x: m.rms_norm(x), [x])
    assert_pair(backend, (values, backend.put(scale)), y, nc.FP8(scale=scale, block=1))
    assert same_bits(backend.get(target), x * 2)


def test_out_takes_the_values(real_backend):
    x, out = map(real_backend.put, (*randoms((4, 64)), np.zeros((4, 64), np.int8)))
    function = nc.fuse(lambda x: nc.quantize(x, nc.INT8()))
    values, scale = function(x, out=out)
    assert values is out
    assert same_bits(real_backend.get(out), real_backend.get(nc.quantize(x, nc.INT8())[0]))
    with pytest.raises(TypeError, match="always allocated"):
        function(x, out=(out, scale))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, s: nc.quantize(x, nc.FP8())[0] * 2, "cannot compute with"),
        (lambda x, s: nc.rms_norm(nc.quantize(x, nc.FP8())[1]), "cannot compute with"),
        (lambda x, s: nc.quantize(nc.rms_norm(x, axis=0), nc.FP8()), "split it in two"),
        (lambda x, s: nc.quantize(nc.rms_norm(x, axis=0), nc.MXFP8()), "along the last axis"),
        (lambda x, s: nc.quantize(x, nc.FP8(scale=s * 2)), "as it was passed"),
        (lambda x, s: nc.quantize(x, nc.FP8(scale=s)), "must broadcast"),
        (lambda x, s: nc.quantize(x, nc.FP8(block=48)), "must divide"),
        (lambda x, s: (nc.quantize(s, nc.FP8()), x), "whole shape"),
        (lambda x, s: [nc.quantize(x, nc.INT8())], "must return an array"),
        (lambda x, s: tuple(nc.quantize(x + k, nc.INT8()) for k in range(5)), "counting scales"),
    ],
)
def test_what_a_formula_cannot_quantise(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nc.fuse(function)(*randoms((4, 64), (64,), dtype=F32))


def test_a_bad_number_and_a_gradient_are_refused():
    (x,) = randoms((4, 64), dtype=F32)
    function = nc.fuse(lambda x, scale: (nc.quantize(x, nc.INT8(scale)), x * 2))
    for scale in (-1.0, -np.inf, np.nan):
        with pytest.raises(ValueError, match="scale must be"):
            function(x, scale)
    with pytest.raises(TypeError, match="no gradient"):
        nc.grad(lambda x: function(x, 1.0)[1].sum())(x)
    with pytest.raises(TypeError, match="no gradient"):
        function(torch.from_numpy(x).requires_grad_(), 1.0)
    with pytest.raises(TypeError, match="no gradient"):
        jax.grad(lambda x: function(x, 1.0)[1].sum())(x)


@pytest.mark.parametrize(
    "steps",
    [
        "quantize:e4m3,float32,0,0,0,0 0;result:float32 1",
        "quantize:e3m4,float32,0,0,1,0 0;result:float32 1",
        "quantize:int8,e8m0,32,0,1,0 0;result:float32 1",
        "quantize:int8,float32,0,0,1,0 0 0;result:float32 1",
        "quantize:int8,float32,0,0,1,0 0;abs 1;result:float32 2",
    ],
)
def test_a_damaged_stored_format_is_refused(steps):
    def results(steps):
        x = nc._base.layout.Spec((4, 64), (64, 1), "float32")
        return FUSED.results({"x": x}, FUSED.options_type(f"1;array:0;{steps}"))

    assert [*results("quantize:int8,float32,0,0,1,0 0;result:float32 1")] == [*text.RESULTS[:2]]
    with pytest.raises(ValueError, match=r"formula|format"):
        results(steps)


@nc.fuse
def normalised(x, weight):
    return nc.rms_norm(x * 2, weight, quantize=nc.INT8())


def test_in_torch_and_jax(device):
    class Model(torch.nn.Module):
        def forward(self, x, weight):
            return normalised(x, weight)

    arrays = randoms((2, 4, 64), (64,), dtype=F32)
    (y,) = expected(lambda m, x, weight: m.rms_norm(x * 2, weight), arrays)
    tensors = tuple(torch.from_numpy(each).to(device) for each in arrays)
    torch.export.save(torch.export.export(Model(), tensors), file := io.BytesIO())
    given = jax.device_put(arrays, jax.devices(device)[0])
    for pair in (
        normalised(*tensors),
        torch.compile(Model(), backend="aot_eager", fullgraph=True)(*tensors),
        torch.export.load(io.BytesIO(file.getvalue())).module()(*tensors),
        torch.vmap(normalised, (0, None))(*tensors),
        jax.jit(normalised)(*given),
        jax.vmap(normalised, (0, None))(*given),
    ):
        on_host = [np.asarray(each.cpu() if torch.is_tensor(each) else each) for each in pair]
        assert_quantized(*on_host, y.detach().numpy(), nc.INT8(), 1e-4)
