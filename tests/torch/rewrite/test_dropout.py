"""Dropout within regions, against eager torch with the oracle's masks."""

import re

import pytest
import torch
import torch.nn.functional as F
from eager import agrees, leaf
from torch.utils.checkpoint import checkpoint
from torch_programs import Backend


def add_and_norm(x, r):
    return F.layer_norm(F.dropout(x, 0.25) + r, (24,))


def in_two_regions(x, r):
    h = F.dropout(x, 0.5)
    return (h * 2 + r).cumsum(-1) * h.transpose(0, 1).flip(0).mean() + h


def rotated(x, r):
    h = F.dropout(x, 0.5)
    return h * r + torch.cat([-h[..., 12:], h[..., :12]], -1) * r


def in_pieces(x, r):
    h = F.dropout(x, 0.3)
    return torch.cat([h[..., 3:], r, h[..., 1:20:2] * 2], -1)


def updated(x, r):
    h = F.dropout(x, 0.5)
    h += r
    h[0] *= 2
    return h


def many(x, r):
    for _ in range(10):
        x = F.dropout(x, 0.05) + r
    return x


PROGRAMS = {
    "alone": lambda x, r: F.dropout(x, 0.1) @ r.mT,
    "add and norm": add_and_norm,
    "two regions": in_two_regions,
    "rotated": rotated,
    "pieces": in_pieces,
    "updated": updated,
    "many": many,
    "twins": lambda x, r: F.dropout(x, 0.5) @ F.dropout(r, 0.5).mT,
    "of a transpose": lambda x, r: F.dropout(x.mT, 0.5) + r.mT,
    "transposed": lambda x, r: F.dropout(x + r, 0.5).mT.contiguous(),
    "broadcast": lambda x, r: F.dropout(x[0, :, :1], 0.5) * r,
    "expanded": lambda x, r: F.dropout(x[:1].expand_as(r), 0.5) * r,
    "one element": lambda x, r: F.dropout(x.sum(), 0.1) * r * r,
    "guessed strides": lambda x, r: F.dropout(x.mT.roll(1, 0), 0.5) * r.mT,
    "float64": lambda x, r: add_and_norm(x.double(), r.double()),
}


def results(function, device="cpu", length=8, learns=True):
    x, r = (leaf(3, length, 24, device=device).requires_grad_(learns) for _ in range(2))
    y = function(x, r)
    gradients = torch.autograd.grad(y, (x, r), torch.randn_like(y)) if learns else ()
    return y, torch.tensor(y.stride()), gradients


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name, device):
    agrees(lambda wrap: results(wrap(PROGRAMS[name]), device))


@pytest.mark.no_gpu
@pytest.mark.parametrize("name", ["add and norm", "rotated", "pieces", "twins", "transposed"])
def test_programs_on_the_kernels(name, emulated):
    before = len(emulated.launches)
    agrees(lambda wrap: results(wrap(PROGRAMS[name]), length=32, learns=name != "transposed"))
    assert len(emulated.launches) > before


def test_dropout_add_and_norm_are_one_region_that_saves_only_their_sum(device):
    backend, saved = Backend(), []
    x, r = leaf(8, 24, device=device), leaf(8, 24, device=device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        torch.compile(add_and_norm, backend=backend)(x, r)
    assert backend.fused == ["dropout + add + LayerNorm"]
    assert [t.nbytes for t in saved if t.numel() >= x.numel()] == [x.nbytes]


@pytest.mark.parametrize("name", ["pieces", "of a transpose"])
def test_other_lengths(name, device):
    agrees(lambda wrap: [results(wrap(PROGRAMS[name]), device, n) for n in (8, 5, 7)])


def test_rows_that_change_their_length(device):
    def scores(x, r):
        return F.dropout(x @ r.mT, 0.5) @ r

    agrees(lambda wrap: [results(wrap(scores), device, n) for n in (8, 5, 6)])


@pytest.mark.parametrize("learns", [False, True])
def test_a_dropout_that_is_in_no_region_may_be_updated(learns, device):
    function = torch.compile(lambda x: F.dropout(x, 0.5), backend=Backend(), dynamic=True)
    x = leaf(4, 6, device=device)
    with torch.set_grad_enabled(learns):
        y = function(x)
    expected = y.detach() * (1 + learns)
    y *= x
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], expected)
    assert not y.detach_().requires_grad


