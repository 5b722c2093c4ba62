"""Fused functions under torch's and JAX's transforms, against the float64 oracle."""

import functools
import io
import subprocess
import sys

import formulas
import jax
import pytest
import torch
from checks import F32, as_double, normal
from formulas import ORACLE, ours
from fused_modes import (
    assert_all_near,
    first_order,
    forward_mode,
    hessian,
    in_every_jax_mode,
    jax_first_order,
    loss_of,
    mapped,
    penalty,
)
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import normcupy as nc


def small_result(m, x, weight):
    return m.layer_norm(x * weight, axis=-2), m.tanh(weight) + m.softplus(weight)


CASES = {
    "sandwich": (formulas.sandwich, [(4, 6, 8), (4, 6, 8), (8,), (8,)]),
    "modulated": (formulas.gated_residual, [(4, 6, 8), (4, 6, 8), *[(4, 1, 8)] * 3]),
    "add + norm": (formulas.add_norm, [(8,), (4, 6, 8), (4, 6, 8), (6, 1)]),
    "softmax": (formulas.softmax, [(4, 6, 8), (6, 1)]),
    "math": (formulas.every_function, [(4, 6, 8), (8,)]),
    "further math": (formulas.further_functions, [(4, 6, 8), (8,)]),
    "attention": (formulas.attention_weights, [(4, 6, 8), (6, 8)]),
    "small result": (small_result, [(4, 6, 8), (6, 1)]),
}
EACH = pytest.mark.parametrize("name", CASES)


def arrays_for(name, shapes=None):
    return [normal(s, scale=0.7, seed=k) for k, s in enumerate(shapes or CASES[name][1])]


def oracle_of(name):
    return functools.partial(CASES[name][0], ORACLE)


def check_torch(mode, function, name, device, shapes=None):
    arrays = arrays_for(name, shapes)
    found = mode(function, [torch.from_numpy(each).to(device) for each in arrays])
    assert_all_near(found, mode(oracle_of(name), [as_double(each) for each in arrays]))


@EACH
@pytest.mark.parametrize("mode", [first_order, mapped, forward_mode, penalty, hessian])
def test_torch(device, name, mode):
    check_torch(mode, ours(CASES[name][0]), name, device)


def test_torch_compile_with_two_formulas_a_float_and_new_sizes(device):
    def model(x, residual, w1, w2):
        y, total = block(x, residual, w1, w2, eps=1e-6)
        return nc.math.clip(y, -99.0, 99.0), total

    block = ours(formulas.sandwich)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for rows in (4, 5, 7):
        check_torch(first_order, compiled, "sandwich", device, [(rows, 8)] * 2 + [(8,)] * 2)


def test_dynamo_tells_fused_functions_apart(device):
    torch.compiler.reset()
    x = torch.ones(2, 4, device=device)
    for factor in (2, 3):
        scaled = nc.fuse(lambda x, by, factor=factor: x * by * factor)
        compiled = torch.compile(scaled, backend="aot_eager", fullgraph=True)
        for by in (0.5, 4.0, 8.0):
            assert (compiled(x, by) == by * factor).all()
    assert (compiled(x, 1.0, out=x) == 3).all()
    assert (x == 3).all()


@pytest.mark.no_gpu
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_needs_no_python_function(strict, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, residual, w1, w2):
            return block(x, residual, w1, w2)

    block, rows = ours(formulas.sandwich), {0: torch.export.Dim("rows")}
    tensors = tuple(map(torch.from_numpy, arrays_for("sandwich")))
    program = torch.export.export(
        Model(), tensors, dynamic_shapes=(rows, rows, None, None), strict=strict
    )
    torch.export.save(program, stored := io.BytesIO())
    stored.seek(0)
    loaded = torch.export.load(stored).module()
    check_torch(first_order, loaded, "sandwich", "cpu", [(3, 6, 8)] * 2 + [(8,)] * 2)
    if not strict:
        (tmp_path / "model.pt2").write_bytes(stored.getvalue())
        script = (
            "import sys, torch, normcupy.torch; program = torch.export.load(sys.argv[1]);"
            "torch.save(program.module()(*program.example_inputs[0]), sys.argv[2])"
        )
        files = [tmp_path / "model.pt2", tmp_path / "results.pt"]
        subprocess.run([sys.executable, "-c", script, *files], check=True)
        wanted = formulas.expected(formulas.sandwich, arrays_for("sandwich"))
        assert_all_near(torch.load(tmp_path / "results.pt"), wanted)


