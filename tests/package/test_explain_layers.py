"""`explain` takes each framework's layers, and gives the plan of the op that they call."""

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
