"""RoPE and the norm of q and k, alone and inside a formula, against the float64 oracle."""

import functools
import random

import numpy as np
import pytest
from checks import BF16, F16, F32, F64, normal, padded, same_bits, shifted
from formulas import OURS, as_tuple, assert_near, expected

import normcupy as nc
from normcupy import qk_norm_rope, rope
from normcupy._base.layout import Spec
from normcupy._cuda.device import H100
from normcupy._formula import text
from normcupy._ops import ROPE_BACKWARD
from normcupy.autodiff._transforms import vjp_without_copies
from normcupy.kernels import _pieces


def rotate(m, x, cos, sin, **options):
    return m.rope(x, cos, sin, **options)


def both(m, *arrays, **options):
    return m.qk_norm_rope(*arrays, **options)


def randoms(dtype, *shapes):
    return [normal(shape, dtype, seed=seed) if shape else np.array(0.75, dtype)
            for seed, shape in enumerate(shapes)]  # fmt: skip


def places(shape, rows, dtype=np.int64):
    return np.random.default_rng(rows).integers(rows, size=shape).astype(dtype)


def check(backend, formula, arrays, wrt=None, fused=False, **options):
    """The results, and the gradients of the arrays at the places `wrt`."""
    function = functools.partial(formula, OURS)
    function = nc.fuse(function) if fused else function
    placed = dict(enumerate(map(backend.put, arrays)))
    given = {k: backend.put(v) if k == "positions" else v for k, v in options.items()}
    results, pullback = vjp_without_copies(
        lambda some: as_tuple(function(*(placed | some).values(), **given)),
        {place: placed[place] for place in wrt or placed},
    )
    cotangents = [normal(y.shape, y.dtype, seed=9 + k) for k, y in enumerate(results)]
    (found,) = pullback(tuple(map(backend.put, cotangents)))
    wanted, gradients = expected(formula, arrays, cotangents, **options)
    real = F64 if all(array.dtype == F64 for array in arrays) else F32
    for k, y in enumerate(results):
        assert_near(backend.get(y), wanted[k], f"result {k}", real)
    for place, gradient in found.items():
        assert gradient.dtype == arrays[place].dtype
        terms = max(arrays[0].size / max(gradient.size, 1), 1)
        assert_near(backend.get(gradient), gradients[place], f"gradient {place}", real, terms)


@pytest.mark.parametrize(
    ("x", "table", "dtype", "options"),
    [
        ((2, 3, 4, 128), (3, 1, 64), BF16, {}),
        ((2, 3, 4, 64), (3, 1, 32), F16, {"interleaved": True}),
        ((3, 2, 80), (3, 1, 32), BF16, {"rotary_dim": 32}),
        ((3, 2, 11), (3, 2, 3), F32, {"rotary_dim": 6, "interleaved": True}),
        ((5, 2), (1,), F64, {}),
        # One vector could hold all the rotated channels, but the tables are half as long.
        ((3, 2, 64), (3, 1, 4), F16, {"rotary_dim": 8}),
        ((3, 2, 4), (7, 2), F32, {"positions": places((3, 1), 7)}),
        ((3, 2, 16), (3, 1, 2), BF16, {"rotary_dim": 4}),
        ((2, 3, 40), (7, 12), F16, {"rotary_dim": 24, "positions": places((2, 1), 7)}),
        ((150, 8), (3, 8), F32, {"interleaved": True, "positions": places(150, 3, np.uint8)}),
        ((6,), (4, 1), F32, {"rotary_dim": 2, "positions": places((), 4, np.int16)}),
    ],
)
def test_rope(backend, x, table, dtype, options):
    check(backend, rotate, randoms(dtype, x, table, table), **options)


@pytest.mark.parametrize(
    ("heads", "size", "table", "wrt", "options"),
    [
        ((4, 2), 128, (5, 1, 128), range(4), {}),
        ((3, 1), 96, (5, 1, 48), None, {"weight_offset": 1.0, "eps": 0.5}),
        ((2, 2), 64, (9, 16), None, {"rotary_dim": 32, "positions": places((5, 1), 9, np.int32)}),
        ((2, 1), 72, (5, 1, 36), (1, 5), {"interleaved": True}),
        ((2, 1), 32, (5, 1, 4), None, {"rotary_dim": 8}),
    ],
)
def test_qk_norm_rope(backend, heads, size, table, wrt, options):
    shapes = [(2, 5, count, size) for count in heads]
    arrays = randoms(BF16, *shapes, size, size) + randoms(F32, table, table)
    check(backend, both, arrays, wrt, **options)


