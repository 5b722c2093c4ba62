"""What results share, what cotangents are summed in, and what the tape keeps."""

import gc
import tracemalloc

import numpy as np
import oracle
import pytest
from backends import Backend
from checks import BF16, F16, F32, as_double, assert_close, normal, same_bits

import normcupy as nc


@nc.custom_vjp
def identity(x):
    return x


identity.defvjp(lambda x: (x, None), lambda _, g: (g,))


@nc.custom_vjp
def square(x):
    return x * x


square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,))


def assert_each_is_its_own(backend, made, given):
    """Fills each array that was made, and looks for a change in any other."""
    arrays = [*made, *given]
    expected = [backend.get(array) for array in arrays]
    for position, array in enumerate(made):
        fill = np.arange(array.size, dtype=array.dtype).reshape(array.shape) + 100 * position
        expected[position] = np.asarray(fill)
        array[...] = backend.put(expected[position])
    for position, (array, values) in enumerate(zip(arrays, expected, strict=True)):
        assert same_bits(backend.get(array), values), position


@pytest.mark.parametrize(
    "expression",
    [
        "x",
        "x.T[1:]",
        "h",
        "h.reshape(-1)",
        "total",
        "h + w",
        "(x + w).sum()",
        "x.sum(())",
        "x[None].sum(0)",
        "c",
        "c[0]",
        "xp.broadcast_to(c, (2, 4, 4))",
        "nc.stop_gradient(total)",
        "nc.stop_gradient(x)",
        "nc.stop_gradient(c)",
        "identity(x)",
        "identity(total)",
        "constant_slope(x)",
    ],
)
def test_results_aux_and_gradients_share_memory_with_nothing(real_backend, expression):
    xp = __import__("cupy") if real_backend.name == "gpu" else np
    x, w, c = (real_backend.put(normal((4, 4), seed=seed)) for seed in range(3))
    constant_slope = nc.custom_vjp(lambda x: c)
    constant_slope.defvjp(lambda x: (c, c), lambda saved, g: (c,))
    scope = {"nc": nc, "xp": xp, "c": c, "identity": identity, "constant_slope": constant_slope}

    def f(x, w):
        h = x * c
        y, total = nc.add_rms_norm(h, w)
        value = eval(expression, scope | {"x": x, "w": w, "h": h, "total": total})
        return (value, value, y * h), [value, value]

    results, pullback, aux = nc.vjp(f, x, w, has_aux=True)
    dy = [real_backend.put(normal(result.shape, seed=3)) for result in results]
    before = [real_backend.get(g) for g in pullback(dy)]
    alone = [dy[0], None, None]
    made = [*results, *aux, *pullback(dy), *pullback(alone), *pullback(alone)]
    assert_each_is_its_own(real_backend, made, [x, w, c, *dy])
    assert all(map(same_bits, map(real_backend.get, pullback(dy)), before))


def test_an_argument_whose_memory_is_not_numpys_or_is_read_only():
    x = np.frombuffer(bytes(32), F32)[2:]
    y, pullback = nc.vjp(lambda x: x[1:][::2], x)
    assert_each_is_its_own(Backend(), [y, *pullback(x[:3])], [x])


USES = {
    "plain": "w",
    "product": "w * ones",
    "index": "w[rows]",
    "views": "w.T.reshape(-1)[::-1]",
    "cast": "w.astype('float32')",
    "round trip": "w.astype('float32').astype(w.dtype)",
    "broadcast": "w[0] + ones / 2 + w[1] - w",
    "matmul": "w @ ones / 2",
    "bias": "nc.rms_norm(ones, None, w)",
    "custom": "identity(w)",
}


@pytest.mark.parametrize(
    ("dtype", "count", "use"),
    [(BF16, 1000, "plain"), (F16, 2500, "plain"), *((BF16, 300, use) for use in USES)],
    ids=str,
)
def test_cotangents_add_up_in_float32(real_backend, dtype, count, use):
    ones, rows = real_backend.put(np.ones((2, 2), dtype)), real_backend.put(np.array([1, 0]))
    code = compile(USES[use], use, "eval")

    def f(w):
        scope = {"nc": nc, "identity": identity, "w": w[::-1], "ones": ones, "rows": rows}
        return sum(eval(code, scope).astype(F32).sum() for _ in range(count))

    gradient = nc.grad(f)(real_backend.put(np.ones((2, 2), dtype)))
    assert same_bits(real_backend.get(gradient), np.full((2, 2), count, dtype))


def test_a_cotangent_is_rounded_once(real_backend):
    """257 is no bfloat16, so a rounding on the way leaves 0 in the place of 1."""

    def f(w):
        h = (w.reshape(1, 1) * 1).astype(F32).astype(BF16)
        return (h + zeros).astype(F32).sum() - 256 * w.astype(F32).sum()

    zeros = real_backend.put(np.zeros(257, BF16))
    gradient = nc.grad(f)(real_backend.put(np.ones(1, BF16)))
    assert same_bits(real_backend.get(gradient), np.ones(1, BF16))


