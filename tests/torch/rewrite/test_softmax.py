"""Softmax and log-softmax within regions, against eager torch."""

import math

import pytest
import torch
import torch.nn.functional as F
from eager import agrees, leaf


def attention(scores, mask):
    weights = F.softmax(scores * 0.5 + mask, dim=-1, dtype=torch.float32)
    return F.dropout(weights, 0.25)


FUSED = {
    "attention": attention,
    "module": lambda x, mask: torch.nn.Softmax(-1)(x + mask) * x,
    "log": lambda x, mask: torch.log_softmax(x * 1e4 + mask, 2),
    "transposed": lambda x, mask: (x.transpose(0, 1) * 2).softmax(-1) * 3,
    "of a slice": lambda x, mask: x[..., 1:9].log_softmax(dim=-1) * x[..., :1],
    "expanded": lambda x, mask: x[..., :1].expand_as(x).softmax(-1) * x,
    "two": lambda x, mask: x.softmax(-1) * (x * x).log_softmax(-1),
}
LEFT = {
    "alone": lambda x, mask: x.log_softmax(-1),
    "its result is saved anyway": lambda x, mask: (x + mask).softmax(-1),
    "another axis": lambda x, mask: x.softmax(1) * 2,
    "narrowed first": lambda x, mask: x.softmax(-1, torch.bfloat16).float() * 2,
}


def results(function, device="cpu", width=24):
    x, mask = leaf(3, 5, width, device=device), torch.zeros(5, width, device=device)
    mask[1, 3:] = mask[2] = -math.inf
    y = function(x, mask)
    return y, torch.tensor(y.stride()), torch.autograd.grad(y, x, torch.rand_like(y) / 100)


def has_softmax(backend):
    return ["softmax" in each for each in backend.fused].count(True)


@pytest.mark.parametrize("name", FUSED | LEFT)
def test_programs(name, device):
    backend = agrees(lambda wrap: results(wrap((FUSED | LEFT)[name]), device), fuses=False)
    assert has_softmax(backend) == (name in FUSED)


@pytest.mark.no_gpu
def test_attention_weights_on_the_kernels(emulated):
    before = len(emulated.launches)
    assert agrees(lambda wrap: results(wrap(attention))).fused == ["mul + add + softmax + dropout"]
    assert len(emulated.launches) == before + 2


def test_a_width_that_changes_is_left_to_torch():
    backend = agrees(lambda wrap: [results(wrap(FUSED["module"]), width=n) for n in (24, 9, 11)])
    assert has_softmax(backend) == 1


def test_second_derivatives():
    def scenario(wrap):
        y = wrap(FUSED["two"])(x := leaf(4, 8), None)
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    assert has_softmax(agrees(scenario))
