"""Every rule gives the plain call's value, and agrees with finite differences of the plain call."""

import re
import threading

import numpy as np
import pytest
from checks import BF16, F16, F32, F64, normal

import normcupy as nc
from normcupy.autodiff._functions import FUNCTIONS
from normcupy.autodiff._rules import _add_at_in_order

# a is (3, 4) and positive, b is (4,), c is (2, 4, 3). k is a constant like a, and i indexes a.
EXPRESSIONS = [
    "xp.add(a, b), xp.subtract(k, a), xp.multiply(a, b), xp.divide(b, a), xp.true_divide(k, a)",
    "xp.power(a, b), xp.negative(a), xp.positive(b), +a, xp.reciprocal(a)",
    "abs(b), xp.abs(c), xp.absolute(b), xp.square(c), xp.sqrt(a)",
    "xp.exp(b), xp.expm1(b), xp.log(a), xp.log1p(a), xp.tanh(c), xp.sin(c), xp.cos(c)",
    "xp.maximum(a, b), xp.maximum(c, 0), xp.maximum(k, b), xp.minimum(b, a), xp.minimum(0.5, c)",
    "xp.clip(c, -0.5, 0.5), c.clip(None, 0.25), c.clip(0), xp.clip(k, b, a), xp.clip(b, -a, k)",
    "xp.where(k > 0, a, b), xp.where(c > 0, c, 0.0), xp.where(a < b, -1, b), xp.where(b, a, k)",
    "xp.exp(xp.where(k > 0, a, -xp.inf)), xp.tril(a), xp.triu(c, 1), xp.tril(b, -1)",
    "(a > b) * a, (k <= a) * b, (a == a) * a, (b != 0) * b, (a >= 1) * a, (1 < a) * a",
    "xp.sum(c), xp.sum(c, axis=(0, -1), keepdims=True), c.sum(1, c.dtype, None, True)",
    "xp.mean(c, 1), c.mean(axis=None, keepdims=True), c.sum().sum()",
    "xp.max(c, axis=1), c.max(), xp.amax(a, 0, keepdims=True), xp.min(c, (0, 2)), xp.amin(b)",
    "xp.var(c), c.var(-1, keepdims=True), xp.var(c, (0, 1), ddof=1), xp.std(a, 1), c.std(ddof=1)",
    "xp.prod(c), c.prod(1), xp.prod(c, (2, 0), keepdims=True), a[:0].prod(0)",
    "xp.prod(a[:, :1], 1), b[0].prod(), (a * (k > 0)).prod(0)",
    "xp.log2(a), xp.logaddexp(a, b), xp.logaddexp(c, 0), xp.logaddexp(k, b), xp.logaddexp(b, b)",
    "xp.linalg.norm(c), xp.linalg.norm(c, axis=1, keepdims=True), xp.linalg.norm(a, 'fro')",
    "*(xp.linalg.norm(c, p, -1) for p in (1, 2, 3, 0.5, -1, xp.inf, -xp.inf)),",
    "xp.hstack([a, k]), xp.hstack((b, b[0])), xp.hstack([c, c]), xp.vstack([a, b])",
    "xp.cumsum(c), c.cumsum(1), xp.cumsum(a, axis=-2)",
    "xp.matmul(a, c), xp.matmul(k, c), xp.dot(a, c), c.dot(a), xp.dot(k, b), b.dot(b)",
    "xp.dot(b, c), xp.dot(b.sum(), a), xp.outer(a, b), xp.outer(k, b)",
    "xp.tensordot(c, a.T), xp.tensordot(c, k, 1), xp.tensordot(a, c, ([1, 0], [1, 2]))",
    "xp.tensordot(b, a, 0), xp.tensordot(a, c, (-1, 1))",
    "xp.einsum('ij,bjk->bik', a, c), xp.einsum('bji, ij', c, k), xp.einsum('j,ij,bjk->k', b, a, c)",
    "xp.einsum('...j,j', a, b), xp.einsum('...ij,...jk->...ik', c[:, None], a[None])",
    "xp.einsum('bA,Ac', a, c[0], optimize=True), xp.einsum('ij,kl->il', a, a)",
    "xp.einsum('ij,ij->j', a[:1], a), xp.einsum('ij,ij->', a, a[:, :1]), xp.einsum(',j', b[0], b)",
    "xp.einsum('bji', c), xp.einsum('bji->j', c), xp.einsum('ii', a[:, 1:])",
    "xp.einsum('bii->ib', c[:, 1:]), xp.einsum('bii,ij->bj', c[:, 1:], a)",
    "xp.einsum(a, [0, 1], c, [..., 1, 30]), xp.einsum(a, [0, 1], b, [1], [1, 0])",
    "xp.reshape(c, (4, -1)), c.reshape(-1, 2), xp.ravel(a.T), c.ravel(), a.T.flatten()",
    "xp.copy(a), a.T.copy(), a.astype(a.dtype), c.mT, c.flatten(order='C')",
    "xp.squeeze(a[:1, None]), a[None, :1].squeeze(1), xp.expand_dims(a, (0, -1))",
    "xp.broadcast_to(b, (2, 3, 4)), xp.broadcast_to(a[:, :1], (3, 5)), xp.broadcast_to(b[0], (2,))",
    "xp.transpose(c), xp.transpose(c, (1, -1, 0)), xp.swapaxes(c, 0, -1), c.swapaxes(1, 2)",
    "xp.moveaxis(c, 0, -1), xp.moveaxis(c, (0, 1), (2, 0)), xp.flip(c), xp.flip(c, (0, -1))",
    "xp.concatenate([a, k, b[None], a]), xp.concatenate((c[0].T, a[:, :0], a), axis=-1)",
    "xp.concatenate([a, b], None), xp.concat([k, a], axis=1), xp.concatenate(list(c))",
    "xp.stack([a, k, a]), xp.stack((a, k), -1), xp.stack([b.sum(), c.max()])",
    "*xp.split(c, 2, axis=1), xp.split(a, [1, 3], -1)[1], *xp.split(b, [3, 1, 9]), *c",
    "*xp.array_split(a, 3, 1), xp.split(c, 3, -1)[2]",
    "xp.repeat(c, 2, axis=1), c.repeat(3, -1), xp.repeat(a, 2), xp.repeat(a, [2, 0, 1], 0)",
    "xp.tile(a, (2, 1, 2)), xp.roll(c, 1, -1), xp.roll(a, -2), xp.take(a, i, 1), c.take(i)",
    "xp.take_along_axis(a, i, 1), xp.take_along_axis(a.T, i.T, axis=0), a.T[i - 4], b[i]",
    "xp.pad(a, 1), xp.pad(c, ((0, 0), (1, 2), (2, 0)), constant_values=3), xp.pad(b, (0, 2))",
    "*(xp.pad(a, ((1, 2), (5, 0)), mode) for mode in ('edge', 'reflect', 'symmetric', 'wrap')),",
    "a[:0].sum(1), xp.repeat(a, 0, 0), a.T[i[:0]], xp.einsum('ij,j', a[:0], b), a[:0].var(1)",
]
WITHOUT_GRADIENT = [
    "xp.argmax(a, 1), a.argmax(), xp.argmin(a, axis=0), a.argmin(1), xp.argsort(a), b.argsort()",
    "xp.argpartition(b, 1)[1], *xp.nonzero(a), *b.nonzero(), xp.count_nonzero(a), *xp.where(b)",
    "xp.any(a), a.any(0), xp.all(a), a.all(), bool(b[0]), a.astype('int32'), b.astype(bool)",
    "xp.shape(c), xp.ndim(c), xp.size(c), str(c.device), c.itemsize, c.nbytes, f'{b[0]:.2f}'",
    "xp.zeros_like(a), xp.ones_like(b, 'int8'), xp.empty_like(a).shape, xp.full_like(a, 2)",
    "xp.isnan(a), xp.isinf(a), xp.isfinite(a), xp.sign(b), xp.floor(b), xp.ceil(b), xp.rint(b)",
    "xp.less(a, b), xp.less_equal(k, b), xp.greater(a, 1), xp.greater_equal(a, k), k < a, a > k",
    "xp.equal(a, b), xp.not_equal(a, a), xp.isclose(a, k), xp.allclose(k, a), xp.array_equal(a, a)",
    "str(xp.result_type(a, 'float32')), xp.where(b, 1.0, 2.0)",
]
POINT = {"a": np.exp(normal((3, 4), F64)), "b": normal(4, F64, seed=1), "c": normal((2, 4, 3), F64)}
CONSTANTS = {"k": normal((3, 4), F64, seed=2), "i": np.array([[3, 0], [1, 1], [2, 0]])}