def test_any_layout_and_mix_of_dtypes(backend):
    q, k, wq, wk, cos, sin = randoms(F32, (3, 4, 16), (4, 1, 2, 16), (4, 16), 16, 8, 16)
    q = np.asfortranarray(q.astype(F16))
    arrays = [q, padded(k, 3), shifted(wq), wk.astype(BF16), cos[::-1], shifted(sin.astype(F16))]
    check(backend, both, arrays, range(5))


def across_heads(m, x, weight, cos, sin, scale, **options):
    """As Wan: the norm spans the heads, and each of them is rotated."""
    y = m.rms_norm(x, axis=(-2, -1)) * weight
    return m.rope(y, cos * scale, sin * scale, **options)


@pytest.mark.parametrize(
    ("x", "table", "options"),
    [
        ((2, 3, 5, 32), (3, 1, 16), {}),
        ((3, 5, 24), (3, 5, 8), {"interleaved": True, "rotary_dim": 16}),
        ((2, 700, 24), (6, 24), {"positions": places((2, 1), 6)}),
    ],
)
def test_inside_a_formula(any_backend, x, table, options):
    arrays = randoms(F16, x, x[-2:], table, table, ())
    check(any_backend, across_heads, arrays, fused=True, **options)


def test_a_formula_may_rotate_twice_and_use_a_table_again(backend):
    def formula(m, x, cos, sin):
        q, k = m.qk_norm_rope(x, x * cos, None, cos, cos, sin)
        return m.relu(m.rope(q, sin, cos)), k

    check(backend, formula, randoms(F32, (3, 2, 12), (3, 1, 12), (3, 1, 12)), fused=True)


def launches(*arrays, **options):
    return len(nc.explain(qk_norm_rope, *arrays, **options).steps)


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize("heads", [(4, 1), (2, 2)])
def test_in_place_on_a_packed_buffer_in_one_launch(backend, tokens, heads):
    qkv, wq, wk, cache = randoms(BF16, (tokens, sum(heads) + 2, 64), 64, 64, (20, 64))
    positions = places((tokens, 1), 20)

    def arguments(qkv, wq, wk, cache):
        return qkv[:, : heads[0]], qkv[:, heads[0] : -2], wq, wk, cache[:, :32], cache[:, 32:]

    buffer, *others = map(backend.put, (qkv, wq, wk, cache))
    q, k, *_ = given = arguments(buffer, *others)
    options = {"positions": backend.put(positions)}
    fresh = [backend.get(each) for each in qk_norm_rope(*given, **options)]
    assert launches(*given, **options, out=(q, k)) == 1
    returned = qk_norm_rope(*given, **options, out=(q, k))
    assert returned[0] is q
    assert returned[1] is k
    assert same_bits(backend.get(buffer), np.concatenate([*fresh, qkv[:, -2:]], 1))
    wanted = expected(both, arguments(qkv, wq, wk, cache), positions=positions)
    for found, each in zip(fresh, wanted, strict=True):
        assert_near(found, each, "result", F32)


def test_stepwise_rounding_is_that_of_the_norm(real_backend):
    q, weight, cos, sin = map(real_backend.put, randoms(BF16, (3, 2, 64), 64, 32, 32))
    found, unnormalised = qk_norm_rope(q, q, weight, None, cos, sin, rounding="stepwise")
    stepwise = rope(nc.rms_norm(q, weight, rounding="stepwise"), cos, sin)
    assert same_bits(real_backend.get(found), real_backend.get(stepwise))
    assert same_bits(real_backend.get(unnormalised), real_backend.get(rope(q, cos, sin)))


@pytest.mark.parametrize(
    ("dtype", "outside"),
    [(np.int64, [-1, 200, 1 << 32]), (np.int8, [-1, -128, -100]), (np.uint64, [200, 1 << 63, 999])],
)
def test_a_position_outside_the_table_gives_a_row_of_nan(backend, dtype, outside):
    arrays = randoms(F32, (5, 12), (200, 4), (200, 4))
    positions, inside = np.array([0, *outside, 127], dtype), [0, 4]
    x, cos, sin = map(backend.put, arrays)
    options = {"rotary_dim": 8, "positions": backend.put(positions)}
    y, pullback = nc.vjp(lambda cos: rope(x, cos, sin, **options), cos)
    (gradient,), y = pullback(x), backend.get(y)
    assert np.isnan(y[1:4]).all()
    kept = arrays[0][inside]
    options["positions"] = positions[inside]
    (wanted,), gradients = expected(rotate, [kept, *arrays[1:]], [kept], **options)
    assert_near(y[inside], wanted, "y", F32)
    assert_near(backend.get(gradient), gradients[1], "cos's gradient", F32)


