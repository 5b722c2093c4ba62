"""`nc.fuse` and `nc.math`, on NumPy, in the emulator and on the GPU."""

import collections
import inspect
import math
import random
import time

import formulas
import numpy as np
import plans
import pytest
import torch
from checks import BF16, DTYPES, F16, F32, F64, as_double, assert_close, normal, same_bits, shifted
from formulas import check, gated_residual, ours, sandwich, softmax

import normcupy as nc
from normcupy._formula import text
from normcupy._ops import FUSED


def arrays_of(shapes, dtypes=(F32,)):
    return [normal(s, dtypes[k % len(dtypes)], seed=k) for k, s in enumerate(shapes)]


def sandwich_arrays(rows, width, dtypes=(F32,)):
    return arrays_of([(rows, width), (rows, width), (width,), (width,)], dtypes)


@pytest.mark.parametrize(("rows", "width"), [(70, 64), (5, 1001), (3, 12288), (2, 70000)])
def test_two_norms_at_any_width(backend, rows, width):
    check(backend, sandwich, sandwich_arrays(rows, width, (BF16, F32)), eps=1e-3)


@pytest.mark.parametrize("dtype", [F16, F64], ids=str)
def test_parameters_for_each_sample(backend, dtype):
    check(backend, gated_residual, arrays_of([(2, 9, 96)] * 2 + [(2, 1, 96)] * 3, [dtype]))


@pytest.mark.parametrize("shapes", [[(6, 40), ()], [(2, 70000), (2, 1)], [(2, 3, 8), (3, 1)]])
def test_a_sum_and_a_result_for_each_row(backend, shapes):
    x, temperature = arrays_of(shapes)
    check(backend, softmax, [x, np.asarray(np.tanh(temperature))])


