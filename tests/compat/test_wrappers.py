import itertools

import jax
import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
from checks import BF16, F16, F64, as_double, assert_close, inputs, normal, same_bits
from torch.nn import functional

import normcupy as nc
from normcupy._frameworks.dispatch import call
from normcupy._ops import ROW_NORM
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


def fused_add(name, x, residual, weight):
    if name == "fused_add_rms_norm":
        flaggems.fused_add_rms_norm(x, residual, x.shape[-1:], weight, 1e-6)
    else:
        getattr(flashinfer, name)(x, residual, weight)


def assert_rounded_once(found, exact):
    """Within half a step of its dtype, which the norm of a rounded sum is not."""
    limits, exact = ml_dtypes.finfo(found.dtype), exact.numpy()
    step = 2 ** np.floor(np.log2(np.maximum(abs(exact), float(limits.tiny)))) * float(limits.eps)
    assert (abs(found.astype(F64) - exact) <= step / 2 + 1e-5 * abs(exact)).all()


def addends(width, dtype):
    """Arguments for a fused add, and its y in float64 for each weight offset."""
    x, residual, weight, _ = inputs("add_rms_norm", (3, width), dtype).values()
    total = as_double(x) + as_double(residual)
    return (x, residual, weight), lambda offset=0.0: oracle.row_norm(
        total, as_double(weight), centered=False, eps=1e-6, weight_offset=offset
    )[0]


# On the invented devices: part of a warp, single elements, a cluster, and split over launches.
TIERS = (64, 1111, 40_000, 140_000)


@pytest.mark.parametrize(("width", "dtype"), [*((n, BF16) for n in TIERS), (64, F16)], ids=str)
def test_fused_adds_normalise_the_unrounded_sum(any_backend, width, dtype):
    arrays, expected = addends(width, dtype)
    for name in ("fused_add_rmsnorm", "gemma_fused_add_rmsnorm", "fused_add_rms_norm"):
        x, residual, weight = map(any_backend.put, arrays)
        # The same arrays, through the call that rounds: neither may get the other's plan.
        y, total = nc.add_rms_norm(x, residual, weight)
        fused_add(name, x, residual, weight)
        assert same_bits(any_backend.get(residual), arrays[0] + arrays[1])
        assert_rounded_once(any_backend.get(x), expected(offset=float("gemma" in name)))
        assert same_bits(any_backend.get(y), any_backend.get(nc.rms_norm(total, weight)))


@pytest.mark.parametrize("width", [TIERS[1], TIERS[-1]])
def test_a_quantised_fused_add_normalises_the_unrounded_sum(any_backend, width):
    arrays, expected = addends(width, BF16)
    x, residual, weight, out = map(any_backend.put, (*arrays, np.zeros((3, width), np.uint8)))
    flashinfer.fused_add_rmsnorm_quant(out, x, residual, weight, 0.5)
    assert same_bits(any_backend.get(residual), arrays[0] + arrays[1])
    assert_rounded_once(any_backend.get(out).view(ml_dtypes.float8_e4m3fn), expected() / 0.5)


def test_odd_fp8_blocks_normalise_the_unrounded_sum_in_both_launches(backend):
    arrays, expected = addends(1111, BF16)
    x, residual, weight, out = map(backend.put, (*arrays, np.zeros((3, 1111), np.uint8)))
    inputs, outs = (x, residual, weight, None, None, None), (out, residual)
    format, _ = nc.FP8(block=101)._described()
    scale = call(ROW_NORM, inputs, outs, (), format=format, unrounded_sum=True)[2]
    assert same_bits(backend.get(residual), arrays[0] + arrays[1])
    scale = as_double(backend.get(scale)).repeat_interleave(101, -1)
    assert_rounded_once(backend.get(out).view(ml_dtypes.float8_e4m3fn), expected() / scale)


def test_compiled_calls_give_the_eager_ones_bits(device):
    def layer(x, residual, weight, scale):
        x, residual, out = x.clone(), residual.clone(), x.to(torch.float8_e4m3fn)
        flashinfer.fused_add_rmsnorm(x, residual, weight)
        flaggems.fused_add_rms_norm(x, residual, [64], weight.reshape(8, 8))
        y = flashinfer.rmsnorm(x, weight, backend="auto")
        flashinfer.fused_add_rmsnorm_quant(out, y, residual, weight, scale)
        return x, residual, out.view(torch.uint8)

    x, residual, weight = torch.randn(3, 5, 64, device=device).bfloat16()
    arguments = x, residual, weight[0], torch.tensor(0.5, device=device).bfloat16()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(*arguments), layer(*arguments)))


