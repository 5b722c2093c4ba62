"""A replay gives what the function would, or capturing raises and names the line."""

import functools
import gc
import itertools
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import normcupy as nc
from normcupy._base.dtypes import NUMPY_DTYPES

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    import cupy

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*recorded again")
        yield cupy
    assert float((cupy.ones((2, 2)) @ cupy.ones((2, 2))).sum()) == 8  # CuPy is left as it was.


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def litter(cupy):
    """Fills whatever memory is free with NaN, and gives the arrays."""
    gc.collect()
    return [cupy.full(1 << n, np.nan, "float32") for n in range(6, 22) for _ in range(8)]


def test_it_runs_once_and_each_replay_gives_fresh_results(cupy):
    x, count = cupy.asarray(normal(4, 64)), cupy.zeros((), int)

    def function():
        count[...] += 1
        return {"y": nc.rms_norm(x)[:, ::-2].T, "count": count, "rest": (None, 3, x[:0] + 1)}

    step = nc.capture(function)
    assert int(count) == 1
    first = step()
    x[...] = cupy.asarray(normal(4, 64, seed=1))
    second = step()
    for seed, results in enumerate((first, second)):
        expected = rms(normal(4, 64, seed=seed))[:, ::-2].T
        np.testing.assert_allclose(results["y"].get(), expected, 1e-12)
        assert (int(results["count"]), results["rest"][:2]) == (seed + 2, (None, 3))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "int32"])
@pytest.mark.parametrize(
    "shapes",
    [
        [(33, 40), (40, 24)],
        [(40,), (40, 24)],
        [(3, 33, 40), (3, 40, 24)],
        [(2, 1, 33, 40), (3, 40, 24)],
        [(8, 30000), (30000, 8)],  # This splits its sum, and so needs cuBLAS's workspace.
    ],
)
def test_a_product_is_replayed(cupy, dtype, shapes):
    a, b = (cupy.zeros(shape, dtype) for shape in shapes)
    step = nc.capture(lambda: a @ b)
    values = [np.sign(normal(*shape, seed=seed)) for seed, shape in enumerate(shapes)]
    a[...], b[...] = (cupy.asarray(each).astype(dtype) for each in values)
    np.testing.assert_array_equal(step().get(), values[0] @ values[1])


def test_temporaries_are_the_recordings_own(cupy):
    x, weight = cupy.asarray(normal(4096, 256)), cupy.ones(256)
    step = nc.capture(lambda: nc.grad(lambda w: (nc.rms_norm(x * 2, w) + 1).sum())(weight))
    cupy.get_default_memory_pool().free_all_blocks()
    others = litter(cupy)
    np.testing.assert_allclose(step().get(), rms(2 * normal(4096, 256)).sum(0), 1e-9)
    assert all(bool(cupy.isnan(each).all()) for each in others)


def test_an_array_that_a_cache_drops_stays_alive(cupy):
    table = functools.cache(lambda: cupy.arange(1024, dtype="float32"))
    step = nc.capture(lambda: table() + 1)
    table.cache_clear()
    others = litter(cupy)
    assert (step().get().tolist(), len(others)) == (list(range(1, 1025)), 128)


def test_an_ffts_plan_outlives_cupys_cache(cupy):
    pytest.importorskip("cupy.cuda.cufft", exc_type=ImportError)
    x = cupy.asarray(normal(4, 30011))  # A prime length needs tables and a work area.
    step = nc.capture(lambda: cupy.fft.fft(x))
    cupy.fft.config.clear_plan_cache()
    others = litter(cupy)
    np.testing.assert_allclose(step().get(), np.fft.fft(normal(4, 30011)), atol=1e-9)
    assert all(bool(cupy.isnan(each).all()) for each in others)


