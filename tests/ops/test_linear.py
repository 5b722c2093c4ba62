"""`nc.linear`, alone and inside formulas, on NumPy, the emulator and the GPU."""

import numpy as np
import pytest
import torch
from backends import Producer, backend_named
from checks import BF16, F16, F32, F64, as_double, assert_close, normal, same_bits
from torch.nn import functional

import normcupy as nc


def weight_of(height, width, dtype, seed=0):
    return normal((height, width), dtype, scale=width**-0.5, seed=seed)


def normed(x, gain, dtype):
    """h in float64, after the rounding that the plain function would give it."""
    h = functional.rms_norm(as_double(x), x.shape[-1:], as_double(gain), 1e-6)
    return as_double(h.numpy().astype(dtype))


def run(backend, function, *arrays, launches=None, **options):
    before = len(backend.emulator.launches) if hasattr(backend, "emulator") else None
    results = function(*map(backend.put, arrays), **options)
    if before is not None and launches is not None:
        assert [each.kernel.name for each in backend.emulator.launches[before:]] == launches
    return [*map(backend.get, results)] if isinstance(results, tuple) else backend.get(results)


@nc.fuse
def qkv(x, gain, q, k, v, bias):
    h = nc.rms_norm(x, gain)
    return nc.linear(h, q, bias), nc.linear(h, k), nc.linear(h, v)


@nc.fuse
def mlp_in(x, gain, gate, up):
    h = nc.rms_norm(x, gain)
    return nc.swiglu(nc.linear(h, gate), nc.linear(h, up))


@nc.fuse
def doubled_linear(x, weight):
    return nc.linear(x * 2, weight)


@nc.fuse
def with_residual(x, weight, residual, scale):
    return residual + nc.linear(x, weight) * scale


@pytest.mark.parametrize(
    ("leading", "width", "height", "dtypes"),
    [
        ((), 64, 24, (BF16, BF16)),
        ((1,), 1096, 200, (BF16, BF16)),
        ((8,), 2312, 70, (BF16, BF16)),
        ((2, 1, 3), 136, 1, (F16, F16)),
        ((5,), 37, 19, (F16, F16)),
        ((3,), 1, 9, (F32, F32)),
        ((1, 1), 1100, 50, (F32, F32)),
        ((7,), 72, 33, (F32, BF16)),
        ((2,), 66, 17, (F64, F64)),
    ],
)
def test_a_few_rows_take_one_kernel(any_backend, leading, width, height, dtypes):
    x, weight = normal((*leading, width), dtypes[0]), weight_of(height, width, dtypes[1])
    bias = normal(height, dtypes[1])
    y = run(any_backend, nc.linear, x, weight, bias, launches=["linear"])
    assert y.dtype == dtypes[0]
    expected = functional.linear(*map(as_double, (x, weight, bias)))
    assert_close(y, expected, sizes=torch.tensor(2.0))


@pytest.mark.parametrize("dtype", [BF16, F16, F32, F64])
@pytest.mark.parametrize("has_bias", [False, True])
def test_more_rows_take_the_frameworks_product(real_backend, dtype, has_bias):
    arrays = [normal((3, 5, 40), dtype), weight_of(24, 40, dtype), *[normal(24, dtype)] * has_bias]
    y = run(real_backend, nc.linear, *arrays)
    assert y.dtype == dtype
    assert_close(y, functional.linear(*map(as_double, arrays)), steps=1 + has_bias)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[:, 1:-7],
        lambda a: a[::-1, 8:],
        lambda a: np.ascontiguousarray(a[:, 8:].T).T,
        lambda a: np.broadcast_to(a[:1, 8:], a[:, 8:].shape),
    ],
    ids=["misaligned", "reversed", "transposed", "broadcast"],
)
@pytest.mark.parametrize("rows", [4, 12])
def test_arrays_may_have_any_strides(backend, view, rows):
    x, weight = view(normal((rows, 72), BF16)), view(weight_of(20, 72, BF16))
    residual, launches = view(normal((rows, 28), BF16)), ["linear"] if rows == 4 else None
    y = run(backend, with_residual, x, weight, residual, launches=launches, scale=0.5)
    expected = as_double(residual) + as_double(x) @ as_double(weight).T * 0.5
    assert_close(y, expected, steps=1 if launches else 2)


