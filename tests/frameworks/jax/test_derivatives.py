"""Forward mode and higher derivatives in JAX. The same derivative of the oracle is torch.func's."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import torch
from cases import CASES
from checks import BF16, F16, F32, F64, as_double, assert_close, normal
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_calls import EACH_OP, calls_in, mesh_of, reloaded, scanned

import normcupy as nc
from normcupy.compat import flaggems

pytestmark = pytest.mark.usefixtures("on_device")

ROWS, IMAGE, LAST = (3, 8), (2, 4, 3), (2, 3, 4)
# With CASES, every option.
OTHERS = [
    (
        "add_rms_norm",
        {"x": ROWS, "residual": ROWS, "weight": ROWS, "gate": ROWS},
        {"gate_position": "before", "eps": 0.5, "rounding": "stepwise"},
    ),
    ("layer_norm", {"x": IMAGE, "bias": (2, 1, 3)}, {"axis": (0, 2), "eps": 0.0}),
    (
        "group_norm",
        {"x": LAST, "weight": (2, 4), "bias": (1, 4), "pre_bias": (4,)},
        {"num_groups": 2, "channel_axis": -1, "activation": "gelu"},
    ),
    ("group_norm", {"x": ROWS}, {"num_groups": 1, "activation": "relu"}),
    ("geglu", {"x": ROWS}, {"approximate": "none", "packing": "up_gate"}),
    ("swiglu", {"x": ROWS}, {"limit": 1.0, "alpha": 1.702, "up_offset": 1.0}),
    ("reglu", {"x": (8,), "up": (8,)}, {}),
]


class Call:
    """Ours and the oracle's, as functions of one dict of arrays."""

    def __init__(self, name, shapes=None, options=None, dtypes=None, scale=1.0):
        self.name = name
        shapes, self.options = (shapes, options) if shapes else CASES[name]
        self.arrays, self.tangents = (
            {
                key: normal(shape, (dtypes or {}).get(key, F32), scale, seed=seed + i)
                for i, (key, shape) in enumerate(shapes.items())
            }
            for seed in (0, 10)
        )

    def ours(self, arrays):
        result = getattr(nc, self.name)(**arrays, **self.options)
        return result[0] + result[1] if "residual" in arrays else result

    def exact(self, arrays):
        return oracle.one_result(self.name, arrays, self.options)

    def check(self, derivative, ours=None, put=jnp.asarray, steps=1):
        """Gives the compiled program."""
        given = jax.tree.map(put, (self.arrays, self.tangents))
        function = jax.jit(functools.partial(derivative, jax, ours or self.ours))
        compiled = function.lower(*given).compile()
        doubles = jax.tree.map(as_double, (self.arrays, self.tangents))
        expected = derivative(torch.func, self.exact, *doubles)
        assert_all_close(compiled(*given), expected, steps)
        return compiled.as_text()


def assert_all_close(found, expected, steps=1):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_close(np.asarray(a), b, steps=steps)


def loss_of(f):
    """A norm's plain sum of squares would be nearly constant."""
    return lambda arrays: (f(arrays) ** 3).sum()


def dot(a, b):
    return sum((a[key] * b[key]).sum() for key in a)


# Each takes jax or torch.func, a function, its arrays and a direction.
def jvp(ad, f, arrays, v):
    return ad.jvp(f, (arrays,), (v,))[1]


def jvp_of_grad(ad, f, arrays, v):
    return jvp(ad, ad.grad(loss_of(f)), arrays, v)


def grad_of_jvp(ad, f, arrays, v):
    return ad.grad(lambda a, v: (jvp(ad, f, a, v) ** 2).sum(), (0, 1))(arrays, v)


def grad_of_grad(ad, f, arrays, v):
    return ad.grad(lambda a: dot(ad.grad(loss_of(f))(a), v))(arrays)


def third_order(ad, f, arrays, v):
    return ad.grad(lambda a: dot(grad_of_grad(ad, f, a, v), v))(arrays)


def jvp_of_jvp(ad, f, arrays, v):
    return jvp(ad, lambda a: jvp(ad, f, a, v), arrays, v)


def jacobians(ad, f, arrays, v):
    return ad.jacfwd(f)(arrays), ad.hessian(lambda x: loss_of(f)(arrays | {"x": x}))(arrays["x"])


def both_modes(ad, f, arrays, v):
    return jvp(ad, f, arrays, v), grad_of_grad(ad, f, arrays, v)


def name_of(function):
    return function.__name__


@pytest.mark.parametrize(
    "call", [*([name] for name in CASES), *OTHERS], ids=lambda call: call[0] + "+" * (len(call) > 1)
)
def test_every_option_and_operand(call):
    Call(*call).check(both_modes)


