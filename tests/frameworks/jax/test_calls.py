import gc
import os
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import torch
from cases import CASES
from checks import BF16, as_double, assert_close, normal
from flax import nnx
from jax_calls import EACH_OP, calls_in, case, scanned, with_gradients

import normcupy as nc
from normcupy._cuda.device import H100
from normcupy._frameworks.cache import BoundedCache
from normcupy._frameworks.jax import ffi, handlers
from normcupy._frameworks.jax.request import Request
from normcupy._ops import ROW_NORM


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

    def pullback(chosen):
        def of_chosen(some):
            return block(*(some.get(i, array) for i, array in enumerate(given)))

        return jax.vjp(of_chosen, {i: given[i] for i in chosen})

    # Every forward pass is traced before any backward pass is.
    for y, pull in [pullback(chosen) for chosen in choices]:
        for i, found in pull(jnp.cos(y))[0].items():
            assert_close(np.asarray(found), expected[i])
    for chosen in choices:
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


@pytest.mark.filterwarnings("error:Explicitly requested dtype")
@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint, jax.vmap], ids=lambda t: t.__name__)
def test_float64_for_a_part_of_a_function(on_device, transform):
    """The rules are called after the mode has been left."""

    def residue(x):
        with jax.enable_x64():
            wide = x.astype(np.float64)
            return nc.layer_norm(wide + 1e9).astype(np.float32)

    x = normal((3, 8))
    leaf = as_double(x).requires_grad_()
    y = oracle.row_norm(leaf, centered=True, eps=1e-5)[0]
    found = with_gradients(transform(jax.jit(residue)))(jnp.asarray(x))
    for a, b in zip(found, (y, *torch.autograd.grad(y.sin().sum(), leaf)), strict=True):
        assert_close(np.asarray(a), b)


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
    with pytest.raises(TypeError, match="quantize"):
        jax.grad(lambda x: nc.rms_norm(x, quantize=nc.FP8())[1].sum())(x)
    with pytest.raises(TypeError, match="weight may need a gradient from JAX"):
        jax.grad(lambda weight: nc.rms_norm(torch.ones(3, 8), weight).sum())(x[0])
    with pytest.raises(ValueError, match="immutable"):
        jax.jit(lambda weight: nc.rms_norm(np.array(x), weight, out=np.array(x)))(x[0])
    with pytest.raises(TypeError, match="masked"):
        jax.jit(lambda weight: nc.rms_norm(np.ma.ones((3, 8)), weight))(x[0])


class Wrapped:
    """Has nothing of an array but the protocol."""

    def __init__(self, array):
        self.array = array

    def __jax_array__(self):
        return self.array


@EACH_OP
@pytest.mark.parametrize("wrap", [nnx.Param, Wrapped])
def test_an_object_with_jax_array_is_that_array(on_device, name, wrap):
    ours, arrays, check = case(name)
    given = list(map(jnp.asarray, arrays))
    found = with_gradients(lambda *a: ours(*map(wrap, a)))(*given)
    check(found)
    for y in (ours(*map(wrap, given)), ours(arrays[0] + given[0] * 0, *map(wrap, given[1:]))):
        assert isinstance(y, jax.Array)
        check((y, *found[1:]))


def test_nnx_parameters_under_nnx_transforms(on_device):
    class Norm(nnx.Module):
        def __init__(self):
            self.weight = nnx.Param(jnp.asarray(normal(8)))
            self.scale = nnx.Variable(jnp.float32(0.25))

    x, model = normal((3, 8)), Norm()
    weight = as_double(normal(8)).requires_grad_()
    y = oracle.row_norm(as_double(x), weight, centered=False, eps=1e-6)[0]
    (expected,) = torch.autograd.grad(y.sin().sum(), weight)
    for given in (x, jnp.asarray(x)):
        gradient = nnx.grad(lambda m, x=given: jnp.sin(nc.rms_norm(x, m.weight)).sum())
        for function in (gradient, nnx.jit(gradient)):
            assert_close(np.asarray(function(model)["weight"][...]), expected)
    quantized = nnx.jit(lambda m: nc.rms_norm(x, m.weight, quantize=nc.FP8(scale=m.scale))[0])
    values = np.asarray(quantized(model), np.float64)
    np.testing.assert_allclose(values * 0.25, y.detach(), rtol=2**-4, atol=2**-12)


@pytest.mark.parametrize("name", [name for name in CASES if len(CASES[name][0]) > 1])
def test_numpy_arrays_beside_a_traced_one_are_constants(on_device, name):
    ours, arrays, check = case(name)
    gradients = []
    for i, array in enumerate(arrays):

        def of_one(traced, i=i):
            y = ours(*arrays[:i], traced, *arrays[i + 1 :])
            assert isinstance(y, jax.Array)
            return y

        y, gradient = jax.jit(with_gradients(of_one))(array)
        gradients.append(gradient)
    check((y, *gradients))


@pytest.mark.no_gpu
@pytest.mark.parametrize("wrap", [lambda a: a, nnx.Param, Wrapped])
def test_a_numpy_x_beside_concrete_arrays_gives_a_numpy_array(wrap):
    x, weight = normal((3, 8)), jax.device_put(normal(8), jax.devices("cpu")[0])
    y = nc.rms_norm(x, wrap(weight))
    assert type(y) is np.ndarray
    assert_close(y, oracle.row_norm(as_double(x), as_double(weight), centered=False, eps=1e-6)[0])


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


@pytest.mark.no_gpu
def test_no_kernel_lets_xlas_next_one_start_early(monkeypatch):
    """XLA may read our results with ld.global.nc, which needs them to be written by then."""
    load = mock.Mock()
    monkeypatch.setattr("normcupy._cuda.launch.load", load)
    monkeypatch.setattr("normcupy._cuda.driver.device_facts", lambda _: H100)
    monkeypatch.setattr(handlers, "_launchers", BoundedCache())
    x = np.ones((4, 8), "float32")
    text = Request(ROW_NORM, ("x",), ROW_NORM.options_type(), ()).text([x])
    buffers = [ffi.Buffer(256, x.shape, "float32")] * 2
    handlers._run_on_gpu(mock.Mock(text=text, buffers=buffers))
    assert [kernel.triggers for kernel in load.call_args.args[0].kernels] == [False]
