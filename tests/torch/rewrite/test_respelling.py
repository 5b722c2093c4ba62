"""Spellings that fuse only once they are put another way."""

import pytest
import torch
import torch_programs as idioms
from torch.nn import functional as F
from torch_programs import Backend, assert_close, check, check_both_kernels, noise

import normcupy.torch  # noqa: F401 - registers the backends

TOKENS = (2, 7, 48)


def tables(like, tokens, width):
    angles = torch.arange(tokens * width, dtype=like.dtype, device=like.device).view(tokens, -1)
    return angles.cos(), angles.sin()


def rope_on_the_image_tokens(q, weight):
    q = F.layer_norm(q.view(2, 7, 3, 16).transpose(1, 2), (16,), weight)
    q[:, :, 2:] = idioms.interleaved(q[:, :, 2:], *tables(q, 5, 16))
    return q.transpose(1, 2)


def rope_on_some_channels(x, weight):
    q = F.linear(x, weight).unflatten(-1, (3, 16)).transpose(1, 2)
    q[..., :8] = idioms.rotate_half(q[..., :8], *tables(q, 7, 8))
    return q


def masked_glu(x):
    return idioms.glu(x.masked_fill(x[..., :1] > 0.5, 0.25), -1)


ONE_REGION = {
    "a tail": (rope_on_the_image_tokens, [TOKENS, (16,)]),
    "a head": (rope_on_some_channels, [TOKENS, (48, 48)]),
    "masked rows": (masked_glu, [TOKENS]),
    "addmm": (lambda b, x, w: F.silu(torch.addmm(b, x, w)), [(24,), (7, 48), (48, 24)]),
}


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("case", ONE_REGION)
def test_is_one_region(case, learned, device):
    backend = check(*ONE_REGION[case], device, learned)
    assert (len(backend.fused), backend.left) == (1, [])


@pytest.mark.no_gpu
@pytest.mark.parametrize("case", ONE_REGION)
def test_the_kernels_are_right(case, emulated):
    check_both_kernels(emulated, *ONE_REGION[case])


@pytest.mark.parametrize("case", ["a tail", "addmm"])
def test_under_inductor(case, device):
    check(*ONE_REGION[case], device, backend="normcupy_inductor")


def test_the_gradient_of_addmms_bias_joins_the_region():
    assert check(*ONE_REGION["addmm"]).fused == ["bias + SiLU"]


def seen_through_a_view(x):
    y = x.tanh() * 2
    view = y.transpose(0, 1)
    y[:, 2:] = x[:, 2:] * 3
    return view + 1, y


def seen_through_its_base(x):
    y = x.tanh() * 2
    y.transpose(0, 1)[2:] = x.transpose(0, 1)[2:] * 3
    return y + 1


def updated_again(x):
    y = x.tanh() * 2
    y[:, 2:] = x[:, 2:] * 3
    view = y[:, :4]
    view.add_(1)
    y[..., :-5] = x[..., 5:].sin()
    return view * 2, y


def broadcast(x):
    y = x.tanh() * 2
    y[:, 2:] = x[:, :1] * 3
    return y


def frozen(x):
    y = x * 2 + 1
    with torch.no_grad():
        y[:, 2:] = x[:, 2:] * 3
    return y


def made_without_gradients(x):
    with torch.no_grad():
        y = x * 2
        y[:, 2:] = x[:, :5]
    y += x
    return y


def part_of_a_larger_one(x):
    y = (x * 2)[1]
    y[2:] = x[0, 2:] * 3
    return y.as_strided((7, 48), (48, 1), 0) + y


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        seen_through_a_view,
        seen_through_its_base,
        updated_again,
        broadcast,
        frozen,
        made_without_gradients,
        part_of_a_larger_one,
    ],
)
def test_an_assignment_reaches_all_that_shares_the_memory(function, dynamic, device):
    check(function, [TOKENS], device, dynamic=dynamic)


def test_an_assignment_ignores_autocast():
    def assign(x):
        y = x * 2
        y[:, 2:] = x[:, 2:]
        return y

    (x,) = noise([TOKENS], dtype=torch.float16, learned=False)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(torch.compile(assign, backend=Backend(), dynamic=True)(x), assign(x))


def test_an_assignment_reaches_the_callers_tensor(device):
    def update(x):
        y = x.view(2, 7, 3, 16)
        y[:, 2:] = y[:, 2:].tanh() * 2
        return y + 1

    (x,), (exact,) = noise([TOKENS], device, learned=False), noise([TOKENS], learned=False)
    exact = exact.double()
    assert_close(torch.compile(update, backend=Backend())(x), update(exact), 1e-5)
    assert_close(x, exact, 1e-5)


def test_what_a_mask_hides_may_be_nan(device):
    def hidden(x, mask):
        return F.silu(x.masked_fill(mask, 0)) * 2

    (x,), backend = noise([TOKENS], device), Backend()
    mask = torch.arange(7, device=device)[:, None] >= 5
    x.data[:, 5], x.data[:, 6] = torch.nan, torch.inf
    y = torch.compile(hidden, backend=backend)(x, mask)
    y.backward(torch.where(mask, torch.nan, torch.ones_like(y)))
    assert backend.fused == ["SiLU + masked_fill"]
    assert not y[:, 5:].any() and not x.grad[:, 5:].any() and x.grad.isfinite().all()
