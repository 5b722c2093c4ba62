"""The activation, the L2 norm and a lone GroupNorm sample, by each way that torch and JAX run."""

from functools import partial

import jax
import numpy as np
import oracle
import pytest
import torch
from checks import as_double, assert_close, normal

import normcupy as nc

CALLS = pytest.mark.parametrize(
    ("name", "options"),
    [
        ("layer_norm", {"activation": "gelu"}),
        ("l2_norm", {"eps": 0.5, "dtype": torch.float32}),
        ("group_norm", {"num_groups": 2, "channel_axis": 0}),
    ],
)
X, DY = (normal((3, 4, 8), seed=seed) for seed in range(2))


def derivatives(function, x, dy):
    """Of the function mapped over the first axis: its value, its vjp and its jvp."""
    y, vjp = torch.func.vjp(torch.vmap(function), x)
    return y, vjp(dy)[0], torch.func.jvp(torch.vmap(function), (x,), (dy,))[1]


def expected(name, options):
    def evaluate(x):
        return oracle.evaluate(name, {"x": x}, options)[0]

    return derivatives(evaluate, as_double(X), as_double(DY))


@CALLS
def test_torch(device, name, options):
    function, wanted = partial(getattr(nc, name), **options), expected(name, options)
    x, dy = (torch.tensor(each, device=device) for each in (X, DY))
    for found, each in zip(derivatives(function, x, dy), wanted, strict=True):
        assert_close(found, each)
    compiled = torch.compile(
        lambda x: function(x), backend="aot_eager", fullgraph=True, dynamic=True
    )
    assert_close(compiled(x[0]), wanted[0][0])


@CALLS
def test_jax(name, options):
    function = jax.vmap(partial(getattr(nc, name), **options))
    y, vjp = jax.vjp(function, X)
    found = y, vjp(DY)[0], jax.jvp(function, (X,), (DY,))[1]
    for each, wanted in zip(found, expected(name, options), strict=True):
        assert_close(np.asarray(each), wanted)


def test_in_a_formula(backend):
    @nc.fuse
    def formula(x, eps):
        return nc.l2_norm(nc.rms_norm(x, activation="silu"), eps=eps)

    inner = oracle.row_norm(as_double(X), centered=False, eps=1e-6, activation="silu")[0]
    assert_close(backend.get(formula(backend.put(X), 0.5)), oracle.l2_norm(inner, eps=0.5)[0])
    with pytest.raises(ValueError, match="eps must be at least 0"):
        formula(backend.put(X), -0.5)
