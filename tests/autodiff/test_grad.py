import collections
import functools
import pickle
import random

import numpy as np
import oracle
import pytest
import torch
from checks import BF16, F32, F64, as_double, assert_close, normal, same_bits

import normcupy as nc

# a is (3, 4) and positive, b is (4,), c is (2, 4, 3). Each runs on traced values and on tensors.
EXPRESSIONS = [
    "a + b - (b - 2) * a / (3 + a) - 1 / a",
    "-(a**2) + a**b + 2**b + a**0",
    "a @ c",
    "c @ a",
    "b @ c + a @ b + b @ b",
    "c @ c.reshape(2, 3, 4) + (c @ a[:, 0])[:, None] + b @ a.T @ a",
    "c[:1] @ c.reshape(2, 1, 3, 4)",
    "a[1:, ::-1][None] if xp is not torch else a[1:].flip(1)[None]",
    "a[rows] * b[2]",
    "a[rows, rows]",
    "a.T.reshape(2, -1) * c.reshape((4, 6))[:2]",
    "c.transpose(np.argsort([2, 0, 1])) if xp is not torch else c.permute(1, 2, 0)",
    "c.transpose(2, 0, 1) if xp is not torch else c.permute(2, 0, 1)",
    "c.sum(1) + c.mean((0, 2), keepdims=True).sum() + a.mean()",
    "c.max(1) + a.max() if xp is not torch else c.amax(1) + a.max()",
    "xp.exp(b) * xp.log(a)",
    "(plain * a + plain) / plain - plain + (plain @ c).sum()",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_arithmetic_matches_torch(real_backend, expression):
    host = {"a": np.exp(normal((3, 4), F64)), "b": normal(4, F64), "c": normal((2, 4, 3), F64)}
    constants = {"rows": np.array([2, 0, 2, 2]), "plain": normal((3, 4), F64, seed=1)}
    placed = {key: real_backend.put(array) for key, array in constants.items()}
    xp = __import__("cupy") if real_backend.name == "gpu" else np
    y, pullback = nc.vjp(
        lambda traced: eval(expression, {"xp": xp, "np": np, "torch": torch} | placed | traced),
        {key: real_backend.put(array) for key, array in host.items()},
    )
    leaves = {key: as_double(array).requires_grad_() for key, array in host.items()}
    expected = eval(
        expression,
        {"xp": torch, "torch": torch} | leaves | {k: torch.tensor(v) for k, v in constants.items()},
    )
    dy = normal(y.shape, F64, seed=2)
    expected.backward(as_double(dy))
    assert_close(real_backend.get(y), expected)
    for key, gradient in pullback(real_backend.put(dy))[0].items():
        wanted = torch.zeros_like(leaves[key]) if leaves[key].grad is None else leaves[key].grad
        assert_close(real_backend.get(gradient), wanted)


# Each makes a (4, 8) value of A and B, which are such values, and of the vectors P and Q.
STEPS = [
    ("nc.rms_norm(A, P)", "rms(A, P)"),
    ("nc.layer_norm(A, P, Q, gate=B)", "layer(A, P, Q, B)"),
    ("nc.add_rms_norm(A, B, P)[0]", "rms(A + B, P)"),
    ("nc.add_layer_norm(A, B, P)[1]", "A + B"),
    ("sum(nc.add_rms_norm(A, B, P))", "rms(A + B, P) + A + B"),
    ("nc.group_norm(A, 2, P, Q)", "group(A, P, Q)"),
    ("nc.swiglu(A, B)", "swiglu(A, B)"),
    ("A * P + B", "A * P + B"),
    ("A * nc.stop_gradient(B)", "A * B.detach()"),
]
FORMULAS = {
    "rms": lambda *a: oracle.row_norm(*a, centered=False, eps=1e-6)[0],
    "layer": lambda *a: oracle.row_norm(*a, centered=True, eps=1e-5)[0],
    "group": lambda *a: oracle.group_norm(*a, num_groups=2)[0],
    "swiglu": lambda *a: oracle.gated(*a, activation="silu")[0],
}


def test_random_programs_one_after_another(real_backend):
    """Calls of one shape differ in which arrays are differentiated, and must not be confused."""
    host = {name: normal((4, 8), F64, seed=ord(name)) for name in "ab"}
    host |= {name: normal(8, F64, 0.3, 1.0, seed=ord(name)) for name in "pqr"}
    placed = {name: real_backend.put(array) for name, array in host.items()}
    dy = normal((4, 8), F64, seed=1)

    def run(lines, scope):
        exec("\n".join(lines), scope)
        return sum(scope[f"v{n}"] for n in range(len(lines))) + scope["a"] * scope["p"]

    for seed in range(8 if real_backend.name == "gpu" else 100):
        draw, lines = random.Random(seed), []
        for n in range(4):
            values = ["a", "b", *(f"v{earlier}" for earlier in range(n))]
            names = str.maketrans(
                dict(zip("ABPQ", draw.choices(values, k=2) + draw.choices("pqr", k=2), strict=True))
            )
            lines.append([f"v{n} = {text.translate(names)}" for text in draw.choice(STEPS)])
        ours, plain = zip(*lines, strict=True)
        wrt = draw.sample(sorted(host), draw.randint(1, 4))
        y, pullback = nc.vjp(
            lambda some, ours=ours: run(ours, {"nc": nc} | placed | some),
            {name: placed[name] for name in wrt},
        )
        leaves = {name: as_double(array).requires_grad_() for name, array in host.items()}
        expected = run(plain, FORMULAS | leaves)
        wanted = torch.autograd.grad(
            expected, [leaves[name] for name in wrt], as_double(dy), materialize_grads=True
        )
        assert_close(real_backend.get(y), expected, what=ours)
        (found,) = pullback(real_backend.put(dy))
        for name, gradient in zip(wrt, wanted, strict=True):
            assert_close(real_backend.get(found[name]), gradient, what=(ours, name))


def test_gradients_have_their_arguments_dtypes(real_backend):
    x, weight = real_backend.put(normal((300, 8), BF16)), real_backend.put(normal((8, 8), BF16))

    def loss(x, weight):
        hidden = nc.rms_norm(x * 2.0 @ weight)
        assert hidden.dtype == BF16
        return hidden.astype(F32).max(-1).mean() + x.sum()

    assert [g.dtype for g in nc.grad(loss, (0, 1))(x, weight)] == [BF16, BF16]


def test_one_input_used_twice_and_a_pullback_called_twice(real_backend):
    host, host_dy = normal((4, 16)), normal((4, 16), seed=1)
    e, dy = real_backend.put(host), real_backend.put(host_dy)
    _, pullback = nc.vjp(lambda e: e + nc.rms_norm(nc.swiglu(e, e)), e)
    first, second = (real_backend.get(pullback(dy)[0]) for _ in range(2))
    leaf = as_double(host).requires_grad_()
    hidden = oracle.gated(leaf, leaf, activation="silu")[0]
    (leaf + oracle.row_norm(hidden, centered=False, eps=1e-6)[0]).backward(as_double(host_dy))
    assert_close(first, leaf.grad)
    assert same_bits(first, second)
    assert same_bits(real_backend.get(e), host)
    assert same_bits(real_backend.get(dy), host_dy)


def test_results_and_gradients_can_be_changed_in_place():
    x, residual, dy = (normal((4, 16), seed=seed) for seed in range(3))
    (_, total), pullback = nc.vjp(nc.add_rms_norm, x, residual)
    before = pullback((dy, None))[0]
    total += 1
    dx, dresidual = pullback((dy, None))
    assert same_bits(dx, before)
    assert not np.shares_memory(dx, dresidual)
    assert not any(np.shares_memory(g, dy) for g in pullback((None, dy)))
    assert nc.grad(lambda x: x.sum())(x).flags.writeable


def test_a_result_that_was_also_used_can_be_changed():
    def f(x):
        hidden = x * 2
        return hidden.reshape(-1), nc.rms_norm(hidden)

    (hidden, y), pullback = nc.vjp(f, normal((4, 16)))
    before = pullback((None, y))[0]
    hidden += 1
    assert same_bits(pullback((None, y))[0], before)


def test_an_inner_differentiation_passes_an_outer_value_through():
    def doubled(x):
        return nc.grad(lambda y: (y.sum(), x * 2), has_aux=True)(np.ones(2))[1]

    assert nc.grad(lambda x: doubled(x).sum())(np.ones(1)) == 2


def test_grad_with_containers_argnums_and_aux():
    def f(scale, parameters, power=2):
        total = (scale * parameters["w"][0] ** power).sum()
        return total, {"seen": total}

    parameters = {"w": [np.array([1.0, 2.0]), np.ones(3)]}
    (value, aux), (dscale, gradients) = nc.value_and_grad(f, (0, 1), has_aux=True)(3.0, parameters)
    assert (value, aux["seen"], dscale) == (15, 15, 5)
    assert [g.tolist() for g in gradients["w"]] == [[6, 12], [0, 0, 0]]
    assert nc.grad(f, has_aux=True)(3.0, parameters, power=1)[0] == 3


def test_stop_gradient_and_custom_vjp():
    @nc.custom_vjp
    def sine(x, factor):
        return np.sin(x) * factor

    x = np.array([0.0, 1.0])
    with pytest.raises(TypeError, match="defvjp"):
        nc.grad(lambda x: sine(x, 2.0).sum())(x)
    sine.defvjp(
        lambda x, factor: (sine(x, factor), np.cos(x) * factor), lambda slope, g: (g * slope, None)
    )
    gradient = nc.grad(lambda x: (sine(x, factor=2.0) * nc.stop_gradient(x)).sum())(x)
    np.testing.assert_allclose(gradient, 2 * np.cos(x) * x)
    sine.defvjp(lambda x, factor: (x, None), lambda _, g: (g[:1], None))
    with pytest.raises(ValueError, match="what bwd returns has shape"):
        nc.grad(lambda x: sine(x, 2.0).sum())(x)


@pytest.mark.parametrize(
    "expression",
    [
        "xp.arctan(x)",
        "xp.sort(x)",
        "np.linalg.inv(x)",
        "np.emath.sqrt(x)",
        "np.add.reduce(x)",
        "xp.asarray(x)",
        "xp.concatenate([x, x], out=xp.ones(6))",
        "xp.sum(x, 0, None, plain[0, ...])",
        "xp.sum(x, dtype='int32')",
        "np.sum(x, where=plain > 0)",
        "xp.sign(plain, x)",
        "xp.full_like(plain, x[0]) if xp is not np else xp.full_like(x, x[0])",
        "xp.pad(x, 1, 'mean')",
        "xp.pad(x, 1, constant_values=(x[0], 0))",
        "xp.take_along_axis(plain, x, 0)",
        "xp.broadcast_to(x, (2, 3)).__imul__(2)",
        "x.reshape(3, 1, order='F')",
        "xp.exp(x, out=plain)",
        "float(x.sum())",
        "x.sum().item()",
        "x.astype('complex64')",
        "x.__setitem__(0, 1)",
        "plain.__iadd__(x)",
        "plain.__setitem__(..., x)",
        "x * [1, 2, 3]",
        "x[x]",
        "nc.grad(lambda y: y.sum())(x)",
        "nc.grad(lambda y: (y * x).sum())(plain)",
    ],
)
def test_anything_else_raises_so_that_no_gradient_is_lost(real_backend, expression):
    xp = __import__("cupy") if real_backend.name == "gpu" else np
    with pytest.raises(TypeError):
        nc.vjp(
            lambda x: eval(expression, {"xp": xp, "np": np, "nc": nc, "x": x, "plain": xp.ones(3)}),
            xp.ones(3),
        )


def test_misuse():
    x, escaped = np.ones(3), []
    _, pullback = nc.vjp(lambda x: escaped.append(x) or (x, x), x)
    for call, error, message in (
        (lambda: escaped[0] * 2, TypeError, "outlived"),
        (lambda: nc.grad(np.sum)(a=np.ones(2)), ValueError, "by position"),
        (lambda: pullback(x), TypeError, "a tuple of 2"),
        (lambda: pullback((x[:2], None)), ValueError, "has shape"),
        (lambda: nc.vjp(lambda x: iter([x]), x), TypeError, "returned a list_iterator"),
        (lambda: nc.custom_vjp(abs)(torch.ones(1, requires_grad=True)), TypeError, "would ignore"),
        (lambda: nc.grad(lambda x: x)(x), TypeError, "scalar"),
        (lambda: nc.grad(lambda x: x, 1)(x), ValueError, "argnums"),
        (lambda: nc.vjp(nc.rms_norm, np.arange(3)), TypeError, "int64"),
        (lambda: nc.vjp(nc.rms_norm, torch.ones(3)), TypeError, "torch's or JAX's own"),
    ):
        with pytest.raises(error, match=message):
            call()


LAYERS = {
    "rms_norm": (lambda: nc.nn.RMSNorm(8), {}),
    "layer_norm": (lambda: nc.nn.LayerNorm(8), {}),
    "group_norm": (lambda: nc.nn.GroupNorm(2, 8), {"num_groups": 2}),
    "geglu": (nc.nn.GeGLU, {}),
    "swiglu": (nc.nn.SwiGLU, {}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_keep_their_own_copy(real_backend, name):
    make, options = LAYERS[name]
    layer, host = make(), {"x": normal((4, 8))}
    host |= {
        key: getattr(layer, key).copy()
        for key in ("weight", "bias")
        if getattr(layer, key) is not None
    }
    x = real_backend.put(host["x"])
    y = layer(x)
    x += 1
    dy = normal(y.shape, seed=1)
    gradients = layer.backward(real_backend.put(dy))

    leaves = {key: as_double(array).requires_grad_() for key, array in host.items()}
    oracle.evaluate(name, leaves, options)[0].backward(as_double(dy))
    for key, gradient in zip(("x", "weight", "bias"), gradients, strict=True):
        assert (gradient is None) == (key not in leaves)
        if gradient is not None:
            assert_close(real_backend.get(gradient), leaves[key].grad)

    layer = pickle.loads(pickle.dumps(layer))
    layer.training = False
    assert_close(layer(host["x"]), as_double(real_backend.get(y)))
    with pytest.raises(RuntimeError, match="needs a forward"):
        layer.backward(dy)


def test_bwd_can_fill_a_buffer_that_is_not_differentiated():
    def bwd(buffer, log, saved, dy):
        buffer += dy
        log.append("bwd")
        return (2 * dy,)

    double = nc.custom_vjp(lambda buffer, log, x: 2 * x, nondiff_argnums=(0, 1))
    double.defvjp(lambda buffer, log, x: (2 * x, None), bwd)
    buffer, log = np.zeros(3), []
    assert nc.grad(lambda x: double(buffer, log, x).sum())(np.ones(3)).tolist() == [2] * 3
    assert (buffer.tolist(), log) == ([1] * 3, ["bwd"])


class Namespace(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Mirrored(collections.OrderedDict):
    """Its items are attributes too, as in transformers' ModelOutput."""

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


class Frozen(dict):
    def __init__(self, *, w, b):
        super().__init__(w=w, b=b)
        self.label = "frozen"

    def __setitem__(self, key, value):
        raise TypeError("it is frozen")


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("make", "read"),
    [
        (collections.OrderedDict, lambda p: p.copy().popitem(last=False)[1]),
        (functools.partial(collections.defaultdict, float), lambda p: p.copy()["absent"] + p["w"]),
        (Namespace, lambda p: p.w),
        (Mirrored, lambda p: p.w),
        (Frozen, lambda p: p["w"] if p.label == "frozen" else None),
    ],
)
def test_a_subclass_of_dict_keeps_its_type(make, read):
    w, b = normal(3, F64), normal(3, F64, seed=1)
    given = make(w=w, b=b)

    def f(nested):
        (p,) = nested
        assert type(p) is type(given)
        return (read(p) ** 2 * p["b"]).sum(), p

    (gradients,), aux = nc.grad(f, has_aux=True)([given])
    for found in (gradients, aux, nc.stop_gradient(given)):
        assert (type(found), list(found)) == (type(given), ["w", "b"])
    assert_close(read(gradients), as_double(2 * w * b))
    assert_close(gradients["b"], as_double(w * w))
    assert given["w"] is w
    assert same_bits(read(given), w)
