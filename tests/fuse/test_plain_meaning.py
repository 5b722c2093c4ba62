"""A fused function gives the values, dtypes and gradients of the undecorated one, or it raises."""

import inspect
import itertools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from checks import BF16, F16, F32, F64, normal, same_bits

import normcupy as nc

NO_GPU = pytest.mark.no_gpu
DTYPES = (BF16, F16, F32, F64, "bool", "int8", "uint8", "int32", "int64")
NUMBERS = (3, 1.5, True, np.True_, np.float32(1.5), np.float64(1.5), np.int64(3), BF16.type(1.5))
SPECIAL = np.array([np.nan, -np.inf, -2, -0.0, 0, 1, 2, np.inf], F32)


def in_torch(array):
    if array.dtype == BF16:
        return torch.from_numpy(array.astype(F32)).bfloat16()
    return torch.from_numpy(array.copy())


CONVERT = {"numpy": np.array, "torch": in_torch, "jax": jnp.asarray}


def described(array):
    values = array.detach().double().numpy() if torch.is_tensor(array) else np.array(array, F64)
    return str(array.dtype), values


def assert_same(found, wanted, rtol=0.0, what=""):
    if isinstance(wanted, tuple):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair, rtol, what)
        return
    (dtype, values), (wanted_dtype, expected) = described(found), described(wanted)
    assert (dtype, values.shape) == (wanted_dtype, expected.shape), what
    np.testing.assert_allclose(values, expected, rtol=rtol, err_msg=what)
    assert (np.signbit(values) == np.signbit(expected))[expected == 0].all(), what


def several(a, b):
    return a + b, b * a, a / b, a < b, a == b


@NO_GPU
@pytest.mark.parametrize("framework", CONVERT)
def test_every_pair_of_operands(framework):
    """JAX only traces, since compiling each pair would take a minute."""
    fused, convert = nc.fuse(several), CONVERT[framework]
    arrays = [convert(np.array([1, 2, 4]).astype(dtype)) for dtype in DTYPES]
    others = [*arrays, *(convert(np.array(2).astype(dtype)) for dtype in DTYPES), *NUMBERS]
    others = others[:-1] if framework == "torch" else others  # it refuses a bfloat16 scalar
    for a, b in itertools.product(arrays[:: 1 + (framework == "jax")], others):
        what = f"{a!r} with {b!r}"
        if framework == "jax":
            found, wanted = (jax.eval_shape(f, a, b) for f in (fused, several))
            assert [each.dtype for each in found] == [each.dtype for each in wanted], what
        else:
            assert_same(fused(a, b), several(a, b), what=what, rtol=2**-23)


def chain(x, counts, mask):
    share = mask.sum(-1, keepdims=True) / counts.sum(-1, keepdims=True)
    small = counts.sum(-1, keepdims=True), -counts, abs(-counts) ** 2, ~mask ^ (x > 1)
    return *small, share * x, (counts * 0.5) * x, nc.math.where(mask, x, counts)


@NO_GPU
@pytest.mark.parametrize("framework", CONVERT)
def test_dtypes_along_a_chain(framework):
    given = np.array([1, 2, 4], F16), np.array([1, 2, 1], "int32"), np.array([True, False, True])
    given = [*map(CONVERT[framework], given)]
    assert_same(nc.fuse(chain)(*given), chain(*given))


@NO_GPU
@pytest.mark.parametrize("framework", CONVERT)
def test_functions_of_a_value_with_no_axes(framework):
    def formula(x, s, n):
        return x * nc.math.exp(s - s), x * nc.math.sqrt(n), x * nc.math.where(n > 1, 1.0, 2.0)

    x, s = CONVERT[framework](np.ones(2, F16)), CONVERT[framework](np.array(1, F32))
    for n in (4, 4.0, np.float32(4), np.int64(4)):
        assert_same(nc.fuse(formula)(x, s, n), formula(x, s, n))


def sandwich(x, residual, w1, w2):
    total = residual + nc.rms_norm(x, w1)
    return nc.rms_norm(total, w2), total, nc.swiglu(x, residual), nc.l2_norm(x) * w1


@NO_GPU
@pytest.mark.parametrize("framework", CONVERT)
def test_a_wide_residual_stays_wide(framework):
    given = normal((3, 8), BF16), normal((3, 8), F32, seed=1), *normal((2, 8), BF16, seed=2)
    given = [*map(CONVERT[framework], given)]
    found, wanted = nc.fuse(sandwich)(*given), sandwich(*given)
    assert [each.dtype for each in found] == [each.dtype for each in wanted]
    assert found[1].dtype == given[1].dtype