@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize("width", [96, 1040])
def test_three_weights_of_different_heights_share_a_norm(any_backend, rows, width):
    x, gain, bias = normal((rows, width), F16), normal(width, F16, mean=1), normal(40, F16)
    weights = [weight_of(n, width, F16, seed) for seed, n in enumerate((40, 12, 12))]
    found = run(
        any_backend, qkv, x, gain, *weights, bias, launches=["linear"] if rows < 9 else None
    )
    for y, weight, added in zip(found, weights, (as_double(bias), 0, 0), strict=True):
        assert_close(y, normed(x, gain, F16) @ as_double(weight).T + added, steps=2)


@pytest.mark.parametrize(
    ("rows", "width", "launches"),
    [
        (1, 256, ["linear"]),
        (8, 256, ["linear"]),
        (2, 20000, ["fused_forward", "linear"]),
        (9, 64, None),
    ],
)
def test_gate_and_up_meet_in_their_activation(backend, rows, width, launches):
    x, gain = normal((rows, width), BF16), normal(width, BF16, mean=1)
    gate, up = (weight_of(44, width, BF16, seed) for seed in range(2))
    y = run(backend, mlp_in, x, gain, gate, up, launches=launches)
    h = normed(x, gain, BF16)
    assert_close(y, functional.silu(h @ as_double(gate).T) * (h @ as_double(up).T), steps=2)
    assert same_bits(y, run(backend, mlp_in, x, gain, gate, up))


@pytest.mark.parametrize("rows", [2, 12])
def test_a_prologue_may_reduce_twice_and_store_its_own_results(backend, rows):
    @nc.fuse
    def block(x, update, weight, keep):
        h, total = nc.add_layer_norm(update, x)
        y = nc.linear(nc.softmax(h), weight)
        return total, total.mean(-1, keepdims=True), nc.math.where(keep, y, -1.0), y > 0

    x, update = (normal((rows, 3, 48), seed=seed)[:, :2] for seed in range(2))
    weight, keep = normal((11, 48)), normal((rows, 1, 11)) > 0
    launches = ["linear"] if rows == 2 else None
    total, mean, y, signs = run(backend, block, x, update, weight, keep, launches=launches)
    expected = as_double(x) + as_double(update)
    assert_close(total, expected)
    assert_close(mean, expected.mean(-1, keepdim=True), sizes=torch.tensor(1.0))
    product = functional.layer_norm(expected, (48,), eps=1e-5).softmax(-1) @ as_double(weight).T
    assert_close(y, product.where(torch.from_numpy(keep), -1))
    assert (signs == (product > 0).numpy()).all()


def test_a_prologue_may_rotate_drop_out_or_reduce_another_axis(backend):
    x, weight, table = normal((4, 16)), weight_of(9, 16, F32), normal((4, 8))
    for prologue in (
        lambda x, t: nc.rope(x, t, t),
        lambda x, t: nc.dropout(x, 0.5, key=3),
        lambda x, t: nc.rms_norm(x, axis=0),
    ):
        fused = nc.fuse(lambda x, t, w, f=prologue: nc.linear(f(x, t), w))
        expected = as_double(run(backend, prologue, x, table)) @ as_double(weight).T
        assert_close(run(backend, fused, x, table, weight), expected)


def test_what_one_kernel_cannot_finish_is_done_in_stages(backend):
    x, weight, wide = normal((2, 16)), weight_of(16, 16, F32), normal((3, 2, 16))
    h = functional.rms_norm(as_double(x), (16,), eps=1e-6)
    post_norm = nc.fuse(lambda x, w: (h := nc.rms_norm(x)) + nc.linear(h, w))
    assert_close(run(backend, post_norm, x, weight), h + h @ as_double(weight).T)
    y = run(backend, with_residual, x, weight, wide, scale=2.0)
    assert_close(y, as_double(wide) + as_double(x) @ as_double(weight).T * 2)


@pytest.mark.parametrize("rows", [2, 12])
def test_a_value_of_each_of_xs_rows_may_scale_its_product(backend, rows):
    late_norm = nc.fuse(lambda x, w: nc.linear(x, w) / (x * x).mean(-1, keepdims=True) ** 0.5)
    x, weight = normal((rows, 16)), weight_of(10, 16, F32)
    expected = functional.rms_norm(as_double(x), (16,), eps=0) @ as_double(weight).T
    assert_close(run(backend, late_norm, x, weight), expected)


