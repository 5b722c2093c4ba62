"""What format 1 stored still opens, and still means the same. See stored/README.md."""

import gzip
import io
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
from checks import as_double, assert_close, normal, same_bits
from torch.export.passes import move_to_device_pass

import normcupy as nc
import normcupy.jax
import normcupy.torch
from tests.stored.format1 import contents
from tests.stored.format1.contents import BATCH, DIFFERENTIABLE, QUANTIZED, Call, N

FILES = Path(contents.__file__).parent
UNMAPPED = {label: call for label, call in DIFFERENTIABLE.items() if not call.mapped}
tree_map = jax.tree.map


def arrays_for(call, batch=BATCH):
    arrays = {}
    for seed, (name, shape) in enumerate(call.shapes.items()):
        sizes = [batch if size is N else size for size in shape]
        arrays[name] = normal(sizes, call.dtypes.get(name, "float32"), seed=seed)
    if "scale" in arrays:
        arrays["scale"] = np.abs(arrays["scale"]) / 8 + 0.125
    return arrays


def inputs_for(calls, batch=BATCH):
    return {label: arrays_for(call, batch) for label, call in calls.items()}


def cotangents_for(call, arrays):
    results = expected_results(call, tree_map(as_double, arrays))
    dtypes = call.options.get("dtype", arrays["x"].dtype), "float32"
    return [normal(r.shape, dtypes[i], seed=10 + i) for i, r in enumerate(results)]


def expected_results(call, doubles):
    if call.mapped:
        axes = {name: 0 if call.shapes[name][0] is N else None for name in doubles}
        return torch.vmap(lambda d: expected_results(call._replace(mapped=False), d), (axes,))(
            doubles
        )
    others = {name: each for name, each in doubles.items() if name not in ("residual", "scale")}
    totals = [doubles["x"] + doubles["residual"]] if "residual" in doubles else []
    others["x"] = totals[0] if totals else doubles["x"]
    return [oracle.evaluate(call.function, others, call.options)[0], *totals]


def check_results(call, arrays, results):
    if call.fp8 is not None:
        check_quantized(call, arrays, *results)
        return
    assert results[0].dtype == call.options.get("dtype", arrays["x"].dtype)
    stepwise = call.options.get("rounding") == "stepwise"
    expected = expected_results(call, tree_map(as_double, arrays))
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, what=str(call), steps=1 + stepwise)
    if stepwise:  # the bound alone would pass a single rounding too
        n = oracle.row_norm(as_double(arrays["x"]), centered=False, eps=1e-6)[0]
        assert same_bits(results[0], n.numpy().astype(results[0].dtype) * arrays["weight"])


def check_quantized(call, arrays, values, scale):
    (y,) = expected_results(call, tree_map(as_double, arrays))
    assert values.dtype == ("float8_e5m2" if call.fp8.get("format") == "e5m2" else "float8_e4m3fn")
    limits = ml_dtypes.finfo(values.dtype)
    blocks = y.numpy().reshape(len(y), -1, call.fp8.get("block", y.shape[1]))
    found = np.abs(blocks).max(-1) / float(limits.max)
    wanted = np.asarray(arrays.get("scale", call.fp8.get("scale", found)))
    assert scale.shape == wanted.shape
    np.testing.assert_allclose(scale, wanted, rtol=1e-5)
    np.testing.assert_allclose(
        values.astype(float).reshape(blocks.shape),
        blocks / wanted[..., None],
        rtol=float(limits.eps) / 2,
        atol=float(limits.smallest_subnormal) / 2,
    )


def check_gradients(call, arrays, gradients):
    leaves = {name: as_double(array).requires_grad_() for name, array in arrays.items()}
    cotangents = tree_map(as_double, cotangents_for(call, arrays))
    torch.autograd.backward(expected_results(call, leaves), cotangents)
    for name, leaf in leaves.items():
        assert gradients[name].dtype == arrays[name].dtype
        assert_close(gradients[name], leaf.grad, what=f"d{name} of {call}")


def check_all(calls, inputs, results, gradients=None):
    for label, call in calls.items():
        check_results(call, inputs[label], results[label])
        if gradients is not None:
            check_gradients(call, inputs[label], gradients[label])


def to_torch(tree, device="cpu"):
    """Unlike JAX's map, torch's keeps the order of keys, which an exported program checks."""

    def convert(array):
        return as_double(array).to(device, getattr(torch, array.dtype.name))

    return torch.utils._pytree.tree_map(convert, tree)