def test_channels_that_pass_through_keep_their_bits(backend):
    x, cos, sin = randoms(F32, (2, 12), 4, 4)
    x[:, 8:], cos[0] = [np.inf, -0.0, -np.inf, 1e30], np.nan
    y = backend.get(rope(*map(backend.put, (x, cos, sin)), rotary_dim=8))
    assert same_bits(y[:, 8:], x[:, 8:])


def test_empty_arrays(real_backend):
    for shape, table in (((0, 2, 8), (0, 1, 4)), ((3, 0), (0,))):
        x, cos = map(real_backend.put, randoms(F32, shape, table))
        assert rope(x, cos, cos).shape == shape


@pytest.mark.parametrize("heads", [(0, 2), (3, 0)])
@pytest.mark.parametrize("wrt", [None, (0, 2), (1, 3)])
def test_only_one_of_q_and_k_is_empty(backend, heads, wrt):
    arrays = randoms(F32, *((5, count, 16) for count in heads), 16, 16, (7, 8), (7, 8))
    check(backend, both, arrays, wrt, positions=places((5, 1), 7))


X, TABLE, ONES = normal((3, 2, 8)), normal((3, 1, 4)), np.ones((3, 1), int)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((X[..., :7], TABLE, TABLE), {}, "must be even"),
        ((X, TABLE, TABLE), {"rotary_dim": 5}, "must be even"),
        ((X, TABLE, TABLE), {"rotary_dim": 10}, "no more than"),
        ((X, TABLE, TABLE), {"rotary_dim": 0}, "at least 2"),
        ((X, TABLE, TABLE), {"interleaved": "half"}, "True or False"),
        ((X, TABLE, TABLE[..., :3]), {}, "sin has shape .* 4 or 8"),
        ((X, TABLE[:, 0], TABLE), {}, "cos has shape .* broadcast"),
        ((X, TABLE, None), {}, "sin is None"),
        ((X, TABLE, TABLE), {"positions": ONES}, "two axes"),
        ((X, TABLE[:, 0], TABLE[:2, 0]), {"positions": ONES}, "equally many rows"),
        ((X, TABLE[:0, 0], TABLE[:0, 0]), {"positions": ONES}, "not 0"),
        ((X, TABLE[:, 0], TABLE[:, 0]), {"positions": ONES[:, 0]}, "positions has shape"),
        ((X, TABLE[:, 0], TABLE[:, 0]), {"positions": ONES * 1.0}, "positions has dtype"),
    ],
)
def test_bad_input_raises_before_anything_is_written(backend, arrays, options, message):
    x, *tables = map(backend.put, arrays)
    options = {k: backend.put(v) if k == "positions" else v for k, v in options.items()}
    with pytest.raises((TypeError, ValueError), match=message):
        rope(x, *tables, **options, out=x)
    assert same_bits(backend.get(x), np.array(arrays[0]))


def test_outputs_that_overlap_are_refused(backend):
    before = normal((3, 6, 8))
    qkv, cos = backend.put(before), backend.put(normal((3, 2, 8)))
    q, k = qkv[:, :2], qkv[:, 2:4]
    for out in ((k, q), (k[...], q[...]), (q, qkv[:, 1:3]), (q, q[...]), (cos, k), (k[...], None)):
        with pytest.raises(ValueError, match=r"overlaps|may overwrite only"):
            qk_norm_rope(q, k, None, None, cos, cos, out=out)
    with pytest.raises(ValueError, match="overlaps"):
        qk_norm_rope(q, q[...], None, None, cos, cos, out=(q, None))
    assert same_bits(backend.get(qkv), before)


