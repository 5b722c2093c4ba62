"""What a call does never depends on the calls before it."""

import weakref

import numpy as np
import oracle
import pytest
import torch
from checks import as_double, assert_close, normal

import normcupy as nc

pytestmark = pytest.mark.no_gpu


@pytest.mark.parametrize(
    ("good", "bad"), [((1,), (True,)), ((-1,), (-1.0,)), ((0, 1), (False, 1)), (1, True)]
)
def test_an_axis_is_not_taken_for_an_equal_one(good, bad):
    x = normal((3, 8))
    expected = oracle.row_norm(as_double(x), centered=False, eps=1e-6, axis=good)[0]
    assert_close(nc.rms_norm(x, axis=good), expected)
    with pytest.raises(TypeError, match="axis must be an int"):
        nc.rms_norm(x, axis=bad)


def test_negative_zero_is_zero():
    # Each alpha gives the two zeros a key of their own, and they meet it in a different order.
    x = np.float32([[-1, -1]])
    signs = {
        np.signbit(nc.swiglu(x, limit=limit, alpha=alpha)).item()
        for alpha, limits in ((1.25, (0.0, -0.0)), (1.5, (-0.0, 0.0)))
        for limit in limits
    }
    assert len(signs) == 1


def test_a_proxy_is_not_taken_for_the_last_one():
    x = normal((3, 8))
    tensor = torch.from_numpy(x)
    expected = oracle.row_norm(as_double(x), centered=False, eps=1e-6)[0]
    assert_close(nc.rms_norm(weakref.proxy(x)), expected)
    with pytest.raises(TypeError, match="it must be a CuPy, NumPy, torch or JAX array"):
        nc.rms_norm(weakref.proxy(oracle.row_norm))

    class Forwarding:
        def __init__(self, target):
            self.target = target

        def __getattr__(self, name):
            return getattr(self.target, name)

    assert_close(nc.rms_norm(Forwarding(tensor)), expected)
    with pytest.raises(TypeError, match="x is a Forwarding"):
        nc.rms_norm(Forwarding([1.0]))
