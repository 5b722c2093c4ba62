"""JAX on four virtual CPU devices."""

import functools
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
from checks import as_double, assert_close, normal
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_calls import EACH_OP, case, mesh_of, with_gradients

import normcupy as nc

pytestmark = pytest.mark.no_gpu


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


@EACH_OP
@pytest.mark.parametrize("manual", [{"data"}, {"data", "model"}], ids=len)
def test_shard_map(name, manual):
    ours, arrays, check = case(name)
    specs = tuple(P("data") if key not in ("weight", "bias") else P() for key in CASES[name][0])
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        mapped = jax.shard_map(ours, in_specs=specs, out_specs=P("data"), axis_names=manual)
        check(jax.jit(with_gradients(mapped))(*arrays))


@pytest.mark.parametrize("kinds", ["Explicit Explicit", "Explicit Auto", "Auto Auto"])
@pytest.mark.parametrize("rows", [None, "model"])
@pytest.mark.parametrize("mapped", ["x", "weight"])
def test_vmap_over_a_sharded_axis(kinds, rows, mapped):
    types = tuple(AxisType[kind] for kind in kinds.split())
    mesh = jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices("cpu"))
    if mapped == "x":
        arrays, specs, axes = [normal((2, 4, 8)), normal(8)], [P("data", rows), P()], (0, None)
    else:
        arrays, specs, axes = [normal((4, 8)), normal((2, 1, 8))], [P(rows), P("data")], (None, 0)
    leaves = [as_double(array).requires_grad_() for array in arrays]
    y = oracle.row_norm(*leaves, centered=False, eps=1e-6)[0]
    placed = [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradients(jax.vmap(nc.rms_norm, axes))).lower(*placed).compile()
        found = compiled(*placed)
    for a, b in zip(found, (y, *torch.autograd.grad(y.sin().sum(), leaves)), strict=True):
        assert_close(np.asarray(a), b)
    assert found[0].sharding.spec[0] == "data"
    assert rows or "all-gather" not in compiled.as_text()


def test_shard_map_under_a_vmap_that_names_a_mesh_axis():
    arrays = normal((2, 4, 8)), normal(8)
    leaves = [as_double(array).requires_grad_() for array in arrays]
    y = oracle.row_norm(*leaves, centered=False, eps=1e-6)[0]
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        manual = jax.shard_map(nc.rms_norm, in_specs=(P("model"), P()), out_specs=P("model"))
        found = jax.jit(with_gradients(jax.vmap(manual, (0, None), spmd_axis_name="data")))(*arrays)
    for a, b in zip(found, (y, *torch.autograd.grad(y.sin().sum(), leaves)), strict=True):
        assert_close(np.asarray(a), b)


def test_one_function_under_each_mesh_in_turn_with_frozen_arguments():
    def loss(norm, x, first, second):
        return norm(norm(x * first, second) + norm(x, first), second)

    x, *weights = normal((2, 4, 8)), normal(8), normal(8, seed=1)
    leaves = [as_double(weight).requires_grad_() for weight in weights]
    y = loss(lambda *a: oracle.row_norm(*a, centered=False, eps=1e-6)[0], as_double(x), *leaves)
    expected = y, *torch.autograd.grad(y.sin().sum(), leaves)
    block = jax.jit(jax.checkpoint(jax.vmap(nc.rms_norm, (0, None))))
    spec = P("model", "data")

    def manual(*arrays):
        return jax.shard_map(block, in_specs=(spec, P()), out_specs=spec)(*arrays)

    for kind, norm in itertools.product((AxisType.Auto, AxisType.Explicit), (block, manual)):
        with jax.set_mesh(mesh_of(kind)):
            # As a constant, x does not tell the compiler of its mesh.
            function = with_gradients(functools.partial(loss, norm, jax.device_put(x, spec)))
            for a, b in zip(jax.jit(function)(*weights), expected, strict=True):
                assert_close(np.asarray(a), b)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("name", ["swiglu", "geglu", "reglu"])
def test_a_column_parallel_mlp_gathers_nothing(name, kind):
    mesh = mesh_of(kind)
    arrays = [normal(shape, scale=0.5, seed=i) for i, shape in enumerate([(6, 4), (4, 8), (4, 8)])]
    arrays.append(normal((8, 4), scale=0.5))
    specs = P("data"), P(None, "model"), P(None, "model"), P("model")
    placed = [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)]

    def mlp(x, gate, up, down):
        hidden = getattr(nc, name)(x @ gate, x @ up)
        return jnp.dot(hidden, down, out_sharding=P("data") if kind == AxisType.Explicit else None)

    x, gate, up, down = leaves = [as_double(array).requires_grad_() for array in arrays]
    y = oracle.one_result(name, {"x": x @ gate, "up": x @ up}, {}) @ down
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradients(mlp)).lower(*placed).compile()
        found = compiled(*placed)
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    for a, b in zip(found, (y, *torch.autograd.grad(y.sin().sum(), leaves)), strict=True):
        assert_close(np.asarray(a), b)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(
    ("fp8", "gathers"),
    [
        ({}, True),
        ({"block": 8}, True),
        ({"block": 8, "scale": 0.5}, True),
        ({"scale": 0.5}, False),
        ({"scale": np.float32([[0.5], [0.25], [1], [2]])}, False),
    ],
    ids=["found", "block", "block and number", "number", "array"],
)
def test_fp8_of_column_sharded_halves(kind, mapped, fp8, gathers):
    def quantized(gate, up):
        return nc.swiglu(gate, up, quantize=nc.FP8(**fp8))

    arrays = [normal((2, 4, 8), seed=seed) for seed in (0, 1)]
    mesh = mesh_of(kind)
    placed = jax.device_put(arrays, NamedSharding(mesh, P(None, "data", "model")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.vmap(quantized) if mapped else quantized).lower(*placed).compile()
        values, scale = (np.asarray(a, np.float64) for a in compiled(*placed))
    assert ("all-gather" in compiled.as_text()) == gathers
    y = oracle.gated(*map(as_double, arrays), activation="silu")[0].numpy()
    expected_scale = fp8.get("scale", np.abs(y).max(-1, keepdims=True) / 448)
    np.testing.assert_allclose(scale, np.broadcast_to(expected_scale, scale.shape), rtol=1e-5)
    np.testing.assert_allclose(values, y / expected_scale, rtol=2**-4, atol=2**-10)


SHARDED_CACHED_PROGRAM = """
import jax, jax.numpy as jnp, normcupy as nc
from jax.sharding import AxisType, NamedSharding, PartitionSpec
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
x = jax.device_put(jnp.ones((2, 4)), NamedSharding(mesh, PartitionSpec("data")))
for eps in (0.0, 3.0, 3.0):
    jax.clear_caches()
    hits.clear()
    print(jax.jit(lambda x: nc.rms_norm(x, eps=eps))(x).tolist()[0][0], sum(hits))
"""


def test_the_persistent_cache_tells_sharded_calls_apart_by_their_options(tmp_path):
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
    }
    command = [sys.executable, "-c", SHARDED_CACHED_PROGRAM]
    printed = subprocess.check_output(command, env=environment, text=True)
    assert printed.splitlines() == ["1.0 0", "0.5 0", "0.5 1"]
