"""Each light op at the edges of its domain, and sums that could lose their digits."""

import math

import pytest
import torch
from eager import agrees, leaf
from torch.nn import functional as F
from torch_programs import Backend, check, check_both_kernels

EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 30.0, -30.0, math.inf, -math.inf, math.nan]
ELEMENTWISE = {
    "x + 0": lambda x: 1 / (x + 0),
    "0 + x": lambda x: 1 / (0 + x),
    "x - 0": lambda x: 1 / (x - 0),
    "0 - x": lambda x: 1 / (0 - x),
    "x * 0": lambda x: 1 / (x * 0),
    "alpha of 0": lambda x: torch.add(x, x, alpha=0),
    "abs": torch.abs,
    "abs of -0": lambda x: 1 / x.abs().detach() + x,
    "clamp": lambda x: x.clamp(-2, 2),
    "clamp to a point": lambda x: x.clamp(1, 1),
    "clamp below": lambda x: x.clamp(min=0),
    "clamp above": lambda x: x.clamp(max=1),
    "clamp_min": lambda x: x.clamp_min(1),
    "clamp_max": lambda x: x.clamp_max(0),
    "leaky_relu": F.leaky_relu,
    **{f"power {p}": lambda x, p=p: x**p for p in (1, 2, 3, 0.5, -1, -2, 2.5)},
    **{f.__name__: f for f in (torch.relu, torch.exp, torch.log, torch.sqrt, torch.rsqrt)},
    **{f.__name__: f for f in (torch.tanh, torch.sigmoid, torch.reciprocal, F.softplus, F.silu)},
    "erf": lambda x: 1 + x.erf(),
}


def at_the_edges(name, device):
    def scenario(wrap):
        x = torch.tensor([EDGES] * 2, device=device, requires_grad=True)
        y = wrap(lambda x: ELEMENTWISE[name](x) * 2)(x)
        return y, torch.autograd.grad(y.sum(), x)

    agrees(scenario, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_values_and_slopes_at_the_edges(name, device):
    at_the_edges(name, device)


@pytest.mark.no_gpu
@pytest.mark.parametrize("name", ["x + 0", "abs", "clamp"])
def test_the_kernels_at_the_edges(name, emulated):
    at_the_edges(name, "cpu")


def as_accurate(function, *given):
    exact, backend = function(*(each.double() for each in given)), Backend()
    ours, eager = (
        ((f(*given) - exact).norm() / exact.norm()).item()
        for f in (torch.compile(function, backend=backend), function)
    )
    assert ours <= 2 * eager + (1e-5 if given[0].dtype == torch.float32 else 4e-3)
    assert backend.fused


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layer", ["linear", "addmm", "convolution", "depthwise"])
def test_a_bias_that_cancels_the_product(layer, dtype, device):
    torch.manual_seed(0)
    x, w = torch.randn(16, 64) * 0.5 + 30, torch.randn(32, 64)
    x, w = x.to(device, dtype), w.to(device, dtype).requires_grad_()
    bias = (-30 * w.detach().double().sum(1)).to(dtype).requires_grad_()
    product = {
        "linear": F.linear,
        "addmm": lambda x, w, b: torch.addmm(b, x, w.T),
        "convolution": lambda x, w, b: F.conv1d(x[:, :, None], w[:, :, None], b),
        "depthwise": lambda x, w, b: F.conv1d(torch.stack([x] * 32, 1), w[:, None], b, groups=32),
    }[layer]
    as_accurate(lambda *given: F.silu(product(*given)) * 2, x, w, bias)


def biased_layer(x, w, b):
    return F.gelu(F.linear(x, w, b)) * 2


def test_a_bias_gets_its_gradient_from_the_region(device):
    assert check(biased_layer, [(4, 8), (16, 8), (16,)], device).fused == ["bias + GELU"]


def test_an_infinite_bias_stays_what_it_is():
    def scenario(wrap):
        bias = torch.tensor([-math.inf, 0.0, 1.0], requires_grad=True)
        y = wrap(lambda *given: F.linear(*given) * 2 + 1)(leaf(4, 8), leaf(3, 8), bias)
        return y, torch.autograd.grad(y.sum(), bias)

    agrees(scenario)


def test_second_derivatives_reach_a_bias():
    def scenario(wrap):
        given = leaf(4, 8), leaf(16, 8), leaf(16)
        first = torch.autograd.grad(wrap(biased_layer)(*given).sum(), given, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), given)

    agrees(scenario, rtol=1e-3)


