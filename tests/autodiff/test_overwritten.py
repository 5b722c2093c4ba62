"""The caller's arrays change, or are reached another way: the right gradient, or an error."""

import dataclasses
import threading
from types import SimpleNamespace

import numpy as np
import oracle
import pytest
from checks import F64, as_double, assert_close, normal, padded, same_bits

import normcupy as nc


def module_of(backend):
    return __import__("cupy") if backend.name == "gpu" else np


@nc.fuse
def fused_product(a, b):
    return nc.math.tanh(a * b)


@nc.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x * x * g,))
identity = nc.custom_vjp(lambda x: x)
identity.defvjp(lambda x: (x, None), lambda _, g: (g,))
doubled_in_place = nc.custom_vjp(lambda x: x.__imul__(2))
doubled_in_place.defvjp(lambda x: (x.__imul__(2), None), lambda _, g: (2 * g,))


def rms(x, w):
    return oracle.row_norm(x, w, centered=False, eps=1e-6)[0]


# x and w are arguments, and c is a constant. The second of each pair runs on torch's tensors.
CALLS = [
    ("nc.rms_norm(x, w)", "rms(x, w)"),
    ("nc.rms_norm(c, w) * x", "rms(c, w) * x"),
    ("nc.add_rms_norm(x, c, w)[0]", "rms(x + c, w)"),
    ("nc.swiglu(x, c) + nc.swiglu(c, x) * w", "x * c * (x.sigmoid() + c.sigmoid() * w)"),
    ("fused_product(x, w)", "(x * w).tanh()"),
    ("cube(x[::-1]) * w", "x.flip(0) ** 3 * w"),
    ("(x.T * c.T).T / w + x @ x.T @ c", "x * c / w + x @ x.T @ c"),
    ("xp.exp(x.reshape(-1)).reshape(4, 8) * w.max()", "x.exp() * w.max()"),
]


@pytest.mark.parametrize("write", ["assignment", "out"])
@pytest.mark.parametrize(("ours", "plain"), CALLS)
def test_every_array_may_be_overwritten_before_the_pullback(real_backend, ours, plain, write):
    host = {"x": padded(normal((4, 8), F64), 1), "w": normal(8, F64, 0.1, 1.0, seed=1)}
    host["c"], dy = normal((4, 8), F64, seed=2), normal((4, 8), F64, seed=3)
    x, w, c = map(real_backend.put, host.values())
    scope = globals() | {"xp": module_of(real_backend), "c": c}
    y, pullback = nc.vjp(lambda x, w: eval(ours, scope | {"x": x, "w": w}), x, w)
    for array in (x, w, c, y):
        if write == "out":
            nc.add_rms_norm(array + 3, array, residual_out=array)
        else:
            array[...] = 7
    leaves = {name: as_double(array).requires_grad_() for name, array in host.items()}
    eval(plain, globals() | leaves).backward(as_double(dy))
    for name, gradient in zip("xw", pullback(real_backend.put(dy)), strict=True):
        assert_close(real_backend.get(gradient), leaves[name].grad, what=name)


def test_an_argument_may_be_overwritten_after_its_last_use_and_during_the_sweep(real_backend):
    given = real_backend.put(np.array([1.0, 2]))
    clearing = nc.custom_vjp(lambda x: x)
    clearing.defvjp(lambda x: (x, None), lambda _, g: (given.fill(0) or g,))

    def f(x):
        y = clearing(x * x)
        given[...] = 9
        return y.sum()

    assert nc.grad(f)(given).tolist() == [2, 4]


