"""RoPE under torch's and JAX's transforms, against the float64 oracle."""

import functools
import io
import os

import formulas
import jax
import numpy as np
import pytest
import torch
import torch.distributed as dist
from checks import F32, as_double, normal
from formulas import ORACLE, OURS
from fused_modes import (
    assert_all_near,
    first_order,
    forward_mode,
    hessian,
    in_every_jax_mode,
    jax_first_order,
    mapped,
    penalty,
)
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from ranks import on_two_ranks

import normcupy as nc

POSITIONS = np.array([[[3], [0], [3]], [[1], [4], [0]]], np.int32)


def indexed(m, q, k, weight, cos, sin, positions=None):
    return m.qk_norm_rope(q, k, weight, None, cos, sin, rotary_dim=4, positions=positions)


def interleaved(m, x, cos, sin, positions=None):
    return (m.rope(x, cos, sin, interleaved=True),)


def in_formula(m, x, weight, table, positions=None):
    y = m.rms_norm(x, axis=(-2, -1)) * weight
    return (m.rope(y, table * 0.5, table, rotary_dim=4, positions=positions),)


CASES = {
    "indexed": (indexed, [(2, 3, 4, 6), (2, 3, 2, 6), (6,), (5, 2), (5, 4)]),
    "interleaved": (interleaved, [(2, 3, 4, 6), (3, 1, 6), (3, 1, 3)]),
    "no q": (indexed, [(2, 3, 0, 6), (2, 3, 2, 6), (6,), (5, 2), (5, 4)]),
    "no k": (indexed, [(2, 3, 4, 6), (2, 3, 0, 6), (6,), (5, 2), (5, 4)]),
    "in a formula": (in_formula, [(2, 3, 4, 6), (4, 6), (5, 2)]),
}
EACH = pytest.mark.parametrize("name", CASES)


def ours(name, positions):
    formula = CASES[name][0]
    function = formulas.ours(formula) if formula is in_formula else functools.partial(formula, OURS)
    return lambda *arrays: function(*arrays, positions=positions)


def arrays_for(name):
    return [normal(shape, scale=0.7, seed=k) for k, shape in enumerate(CASES[name][1])]


def wanted(mode, name, positions=POSITIONS):
    oracle = functools.partial(CASES[name][0], ORACLE, positions=positions)
    return mode(oracle, [as_double(each) for each in arrays_for(name)])


def tensors_for(name, device):
    return [torch.from_numpy(each).to(device) for each in (*arrays_for(name), POSITIONS)]


@EACH
def test_torch(device, name):
    *tensors, positions = tensors_for(name, device)
    for mode in (first_order, mapped, forward_mode, penalty, hessian):
        assert_all_near(mode(ours(name, positions), tensors), wanted(mode, name))


def test_torch_with_a_cotangent_for_k_alone(device):
    def of_k(function, tensors):
        leaves = [each.requires_grad_() for each in tensors]
        function(*leaves)[1].sin().sum().backward()
        assert leaves[0].grad is None
        return [leaves[place].grad for place in (1, 3, 4)]

    *tensors, positions = tensors_for("indexed", device)
    assert_all_near(of_k(ours("indexed", positions), tensors), wanted(of_k, "indexed"))


@EACH
def test_torch_compile(device, name):
    torch.compiler.reset()
    *tensors, positions = tensors_for(name, device)
    compiled = torch.compile(ours(name, positions), backend="aot_eager", fullgraph=True)
    assert_all_near(first_order(compiled, tensors), wanted(first_order, name))


def test_torch_compile_in_place_on_a_packed_buffer(device):
    def step(qkv, *others):
        q, k = qkv[..., :4, :], qkv[..., 4:6, :]
        weight, cos, sin, positions = others
        nc.qk_norm_rope(q, k, weight, None, cos, sin, rotary_dim=4, positions=positions, out=(q, k))

    torch.compiler.reset()
    q, k, *others = tensors_for("indexed", device)
    qkv = torch.cat([q, k, k], -2)
    torch.compile(step, backend="aot_eager", fullgraph=True)(qkv, *others)
    assert_all_near(qkv.split([4, 2, 2], -2)[:2], wanted(first_order, "indexed")[:2])
    assert torch.equal(qkv[..., 6:, :], k)


def test_torch_compile_with_sizes_that_a_view_works_out(device):
    def step(qkv, cos, sin):
        heads = qkv.view(qkv.shape[0], 4, -1)
        return nc.qk_norm_rope(heads[:, :2], heads[:, 2:3], None, None, cos, sin)

    torch.compiler.reset()
    qkv, (cos, sin) = torch.randn(3, 32, device=device), torch.randn(2, 4, device=device)
    results = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)(qkv, cos, sin)
    a, b = qkv.double().view(3, 4, 8)[:, :3].chunk(2, -1)
    expected = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    torch.testing.assert_close(torch.cat(results, 1), expected.float())


