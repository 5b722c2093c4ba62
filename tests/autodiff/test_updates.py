"""In-place updates inside f: the plain call's value and its gradient, or TypeError."""

import copy
import random

import numpy as np
import pytest
from checks import BF16, F16, F32, F64, normal, padded, same_bits

import normcupy as nc


def custom(f, bwd=lambda _, g: (g,), save=lambda x: None):
    function = nc.custom_vjp(f)
    function.defvjp(lambda x: (f(x), save(x)), bwd)
    return function


def doubled_in_place(x):
    x *= 2
    return x


HELPERS = {
    "nc": nc,
    "copy": copy,
    "identity": custom(lambda x: x),
    "flipped": custom(lambda x: x.T, lambda _, g: (g.T,)),
    "square": custom(lambda x: x * x, lambda x, g: (2 * x * g,), lambda x: x),
    "doubled_in_place": custom(doubled_in_place, lambda _, g: (2 * g,)),
}
LAYOUTS = {
    "dense": np.array,
    "column-major": np.asfortranarray,
    "padded": lambda a: padded(a, 1),
    "reversed": lambda a: np.flip(np.flip(a, 0).copy(), 0),
}


def scope_of(backend):
    xp = __import__("cupy") if backend.name == "gpu" else np
    return HELPERS | {"xp": xp, "c": backend.put(normal((4, 4), F64, 0.1, 1.0, seed=5))}


def as_function(backend, source):
    """The source reads x and the constant c, and sets `result`."""
    code = compile(source, "<program>", "exec")

    def f(x):
        scope = scope_of(backend) | {"x": x}
        exec(code, scope)
        return scope["result"]

    return f


def assert_same_function(backend, source, layout="dense", differentiable=True):
    f, host = as_function(backend, source), normal((4, 4), F64, 0.1, 1.0)

    def plain(array):
        return float(f(backend.put(LAYOUTS[layout](array))))

    x = backend.put(LAYOUTS[layout](host))
    value, gradient = nc.value_and_grad(f)(x)
    assert same_bits(backend.get(x), host), source
    assert float(value) == pytest.approx(plain(host), rel=1e-12), source
    gradient = backend.get(gradient)
    for step in 1e-6 * normal((2, 4, 4), F64, seed=1) if differentiable else ():
        rise = (plain(host + step) - plain(host - step)) / 2
        noise = 1e-12 * abs(float(value)) + 1e-6 * np.abs(gradient * step).sum()
        assert abs((gradient * step).sum() - rise) <= noise, source
    return gradient


def test_an_update_of_a_slice_reaches_the_whole(real_backend):
    def f(x):
        y = x * 1
        head = y[:2]
        head *= 3
        return y.sum()

    value, gradient = nc.value_and_grad(f)(real_backend.put(np.ones(4)))
    assert (float(value), gradient.tolist()) == (8, [3, 3, 1, 1])


# Each leaves y to be weighted and summed. y starts as x * x.
UPDATES = [
    "y += nc.rms_norm(y); y -= x; y *= y; y /= x; y **= 2",
    "z = y; z @= x",
    "z = y; z *= x",
    "z = y.T; z += y",
    "z = y[1:]; y *= x; y = z.sum(0)",
    "z = y.reshape(2, 8)[1, ::-2]; z **= x[0]",
    "z = y.T.reshape(-1); z *= 3",
    "z = y[[0, 1]]; z *= 3",
    "a, b = y[:2], y[2:]; a *= b; b += a",
    "for row in y: row /= row.sum()",
    "z = y[0]\nfor each in z: z *= 1 + each / 8",
    "z = y[1, 2, ...]; z *= x[0, 0]",
    "z = y[1, 2]; z *= 3",
    "z = y.sum(); w = z; w *= 3; y = y * z + w",
    "z = y.sum().reshape(1); w = z.reshape(()); w *= 3; y = y * z",
    "z = x[0]; x *= y; y = y + z",
    "z = x.reshape(-1); z *= 2; y = x",
    "x += y; z = x.reshape(-1); z *= 2; y = x",
    "x += y; z = x.T.reshape(-1)[::2]; z *= 2; y = x",
    "y = y.T * 2; y += x; z = y.T.reshape(-1); z *= 3",
    "z = y.astype(y.dtype); z *= 3",
    "z = copy.copy(y); z *= 3; w = copy.deepcopy(y); w *= z; y = y + w",
    "z = nc.rms_norm(y); y *= 3; y = y + z",
    "z, y = nc.add_rms_norm(x, y); y *= z",
    "y = identity(y); y *= x",
    "y = doubled_in_place(y); y *= x",
    "z = square(y); y *= 3; y = y + z",
    "a, b = xp.split(y, 2); a *= b; b += a",
    "a, b, d = xp.split(y, [3, 1], 1); a *= 2; y = y + d.sum()",
    "z = xp.moveaxis(xp.expand_dims(y, 0), 0, 2).squeeze().swapaxes(0, 1); z *= x",
    "z = y.ravel(); z *= 3; w = y.T.ravel(); w *= 5; v = y.flatten(); v *= 7",
    "z = xp.flip(y, 0); z *= x; w = y.copy(); w *= 2",
    "z = xp.broadcast_to(y[0], (4, 4)); y *= x; y = y * z",
    "z = xp.einsum('ii->i', y); z *= 3; w = xp.einsum('ij->ji', y); y *= x; y = w",
    "z = y.astype(y.dtype, copy=False); z *= 3",
    "z = xp.concatenate([y]); z *= 3; w = xp.where(c > 1, y, y); w *= z; y = y + w",
    # Constants and indices that change after their use.
    "y = y * c; c += 1; y = y / c; c += 1; y = c**y; c += 1; y = y @ c.T; c += 1",
    "y = nc.layer_norm(y, c[0], gate=c); c *= 3",
    "y = nc.rms_norm(c, y[0]) + nc.swiglu(c, y) + nc.group_norm(y, 1, c[1]); c *= c",
    "layer = nc.nn.RMSNorm(4, dtype='float64'); y = layer(y); layer.weight += 1",
    "i = xp.asarray([0, 2, 2, 1]); y = y[i]; i[...] = 3",
    "i = [0, 2, 2, 1]; y = y[:, i]; i.reverse()",
    "mask = c > 1; y = y[mask].sum(); mask[...] = True",
    "mask = c > 1; y = xp.where(mask, y, x); mask[...] = True",
    "y = xp.maximum(y, c); c += 1; y = xp.einsum('ij,jk', y, c); c += 1; y = y.clip(c); c += 9",
    "i = xp.argsort(c); y = xp.take_along_axis(y, i, 1); i[...] = 0",
    "sizes = [2, 8]; z = y.reshape(sizes); sizes.reverse(); y *= x; y = z[0, :4]",
]


