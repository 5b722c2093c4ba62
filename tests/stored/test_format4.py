"""What format 4 stored still opens, and still means the same. See stored/README.md."""

import gzip
from io import BytesIO
from pathlib import Path

import jax
import numpy as np
import torch
from checks import F32, normal
from formulas import assert_near, expected
from quantized import assert_quantized
from torch.export.passes import move_to_device_pass

import normcupy as nc
import normcupy.jax
import normcupy.torch
from tests.stored.format4 import contents

FILES = Path(contents.__file__).parent
FLOATS = [normal(shape, seed=seed) for seed, shape in enumerate(contents.SHAPES)]


def check_rotated(found):
    """q and k, and then the gradients for cotangents that equal the first two arrays."""
    results, gradients = expected(
        contents.rotated, FLOATS, FLOATS[:2], positions=contents.POSITIONS
    )
    for place, (array, wanted) in enumerate(zip(found, results + gradients, strict=True)):
        assert_near(array, wanted, f"array {place}", F32, 6)


def test_an_exported_step(device):
    program = torch.export.load(BytesIO(gzip.decompress((FILES / "step.pt2.gz").read_bytes())))
    tensors = (torch.from_numpy(each).to(device) for each in (*FLOATS, contents.POSITIONS))
    found = [
        each.detach().cpu() for each in move_to_device_pass(program, device).module()(*tensors)
    ]
    check_rotated(found[:7])
    (y,) = expected(contents.formula, [FLOATS[0], FLOATS[4]], positions=contents.POSITIONS)
    formats = contents.formats(nc, contents.SCALE)
    for values, scale, format in zip(found[7::2], found[8::2], formats, strict=True):
        bits = values.view(torch.uint8).numpy()
        assert_quantized(bits, scale.numpy(), y.detach().numpy(), format, 1e-4)


def test_a_serialised_jax_program(device):
    program = jax.export.deserialize(bytearray((FILES / "trainable.jax").read_bytes()))
    *arrays, positions = jax.device_put([*FLOATS, contents.POSITIONS], jax.devices(device)[0])
    results, pullback = jax.vjp(lambda *floats: program.call(*floats, positions), *arrays)
    check_rotated([np.asarray(each) for each in (*results, *pullback(tuple(arrays[:2])))])
