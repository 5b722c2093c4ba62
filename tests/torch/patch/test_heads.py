"""Linear layers whose number of outputs 8 does not divide."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_programs import Backend

import normcupy.torch as nct
from normcupy.torch._rewrite.runtime import odd_linear


@pytest.fixture(autouse=True)
def windowed(monkeypatch):
    """Lets small layers on any device use windows, and counts the calls that do."""
    monkeypatch.setattr(odd_linear, "FEWEST_ROWS", 8)
    monkeypatch.setattr(odd_linear, "FEWEST_OUTPUTS", 128)
    monkeypatch.setattr(odd_linear, "_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(odd_linear, "_result", counted := mock.Mock(wraps=odd_linear._result))
    return counted


def signs(*shape):
    """Sums of their products are so small that bfloat16 holds them exactly."""
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def heads(outputs=131, bias=True, device="cpu", dtype=torch.bfloat16):
    plain = nn.Linear(16, outputs, bias)
    for parameter in plain.parameters():
        parameter.data = signs(*parameter.shape).to(device, dtype)
    nct.patch(patched := copy.deepcopy(plain))
    return patched, plain


def step(head, *shape, call=nn.Linear.__call__):
    x = signs(*shape, 16).to(head.weight).requires_grad_()
    y = call(head, x)
    learned = [each for each in (x, *head.parameters()) if each.requires_grad]
    return y, torch.tensor(y.stride()), *torch.autograd.grad(y, learned, signs(*y.shape).to(y))


def assert_same_steps(layers, *shape, **options):
    found, expected = (step(each, *shape, **options) for each in layers)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("outputs", range(129, 136))
def test_every_remainder(outputs, device, windowed):
    for bias, shape in ((True, (2, 8)), (False, (19,)), (True, (3, 1, 5))):
        assert_same_steps(heads(outputs, bias, device), *shape)
    assert windowed.call_count == 3


def test_autocast_and_a_frozen_weight(device, windowed):
    with torch.autocast(device, torch.float16):
        assert_same_steps(layers := heads(device=device, dtype=torch.float32), 3, 7)
    for each in layers:
        each.half().weight.requires_grad_(False)
    assert_same_steps(layers, 3, 7)
    assert windowed.call_count == 2


def test_logits_may_be_flattened_updated_and_transposed(windowed):
    def call(head, x):
        y = head(x)
        y.view(-1)[::3] *= 2
        return y.mT.contiguous()

    assert_same_steps(heads(), 2, 9, call=call)
    assert windowed.called


def test_logits_are_no_view(windowed):
    patched, _ = heads(bias=False)
    assert not patched(signs(2, 9, 16).bfloat16()).detach_().requires_grad
    assert windowed.called


def test_the_edges_may_cancel_the_windows(device):
    patched, _ = heads(device=device, dtype=torch.float16)
    patched.weight.data.fill_(300)
    x = torch.ones(16, 16).to(patched.weight).requires_grad_()
    cotangent = torch.zeros_like(y := patched(x))
    cotangent[:, 130], cotangent[:, 60] = 300, -299
    assert torch.equal(torch.autograd.grad(y, x, cotangent)[0], torch.full_like(x, 300))


@pytest.mark.gpu
def test_float16_accumulation_may_be_allowed(float16_accumulation):
    assert_same_steps(heads(device="cuda", dtype=torch.float16), 19)


def test_an_export_takes_any_count_of_rows():
    patched, plain = heads()
    few, many = (signs(rows, 16).bfloat16() for rows in (3, 20))
    program = torch.export.export(patched, (few,), dynamic_shapes=({0: torch.export.Dim("n")},))
    assert torch.equal(program.module()(many), plain(many))


def test_an_infinite_cotangent_reaches_only_its_row_and_column(device):
    found = []
    for head in heads(device=device):
        x = torch.ones(16, 16).to(head.weight).requires_grad_()
        head.weight.data.fill_(1)
        cotangent = torch.zeros_like(y := head(x))
        cotangent[1, 7] = cotangent[2, 0] = cotangent[7, 129] = torch.inf
        found.append(torch.autograd.grad(y, (x, head.weight), cotangent))
    torch.testing.assert_close(*found)


def test_second_and_batched_derivatives():
    def derivatives(head):
        x = signs(9, 16).bfloat16().requires_grad_()
        y, given = head(x), (x, head.weight)
        seeds = signs(2, *y.shape).bfloat16()
        batched = torch.autograd.grad(y, given, seeds, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y, given, seeds[0], create_graph=True)
        return batched, torch.autograd.grad(sum(each.sum() for each in first), given)

    for dtype in (torch.bfloat16, torch.float32):
        with torch.autocast("cpu"):
            torch.testing.assert_close(*map(derivatives, heads(dtype=dtype)), rtol=0, atol=0)


def test_torch_runs_what_must_be_seen_or_refused(windowed, monkeypatch):
    patched, _ = layers = heads()
    assert_same_steps(layers, 9, call=lambda head, x: checkpoint(head, x, use_reentrant=False))
    with FlopCounterMode(display=False) as counter:
        patched(x := torch.ones(9, 16).bfloat16())
    assert counter.get_total_flops() == 2 * 9 * 16 * 131
    for wrong in (x.float(), x[:, :8].contiguous()):
        with pytest.raises(RuntimeError, match=r"dtype|shapes"):
            patched(wrong)
    monkeypatch.setattr(F, "linear", lambda x, *_: x)
    assert patched(x) is x
    assert not windowed.called


def test_pickling_and_unpatching():
    patched, _ = heads()
    assert type(pickle.loads(pickle.dumps(patched))) is nn.Linear is not type(patched)
    nct.unpatch(patched)
    assert type(patched) is nn.Linear


def test_a_head_within_a_graph(device, windowed):
    def call(head, x):
        return F.linear(x.relu() * 2, head.weight, head.bias)

    _, plain = heads(device=device)
    found = step(plain, 2, 9, call=torch.compile(call, backend=Backend()))
    torch.testing.assert_close(found, step(plain, 2, 9, call=call), rtol=0, atol=0)
    assert windowed.called


@pytest.mark.gpu
def test_gpt2s_head_is_as_accurate_as_torchs(windowed):
    torch.manual_seed(0)
    shapes = (2051, 768), (50257, 768), (2051, 50257)
    *given, cotangent = (torch.randn(each, device="cuda").bfloat16() for each in shapes)
    found = []
    for function, dtype in ((odd_linear.odd_linear, torch.bfloat16), (F.linear, torch.float64)):
        y = function(*(leaves := [each.to(dtype).requires_grad_() for each in given]))
        found.append((y, *torch.autograd.grad(y, leaves, cotangent.to(dtype))))
    for ours, exact in zip(*found, strict=True):
        assert (ours - exact).norm() < 2**-8 * exact.norm()
    assert windowed.called