def module_of(backend):
    return __import__("cupy") if backend.name == "gpu" else np


def as_function(expression, backend, xp, dtype=F64):
    put = {n: backend.put(v.astype(dtype) if n == "k" else v) for n, v in CONSTANTS.items()}
    return lambda values: eval(f"({expression})", {"xp": xp} | put | values)


def placed(backend, arrays, dtype=F64):
    return {name: backend.put(array.astype(dtype)) for name, array in arrays.items()}


def assert_matches_finite_differences(backend, expression, xp):
    plain = as_function(expression, Host, np)
    results, pullback = nc.vjp(as_function(expression, backend, xp), placed(backend, POINT))
    for n, (result, expected) in enumerate(zip(results, plain(POINT), strict=True)):
        np.testing.assert_allclose(backend.get(result), expected, 1e-12, 1e-14, strict=True)
        dy = normal(result.shape, F64, seed=3)
        (gradients,) = pullback([backend.put(dy) if each is result else None for each in results])
        for name, array in POINT.items():
            slopes = np.zeros_like(array)
            for index in np.ndindex(array.shape) if re.search(rf"\b{name}\b", expression) else ():
                step = np.zeros_like(array)
                step[index] = 1e-6
                above, below = (plain(POINT | {name: array + s})[n] for s in (step, -step))
                slopes[index] = ((above - below) * dy).sum() / 2e-6
            found = backend.get(gradients[name])
            np.testing.assert_allclose(found, slopes, 1e-6, 1e-7, err_msg=f"result {n}, d{name}")