def test_a_formula_may_overwrite_the_table_that_it_indexes(backend):
    arrays, positions = randoms(F32, *[(300, 8)] * 3), np.arange(300)[::-1]
    x, cos, sin, index = map(backend.put, (*arrays, positions))
    nc.fuse(lambda x, c, s, p: rope(x, c, s, positions=p))(x, cos, sin, index, out=cos)
    assert_near(backend.get(cos), *expected(rotate, arrays, positions=positions.copy()), "y", F32)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, t, p: rope(rope(x, t, t), t, t, interleaved=True), "pair channels alike"),
        (lambda x, t, p: rope(nc.rms_norm(x, axis=0), t, t), "reduce over the last axis"),
        (lambda x, t, p: rope(nc.rms_norm(x, axis=(0, 2)), t, t, positions=p), "positions vary"),
        (lambda x, t, p: rope(x, nc.rms_norm(t), t), "cannot normalise"),
        (lambda x, t, p: rope(x, t, t, positions=p + 1), "as it was passed"),
        (lambda x, t, p: rope(x, t, t, positions=t), "has dtype float32"),
        (lambda x, t, p: rope(x, 1.0, t), "must be arrays"),
        (lambda x, t, p: nc.swiglu(rope(x, t, t)), "cannot split"),
    ],
)
def test_what_a_formula_cannot_rotate(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nc.fuse(function)(X, normal((2, 4)), ONES)


@pytest.mark.parametrize(
    "steps",
    [
        "rope:half,0 0 1 1",
        "rope:quarter 0 1 1",
        "rope:half 1 0 0",
        "rope:half 0 1 1 1",
        "rope:half 0 1 1;add 2 1",
        "partner:3,4,4 0;add 2 1",
        "partner:2,8,4 0;add 2 1",
    ],
)
def test_a_damaged_stored_rotation_is_refused(steps):
    text.parse("1;array:0;array:1;rope:half,4 0 1 1;result:float32 2")
    with pytest.raises(ValueError, match="the formula"):
        text.parse(f"1;array:0;array:1;{steps};result:float32 {steps.count(';') + 2}")


def in_any_layout(chance, array):
    order = chance.sample(range(array.ndim), array.ndim)
    array = array.transpose(order).copy().transpose(np.argsort(order))
    return chance.choice([array, array, shifted(array), np.flip(array)]) if array.ndim else array


@pytest.mark.parametrize("seed", range(12))
def test_random_calls(backend, seed):
    chance = random.Random(seed)
    leading = [chance.choice((1, 2, 3, 9)) for _ in range(chance.randint(0, 3))]
    span = chance.choice((2, 4, 6, 16, 24, 64, 96, 130, 1024))
    shape = (*leading, span + chance.choice((0, 0, 1, 8, 32)))
    options = {"rotary_dim": span, "interleaved": chance.random() < 0.5}

    def some_axes():
        kept = leading[chance.randint(0, len(leading)) :]
        return tuple(chance.choice((1, n)) for n in kept)

    axis = (*(a for a in range(-len(shape), -1) if chance.random() < 0.3), -1)
    if chance.random() < 0.4:
        options["positions"], axis = places(some_axes(), 4), (-1,)
    outer = [(4,) if "positions" in options else some_axes() for _ in range(2)]
    tables = [(*each, chance.choice((span, span // 2))) for each in outer]

    def formula(m, x, weight, cos, sin, **options):
        return m.rope(m.layer_norm(x, axis=axis, eps=0.5) * weight, cos, sin, **options)

    def with_k(m, x, weight, cos, sin, **options):
        return m.qk_norm_rope(x, x * 2, weight, weight, cos, sin, eps=0.5, **options)

    arrays = randoms(chance.choice((F32, F64)), shape, shape[-1:], *tables)
    fused = chance.random() < 0.6
    if fused:
        arrays[0] = arrays[0].astype(chance.choice((F16, F32)))
    arrays = [in_any_layout(chance, each) for each in arrays]
    wrt = chance.sample(range(4), chance.randint(1, 4))
    check(backend, formula if fused else with_k, arrays, wrt, fused, **options)


def test_a_large_calls_table_gradients_run_in_pieces(backend, monkeypatch):
    monkeypatch.setattr(_pieces, "_LARGE_BYTES", 0)
    check(backend, rotate, randoms(F32, (40, 3, 16), (40, 3, 8), (3, 16)))
    x, half = (
        Spec((4096, 32, 128), (4096, 128, 1), "float32"),
        Spec((4096, 32, 64), (2048, 64, 1), "float32"),
    )
    specs = {"x": x, "cos": half, "sin": half, "dy": x, "dx": x, "dcos": half}
    plan = ROPE_BACKWARD.plan(specs, ROPE_BACKWARD.options_type(), H100)
    assert plan.scratch_bytes < 0.1 * x.size * x.itemsize