@pytest.mark.parametrize("seed", range(24))
def test_random_formulas(backend, seed):
    formula, shapes = formulas.random_formula(seed)
    chance = random.Random(seed)
    arrays = arrays_of(shapes, chance.sample(DTYPES, 2))
    place = chance.randrange(len(arrays))
    arrays[place] = chance.choice((np.asfortranarray, shifted))(arrays[place])
    check(backend, formula, arrays, chance.sample(range(len(arrays)), len(arrays) // 2 + 1))


@pytest.mark.parametrize("axis", [1, (1, 2, 3)], ids=str)
def test_any_axes_with_a_weight_for_each_channel(backend, axis):
    def formula(m, x, weight):
        return m.silu(m.layer_norm(x, axis=axis) * weight)

    check(backend, formula, arrays_of([(2, 24, 6, 8), (24, 1, 1)], [BF16]))


@pytest.mark.parametrize("shapes", [[(5, 1), (8,)], [(), ()], [(8,), (3, 1, 8)], [(1,), (1, 1)]])
def test_no_array_need_have_the_whole_shape(backend, shapes):
    check(backend, lambda m, a, b: (m.tanh(a) * b, a * 2), arrays_of(shapes))


@pytest.mark.parametrize("dtypes", [(BF16,), (F32, F16), (F64,)], ids=str)
@pytest.mark.parametrize("transposed", [(0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("shape", [(3, 37, 96), (2, 64, 32), (1, 96, 70)], ids=str)
def test_arrays_that_disagree_on_their_unit_axis(backend, shape, transposed, dtypes):
    def formula(m, a, b, by_column, by_row):
        return m.silu(a) * by_column + b * by_row, a - b

    arrays = arrays_of([shape, shape, shape[2:], (*shape[:2], 1)], dtypes)
    for place in transposed:
        arrays[place] = np.ascontiguousarray(arrays[place].swapaxes(1, 2)).swapaxes(1, 2)
    check(backend, formula, arrays)


def test_a_formula_at_every_limit(backend):
    shapes = [(6, 32), *[(32,)] * 9, *[(6, 1)] * 6]
    check(backend, formulas.largest, [np.asfortranarray(each) for each in arrays_of(shapes, [F64])])


def test_every_function_of_math(backend):
    x, y = arrays_of([(4, 50)] * 2)
    x[0, :3], y[0, :3] = (0, 1, -0.5), (0, 1, 2)
    check(backend, formulas.every_function, [x, y])


def test_math_outside_a_formula(backend):
    x = np.array([-1e4, -100, -1, 0, 1e-6, 20, 100, 1e4], F32)
    for name in ("softplus", "tanh", "sigmoid", "silu", "gelu"):
        y, pullback = nc.vjp(getattr(nc.math, name), backend.put(x))
        (dx,) = pullback(backend.put(np.ones_like(x)))
        leaf = as_double(x).requires_grad_()
        wanted = getattr(formulas.ORACLE, name)(leaf)
        slopes = torch.autograd.grad(wanted.sum(), leaf)[0]
        np.testing.assert_allclose(backend.get(y), wanted.detach(), rtol=1e-5, atol=1e-30)
        np.testing.assert_allclose(backend.get(dx), slopes, rtol=1e-5, atol=1e-15)
    assert nc.math.sqrt(2.0) == math.sqrt(2)


def test_the_branch_not_taken_gives_no_gradient(backend):
    @nc.fuse
    def entropy(p):
        return nc.math.where(p > 0, -p * nc.math.log(p), 0)

    y, pullback = nc.vjp(entropy, backend.put(np.array([0, -1, 1], F32)))
    assert backend.get(y).tolist() == [0, 0, 0]
    assert backend.get(pullback(backend.put(np.ones(3, F32)))[0]).tolist() == [0, 0, -1]


def test_relu_and_masked_rows_give_finite_gradients(backend):
    root = nc.fuse(lambda x: nc.math.sqrt(nc.math.relu(x)))
    _, pullback = nc.vjp(root, backend.put(np.array([-1, 0, 4], F32)))
    assert backend.get(pullback(backend.put(np.ones(3, F32)))[0]).tolist() == [0, 0, 0.25]

    def formula(m, x, weight, kept):
        return m.where(kept, m.rms_norm(x * weight), 0.0)

    arrays, dy = (
        [*arrays_of([(3, 8), (8,)]), np.array([[1], [0], [1]], F32)],
        normal((3, 8), seed=5),
    )
    _, wanted = formulas.expected(formula, arrays, [dy])
    arrays[0][1, 2] = np.nan
    found = nc.vjp(ours(formula), *map(backend.put, arrays))[1](backend.put(dy))
    for gradient, expected in zip(found, wanted, strict=True):
        assert_close(backend.get(gradient), expected)


def test_a_computed_residual_keeps_its_wider_dtype(backend):
    x, residual = np.ones((2, 8), F16), np.full((2, 8), 4e5, F32)
    formula = nc.fuse(lambda x, r: (*nc.add_rms_norm(x, r * 0.5), r / 100))
    y, total, other = map(backend.get, formula(backend.put(x), backend.put(residual)))
    assert same_bits(y, x)
    assert same_bits(total, residual / 2 + 1)
    assert same_bits(other, residual / 100)


def test_lanes_past_a_rows_end_take_no_part(backend):
    def formula(m, x):
        return m.layer_norm(m.log(x)) + (1 / x).mean(-1, keepdims=True)

    for width in (3, 33, 100):
        check(backend, formula, [np.abs(normal((3, width))) + np.float32(0.5)])


def test_packed_gates(backend):
    def formula(m, x, bias, scale, alpha):
        return m.rms_norm(m.swiglu((x + bias) * scale, alpha=alpha))

    check(backend, formula, arrays_of([(5, 48), (48,), (5, 1)]), alpha=1.702)


def test_rounding_is_where_the_formula_says(backend):
    @nc.fuse
    def formula(x, residual, weight):
        y, total = nc.add_rms_norm(x, residual, weight, rounding="stepwise")
        tiny = x.astype(F32).mean(-1, keepdims=True) * 0 + 1.001
        return (
            y,
            total,
            (x + 256 - 256).astype(F32),
            (x + 256).astype(x.dtype) - 256,
            x * tiny.astype(BF16),
        )

    x, residual, weight = arrays_of([(4, 64), (4, 64), (64,)], [BF16, F32, BF16])
    given = [backend.put(each) for each in (x, residual, weight)]
    y, total, wide, narrow, same = map(backend.get, formula(*given))
    wide_x = x.astype(F32)
    assert same_bits(total, wide_x + residual)
    assert_close(y, formulas.ORACLE.rms_norm(as_double(total), as_double(weight)), steps=2)
    assert same_bits(wide, wide_x + 256 - 256)
    assert same_bits(narrow, ((wide_x + 256).astype(BF16).astype(F32) - 256).astype(BF16))
    assert same_bits(same, x)


def test_masks_and_numbers_of_any_size(backend):
    @nc.fuse
    def formula(mask, x, fill, beta):
        return nc.math.where(mask, x * (1 - beta), fill), nc.math.where(mask, -math.inf, x)

    mask, x = np.array([True, False]), np.array([1, 2], F32)
    for fill, stored in ((-math.inf, -math.inf), (1e300, math.inf), (math.nan, math.nan), (3.0, 3)):
        first, second = formula(backend.put(mask), backend.put(x), fill, 0.999999)
        np.testing.assert_array_equal(backend.get(first), np.float32([1 - 0.999999, stored]))
        assert backend.get(second).tolist() == [-math.inf, 2]


def test_a_weight_offset_may_be_an_argument(backend):
    formula = nc.fuse(lambda x, w, offset: nc.rms_norm(x, w, eps=0, weight_offset=offset))
    x, weight = backend.put(np.array([3, -3], F32)), backend.put(np.array([1, 2], F32))
    for offset in (0.0, 1.0, 0.0):
        found = backend.get(formula(x, weight, offset))
        np.testing.assert_allclose(found, [1 + offset, -2 - offset], rtol=1e-6)


@pytest.mark.parametrize("width", [64, 70000])
def test_in_place(backend, width):
    arrays = sandwich_arrays(2, width)
    x, residual, *weights = map(backend.put, arrays)
    y, total = ours(sandwich)(x, residual, *weights, out=(x, residual))
    assert y is x
    assert total is residual
    for found, wanted in zip((x, residual), formulas.expected(sandwich, arrays), strict=True):
        assert_close(backend.get(found), wanted)


def test_a_small_result_may_replace_an_input_that_all_rows_read(backend, monkeypatch):
    monkeypatch.setattr("normcupy.kernels._pieces._LARGE_BYTES", 0)
    x, weight = arrays_of([(4, 640, 8), (640, 8)])
    given = backend.put(x), backend.put(weight)
    y, _ = nc.fuse(lambda x, w: (x * w, w * 2))(*given, out=(None, given[1]))
    assert same_bits(backend.get(y), x * weight)
    assert same_bits(backend.get(given[1]), weight * 2)


def test_repeats_batches_and_nan(backend):
    def run(x, residual):
        y, pullback = nc.vjp(
            lambda x: ours(sandwich)(x, backend.put(residual), *weights)[0], backend.put(x)
        )
        return [backend.get(each) for each in (y, *pullback(backend.put(residual)))]

    x, residual, *weights = sandwich_arrays(40, 520, [BF16])
    weights = [backend.put(each) for each in weights]
    x[3, 7] = np.inf
    whole = run(x, residual)
    for all_rows, again, one in zip(
        whole, run(x, residual), run(x[5:6], residual[5:6]), strict=True
    ):
        assert same_bits(all_rows, again)
        assert same_bits(all_rows[5:6], one)
        assert (np.isnan(all_rows.astype(F32)) == (np.arange(40) == 3)[:, None]).all()


@pytest.mark.parametrize("shapes", [[(0, 8), (8,)], [(1, 8), (0, 8)], [(3, 0), ()]])
def test_empty_arrays(backend, shapes):
    given = [backend.put(each) for each in arrays_of(shapes)]
    y, pullback = nc.vjp(nc.fuse(lambda a, b: nc.rms_norm(a * b)), *given)
    assert y.shape == np.broadcast_shapes(*shapes)
    for gradient, shape in zip(pullback(y), shapes, strict=True):
        assert same_bits(backend.get(gradient), np.zeros(shape, F32))


@pytest.mark.no_gpu
def test_explain_shows_both_passes_and_their_code():
    explanation = nc.explain(ours(sandwich), *sandwich_arrays(64, 256), eps=0.25)
    assert [step.kernel for step in explanation.steps] == ["fused_forward"]
    assert "rms_normalize(x, 0.25)" in repr(explanation)
    assert "  dw1 = " in repr(explanation)
    assert "<pre>Formula of x: float32[64, 256]" in explanation._repr_html_()
    assert explanation.cuda().count("RowStatistics<false") == 2


@pytest.mark.no_gpu
@pytest.mark.parametrize("small", [(4096,), (8, 1, 4096), (8, 4096, 1), (4096, 4096), ()], ids=str)
@pytest.mark.parametrize("axis", [-1, (-2, -1)], ids=str)
def test_scratch_is_under_a_tenth_of_a_large_input(small, axis):
    def formula(m, x, a, b):
        return m.rms_norm(m.layer_norm(x * a, axis=axis) + b, axis=axis)

    shape = (8, 4096, 4096) if axis == -1 else (512, 8, 64, 4096)
    small = (
        small
        if axis == -1
        else tuple(min(n, m) for n, m in zip(small, (8, 64, 4096)[3 - len(small) :], strict=True))
    )
    for plan in plans.fused(plans.H100, [shape, small, small], formula):
        assert plan.scratch_bytes < 0.1 * 2 * math.prod(shape)


@pytest.mark.no_gpu
def test_a_trace_is_kept_for_each_signature():
    @nc.fuse
    def formula(x, scale, mode=None):
        traces.append(mode)
        return x * scale + (mode is True)

    traces, x = [], np.ones((2, 2), F32)
    calls = [(x, 2.0), (x[:1], 3.0), (x[0], 2.0), (x.astype(F16), 2.0), (x, 2.0, 1), (x, 2.0, True)]
    found = [formula(*each).flat[0] for each in calls * 2]
    assert found == [2, 3, 2, 2, 2, 3] * 2
    assert len(traces) == 5
    assert nc.fuse(lambda x: formula(formula(x, 2.0), x))(x).flat[0] == 2
    assert formula(scale=x, x=3 * x).flat[0] == 3


@pytest.mark.no_gpu
def test_kinds_of_argument_and_result():
    pair = collections.namedtuple("pair", "first second")

    @nc.fuse
    def formula(x, a=1.0, b=0.0, *, number=1.0):
        assert (x * x.astype("float32")).dtype == np.float32
        return pair((x * a + b) * number, nc.math.where(True & (a > b), 2**x, -x))

    x = np.full(2, 3, F16)
    assert formula(x, number=np.float32(2)).first.tolist() == [6, 6]
    assert formula(x, 2.0, 5.0).first.tolist() == [11, 11]
    assert formula(x, 2.0**24 + 1, 2.0**24, number=0).second.tolist() == [8, 8]
    assert nc.math.where(x, np.full(2, 1e5, F32), 0).tolist() == [1e5, 1e5]
    assert nc.math.exp(x=0) == 1


BAD = {
    "branch": lambda x: x if x > 0 else -x,
    "index": lambda x: x[0],
    "matrices": lambda x: x @ x,
    "nc.math": lambda x: np.exp(x),
    "only normcupy's": lambda x: torch.exp(x),
    "another library": lambda x: math.sqrt(x),
    "'reshape'": lambda x: x.reshape(-1),
    "must use the same": lambda x: nc.rms_norm(x) + x.sum(0, keepdims=True),
    "keepdims": lambda x: x.sum(-1),
    "out of range": lambda x: nc.rms_norm(x, axis=2),
    "from outside": lambda x: x * np.ones(4),
    "row norms and gated": lambda x: nc.group_norm(x, 2),
    "eps must be a number": lambda x: nc.rms_norm(x, eps=x),
    "cannot split": lambda x: nc.swiglu(nc.rms_norm(x)),
}


@pytest.mark.no_gpu
@pytest.mark.parametrize("message", BAD)
def test_a_bad_formula_is_refused_at_its_line(message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        nc.fuse(BAD[message])(np.ones((4, 4), F32))
    assert f'{__file__}", line {inspect.getsourcelines(BAD[message])[1]}:' in str(caught.value)


@pytest.mark.no_gpu
def test_bad_calls_and_limits():
    def forever(x):
        while True:
            x = x * x

    def nine_norms(x):
        return sum(nc.rms_norm(x, eps=k) for k in range(9))

    x, add, start = np.ones((4, 4), F32), nc.fuse(lambda a, b: a + b), time.monotonic()
    for message, call in {
        "do not broadcast": lambda: add(x, x[:3]),
        "argument 2 has dtype complex64": lambda: add(x, np.ones(4, np.complex64)),
        "cannot take a list": lambda: add(x, [1]),
        "needs an array": lambda: add(1.0, 2.0),
        "out must be one array": lambda: add(x, x, out=(x, x)),
        "overlaps": lambda: add(x, x[0], out=x),
        "has dtype float64": lambda: add(x, x, out=x.astype(F64)),
        "must return an array": lambda: nc.fuse(lambda x: 1.0)(x),
        "parameter `out`": lambda: nc.fuse(lambda x, out: x),
        "eps must be at least 0": lambda: nc.fuse(lambda x, e: nc.rms_norm(x, eps=e))(x, -1.0),
        "even length": lambda: nc.fuse(lambda x, b: nc.swiglu(x + b))(x, x[0, :2]),
        r"shapes \(4, 1\) hold": lambda: nc.fuse(lambda x: nc.swiglu(x))(x[:, :1]),
        "steps": lambda: nc.fuse(forever)(x),
        "8 norms": lambda: nc.fuse(nine_norms)(x),
        "8 results": lambda: nc.fuse(lambda x: (x,) * 9)(x),
        "16 arrays": lambda: nc.fuse(lambda *all: sum(all))(*[x] * 17),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert (x == 1).all()
    assert time.monotonic() - start < 5


STORED = (
    "1;array:0;number:0;normalize:rms 0 1;array:1;multiply 2 3;constant:0.5;less 4 5;"
    "activate:silu 4;where 6 7 0;row_sum 8;result:float32 8;result:float32 9"
)


@pytest.mark.no_gpu
def test_a_damaged_formula_is_refused_or_runs():
    words = [
        *STORED.replace(";", " ; ").split(),
        "-1",
        "1e999",
        "constant:nan",
        "*/",
        "round:x",
        "",
    ]
    chance, refused = random.Random(0), 0
    arrays = {"x": normal((3, 8)), "a1": normal(8)}
    for _ in range(3000):
        pieces = STORED.replace(";", " ; ").split()
        pieces[chance.randrange(len(pieces))] = chance.choice(words)
        formula = " ".join(pieces).replace(" ; ", ";")
        stored = FUSED.encode(FUSED.make_options(formula, (1e-6,), (-1,)), ())
        try:
            options, _ = FUSED.decode(stored)
        except ValueError as error:
            assert "is damaged" in str(error)
            refused += 1
            continue
        program = text.parse(formula)
        given = [arrays.get(name) if name in program.arrays else None for name in FUSED.inputs]
        numbers = options.numbers[: len(program.numbers)]
        assert nc._frameworks.dispatch.call(FUSED, given, None, (), formula, numbers, (-1,))[0].size
    assert 2000 < refused < 3000


def test_a_float_argument_keeps_the_sign_of_zero(backend):
    x = backend.put(np.ones(4, np.float32))
    times, times_first = nc.fuse(lambda x, by: x * by), nc.fuse(lambda x, by: x * by[0])
    for zero in (0.0, -0.0, 0.0, np.float32(-0.0), np.float32(0), -0.0):
        for y in (times(x, zero), times(x, by=zero), times_first(x, (zero,))):
            assert same_bits(backend.get(y), np.full(4, zero, np.float32))


def test_a_repeat_call_notices_every_change_of_kind():
    function = nc.fuse(lambda x, a=1, b=1: x * (x.ndim * a + 10 * b + 100 * (a is True)))
    x = np.ones(2, np.float32)
    calls = [
        ((x,), {}, 11),
        ((x[None],), {}, 12),
        ((x.astype(np.float16),), {}, 11),
        ((x, 1), {}, 11),
        ((x, True), {}, 111),
        ((x, 2), {}, 12),
        ((x, 3.0), {}, 13),
        ((x, x * 4), {}, 14),
        ((x,), {"a": 2, "b": 3}, 32),
        ((x,), {"b": 2, "a": 3}, 23),
    ]
    for args, kwargs, value in calls + calls[::-1]:
        assert same_bits(function(*args, **kwargs), np.full_like(args[0], value))


def test_a_dtype_in_any_spelling_is_a_constant():
    function, x = nc.fuse(lambda x, dtype: x.astype(dtype)), np.ones(2, np.float32)
    for dtype in (np.dtype("float16"), np.dtype("float64"), np.float16, "float64"):
        assert function(x, dtype).dtype == dtype


@pytest.mark.parametrize("traits", [{}, {"ndim": 1, "dtype": "of its own"}])
def test_an_array_that_has_only_dlpack(traits):
    x = np.array([3.0, -1.0], np.float32)
    methods = {name: getattr(x, name) for name in ("__dlpack__", "__dlpack_device__")}
    foreign, function = type("Foreign", (), methods | traits)(), nc.fuse(lambda a, b: a * b)
    for _ in range(2):
        assert same_bits(function(foreign, b=foreign), x * x)
        assert same_bits(nc.math.abs(foreign), np.abs(x))


@pytest.mark.parametrize("wrt", [None, [1], [2], [0, 3]])
@pytest.mark.parametrize("residual", [(5, 64), (64,)])
def test_add_and_norm_whose_sum_may_be_saved_for_its_terms(backend, residual, wrt):
    shapes = [(64,), (5, 64), residual, (5, 1)]
    arrays = [normal(shape, seed=k) for k, shape in enumerate(shapes)]
    formulas.check(backend, formulas.add_norm, arrays, wrt)


def test_clip_with_no_bounds_gives_a_value_of_its_own():
    def plain(x):
        y = x * 2
        z = y.clip()
        z += 1
        return y

    assert nc.fuse(plain)(np.ones(2)).tolist() == [2, 2]


def test_the_further_functions(backend):
    x, y = normal((5, 40)), normal((40,), seed=1)

    def formula(m, x, y):  # NumPy's arrays have no `amax`, so they cannot give the dtypes.
        return ours(formulas.further_functions)(x, y) if m is formulas.OURS else oracle(m, x, y)

    oracle = formulas.further_functions
    formulas.check(backend, formula, [x, y])


@pytest.mark.parametrize("width", [6, 20_000])
def test_ties_share_a_maximums_gradient_and_nan_stays(backend, width):
    x = -np.abs(normal((3, width))) - 1
    x[0, [1, -1]], x[1], x[2, 3] = -0.5, -np.inf, np.nan
    largest = nc.fuse(lambda x: x.max(-1, keepdims=True))
    y, pullback = nc.vjp(largest, backend.put(x))
    np.testing.assert_equal(backend.get(y)[:, 0], [-0.5, -np.inf, np.nan])
    dx = backend.get(pullback(backend.put(np.ones((3, 1), np.float32)))[0])
    np.testing.assert_allclose(dx[0], (x[0] == -0.5) / 2, rtol=1e-6)
    np.testing.assert_allclose(dx[1], 1 / width, rtol=1e-6)


@pytest.mark.parametrize("width", [16_392, 20_001])
def test_a_wide_row_that_is_only_reduced_takes_one_launch(any_backend, width):
    formulas.check(any_backend, formulas.row_summary, [normal((3, width), mean=0.5)])
    assert len(nc.explain(ours(formulas.row_summary), normal((3, width))).steps) == 1
