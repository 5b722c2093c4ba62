"""What format 6 stored still opens, and still means the same. See stored/README.md."""

import gzip
from io import BytesIO
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from masks import oracle_mask
from torch.export.passes import move_to_device_pass
from torch.nn import functional

import normcupy.jax
import normcupy.torch  # noqa: F401
from tests.stored.format6 import contents

FILES = Path(contents.__file__).parent


def expected():
    """Gives the results, and the gradients with each result as its own cotangent."""
    x, weight = (torch.tensor(each).double().requires_grad_() for each in contents.ARRAYS[:2])
    labels = torch.tensor(contents.LABELS).long()

    def losses(logits):
        capped = (logits / 3).tanh() * 3
        plain = functional.cross_entropy(capped, labels, label_smoothing=0.125, reduction="none")
        return plain + 0.25 * capped.logsumexp(-1).square() * (labels >= 0)

    results = (
        contents.functions(torch, x) - x.amax(-1, keepdim=True),
        x.softmax(-1),
        x.log_softmax(-1),
        x.logsumexp(-1),
        x * torch.tensor(oracle_mask(x.shape, contents.RATE, int(contents.KEY))),
        losses(x),
        losses(x @ weight.T),
        losses(x @ weight.T).sum() / 3,
    )
    return *results, *torch.autograd.grad(results, (x, weight), results)


def check(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.shape == theirs.shape
        assert (torch.tensor(ours.tolist()) - theirs).norm() < 2e-6 * theirs.norm()


def test_an_exported_step(device):
    program = torch.export.load(BytesIO(gzip.decompress((FILES / "step.pt2.gz").read_bytes())))
    tensors = (torch.from_numpy(each).to(device) for each in contents.ARRAYS)
    wanted = expected()
    check(move_to_device_pass(program, device).module()(*tensors), (*wanted, wanted[7]))


def test_a_serialised_jax_program(device):
    program = jax.export.deserialize(bytearray((FILES / "trainable.jax").read_bytes()))
    x, weight, *others = jax.device_put(contents.ARRAYS, jax.devices(device)[0])
    results, pullback = jax.vjp(lambda *floats: program.call(*floats, *others), x, weight)
    check((*results, *pullback(results)), expected())


@pytest.mark.no_gpu
def test_a_sharded_jax_program():
    program = jax.export.deserialize(bytearray((FILES / "sharded.jax").read_bytes()))
    kinds, devices = (jax.sharding.AxisType.Explicit,), jax.devices("cpu")[:2]
    with jax.set_mesh(jax.make_mesh((2,), ("data",), kinds, devices=devices)):
        shards = jax.device_put([contents.X] * 2, [jax.P("data"), jax.P(None, "data")])
        found = program.call(*shards)
    for each in found:
        wanted = contents.X * oracle_mask(each.shape, contents.RATE, 9)
        np.testing.assert_allclose(each, wanted, rtol=1e-6)
