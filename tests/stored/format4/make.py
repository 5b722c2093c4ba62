"""Wrote the files beside it; see ../README.md. Its argument is `torch` or `jax`."""

import functools
import gzip
import io
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import contents
import numpy as np

import normcupy as nc
from normcupy._cuda import driver
from normcupy._cuda.device import H100

HERE = Path(__file__).parent
ARRAYS = [*(np.ones(shape, "float32") for shape in contents.SHAPES), contents.POSITIONS]
rotated = functools.partial(contents.rotated, nc)


@nc.fuse
def quantized(x, sin, positions, scale):
    y = contents.formula(nc, x, sin, positions)
    return tuple(part for each in contents.formats(nc, scale) for part in nc.quantize(y, each))


def make_torch_file():
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    def step(q, k, weight, cos, sin, positions):
        leaves = [each.detach().requires_grad_() for each in (q, k, weight, cos, sin)]
        found = rotated(*leaves, positions)
        gradients = torch.autograd.grad(found, leaves, (q, k))
        return *found, *gradients, *quantized(q, sin, positions, contents.SCALE)

    tensors = tuple(map(torch.from_numpy, ARRAYS))
    program = torch.export.export(make_fx(step)(*tensors), tensors)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, saved := io.BytesIO())
    (HERE / "step.pt2.gz").write_bytes(gzip.compress(saved.getvalue(), mtime=0))


def make_jax_file():
    import jax

    jax.config.update("jax_traceback_in_locations_limit", 0)  # locations hold this machine's paths
    checks = [jax.export.DisabledSafetyCheck.custom_call("normcupy")]
    export = jax.export.export(jax.jit(rotated), platforms=("cpu", "cuda"), disabled_checks=checks)
    # A program holds scratch for the cards that it was traced beside.
    with (
        mock.patch.object(jax, "local_devices", lambda **_: [SimpleNamespace(local_hardware_id=0)]),
        mock.patch.object(driver, "device_facts", lambda _: H100),
    ):
        (HERE / "trainable.jax").write_bytes(export(*ARRAYS).serialize(1))


if __name__ == "__main__":
    {"torch": make_torch_file, "jax": make_jax_file}[sys.argv[1]]()