def test_a_variance_may_scale_a_product(backend):
    scaled = nc.fuse(lambda x, w: nc.linear(x, w) * x.var(-1, keepdims=True, ddof=1))
    x, weight = normal((3, 16)), weight_of(10, 16, F32)
    expected = as_double(x) @ as_double(weight).T * as_double(x).var(-1, keepdim=True)
    assert_close(run(backend, scaled, x, weight), expected)


def test_a_float64_rows_value_is_not_rounded_for_a_narrower_result(backend):
    @nc.fuse
    def narrow(x, weight):
        y = nc.linear(x, weight)
        return (y - x.mean(-1, keepdims=True)).astype("float32"), y >= x.max(-1, keepdims=True)

    x = normal((3, 16), F64, mean=1e6)
    centred, is_largest = run(backend, narrow, x, np.eye(16))
    assert_close(centred, as_double(x - x.mean(-1, keepdims=True)))
    assert (is_largest == (x == x.max(-1, keepdims=True))).all()


@pytest.mark.parametrize("rows", [2, 12])
def test_a_sum_of_integers_beside_a_float64_product_is_exact(backend, rows):
    both = nc.fuse(lambda x, w, n: (nc.linear(x, w), n.sum(-1, keepdims=True)))
    counts = np.full((rows, 1001), 30001, "int32")
    _, total = run(backend, both, normal((rows, 1001), F64), weight_of(3, 1001, F64), counts)
    assert (total == 1001 * 30001).all()


def test_a_prologue_of_its_own_stores_results_that_are_smaller_than_its_arrays(backend):
    both = nc.fuse(lambda x, w, wide, gain: (nc.linear(x * gain, w), wide + x, gain + 1))
    arrays = normal((4, 16)), weight_of(10, 16, F32), normal((3, 4, 16)), normal(16)
    x, weight, wide, gain = map(as_double, arrays)
    expected = x * gain @ weight.T, wide + x, gain + 1
    for found, exact in zip(run(backend, both, *arrays), expected, strict=True):
        assert_close(found, exact)


@pytest.mark.parametrize("rows", [2, 12])
def test_a_wider_result_has_the_sums_precision(backend, rows):
    x, weight = normal((rows, 64), BF16), weight_of(10, 64, BF16)
    y = run(backend, nc.linear, x, weight, dtype="float32")
    assert y.dtype == F32
    assert_close(y, as_double(x) @ as_double(weight).T)


@pytest.mark.parametrize("shapes", [((0, 8), (4, 8)), ((2, 0), (4, 0)), ((2, 8), (0, 8))])
def test_arrays_may_be_empty(real_backend, shapes):
    x, weight = (np.ones(shape, F32) for shape in shapes)
    bias = normal(len(weight))
    assert same_bits(run(real_backend, nc.linear, x, weight, bias), x @ weight.T + bias)


def test_one_rows_infinity_reaches_no_other(backend):
    x, weight = normal((3, 40), BF16), weight_of(9, 40, BF16)
    x[1, -1], weight[4, -1] = np.inf, np.nan
    finite = np.isfinite(run(backend, nc.linear, x, weight).astype(F32))
    assert (finite == np.outer(np.arange(3) != 1, np.arange(9) != 4)).all()


@pytest.mark.parametrize("rows", [2, 12])
def test_out_may_be_an_input_or_narrower(backend, rows):
    x, weight = normal((rows, 48)), weight_of(48, 48, F32)
    expected = as_double(x) + as_double(x) @ as_double(weight).T
    own, narrow = backend.put(x), backend.put(np.zeros(x.shape, F16))
    assert with_residual(own, backend.put(weight), own, 1.0, out=narrow) is narrow
    assert with_residual(own, backend.put(weight), own, 1.0, out=own) is own
    assert_close(backend.get(narrow), expected)
    assert_close(backend.get(own), expected)