def test_a_variance_at_a_large_mean(device):
    torch.manual_seed(0)
    x = torch.randn(64, 1000, device=device) * 0.01 + 1e4
    as_accurate(lambda x: x.var(-1, keepdim=True) * x, x)


def test_a_variance_whose_sum_would_overflow(device):
    x = torch.tensor([[5e18, -5e18] * 32] * 2, device=device)
    found = torch.compile(lambda x: x / x.var(-1, keepdim=True).sqrt(), backend=Backend())(x)
    torch.testing.assert_close(found, x.sign() * math.sqrt(63 / 64))


def test_a_subnormal_intermediate(device):
    def f(x):
        return x.exp() / x.exp().sum(-1, keepdim=True), (x.exp() * 1e-5 + 1e-40).log()

    agrees(lambda wrap: wrap(f)(torch.full((2, 8), -92.0, device=device)), rtol=1e-3)


def erf_gelu(x):
    return x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))


def tanh_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * x.pow(3.0))))


def spelled_layer_norm(x, w):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (x.var(-1, unbiased=False, keepdim=True) + 1e-5).sqrt() * w[0] + w[1]


NAMED = [
    ("GELU", lambda x, _: erf_gelu(x)),
    ("GELU", lambda x, _: tanh_gelu(x)),
    ("GeGLU", lambda x, up: up * erf_gelu(x)),
    ("GeGLU", lambda x, up: F.gelu(x) * up),
    ("SwiGLU", lambda x, up: x * torch.sigmoid(1.702 * x) * up),
    ("ReGLU", lambda x, up: F.relu(x) * up),
    ("LayerNorm", spelled_layer_norm),
    ("add + RMSNorm", lambda x, r: F.rms_norm(x + r, (16,), r[0], 1e-6)),
    ("RMSNorm", lambda x, w: w[0] * x / (x.square().mean(-1, True) + 1e-6).sqrt()),
    ("L2 norm", lambda x, w: F.normalize(x, dim=-1) * w[0]),
]


@pytest.mark.parametrize(("name", "function"), NAMED)
def test_a_region_has_the_name_that_the_field_gives_it(name, function, device):
    assert check(lambda x, y: (function(x, y), y.sin()), [(4, 16)] * 2, device).fused == [name]


@pytest.mark.no_gpu
def test_the_kernels_of_an_erf_gelu_and_a_bias(emulated):
    check_both_kernels(
        emulated, lambda *given: erf_gelu(F.linear(*given)), [(4, 8), (16, 8), (16,)]
    )


def test_floats_that_change_share_a_graph_and_a_region(device):
    def f(x, update, scale):
        return F.layer_norm(x + update * scale, (8,))

    def scenario(wrap):
        g, given = wrap(f), torch.randn(2, 4, 8, device=device)
        return [g(*given, scale) for scale in (2.0, 0.5, 0.25, 1e300)]

    backend = agrees(scenario)
    assert backend.graphs == 2 and backend.fused[1] == "mul + add + LayerNorm"


def test_a_quotient_that_is_whole(device):
    x = torch.tensor([[41.0, 82.0]] * 2, device=device)
    agrees(lambda wrap: wrap(lambda x: ((x + 0.0) / 41).long())(x))


def test_a_bound_that_the_dtype_rounds(device):
    def scenario(wrap):
        x = torch.tensor([[0.7, 0.1]] * 2, device=device).bfloat16().requires_grad_()
        y = wrap(lambda x: x.clamp(min=0.7) * 2 + x.clamp(max=0.1))(x)
        return torch.autograd.grad(y.sum(), x)

    agrees(scenario)
