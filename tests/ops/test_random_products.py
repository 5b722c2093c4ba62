"""Products of random sizes, layouts and dtypes, which reach every tiling of the kernel."""

import random

import numpy as np
import pytest
import torch
from checks import BF16, F16, F32, as_double, assert_close, normal

import normcupy as nc


@nc.fuse
def products(x, gain, residual, kind, *weights):
    h = x if gain is None else (x * gain).astype(x.dtype)
    first, *others = (nc.linear(h, each, dtype="float32") for each in weights)
    return (sum(others, first + residual),) if kind == "summed" else (first + residual, *others)


@pytest.mark.parametrize("seed", range(8))
def test_each_product_is_within_float32s_error(backend, seed):
    draw, scale = random.Random(seed), 100 if backend.name == "gpu" else 1
    dtype, kind = draw.choice([BF16, BF16, F16, F32]), draw.choice(["summed", "apart"])
    rows, width = draw.choice([1, 1, 2, 8]), draw.choice([8, 100, 520, 1032, 4104])
    heights = [draw.randint(1, 60 * scale) for _ in range(draw.randint(1, 3))]
    heights = [heights[0]] * len(heights) if kind == "summed" else heights
    padding = draw.choice([0, 0, 8, 1])
    weights = [
        normal((n, width + padding), dtype, seed=k)[:, padding:] for k, n in enumerate(heights)
    ]
    x, residual = normal((rows, width), dtype), normal((rows, heights[0]), dtype)
    gain = draw.choice([None, normal(width, dtype)])

    put = backend.put
    found = products(put(x), put(gain), put(residual), kind, *map(put, weights))
    h = as_double(x if gain is None else (x.astype(F32) * gain).astype(dtype))
    first, *others = (h @ as_double(each).T for each in weights)
    first += as_double(residual)
    expected = [sum(others, first)] if kind == "summed" else [first, *others]
    for y, exact in zip(found, expected, strict=True):
        assert_close(backend.get(y), exact, sizes=torch.tensor(np.sqrt(width * len(weights))))