@pytest.mark.parametrize(
    "body",
    [
        "given *= 2; y = x * x",
        "y = x * x; given[1] = 5; y = y + x",
        "v = x[1:]; given[1] = 5; y = v * v",
        "nc.rms_norm(given, out=given); y = nc.swiglu(x, x)",
        "given *= 2; y = x * x; given /= 2",
        "given[0] = 5; y = x * float(x[0] > 2)",
        "x *= 2; given += 1; y = x * x",
        "given *= 2; x += 1; y = x",
    ],
)
def test_an_argument_that_f_changes_another_way_and_then_uses_is_refused(real_backend, body):
    given = real_backend.put(np.array([1.0, 2]))

    def f(x):
        scope = {"nc": nc, "x": x, "given": given}
        exec(body, scope)
        return scope["y"].sum()

    with pytest.raises(RuntimeError, match="through another array"):
        nc.grad(f)(given)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("update", "factors"),
    [
        ("x *= 2", [[2, 2], [2, 2]]),
        ("x *= 2; x += x", [[4, 4], [4, 4]]),
        ("v = x.T[1]; v *= 3", [[1, 3], [1, 3]]),
        ("x = identity(identity(x)[1]); x *= 3; x = x[None] * mask", [[0, 0], [3, 3]]),
        ("x = doubled_in_place(x[1]); x *= 3; x = x[None] * mask", [[0, 0], [6, 6]]),
        ("x = doubled_in_place(x)", [[2, 2], [2, 2]]),
    ],
)
def test_plain_code_in_f_sees_the_update_of_an_argument(real_backend, update, factors, transposed):
    host = np.arange(1.0, 7).reshape(2, 3)

    def run(call):
        whole = real_backend.put(host)
        given, seen = whole[:, 1:].T if transposed else whole[:, 1:], []

        def f(x):
            scope = globals() | {"x": x, "mask": real_backend.put(np.array([[0.0], [1]]))}
            exec(update, scope)
            seen.append(float((whole * whole).sum()))
            return scope["x"].sum() * seen[0]

        return call(f)(given), seen[0], real_backend.get(whole)

    expected, total, _ = run(lambda f: f)
    (value, gradient), _, after = run(nc.value_and_grad)
    assert float(value) == float(expected)
    assert gradient.tolist() == (total * np.array(factors)).tolist()
    assert same_bits(after, host)


def test_an_updated_argument_is_put_back_when_f_raises(real_backend):
    def f(x):
        x *= 2
        raise KeyError

    x = real_backend.put(np.ones(2))
    with pytest.raises(KeyError):
        nc.grad(f)(x)
    assert x.tolist() == [1, 1]
    assert nc.grad(lambda x: (x * x).sum())(x).tolist() == [2, 2]


def test_a_read_only_argument_is_updated_for_f_alone():
    def f(x):
        x *= 3
        return (x * x).sum()

    assert nc.grad(f)(np.broadcast_to(1.0, 2)).tolist() == [18, 18]


def test_another_thread_is_refused_an_argument_that_holds_an_update():
    x, errors = np.ones(2), []

    def other():
        with pytest.raises(TypeError, match="shares its memory") as error:
            nc.grad(lambda x: x.__imul__(5).sum())(x)
        errors.append(error)

    def f(x):
        x *= 2
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
        return x.sum()

    assert (nc.grad(f)(x).tolist(), len(errors), x.tolist()) == ([2, 2], 1, [1, 1])


@dataclasses.dataclass(slots=True)
class Box:
    scale: object


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (Box, lambda box: box.scale),
        (lambda a: SimpleNamespace(all=[a]), lambda box: box.all[0]),
        (lambda a: lambda: a, lambda box: box()),
    ],
)
def test_a_change_inside_an_object_that_fwd_saved_is_refused(real_backend, wrap, unwrap):
    scaled = nc.custom_vjp(lambda x, scale: x * scale)
    scaled.defvjp(lambda x, s: (x * s, wrap(s)), lambda box, g: (g * unwrap(box), None))
    scale = real_backend.put(np.array([2.0, 3]))
    _, pullback = nc.vjp(lambda x: scaled(x, scale).sum(), scale + 1)
    assert pullback(1.0)[0].tolist() == [2, 3]
    scale += 1
    with pytest.raises(RuntimeError, match="changed since fwd"):
        pullback(1.0)


@pytest.mark.parametrize("change", ["c['scale'] *= 2", "c['scale'] = 2.0", "c['power'] = 2"])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_change_of_a_nondiff_argument_after_f_is_refused(real_backend, change, dtype):
    def factor(c):
        return c["scale"].real ** c["power"]

    scaled = nc.custom_vjp(lambda c, x: x * factor(c), nondiff_argnums=(0,))
    scaled.defvjp(lambda c, x: (x * factor(c), None), lambda c, _, g: (g * factor(c),))
    c = {"scale": real_backend.put(np.array([2, 3], dtype)), "power": 1}
    _, pullback = nc.vjp(lambda x: scaled(c, x).sum(), real_backend.put(np.ones(2)))
    assert pullback(1.0)[0].tolist() == pytest.approx([2, 3], rel=1e-15)
    exec(change, {"c": c})
    with pytest.raises(RuntimeError, match="changed since fwd"):
        pullback(1.0)