def test_small_moments_survive_beside_half_parameters(backend):
    def adam(p, g, m, v, t):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * (g.astype(v.dtype) * g)
        return p - 0.01 * (m / (1 - 0.9**t)) / nc.math.sqrt(v / (1 - 0.999**t)), m, v

    host = np.ones(8, F16), np.full(8, 2**-13, F16), np.zeros(8, F32), np.zeros(8, F32)
    p, g, m, v = map(backend.put, host)
    nc.fuse(adam)(p, g, m, v, 1, out=(p, m, v))
    assert same_bits(backend.get(p), np.full(8, 0.99, F16))
    np.testing.assert_allclose(backend.get(v), 0.001 * 2**-26, rtol=1e-6)


def test_an_unused_array_sets_no_dtype(backend):
    x = backend.put(np.full(3, 1e6, F32))
    y = nc.fuse(lambda unused, x: x * 2)(backend.put(np.ones(3, F16)), x)
    assert same_bits(backend.get(y), np.full(3, 2e6, F32))


def test_torch_rounds_to_a_narrower_out_under_compile(device):
    x, out = torch.full((4,), 1.001, device=device), torch.zeros(4, device=device).half()
    double = nc.fuse(lambda x: x * 2)
    torch.compile(lambda x, out: double(x, out=out), backend="aot_eager", fullgraph=True)(x, out)
    assert torch.equal(out, (x * 2).half())


@NO_GPU
def test_a_frameworks_default_dtype_is_followed():
    halve = nc.fuse(lambda i: i / 2)
    assert halve(torch.arange(2)).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert halve(torch.arange(2)).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    mask = jnp.ones(2, bool)
    assert nc.fuse(lambda m: m + 1)(mask).dtype == "int32"
    with jax.enable_x64(True):
        assert nc.fuse(lambda m: m + 1)(mask).dtype == "int64"


def test_float64_on_the_way(backend):
    def formula(x, offset):
        return ((x.astype("float64") + 1e8) - 1e8).astype("float32"), x + offset - offset

    x, out = np.array([1, 2, 3], F32), backend.put(np.zeros(3, F32))
    first = nc.fuse(lambda x: formula(x, 0.0)[0])(backend.put(x))
    nc.fuse(lambda x, offset: formula(x, offset)[1])(backend.put(x), np.float64(1e8), out=out)
    assert same_bits(backend.get(first), x)
    assert same_bits(backend.get(out), x)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "uint64"])
def test_integers_are_exact_and_wrap_around(backend, dtype):
    def formula(i, by_row, n):
        larger = nc.math.maximum(i, by_row)
        return i + by_row, i * i - n, i == by_row, i > n, larger, by_row * 3, i.astype("int16")

    limits = np.iinfo(dtype)
    i = np.resize(np.array([limits.max, limits.max - 1, limits.min, 0, 101], dtype), (3, 24))
    given = i, np.array([[limits.max], [1], [limits.min]], dtype)
    found = nc.fuse(formula)(*map(backend.put, given), 100)
    wanted = [*formula(*given, 100)]
    wanted[4] = np.maximum(*given)
    for y, expected in zip(found, wanted, strict=True):
        assert same_bits(backend.get(y), expected)


def test_a_large_int_is_compared_exactly(backend):
    ids = backend.put(np.array([2**24, 2**24 + 1, 2**40], "int64"))
    is_chosen = nc.fuse(lambda ids, chosen: ids == chosen)
    assert backend.get(is_chosen(ids, 2**24 + 1)).tolist() == [False, True, False]
    assert backend.get(is_chosen(ids, 2**40)).tolist() == [False, False, True]


def row_sum(i):
    return i.sum(-1, keepdims=True)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_sums_of_integers_are_exact_and_wrap_around(backend, dtype):
    limits = np.iinfo(dtype)
    i = np.random.default_rng(0).integers(limits.min, limits.max, (5, 37), dtype, endpoint=True)
    i[0], i[1], i[2] = limits.max, limits.min, limits.max // 64
    assert same_bits(backend.get(nc.fuse(row_sum)(backend.put(i))), row_sum(i))