def to_numpy(tree):
    def convert(tensor):
        return (
            tensor.detach().cpu().float().numpy().astype(str(tensor.dtype).removeprefix("torch."))
        )

    return tree_map(convert, tree)


def load_program(name, device):
    saved = io.BytesIO(gzip.decompress((FILES / f"{name}.pt2.gz").read_bytes()))
    return move_to_device_pass(torch.export.load(saved), device).module()


def load_modules(device):
    return torch.load(FILES / "modules.pt", map_location=device, weights_only=False)


def with_stored_parameters(call):
    names = call.shapes.keys() - {"x"}
    return arrays_for(call) | {name: contents.parameter(name, call.shapes[name]) for name in names}


@pytest.mark.parametrize("batch", [2, 7])
def test_an_exported_program_runs_and_trains(device, batch):
    inputs = inputs_for(UNMAPPED | QUANTIZED, batch)
    tensors = to_torch(inputs, device)
    leaves = tree_map(torch.Tensor.requires_grad_, {label: tensors[label] for label in UNMAPPED})
    results = load_program("forward", device)(tensors)
    for label, call in UNMAPPED.items():
        cotangents = to_torch(cotangents_for(call, inputs[label]), device)
        torch.autograd.backward(results[label], cotangents)
    gradients = to_numpy(tree_map(lambda leaf: leaf.grad, leaves))
    check_all(UNMAPPED, inputs, to_numpy(results), gradients)
    check_all(QUANTIZED, inputs, to_numpy(results))


def training_data():
    inputs = inputs_for(DIFFERENTIABLE)
    return inputs, {k: cotangents_for(call, inputs[k]) for k, call in DIFFERENTIABLE.items()}


def test_an_exported_training_step(device):
    pair = training_data()
    found = load_program("backward", device)(to_torch(pair, device))
    check_all(DIFFERENTIABLE, pair[0], *to_numpy(found))


def check_model(model, device):
    plain = contents.model(torch.nn).double()
    state = plain.state_dict().items()
    plain.load_state_dict({k: as_double(contents.parameter(k, v.shape)) for k, v in state})
    x, dy = normal((2, 5, 4, 4))
    ours, theirs = to_torch(x, device).requires_grad_(), as_double(x).requires_grad_()
    y, expected = model(ours), plain(theirs)
    y.backward(to_torch(dy, device))
    expected.backward(as_double(dy))
    assert_close(to_numpy(y), expected)
    assert_close(to_numpy(ours.grad), theirs.grad)
    for name, parameter in plain.named_parameters():
        assert_close(to_numpy(model.get_parameter(name).grad), parameter.grad, what=name)
    model.zero_grad()


def test_an_exported_patched_model(device):
    model = load_program("patched", device)
    assert model.code.count("torch.ops.normcupy.") == 3
    check_model(model, device)


def test_a_pickled_patched_model_runs_and_can_be_patched_again(device):
    model = load_modules(device)["model"]
    check_model(model, device)
    assert list(nc.torch.patch(model, blocks=False).replaced) == ["0", "1", "2", "3"]
    check_model(model, device)


@pytest.mark.no_gpu
def test_a_pickled_report():
    report = load_modules("cpu")["report"]
    assert isinstance(report, nc.torch.PatchReport)
    assert report.replaced == {"0": "group_norm", "1": "layer_norm", "2": "rms_norm"}
    assert report.left == {"3": "no norm of ours gives its results"}
    assert "0 (GroupNorm): group_norm" in repr(report)


@pytest.mark.parametrize("name", contents.MODULES)
def test_a_pickled_module(device, name):
    module, call = load_modules(device)[name], contents.MODULES[name][2]
    assert type(module) is getattr(nc.torch, name)
    assert repr(module).startswith(name)
    arrays = with_stored_parameters(call)
    x = to_torch(arrays["x"], device).requires_grad_()
    y = module(x)
    y.backward(*to_torch(cotangents_for(call, arrays), device))
    check_results(call, arrays, to_numpy([y]))
    leaves = dict(module.named_parameters(), x=x)
    check_gradients(call, arrays, to_numpy({key: leaf.grad for key, leaf in leaves.items()}))


def load_layers():
    return pickle.loads((FILES / "layers.pickle").read_bytes())


