"""A region that is too hard is cut or left, and the rest of its graph still fuses."""

import pytest
import torch
from eager import agrees
from torch.nn import functional as F

from normcupy._formula import graph
from normcupy.torch import _rewrite
from normcupy.torch._rewrite.fusion import grouping
from normcupy.torch._rewrite.graph import verify


def pairwise_sum(x):
    while x.shape[-1] > 1:
        x = x[..., ::2] + x[..., 1::2]
    return x


def rotated_doublings(x):
    a, b = x[:, :8].chunk(2, -1)
    for _ in range(21):
        b = b + b
    return torch.cat([b, a], -1) * 1e-6


def long_chain(x):
    x = x[:, :8]
    for _ in range(39):
        x = (x**8).tanh()
    return x


def many_variances(x):
    x = x[:, :8]
    for _ in range(4):
        x = x * x.var(-1, keepdim=True).tanh()
    return x


@pytest.mark.parametrize("function", [pairwise_sum, rotated_doublings, long_chain, many_variances])
def test_the_work_of_rewriting_is_bounded(function, monkeypatch):
    made, make = [], graph._node
    monkeypatch.setattr(graph, "_node", lambda *given: made.append(None) or make(*given))
    agrees(lambda wrap: wrap(function)(torch.randn(2, 1 << 13)), rtol=1e-3, atol=1e-3)
    assert len(made) < 20_000


def test_a_fault_in_one_region_leaves_the_others_fused(monkeypatch, caplog):
    def f(x):
        return (x * 2 + 1).tanh().cumsum(-1), F.layer_norm(x + 1, (8,))

    def failing(light, pieces):
        return describe(light, pieces) if pieces[0].row else 1 / 0

    describe = grouping.describe_region
    monkeypatch.setattr(grouping, "describe_region", failing)
    monkeypatch.setattr(verify, "IS_ON", False)
    backend = agrees(lambda wrap: wrap(f)(torch.randn(4, 8)))
    assert backend.fused == ["add + LayerNorm"]
    assert "ZeroDivisionError" in backend.left[0] and "ZeroDivisionError" in caplog.text


def test_a_pass_that_fails_is_skipped(monkeypatch, caplog):
    def failing(graph):
        graph.output_node().args = ((),)
        raise KeyError

    monkeypatch.setattr(_rewrite, "PASSES", (*_rewrite.PASSES, (failing, {"eager"})))
    monkeypatch.setattr(verify, "IS_ON", False)
    agrees(lambda wrap: wrap(lambda x: F.layer_norm(x + 1, (8,)))(torch.randn(4, 8)))
    assert "skips its pass failing" in caplog.text


def masked_attention(x):
    q = F.layer_norm(x, (8,))
    with torch.autocast("cpu"):
        return F.scaled_dot_product_attention(q, x, x, torch.ones(4, 4, dtype=torch.bool).tril())


def squared_complex(x):
    z = torch.view_as_complex(x.unflatten(-1, (4, 2)))
    return F.silu(torch.view_as_real(z * z)) * 2


def added_to_a_size(x_dual):
    total = x_dual.shape[0]
    total += x_dual * 2
    return F.linear(torch.flatten(input=F.silu(total) * 2, start_dim=0, end_dim=1), x_dual[0, 0])


@pytest.mark.parametrize("function", [masked_attention, squared_complex, added_to_a_size])
def test_unusual_spellings_are_fused(function):
    def scenario(wrap):
        compiled = wrap(function)
        return [compiled(torch.randn(batch, 2, 4, 8)) for batch in (2, 3)]

    agrees(scenario, rtol=2e-2, atol=2e-2)
