"""Programs in which it matters who shares memory, who writes it, and what its strides are."""

import operator

import pytest
import torch
from eager import agrees, leaf
from torch.nn import functional as F
from torch_programs import Backend, long_strides

RETURN_THEIR_ARGUMENT = {
    "dropout2d": lambda h: F.dropout2d(h, training=False),
    "alpha_dropout": F.alpha_dropout,
    "feature_alpha_dropout": F.feature_alpha_dropout,
    "torch.dropout": lambda h: torch.dropout(h, 0.5, False),
    "cpu": lambda h: h.cpu() if h.is_cpu else h.cuda(),
    "as_tensor": torch.as_tensor,
    "atleast_2d": torch.atleast_2d,
    "positive": operator.pos,
    "conj": torch.conj,
    "resolve_neg": torch.resolve_neg,
    "real": lambda h: h.real,
    "sum_to_size": lambda h: h.sum_to_size(h.shape),
    "einsum": lambda h: torch.einsum("abcd->abdc", h),
    "by keyword": lambda h: torch.flatten(input=h),
    "broadcast_tensors": lambda h: torch.broadcast_tensors(h[0] * 2, h)[1],
}


@pytest.mark.parametrize("name", RETURN_THEIR_ARGUMENT)
def test_an_update_reaches_what_returned_the_same_tensor(name, device):
    def f(x):
        h = x * 2
        same = RETURN_THEIR_ARGUMENT[name](h)
        h += 1
        return same * 3 + 1

    agrees(lambda wrap: wrap(f)(torch.randn(1, 2, 2, 2, device=device)))


@pytest.mark.parametrize("name", ["dropout2d", "alpha_dropout", "torch.dropout"])
def test_a_gradient_arrives_through_what_returned_the_same_tensor(name):
    def f(x, w):
        h = x * 2
        same = RETURN_THEIR_ARGUMENT[name](h)
        h[0] = w
        return same.tanh() * 3 + w

    def scenario(wrap):
        return torch.autograd.grad(wrap(f)(torch.randn(2, 2, 2, 2), w := leaf(2)).sum(), w)

    agrees(scenario)


@pytest.mark.parametrize("inplace", [None, 0, 1])
def test_inplace_is_read_as_a_truth_value(inplace):
    def f(x):
        h = x * 2
        return F.relu(h, inplace=inplace) + h

    agrees(lambda wrap: wrap(f)(torch.tensor([-1.0, 1.0])))


@pytest.mark.parametrize("update", [operator.ixor, torch.Tensor.logical_xor_, torch.Tensor.ne_])
def test_a_mask_that_is_updated_through_a_view(update):
    def f(q, k, v):
        mask = torch.ones(4, 4, dtype=torch.bool)
        update(mask[:, 2:], torch.ones(2, dtype=torch.bool))
        return F.scaled_dot_product_attention(q, k, v, mask)

    agrees(lambda wrap: wrap(f)(*torch.randn(3, 1, 2, 4, 8)), fuses=False)


UNANNOUNCED_UPDATES = {
    "update_stats": lambda x, mean, var: torch.batch_norm_update_stats(x, mean, var, 0.9),
    "aten": lambda x, *both: torch.ops.aten.native_batch_norm(x, None, None, *both, True, 0.9, 0.1),
    "instance_norm": lambda x, mean, var: F.instance_norm(x.T[None], mean, var),
}


@pytest.mark.parametrize("name", UNANNOUNCED_UPDATES)
def test_a_function_that_updates_its_argument_unannounced(name):
    def f(x, mean, var):
        y = (x - mean) * 2
        return y + 1, UNANNOUNCED_UPDATES[name](x, mean, var)[0]

    agrees(lambda wrap: wrap(f)(torch.randn(4, 8), torch.randn(8), torch.ones(8)), fuses=False)