def test_dropping_it_frees_its_memory(cupy):
    x = cupy.ones(1 << 26, "float32")
    step = nc.capture(lambda: (x + 1).data.ptr)
    address, attributes = step(), cupy.cuda.runtime.pointerGetAttributes
    assert attributes(address).type == cupy.cuda.runtime.memoryTypeDevice
    del step
    assert attributes(address).type == cupy.cuda.runtime.memoryTypeUnregistered


def test_a_rebound_array_or_a_changed_number_is_recorded_again(cupy):
    x, config = cupy.ones(4), SimpleNamespace(rate=2.0)
    step = nc.capture(lambda: x * config.rate)
    x = cupy.full(5, 3.0)
    with pytest.warns(UserWarning, match="`x` .*test_replay.py"):
        assert step().tolist() == [6] * 5
    config.rate = 4.0
    with pytest.warns(UserWarning, match="`config.rate`"):
        assert step().tolist() == [12] * 5
    x[...] = 1
    assert step().tolist() == [4] * 5


def test_results_are_fresh_when_the_function_itself_runs(cupy):
    total, rate = cupy.zeros(1), 1
    step = nc.capture(lambda: cupy.add(total, rate, out=total))
    rate = 2
    with pytest.warns(UserWarning, match="`rate`"):
        first = step()
    outer = nc.capture(lambda: (step(), step()))
    assert [each.item() for each in (first, *outer())] == [3, 9, 11]


def test_a_key_in_an_array_and_cupys_generator_draw_anew(cupy):
    x, key, generator = cupy.ones(256), cupy.zeros(1, int), cupy.random.default_rng(0)

    def function():
        key[...] += 1
        return nc.dropout(x, 0.5, key=key), generator.random(256)

    step = nc.capture(function)
    (second, one), (third, other) = step(), step()
    assert (second == nc.dropout(x, 0.5, key=2)).all()
    assert (third == nc.dropout(x, 0.5, key=3)).all()
    assert (second != third).any() and (one != other).all()


@pytest.mark.parametrize("case", range(16))
def test_what_cannot_be_recorded_names_its_line(cupy, case):
    x, other, keys, log = cupy.ones(4), cupy.cuda.Stream(), itertools.count(), []
    state, generator = SimpleNamespace(x=cupy.ones(4)), np.random.default_rng(0)
    function = [
        lambda: x * float(x.sum()),
        lambda: x + cupy.asarray([1, 2, 3, 4]),
        lambda: x[x > 0],
        lambda: (x + 1, cupy.cuda.get_current_stream().synchronize()),
        lambda: (other.__enter__(), x + 1, other.__exit__())[1],
        lambda: x + cupy.random.standard_gamma(2.0, 4),
        lambda: nc.dropout(x, 0.5, key=next(keys)),
        lambda: x * generator.random(),
        lambda: log.append(x + 1),
        lambda: setattr(state, "x", state.x + 1),
        lambda: globals().update(kept=x + 1),
        lambda: cupy.linalg.inv(cupy.diag(x)),
        lambda: (setattr(state, "x", state.x + 1), float(x.sum())),
        lambda: x + cupy.random.default_rng().random(4),
        lambda: x * np.random.default_rng().random(),
        lambda: (x + 1, cupy.cuda.Event().record(other)),
    ][case]
    with pytest.raises(RuntimeError, match=f"test_replay.py:{function.__code__.co_firstlineno}\\b"):
        nc.capture(function)
    assert nc.capture(lambda: x + 1)().tolist() == [2] * 4
    assert float(state.x[0]) == {9: 3, 12: 2}.get(case, 1)


def test_torchs_weight_is_read_in_place_and_torchs_own_work_is_refused(cupy):
    import torch

    x, weight = cupy.asarray(normal(4, 64)), torch.ones(64, dtype=torch.float64, device="cuda")
    step = nc.capture(lambda: nc.rms_norm(x, weight))
    weight *= 2
    np.testing.assert_allclose(step().get(), 2 * rms(normal(4, 64)), 1e-12)
    with pytest.raises(RuntimeError, match=r"test_replay\.py"):
        nc.capture(lambda: nc.rms_norm(x, weight.mul_(2)))
    assert nc.capture(lambda: x * 0)().sum() == 0


