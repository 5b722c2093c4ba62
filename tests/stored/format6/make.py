"""Wrote the files beside it; see ../README.md. Its argument is `torch` or `jax`."""

import functools
import gzip
import io
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import contents

import normcupy as nc
from normcupy._cuda import driver
from normcupy._cuda.device import H100

HERE = Path(__file__).parent


def make_torch_file():
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    def step(x, weight, *others):
        leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
        found = contents.results(nc, *leaves, *others)
        return *found, *torch.autograd.grad(found, leaves, [y.detach() for y in found])

    tensors = tuple(map(torch.from_numpy, contents.ARRAYS))
    traced = make_fx(step)(*tensors)

    class StepAndHead(torch.nn.Module):
        """An export of the head's own call holds another operator than the traced step does."""

        def forward(self, x, weight, labels, key):
            head = nc.linear_cross_entropy(x, weight, labels, **contents.OPTIONS)
            return *traced(x, weight, labels, key), head

    program = torch.export.export(StepAndHead(), tensors)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, saved := io.BytesIO())
    (HERE / "step.pt2.gz").write_bytes(gzip.compress(saved.getvalue(), mtime=0))


def make_jax_files():
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.config.update("jax_traceback_in_locations_limit", 0)  # locations hold this machine's paths
    checks = [jax.export.DisabledSafetyCheck.custom_call("normcupy")]
    export = functools.partial(jax.export.export, disabled_checks=checks)
    results = functools.partial(contents.results, nc)
    # A program holds scratch for the cards that it was traced beside.
    with (
        mock.patch.object(jax, "local_devices", lambda **_: [SimpleNamespace(local_hardware_id=0)]),
        mock.patch.object(driver, "device_facts", lambda _: H100),
    ):
        program = export(jax.jit(results), platforms=("cpu", "cuda"))(*contents.ARRAYS)
        (HERE / "trainable.jax").write_bytes(program.serialize(1))

    with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        shards = jax.device_put([contents.X] * 2, [jax.P("data"), jax.P(None, "data")])
        dropout = jax.jit(lambda *xs: [nc.dropout(x, contents.RATE, key=9) for x in xs])
        (HERE / "sharded.jax").write_bytes(export(dropout)(*shards).serialize())


if __name__ == "__main__":
    {"torch": make_torch_file, "jax": make_jax_files}[sys.argv[1]]()