MISPREDICTED = {
    "roll": lambda x: x.roll(1, 0),
    "copysign": lambda x: torch.copysign(x, -1),
    "floor division": lambda x: x // 0.3,
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "a shorter interpolation": lambda x: F.interpolate(x[0].transpose(0, 1), scale_factor=2.0),
}
THEN = {
    "a region": lambda h: h * 2 + 1,
    "a view and two regions": lambda h: F.normalize(F.normalize(h.transpose(0, 1)), dim=0),
    "a group norm": lambda h: F.silu(F.group_norm(h, 1)) * 2 + 1,
    "a split": lambda h: torch.mul(*h.chunk(2, -1)).tanh(),
}


@pytest.mark.parametrize("then", THEN)
@pytest.mark.parametrize("name", MISPREDICTED)
def test_strides_that_tracing_gets_wrong(name, then, device):
    def f(x):
        y = THEN[then](MISPREDICTED[name](x))
        y.contiguous().add_(1)
        return y

    def scenario(wrap):
        y = wrap(f)(torch.randn(3, 4, 6, 4, device=device).to(memory_format=torch.channels_last))
        return y, long_strides(y)

    agrees(scenario, fuses=False)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_gradients_and_sizes_where_strides_are_checked(memory_format, dynamic, device):
    def f(x, w):
        h = x.roll(1, 0)
        return (h.view(x.shape[0], 4, 6, 4) * w + h).tanh()

    def outcome(function):
        torch.manual_seed(0)
        x, w = leaf(3, 4, 6, 4, device=device), leaf(4, device=device)
        y = function(x.contiguous(memory_format=memory_format), w)
        return y, y.stride(), torch.autograd.grad(y.sin().sum(), (x, w))

    backend = Backend()
    torch.testing.assert_close(
        outcome(torch.compile(f, backend=backend, dynamic=dynamic)), outcome(f)
    )
    assert backend.fused or dynamic


def test_strides_that_decide_nothing_need_no_check():
    def f(x):
        return (x + (x.roll(1, 0) * 2).tanh()).tanh()

    def scenario(wrap):
        y = wrap(f)(torch.randn(3, 4, 6, 4).to(memory_format=torch.channels_last))
        return y, y.stride()

    assert "checked" not in agrees(scenario).code


def test_a_broadcast_first_operand_that_decides_the_layout():
    def scenario(wrap):
        x = torch.randn(5, 4, 2).permute(2, 1, 0)[:, :, None].as_strided((2, 4, 1, 5), (1, 2, 1, 8))
        y = wrap(lambda x, w, v: torch.addcmul(w, x, v).tanh())(
            x, torch.ones(5), torch.ones(x.shape)
        )
        return y, long_strides(y)

    agrees(scenario, fuses=False)


def test_a_complex_view_made_without_gradients():
    def f(x, table):
        with torch.no_grad():
            frozen = torch.view_as_complex(x)
        return torch.view_as_real(frozen * table) * 2 + x

    def scenario(wrap):
        wrap(f)(x := leaf(4, 8, 2), torch.randn(8, dtype=torch.complex64)).sum().backward()
        return x.grad

    agrees(scenario)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y: y.type_as(other=F.group_norm(x, 2)),
        lambda x, y: y.to(tensor=F.group_norm(x, 2)),
        lambda x, y: F.group_norm(x.type_as(other=y), 2),
    ],
)
def test_a_tensor_that_only_lends_its_dtype_beside_a_group_norm(f):
    given = lambda: (torch.randn(2, 4, 3).half(), torch.randn(2, 4, 3))  # noqa: E731
    agrees(lambda wrap: wrap(f)(*given()), fuses=False, rtol=1e-3, atol=1e-3)


def append(length, other, cache, key, looks):
    position = torch.arange(1) + length
    length.add_(1)
    seen = other * 1 if looks else None
    cache.index_copy_(0, position, key)
    return seen