@pytest.mark.parametrize("name", contents.LAYERS)
def test_a_pickled_layer(real_backend, name):
    layer, call = load_layers()[name], contents.LAYERS[name][2]
    assert type(layer) is getattr(nc.nn, name)
    arrays = with_stored_parameters(call)
    check_results(call, arrays, [real_backend.get(layer(real_backend.put(arrays["x"])))])
    found = layer.backward(real_backend.put(*cotangents_for(call, arrays)))
    gradients = dict(zip(("x", "weight", "bias"), found, strict=True))
    check_gradients(call, arrays, tree_map(real_backend.get, gradients))


@pytest.mark.no_gpu
def test_new_pickles_of_fp8_name_the_same_module_as_format_1():
    assert b"cnormcupy._fp8\nFP8\n" in pickle.dumps(nc.FP8(), protocol=2)


@pytest.mark.no_gpu
def test_pickled_gradients_and_fp8():
    stored = load_layers()
    weight, bias = (contents.parameter(name, (4,)) for name in ("weight", "bias"))
    gradients = stored["Gradients"]
    assert type(gradients) is nc.nn.Gradients
    assert same_bits(gradients.input_grad, weight)
    assert same_bits(gradients.weight_grad, bias)
    assert gradients.bias_grad is None

    meanings = {"format": "e5m2", "block": 8}, {"scale": 0.25}, {"scale": weight[:, None]}
    for fp8, meaning in zip(stored["FP8"], meanings, strict=True):
        assert type(fp8) is nc.FP8
        call = Call("rms_norm", {"x": (4, 16)}, fp8=meaning)
        arrays = arrays_for(call)
        check_results(call, arrays, nc.rms_norm(**arrays, quantize=fp8))


def test_serialised_jax_programs(device):
    trainable, quantized = (
        jax.export.deserialize(bytearray((FILES / f"{name}.jax").read_bytes()))
        for name in ("trainable", "quantized")
    )
    (inputs, cotangents), others = training_data(), inputs_for(QUANTIZED)
    with jax.default_device(jax.devices(device)[0]):
        results, pullback = jax.vjp(trainable.call, inputs)
        found = results, *pullback(cotangents), quantized.call(others)
    assert all(array.devices() == {jax.devices(device)[0]} for array in jax.tree.leaves(found))
    results, gradients, pairs = tree_map(np.asarray, found)
    check_all(DIFFERENTIABLE, inputs, results, gradients)
    check_all(QUANTIZED, others, pairs)


def in_a_fresh_process(code, given):
    """The code's `found`. Of normcupy it has only what it imports itself."""
    script = (
        "import pathlib, pickle, sys\n"
        "files, given = pickle.load(sys.stdin.buffer)\n"
        f"{code}\n"
        "pickle.dump(found, sys.stdout.buffer)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps((FILES, given)),
        stdout=subprocess.PIPE,
        cwd=Path(nc.__file__).parents[1],
        check=True,
    )
    return pickle.loads(done.stdout)


@pytest.mark.no_gpu
def test_an_exported_program_needs_only_normcupy_torch():
    code = """import gzip, io, torch, normcupy.torch
saved = io.BytesIO(gzip.decompress((files / "backward.pt2.gz").read_bytes()))
found = torch.export.load(saved).module()(given)"""
    pair = training_data()
    check_all(DIFFERENTIABLE, pair[0], *to_numpy(in_a_fresh_process(code, to_torch(pair))))


@pytest.mark.no_gpu
def test_a_jax_program_needs_only_normcupy_jax():
    code = """import jax, normcupy.jax
program = jax.export.deserialize(bytearray((files / "trainable.jax").read_bytes()))
results, pullback = jax.vjp(program.call, given[0])
found = jax.device_get((results, *pullback(given[1])))"""
    pair = training_data()
    check_all(DIFFERENTIABLE, pair[0], *in_a_fresh_process(code, pair))


@pytest.mark.no_gpu
def test_pickles_need_no_import():
    code = """import torch
layer = pickle.loads((files / "layers.pickle").read_bytes())["LayerNorm"]
module = torch.load(files / "modules.pt", weights_only=False)["LayerNorm"]
found = layer(given), module(torch.tensor(given)).detach().numpy()"""
    call = contents.MODULES["LayerNorm"][2]
    arrays = with_stored_parameters(call)
    for y in in_a_fresh_process(code, arrays["x"]):
        check_results(call, arrays, [y])