class Host:
    put = staticmethod(np.asarray)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_a_rule_matches_finite_differences(real_backend, expression):
    assert_matches_finite_differences(real_backend, expression, module_of(real_backend))


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_cupys_and_numpys_functions_take_each_others_traced_values(real_backend, expression):
    """Without a GPU, this is what shows that CuPy's functions reach the rules."""
    other = np if real_backend.name == "gpu" else pytest.importorskip("cupy")
    found, expected = (
        nc.vjp(as_function(expression, real_backend, xp), placed(real_backend, POINT))[0]
        for xp in (other, module_of(real_backend))
    )
    for one, another in zip(found, expected, strict=True):
        np.testing.assert_array_equal(real_backend.get(one), real_backend.get(another))


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_a_rule_keeps_a_narrow_dtype(real_backend, expression, dtype):
    f = as_function(expression, real_backend, module_of(real_backend), dtype)
    results, pullback = nc.vjp(f, placed(real_backend, POINT, dtype))
    assert [result.dtype for result in results] == [dtype] * len(results)
    (gradients,) = pullback(results)
    for gradient in gradients.values():
        assert gradient.dtype == dtype
        assert np.isfinite(real_backend.get(gradient).astype(F32)).all()


@pytest.mark.parametrize("expression", WITHOUT_GRADIENT)
def test_what_needs_no_gradient_is_as_for_plain_arrays(real_backend, expression):
    f, found = as_function(expression, real_backend, module_of(real_backend)), []
    point = placed(real_backend, POINT)
    nc.vjp(lambda values: found.extend(f(values)) or 0.0, point)
    for one, expected in zip(found, f(point), strict=True):
        assert (type(one), repr(one)) == (type(expected), repr(expected))