@pytest.mark.parametrize("rows", [2, 12])
def test_nothing_is_written_if_a_weight_or_an_out_does_not_fit(backend, rows):
    x, gain, weight, bias = map(backend.put, map(normal, ((rows, 16), 16, (8, 16), 8)))
    outs = [backend.put(np.zeros((rows, n), F32)) for n in (8, 8, 7)]
    with pytest.raises(ValueError, match=r"^v has shape \(8, 15\), and multiplies an x"):
        qkv(x, gain, weight, weight, weight[:, 1:], bias, out=(outs[0], None, None))
    with pytest.raises(ValueError, match=r"out\[2\] has shape"):
        qkv(x, gain, weight, weight, weight, bias, out=tuple(outs))
    with pytest.raises(ValueError, match=r"out\[2\] overlaps out\[1\]"):
        qkv(x, gain, weight, weight, weight, bias, out=(*outs[:2], outs[1]))
    assert not any(backend.get(each).any() for each in outs)


@pytest.mark.parametrize("rows", [2, 12])
def test_out_may_hold_bools_or_integers(backend, rows):
    signs = nc.fuse(lambda x, w: (positive := nc.linear(x, w) > 0, positive.astype("int32") - 1))
    x, weight = normal((rows, 16)), normal((8, 16))
    outs = tuple(backend.put(np.zeros((rows, 8), dtype)) for dtype in (bool, "int32"))
    signs(backend.put(x), backend.put(weight), out=outs)
    expected = (as_double(x) @ as_double(weight).T > 0).numpy()
    assert (backend.get(outs[0]) == expected).all()
    assert (backend.get(outs[1]) == expected - 1).all()


def test_an_error_of_a_plain_call_cites_no_line_of_ours():
    with pytest.raises(TypeError, match=r"^weight has dtype int64; use one of [\w, ]+$"):
        nc.linear(normal(8), np.ones((4, 8), "int64"))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: nc.rms_norm(nc.linear(x, w)), "only elementwise steps"),
        (lambda x, w: nc.linear(x, w).sum(-1, keepdims=True), "only elementwise steps"),
        (lambda x, w: nc.quantize(nc.linear(x, w), nc.FP8()), "cannot quantise"),
        (lambda x, w: nc.linear(nc.linear(x, w), w), "the same input"),
        (lambda x, w: nc.linear(x, w) + nc.linear(x * 2, w), "the same input"),
        (lambda x, w: nc.linear(x, w * 2), "as it was passed"),
        (lambda x, w: nc.swiglu(nc.linear(x, w)), "pass `up` apart"),
        (lambda x, w: nc.linear(w, x), "weight has 1 axes"),
        (lambda x, w: nc.linear(x > 0, w), "x has dtype bool"),
    ],
)
def test_a_formula_that_a_product_cannot_serve_raises_at_its_line(function, message):
    with pytest.raises((TypeError, ValueError), match=f"(?s){message}.*test_linear.py"):
        nc.fuse(function)(normal(8), normal((8, 8)))


@pytest.mark.parametrize("rows", [2, 12])
def test_a_masked_array_is_refused(rows):
    with pytest.raises(TypeError, match="masked array"):
        nc.linear(np.ma.array(normal((rows, 8)), mask=True), normal((4, 8)))


def test_a_formula_takes_at_most_three_weights():
    with pytest.raises(ValueError, match="more than 3 products"):
        nc.fuse(lambda x, *ws: tuple(nc.linear(x, w) for w in ws))(normal(8), *normal((4, 2, 8)))


def test_explain_shows_one_kernel_or_the_stages():
    few, more = (
        nc.explain(mlp_in, *map(normal, ((rows, 64), 64, (32, 64), (32, 64)))) for rows in (8, 9)
    )
    assert [step.kernel for step in few.steps] == ["linear"]
    stages = ["fused_forward", "matrix product", "matrix product", "fused_forward"]
    assert [step.kernel for step in more.steps] == stages
    assert more.formulas[0].startswith("Formula of x: float32[9, 64], gain: float32[64]")


@pytest.mark.parametrize("rows", [2, 12])
def test_out_may_have_nothing_but_dlpack(rows):
    x, weight, out = normal((rows, 16)), normal((4, 16)), np.zeros((rows, 4), F32)
    nc.linear(x, weight, out=Producer(out))
    assert_close(out, as_double(x) @ as_double(weight).T)


@pytest.mark.parametrize("rows", [2, 12])
def test_nc_grad_differentiates_it(real_backend, rows):
    arrays = [normal((rows, 24)), normal(24), weight_of(10, 24, F32), weight_of(10, 24, F32, 1)]
    found = nc.grad(lambda all: mlp_in(*all).sum())([*map(real_backend.put, arrays)])
    x, gain, gate, up = doubles = [as_double(each).requires_grad_() for each in arrays]
    h = functional.rms_norm(x, (24,), gain, 1e-6)
    (functional.silu(h @ gate.T) * (h @ up.T)).sum().backward()
    for gradient, each in zip(found, doubles, strict=True):
        assert_close(real_backend.get(gradient), each.grad, steps=2)


