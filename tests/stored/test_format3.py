"""What format 3 stored still opens, and still means the same. See stored/README.md."""

import gzip
import io
import pickle
from pathlib import Path

import jax
import numpy as np
import oracle
import pytest
import torch
from checks import as_double, assert_close, normal
from quantized import assert_quantized, on_host
from torch.export.passes import move_to_device_pass

import normcupy.jax
import normcupy.torch  # noqa: F401
from tests.stored.format3 import contents

FILES = Path(contents.__file__).parent
X = normal(contents.SHAPE)


def check(plain, quantized, formats):
    x = as_double(X)
    for found, (name, options) in zip(plain, contents.CALLS, strict=True):
        assert_close(on_host(found), oracle.evaluate(name, {"x": x}, options)[0])
    sources = x, oracle.evaluate("rms_norm", {"x": x}, {})[0], x.relu() * x
    for pairs, format in zip(quantized, formats, strict=True):
        for pair, y in zip(pairs, sources, strict=True):
            assert_quantized(*map(on_host, pair), y, format, noise=1e-5)


def test_an_exported_torch_program(device):
    stored = io.BytesIO(gzip.decompress((FILES / "quantized.pt2.gz").read_bytes()))
    program = move_to_device_pass(torch.export.load(stored), device).module()
    check(*program(torch.tensor(X, device=device)), contents.FOR_TORCH)


def test_a_serialised_jax_program(device):
    program = jax.export.deserialize(bytearray((FILES / "quantized.jax").read_bytes()))
    check(*program.call(jax.device_put(X, jax.devices(device)[0])), contents.FORMATS)


@pytest.mark.no_gpu
def test_pickled_formats():
    formats = pickle.loads((FILES / "formats.pickle").read_bytes())
    check(*contents.program(np.array(X), formats), contents.FORMATS)
