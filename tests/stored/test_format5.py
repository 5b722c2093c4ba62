"""What format 5 stored still opens, and still means the same. See stored/README.md."""

import gzip
from io import BytesIO
from pathlib import Path

import jax
import numpy as np
import torch
from torch.export.passes import move_to_device_pass

import normcupy.jax
import normcupy.torch  # noqa: F401
from tests.stored.format5 import contents

FILES = Path(contents.__file__).parent


def check(results, dx):
    """The cotangent was x itself."""
    x, _, mask, _ = contents.ARRAYS
    wanted = contents.formula(np, *contents.ARRAYS)
    np.testing.assert_allclose(results[0], wanted[0], rtol=1e-6, strict=True)
    for found, expected in zip(results[1:], wanted[1:], strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    share = np.sign(x - 0.5) / 2 + 0.5
    np.testing.assert_allclose(dx, 3 * x**3 * share * mask, rtol=1e-6)


def test_an_exported_step(device):
    program = torch.export.load(BytesIO(gzip.decompress((FILES / "step.pt2.gz").read_bytes())))
    tensors = (torch.from_numpy(each).to(device) for each in contents.ARRAYS)
    found = move_to_device_pass(program, device).module()(*tensors)
    *results, dx = (each.detach().cpu().numpy() for each in found)
    check(results, dx)


def test_a_serialised_jax_program(device):
    program = jax.export.deserialize(bytearray((FILES / "trainable.jax").read_bytes()))
    x, *others = jax.device_put(contents.ARRAYS, jax.devices(device)[0])
    _, pullback = jax.vjp(lambda x: program.call(x, *others)[0], x)
    check([np.asarray(each) for each in program.call(x, *others)], *pullback(x))
