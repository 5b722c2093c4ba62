"""A fused function heeds autocast, grad mode and torch's special cases as the plain one does."""

import contextlib

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import normcupy as nc

WIDENED = [
    lambda x: x**2,
    lambda x: x**-0.5,
    lambda x: 2**x,
    lambda x: 1 / x,
    lambda x: x / 3 + x * x,
    lambda x: x / x.sum(-1, keepdims=True),
    lambda x: x / x.mean(-1, keepdims=True),
    lambda x: (x * 2).__ipow__(2),
    lambda x: nc.math.exp(x) + nc.rms_norm(x),
]


@contextlib.contextmanager
def cuda_autocast(is_on):
    """Unlike `torch.autocast`, this works with no GPU."""
    torch.set_autocast_enabled("cuda", is_on)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.no_gpu
@pytest.mark.parametrize("function", WIDENED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_autocast_gives_the_plain_functions_dtypes(function, dtype):
    fused = nc.fuse(function)
    for device, is_on in [("cuda", False), ("cpu", True), ("cuda", True), ("cpu", True)]:
        with FakeTensorMode(), cuda_autocast(is_on):
            x = torch.ones(2, 8, dtype=dtype, device=device)
            assert fused(x).dtype == function(x).dtype


@pytest.mark.gpu
@pytest.mark.parametrize("function", WIDENED)
def test_autocast_on_a_gpu(function):
    fused, x = nc.fuse(function), torch.linspace(1, 2, 64, device="cuda").half()
    for is_on in (False, True, False):
        with torch.autocast("cuda", enabled=is_on):
            torch.testing.assert_close(fused(x), function(x), rtol=2e-3, atol=0)


@pytest.mark.no_gpu
def test_a_function_that_turns_autocast_off():
    @nc.fuse
    def square(x):
        with torch.autocast("cuda", enabled=False):
            return x**2

    with FakeTensorMode(), cuda_autocast(True):
        assert square(torch.ones(2, dtype=torch.half, device="cuda")).dtype == torch.half


def test_an_inverse_root_is_torchs_at_the_edges(device):
    values = [-0.0, 0.0, -torch.inf, torch.inf, -1.0, 4.0, 1e20]
    x = torch.tensor(values, device=device, requires_grad=True)
    found = []
    for function in (nc.fuse(lambda x: x**-0.5), lambda x: x**-0.5):
        y = function(x)
        found.append((y, torch.autograd.grad(y, x, torch.ones_like(y))[0]))
    torch.testing.assert_close(*found, rtol=1e-6, atol=0, equal_nan=True)


def without_grad(x):
    with torch.no_grad():
        scale = nc.rms_norm(x) * 2
    return x * scale


def updated_without_grad(x):
    y = x + 1
    with torch.set_grad_enabled(False):
        y *= 3
    return y * x


doubled = torch.no_grad()(lambda x: x * 2)


@pytest.mark.no_gpu
@pytest.mark.parametrize("function", [without_grad, updated_without_grad, lambda x: x * doubled(x)])
def test_no_grad_inside_stops_the_gradient(function):
    fused, x = nc.fuse(function), torch.tensor([1.0, 2.0], requires_grad=True)
    with torch.no_grad():
        torch.testing.assert_close(fused(x), function(x))
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (fused, function)))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_copied):
        return x * 1 if is_copied else x

    @staticmethod
    def backward(ctx, g):
        return -g, None


@pytest.mark.no_gpu
@pytest.mark.parametrize("is_copied", [False, True])
def test_a_custom_backward_is_refused_where_it_could_run(is_copied):
    fused = nc.fuse(lambda x: Reversed.apply(x, is_copied) * 2)
    with torch.no_grad():
        assert fused(torch.ones(1)) == 2
    with pytest.raises(TypeError, match="Function's backward"):
        fused(torch.ones(1, requires_grad=True))


@pytest.mark.no_gpu
def test_turning_gradients_on_is_refused():
    fused = nc.fuse(torch.enable_grad()(lambda x: x * 2))
    with torch.no_grad(), pytest.raises(TypeError, match="turn gradients on"):
        fused(torch.ones(1, requires_grad=True))