def test_a_sum_of_integers_that_are_broadcast(backend):
    i, x = np.array([[[2**62 + 1, -(2**55), 77]]]), np.ones((2, 7, 3), F32)
    fused = nc.fuse(lambda x, i: (x * 2, i.sum((-2, -1), keepdims=True)))
    assert backend.get(fused(backend.put(x), backend.put(i))[1]).item() == i.sum()


def test_a_gradient_beside_a_sum_of_integers(backend):
    i = backend.put(np.array([[2**62 + 3, -(2**62)], [2**40, 5 - 2**40]]))
    fused = nc.fuse(lambda x, i: x * row_sum(i).astype(x.dtype))
    ones = backend.put(np.ones((2, 2), F32))
    (dx,) = nc.vjp(lambda x: fused(x, i), ones)[1](ones)
    assert backend.get(dx).tolist() == [[3, 3], [5, 5]]


@NO_GPU
def test_a_sum_of_integers_in_forward_mode():
    def formula(x, i):
        return x * (i.sum((-2, -1), keepdims=True) == total)

    i = np.random.default_rng(0).integers(0, 2**15, (1, 4001), "int32")
    total, fused = int(i.sum()), nc.fuse(formula)
    for x in (jnp.ones((1, 4001)), jnp.ones((3, 4001))):
        assert jax.jvp(lambda x: fused(x, jnp.asarray(i)), (x,), (x,))[1].all()
    x = torch.ones(3, 4001)
    assert torch.func.jvp(lambda x: fused(x, torch.from_numpy(i)), (x,), (x,))[1].all()


@NO_GPU
def test_more_bools_than_float32_counts_are_refused():
    mask, out = np.broadcast_to(True, 2**24 + 1), np.zeros(1, "int64")
    fused = nc.fuse(row_sum)
    for run in (lambda mask: fused(mask, out=out), lambda mask: nc.explain(fused, mask)):
        with pytest.raises(ValueError, match="sums 16777217 bools"):
            run(mask)
    assert not out.any()
    assert nc.explain(nc.fuse(lambda mask: row_sum(mask.astype("int8"))), mask).cuda()


@NO_GPU
def test_arithmetic_on_ints_is_exact_before_it_meets_integers():
    def formula(i, seed):
        return i + (seed * 2654435761 - seed * 2654435760 + 1)

    fused, i = nc.fuse(formula), np.arange(2)
    for seed in (3, 2**31 - 5):
        assert same_bits(fused(i, seed), formula(i, seed))


def test_a_comparison_in_float64(backend):
    given = np.array([0.1], F32), np.array([2**24 + 1], "int32")
    for formula in (lambda x, i: x > np.float64(0.1), lambda x, i: i > 2.0**24):
        assert backend.get(nc.fuse(formula)(*map(backend.put, given))).tolist() == [True]


def test_unsigned_integers_are_compared_exactly_with_signed_ones(backend):
    def formula(u, i, n):
        return u > n, u == n, u <= i, i < u, u == i

    given = np.array([0, 2**64 - 1, 2**62 + 1, 5], "uint64"), np.array([-3, -1, 2**62, 5])
    found = nc.fuse(formula)(*map(backend.put, given), -1)
    assert_same(tuple(map(backend.get, found)), formula(*given, -1))


@NO_GPU
@pytest.mark.parametrize("framework", CONVERT)
def test_an_int_that_does_not_fit_is_compared_as_the_framework_does(framework):
    def formula(i, n):
        return i != n, i > 1000

    i = CONVERT[framework](np.array([1, 156, 255], "uint8"))
    assert_same(nc.fuse(formula)(i, -100), formula(i, -100))
    assert nc.math.clip(i, -1, 300).tolist() == nc.math.maximum(i, -1).tolist() == [1, 156, 255]


def test_a_difference_of_bools_counts_them_as_0_and_1(backend):
    fused = nc.fuse(lambda x: (x * ((x > 0) - (x < 0)), x * -(x > 0)))
    size, negated = map(backend.get, fused(backend.put(np.array([-2, 3], F16))))
    assert_same((size, negated), (np.array([2, 3], F16), np.array([-0.0, -3], F16)))


def masked_mean(x, mask, labels):
    kept = mask & (labels != -100)
    total = (x * x * kept).sum(-1, keepdims=True)
    return total / nc.math.maximum(mask.sum(-1, keepdims=True), 1).astype(x.dtype), x > 0


def masked_arrays():
    mask, labels = normal((4, 24), seed=1) > 0, np.array([[1], [-100], [2], [3]], "int32")
    x = normal((4, 24))
    return x, mask, labels, 2 * x * mask * (labels != -100) / mask.sum(-1, keepdims=True)