@pytest.mark.parametrize("name", ["swiglu", "layer_norm", "group_norm"])
def test_ops_take_a_float32_cotangent_for_a_16_bit_result(backend, name):
    x, options = normal((3, 16, 8), BF16), {"num_groups": 2} if name == "group_norm" else {}
    y, pullback = nc.vjp(lambda x: getattr(nc, name)(x, **options), backend.put(x))
    dy, leaf = normal(y.shape, seed=1), as_double(x).requires_grad_()
    oracle.evaluate(name, {"x": leaf}, options)[0].backward(as_double(dy))
    dx = backend.get(pullback(backend.put(dy))[0])
    assert dx.dtype == BF16
    assert_close(dx, leaf.grad)


class Meter:
    """Memory in use, counted in arrays like x, with the cycle collector off."""

    def __init__(self, backend):
        self.x = backend.put(np.ones((256, 256), F32))
        self.pool = __import__("cupy").get_default_memory_pool() if backend.name == "gpu" else None
        self.start = self.bytes()

    def bytes(self):
        """Counts only arrays' data, since Python may reallocate a large dict at any time."""
        if self.pool:
            return self.pool.used_bytes()
        traces = tracemalloc.take_snapshot().traces
        return sum(each.size for each in traces if each.domain == np.lib.tracemalloc_domain)

    def arrays(self):
        return (self.bytes() - self.start) / self.x.nbytes


@pytest.fixture
def meter(real_backend):
    gc.collect()
    gc.disable()
    tracemalloc.start()
    yield Meter(real_backend)
    tracemalloc.stop()
    gc.enable()


def repeated(step, c, count=30):
    code = compile(step, "<step>", "exec")

    def f(x):
        scope = globals() | {"c": c, "x": x, "h": x * 1}
        for _ in range(count):
            exec(code, scope)
        return scope["h"].sum()

    return f


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        ("h = h + x", 0),
        ("h = -(c - h) - 1", 0),
        ("h += x", 0),
        ("v = h[1:]; v += 1", 0),
        ("h = (h * 2).reshape(-1).reshape(256, 256).T[::-1] / 2", 0),
        ("h = h.astype('float64').astype('float32')", 0),
        ("h = h + h.mean(0) - h.sum(1) / 256", 0),
        ("h = h[list(range(256))]", 0),
        ("h = identity(h + 1)", 0),
        ("h = np.concatenate(np.split(h, 2)[::-1])", 0),
        ("h = np.pad(np.repeat(h, 2, 0), 1)[1:-1:2, 1:-1]", 0),
        ("unused = (h * h).sum(); h = h + 1", 0),
        ("h = h * c", 1),  # one copy of the constant
        ("h = h @ c.T / 256", 1),
        ("h = nc.rope(h, c[0], c[1]) / 2", 0),
        ("h = square(h)", 30),
        ("h = nc.rms_norm(h)", 30),
        ("h = nc.add_rms_norm(h * 2, h * 3)[0]", 30),
    ],
)
def test_the_tape_keeps_only_what_the_pullback_reads(meter, step, kept):
    f = repeated(step, meter.x[::-1])
    nc.grad(f)(meter.x)  # whatever is cached on a first call
    meter.start = meter.bytes()
    _, pullback = nc.vjp(f, meter.x)
    assert meter.arrays() < kept + 0.9
    pullback(1.0)
    assert meter.arrays() < kept + 0.9
    del pullback
    assert meter.arrays() < 0.5


def test_the_tape_grows_no_faster_than_a_chain_of_views_and_updates(meter):
    def held(count):
        f = repeated("h = h.reshape(16, 16).T; h += 1; h = h.T.reshape(-1)", None, count)
        before = tracemalloc.get_traced_memory()[0]
        _, pullback = nc.vjp(f, np.ones(256))
        after = tracemalloc.get_traced_memory()[0]
        assert (pullback(1.0)[0] == 1).all()
        return after - before

    if meter.pool:
        pytest.skip("the tape is in the host's memory")
    assert held(120) < 6 * held(30)


def test_grad_frees_the_tape_as_it_sweeps(meter):
    held = []
    probe = nc.custom_vjp(lambda x: x)
    probe.defvjp(lambda x: (x, None), lambda _, g: (held.append(meter.arrays()) or g,))
    f = repeated("h = h * h", None)
    nc.grad(lambda x: probe(f(probe(x))))(meter.x)
    assert held[0] > 29
    assert held[1] < 5


def test_nothing_is_left_for_the_cycle_collector(meter):
    def f(x):
        h = square(identity(nc.layer_norm(x, x[0])))
        head = h[:2]
        head *= 2
        return h.sum(), {"h": h}

    def run():
        layer = nc.nn.LayerNorm(256)
        layer.backward(layer(meter.x))
        nc.grad(f, has_aux=True)(meter.x)
        nc.vjp(f, meter.x, has_aux=True)

    run()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        run()
        gc.collect()
        left = {type(each).__module__ for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not any(module.startswith("normcupy.autodiff") for module in left)


def test_a_long_tape_is_swept_and_freed_without_recursion():
    assert nc.grad(repeated("h = h + 1", None, 10_000))(np.ones(1)) == 1
    nc.vjp(repeated("h = h + 1", None, 10_000), np.ones(1))
