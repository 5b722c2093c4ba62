import numpy as np
import plans
import pytest
from checks import (
    BF16,
    DTYPES,
    F16,
    F32,
    F64,
    channels_last,
    check,
    inputs,
    normal,
    padded,
    same_bits,
    shifted,
)

import normcupy as nc

FEW_AND_MANY = (7, 1291)  # rows; the parameters' gradients are summed one way for each

NORMS = ("rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm")


def few_and_many(width):
    """A wide row needs fewer of them to count as many."""
    return FEW_AND_MANY if width <= 768 else (7, 651 if width <= 1536 else 331)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_every_norm_and_dtype_at_every_scale(backend, name, dtype):
    for scale in (1e-3, 0.02, 1, 10, 1e3):
        check(backend, name, inputs(name, (5, 320), dtype, scale=scale))
    check(backend, name, inputs(name, (max(FEW_AND_MANY), 320), dtype))


# For 16-bit rows. Each pair lies on the two sides of a change of tiling.
WIDTHS = {
    "one thread": (1, 8),
    "part of a warp, or a whole one": (128, 512),
    "one warp, or several, backward": (520,),
    "one warp, or several, forward": (1280, 1288),
    "narrower packs": (111, 500, 4095),
    "one block, or a cluster, backward": (8192, 8200),
    "one block, or a cluster, forward": (16384, 16392),
}


@pytest.mark.parametrize("width", [width for widths in WIDTHS.values() for width in widths])
@pytest.mark.parametrize("name", ["rms_norm", "add_layer_norm"])
def test_every_tiling(backend, name, width):
    for rows in few_and_many(width) if width < 6000 else (7,):
        check(backend, name, inputs(name, (rows, width), BF16))


@pytest.mark.no_gpu
@pytest.mark.parametrize("width", [8, 320, 768, 776, 1032, 1288, 1544, 4095])
def test_few_rows_take_one_launch_backward_and_many_take_two(width):
    few, many = (plans.row_norm(plans.H100, (rows, width))[1] for rows in few_and_many(width))
    assert (len(few.launches), few.scratch_bytes, len(many.launches)) == (1, 0, 2)


@pytest.mark.parametrize("width", [40_000, 65_536, 70_001, 270_000])
@pytest.mark.parametrize("name", ["rms_norm", "add_layer_norm"])
def test_rows_wider_than_a_block(any_backend, name, width):
    check(any_backend, name, inputs(name, (3, width), F16, mean=0.5))


def test_a_million_columns(any_backend):
    check(any_backend, "layer_norm", inputs("layer_norm", (1, 1_000_003)))


@pytest.mark.parametrize(
    "shape", [(1, 64), (1280, 64), (1281, 64), (2800, 64), (3, 1333, 64), (37, 2048)]
)
def test_many_rows_to_each_persistent_team(backend, shape):
    check(backend, "layer_norm", inputs("layer_norm", shape))


@pytest.mark.parametrize("shape", [(8,), (2, 3, 8), (2, 1, 3, 1, 8)])
def test_any_rank(backend, shape):
    check(backend, "layer_norm", inputs("layer_norm", shape))


@pytest.mark.parametrize("absent", [("weight",), ("bias",), ("weight", "bias")])
def test_absent_parameters(backend, absent):
    arrays = inputs("rms_norm", (4, 96)) | dict.fromkeys(absent)
    check(backend, "rms_norm", arrays, weight_offset=1.0)


@pytest.mark.parametrize("wrt", [["x"], ["weight"], ["bias"], ["residual"], []], ids=str)
def test_only_the_gradients_asked_for(backend, wrt):
    for rows in FEW_AND_MANY:
        check(backend, "add_layer_norm", inputs("add_layer_norm", (rows, 96)), wrt=wrt)


@pytest.mark.parametrize(
    ("x", "residual", "parameters", "y"),
    [(BF16, F32, F32, BF16), (F16, F16, BF16, F32), (F32, BF16, F16, F32), (BF16, F64, F32, F16)],
    ids=str,
)
def test_each_operand_has_its_own_dtype(backend, x, residual, parameters, y):
    for rows in FEW_AND_MANY:
        arrays = inputs("add_rms_norm", (rows, 256), x, parameter_dtype=parameters)
        arrays["residual"] = arrays["residual"].astype(residual)
        check(backend, "add_rms_norm", arrays, dtype=y)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_add_and_norm_is_the_norm_of_the_stored_sum(backend, name, dtype):
    x, residual, weight, bias = inputs(f"add_{name}", (5, 320), dtype).values()
    y, total = getattr(nc, f"add_{name}")(*map(backend.put, (x, residual, weight, bias)))
    assert same_bits(backend.get(total), x + residual)
    unfused = getattr(nc, name)(total, backend.put(weight), backend.put(bias))
    assert same_bits(backend.get(y), backend.get(unfused))