class Indexed(torch.nn.Module):
    def forward(self, q, k, weight, cos, sin, positions):
        return ours("indexed", positions)(q, k, weight, cos, sin)


@pytest.mark.no_gpu
def test_torch_export_with_any_length():
    *tensors, positions = given = tensors_for("indexed", "cpu")
    length = {1: torch.export.Dim("length")}
    longer = [torch.cat([each, each], 1) if each.ndim > 2 else each for each in given]
    shapes = (length, length, None, None, None, length)
    torch.export.save(
        torch.export.export(Indexed(), tuple(longer), dynamic_shapes=shapes), file := io.BytesIO()
    )
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    found = first_order(lambda *floats: loaded(*floats, positions), tensors)
    assert_all_near(found, wanted(first_order, "indexed"))


@pytest.mark.no_gpu
@pytest.mark.filterwarnings("ignore")
def test_onnx():
    onnxruntime = pytest.importorskip("onnxruntime")
    tensors = tensors_for("indexed", "cpu")
    program = torch.onnx.export(Indexed().eval(), tuple(tensors), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    given = {each.name: t.numpy() for each, t in zip(session.get_inputs(), tensors, strict=True)}
    assert_all_near(session.run(None, given), wanted(first_order, "indexed")[:2])


def on_dtensors(rank, store):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh, whole = dist.device_mesh.init_device_mesh("cpu", (2,)), Replicate()
    for q, k, rows in ((Shard(2), Shard(2), whole), (Shard(2), whole, whole), [Shard(1)] * 3):
        placements = zip(tensors_for("indexed", "cpu"), (q, k, *[whole] * 3, rows), strict=True)
        *tensors, positions = (distribute_tensor(t, mesh, [p]) for t, p in placements)
        function = ours("indexed", positions)
        with CommDebugMode() as communication:
            assert [y.placements for y in function(*tensors)] == [(q,), (k,)]
        assert communication.get_total_counts() == 0
        found = first_order(lambda *a, f=function: [y.full_tensor() for y in f(*a)], tensors)
        found = (*found[:2], *(gradient.full_tensor() for gradient in found[2:]))
        assert_all_near(found, wanted(first_order, "indexed"))
    dist.destroy_process_group()


@pytest.mark.no_gpu
def test_dtensors(tmp_path):
    on_two_ranks(on_dtensors, tmp_path / "store")


@EACH
def test_jax(device, name):
    *given, positions = jax.device_put([*arrays_for(name), POSITIONS], jax.devices(device)[0])
    for mode, found in in_every_jax_mode(ours(name, positions), given).items():
        assert_all_near(found, wanted(mode, name))


@pytest.mark.parametrize("name", ["indexed", "in a formula"])
@pytest.mark.parametrize("source", ["int64", "uint64", "torch"])
def test_jax_does_not_wrap_wide_positions_into_the_table(device, name, source):
    given = jax.device_put(arrays_for(name), jax.devices(device)[0])
    positions = POSITIONS.astype("int64" if source == "torch" else source)
    positions[0, 1] = 2**32 + 1
    positions[1, 2] = 2**63 + 1 if source == "uint64" else 1 - 2**32
    inside = positions[..., 0] == POSITIONS[..., 0]
    function = ours(
        name, torch.tensor(positions, device=device) if source == "torch" else positions
    )
    for run in (function, jax.jit(function)):
        for y, expected in zip(
            map(np.asarray, run(*given)), wanted(first_order, name), strict=False
        ):
            assert np.isnan(y[~inside]).all()
            assert_all_near([y[inside]], [expected[torch.from_numpy(inside)]])


def test_vmap_over_positions(device):
    stacked = np.stack([POSITIONS, 4 - POSITIONS])
    expected = [wanted(first_order, "indexed", each) for each in stacked]
    expected = [torch.stack(each) for each in zip(*expected, strict=True)]
    *given, positions = jax.device_put([*arrays_for("indexed"), stacked], jax.devices(device)[0])
    found = jax.vmap(lambda p: jax_first_order(ours("indexed", p))(*given))(positions)
    assert_all_near(found, expected)
    tensors = tensors_for("indexed", device)[:-1]
    mapped = torch.vmap(lambda p: ours("indexed", p)(*tensors))
    assert_all_near(mapped(torch.from_numpy(stacked).to(device)), expected[:2])


@pytest.mark.no_gpu
@pytest.mark.parametrize("k_heads", ["model", None])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_jax_sharding(kind, k_heads):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))
    specs = P("data", None, "model"), P("data", None, k_heads), P(), P(), P(), P("data")
    placed = jax.device_put(
        [*arrays_for("indexed"), POSITIONS], [NamedSharding(mesh, spec) for spec in specs]
    )
    with jax.set_mesh(mesh):
        function = jax.jit(lambda *a: jax_first_order(ours("indexed", a[-1]))(*a[:-1]))
        assert "all-gather" not in function.lower(*placed).compile().as_text()
        assert_all_near(function(*placed), wanted(first_order, "indexed"))


