"""What a call does never depends on the calls before it."""

import weakref

import numpy as np
import oracle
import pytest
import torch
from checks import as_double, assert_close, normal

import normcupy as nc
from normcupy.compat import flashinfer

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


@pytest.mark.parametrize("axis", [[0, 1], (np.int64(0), 1), np.int32(1), torch.Size([1])], ids=repr)
def test_other_spellings_of_axes(axis):
    x = normal((3, 8))
    plain = tuple(np.atleast_1d(axis).tolist())
    expected = oracle.row_norm(as_double(x), centered=False, eps=1e-6, axis=plain)[0]
    assert_close(nc.rms_norm(x, axis=axis), expected)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm"])
def test_every_row_norm_checks_its_axes_before_the_cache(name):
    arrays = [normal((3, 8))] * (2 if name.startswith("add") else 1)
    getattr(nc, name)(*arrays, axis=(1,))
    with pytest.raises(TypeError, match="axis must be an int"):
        getattr(nc, name)(*arrays, axis=(True,))


def test_an_option_given_by_keyword_is_not_taken_for_an_equal_one():
    x, weight = normal((3, 8)), normal((8,))
    flashinfer.rmsnorm(x, weight, eps=1)
    with pytest.raises(TypeError, match="eps must be a Python number, got bool"):
        flashinfer.rmsnorm(x, weight, eps=True)
    nc.swiglu(x, quantize=nc.FP8(scale=1))
    with pytest.raises(TypeError, match="scale must be a Python number, got bool"):
        nc.swiglu(x, quantize=nc.FP8(scale=True))


def test_an_unhashable_option_is_named():
    with pytest.raises(TypeError, match="eps must be a Python number, got list"):
        nc.rms_norm(normal((3, 8)), eps=[1e-6])


@pytest.mark.filterwarnings("error:.*lru_cache")
def test_compiled_options_may_be_symbolic_and_are_never_stale():
    def norms(x, weight, axes, eps):
        return nc.rms_norm(x, axis=axes, eps=eps), flashinfer.rmsnorm(x, weight, eps)

    torch.compiler.reset()
    compiled = torch.compile(norms, fullgraph=True, dynamic=True, backend="aot_eager")
    x = normal((3, 4, 8))
    tensors = torch.from_numpy(x), torch.ones(8)
    calls = ([2], 0.5), ([-2], 0.5), ((-2, 2), 0.5), ([2], 2.0)
    for is_repeat in (False, True):
        for axes, eps in calls:
            with torch._dynamo.config.patch(error_on_recompile=is_repeat):
                results = compiled(*tensors, axes, eps)
            for y, axis in zip(results, (tuple(axes), -1), strict=True):
                expected = oracle.row_norm(as_double(x), centered=False, eps=eps, axis=axis)[0]
                assert_close(y.numpy(), expected)
