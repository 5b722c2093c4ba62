"""Formulas that hold products, under torch's and JAX's transforms."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from checks import as_double, assert_close, normal
from jax_calls import ALLOWED
from torch.nn import functional

import normcupy as nc
from normcupy._ops import LINEAR

SHAPES = [(16,), (12, 16), (12, 16), (12,)]


@nc.fuse
def mlp_in(x, gain, gate, up, bias):
    h = nc.rms_norm(x, gain)
    return nc.swiglu(nc.linear(h, gate, bias), nc.linear(h, up))


def plain(x, gain, gate, up, bias):
    h = functional.rms_norm(x, (16,), gain, 1e-6)
    return functional.silu(functional.linear(h, gate, bias)) * functional.linear(h, up)


def arrays_of(*leading):
    return [normal(shape, seed=seed) for seed, shape in enumerate([(*leading, 16), *SHAPES])]


def expected_of(arrays):
    doubles = [as_double(each).requires_grad_() for each in arrays]
    y = plain(*doubles)
    return y, *torch.autograd.grad(y.sum(), doubles)


def assert_all_close(found, expected):
    for ours, exact in zip(found, expected, strict=True):
        assert_close(ours if isinstance(ours, torch.Tensor) else np.asarray(ours), exact, steps=3)


@pytest.fixture
def one_kernel(monkeypatch):
    """Gives a list that grows whenever a call is checked for the one kernel."""
    calls, results = [], LINEAR.results
    monkeypatch.setattr(LINEAR, "results", lambda *given: calls.append(1) or results(*given))
    return calls


@pytest.fixture
def lone_device(monkeypatch, on_device):
    monkeypatch.setattr(jax, "device_count", lambda: 1)


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
@pytest.mark.parametrize("rows", [3, 10])
def test_torch_runs_and_differentiates_it(device, backend, rows, one_kernel):
    torch.compiler.reset()
    arrays = arrays_of(rows)
    tensors = [torch.tensor(each, device=device, requires_grad=True) for each in arrays]
    call = torch.compile(mlp_in, backend=backend, fullgraph=True) if backend else mlp_in
    y = call(*tensors)
    assert_all_close([y, *torch.autograd.grad(y.sum(), tensors)], expected_of(arrays))
    assert not one_kernel
    with torch.no_grad():
        y = call(*tensors)
    assert_all_close([y], expected_of(arrays)[:1])
    assert bool(one_kernel) == (rows == 3)


def test_torchs_transforms_and_autocast(device):
    arrays = arrays_of(2, 3)
    x, *rest = [torch.tensor(each, device=device) for each in arrays]
    exact, *doubles = map(as_double, arrays)
    expected = torch.func.jvp(lambda x: plain(x, *doubles), (exact,), (exact.sin(),))
    assert_all_close(torch.func.jvp(lambda x: mlp_in(x, *rest), (x,), (x.sin(),)), expected)
    assert_all_close([torch.vmap(lambda x: mlp_in(x, *rest))(x)], expected[:1])
    with torch.autocast(device, torch.bfloat16):
        y = nc.linear(x.repeat(4, 1, 1), rest[1])
    assert_all_close([y], [exact.repeat(4, 1, 1) @ doubles[1].T])


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_an_exported_torch_program_holds_the_stages_and_can_be_trained(device, is_dynamic):
    class Model(torch.nn.Module):
        def forward(self, x, gain, gate, up, bias):
            return mlp_in(x, gain, gate, up, bias)

    tensors = tuple(torch.tensor(each, device=device) for each in arrays_of(3))
    shapes = [{0: torch.export.Dim("rows")}, *[None] * 4] if is_dynamic else None
    program = torch.export.export(Model(), tensors, dynamic_shapes=shapes).run_decompositions({})
    assert "normcupy.linear" not in program.graph_module.code
    torch.export.save(program, file := io.BytesIO())
    arrays = arrays_of(20 if is_dynamic else 3)
    tensors = [torch.tensor(each, device=device, requires_grad=True) for each in arrays]
    y = torch.export.load(io.BytesIO(file.getvalue())).module()(*tensors)
    assert_all_close([y, *torch.autograd.grad(y.sum(), tensors)], expected_of(arrays))


@pytest.mark.parametrize("rows", [4, 10])
def test_jax_runs_differentiates_and_maps_it(lone_device, rows, one_kernel):
    arrays = arrays_of(rows)
    given, (y, *gradients) = [*map(jnp.asarray, arrays)], expected_of(arrays)
    jitted = jax.jit(lambda *all: mlp_in(*all))
    assert_all_close([mlp_in(*given), jitted(*given)], [y, y])
    assert bool(one_kernel) == (rows == 4)
    assert_all_close(jax.grad(lambda all: jitted(*all).sum())(given), gradients)
    assert_all_close([jax.vmap(jitted, (0, *[None] * 4))(*given)], [y])
    by_row = jax.vmap(jax.grad(lambda *all: mlp_in(*all).sum()), (0, *[None] * 4))
    assert_all_close([by_row(*given)], gradients[:1])


def test_an_exported_jax_program_holds_the_stages(lone_device):
    arrays = arrays_of(2)
    jitted = jax.jit(lambda *all: mlp_in(*all))
    exported = jax.export.export(jitted, disabled_checks=ALLOWED)(*map(jnp.asarray, arrays))
    assert '"linear ' not in exported.mlir_module()
    assert '"fused ' in exported.mlir_module()
    assert_all_close([exported.call(*arrays)], expected_of(arrays)[:1])


def test_jax_gathers_no_sharded_weight():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("model",))
    cuts = [(), (), ("model",), ("model",), ("model",)]
    arrays = arrays_of(2)
    given = [
        jax.device_put(each, jax.NamedSharding(mesh, jax.P(*cut)))
        for each, cut in zip(arrays, cuts, strict=True)
    ]
    compiled = jax.jit(lambda *all: mlp_in(*all)).lower(*given).compile()
    if jax.device_count() > 1:
        assert "all-gather" not in compiled.as_text()
    assert_all_close([compiled(*given)], expected_of(arrays)[:1])


@pytest.mark.parametrize("rows", [2, 10])
def test_a_weight_may_be_another_frameworks(rows):
    x, weight = normal((rows, 16)), normal((4, 16))
    y = nc.linear(torch.tensor(x), weight)
    assert_close(y, as_double(x) @ as_double(weight).T)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jnp.asarray])
def test_a_sum_of_integers_that_meets_a_product_is_exact(convert):
    x, weight, counts = normal((4, 16)), normal((5, 16)), np.full((4, 2001), 30001, "int32")
    counts[:, 0] += np.arange(4, dtype="int32")
    call = nc.fuse(lambda x, w, n: nc.linear(x, w) * (n.sum(-1, keepdims=True) - 2001 * 30001))
    y = np.asarray(call(*map(convert, (x, weight, counts))), "float32")
    assert_close(y, as_double(x) @ as_double(weight).T * torch.arange(4)[:, None])


@nc.fuse
def signed(x, weight):
    y = nc.linear(x, weight)
    return y > 0, y, -y


@pytest.mark.parametrize("rows", [2, 12])
def test_a_compiled_call_refuses_outs_that_overlap(rows):
    x, weight, out = torch.ones(rows, 16), torch.ones(8, 16), torch.zeros(rows, 8)
    compiled = torch.compile(lambda a, b: signed(x, weight, out=(None, a, b)), backend="aot_eager")
    compiled(first := out.clone(), second := out.clone())
    assert (first == 16).all() and (second == -16).all()
    with pytest.raises((ValueError, RuntimeError), match="overlaps"):
        compiled(out, out)
    assert not out.any()


@pytest.mark.parametrize("learns", [False, True])
def test_no_out_is_written_if_a_later_one_is_refused(learns):
    x, weight = torch.ones(12, 16, requires_grad=learns), torch.ones(8, 16)
    signs, out = torch.zeros(12, 8).bool(), torch.zeros(12, 8, device="cpu" if learns else "meta")
    with pytest.raises((ValueError, TypeError, RuntimeError), match="out" if learns else "meta"):
        signed(x, weight, out=(signs, out, None))
    assert not signs.any()


@pytest.mark.parametrize("convert", [torch.tensor, jnp.asarray])
def test_products_that_would_overflow_without_their_biases(convert):
    gated = nc.fuse(lambda x, a, b, c, d: nc.linear(x, a, b) - nc.linear(x, c, d) * 0.5)
    weight, bias = np.full((3, 2), 40_000, "float16"), np.full(3, -60_000, "float16")
    y = gated(*map(convert, (np.ones((9, 2), "float16"), weight, bias, weight, bias + 20_000)))
    assert y.tolist() == [[80_000 - 60_000 - (80_000 - 40_000) / 2] * 3] * 9


def test_explain_takes_an_out_of_a_formula_in_stages():
    x, weight, out = (np.zeros(shape, "float32") for shape in ((12, 16), (8, 16), (12, 8)))
    assert "matrix product" in str(nc.explain(signed, x, weight, out=(None, out, None)))