@pytest.mark.no_gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["modulated", "math", "further math", "small result"])
def test_onnx(name):
    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    onnxruntime = pytest.importorskip("onnxruntime")
    function, arrays = ours(CASES[name][0]), arrays_for(name)
    program = torch.onnx.export(Model().eval(), tuple(map(torch.from_numpy, arrays)), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    found = session.run(None, {each.name: arrays[k] for k, each in enumerate(session.get_inputs())})
    assert_all_near(found, formulas.expected(CASES[name][0], arrays))


def test_higher_derivatives_with_numbers_and_a_stopped_gradient(device):
    def formula(m, x, y, scale=1.0):
        stopped = m.rms_norm(m.stop_gradient(y)) * x
        return (m.where(scale > 2, x * x.sum(-1, keepdims=True), y > 0) / (scale - 1) + stopped,)

    def second(function, tensors):
        x, y = (each.detach().requires_grad_() for each in tensors)
        (dx,) = torch.autograd.grad(loss_of(function)(x, y), x, create_graph=True)
        return *forward_mode(function, tensors), *torch.autograd.grad(dx.tanh().sum() / 8, x)

    tensors = [torch.from_numpy(each) / 2 for each in arrays_for(None, [(3, 8), (8,)])]
    for scale in (3.0, -1.0):
        found = second(
            functools.partial(ours(formula), scale=scale), [t.to(device) for t in tensors]
        )
        oracle = functools.partial(formula, ORACLE, scale=scale)
        assert_all_near(found, second(oracle, [each.double() for each in tensors]))


def test_torch_saves_only_inputs_and_statistics(device):
    tensors = [torch.from_numpy(a).to(device).requires_grad_() for a in arrays_for("sandwich")]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ours(formulas.sandwich)(*tensors)
    inputs = {each.data_ptr() for each in tensors}
    assert [each.shape for each in saved if each.data_ptr() not in inputs] == [(4, 6, 2)]


def test_torch_masks_and_packed_gates(device):
    x, mask = torch.from_numpy(normal((3, 8))), torch.arange(4) % 2 == 0

    def formula(m, mask, x):
        return (m.where(mask, m.swiglu(x * 2), 0.0),)

    found = first_order(functools.partial(ours(formula), mask.to(device)), [x.to(device)])
    assert_all_near(found, first_order(functools.partial(formula, ORACLE, mask), [x.double()]))


@pytest.mark.no_gpu
def test_a_float_that_jit_has_traced_sets_no_dtype():
    y = jax.jit(nc.math.maximum)(0.5, jax.numpy.array([0, 1], "bfloat16"))
    assert (y.dtype, y.tolist()) == ("bfloat16", [0.5, 1])


@EACH
def test_jax(device, name):
    arrays = arrays_for(name)
    given = jax.device_put(arrays, jax.devices(device)[0])
    for mode, found in in_every_jax_mode(ours(CASES[name][0]), given).items():
        assert_all_near(found, mode(oracle_of(name), [as_double(each) for each in arrays]))


@pytest.mark.no_gpu
@EACH
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_jax_sharding(name, kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))
    arrays = arrays_for(name)
    placed = [
        jax.device_put(a, NamedSharding(mesh, P("data") if len(a) == 4 else P())) for a in arrays
    ]
    with jax.set_mesh(mesh):
        function = jax.jit(jax_first_order(ours(CASES[name][0])))
        found = function(*placed)
        if name not in ("small result", "attention"):
            assert "all-gather" not in function.lower(*placed).compile().as_text()
    assert_all_near(found, first_order(oracle_of(name), [as_double(each) for each in arrays]))


def test_jax_export_with_a_symbolic_batch(device):
    (batch,) = export.symbolic_shape("batch")
    shapes = [(batch, 6, 8)] * 2 + [(8,)] * 2
    exporter = export.export(
        jax.jit(ours(formulas.sandwich)),
        disabled_checks=[export.DisabledSafetyCheck.custom_call("normcupy")],
        platforms=[device],
    )
    stored = exporter(*(jax.ShapeDtypeStruct(shape, F32) for shape in shapes)).serialize(1)
    arrays = arrays_for("sandwich")
    with jax.default_device(jax.devices(device)[0]):
        found = jax_first_order(export.deserialize(stored).call)(*map(jax.numpy.asarray, arrays))
    assert_all_near(found, first_order(oracle_of("sandwich"), [as_double(each) for each in arrays]))
