"""A patched model has the second derivatives of the model that it was."""

import pytest
import torch
from patching import TOKENS, assert_near, kinds_in, regions_run, scrambled, small_model
from torch.nn.attention import SDPBackend, sdpa_kernel

import normcupy.torch as nct


def flat(tensors):
    return torch.cat([each.flatten() for each in tensors])


def assert_same_second_derivatives(model, x, run, kinds):
    """`run(call, x)` calls the model by `call`, and gives a tensor."""
    parameters = dict(model.named_parameters())
    directions = {name: torch.randn_like(each) for name, each in parameters.items()}

    def loss(parameters, x=x):
        def call(*args, **kwargs):
            return torch.func.functional_call(model, parameters, args, kwargs)

        return run(call, x).sin().sum()

    def derivatives():
        leaf, trained = x.clone().requires_grad_(), [*parameters.values()]
        (dx,) = torch.autograd.grad(loss(parameters, leaf), leaf, create_graph=True)
        penalty = torch.autograd.grad(dx.square().sum(), trained, materialize_grads=True)
        forward = torch.func.jvp(torch.func.grad(loss), (parameters,), (directions,))[1]
        _, reverse = torch.autograd.functional.hvp(
            lambda *given: loss(dict(zip(parameters, given, strict=True))),
            tuple(trained),
            tuple(directions.values()),
        )
        return flat(penalty), flat(forward.values()), flat(reverse)

    # torch's fused attention has no second derivative.
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        before = derivatives()
        nct.patch(model, blocks=False)
        with regions_run() as regions:
            loss(parameters)
        after = derivatives()
    assert kinds_in(regions) == kinds
    for ours, theirs in zip(after, before, strict=True):
        assert_near(ours, theirs, 1e-4)


def test_llama(device):
    model = small_model("llama").to(device)
    x = model.get_input_embeddings()(TOKENS.to(device)).detach()
    assert_same_second_derivatives(
        model, x, lambda call, x: call(inputs_embeds=x).logits, {"rmsnorm", "silu"}
    )


@pytest.mark.parametrize("time_embedding_norm", ["default", "scale_shift"])
def test_a_resnet_block(device, diffusers, time_embedding_norm):
    from diffusers.models.resnet import ResnetBlock2D

    torch.manual_seed(0)
    block = ResnetBlock2D(
        in_channels=8,
        out_channels=16,
        temb_channels=4,
        groups=4,
        time_embedding_norm=time_embedding_norm,
    )
    x, time = torch.randn(2, 8, 5, 5, device=device), torch.randn(2, 4, device=device)
    assert_same_second_derivatives(
        scrambled(block).to(device), x, lambda call, x: call(x, time), {"groupnorm", "silu"}
    )