def test_every_function_is_tested_and_documented():
    tested, plain = (
        set(re.findall(r"xp\.([\w.]+)", " ".join(each))) for each in (EXPRESSIONS, WITHOUT_GRADIENT)
    )
    assert FUNCTIONS.keys() - tested - plain == {"astype"}  # which is tested as a method
    aliases = {"amax", "amin", "concat", "true_divide"}
    assert FUNCTIONS.keys() - plain - aliases <= set(nc.grad.__doc__.split())


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("xp.maximum(x, 1)", [0, 0.5, 0.5, 1]),
        ("xp.minimum(x, x[::-1])", [2, 1, 1, 0]),
        ("x[:3].max() + x[1:].min()", [0, 1, 1, 0]),
        ("x.clip(0, 1)", [1, 1, 1, 0]),
        ("x.prod()", [2, 0, 0, 0]),
        ("xp.linalg.norm(x[:1])", [0, 0, 0, 0]),
        ("xp.linalg.norm(x[:2] * 2.0**-600) * 2.0**600", [0, 1, 0, 0]),
        ("xp.linalg.norm(x[:2] * 2.0**-400, 3) * 2.0**400", [0, 1, 0, 0]),
        ("xp.logaddexp(x - xp.inf, x[::-1] - xp.inf) + xp.logaddexp(x, -xp.inf)", [2, 2, 2, 2]),
        ("abs(x - 1)", [-1, 0, 0, 1]),
    ],
)
def test_ties_and_corners(real_backend, expression, expected):
    xp, x = module_of(real_backend), real_backend.put(np.array([0.0, 1, 1, 2]))
    assert nc.grad(lambda x: eval(expression, {"xp": xp, "x": x}).sum())(x).tolist() == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (np.arctan, "no derivative for arctan"),
        (np.linalg.det, "no derivative for linalg.det"),
        (lambda x: np.linalg.norm(x[None], 2), "no derivative for linalg.norm with ord=2"),
        (lambda x: x.cumprod(), r"no derivative for \.cumprod"),
        (lambda x: np.max(x, initial=0), "no derivative for the option initial= of max"),
        (lambda x: np.ones(2).__iadd__(x), r"write `a = a \+ b`"),
        (lambda x: pytest.importorskip("cupy").sum([x, x]), "join them with stack"),
        (np.asarray, "cannot become a plain array"),
        (np.ones(2).dot, r"write `a @ x` for `a\.dot\(x\)`"),
        (lambda x: x * [1, 2], "with a list; use a CuPy or NumPy array"),
    ],
)
def test_a_refusal_names_what_was_refused(call, message):
    with pytest.raises(TypeError, match=message):
        nc.vjp(call, np.ones(2))


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("make", [np.matrix, lambda a: np.ma.masked_less(a, 1)])
def test_an_array_with_arithmetic_of_its_own_is_refused(make):
    plain = np.eye(2)
    with pytest.raises(TypeError, match="arithmetic of its own"):
        nc.grad(lambda x: (x * x).sum())(make(plain))
    with pytest.raises(TypeError, match="arithmetic of its own"):
        nc.grad(lambda x: (x * make(plain)).sum())(plain)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    ("subscripts", "expected"), [("ji", [[3, 3], [3, 3]]), ("ii->i", [[3, 1], [1, 3]])]
)
def test_an_einsum_that_sums_nothing_is_a_view(real_backend, subscripts, expected, dtype):
    def f(x):
        y = x.copy()
        view = module_of(real_backend).einsum(subscripts, y)
        view *= 3
        return y.sum()

    value, gradient = nc.value_and_grad(f)(real_backend.put(np.ones((2, 2), dtype)))
    assert real_backend.get(value).astype(F32) == np.sum(expected)
    assert real_backend.get(gradient).astype(F32).tolist() == expected


def test_a_cupy_kernel_is_not_taken_for_the_function_whose_name_it_has():
    kernel = pytest.importorskip("cupy").ElementwiseKernel("T x", "T y", "y = 2 * x", "cupy_exp")
    with pytest.raises(TypeError, match="the kernel cupy_exp"):
        nc.vjp(kernel, np.ones(2))


def test_cupy_is_left_as_it_was_when_the_last_differentiation_ends():
    cupy = pytest.importorskip("cupy")
    before, started, ended = dict(vars(cupy)), threading.Event(), threading.Event()

    def waiting(x):
        started.set()
        assert ended.wait(60)
        return cupy.stack([x, x]).sum()

    def failing(x):
        other.start()
        assert started.wait(60)
        raise KeyError

    found = []
    other = threading.Thread(target=lambda: found.append(nc.grad(waiting)(np.ones(1))))
    with pytest.raises(KeyError):
        nc.grad(failing)(np.ones(1))
    ended.set()
    other.join()
    assert found == [2]
    assert all(vars(cupy)[name] is value for name, value in before.items())


@pytest.mark.gpu
def test_get_array_module_sees_through_a_traced_value():
    import cupy

    modules = []
    nc.vjp(
        lambda *a: modules.extend(map(cupy.get_array_module, a)) or 0.0, cupy.ones(1), np.ones(1)
    )
    assert modules == [cupy, np]


@pytest.mark.parametrize("key", [np.array([[3, -1], [0, 3]]), (slice(None), [1, 1]), np.int64(2)])
def test_the_gpus_ordered_scatter_adds_up_repeated_indices(key):
    """It needs nothing of CuPy's, so NumPy can run it."""
    found, expected = np.zeros((2, 4, 3))
    values = normal(found[key].shape, F64)
    _add_at_in_order(found, key, values)
    np.add.at(expected, key, values)
    np.testing.assert_allclose(found, expected, 1e-14)