@pytest.mark.parametrize(
    ("name", "derivative"),
    [
        ("add_layer_norm", jvp_of_grad),
        ("add_layer_norm", grad_of_jvp),
        ("group_norm", jacobians),
        ("group_norm", third_order),
        ("rms_norm", jvp_of_jvp),
        ("geglu", third_order),
    ],
)
def test_each_kind_of_derivative(name, derivative):
    Call(name).check(derivative, steps=2)


def test_one_trace_serves_each_choice_of_tangents_eagerly():
    call = Call("add_layer_norm")
    block = jax.jit(call.ours)
    for chosen in (["residual"], ["bias"], ["x", "gate"]):
        found = []
        for ad, f, put in ((jax, block, jnp.asarray), (torch.func, call.exact, as_double)):
            arrays = jax.tree.map(put, call.arrays)
            some, v = ({k: put(d[k]) for k in chosen} for d in (call.arrays, call.tangents))
            found.append(both_modes(ad, lambda some, f=f, a=arrays: f(a | some), some, v))
        assert_all_close(*found)


def test_linearize_and_its_transposes():
    call = Call("add_layer_norm")
    arrays, v = jax.tree.map(jnp.asarray, (call.arrays, call.tangents))
    doubles = jax.tree.map(as_double, (call.arrays, call.tangents))
    expected = jvp(torch.func, call.exact, *doubles)
    y, linear = jax.linearize(call.ours, arrays)
    assert_all_close(linear(v), expected)
    transposed = jax.linear_transpose(linear, arrays)
    assert_all_close(transposed(y), torch.func.vjp(call.exact, doubles[0])[1](as_double(y)))
    assert_all_close(jax.linear_transpose(transposed, y)((v,)), expected)
    compiled = jax.jit(transposed).lower(y).compile().as_text()
    assert [op for op, _ in calls_in(compiled)] == ["row_norm_backward"]


def over_weights(f):
    return lambda a: jax.vmap(lambda w: f(a | {"weight": w}))(jnp.stack([a["weight"]] * 2)).mean(0)


def over_x(f):
    return lambda a: jax.vmap(lambda x: f(a | {"x": x}), -1)(jnp.stack([a["x"]] * 2, -1)).mean(0)


def carried(f):
    """x is carried and the rest are constants of the loop, which scan treats differently."""

    def twice(arrays):
        def body(x, _):
            return x, f(arrays | {"x": x})

        return jax.lax.scan(body, arrays["x"] * 1, jnp.arange(2))[1].mean(0)

    return twice


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("add_layer_norm", carried),
        ("add_layer_norm", over_weights),
        ("group_norm", over_x),
        ("group_norm", jax.checkpoint),
        ("rms_norm", scanned),
    ],
)
def test_under_other_transforms(name, transform):
    call = Call(name)
    call.check(both_modes, transform(call.ours))


@pytest.mark.parametrize(
    "dtypes",
    [
        {"x": BF16, "residual": BF16, "weight": BF16},
        {"x": F16, "residual": F32, "weight": BF16},
        {"x": F64, "residual": F64, "weight": F32},
    ],
    ids=["bfloat16", "mixed", "x64"],
)
def test_dtypes(dtypes):
    call = Call("add_layer_norm", {"x": ROWS, "residual": ROWS, "weight": (8,)}, {}, dtypes)

    def second_order(ad, f, arrays, v):
        return jvp(ad, lambda a: ad.vjp(f, a)[1](v["x"])[0], arrays, v)

    def exact(a):
        return oracle.row_norm(a["x"] + a["residual"], a["weight"], centered=True, eps=1e-5)[0]

    call.ours, call.exact = lambda arrays: nc.add_layer_norm(**arrays)[0], exact
    with jax.enable_x64(F64 in dtypes.values()):
        call.check(jvp, steps=2)  # the total is rounded too
        call.check(second_order, steps=3)  # and so is its tangent


@pytest.mark.filterwarnings("error:Explicitly requested dtype")
def test_float64_for_a_part_of_a_function():
    @jax.jit
    def residue(arrays):
        with jax.enable_x64():
            return nc.layer_norm(arrays["x"].astype(F64) + 1e9).astype(F32)

    Call("layer_norm", {"x": ROWS}, {}).check(both_modes, over_x(residue))


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_third_order_takes_no_power_of_the_variance(scale):
    Call("rms_norm", {"x": ROWS}, {"eps": 0.0}, scale=scale).check(third_order, steps=2)


@pytest.mark.parametrize("name", ["geglu", "swiglu"])
def test_saturated_activations(name):
    Call(name, {"x": ROWS}, {}, scale=1e3).check(both_modes)


