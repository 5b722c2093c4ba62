"""Known values, and the guarantees that hold for every op."""

import concurrent.futures

import numpy as np
import pytest
from checks import BF16, F16, F32, call, channels_last, check, inputs, normal, padded, same_bits

import normcupy as nc
from normcupy.autodiff._transforms import vjp_without_copies

ROW_OPS = ("rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm", "geglu", "swiglu", "reglu")
NORMS = (*ROW_OPS[:4], "group_norm")
ALL = (*ROW_OPS, "group_norm")


def options_of(name):
    return {"num_groups": 2} if name == "group_norm" else {}


def y_of(result):
    return result[0] if isinstance(result, tuple) else result


def run(backend, name, arrays, dy=None, **options):
    """y and the gradients, on the host."""
    placed = {key: backend.put(array) for key, array in arrays.items()}
    y, pullback = vjp_without_copies(
        lambda some: y_of(call(name, some, **options_of(name), **options)), placed
    )
    dy = normal(y.shape, y.dtype, seed=1) if dy is None else dy
    return {"y": backend.get(y)} | {
        f"d{k}": backend.get(g) for k, g in pullback(backend.put(dy))[0].items()
    }


def test_a_gradient_worked_out_by_hand(backend):
    arrays = {"x": np.array([3, 4], F32), "weight": np.ones(2, F32)}
    found = run(backend, "rms_norm", arrays, np.array([1, 0], F32), eps=0)
    np.testing.assert_allclose(found["dx"], [0.181019, -0.135764], atol=1e-6)


@pytest.mark.parametrize("name", ALL)
def test_gradients_match_finite_differences(backend, name):
    arrays = inputs(name, (5, 320), np.float64)
    found = run(backend, name, arrays)
    dy = normal(found["y"].shape, np.float64, seed=1)
    for key, array in arrays.items():
        step = normal(array.shape, np.float64, 1e-6, seed=9)
        above, below = (run(backend, name, arrays | {key: array + s})["y"] for s in (step, -step))
        assert ((above - below) * dy).sum() / 2 == pytest.approx(
            (found[f"d{key}"] * step).sum(), rel=1e-6
        )


@pytest.mark.parametrize("name", NORMS)
def test_eps_counts_and_zeros_give_zeros(backend, name):
    arrays = inputs(name, (5, 320), scale=1e-4) | {"bias": None}
    small, large = (
        check(backend, name, arrays, eps=eps, **options_of(name))[0] for eps in (1e-6, 1e-5)
    )
    assert np.linalg.norm(small) > 3 * np.linalg.norm(large)
    zeros = {key: np.zeros_like(array) for key, array in inputs(name, (5, 320)).items()}
    assert not run(backend, name, zeros | {"weight": arrays["weight"]})["y"].any()


def test_a_group_made_constant_by_pre_bias_centres_to_zero(backend):
    x, pre_bias = backend.put(np.array([[0.3, 1.7]], F32)), backend.put(np.array([100, -50], F32))
    assert not backend.get(nc.group_norm(x, 2, pre_bias=pre_bias)).any()


def test_the_two_gelus_differ_as_they_should(backend):
    x = backend.put(np.array([-2.7, 1], F32))
    assert backend.get(nc.geglu(x, approximate="none")) == pytest.approx(-0.00936083, abs=1e-7)
    assert backend.get(nc.geglu(x)) == pytest.approx(-0.00888759, abs=1e-7)


def test_the_weight_offset_is_added_in_float32(backend):
    x, weight = backend.put(np.ones((1, 8), BF16)), backend.put(np.full(8, 15.8125, BF16))
    y = nc.rms_norm(x, weight, eps=0, weight_offset=1, dtype="float32")
    np.testing.assert_allclose(backend.get(y), 16.8125, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "shape", "layout"),
    [
        ("layer_norm", (5, 320), np.asarray),
        ("layer_norm", (2, 40_000), np.asarray),
        ("group_norm", (2, 16, 64, 64), np.asarray),
        ("group_norm", (2, 16, 64, 64), channels_last),
    ],
)
def test_a_large_mean_does_not_cancel_the_variance(backend, name, shape, layout):
    for dtype, mean in ((F32, 1000), (BF16, 100)):
        arrays = inputs(name, shape, dtype, mean=mean)
        check(backend, name, arrays | {"x": layout(arrays["x"])}, **options_of(name))
    outlier = inputs(name, shape)
    outlier["x"].flat[0] = 1e4  # a method that shifts by the first value would fail here
    check(backend, name, outlier | {"x": layout(outlier["x"])}, **options_of(name))
    constant = inputs(name, shape) | {"x": layout(np.full(shape, 1000.1, F32))}
    assert not run(backend, name, constant | {"bias": 0 * constant["bias"]})["y"].any()


@pytest.mark.parametrize("poison", [np.inf, -np.inf, np.nan, 3e19, 3e38])
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in NORMS]
    + [("group_norm", {"activation": a}) for a in ("relu", "silu", "gelu", "gelu_tanh")],
)
def test_a_statistic_that_is_not_finite_gives_nan_there_alone(backend, name, options, poison):
    arrays = inputs(name, (5, 320))
    clean = run(backend, name, arrays, **options)
    arrays["x"][2, 7] = poison
    spoiled = np.zeros((5, 320), bool)
    spoiled[2, : 160 if name == "group_norm" else 320] = True
    found = run(backend, name, arrays, **options)
    for key in ("y", "dx"):
        assert np.isnan(found[key][spoiled]).all()
        assert same_bits(found[key][~spoiled], clean[key][~spoiled])