@pytest.mark.parametrize("absent", [0, 1])
def test_either_cotangent_may_be_absent(backend, absent):
    x, residual, weight, _ = map(backend.put, inputs("add_rms_norm", (4, 96)).values())
    _, pullback = nc.vjp(nc.add_rms_norm, x, residual, weight)
    cotangents = [backend.put(normal((4, 96), seed=9))] * 2
    cotangents[absent] = backend.put(np.zeros((4, 96), F32))
    with_zeros = pullback(tuple(cotangents))
    cotangents[absent] = None
    for a, b in zip(pullback(tuple(cotangents)), with_zeros, strict=True):
        np.testing.assert_array_equal(backend.get(a), backend.get(b))


@pytest.mark.parametrize(("x_dtype", "y_dtype"), [(BF16, BF16), (BF16, F32), (F32, F16)], ids=str)
def test_stepwise_rounds_where_eager_code_does(backend, x_dtype, y_dtype):
    x, weight, bias = inputs("rms_norm", (16, 256), x_dtype, parameter_dtype=y_dtype).values()
    wide = x.astype(F64)
    n = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-6)
    n = n.astype(min(x_dtype, y_dtype, key=lambda dtype: dtype.itemsize))
    expected = (n.astype(F64) * weight.astype(F64)).astype(y_dtype) + bias
    arguments = [backend.put(array) for array in (x, weight, bias)]
    stepwise = backend.get(nc.rms_norm(*arguments, rounding="stepwise", dtype=y_dtype))
    once = backend.get(nc.rms_norm(*arguments, dtype=y_dtype))
    # The few that differ had an n within float32's error of a tie.
    assert (stepwise == expected).mean() > 0.998
    assert (once == expected).mean() < 0.9


VIEWS = {
    "padded by a pack": lambda a: padded(a, 8),
    "padded by one": lambda a: padded(a, 1),
    "shifted": shifted,
    "transposed": lambda a: np.ascontiguousarray(a.T).T,
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "every second": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "broadcast": lambda a: np.broadcast_to(a[:1], a.shape),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_give_the_bits_of_dense_arrays(backend, view):
    views = {
        key: VIEWS[view](array)
        for key, array in inputs("add_layer_norm", (3, 5, 320), BF16).items()
    }
    dy = VIEWS[view](normal((3, 5, 320), BF16, seed=1))
    y, gradients = check(backend, "add_layer_norm", views, dy=dy)
    dense = {key: np.ascontiguousarray(array) for key, array in views.items()}
    dense_y, dense_gradients = check(backend, "add_layer_norm", dense, dy=np.ascontiguousarray(dy))
    assert same_bits(y, dense_y)
    assert same_bits(gradients["x"], dense_gradients["x"])


def test_the_cotangent_of_a_plain_sum(backend):
    dy = np.broadcast_to(np.ones((), F32), (6, 96))
    check(backend, "rms_norm", inputs("rms_norm", (6, 96)), dy=dy)


@pytest.mark.parametrize("view", ["shifted", "padded by one", "transposed"])
def test_several_axes(backend, view):
    arrays = {
        "x": VIEWS[view](normal((3, 4, 6, 10))),
        "weight": VIEWS[view](normal((6, 10), seed=1)),
    }
    check(backend, "layer_norm", arrays, axis=(-2, -1))


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((1291, 3, 5, 8), lambda a: padded(a, 8)),  # in whole packs
        ((3, 4, 5, 6), lambda a: padded(a, 2)),  # in parts of packs
        ((2, 24, 33, 50), channels_last),  # over a cluster
        ((1, 7, 201, 199), lambda a: padded(a, 1).swapaxes(1, 2)[:, ::-1]),  # and more than one
    ],
)
def test_axes_that_do_not_merge_are_read_and_written_in_place(any_backend, shape, layout):
    x, residual, dy = (layout(normal(shape, BF16, seed=seed)) for seed in range(3))
    arrays = {"x": x, "residual": residual, "weight": layout(normal(shape, seed=3))[0]}
    y, _ = check(any_backend, "add_rms_norm", arrays, dy=dy, axis=(1, 2, 3))
    assert nc.explain(nc.rms_norm, x, axis=(1, 2, 3)).scratch_bytes < 1000

    x, residual, weight = map(any_backend.put, arrays.values())
    nc.add_rms_norm(x, residual, weight, axis=(1, 2, 3), out=x, residual_out=residual)
    assert same_bits(any_backend.get(x), y)