@pytest.mark.parametrize("bad", [np.inf, np.nan, 1e30])
def test_a_row_that_is_not_finite_has_nan_derivatives_and_spoils_no_other(bad):
    call = Call("rms_norm", {"x": ROWS}, {})
    expected = both_modes(
        torch.func, call.exact, *jax.tree.map(as_double, (call.arrays, call.tangents))
    )
    call.arrays["x"][0, 0] = bad
    found = both_modes(jax, call.ours, *jax.tree.map(jnp.asarray, (call.arrays, call.tangents)))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.isnan(a[0]).all()
        assert_close(np.asarray(a[1:]), b[1:])


def test_empty_input():
    arrays = {"x": jnp.ones((0, 8)), "weight": jnp.ones(8)}
    tangent, second = jax.jit(lambda a: both_modes(jax, lambda a: nc.rms_norm(**a), a, a))(arrays)
    assert tangent.shape == (0, 8)
    assert second["weight"].tolist() == [0] * 8


@EACH_OP
def test_reverse_mode_is_kernels_alone_and_saves_no_more_than_they_read(name):
    call = Call(name)
    arrays = jax.tree.map(jnp.asarray, call.arrays)

    def both(arrays):
        results, pullback = jax.vjp(lambda a: getattr(nc, name)(**a, **call.options), arrays)
        return pullback(results), pullback

    compiled = jax.jit(both).lower(arrays).compile().as_text()
    assert not re.search(r" (add|multiply|reduce|select|convert)\(", compiled)
    _, (_, operands) = calls_in(compiled)
    saved = jax.tree.leaves(jax.eval_shape(both, arrays)[1])
    assert len(saved) == len([operand for operand in operands if not operand.startswith("d")])


@pytest.mark.no_gpu
@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("name", ["add_layer_norm", "group_norm"])
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
def test_sharded_input_is_not_gathered(name, kind):
    call = Call(name)
    mesh, ours = mesh_of(AxisType.Explicit if kind == "Explicit" else AxisType.Auto), call.ours

    def spec(array):
        return P("data") if array.ndim > 1 else P()

    def put(array):
        return jax.device_put(array, NamedSharding(mesh, spec(array)))

    with jax.set_mesh(mesh):
        if kind == "shard_map":
            ours = jax.shard_map(
                ours, in_specs=(jax.tree.map(spec, call.arrays),), out_specs=P("data")
            )
        assert "all-gather" not in call.check(both_modes, ours, put)


def test_higher_derivatives_export_with_a_symbolic_batch(device):
    call = Call("group_norm", {"x": IMAGE}, {"num_groups": 2, "activation": "silu"})
    types = {"x": jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 4, 3"), F32)}
    program = reloaded(functools.partial(both_modes, jax, call.ours), types, types, device=device)
    doubles = jax.tree.map(as_double, (call.arrays, call.tangents))
    assert_all_close(
        program(call.arrays, call.tangents), both_modes(torch.func, call.exact, *doubles)
    )


def test_statistics_have_tangents_but_take_no_cotangent():
    def ours(arrays):
        return flaggems.group_norm(arrays["x"], None, None, *IMAGE, 2)

    def exact(arrays):
        y, normalized = oracle.group_norm(arrays["x"], num_groups=2)
        return y, normalized.mean[..., 0], normalized.rstd[..., 0]

    call = Call("group_norm", {"x": IMAGE}, {})
    call.exact = exact
    call.check(jvp, ours)
    call.exact = lambda arrays: exact(arrays)[0]
    call.check(jvp_of_grad, carried(lambda arrays: ours(arrays)[0]))
    with pytest.raises(TypeError, match="statistics have no gradient"):
        jax.grad(lambda arrays: ours(arrays)[2].sum())(call.arrays)


def test_what_has_no_derivative_says_so():
    x = jnp.asarray(normal(ROWS))
    with pytest.raises(TypeError, match="quantize"):
        jax.jvp(lambda x: nc.swiglu(x, quantize=nc.FP8()), (x,), (x,))
    with pytest.raises(NotImplementedError, match="not linear"):
        jax.linear_transpose(nc.rms_norm, x)(x)

    def backward(x):
        return flaggems.rms_norm_backward(x, x, x[:, 0], 8, x[0])[0].sum()

    for derivative in (jax.grad, jax.jacfwd):
        with pytest.raises(NotImplementedError, match="second derivative"):
            derivative(backward)(x)
    stopped = jax.grad(lambda x: jax.lax.stop_gradient(backward(x)) + x.sum())
    assert (stopped(x) == 1).all()
