"""Our ops on JAX's arrays, beside the oracle's."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import torch
from cases import CASES
from checks import as_double, assert_close, normal
from jax import export

import normcupy as nc

EACH_OP = pytest.mark.parametrize("name", CASES)


def case(name, batch=()):
    """Our function, arrays for it, and a check of (y, *gradients of sum(sin(y)))."""
    shapes, options = CASES[name]
    arrays = [normal((*batch, *shape), seed=i) for i, shape in enumerate(shapes.values())]

    def ours(*arrays):
        result = getattr(nc, name)(**dict(zip(shapes, arrays, strict=True)), **options)
        return result[0] + result[1] if "residual" in shapes else result

    def check(found, arrays=arrays):
        leaves = [as_double(array).requires_grad_() for array in arrays]
        y = oracle.one_result(name, dict(zip(shapes, leaves, strict=True)), options)
        for a, b in zip(found, (y, *torch.autograd.grad(y.sin().sum(), leaves)), strict=True):
            assert_close(np.asarray(a), b)

    return ours, arrays, check


def with_gradients(function):
    def both(*arrays):
        y, pullback = jax.vjp(function, *arrays)
        return y, *pullback(jnp.cos(y))

    return both


def scanned(function):
    return lambda *arrays: jax.lax.scan(lambda c, _: (c, function(*arrays)), 0, length=2)[1].mean(0)


def calls_in(compiled_text):
    """The op and the operands' names of each custom call."""
    found = re.findall(r'call = "(\w+) ([\w,]+) ', compiled_text)
    return sorted((op, set(names.split(","))) for op, names in found)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))


ALLOWED = [export.DisabledSafetyCheck.custom_call("normcupy")]


def reloaded(function, *arguments, vjp_order=0, device="cpu"):
    jitted = function if hasattr(function, "lower") else jax.jit(function)
    exporter = export.export(jitted, disabled_checks=ALLOWED, platforms=[device])
    return export.deserialize(exporter(*arguments).serialize(vjp_order)).call