@pytest.mark.parametrize("looks", [False, True])
def test_a_caches_length_seen_through_another_input(looks):
    def scenario(wrap):
        g, length, cache = wrap(append), torch.tensor(1), torch.zeros(4, 8)
        g(torch.tensor(1), torch.tensor([1]), torch.zeros(4, 8), torch.ones(1, 8), looks)
        return g(length, length.view(1), cache, torch.ones(1, 8), looks), length, cache

    assert ("append_token" in agrees(scenario, fuses=False).code) != looks


def test_interleaving_float16_under_bfloat16_autocast():
    def f(x, y):
        out = torch.empty_like(x)
        out[..., 0::2] = y
        out[..., 1::2] = y
        return out

    with torch.autocast("cpu"):
        for dynamic in (False, True):
            x, y = torch.randn(4, 8).half(), torch.randn(4, 4).half()
            assert torch.equal(torch.compile(f, backend=Backend(), dynamic=dynamic)(x, y), f(x, y))


def test_a_group_norm_takes_an_activation_that_works_in_place():
    def f(x):
        return F.relu(F.group_norm(x, 2), inplace=True)

    assert agrees(lambda wrap: wrap(f)(leaf(2, 4, 3))).fused == ["GroupNorm + ReLU"]


def channels_last(*shape):
    return torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


LAYOUTS = {
    "a norm of a copy": (lambda x: F.group_norm(x.contiguous(), 2), (2, 4, 3, 3)),
    "a copy of a norm": (
        lambda x: F.group_norm(x.contiguous(), 2).to(torch.half, memory_format=torch.channels_last),
        (2, 4, 3, 3),
    ),
    "a stack": (
        lambda x: F.interpolate(torch.stack([x * 2, x], 2), scale_factor=2.0),
        (1, 6, 1, 8),
    ),
    "one channel": (lambda x: F.conv2d(F.silu(x * 2), torch.ones(3, 1, 2, 2)), (2, 1, 4, 6)),
    "one pixel": (lambda x: F.pad(x, (1, 1, 1, 1), mode="replicate") * 2 + 1, (2, 4, 1, 1)),
    "one pixel in groups": (
        lambda x: F.conv2d(x.double(), torch.ones(8, 1, 2, 2).double(), None, 1, 1, 1, 4) * 2 + 1,
        (2, 4, 1, 1),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_an_images_memory_format(name):
    function, shape = LAYOUTS[name]

    def scenario(wrap):
        return (y := wrap(function)(channels_last(*shape))), long_strides(y)

    agrees(scenario, fuses=False, rtol=1e-3, atol=1e-3)


def test_a_value_from_before_an_update_needs_no_gradient():
    def f(a, b, w):
        h = a + b
        y, z = (F.rms_norm(h, (8,)) * w).cumsum(-1), h.sin()
        h += y
        return h, z

    agrees(lambda wrap: [y.requires_grad for y in wrap(f)(*torch.randn(2, 4, 8), leaf(8))])


def test_an_interleaved_result_is_no_view():
    @torch.no_grad()
    def f(x):
        out = torch.empty_like(x)
        out[..., 0::2] = x[..., :4] * 2
        out[..., 1::2] = x[..., 4:] * 3
        return out

    agrees(lambda wrap: wrap(f)(torch.randn(4, 8)).mul_(leaf(8)))


def test_a_view_as_its_own_dtype_stops_a_gradient():
    def scenario(wrap):
        x, w = leaf(4, 2, 2), leaf(3, 4)
        wrap(lambda x, w: F.linear(x.view(torch.float32).view(4, 4), w))(x, w).sum().backward()
        return x.grad, w.grad

    agrees(scenario, fuses=False)


def test_a_slice_at_a_place_that_is_hard_to_compute():
    def scenario(wrap):
        f = wrap(lambda x: F.silu(x[int(x.shape[0] * 0.5)] * 2) + 1)
        return [f(torch.randn(rows, 3, 8)) for rows in (4, 6, 9)]

    agrees(scenario)