def test_torchs_work_on_a_stream_of_its_own_is_refused(cupy):
    import torch

    x, weight = cupy.ones(4, "float32"), torch.ones(4, device="cuda")

    def function():
        return nc.rms_norm(x, weight.mul_(2))

    def switching():
        with torch.cuda.stream(torch.cuda.Stream()):
            return function()

    with torch.cuda.stream(side := torch.cuda.Stream()):
        with pytest.raises(RuntimeError, match="cannot record"):
            nc.capture(function)
        assert torch.cuda.current_stream() == side
    with pytest.raises(RuntimeError, match="one stream"):
        nc.capture(switching)


def test_numbas_array_is_read_in_place(cupy):
    cuda, x = pytest.importorskip("numba.cuda"), cupy.asarray(normal(4, 64))
    weight = cuda.to_device(np.ones(64))
    step = nc.capture(lambda: nc.rms_norm(x, weight))
    weight.copy_to_device(np.full(64, 2.0))
    np.testing.assert_allclose(step().get(), 2 * rms(normal(4, 64)), 1e-12)


def test_replays_on_many_streams_and_threads_take_turns(cupy):
    count, results = cupy.zeros(1 << 22, int), []
    step = nc.capture(lambda: cupy.add(count, 1, out=count) + 0)

    def work():
        with cupy.cuda.Stream(non_blocking=True):
            mine = [step() for _ in range(10)]
            results.extend((int(each.min()), int(each.max())) for each in mine)

    threads = [threading.Thread(target=work) for _ in range(4)]
    [each.start() for each in threads]
    [each.join() for each in threads]
    assert sorted(results) == [(n, n) for n in range(2, 42)]


def test_a_captured_function_joins_an_outer_capture(cupy):
    x = cupy.ones(4)
    inner = nc.capture(lambda: x * 2)
    outer = nc.capture(lambda: inner() + 1)
    x[...] = 5
    assert outer().tolist() == [11] * 4


def test_garbage_recordings_may_be_collected_during_a_capture(cupy):
    x = cupy.ones(4)
    garbage = [nc.capture(lambda: x * 2)]
    garbage.append(garbage)

    def collect():
        if cupy.cuda.get_current_stream().is_capturing():
            gc.collect()

    gc.disable()
    try:
        del garbage
        assert nc.capture(lambda: (x + 1, collect(), x + 2)[2])().tolist() == [3] * 4
    finally:
        gc.enable()


def test_a_function_of_numpy_arrays_is_just_run(cupy):
    total = np.zeros(())
    step = nc.capture(lambda: np.add(total, 1, out=total).copy())
    assert [float(step()), float(step())] == [2, 3]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_heads_loss_and_its_gradients_are_replayed(cupy, dtype):
    x, weight = (cupy.asarray(normal(n, 64).astype(NUMPY_DTYPES[dtype])) for n in (96, 300))
    labels = cupy.zeros(96, int)

    def function():
        return nc.grad(nc.linear_cross_entropy, (0, 1))(x, weight, labels)

    step = nc.capture(function)
    labels[...] = cupy.arange(96)
    for replayed, eager in zip(step(), function(), strict=True):
        assert replayed.get().tobytes() == eager.get().tobytes()


def test_the_demo_trains_to_the_same_bits_when_it_is_replayed(cupy):
    from examples import train_characters as demo

    text = np.arange(5000) ** 2 % 37
    trainers = [demo.Trainer(text, demo.SMALL, capture=capture) for capture in (True, False)]
    replayed, eager = ([trainer.step(1e-2) for _ in range(8)] for trainer in trainers)
    assert replayed == eager and replayed[-1] < replayed[0]