def test_the_input_of_a_dropout_may_be_updated(device):
    def function(x, r):
        y = F.dropout(h := x * r, 0.5)
        return y + h.mul_(2)

    agrees(lambda wrap: results(wrap(function), device), fuses=False)


def test_second_derivatives_use_the_same_mask(device):
    def scenario(wrap):
        x, r = leaf(8, 24, device=device), leaf(8, 24, device=device)
        y = wrap(add_and_norm)(x, r)
        (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), (x, r))

    agrees(scenario)


def test_masks_have_their_rate_and_are_independent_and_repeatable(device):
    function = torch.compile(lambda x: [F.dropout(x, 0.25) for _ in range(2)], backend=Backend())
    x = torch.ones(256, 256, device=device)
    torch.manual_seed(3)
    masks = torch.stack([*function(x), *function(x)]).flatten(1)
    torch.manual_seed(3)
    assert torch.equal(function(x)[0].flatten(), masks[0])
    torch.testing.assert_close(masks.unique().cpu(), torch.tensor([0, 4 / 3]))
    # These bounds are five standard deviations.
    assert ((masks == 0).float().mean(1) - 0.25).abs().max() < 5 * 0.433 / 256
    assert (masks.corrcoef().cpu() - torch.eye(4)).abs().max() < 5 / 256


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.dropout(x, 0.5)

    @staticmethod
    def backward(ctx, g):
        return g


def left_in_training(x, r):
    h = x * 1
    if h.requires_grad:
        h.unsqueeze_(0).squeeze_(0)
    return add_and_norm(h, r)


@pytest.mark.parametrize(
    "function", [add_and_norm, left_in_training, lambda x, r: Noisy.apply(x) * r]
)
def test_both_graphs_of_a_reentrant_checkpoint_draw_one_mask(function, device):
    def scenario(wrap):
        x, r = leaf(8, 24, device=device), leaf(8, 24, device=device)
        (y := checkpoint(wrap(function), x, r, use_reentrant=True)).sin().sum().backward()
        return y, x.grad, r.grad

    agrees(scenario)


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_a_new_mask():
    function = torch.compile(lambda x: F.dropout(x, 0.5) + 1, backend=Backend())
    x, graph = torch.ones(64, 64, device="cuda"), torch.cuda.CUDAGraph()
    function(x)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        y = function(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert 0.4 < (y != first).float().mean() < 0.6


def test_a_later_dropout_is_stored_with_its_input(device):
    def lora(x, r):
        h = F.silu(x) * r
        return h @ r.mT + F.dropout(h.clone(), 0.5) @ x.mT

    backend = agrees(lambda wrap: [results(wrap(lora), device, n) for n in (8, 5)])
    assert backend.fused == ["SwiGLU + dropout"] * 2


def test_a_returned_input_of_a_later_dropout_gets_its_gradient():
    def lora(x, r):
        return (h := F.silu(x) * r), h @ r.mT + F.dropout(h, 0.5) @ x.mT

    def scenario(wrap):
        h, y = wrap(lora)(leaf(8, 24), leaf(8, 24))
        return torch.autograd.grad(y.sum(), h)

    agrees(scenario)


def test_keys_are_drawn_together_but_not_past_another_draw():
    def function(x, r):
        h = F.dropout(F.dropout(x, 0.5) + r, 0.5)
        return F.dropout(h + torch.rand_like(h), 0.5)

    backend = agrees(lambda wrap: results(wrap(function)))
    assert re.findall(r"dropout_keys\((\d)", backend.code) == ["2", "1"]