@pytest.mark.parametrize("name", ROW_OPS[4:])
def test_gated_ops_keep_nan(backend, name):
    options = {"limit": 7} if name == "swiglu" else {}
    y = run(backend, name, {"x": np.array([np.nan, 1, 1, np.nan], F32)}, **options)["y"]
    assert np.isnan(y).all()


@pytest.mark.parametrize("width", [110, 1024])
@pytest.mark.parametrize("name", ["rms_norm", "add_layer_norm", "geglu"])
def test_a_row_does_not_depend_on_its_batch(backend, name, width):
    rows = 300 if backend.name == "hopper" else 4096
    arrays = inputs(name, (rows, width), BF16)
    whole = run(backend, name, arrays)
    dy = normal(whole["y"].shape, BF16, seed=1)
    for chunk in (slice(0, 1), slice(rows - 1, rows), slice(3, 258)):
        part = {key: array[chunk] if array.ndim == 2 else array for key, array in arrays.items()}
        found = run(backend, name, part, dy[chunk])
        assert all(same_bits(found[key], whole[key][chunk]) for key in ("y", "dx"))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("layer_norm", (2800, 64)), ("group_norm", (1, 16, 181, 183)), ("geglu", (5, 320))],
)
def test_the_same_call_gives_the_same_bits(backend, name, shape):
    first, second = (run(backend, name, inputs(name, shape, F16)) for _ in range(2))
    assert all(same_bits(first[key], second[key]) for key in first)


@pytest.mark.parametrize("shape", [(0, 4096), (3, 0), (0, 4, 2), (2, 4, 0)], ids=str)
@pytest.mark.parametrize("name", ALL)
def test_empty_input(backend, name, shape):
    launches = backend.emulator.launches if backend.name == "hopper" else []
    before, arrays = len(launches), inputs(name, shape)
    found = run(backend, name, arrays)
    assert found["y"].size == 0
    for key, array in arrays.items():
        assert same_bits(found[f"d{key}"], np.zeros_like(array))
    assert len(launches) == before


@pytest.mark.parametrize("width", [320, 270_000])
@pytest.mark.parametrize("name", ALL)
def test_in_place_on_part_of_a_buffer(backend, name, width):
    arrays = inputs(name, (3, width), F16) | (
        {"up": normal((3, width), F16, seed=6)} if "glu" in name else {}
    )
    expected = call(
        name, {key: backend.put(array) for key, array in arrays.items()}, **options_of(name)
    )
    buffers = {
        key: backend.put(padded(array, 8).base) for key, array in arrays.items() if array.ndim == 2
    }
    placed = {
        key: buffers[key][:, :width] if key in buffers else backend.put(arrays[key])
        for key in arrays
    }
    outs = {"out": placed.get("up", placed["x"])} | (
        {"residual_out": placed["residual"]} if "add" in name else {}
    )
    result = call(name, placed, **outs, **options_of(name))

    pairs = zip(result, expected, strict=True) if "add" in name else [(result, expected)]
    for out, (returned, wanted) in zip(outs.values(), pairs, strict=True):
        assert returned is out
        assert same_bits(backend.get(out), backend.get(wanted))
    assert all((backend.get(buffer)[:, width:] == 7).all() for buffer in buffers.values())


@pytest.mark.parametrize("name", ["layer_norm", "group_norm", "swiglu"])
@pytest.mark.parametrize("cut", [np.s_[:, ::2], np.s_[::-1, 1::2], np.s_[:, :24]], ids=str)
def test_out_may_be_strided_and_share_a_buffer_with_x(backend, name, cut):
    buffer = backend.put(normal((4, 48)))
    out = buffer[cut]
    x = {2: buffer[:, 1::2] if cut[1].start is None else buffer[:, ::2], None: buffer[:, 24:]}[
        cut[1].step
    ]
    arguments = {"x": x} | ({"up": x} if name == "swiglu" else {})
    before, expected = backend.get(x), backend.get(call(name, arguments, **options_of(name)))
    call(name, arguments, out=out, **options_of(name))
    assert same_bits(backend.get(out), expected)
    assert same_bits(backend.get(x), before)


def test_each_output_alone_and_the_two_crossed(backend):
    host = normal((3, 40)), normal((3, 40), seed=1)
    expected = [backend.get(a) for a in nc.add_rms_norm(*map(backend.put, host))]
    for choose in (
        lambda x, r: {"out": x},
        lambda x, r: {"residual_out": r},
        lambda x, r: {"out": r, "residual_out": x},
    ):
        x, residual = map(backend.put, host)
        found = nc.add_rms_norm(x, residual, **choose(x, residual))
        assert all(same_bits(backend.get(a), b) for a, b in zip(found, expected, strict=True))


def test_calls_from_many_new_threads(real_backend):
    def work(seed):
        x = real_backend.put(normal((4 + seed % 3, 72), seed=seed))
        return [real_backend.get(nc.layer_norm(x)) for _ in range(50)]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for seed, results in enumerate(pool.map(work, range(16))):
            expected = work(seed)[0]
            assert all(same_bits(result, expected) for result in results)