@pytest.mark.parametrize("update", UPDATES)
def test_an_update_gives_the_plain_value_and_its_gradient(real_backend, update):
    source = f"y = x * x\n{update}\nresult = (y * xp.arange(1.0, 17).reshape(4, 4)).sum()"
    for layout in LAYOUTS:
        assert_same_function(real_backend, source, layout)


@pytest.mark.parametrize(
    "update",
    [
        "z = identity(y); z *= 3",
        "z = identity(y); y *= 3; y = z",
        "z = flipped(identity(y[1:])); z *= 3",
        "z, w = identity(y), identity(y); z *= 3; y = w",
        "doubled_in_place(y)",
        "y = y[0]; y += x",
        "y @= x[:, :2]",
        "y = nc.stop_gradient(y); y += x",
    ],
)
def test_an_update_that_cannot_be_followed_is_refused(real_backend, update):
    if "@=" in update and not hasattr(scope_of(real_backend)["c"], "__imatmul__"):
        pytest.skip("this array type rebinds the name")
    f = as_function(real_backend, f"y = x * x\n{update}\nresult = y.sum()")
    with pytest.raises(TypeError):
        nc.grad(f)(real_backend.put(normal((4, 4), F64)))


def test_results_of_a_custom_vjp_are_tied_only_where_they_overlap(real_backend):
    def product(cut):
        split = custom(lambda x: (x[:cut], x[-cut:]), lambda _, g: (None,))

        def f(x):
            a, b = split(x)
            a *= 3
            return (a * b).sum()

        return nc.value_and_grad(f)(real_backend.put(np.ones(4)))[0]

    assert product(2) == 6
    with pytest.raises(TypeError, match="custom_vjp"):
        product(3)


def test_an_updated_argument_that_f_also_has_by_another_way(real_backend):
    def f(a, b):
        a *= 3
        return (a * (b + 0)).sum()

    def closed(a):
        a *= 3
        return (a * x).sum()

    x = real_backend.put(np.ones((2, 4)))
    for call in (
        lambda: nc.grad(f, (0, 1))(x, x),
        lambda: nc.grad(f, (0, 1))(x[:, 1:], x[:, :-1]),
        lambda: nc.grad(f)(x, x),
        lambda: nc.grad(f)(x, b=x[0]),
        lambda: nc.grad(closed)(x),
    ):
        with pytest.raises(TypeError, match="shares its memory"):
            call()
    assert all((g == 3).all() for g in nc.grad(f, (0, 1))(x[:, ::2], x[:, 1::2]))
    assert (x == 1).all()


def test_the_result_of_stop_gradient_is_updated_alone(real_backend):
    source = "z = x * x; s = nc.stop_gradient(x); s *= 3; z *= s; s += 1; result = (z + s).sum()"
    gradient = assert_same_function(real_backend, source, differentiable=False)
    np.testing.assert_allclose(gradient, 6 * normal((4, 4), F64, 0.1, 1.0) ** 2, rtol=1e-14)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_an_update_keeps_the_dtype(real_backend, dtype):
    def f(x, wide):
        y = x * 1
        head = y[:2]
        y += wide
        head *= wide[0]
        y *= 2.0
        return y

    x, wide = real_backend.put(np.ones(4, dtype)), real_backend.put(np.full(4, 3.0))
    y, pullback = nc.vjp(f, x, wide)
    assert same_bits(real_backend.get(y), np.array([24, 24, 8, 8], dtype))
    dx, dwide = map(real_backend.get, pullback(x))
    assert same_bits(dx, np.array([6, 6, 2, 2], dtype))
    assert same_bits(dwide, np.array([22.0, 6, 2, 2]))


