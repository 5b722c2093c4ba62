"""What format 2 stored still opens, and still means the same. See stored/README.md."""

import gzip
import io
from pathlib import Path

import formulas
import jax
import numpy as np
import torch
from checks import BF16, F32, normal, same_bits
from torch.export.passes import move_to_device_pass

import normcupy.jax
import normcupy.torch  # noqa: F401
from tests.stored.format2 import contents

FILES = Path(contents.__file__).parent
ARRAYS = [normal(shape, seed=seed) for seed, shape in enumerate(contents.SHAPES)]


def check(found):
    """The results, and then the gradients for cotangents that equal the first two arrays."""
    eps, alpha = contents.NUMBERS
    wanted = formulas.expected(contents.formula, ARRAYS, ARRAYS[:2], eps=eps, alpha=alpha)
    for place, pair in enumerate(zip(found, (*wanted[0], *wanted[1]), strict=True)):
        formulas.assert_near(*pair, f"array {place}", F32)


def test_an_exported_training_step(device):
    stored = io.BytesIO(gzip.decompress((FILES / "step.pt2.gz").read_bytes()))
    program = move_to_device_pass(torch.export.load(stored), device).module()
    *found, rounded = program(*(torch.from_numpy(each).to(device) for each in ARRAYS))
    check(found)
    assert same_bits(rounded.detach().cpu().numpy(), ARRAYS[0].astype(BF16).astype(F32) * 3)


def test_a_serialised_jax_program(device):
    program = jax.export.deserialize(bytearray((FILES / "trainable.jax").read_bytes()))
    with jax.default_device(jax.devices(device)[0]):
        arrays = [jax.numpy.asarray(each) for each in ARRAYS]
        results, pullback = jax.vjp(program.call, *arrays)
        check([np.asarray(each) for each in (*results, *pullback(tuple(arrays[:2])))])
