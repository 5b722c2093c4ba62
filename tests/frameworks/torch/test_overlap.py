"""A traced program refuses outputs that overlap in any of its calls, as an eager call does."""

import gzip
import io
from pathlib import Path

import pytest
import torch
from torch.export.passes import move_to_device_pass
from torch.nn import functional
from torch_calls import assert_same

import normcupy as nc
import normcupy.torch
from normcupy.compat import flashinfer


def add_norm(x, residual, out, residual_out):
    nc.add_rms_norm(x, residual, eps=0, out=out, residual_out=residual_out)


class AddNorm(torch.nn.Module):
    def forward(self, x, residual, out, residual_out):
        add_norm(x, residual, out, residual_out)
        return out + 0


def traced(way, example):
    torch.compiler.reset()
    if way == "stored":
        stored = Path(__file__).parents[2] / "stored/overlap_check/outs.pt2.gz"
        program = torch.export.load(io.BytesIO(gzip.decompress(stored.read_bytes())))
        return move_to_device_pass(program, example[0].device).module()
    if way in ("export", "decomposed"):
        program = torch.export.export(AddNorm(), tuple(example))
        return (program if way == "export" else program.run_decompositions()).module()
    return torch.compile(add_norm, backend=way, fullgraph=True)


@pytest.mark.parametrize(
    "way", ["aot_eager", "inductor", "normcupy", "export", "decomposed", "stored"]
)
def test_outputs_that_overlap_only_in_a_later_call(device, way):
    def rows(*starts):
        return [buffer[start : start + 3] for start in starts]

    buffer = torch.randn(12, 8, device=device)
    apart = [each.clone() for each in rows(0, 3, 6, 9)]
    program, before = traced(way, apart), buffer.clone()
    program(*apart)
    for starts, message in [
        ((0, 3, 6, 7), "residual_out overlaps out"),
        ((0, 3, 6, 6), "residual_out overlaps out"),
        ((0, 9, 1, 6), "out overlaps x"),
    ]:
        with pytest.raises(ValueError, match=message):
            program(*rows(*starts))
        assert torch.equal(buffer, before)
    total = before[:3].double() + before[3:6]
    for starts in ((0, 3, 6, 9), (0, 3, 0, 3)):  # side by side, and in place
        program(*rows(*starts))
        assert_same(rows(*starts)[2], functional.rms_norm(total, [8], eps=0))
        assert_same(rows(*starts)[3], total)


def test_views_of_inputs_are_checked(device):
    def into_halves(x, first, second):
        add_norm(x, x, first[1:], second.T)

    torch.compiler.reset()
    compiled = torch.compile(into_halves, backend="aot_eager", fullgraph=True)
    x, buffer = torch.ones(3, 8, device=device), torch.zeros(32, device=device)
    compiled(x, buffer.view(4, 8), torch.zeros(8, 3, device=device))
    with pytest.raises(ValueError, match="residual_out overlaps out"):
        compiled(x, buffer.view(4, 8), buffer[:24].view(8, 3))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_output_that_an_earlier_call_wrote_is_checked(device, backend):
    def twice(x, out, residual_out):
        nc.rms_norm(x, out=out)
        add_norm(x, x, out, residual_out)

    torch.compiler.reset()
    compiled = torch.compile(twice, backend=backend, fullgraph=True)
    x, buffer = torch.ones(3, 8, device=device), torch.zeros(4, 8, device=device)
    compiled(x, buffer[:3].clone(), total := buffer[1:].clone())
    assert_same(total, torch.full((3, 8), 2.0))
    with pytest.raises(ValueError, match="residual_out overlaps out"):
        compiled(x, buffer[:3], buffer[1:])


class WrittenBefore(torch.nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write

    def forward(self, x, out, residual_out):
        self.write(x, out)
        add_norm(x[1:], x[1:], out[1:], residual_out[1:])
        return out + 0


@pytest.mark.parametrize(
    ("way", "write"),
    [
        ("aot_eager", lambda x, out: out.zero_()),
        ("aot_eager", lambda x, out: nc.rms_norm(x * 0, out=out)),
        ("normcupy", lambda x, out: out.zero_()),
        ("inductor", lambda x, out: out[:1].mul_(0)),
        ("export", lambda x, out: torch.sub(x, x, out=out)),
    ],
)
def test_an_output_that_any_op_wrote_earlier_is_checked(device, way, write):
    x, buffer = torch.ones(3, 8, device=device), torch.full((6, 8), 7.0, device=device)
    torch.compiler.reset()
    module, apart = WrittenBefore(write), (x, x * 7, x * 7)
    if way == "export":
        program = torch.export.export(module, apart).run_decompositions().module()
    else:
        program = torch.compile(module, backend=way, fullgraph=True)
    program(*apart)
    with pytest.raises(ValueError, match="residual_out overlaps out"):
        program(x, buffer[:3], buffer[1:4])
    assert (buffer == 7).all()
    program(x, buffer[:3], buffer[3:])
    assert buffer[:, 0].tolist() == pytest.approx([0, 1, 1, 7, 2, 2])


def test_an_exported_program_may_be_mapped(device):
    x, residual, out, total = (torch.randn(2, 3, 8, device=device) for _ in range(4))
    mapped = torch.vmap(traced("export", [each[0].clone() for each in (x, residual, out, total)]))
    assert_same(
        mapped(x, residual, out, total), functional.rms_norm(x.double() + residual, [8], eps=0)
    )
    with pytest.raises(ValueError, match="residual_out overlaps out"):
        mapped(x, residual, out, out)


def test_equal_tensors_of_the_graphs_own_are_not_taken_to_overlap(device):
    def with_copies(x):
        outs = x.clone(), x.clone()
        add_norm(x, x, *outs)
        return outs

    torch.compiler.reset()
    y, total = torch.compile(with_copies, fullgraph=True)(torch.ones(3, 8, device=device))
    assert_same(y, torch.ones(3, 8))
    assert_same(total, torch.full((3, 8), 2.0))


def test_an_update_in_place_of_two_inputs_that_overlap(device):
    torch.compiler.reset()
    compiled = torch.compile(flashinfer.fused_add_rmsnorm, backend="aot_eager", fullgraph=True)
    buffer, weight = torch.ones(4, 8, device=device), torch.ones(8, device=device)
    compiled(buffer[:3].clone(), buffer[1:].clone(), weight)
    with pytest.raises(ValueError, match="overlaps"):
        compiled(buffer[:3], buffer[1:], weight)


@pytest.mark.no_gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exported_first", [False, True])
def test_onnx_gets_no_check(exported_first):
    pytest.importorskip("onnxscript")
    example = tuple(torch.ones(3, 8) for _ in range(4))
    model = torch.export.export(AddNorm(), example) if exported_first else AddNorm()
    graph = torch.onnx.export(model, example, verbose=False).model_proto.graph
    assert {node.domain for node in graph.node} == {""}