@pytest.mark.gpu
@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize(
    ("rows", "height", "product"),
    [(1, 1024, nc.linear), (1, 8192, nc.linear), (8, 1024, doubled_linear)],
    ids=["small", "large", "with a prologue"],
)
def test_a_weight_that_the_previous_kernel_has_just_written_is_read(
    rows, height, product, in_graph
):
    """Our kernels let the next one start early, and the product prefetches before it waits."""
    cupy, gpu = pytest.importorskip("cupy"), backend_named("gpu")
    scaled = nc.fuse(lambda a, factor: a * factor)
    x = gpu.put(np.full((rows, 1024), 1 if product is nc.linear else 0.5, F16))
    source, factors = gpu.put(np.ones((height, 1024), F16)), gpu.put(np.arange(40, dtype=F16))
    weight, ys = cupy.zeros_like(source), cupy.zeros((40, rows, height), F16)

    def steps():
        for factor, y in zip(factors[:, None], ys, strict=True):
            product(x, scaled(source, factor, out=weight), out=y)

    with cupy.cuda.Stream() as stream:
        steps()
        if in_graph:
            stream.begin_capture()
            steps()
            graph = stream.end_capture()
            ys[...] = 0
            graph.launch(stream)
        else:
            steps()
        assert (ys.get() == 1024 * np.arange(40)[:, None, None]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("narrow", [BF16, F16])
def test_cupys_narrow_product_is_summed_in_float32_and_rounded_once(narrow, is_wide, is_captured):
    """The sum is long, so cuBLAS splits it. Its halves cancel, and float32 adds them exactly."""
    cupy, gpu, draw = pytest.importorskip("cupy"), backend_named("gpu"), np.random.default_rng(0)
    x, weight = draw.integers(0, 3, (16, 32768)), draw.integers(0, 3, (24, 32768))
    weight[:, 16384:] *= -1
    bias = draw.integers(-200, 200, 24)
    arrays = [gpu.put(each.astype(F32).astype(narrow)) for each in (x * 0, weight, bias)]
    source, dtype = gpu.put(x.astype(F32).astype(narrow)), F32 if is_wide else narrow
    cupy.cuda.Device().synchronize()

    def product():
        return nc.linear(*arrays, dtype="float32" if is_wide else None)

    handle = cupy.cuda.get_cublas_handle()
    mode = cupy.cuda.cublas.getMathMode(handle)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        step = nc.capture(product) if is_captured else product
        arrays[0][...] = source
        y = step()
        stream.synchronize()
    np.testing.assert_array_equal(
        gpu.get(y).astype(F32), (x @ weight.T + bias).astype(F32).astype(dtype).astype(F32)
    )
    assert cupy.cuda.cublas.getMathMode(handle) == mode


WITH_A_BIAS = {
    "alone": nc.linear,
    "before a step": nc.fuse(lambda x, w, b: nc.linear(x, w, b) * 3 - 2),
    "read again": nc.fuse(lambda x, w, b: nc.linear(x, w, b) + (b - b)),
    "computed": nc.fuse(lambda x, w, b: nc.linear(x, w, -abs(b))),
    "twice": nc.fuse(lambda x, w, b: nc.linear(x, w, b) * (nc.linear(x, w) > 0)),
    "of one element": lambda x, w, b: nc.linear(x, w, b[:1]),
    "with two axes": lambda x, w, b: nc.linear(x, w, b[None]),
    "wider": lambda x, w, b: nc.linear(x, w, b.astype(F32), dtype="float16"),
}


@pytest.mark.parametrize("way", WITH_A_BIAS)
@pytest.mark.parametrize("rows", [2, 12])
def test_a_bias_that_cancels_a_float16_product_leaves_its_last_digits(backend, rows, way):
    x, weight = np.ones((rows, 2), F16), np.array([[2048, 1]] * 3, F16)
    y = run(backend, WITH_A_BIAS[way], x, weight, np.full(3, -2048, F16))
    assert same_bits(y, np.ones((rows, 3), F16))
