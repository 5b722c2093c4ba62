"""Attention to keys and values that the model repeats for each head."""

import pytest
import torch
import torch.nn.functional as F
from eager import agrees
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_programs import Backend, assert_close, check, noise, with_gradients


def shapes(length=24):
    return [(2, length, heads, 64) for heads in (6, 2, 2)]


def repeated(x):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, 3, length, width).reshape(batch, -1, length, width)


def padding(q):
    places = torch.arange(length := q.shape[2], device=q.device)
    kept = places < length - 5 * torch.arange(2, device=q.device).view(2, 1, 1, 1)
    return kept & (places <= places[:, None])


def attention(make_mask=padding, **options):
    def attend(*given):
        q, k, v = (each.transpose(1, 2) * 0.5 + 0.25 for each in given)
        y = F.scaled_dot_product_attention(q, repeated(k), repeated(v), make_mask(q), **options)
        return y.transpose(1, 2).contiguous().flatten(2)

    return attend


WAYS = {
    "padding": attention(scale=0.2),
    "causal": attention(lambda q: None, is_causal=True),
    "rows with nothing to see": attention(lambda q: padding(q).flip(-2, -1).mT),
    "a bias for each head": attention(lambda q: q.detach()[..., : q.shape[2]].contiguous()),
}


@pytest.fixture
def calls(monkeypatch):
    """The number of the keys' heads in each call of attention, and the back end that ran it."""
    found, original = [], F.scaled_dot_product_attention

    class Functional:
        @staticmethod
        def scaled_dot_product_attention(q, k, *rest, **options):
            for each in (k, rest[0]):
                steps = each.storage_offset(), *each.stride()[:-1]
                assert not any(step * each.itemsize % 16 for step in steps)
            y = original(q, k, *rest, **options)
            found.append((k.shape[1], y.grad_fn and "ScaledDotProduct" in y.grad_fn.name()))
            return y

    for name in ("groups", "decoding"):
        monkeypatch.setattr(f"normcupy.torch._rewrite.passes.{name}.functional", Functional)
    return found


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_keys_are_not_repeated(way, learned, calls):
    check(WAYS[way], shapes(), learned=learned)
    assert calls == [(2, learned or None)]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("way", ["padding", "causal", "a bias for each head"])
def test_16_bits_at_any_length_never_go_to_the_math_back_end(way, autocast, device, calls):
    function = torch.compile(WAYS[way], backend=Backend(), fullgraph=True)
    for length in (64, 24, 37):
        given = noise(shapes(length), device, torch.float32 if autocast else torch.bfloat16)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            found = with_gradients(function, given)
        expected = with_gradients(WAYS[way], noise(shapes(length), dtype=torch.float64))
        for ours, theirs in zip(found, expected, strict=True):
            assert_close(ours, theirs, 2e-2)
    assert all(is_fused for _, is_fused in calls)
    q, k, v = (each.transpose(1, 2) for each in noise(shapes(), device, torch.bfloat16))
    grouped = F.scaled_dot_product_attention(q, k, v, padding(q), enable_gqa=True)
    if "ScaledDotProduct" in grouped.grad_fn.name():
        assert [heads for heads, _ in calls] == [2] * 3


@pytest.mark.parametrize("tokens", [1, 24])
def test_keys_and_values_may_be_misaligned(tokens, device, calls):
    def attend(q, both):
        k, v = both[..., 1:65], both[..., 65:]
        return F.scaled_dot_product_attention(q, repeated(k), repeated(v))

    sizes = (2, 6, tokens, 64), (2, 2, 24, 129)
    found = torch.compile(attend, backend=Backend())(*noise(sizes, device, torch.bfloat16, False))
    assert_close(found, attend(*noise(sizes, dtype=torch.float64, learned=False)), 2e-2)
    assert calls or device == "cuda"


def test_a_bias_that_learns_and_dropout_get_torchs_own_results():
    def attend(q, k, v, bias):
        q, k, v = (each.transpose(1, 2) * 0.5 for each in (q, k, v))
        k, v = (repeated(k), repeated(k)), (repeated(v), repeated(v))
        y = F.scaled_dot_product_attention(q, k[0], v[0], bias)
        return F.scaled_dot_product_attention(y, k[1], v[1], dropout_p=0.5)

    given = [*shapes(), (24, 24)]
    agrees(lambda wrap: with_gradients(wrap(attend), noise(given)), fuses=False)


def test_the_repeated_keys_may_be_the_queries_too():
    def attend(k, v):
        k = repeated(k.transpose(1, 2) * 0.5)
        return F.scaled_dot_product_attention(k, k, repeated(v.transpose(1, 2) * 0.5))

    check(attend, shapes()[1:])


@pytest.mark.parametrize("only", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
def test_the_back_ends_may_change_after_tracing(only, calls):
    function = torch.compile(WAYS["padding"], backend=Backend())
    expected = with_gradients(WAYS["padding"], noise(shapes(), dtype=torch.float64))
    function(*noise(shapes()))
    with sdpa_kernel(only):
        found = with_gradients(function, noise(shapes()))
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-5)
    assert [heads for heads, _ in calls] == [2, 6]


def test_a_cache_may_be_updated_before_the_backward_pass():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, repeated(k), repeated(v), padding(q))

    def gradient(function):
        q, *cache = (each.transpose(1, 2) for each in noise(shapes(), learned=False))
        y = function(q.requires_grad_(), *cache)
        cache[0].zero_()
        return torch.autograd.grad(y.square().sum(), q)[0]

    assert_close(gradient(torch.compile(attend, backend=Backend())), gradient(attend), 1e-5)
