"""Exported ONNX models hold only standard ops, and onnxruntime gives the oracle's results."""

import io

import numpy as np
import onnx
import onnxruntime
import oracle
import pytest
import torch
from cases import CASES
from checks import assert_close
from torch import nn

import normcupy as nc
import normcupy.torch as nct

pytestmark = [pytest.mark.no_gpu, pytest.mark.filterwarnings("ignore")]

CALLS = [
    *((name, *call) for name, call in CASES.items()),
    ("rms_norm", {"x": (6, 8), "weight": (8,), "bias": (8,)}, {"eps": 0.1}),
    ("rms_norm", {"x": (6, 4, 8), "gate": (6, 4, 8)}, {"gate_position": "before", "axis": (1, 2)}),
    ("layer_norm", {"x": (6, 4, 3, 2), "bias": (4, 1, 2)}, {"axis": (1, 3)}),
    ("layer_norm", {"x": (6, 8), "bias": (8,)}, {}),
    ("group_norm", {"x": (6, 4)}, {"num_groups": 1, "activation": "gelu"}),
    (
        "group_norm",
        {"x": (6, 3, 4), "weight": (6, 4), "bias": (4,)},
        {"num_groups": 2, "channel_axis": -1, "activation": "relu"},
    ),
    ("swiglu", {"x": (6, 8)}, {"packing": "up_gate", "alpha": 1.7, "up_offset": 1.0}),
    ("geglu", {"x": (6, 8)}, {"approximate": "none"}),
    ("reglu", {"x": (6, 8)}, {}),
]


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return self.function(*tensors)


def to_onnx(function, tensors, dynamo=True, **options):
    """Every axis of length 6 is the batch, which is dynamic."""
    model, names = Model(function).eval(), [f"input_{i}" for i in range(len(tensors))]
    batched = [tensor.shape[:1] == (6,) for tensor in tensors]
    if dynamo:
        shapes = [{0: torch.export.Dim.DYNAMIC} if each else None for each in batched]
        options |= {"dynamic_shapes": (shapes,), "verbose": False}
        return torch.onnx.export(model, (tensors,), **options).model_proto
    axes = {name: {0: "batch"} for name, each in zip(names, batched, strict=True) if each}
    file = io.BytesIO()
    torch.onnx.export(model, (tensors,), file, dynamo=False, input_names=names, dynamic_axes=axes)
    return onnx.load_from_string(file.getvalue())


def run(model, tensors):
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    inputs = zip(session.get_inputs(), tensors, strict=True)
    return session.run(None, {each.name: tensor.numpy() for each, tensor in inputs})


def draw(shapes, batch, dtype=torch.float32):
    generator = torch.Generator().manual_seed(batch)
    sizes = [[batch if size == 6 else size for size in shape] for shape in shapes]
    return [torch.randn(shape, generator=generator).to(dtype) for shape in sizes]


@pytest.mark.parametrize("dynamo", [True, False])
def test_every_op_and_option_with_a_dynamic_batch(dynamo):
    def each_call(evaluate, tensors):
        tensors = iter(tensors)
        return [evaluate(name, {k: next(tensors) for k in keys}, o) for name, keys, o in CALLS]

    def ours(name, arrays, options):
        result = getattr(nc, name)(**arrays, **options)
        return result[0] + result[1] if "residual" in arrays else result

    shapes = [shape for _, each, _ in CALLS for shape in each.values()]
    model = to_onnx(lambda *tensors: each_call(ours, tensors), draw(shapes, 6), dynamo)
    for batch in (1, 5):
        tensors = draw(shapes, batch)
        expected = each_call(oracle.one_result, [tensor.double() for tensor in tensors])
        for call, found, right in zip(CALLS, run(model, tensors), expected, strict=True):
            assert_close(found, right, what=str(call))


@pytest.mark.parametrize("exported_first", [False, True])
def test_modules_become_onnxs_own_norms(exported_first):
    def layers(each):
        return nn.Sequential(each.GroupNorm(2, 4), each.RMSNorm(8, 1e-3), each.LayerNorm(8)).eval()

    ours, theirs = layers(nct).append(nct.SwiGLU()), layers(nn).double()
    for parameter in ours.parameters():
        nn.init.normal_(parameter)
    theirs.load_state_dict(ours.state_dict())
    (x,) = draw([(6, 4, 8)], 6)
    source = torch.export.export(ours, (x,)) if exported_first else ours
    model = torch.onnx.export(source, (x,), opset_version=23, verbose=False).model_proto
    norms = [node.op_type for node in model.graph.node if node.op_type.endswith("Normalization")]
    assert norms == ["LayerNormalization", "RMSNormalization", "LayerNormalization"]
    assert_close(run(model, [x])[0], oracle.gated(theirs(x.double()), activation="silu")[0])


def test_float16_is_normalised_in_float32_and_out_is_written():
    def block(x, residual, weight):
        x, residual = x.clone(), residual.clone()
        nc.add_rms_norm(x, residual, weight, out=x, residual_out=residual)
        return x, residual, nc.rms_norm(residual, weight, rounding="stepwise", dtype=torch.float32)

    x, residual, weight = draw([(6, 8), (6, 8), (8,)], 6, torch.float16)
    tensors = [x * 300, residual, weight]  # whose squares overflow float16
    y, total, wide = run(to_onnx(block, tensors), tensors)
    assert (y.dtype, total.dtype, wide.dtype) == (np.float16, np.float16, np.float32)
    assert_close(total, tensors[0].double() + residual.double())
    normalized = oracle.row_norm(torch.tensor(total).double(), centered=False, eps=1e-6)[0]
    assert_close(y, normalized * weight.double())
    assert_close(wide, normalized.half().double() * weight.double())


def test_fp8():
    def quantized(x):
        given = (
            nc.FP8(),
            nc.FP8(block=4),
            nc.FP8(scale=0.002),
            nc.FP8(scale=x[:, :2].abs(), block=4),
        )
        pairs = [nc.rms_norm(x, quantize=each) for each in given]
        return [each for values, scale in pairs for each in (values.float(), scale * 1)]

    (x,) = draw([(6, 8)], 5)
    found = run(to_onnx(quantized, draw([(6, 8)], 6)), [x])
    y = oracle.row_norm(x.double(), centered=False, eps=1e-6)[0]
    peaks = [y.abs().view(5, blocks, -1).amax(-1) / 448 for blocks in (1, 2)]
    scales = [*peaks, torch.tensor(0.002).double(), x[:, :2].abs().double()]
    for values, scale, right in zip(found[::2], found[1::2], scales, strict=True):
        assert_close(scale, right)
        spread = right.repeat_interleave(8 // right.shape[1], 1) if right.ndim else right
        expected = (y / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        assert values.tolist() == expected.tolist()
