import gc
import itertools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import torch
from cases import CASES
from checks import BF16, as_double, assert_close, normal
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import normcupy as nc

EACH_OP = pytest.mark.parametrize("name", CASES)


@pytest.fixture
def on_device(device):
    with jax.default_device(jax.devices(device)[0]):
        yield


def case(name, batch=()):
    """Our function, arrays for it, and a check of (y, *gradients of sum(sin(y)))."""
    shapes, options = CASES[name]
    arrays = [normal((*batch, *shape), seed=i) for i, shape in enumerate(shapes.values())]

    def ours(*arrays):
        result = getattr(nc, name)(**dict(zip(shapes, arrays, strict=True)), **options)
        return result[0] + result[1] if "residual" in shapes else result

    def check(found, arrays=arrays):
        leaves = [as_double(array).requires_grad_() for array in arrays]
        y = oracle.one_result(name, dict(zip(shapes, leaves, strict=True)), options)
        for a, b in zip(found, (y, *torch.autograd.grad(y.sin().sum(), leaves)), strict=True):
            assert_close(np.asarray(a), b)

    return ours, arrays, check


def with_gradients(function):
    def both(*arrays):
        y, pullback = jax.vjp(function, *arrays)
        return y, *pullback(jnp.cos(y))

    return both


def scanned(function):
    return lambda *arrays: jax.lax.scan(lambda c, _: (c, function(*arrays)), 0, length=2)[1].mean(0)


@EACH_OP
@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.jit, jax.checkpoint, scanned],
    ids=["eager", "jit", "checkpoint", "scan"],
)
def test_values_and_gradients(on_device, name, transform):
    ours, arrays, check = case(name)
    check(with_gradients(transform(ours))(*map(jnp.asarray, arrays)))


@EACH_OP
@pytest.mark.parametrize("mapped", ["all", "x", "last"])
def test_vmap_of_grad_is_one_call_each_way(on_device, name, mapped):
    ours, arrays, check = case(name, batch=(2,))
    chosen = {"all": range(len(arrays)), "x": [0], "last": [len(arrays) - 1]}[mapped]
    axes = [0 if i in chosen else None for i in range(len(arrays))]
    given = [jnp.asarray(a if axis == 0 else a[0]) for a, axis in zip(arrays, axes, strict=True)]
    function = jax.jit(jax.vmap(with_gradients(ours), axes))
    for i in range(2):
        element = [a[i if axis == 0 else 0] for a, axis in zip(arrays, axes, strict=True)]
        check([found[i] for found in function(*given)], element)
    program = function.lower(*given).compile().as_text()
    assert program.count('custom_call_target="normcupy"') == 2
    assert "while(" not in program


def test_same_shaped_calls_that_differentiate_different_arguments(on_device):
    def loss(norm, p, x):
        return norm(norm(x * p[0], p[1]) + norm(x, p[2]), p[3])

    x, p = normal((5, 8)), normal((4, 8))
    leaves = as_double(p).requires_grad_()
    y = loss(lambda *a: oracle.row_norm(*a, centered=False, eps=1e-6)[0], leaves, as_double(x))
    (expected,) = torch.autograd.grad(y.sin().sum(), leaves)
    for wrap in (jax.jit, lambda f: f):
        gradient = wrap(jax.grad(lambda p: jnp.sin(loss(nc.rms_norm, p, jnp.asarray(x))).sum()))
        assert_close(np.asarray(gradient(jnp.asarray(p))), expected)


def calls_in(compiled_text):
    """The op and the operands' names of each custom call."""
    found = re.findall(r'call = "(\w+) ([\w,]+) ', compiled_text)
    return sorted((op, set(names.split(","))) for op, names in found)


@EACH_OP
@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint], ids=["jit", "checkpoint"])
def test_one_trace_serves_each_choice_of_frozen_arguments(on_device, name, transform):
    ours, arrays, _ = case(name)
    shapes, options = CASES[name]
    leaves = [as_double(array).requires_grad_() for array in arrays]
    y = oracle.one_result(name, dict(zip(shapes, leaves, strict=True)), options)
    expected = torch.autograd.grad(y.sin().sum(), leaves)
    block, given, last = transform(ours), list(map(jnp.asarray, arrays)), len(arrays) - 1
    choices = [(0,), (last,), tuple(range(len(arrays)))]
    # Each choice comes round again after the others have been traced.
    for chosen in itertools.chain(choices, choices):
        gradient = jax.jit(jax.grad(lambda *a: jnp.sin(block(*a)).sum(), chosen))
        compiled = gradient.lower(*given).compile()
        for i, found in zip(chosen, compiled(*given), strict=True):
            assert_close(np.asarray(found), expected[i])
        (_, operands), *others = [c for c in calls_in(compiled.as_text()) if "backward" in c[0]]
        computed = {key for key in shapes if f"d{key}" in operands}
        assert not others
        assert computed == {list(shapes)[i] for i in chosen} - {"residual"}  # that is dx again


def test_grad_of_nested_vmap_sums_a_shared_weight(on_device):
    x, weight = jnp.asarray(normal((2, 3, 4, 8))), jnp.asarray(normal(8))
    mapped = jax.vmap(jax.vmap(nc.rms_norm, (0, None)), (1, None), 1)
    leaves = [as_double(a).requires_grad_() for a in (x, weight)]
    y = oracle.row_norm(*leaves, centered=False, eps=1e-6)[0]
    for a, b in zip(
        with_gradients(mapped)(x, weight),
        (y, *torch.autograd.grad(y.sin().sum(), leaves)),
        strict=True,
    ):
        assert_close(np.asarray(a), b)