def test_gradients_beside_integers_and_bools(backend):
    *given, wanted = masked_arrays()
    x, mask, labels = map(backend.put, given)
    fused = nc.fuse(masked_mean)
    _, pullback = nc.vjp(lambda x: fused(x, mask, labels)[0], x)
    (dx,) = pullback(backend.put(np.ones((4, 1), F32)))
    np.testing.assert_allclose(backend.get(dx), wanted, rtol=1e-5)


def test_torch_differentiates_beside_integers_and_bools(device):
    def loss(x):
        y, is_positive = fused(x, *others)
        assert is_positive.dtype == torch.bool
        return y.sum()

    def in_torch_terms(x, mask, labels):
        count = mask.sum(-1, keepdims=True).astype(x.dtype)
        return (x * x * (mask & (labels != -100))).sum(-1, keepdims=True) / count, x > 0

    *given, wanted = masked_arrays()
    x, *others = (torch.from_numpy(each).to(device) for each in given)
    fused, leaf = nc.fuse(in_torch_terms), x.clone().requires_grad_()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    for dx in (
        *(torch.autograd.grad(each(leaf), leaf)[0] for each in (loss, compiled)),
        torch.func.grad(loss)(x),
        torch.func.jacfwd(loss)(x),
        torch.func.grad(lambda x: (torch.func.grad(loss)(x) * x).sum() / 2)(x),
    ):
        np.testing.assert_allclose(dx.cpu(), wanted, rtol=1e-5)


def test_jax_differentiates_beside_integers_and_bools(device):
    *given, wanted = masked_arrays()
    x, *others = jax.device_put(given, jax.devices(device)[0])
    fused = nc.fuse(masked_mean)
    for mode in (jax.grad, jax.jacfwd):
        dx = jax.jit(mode(lambda x: fused(x, *others)[0].sum()))(x)
        np.testing.assert_allclose(dx, wanted, rtol=1e-5)
    is_positive = nc.fuse(lambda x: x > 0)
    assert (jax.grad(lambda x: (x * is_positive(x)).sum())(x) == (x > 0)).all()


def kernels_of(function, *args):
    return nc.explain(function, *args).cuda()


@NO_GPU
@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: x / (1 - 0.9**t),
        lambda x, t: x * t + x**t,
        lambda x, t: x * math.sqrt(1 - 0.999**t),
        lambda x, t: x * (t % 7 / 3) if t > 0 else x,
    ],
)
def test_a_new_int_makes_no_new_kernel(function):
    fused, x = nc.fuse(function), np.array([0.5, 1], F32)
    assert len({kernels_of(fused, x, t) for t in range(1, 20)}) == 1
    for t in (1, 2, 30, 2**40):
        assert_same(fused(x, t), function(x, t), rtol=1e-6)


@NO_GPU
def test_an_int_in_arithmetic_is_traced_once_beside_an_axis():
    @nc.fuse
    def formula(x, axis, t):
        traces.append(axis)
        return x.sum(axis, keepdims=True) * t

    traces, x = [], np.ones((2, 3), F32)
    assert formula(x, 0, 1).tolist() == [[2, 2, 2]]
    traces.clear()
    assert [formula(x, 0, t).flat[0] for t in range(5)] == [0, 2, 4, 6, 8]
    assert not traces
    assert formula(x, 1, 2).tolist() == [[6], [6]]


def swallowing(x, n):
    try:
        return x * float(n)
    except TypeError:
        return x


@NO_GPU
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * 2 if isinstance(n, int) else x * 3,
        lambda x, n: x * 2 if type(n) is float else x * 3,
        lambda x, n: x * {2: 5.0, 0: 6.0}[n],
        lambda x, n: x * len(f"{n}"),
        lambda x, n: x * len(f"{n!r}") + len(str([n])),
        lambda x, n: x * (n // 2) - x * (n or 7),
        lambda x, n: 1 / (x * -n),
        lambda x, n: x * ((n > 1) + (n > 0)) + x * ~(n > 1),
        swallowing,
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_number_is_whatever_python_makes_of_it(function):
    fused, x = nc.fuse(function), np.ones(2, F32)
    for n in (2, 0, 2.0, 0.0, 2):
        assert_same(fused(x, n), function(x, n))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, p: nc.math.abs(x) ** p + p**x,
        lambda x, eps: nc.rms_norm(x, eps=eps) + nc.layer_norm(x, eps=eps) + nc.l2_norm(x, eps=eps),
        lambda x, c: nc.swiglu(x, x, alpha=c, limit=c, up_offset=c),
    ],
)
def test_floats_that_jit_traces(device, function):
    fused, x = nc.fuse(function), jax.device_put(normal((3, 8)), jax.devices(device)[0])
    np.testing.assert_allclose(jax.jit(fused)(x, 0.75), function(x, 0.75), rtol=1e-5, atol=1e-6)
    slope = jax.jit(jax.grad(lambda c: (fused(x, c) ** 2).sum()))(0.75)
    ends = [(function(np.array(x, F64), 0.75 + step) ** 2).sum() for step in (1e-6, -1e-6)]
    np.testing.assert_allclose(slope, (ends[0] - ends[1]) / 2e-6, rtol=1e-4)


