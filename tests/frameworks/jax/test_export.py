"""Each statement that docs/jax.md makes about jax.export."""

import jax
import jax.numpy as jnp
import numpy as np
import plans
import pytest
from cases import CASES
from checks import normal
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_calls import ALLOWED, EACH_OP, case, mesh_of, reloaded, with_gradients

import normcupy as nc
from normcupy._base.layout import Spec, dense_strides
from normcupy._cuda.device import H100
from normcupy._frameworks.jax import custom_call
from normcupy._frameworks.jax.export import scratch_for_any_size
from normcupy._ops import OPS


def test_the_safety_check_must_be_disabled():
    with pytest.raises(ValueError, match="no compatibility guarantees"):
        export.export(jax.jit(nc.rms_norm))(jnp.ones((2, 8)))


@EACH_OP
@pytest.mark.usefixtures("on_device")
def test_a_symbolic_batch_with_gradients(device, name):
    ours, arrays, check = case(name)
    (batch,) = export.symbolic_shape("batch")
    per_sample = [key not in ("weight", "bias") for key in CASES[name][0]]
    types = [
        jax.ShapeDtypeStruct((batch, *a.shape[1:]) if cut else a.shape, a.dtype)
        for a, cut in zip(arrays, per_sample, strict=True)
    ]
    program = reloaded(ours, *types, vjp_order=1, device=device)
    for size in (1, 6, 300):
        given = [
            normal((size, *a.shape[1:]), seed=i) if cut else a
            for i, (a, cut) in enumerate(zip(arrays, per_sample, strict=True))
        ]
        check(with_gradients(program)(*map(jnp.asarray, given)), given)


@pytest.mark.no_gpu
def test_a_program_with_symbolic_scratch_runs(monkeypatch):
    def as_on_a_gpu(op, specs, options):
        return op.plan(specs, options, H100).scratch_bytes

    ours, arrays, check = case("group_norm")
    (batch,) = export.symbolic_shape("samples")
    types = [jax.ShapeDtypeStruct((batch, *a.shape[1:]), a.dtype) for a in arrays[::3]]
    monkeypatch.setattr(custom_call, "_scratch_bytes", as_on_a_gpu)
    exported = export.export(jax.jit(with_gradients(ours)), disabled_checks=ALLOWED)(
        types[0], *arrays[1:3], types[1]
    )
    assert "tensor<?xui8>" in exported.mlir_module()
    check(exported.call(*arrays))


# A name stands for a symbolic size.
ROWS = ("batch", "length")
NEED_SCRATCH = {
    "parameter sums": (
        "row_norm_backward",
        {},
        dict.fromkeys(("x", "dy", "dx"), (*ROWS, 4096))
        | {"weight": (4096,), "rstd": (*ROWS, 1), "dweight": (4096,)},
    ),
    "sums for each sample": (
        "row_norm_backward",
        {},
        dict.fromkeys(("x", "dy", "dx"), (*ROWS, 1024))
        | {"weight": ("batch", 1, 1024), "rstd": (*ROWS, 1), "dweight": ("batch", 1, 1024)},
    ),
    "wide rows": ("row_norm", {}, dict.fromkeys(("x", "y"), ("batch", 1 << 20))),
    "images": (
        "group_norm_backward",
        {"groups": 32, "channel_axis": -1},
        dict.fromkeys(("x", "dy", "dx"), ("batch", 16, 16, 320))
        | dict.fromkeys(("mean", "rstd"), ("batch", 32))
        | dict.fromkeys(("weight", "dweight"), (320,)),
    ),
}


@pytest.mark.no_gpu
@pytest.mark.parametrize("device", [H100, plans.DEVICES[75]], ids=["H100", "T4"])
@pytest.mark.parametrize("call", NEED_SCRATCH)
def test_symbolic_scratch_holds_the_usual_plan_at_every_size(device, call):
    name, fields, shapes = NEED_SCRATCH[call]
    op, options = OPS[name], OPS[name].options_type(**fields)

    def specs_at(*lengths):
        sizes = dict(zip(ROWS, lengths, strict=True))
        at = {key: tuple(sizes.get(n, n) for n in shape) for key, shape in shapes.items()}
        return {key: Spec(shape, dense_strides(shape), "float32") for key, shape in at.items()}

    def needed(op, specs, options):
        return op.plan(specs, options, device).scratch_bytes

    def scratch_for(sized):
        return jnp.asarray(scratch_for_any_size(needed, op, specs_at(*sized.shape[:2]), options))

    sized = jax.ShapeDtypeStruct((*export.symbolic_shape(",".join(ROWS)), 0), np.float32)
    held = export.export(jax.jit(scratch_for))(sized).call
    needs = []
    for lengths in np.exp(np.random.default_rng(0).uniform(0, 7, (12, 2))).astype(int).tolist():
        specs = specs_at(*lengths)
        needs.append(needed(op, specs, options))
        assert needs[-1] <= int(held(np.zeros((*lengths, 0), np.float32))), lengths
    assert any(needs)


@pytest.mark.no_gpu
def test_a_symbolic_width_is_for_the_cpu_alone(monkeypatch):
    ours, arrays, check = case("geglu")
    (half,) = export.symbolic_shape("half")
    packed = jax.ShapeDtypeStruct((6, 2 * half), np.float32)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(ValueError, match="may have symbolic sizes"):
        reloaded(ours, packed)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        check(reloaded(with_gradients(ours), packed)(*arrays))


def sharded(name, kind):
    ours, arrays, check = case(name)
    mesh = mesh_of(kind)
    specs = tuple(P() if key in ("weight", "bias") else P("data") for key in CASES[name][0])
    placed = [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)]
    return ours, check, mesh, specs, placed


@pytest.mark.no_gpu
@pytest.mark.parametrize("name", ["add_layer_norm", "group_norm", "swiglu"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["shard_map", "explicit"])
def test_explicit_axes_and_shard_map_export_with_no_gather(name, kind):
    ours, check, mesh, specs, placed = sharded(name, kind)
    with jax.set_mesh(mesh):
        if kind == AxisType.Auto:
            ours = jax.shard_map(ours, in_specs=specs, out_specs=P("data"))
        ours = jax.jit(ours, out_shardings=NamedSharding(mesh, P("data")))
        program = with_gradients(reloaded(ours, *placed, vjp_order=1))
        compiled = jax.jit(program).lower(*placed).compile()
        check(compiled(*placed))
    assert "all-gather" not in compiled.as_text()


@pytest.mark.no_gpu
@pytest.mark.parametrize("name", ["add_layer_norm", "group_norm", "swiglu"])
def test_automatic_axes_export_with_a_gather_and_no_vjp(name):
    ours, check, mesh, _, placed = sharded(name, AxisType.Auto)
    step = jax.jit(with_gradients(ours))
    with jax.set_mesh(mesh):
        compiled = jax.jit(reloaded(step, *placed)).lower(*placed).compile()
        check(compiled(*placed))
        assert "all-gather" in compiled.as_text()
        assert "all-gather" not in step.lower(*placed).compile().as_text()
        with pytest.raises(ValueError, match="AbstractMesh cannot be used"):
            reloaded(ours, *placed, vjp_order=1)