def test_each_gradient_has_its_inputs_dtype(on_device):
    arrays = [jnp.asarray(a) for a in (normal((4, 8), BF16), normal((4, 8)), normal(8, np.float16))]
    for pick in (0, 1):
        gradients = jax.grad(lambda *a, pick=pick: nc.add_rms_norm(*a)[pick].sum(), (0, 1, 2))(
            *arrays
        )
        assert [g.dtype for g in gradients] == [a.dtype for a in arrays]
    assert [float(g.sum()) for g in gradients] == [32, 32, 0]


def test_float64(on_device):
    with jax.enable_x64():
        x = normal((3, 8), np.float64)
        assert_close(
            np.asarray(nc.layer_norm(jnp.asarray(x))),
            oracle.row_norm(as_double(x), centered=True, eps=1e-5)[0],
        )


def test_empty_input(on_device):
    gradient = jax.jit(jax.grad(lambda w: nc.rms_norm(jnp.ones((0, 8)), w).sum()))(jnp.ones(8))
    assert gradient.tolist() == [0] * 8


def test_fp8(on_device):
    x = jnp.asarray(normal((2, 3, 64)))
    for quantize in (nc.FP8(block=16), nc.FP8("e5m2", 0.5), nc.FP8(scale=jnp.float32(0.25))):
        values, scale = jax.vmap(lambda x, q=quantize: nc.rms_norm(x, quantize=q))(x)
        assert values.dtype == (jnp.float8_e5m2 if quantize.format == "e5m2" else jnp.float8_e4m3fn)
        scale = scale.repeat(16, -1) if quantize.block else scale[:, None, None]
        np.testing.assert_allclose(
            values.astype("float32") * scale, nc.rms_norm(x), rtol=0.13, atol=1e-3
        )


def test_refusals(on_device):
    x = jnp.asarray(normal((3, 8)))
    with pytest.raises(ValueError, match="immutable"):
        nc.rms_norm(x, out=x)
    with pytest.raises(ValueError, match="immutable"):
        nc.rms_norm(np.asarray(x), out=x)
    with pytest.raises(ValueError, match=r"weight has shape \(7,\)"):
        nc.rms_norm(x, x[0, :7])
    with pytest.raises(NotImplementedError, match="second derivative"):
        jax.grad(lambda x: jax.grad(lambda x: nc.rms_norm(x).sum())(x).sum())(x)
    with pytest.raises(TypeError, match="quantize"):
        jax.grad(lambda x: nc.rms_norm(x, quantize=nc.FP8())[1].sum())(x)
    with pytest.raises(TypeError, match="weight may need a gradient from JAX"):
        jax.grad(lambda weight: nc.rms_norm(np.asarray(x), weight).sum())(x[0])


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))


@pytest.mark.no_gpu
@EACH_OP
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("cut", ["batch", "last"])
def test_sharded_input_under_jit(name, kind, cut):
    ours, arrays, check = case(name)
    mesh = mesh_of(kind)
    spec = P("data") if cut == "batch" else P(*[None] * (arrays[0].ndim - 1), "model")
    like_x = [len(a) == len(arrays[0]) and (cut == "batch" or a.ndim == len(spec)) for a in arrays]
    placed = [
        jax.device_put(a, NamedSharding(mesh, spec if like else P()))
        for a, like in zip(arrays, like_x, strict=True)
    ]
    with jax.set_mesh(mesh):
        function = jax.jit(with_gradients(ours))
        found = function(*placed)
        if cut == "batch":
            assert found[0].sharding.spec[0] == "data"
            assert "all-gather" not in function.lower(*placed).compile().as_text()
    check(found)


@pytest.mark.no_gpu
@EACH_OP
@pytest.mark.parametrize("manual", [{"data"}, {"data", "model"}], ids=len)
def test_shard_map(name, manual):
    ours, arrays, check = case(name)
    specs = tuple(P("data") if key not in ("weight", "bias") else P() for key in CASES[name][0])
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        mapped = jax.shard_map(ours, in_specs=specs, out_specs=P("data"), axis_names=manual)
        check(jax.jit(with_gradients(mapped))(*arrays))


CACHED_PROGRAM = """
import jax, jax.numpy as jnp, normcupy as nc
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
x = jax.device_put(jnp.arange(8.0).reshape(2, 4)).block_until_ready()
hits.clear()
print(jax.jit(jax.grad(lambda x: nc.rms_norm(x, eps=0.5)[0, 1]))(x).tolist()[0][1], sum(hits))
"""


def test_the_persistent_compile_cache_works(device, tmp_path):
    environment = os.environ | {
        "JAX_PLATFORMS": device,
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for cached in (False, True):
        printed = subprocess.check_output(
            [sys.executable, "-c", CACHED_PROGRAM], env=environment
        ).split()
        assert float(printed[0]) == pytest.approx(0.5 - 0.25 / 8)
        assert (int(printed[1]) > 0) == cached


def test_ever_new_arrays_leak_nothing(on_device):
    def footprint(calls):
        for _ in range(calls):
            y = nc.rms_norm(x + 1)
        y.block_until_ready()
        gc.collect()
        return len(jax.live_arrays()), len(gc.get_objects())

    x = jnp.ones((4, 16))
    before, after = footprint(100), footprint(10_000)
    assert after[0] == before[0]
    assert after[1] < before[1] + 1000