def updates(x, y):
    h = alias = x * 2
    h += y
    h **= 2
    mask = other = x > 1
    mask |= y > 2
    return alias * 1, h, other


@NO_GPU
@pytest.mark.parametrize("framework", CONVERT)
def test_an_update_in_place_reaches_aliases_and_keeps_the_dtype(framework):
    given = [CONVERT[framework](np.array(*each)) for each in (([1, 2, 1], F16), ([3, 1, 1], F32))]
    assert_same(nc.fuse(updates)(*given), updates(*given))


def test_bools_add_and_multiply_as_logic(backend):
    def formula(x, a, b):
        return x * (a + b), a * b, a + b + 1

    given = np.ones(4, F32), np.array([0, 0, 1, 1], bool), np.array([0, 1, 0, 1], bool)
    assert_same(
        tuple(map(backend.get, nc.fuse(formula)(*map(backend.put, given)))), formula(*given)
    )


@NO_GPU
@pytest.mark.parametrize("framework", CONVERT)
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_a_number_is_compared_in_the_arrays_dtype(framework, dtype):
    def formula(x, bound):
        return x == 0.1, x > bound, x < bound

    x = CONVERT[framework](np.array([0.1, 0.3], dtype))
    assert [each.tolist() for each in nc.fuse(formula)(x, 0.3)] == [[1, 0], [0, 0], [1, 0]]
    assert_same(nc.fuse(formula)(x, 0.3), formula(x, 0.3))


ARRAY_CLASSES = np.ndarray, torch.Tensor
REFUSED = {
    "in place an argument": lambda x, i: operator.iadd(x, 1),
    "stop_gradient shares": lambda x, i: operator.iadd(nc.stop_gradient(x * 2), 1),
    "cannot put float32": lambda x, i: operator.iadd(i * 2, x),
    "take bools, not int64": lambda x, i: x * (i & 2),
    "take bools, not float32": lambda x, i: ~x,
    "about gradients": lambda x, i: x * 2 if getattr(x, "requires_grad", False) else x,
    "test an array's class": lambda x, i: x * 2 if isinstance(x, ARRAY_CLASSES) else x,
    "convert a float to int32": lambda x, i: x.astype("int32"),
    "integers only to the powers": lambda x, i: 2**i,
    "use // or %": lambda x, i: i // 2,
    "a shape": lambda x, i: x * 2 if hasattr(x, "shape") else x,
    "array's class": lambda x, i: x * 2 if isinstance(x, torch.Tensor) else x,
    "an array's class": lambda x, i: x * 2 if torch.is_tensor(x) else x,
    "cannot test an array": lambda x, i: x * 2 if type(x) is torch.Tensor else x,
    "x has dtype int64": lambda x, i: nc.rms_norm(i),
    r"exceed 2\*\*53": lambda x, i: i == 2**60 + 1,
}


