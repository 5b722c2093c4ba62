"""Masks that keep attention from torch's fused kernels for no reason."""

import re

import pytest
import torch
from torch.nn import functional as F
from torch_programs import Backend, assert_close, check, long_strides, noise

import normcupy.torch  # noqa: F401 - registers the backends

HEADS = (2, 3, 6, 8)


def places(q, length=6):
    return torch.arange(length, device=q.device)


def causal(q):
    return places(q)[None] <= places(q)[:, None]


def packed(q):
    """As transformers finds the sequences in a row of positions."""
    positions = (places(q) + 0).unsqueeze(0).expand(2, -1)
    sequences = (torch.diff(positions, prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    return (causal(q) & (sequences[:, :, None] == sequences[:, None]))[:, None]


def edited(q):
    mask = causal(q)
    mask[3][1] = False
    return mask


DROPPED = {
    "hides nothing": lambda q: (places(q)[:, None] >= 0).expand(2, 1, 6, 6),
    "one row": lambda q: torch.ones(1, 6, dtype=torch.bool, device=q.device),
    "causal": causal,
    "triangle": lambda q: torch.ones(6, 6, dtype=torch.bool, device=q.device).tril(),
    "packed": packed,
}
KEPT = {
    "window": lambda q: causal(q) & (places(q)[:, None] - places(q) < 3),
    "the future": lambda q: causal(q).T,
    "looks ahead": lambda q: places(q)[None] <= places(q)[:, None] + 1,
    "padding": lambda q: (places(q) < 4).expand(6, 6),
    "first key only": lambda q: (places(q) < 1)[None],
    "differs by sample": lambda q: causal(q) | (places(q, 2) > 0).view(2, 1, 1, 1),
    "from data": lambda q: causal(q) & (q[0, 0, :, :1] < 100),
    "edited": edited,
    "ones are added": lambda q: causal(q).to(q.dtype),
}


def attention(make_mask, **options):
    def attend(q, k, v):
        y = F.scaled_dot_product_attention(q, k, v, make_mask(q), **options)
        return y.transpose(1, 2).contiguous().view(2, y.shape[2], -1) * 2 + 1

    return attend


@pytest.mark.parametrize("case", DROPPED | KEPT)
def test_a_mask_goes_only_if_attention_can_do_without(case, device):
    attend = attention((DROPPED | KEPT)[case], scale=0.7)
    check(attend, [HEADS] * 3, device)
    code = check(attend, [HEADS] * 3, device, learned=False).code
    assert ("rerouted" in code) == (case in DROPPED)
    assert ("arange" in code) == (case in KEPT)


@pytest.mark.parametrize("case", ["hides nothing", "packed", "window"])
def test_under_inductor(case, device):
    check(attention((DROPPED | KEPT)[case]), [HEADS] * 3, device, backend="normcupy_inductor")


def test_a_triangle_over_more_keys_than_queries_stays(device):
    attend = attention(lambda q: places(q, 9)[None] <= places(q)[:, None] + 3)
    check(attend, [HEADS, (2, 3, 9, 8), (2, 3, 9, 8)], device)


def test_a_mask_of_a_changing_length_stays(device):
    def window(q):
        rows = places(q, q.shape[2])
        return (rows[:, None] - rows).abs() < 6

    attend, backend = attention(window), Backend()
    for length in (5, 6, 9):
        check(attend, [(2, 3, length, 8)] * 3, device, backend=backend)
    assert backend.graphs == 2


def test_a_mask_with_another_reader_is_still_made(device):
    def attend(q, k, v):
        mask = causal(q)
        return F.scaled_dot_product_attention(q, k, v, mask) * mask.sum(-1, keepdim=True)

    assert "rerouted" in check(attend, [HEADS] * 3, device).code


def test_dropout_draws_the_same_numbers(device):
    attend = attention(causal, dropout_p=0.5)
    given, results = noise([HEADS] * 3, device, learned=False), []
    for function in (attend, torch.compile(attend, backend=Backend())):
        function(*given)
        torch.manual_seed(0)
        results.append(function(*given))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("backend", ["normcupy", "normcupy_inductor"])
@pytest.mark.parametrize("case", ["hides nothing", "causal"])
def test_the_result_keeps_its_strides_in_sixteen_bits(case, backend, device):
    def attend(q, k, v):
        heads = (each.transpose(1, 2) for each in (q, k, v))
        y = F.scaled_dot_product_attention(*heads, DROPPED[case](q))
        return y, y.transpose(1, 2).reshape(2, 6, -1)

    given = noise([(2, 6, 3, 64)] * 3, device, torch.bfloat16)
    exact = attend(*(each.double() for each in given))
    found = torch.compile(attend, backend=backend)(*given)
    for ours, eager, right in zip(found, attend(*given), exact, strict=True):
        assert ours.stride() == eager.stride()
        assert (ours - right).norm() <= 2**-8 * right.norm()


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_a_scale_that_is_not_positive(scale, device):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, causal(q), scale=scale) + q + k

    check(attend, [HEADS] * 3, device)


@pytest.mark.parametrize("backend", ["normcupy", "normcupy_inductor"])
def test_the_result_can_be_updated_where_the_models_can(backend):
    def attend(q, k, v):
        with torch.no_grad():
            frozen = F.scaled_dot_product_attention(q, k, v, causal(q))
        frozen += q
        by_math = F.scaled_dot_product_attention(q, k, v, causal(q)[None])
        by_math[:, 0] = 0
        return frozen, by_math

    check(attend, [HEADS] * 3, backend=backend)


def test_attention_keeps_its_second_derivative():
    def penalty_gradient(function, dtype):
        q, k, v = noise([HEADS] * 3, dtype=dtype)
        (first,) = torch.autograd.grad(function(q, k, v).sin().sum(), q, create_graph=True)
        return torch.autograd.grad(first.square().sum(), k)[0]

    attend = attention(lambda q: causal(q)[None])
    found = penalty_gradient(torch.compile(attend, backend=Backend()), torch.float32)
    assert_close(found, penalty_gradient(attend, torch.float64), 1e-5)


@pytest.mark.parametrize("backend", ["normcupy", "normcupy_inductor"])
@pytest.mark.parametrize(("queries", "keys"), [(24, 24), (1, 40), (13, 21)])
def test_a_bias_with_adjacent_heads_does_not_need_the_math_back_end(queries, keys, backend, device):
    def attend(q, k, v, table):
        y = F.scaled_dot_product_attention(q, k, v, table.permute(2, 0, 1)[None])
        return y, y.transpose(1, 2).contiguous().view(2, queries, -1)

    shapes = [(2, 4, queries, 64), (2, 4, keys, 64), (2, 4, keys, 64), (queries, keys, 4)]
    given = noise(shapes, device, torch.bfloat16, learned=False)
    given[3][:, -3:] = given[3][0, :, 1] = -torch.inf  # padding, and a row that sees nothing
    compiled = torch.compile(attend, backend=backend)
    compiled(*given)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        found = compiled(*given)
    ops = {event.name for event in trace.events()}
    assert any(re.search("scaled_dot_product_(flash|efficient|cudnn)", name) for name in ops)
    exact = attend(*(each.double() for each in given))
    for ours, eager, right in zip(found, attend(*given), exact, strict=True):
        assert long_strides(ours) == long_strides(eager)
        assert (ours - right).norm() <= 2**-8 * right.norm()


def test_a_float32_bias_stays_with_the_math_back_end(device):
    def attend(q, table):
        return F.scaled_dot_product_attention(q, q, q, table.permute(2, 0, 1)[None])

    q, table = noise([(1, 4, 8, 64), (8, 8, 4)], device, learned=False)
    backend, exact = Backend(), attend(q.double(), table.double())
    assert_close(torch.compile(attend, backend=backend)(q.bfloat16(), table), exact, 2**-8)
    assert "rerouted" not in backend.code
