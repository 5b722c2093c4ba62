"""Checkpoints, custom Functions and flex attention within a captured graph."""

import functools

import pytest
import torch
from eager import agrees, leaf, our_masks
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch_programs import Backend

import normcupy.torch  # noqa: F401 - registers the backends
from normcupy.torch import _rewrite


def layer(x, w):
    return F.layer_norm(x + F.dropout(F.linear(F.silu(x * 2), w), 0.5), (8,))


def keeping_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


def resized(x, w):
    """Nothing in its graph is fused."""
    return checkpoint(layer, x.clone().unsqueeze_(0), w, use_reentrant=False)


once = functools.partial(checkpoint, use_reentrant=False)
CHECKPOINTED = {
    "plain": lambda x, w: once(layer, x, w),
    "reentrant": lambda x, w: checkpoint(layer, x, w, use_reentrant=True),
    "nested": lambda x, w: once(lambda h: layer(once(layer, h, w), w), x),
    "selective": lambda x, w: once(layer, x, w, context_fn=keeping_products),
    "in a graph that is left": resized,
}


def gradients(function, device="cpu"):
    x, w = leaf(4, 8, device=device), leaf(8, 8, device=device)
    (y := function(x, w)).sin().sum().backward()
    return y, x.grad, w.grad, torch.rand(2, device=device)


@pytest.mark.parametrize("name", CHECKPOINTED)
def test_a_checkpoints_second_pass_draws_the_same_mask(name, device):
    function = CHECKPOINTED[name]
    agrees(lambda wrap: gradients(wrap(function), device), fuses=function is not resized)


@our_masks()
def test_a_checkpoint_is_right_if_rewriting_fails(monkeypatch):
    monkeypatch.setattr(_rewrite.warm_up, "compile_ahead", lambda *_: 1 / 0)
    found = []
    for function in (layer, torch.compile(CHECKPOINTED["plain"], backend="normcupy")):
        torch.manual_seed(0)
        found.append(gradients(function))
    torch.testing.assert_close(*found)


def test_a_checkpoint_saves_only_its_inputs():
    saved, compiled = [], torch.compile(CHECKPOINTED["plain"], backend=Backend())
    x, w = leaf(4, 8), leaf(8, 8)
    compiled(x, w)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compiled(x, w)
    assert {each.data_ptr() for each in saved if each.numel()} == {x.data_ptr(), w.data_ptr()}


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_model_with_gradient_checkpointing(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}

    def scenario(wrap):
        config = transformers.AutoConfig.for_model(family, **sizes, use_cache=False)
        model = transformers.AutoModel.from_config(config).train()
        model.gradient_checkpointing_enable()
        wrap(model)(torch.arange(12).view(2, 6))[0].sin().sum().backward()
        return [each.grad for each in model.parameters()]

    agrees(scenario)


def test_a_nested_compile_region_is_fused_and_has_second_derivatives():
    inner = torch.compiler.nested_compile_region(lambda x, w: F.silu(x * w) * 2)

    def scenario(wrap):
        x, w = leaf(4, 8), leaf(8)
        y = wrap(lambda x, w: inner(inner(x, w), w))(x, w)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), w)

    agrees(scenario)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, cotangent):
        return 3 * ctx.saved_tensors[0] ** 2 * cotangent


def cubed(x, w):
    return F.silu(Cube.apply(F.linear(x, w)) * 0.1) * 2


def test_a_custom_function_has_its_gradient(device):
    agrees(lambda wrap: gradients(wrap(cubed), device))


@pytest.mark.parametrize("function", [cubed, lambda x, w: once(cubed, x, w)])
def test_a_custom_function_refuses_a_gradient_penalty(function):
    y = torch.compile(function, backend=Backend())(x := leaf(4, 8), leaf(8, 8))
    with pytest.raises(RuntimeError, match=r"no second derivative.*exclude="):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@pytest.mark.gpu
def test_flex_attention_holds_no_scores():
    from torch.nn.attention.flex_attention import flex_attention

    q = torch.randn(1, 2, 4096, 64, device="cuda", dtype=torch.bfloat16)
    compiled = torch.compile(lambda q: flex_attention(q, q, q), backend="normcupy")
    compiled(q)
    torch.cuda.reset_peak_memory_stats()
    before, found = torch.cuda.memory_allocated(), compiled(q)
    assert torch.cuda.max_memory_allocated() - before < 4096 * 4096
    exact = F.scaled_dot_product_attention(*[q.double()] * 3)
    assert (found - exact).norm() <= 2**-7 * exact.norm()