@NO_GPU
@pytest.mark.parametrize("message", REFUSED)
def test_what_a_symbol_cannot_imitate_raises_at_its_line(message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        nc.fuse(REFUSED[message])(torch.ones(4), torch.arange(4))
    assert f'{__file__}", line {inspect.getsourcelines(REFUSED[message])[1]}:' in str(caught.value)


@NO_GPU
@pytest.mark.parametrize("framework", ["numpy", "jax"])
def test_an_arrays_class_cannot_be_tested(framework):
    fused = nc.fuse(lambda x: x * 2 if isinstance(x, np.ndarray | jax.Array) else x)
    with pytest.raises(TypeError, match="array's class"):
        fused(CONVERT[framework](np.ones(2, F32)))


def powers(x):
    return 1**x, 0.0**x, (-2.0) ** x, 2**x, x**0, x**-1, x**0.5, 1 / (x + 0)


@pytest.mark.filterwarnings("ignore")
def test_powers_of_special_values(backend):
    found = tuple(map(backend.get, nc.fuse(powers)(backend.put(SPECIAL))))
    assert_same(found, powers(SPECIAL), rtol=1e-6)


@NO_GPU
def test_jax_has_special_values_of_its_own():
    x = jnp.asarray(SPECIAL)
    assert_same(nc.fuse(powers)(x), powers(x), rtol=1e-6)
    found, wanted = (
        jax.grad(lambda x, f=f: f(x).sum())(x) for f in (nc.fuse(lambda x: abs(x)), abs)
    )
    assert found.tolist() == wanted.tolist()


def piecewise(m, x, y):
    return m.abs(x), m.clip(x, -1.0, 1.0), m.maximum(x, y), m.minimum(y, x), m.relu(x)


def test_gradients_at_special_values_are_torchs(backend):
    x, y = (each.ravel() for each in np.meshgrid(SPECIAL, SPECIAL))
    weights = [np.full_like(x, 4**k) for k in range(5)]
    results, pullback = nc.vjp(
        nc.fuse(lambda x, y: piecewise(nc.math, x, y)), backend.put(x), backend.put(y)
    )
    leaves = [torch.from_numpy(each).requires_grad_() for each in (x, y)]
    wanted = piecewise(torch, *leaves)
    gradients = torch.autograd.grad(wanted, leaves, [*map(torch.from_numpy, weights)])
    found = *results, *pullback(tuple(map(backend.put, weights)))
    # torch's releases differ on clip's gradient at a bound.
    for ours, theirs in zip(found, (*wanted, *gradients), strict=True):
        np.testing.assert_array_equal(backend.get(ours)[x != 1], theirs.detach()[x != 1])


def test_relu_of_negative_zero_is_zero(backend):
    y, is_nan = backend.get(nc.math.relu(backend.put(SPECIAL))), np.isnan(SPECIAL)
    assert np.isnan(y[is_nan]).all()  # A GPU has its own bits for NaN.
    assert same_bits(y[~is_nan], np.maximum(SPECIAL, 0)[~is_nan])


def clips(x, low, high):
    return x.clip(low, high), x.clip(low), x.clip(None, high)


def test_clip_to_tensors_has_torchs_gradients_where_they_meet_or_cross_or_are_nan(device):
    grid = torch.meshgrid(*[torch.tensor(SPECIAL, device=device)] * 3, indexing="ij")
    leaves = [each.flatten().requires_grad_() for each in grid]
    weights = [torch.full_like(leaves[0], 4**k) for k in range(3)]
    found, wanted = (
        (*(y := f(*leaves)), *torch.autograd.grad(y, leaves, weights))
        for f in (nc.fuse(clips), clips)
    )
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


@NO_GPU
@pytest.mark.parametrize("framework", CONVERT)
def test_clip_to_integers_that_do_not_fit(framework):
    convert, fused = CONVERT[framework], nc.fuse(clips)
    i = convert(np.array([-128, -5, 5, 127], "int8"))
    bounds = [(-7, 7), (convert(np.array(-200)), convert(np.array(200)))]
    bounds += {"numpy": [(-200, 300)], "torch": [], "jax": [(-200, 300), (300, -200)]}[framework]
    for low, high in bounds:
        assert_same(fused(i, low, high), clips(i, low, high))
    refused = [
        lambda i, n: nc.math.clip(i, n),
        lambda i, n: nc.math.clip(i, None, -n),
        lambda i, n: nc.math.maximum(i, n * 100),
        lambda i, n: nc.math.minimum(-200, i),
        lambda i, n: i.clip(n),
    ]
    for formula in refused[: -1 if framework == "jax" else None]:
        with pytest.raises(ValueError, match="a bound on int8"):
            nc.fuse(formula)(i, 200)


def test_a_tie_keeps_its_value(backend):
    a = np.array([-0.0, 0.0, 3e38, np.inf, 3 * 2.0**-149], F32)
    b = np.array([0.0, -0.0, *a[2:]], F32)
    low, high = (f(backend.put(a), backend.put(b)) for f in (nc.math.minimum, nc.math.maximum))
    assert same_bits(backend.get(low), np.array([-0.0, -0.0, *a[2:]], F32))
    assert same_bits(backend.get(high), np.array([0.0, 0.0, *a[2:]], F32))