@pytest.mark.parametrize(
    ("read", "change"),
    [
        ("w", "w *= 2"),
        ("w", "w = w + 1"),
        ("number", "number = 3.0"),
        ("cfg['w']", "cfg = {'w': w + 1}"),
        ("box.all[0]", "box.all[0] += 1"),
        ("helper()", "w[0] = 5"),
        ("outer", "w[0] = 5"),
    ],
)
def test_a_change_of_a_variable_that_fwd_and_bwd_read_is_refused(real_backend, read, change):
    w = real_backend.put(np.array([2.0, 2]))
    scope = {"w": w, "number": 2.0, "cfg": {"w": w}, "box": SimpleNamespace(all=[w])}
    scope["helper"] = eval("lambda: w", scope)
    rules = f"lambda outer: (lambda x: (x * {read}, None), lambda _, g: (g * {read},))"
    scaled = nc.custom_vjp(lambda x: 2 * x)
    scaled.defvjp(*eval(rules, scope)(w))
    _, pullback = nc.vjp(lambda x: scaled(x).sum(), w + 1)
    exec("number = number + 0; cfg['step'] = box.step = 1", scope)
    assert pullback(1.0)[0].tolist() == [2, 2]
    exec(change, scope)
    with pytest.raises(RuntimeError, match="changed since fwd"):
        pullback(1.0)


def test_fwd_and_bwd_may_share_a_buffer_and_a_count_and_bwd_may_have_a_setting(real_backend):
    buffer, calls, factor = real_backend.put(np.zeros(2)), 0, 1

    def doubled(x):
        nonlocal calls
        calls += 1
        buffer[...] = 2 * x
        return buffer

    double = nc.custom_vjp(doubled)
    double.defvjp(lambda x: (doubled(x), None), lambda _, g: (doubled(g * factor),))
    _, pullback = nc.vjp(lambda x: double(double(x)).sum(), buffer + 1)
    for factor in (1, 3):
        assert pullback(1.0)[0].tolist() == [4 * factor**2] * 2
    with_no_bwd = nc.grad(lambda x: (x.sum(), double(double(x))), has_aux=True)
    assert with_no_bwd(buffer + 1)[0].tolist() == [1, 1]


def test_a_buffer_that_bwd_fills_may_be_shared_and_cleared(real_backend):
    probe = nc.custom_vjp(lambda buffer, x: x, nondiff_argnums=(0,))
    probe.defvjp(lambda buffer, x: (x, None), lambda buffer, _, g: (buffer.__iadd__(g) * 0 + g,))
    buffer = real_backend.put(np.ones(2))
    first, second = (
        nc.vjp(lambda x: (probe(buffer, x) + 2 * probe(buffer, x)).sum(), buffer + 1)[1]
        for _ in range(2)
    )
    first(1.0)
    second(1.0)
    assert buffer.tolist() == [7, 7]
    buffer[...] = 0
    first(1.0)
    assert buffer.tolist() == [3, 3]


def test_stop_gradient_refuses_an_object_that_it_cannot_enter():
    with pytest.raises(TypeError, match="inside a SimpleNamespace"):
        nc.grad(lambda x: (x * nc.stop_gradient(SimpleNamespace(x=x)).x).sum())(np.ones(2))


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [False, True])
def test_a_captured_graph_gives_nan_where_a_call_would_raise(changes):
    import cupy

    given, stream = cupy.ones(4, "float32"), cupy.cuda.Stream(non_blocking=True)

    def f(x, changes):
        if changes:
            given.__imul__(2)
        return cube(x)

    def step(changes):
        y, pullback = nc.vjp(lambda x: f(x, changes), given)
        return pullback(cupy.ones_like(y))[0]

    cupy.cuda.Device().synchronize()
    with stream:
        step(False)
        stream.begin_capture()
        gradient = step(changes)
        graph = stream.end_capture()
        given.fill(2)
        graph.launch(stream)
        stream.synchronize()
        np.testing.assert_allclose(gradient.get(), [np.nan if changes else 12] * 4, 1e-6)
