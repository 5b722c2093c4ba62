import itertools

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

import normcupy as nc
from normcupy.compat import flaggems, flashinfer


def reference_rms(x, weight, offset=0.0, eps=1e-6):
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight.double() + offset)


def assert_near(ours, expected, tolerance=1e-5):
    torch.testing.assert_close(ours.double(), expected.double(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("width", [111, 500, 1024, 3072, 3584, 4096, 8192, 16384])
@pytest.mark.parametrize(("prefix", "offset"), [("", 0.0), ("gemma_", 1.0)])
def test_flashinfers_rmsnorm_calls(device, prefix, offset, width):
    plain, fused = (
        getattr(flashinfer.norm, prefix + name) for name in ("rmsnorm", "fused_add_rmsnorm")
    )
    torch.manual_seed(0)
    all_rows = (1, 19, 99, 989) if device == "cuda" else (19,)
    for rows, dense, pdl in itertools.product(all_rows, (True, False), (True, False)):
        buffers = torch.randn(2, rows, width if dense else 2 * width, device=device).half()
        (x, residual), weight = buffers[..., :width], torch.randn(width, device=device).half()
        for out in (None, torch.empty_like(x)):
            y = plain(x, weight, out=out, enable_pdl=pdl)
            assert out is None or y is out
            assert_near(y, reference_rms(x, weight, offset), 1e-3)

        total, beyond = x.double() + residual.double(), buffers[..., width:].clone()
        assert fused(x, residual, weight, enable_pdl=pdl) is None
        assert_near(residual, total, 1e-3)
        assert_near(x, reference_rms(total, weight, offset), 1e-3)
        assert torch.equal(buffers[..., width:], beyond)


def test_flashinfers_other_calls(device):
    x, (weight, bias) = torch.randn(5, 16, device=device) * 1e-2, torch.randn(2, 16, device=device)
    assert_near(
        flashinfer.layernorm(x, gemma=weight, beta=bias),
        functional.layer_norm(x, (16,), weight, bias, 1e-6),
    )
    gate, up = (300 * x.double()).chunk(2, -1)
    assert_near(flashinfer.activation.silu_and_mul(300 * x), functional.silu(gate) * up)
    assert_near(flashinfer.gelu_and_mul(300 * x, enable_pdl=False), functional.gelu(gate) * up)
    out = torch.empty(5, 8, device=device)
    flashinfer.gelu_tanh_and_mul(300 * x, out)
    assert_near(out, functional.gelu(gate, approximate="tanh") * up)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_flashinfers_quantising_calls(device, dtype):
    x, residual, weight = torch.randn(3, 5, 64, device=device)
    out, total, before = torch.empty_like(x, dtype=dtype), x + residual, x.clone()
    step = {"rtol": torch.finfo(dtype).eps / 2, "atol": 2e-3}
    flashinfer.rmsnorm_quant(out, x, weight[0], 0.25)
    torch.testing.assert_close(out.double(), reference_rms(x, weight[0]) / 0.25, **step)
    flashinfer.fused_add_rmsnorm_quant(
        out, x, residual, weight[0], torch.tensor([0.5], device=device)
    )
    torch.testing.assert_close(out.double(), reference_rms(total, weight[0]) / 0.5, **step)
    assert torch.equal(residual, total)
    assert torch.equal(x, before)


def test_flaggems_rms_norm(device):
    x, dy, residual = torch.randn(3, 2, 3, 4, 5, device=device) * 1e-2
    weight = torch.randn(4, 5, device=device)
    leaves = [t.double().requires_grad_() for t in (x, weight)]
    expected = functional.rms_norm(leaves[0], (4, 5), leaves[1], 1e-5)
    y, inv_rms = flaggems.rms_norm_forward(x, (4, 5), weight)
    assert (inv_rms.shape, inv_rms.dtype) == ((6,), torch.float32)
    assert_near(inv_rms, (leaves[0].square().mean((2, 3)).flatten() + 1e-5).rsqrt())
    assert_near(y, expected)
    assert_near(flaggems.rms_norm(x, [4, 5], weight), expected)
    for pair in zip(
        flaggems.rms_norm_backward(dy, x, inv_rms, (4, 5), weight),
        torch.autograd.grad(expected, leaves, dy.double()),
        strict=True,
    ):
        assert_near(*pair)

    total = x + residual
    assert [id(t) for t in flaggems.fused_add_rms_norm(x, residual, (4, 5), weight)] == [
        id(x),
        id(residual),
    ]
    assert_near(x, functional.rms_norm(total, (4, 5), weight, 1e-5))
    with pytest.raises(ValueError, match="normalized_shape"):
        flaggems.rms_norm(x, (5, 4), weight)


@pytest.mark.parametrize("mask", list(itertools.product([True, False], repeat=3)), ids=str)
@pytest.mark.parametrize("weighted", [True, False])
def test_flaggems_group_norm(device, mask, weighted):
    (x, dy), (weight, bias) = (
        torch.randn(2, 2, 6, 3, 4, device=device),
        torch.randn(2, 6, device=device),
    )
    leaves = [
        t.double().requires_grad_()
        for t in (x, weight if weighted else torch.ones_like(weight), bias)
    ]
    expected = torch.native_group_norm(*leaves, 2, 6, 12, 3, 1e-5)
    weight = weight if weighted else None
    y, mean, rstd = flaggems.group_norm(x, weight, bias, 2, 6, 12, 3)
    for pair in zip((y, mean, rstd), expected, strict=True):
        assert_near(*pair)
    found = flaggems.group_norm_backward(dy, x, mean.double(), rstd, weight, 2, 6, 12, 3, mask)
    present = (mask[0], mask[1] and weighted, mask[2])
    for ours, theirs, wanted in zip(
        found, torch.autograd.grad(expected[0], leaves, dy.double()), present, strict=True
    ):
        assert (ours is not None) == wanted
        if wanted:
            assert_near(ours, theirs)
    with pytest.raises(ValueError, match="HxW"):
        flaggems.group_norm(x, weight, bias, 2, 6, 11, 3)


@pytest.mark.parametrize(
    ("name", "activation"),
    [("swiglu", functional.silu), ("geglu", lambda g: functional.gelu(g, approximate="tanh"))],
)
def test_flaggems_gated(device, name, activation):
    x, dy = torch.randn(5, 16, device=device), torch.randn(5, 8, device=device)
    leaf = x.double().requires_grad_()
    expected = activation(leaf[:, :8]) * leaf[:, 8:]
    assert_near(getattr(flaggems, name)(x), expected)
    assert_near(
        getattr(flaggems, f"d{name}")(dy, x), torch.autograd.grad(expected, leaf, dy.double())[0]
    )
    with pytest.raises(ValueError, match="quantizer"):
        getattr(flaggems, name)(x, quantizer=object())


@pytest.mark.no_gpu
@pytest.mark.parametrize("grad", [nc.grad, jax.grad], ids=["normcupy", "jax"])
def test_flaggems_statistics_refuse_a_gradient(grad):
    def gradient(result):
        return grad(lambda x: flaggems.rms_norm_forward(x, [2], None, 0.0)[result][0].sum())(
            np.float32([3, 4])
        )

    np.testing.assert_allclose(gradient(0), [0.181019, -0.135764], atol=1e-6)
    with pytest.raises(TypeError, match="statistics have no gradient"):
        gradient(1)
