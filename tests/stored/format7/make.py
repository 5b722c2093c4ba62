"""Wrote the files beside it; see ../README.md. It needs tests/support on the path."""

import functools
import gzip
import io
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import contents
import jax
import torch
from recorder import Recorder
from torch.fx.experimental.proxy_tensor import make_fx

import normcupy as nc
import normcupy.torch
from normcupy._cuda import driver
from normcupy._cuda.device import H100
from normcupy.torch._replay import replayer

HERE = Path(__file__).parent
FEW = 4  # Outside an export, one kernel would take this many rows.
results = functools.partial(contents.results, nc)


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def make_torch_files():
    def step(*given):
        leaves = [each.detach().requires_grad_() for each in given[:-1]]
        found = results(*leaves, given[-1])
        return *found, *torch.autograd.grad(found, leaves, [y.detach() for y in found])

    tensors, batch = tuple(map(torch.from_numpy, contents.arrays(FEW))), torch.export.Dim("batch")
    dynamic = (({0: batch}, None, None, None, None, {0: batch}),)
    for name, function, shapes in (
        ("forward", results, dynamic),
        ("step", make_fx(step)(*tensors), None),
    ):
        program = torch.export.export(Program(function), tensors, dynamic_shapes=shapes)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
        torch.export.save(program, saved := io.BytesIO())
        (HERE / f"{name}.pt2.gz").write_bytes(gzip.compress(saved.getvalue(), mtime=0))


def make_pickle():
    """The first block is replayed. The second's latest call has a shape that it has not seen."""
    model = contents.model(torch)
    with Recorder().installed("cpu"), mock.patch.object(replayer, "_FEWEST_CALLS", 2):
        report = nc.torch.patch(model, cuda_graphs=True)
        for _ in range(4):
            model(torch.ones(FEW, 8)).sum().backward()
        model[1](torch.ones(FEW + 1, 8))
        model.zero_grad()
        torch.save({"model": model, "report": report}, HERE / "replayed.pt")


def make_jax_files():
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.config.update("jax_traceback_in_locations_limit", 0)  # locations hold this machine's paths
    checks = [jax.export.DisabledSafetyCheck.custom_call("normcupy")]
    export = jax.export.export(jax.jit(results), platforms=("cpu", "cuda"), disabled_checks=checks)
    few = contents.arrays(FEW)
    any_rows = jax.export.symbolic_args_specs(few, ("batch, _", *[None] * 4, "batch"))
    # A program holds scratch for the cards that it was traced beside.
    with (
        mock.patch.object(jax, "local_devices", lambda **_: [SimpleNamespace(local_hardware_id=0)]),
        mock.patch.object(driver, "device_facts", lambda _: H100),
    ):
        for name, arrays in (("few_rows", few), ("any_rows", any_rows)):
            (HERE / f"{name}.jax").write_bytes(export(*arrays).serialize(1))


if __name__ == "__main__":
    make_torch_files()
    make_pickle()
    make_jax_files()