def test_jax_export_with_a_symbolic_batch(device):
    (batch,) = export.symbolic_shape("batch")
    arrays = [*arrays_for("indexed"), POSITIONS]
    types = [
        jax.ShapeDtypeStruct((batch, *a.shape[1:]) if a.ndim > 2 else a.shape, a.dtype)
        for a in arrays
    ]
    exporter = export.export(
        jax.jit(lambda *a: ours("indexed", a[-1])(*a[:-1])),
        disabled_checks=[export.DisabledSafetyCheck.custom_call("normcupy")],
        platforms=[device],
    )
    exported = exporter(*types)
    assert exported.mlir_module().count("custom_call @normcupy") == 1
    loaded = export.deserialize(exported.serialize(1))
    with jax.default_device(jax.devices(device)[0]):
        *given, positions = map(jax.numpy.asarray, arrays)
        found = jax_first_order(lambda *a: loaded.call(*a, positions))(*given)
    assert_all_near(found, wanted(first_order, "indexed"))


def test_positions_may_come_from_another_framework():
    x, table = normal((2, 3, 4, 6), F32), normal((5, 3), F32)
    found = nc.rope(torch.from_numpy(x), table, table, positions=POSITIONS)
    expected = ORACLE.rope(*map(as_double, (x, table, table)), positions=POSITIONS)
    assert_all_near([found], [expected])


def with_constant_tables(m, tables, positions, sides=slice(2)):
    """Only k has a norm, so nothing reads q in the backward pass."""

    def function(k, weight, q):
        options = {"rotary_dim": 4, "positions": positions}
        return m.qk_norm_rope(q, k, None, weight, *tables, **options)[sides]

    return function


@pytest.mark.parametrize("sides", [slice(2), slice(1)], ids=["both", "q"])
def test_constant_tables(device, sides):
    def reached(function):
        return lambda k, weight, q: [*function(k, weight, q), 0 * k * weight]

    q, k, weight, *tables = arrays = arrays_for("indexed")
    oracle = with_constant_tables(ORACLE, [*map(as_double, tables)], POSITIONS, sides)

    def expected(mode):
        return mode(reached(oracle), [*map(as_double, (k, weight, q))])

    *given, positions = jax.device_put([*arrays, POSITIONS], jax.devices(device)[0])
    function = reached(with_constant_tables(OURS, given[3:], positions, sides))
    for mode, found in in_every_jax_mode(function, [*given[1:3], given[0]]).items():
        assert_all_near(found, expected(mode))
    *given, positions = tensors_for("indexed", device)
    function = reached(with_constant_tables(OURS, given[3:], positions, sides))
    for mode in (first_order, mapped, penalty, hessian):
        assert_all_near(mode(function, [*given[1:3], given[0]]), expected(mode))


def test_x_is_saved_only_for_the_tables_gradients(device):
    x, cos, sin, _ = tensors_for("interleaved", device)
    for trains_cos in (False, True):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, s=saved: s.append(t) or t, lambda t: t
        ):
            nc.rope(x.requires_grad_(), cos.requires_grad_(trains_cos), sin)
        assert (x.shape in [each.shape for each in saved]) == trains_cos
    x, cos, sin = jax.device_put(arrays_for("interleaved"), jax.devices(device)[0])
    _, pullback = jax.vjp(lambda x: nc.rope(x, cos, sin), x)
    assert x.shape not in [each.shape for each in jax.tree.leaves(pullback)]


def test_gradcheck_with_batched_gradients(device):
    x, cos, sin, _ = (
        each[:1].double().requires_grad_() for each in tensors_for("interleaved", device)
    )
    assert torch.autograd.gradcheck(nc.rope, (x[:, 0], cos, sin), check_batched_grad=True)


@pytest.mark.no_gpu
@pytest.mark.parametrize("k_heads", ["model", None])
def test_inside_shard_map(k_heads):
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")
    )
    specs = P("data", None, "model"), P("data", None, k_heads), P(), P(), P(), P("data")
    mapped = jax.shard_map(
        lambda *a: ours("indexed", a[-1])(*a[:-1]), mesh=mesh, in_specs=specs, out_specs=specs[:2]
    )
    found = jax.jit(jax_first_order(lambda *a: mapped(*a, POSITIONS)))(*arrays_for("indexed"))
    assert_all_near(found, wanted(first_order, "indexed"))
