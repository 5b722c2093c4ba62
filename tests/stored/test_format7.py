"""What format 7 stored still opens, and still means the same. See stored/README.md."""

import gzip
from io import BytesIO
from pathlib import Path

import jax
import pytest
import torch
from torch.export.passes import move_to_device_pass
from torch.nn import functional

import normcupy.jax
import normcupy.torch
from tests.stored.format7 import contents

FILES = Path(contents.__file__).parent


def expected(rows):
    """Gives the results, and the gradients with each result as its own cotangent."""
    *floats, labels = map(torch.from_numpy, contents.arrays(rows))
    x, gain, gate, up, bias = leaves = [each.double().requires_grad_() for each in floats]
    h = functional.rms_norm(x, (8,), gain, 1e-6)
    results = (
        x @ gate.T,
        x @ up.T + bias,
        functional.silu(h @ gate.T) * (h @ up.T),
        x * gain,
        x @ up.T / x.square().mean(-1, keepdim=True),
        functional.cross_entropy(x @ gate.T, labels.long()),
    )
    return *results, *torch.autograd.grad(results, leaves, results)


def check(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.shape == theirs.shape
        assert (torch.tensor(ours.tolist()) - theirs).norm() < 2e-6 * theirs.norm()


def load_program(name, device):
    program = torch.export.load(BytesIO(gzip.decompress((FILES / f"{name}.pt2.gz").read_bytes())))
    return move_to_device_pass(program, device).module()


@pytest.mark.parametrize("rows", [2, 20])
def test_an_exported_program_runs_and_trains(device, rows):
    *floats, labels = (torch.from_numpy(each).to(device) for each in contents.arrays(rows))
    results = load_program("forward", device)(*map(torch.Tensor.requires_grad_, floats), labels)
    check((*results, *torch.autograd.grad(results, floats, results)), expected(rows))


def test_an_exported_step(device):
    tensors = (torch.from_numpy(each).to(device) for each in contents.arrays(4))
    check(load_program("step", device)(*tensors), expected(4))


@pytest.mark.parametrize(("name", "rows"), [("few_rows", 4), ("any_rows", 1), ("any_rows", 20)])
def test_a_serialised_jax_program(device, name, rows):
    program = jax.export.deserialize(bytearray((FILES / f"{name}.jax").read_bytes()))
    *floats, labels = jax.device_put(contents.arrays(rows), jax.devices(device)[0])
    results, pullback = jax.vjp(lambda *floats: program.call(*floats, labels), *floats)
    check((*results, *pullback(results)), expected(rows))


def test_a_pickled_model_that_was_replayed_runs_and_can_be_patched_again(device):
    model = torch.load(FILES / "replayed.pt", map_location=device, weights_only=False)["model"]
    x = torch.from_numpy(contents.values(4, 8))
    wanted = contents.model(torch).double()(x.double())
    check([model(x.to(device))], [wanted])
    report = normcupy.torch.patch(model, cuda_graphs=True)
    check([model(x.to(device)) for _ in range(4)], [wanted] * 4)
    assert [*report.replaced] == ["0", "1"]


@pytest.mark.no_gpu
def test_a_pickled_report_of_replays():
    report = torch.load(FILES / "replayed.pt", weights_only=False)["report"]
    assert (report.replayed, [*report.not_replayed]) == ({"0"}, ["1"])
    sections = "Replayed:\n  0 (Sequential): as a CUDA graph\nNot replayed:\n  1 (Sequential): "
    assert sections + report.not_replayed["1"] in repr(report)