@pytest.mark.parametrize(
    ("shape", "axis", "weight"),
    [
        ((2, 96, 7, 9), 1, (96, 1, 1)),
        ((2, 5, 40), 1, (5, 1)),
        ((1100, 37), 0, (1100, 1)),
        ((9000, 3), 0, (9000, 1)),
        ((4, 3, 6, 5), (0, 2), (4, 1, 6, 1)),
        ((2, 12, 3, 4, 5), 1, (2, 12, 1, 1, 1)),
        ((4, 3, 2), 0, (4, 1, 2)),  # the gradient's rows are not contiguous
    ],
)
def test_axes_that_are_not_trailing(backend, shape, axis, weight):
    arrays = {
        "x": normal(shape, BF16),
        "weight": normal(weight, seed=1),
        "bias": normal(weight, seed=2),
    }
    check(backend, "layer_norm", arrays, axis=axis)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_a_channel_norm_keeps_the_layout(backend, order):
    x = normal((2, 6, 6, 6)).transpose(np.argsort(order))
    y, pullback = nc.vjp(lambda x: nc.rms_norm(x, axis=1), backend.put(x))
    assert y.strides == pullback(y)[0].strides == x.strides


@pytest.mark.parametrize(
    ("weight", "bias"),
    [
        ((3, 64), (64,)),  # for each head
        ((2, 1, 1, 64), (2, 1, 1, 64)),  # for each sample
        ((2, 1, 1, 64), (3, 64)),
        ((2, 70, 3, 64), (1, 64)),  # for each row
    ],
    ids=str,
)
def test_parameters_that_broadcast(backend, weight, bias):
    queries = normal((2, 70, 9, 64), BF16)[:, :, :3]
    arrays = {"x": queries, "weight": normal(weight, BF16, seed=1), "bias": normal(bias, seed=2)}
    check(backend, "layer_norm", arrays, weight_offset=1.0)


@pytest.mark.parametrize("wrt", [None, ["gate"]])
@pytest.mark.parametrize("position", ["before", "after"])
@pytest.mark.parametrize("name", ["rms_norm", "add_layer_norm"])
def test_gates(backend, name, position, wrt):
    for rows in FEW_AND_MANY:
        arrays = inputs(name, (rows, 200)) | {"gate": normal((rows, 200), BF16, 2, seed=7)}
        check(backend, name, arrays, gate_position=position, wrt=wrt)


@pytest.mark.parametrize(
    ("name", "activation"), list(zip(NORMS, ("silu", "relu", "gelu", "gelu_tanh"), strict=True))
)
def test_an_activation_comes_last(backend, name, activation):
    for rows in FEW_AND_MANY:
        check(backend, name, inputs(name, (rows, 96)), activation=activation)
    arrays = inputs(name, (5, 1032), BF16) | {"gate": normal((5, 1032), BF16, seed=6)}
    check(backend, name, arrays, activation=activation)


def test_an_activation_takes_the_stepwise_result(backend):
    arrays = {key: backend.put(a) for key, a in inputs("rms_norm", (5, 96), BF16).items()}
    plain = nc.rms_norm(**arrays, rounding="stepwise")
    activated = nc.rms_norm(**arrays, rounding="stepwise", activation="silu")
    assert same_bits(backend.get(activated), backend.get(nc.math.silu(plain)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_l2_norm(backend, dtype):
    for scale in (1e-3, 1, 1e3):
        check(backend, "l2_norm", {"x": normal((5, 72), dtype, scale)})


def test_l2_norms_options(backend):
    x = normal((2, 6, 5), BF16)
    check(backend, "l2_norm", {"x": x}, axis=(0, 1), eps=2, dtype=F32)
    expected, placed = nc.l2_norm(backend.put(x), axis=1), backend.put(x)
    assert nc.l2_norm(placed, axis=1, out=placed) is placed
    assert same_bits(backend.get(placed), backend.get(expected))
    with pytest.raises(ValueError, match="eps must be at least 0"):
        nc.l2_norm(placed, eps=-1)


@pytest.mark.parametrize("options", [{}, {"eps": 2}])
def test_l2_norm_inside_a_formula(backend, options):
    x = normal((5, 72), F32)
    y = nc.fuse(lambda x: 3 * nc.l2_norm(x, **options))(backend.put(x))
    squares = np.square(x, dtype=float).sum(-1, keepdims=True)
    expected = 3 * (x / np.sqrt(squares + options.get("eps", 1e-6)))
    np.testing.assert_allclose(backend.get(y), expected, rtol=1e-5)


def test_l2_norm_takes_bools_as_float32(backend):
    x = normal((5, 72)) > 0
    y = backend.get(nc.l2_norm(placed := backend.put(x)))
    assert y.dtype == F32
    np.testing.assert_allclose(y, x / np.sqrt(x.sum(-1, keepdims=True) + 1e-6), rtol=1e-6)
    with pytest.raises(TypeError, match=r"^out has dtype bool; the result's is float32"):
        nc.l2_norm(placed, out=placed)


def test_l2_norm_gives_nan_where_the_sum_overflows(backend):
    y = backend.get(nc.l2_norm(backend.put(np.array([[3e20, 1], [3, 4]], F32))))
    np.testing.assert_allclose(y, [[np.nan, np.nan], [0.6, 0.8]], rtol=1e-6)