@pytest.mark.parametrize("dtype", [BF16, F16, F32, F64], ids=str)
def test_numpys_scalars_are_rebound(dtype):
    def f(x):
        total = first = x.sum()
        total *= 2.0
        assert total.dtype == dtype
        total += x.astype(F64)
        return (total * first).sum()

    value, gradient = nc.value_and_grad(f)(np.ones(2, dtype))
    assert same_bits(value, np.array(20.0))
    assert same_bits(gradient, np.full(2, 20, dtype))


@pytest.mark.parametrize("size", [4, 40_000])
def test_a_constant_that_changes_between_its_uses(real_backend, size):
    def f(x):
        total, buffer = 0.0, real_backend.put(np.ones(size))
        for last in (1, 1, 5, 5, 1):
            buffer[-1] = last
            total = total + (x * buffer).sum()
        buffer[...] = 0
        return total

    gradient = real_backend.get(nc.grad(f)(real_backend.put(np.ones(size))))
    np.testing.assert_array_equal(gradient, [5] * (size - 1) + [13])


def test_a_constant_of_another_framework_that_changes():
    import torch

    def f(x):
        weight = torch.full((2,), 2.0)
        y = nc.rms_norm(x, weight, eps=0)
        weight.zero_()
        return y[0]

    np.testing.assert_allclose(nc.grad(f)(np.array([3, 4], F32)), [0.362039, -0.271529], atol=1e-6)


def test_a_custom_vjp_may_write_to_what_it_is_given_and_reuse_its_buffers(real_backend):
    buffer = real_backend.put(np.zeros(2))

    def fwd(scale, x):
        buffer[...] = scale * x * x
        return buffer, x

    def bwd(scale, x, g):
        g *= 2 * scale
        x *= g
        buffer[...] = x
        return (buffer,)

    scaled_square = nc.custom_vjp(lambda scale, x: scale * x * x, nondiff_argnums=(0,))
    scaled_square.defvjp(fwd, bwd)

    def f(x):
        scale = real_backend.put(np.ones(2))
        first = scaled_square(scale, x)
        scale *= 10
        return first + scaled_square(scale, x)

    x, dy = real_backend.put(np.array([1.0, 2])), real_backend.put(np.ones(2))
    y, pullback = nc.vjp(f, x)
    assert [pullback(dy)[0].tolist() for _ in range(2)] == [[22, 44]] * 2
    assert (y.tolist(), x.tolist(), dy.tolist()) == ([11, 44], [1, 2], [1, 1])


# A and B are earlier values. Every value stays positive, and its size moderate.
VIEWS = [
    *("A", "A.T", "A[1:]", "A[::-1]", "A[..., ::2]", "A[0]", "A[-1, ...]", "A[None]", "A[:, 1]"),
    *(
        "A.reshape(-1)",
        "A.reshape(2, -1)",
        "A.reshape(-1, 2, 2).transpose(2, 0, 1)",
        "A[[1, 0, 1]]",
    ),
]
VALUES = ["A * B", "A + c", "A / c[0]", "A.mean()", "A.mean(0)", "nc.rms_norm(A)", "square(A)"]
ALIASES = ["identity(A)", "flipped(A)", "doubled_in_place(A * 1)"]
WRITES = ["A += B", "A *= B", "A /= B", "A -= A / (2 + B)", "A **= 0.5", "A @= B / 4", "c *= 1.1"]


def random_program(backend, seed, layout):
    """Lines that run on plain arrays, then a sum of every value that they name."""
    draw, lines, names = random.Random(seed), ["y = x * x"], ["x", "y"]
    scope = scope_of(backend) | {"x": backend.put(LAYOUTS[layout](np.ones((4, 4))))}
    exec(lines[0], scope)
    while len(lines) < 12:
        kind = draw.choices([VIEWS, VALUES, ALIASES, WRITES], [8, 3, 0.4, 8])[0]
        a, b, new = draw.choice(names), draw.choice(names), f"v{len(lines)}"
        line = draw.choice(kind).replace("A", a).replace("B", b)
        is_update = kind is WRITES
        line = line if is_update else f"{new} = {line}"
        try:
            exec(line, scope)
        except (ValueError, IndexError, TypeError):  # the shapes do not fit
            continue
        if is_update or scope[new].size:
            lines.append(line)
            names += [] if is_update else [new]
    terms = (f"({name} * {name}).sum() * {n + 1}" for n, name in enumerate(names))
    return "\n".join([*lines, f"result = {' + '.join(terms)}"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_programs_of_views_and_updates(real_backend, layout):
    count, refused = 15 if real_backend.name == "gpu" else 150, 0
    for seed in range(count):
        source = random_program(real_backend, f"{layout} {seed}", layout)
        try:
            assert_same_function(real_backend, source, layout)
        except TypeError:  # NumPy's @= also drops leading axes of length 1
            assert any(word in source for word in ("identity", "flipped", "@=")), source
            refused += 1
    assert refused < count / 3
