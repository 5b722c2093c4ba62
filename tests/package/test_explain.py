"""`explain` takes the layers of each framework, and gives the plan of the op that they call."""

import pytest
import torch

import normcupy as nc


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: nc.torch.RMSNorm(16), lambda m, x: nc.rms_norm(x, m.weight)),
        (lambda: nc.torch.LayerNorm(16), lambda m, x: nc.layer_norm(x, m.weight, m.bias)),
        (lambda: nc.torch.GroupNorm(2, 8), lambda m, x: nc.group_norm(x, 2, m.weight, m.bias)),
        (lambda: nc.torch.GeGLU(), lambda m, x: nc.geglu(x)),
    ],
)
def test_torch_modules(device, make, call):
    module, x = make().to(device), torch.ones(2, 8, 4, 16, device=device)
    explanation = nc.explain(module, x)
    assert explanation.steps
    assert explanation == nc.explain(lambda x: call(module, x), x)


def test_a_method_that_explain_cannot_follow_is_named():
    with pytest.raises(AttributeError, match=r"own ops, and \.sum is not"):
        nc.explain(lambda x: nc.rms_norm(x).sum(), torch.ones(4))


def test_flax_layers_among_other_code_that_is_compiled_already():
    jax, nnx = pytest.importorskip("jax"), pytest.importorskip("flax.nnx")
    layer, x = nc.flax.LayerNorm(16, rngs=nnx.Rngs(0)), jax.numpy.ones((4, 16))
    explanation = nc.explain(layer, x)
    assert len(explanation.steps) == 1
    assert explanation == nc.explain(nc.layer_norm, x, x[0], x[0])
    assert explanation.on_gpu == (jax.default_backend() == "gpu")

    block = jax.jit(lambda x: nc.swiglu(layer(x) @ x.T))
    block(x)
    assert len(nc.explain(block, x).steps) == 2


@pytest.mark.parametrize("make", [lambda s: nc.FP8(scale=s), nc.INT8, nc.NVFP4])
def test_a_format_whose_scale_is_an_array(device, make):
    x, scale = torch.ones(4, 64, device=device), torch.ones((), device=device)
    assert len(nc.explain(nc.rms_norm, x, quantize=make(scale)).steps) == 1