def test_flashinfers_backends_and_heads(device):
    x, weight = torch.randn(5, 4, 32, device=device)[:, 1:, :16], torch.randn(16, device=device)
    for backend in ("auto", "specialized", "cuda", "cute-dsl"):
        y = flashinfer.rmsnorm(input=x, weight=weight, backend=backend)
        assert_near(y, reference_rms(x, weight))
    with pytest.raises(ValueError, match="backend is 'triton'"):
        flashinfer.rmsnorm(x, weight, backend="triton")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "int64"])
def test_flashinfers_scale_may_have_any_dtype_and_device(device, dtype):
    x, weight = torch.randn(5, 64, device=device), torch.randn(64, device=device)
    scales = [torch.full(shape, 2, dtype=getattr(torch, dtype)) for shape in ((), (1,))]
    scales += [scale.to(device) for scale in scales] + [np.dtype(dtype).type(2)]
    if device == "cpu":
        scales += [np.full(1, 2, dtype)]
    for scale in scales:
        plain, fused = torch.zeros(2, 5, 64, dtype=torch.float8_e4m3fn, device=device)
        flashinfer.rmsnorm_quant(plain, x, weight, scale)
        flashinfer.fused_add_rmsnorm_quant(fused, x, torch.zeros_like(x), weight, scale)
        for out in (plain, fused):
            bits = out.view(torch.uint8).cpu().numpy()
            assert_rounded_once(
                bits.view(ml_dtypes.float8_e4m3fn), reference_rms(x, weight).cpu() / 2
            )


def test_flaggems_takes_any_shape_of_the_right_size(device):
    x, dy = torch.randn(2, 2, 6, 3, 4, device=device)

    def compare(found, expected, leaves, cotangent=dy):
        gradients = torch.autograd.grad(expected, leaves, cotangent.double())
        for pair in zip(found, (expected, *gradients), strict=True):
            assert_near(*pair)

    flat = torch.randn(12, device=device)
    leaves = [t.double().requires_grad_() for t in (x, flat)]
    expected = functional.rms_norm(leaves[0], (3, 4), leaves[1].view(3, 4), 1e-5)
    y, inv_rms = flaggems.rms_norm_forward(x, (3, 4), flat)
    assert_near(flaggems.rms_norm(x, (3, 4), flat), expected)
    assert_near(flaggems.fused_add_rms_norm(x.clone(), 0 * x, (3, 4), flat)[0], expected)
    found = flaggems.rms_norm_backward(dy.view(12, 12), x, inv_rms, (3, 4), flat)
    compare((y, *found), expected, leaves)
    with pytest.raises(ValueError, match="weight has shape"):
        flaggems.rms_norm(x, (3, 4), flat[:6])

    rows, (weight, bias) = x.view(12, 12), torch.randn(2, 6, 1, 1, device=device)
    leaves = [t.double().requires_grad_() for t in (rows, weight, bias)]
    expected = functional.group_norm(leaves[0].view(x.shape), 3) * leaves[1] + leaves[2]
    y, *statistics = flaggems.group_norm(rows, weight, bias, 2, 6, 12, 3)
    found = flaggems.group_norm_backward(dy, rows, *statistics, weight, 2, 6, 12, 3, [True] * 3)
    compare((y, *found), expected.view(12, 12), leaves, dy.view(12, 12))

    leaf = x.double().requires_grad_()
    expected = functional.silu(leaf[..., :2]) * leaf[..., 2:]
    found = flaggems.swiglu(x), flaggems.dswiglu(dy[..., :2].reshape(36, 2), x)
    compare(found, expected, leaf, dy[..., :2])


def test_flaggems_own_statistics_have_the_inputs_dtype(backend):
    x, dy = normal((2, 6, 40), F16), normal((2, 6, 40), F16, seed=1)
    leaf = as_double(x).requires_grad_()
    y, normalized = oracle.group_norm(leaf, num_groups=3)
    mean, rstd = (t.detach().numpy().astype(F16) for t in (normalized.mean, normalized.rstd))
    arrays = map(backend.put, (dy, x, mean[..., 0], rstd[..., 0]))
    dx, *_ = flaggems.group_norm_backward(*arrays, None, 2, 6, 40, 3, (True, False, False))
    # One rounding of dx, and one of the statistics.
    assert_close(backend.get(dx), torch.autograd.grad(y, leaf, as_double(dy))[0], steps=2)


@pytest.mark.parametrize("scale", [0.25, 2])
def test_a_compiled_quantising_norm_takes_a_symbolic_scale(device, scale):
    x, weight = torch.randn(3, 16, device=device), torch.randn(16, device=device)
    out, expected = (torch.empty(3, 16, dtype=torch.uint8, device=device) for _ in range(2))
    flashinfer.rmsnorm_quant(expected, x, weight, scale)
    torch.compiler.reset()
    options = {"fullgraph": True, "dynamic": True, "backend": "aot_eager"}
    torch.compile(flashinfer.rmsnorm_quant, **options)(out, x, weight, scale)
    assert torch.equal(out, expected)
