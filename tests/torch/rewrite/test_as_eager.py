"""Programs whose meaning lies in modes, aliases and autograd's graph, against eager in float64."""

import pytest
import torch
from torch.nn import functional as F
from torch_programs import Backend, assert_close, sharing


def read_under_no_grad_first(x, w):
    h = F.group_norm(x, 2, w[:4], w[4:])
    with torch.no_grad():
        largest = h.amax()
    return h.sin() * largest + x


def write_to_a_group_norm(x, w):
    h = F.group_norm(x.detach().transpose(2, 3), 2)
    h[:, 0] = 0
    return (h * 2 + 1).transpose(2, 3) * w


def write_to_a_complex_product(x, w):
    a, b = (torch.view_as_complex(t.unflatten(-1, (-1, 2))) for t in (x * 2, w))
    out = torch.view_as_real(a * b)
    out[0] *= 3
    return out.sin() + out.cos()


def sum_of_a_repeat(x, w):
    column = x.detach()[..., :1]
    return (
        column.expand(x.shape).sum(-1, keepdim=True)
        * F.normalize(column.repeat(1, 1, 1, 8), dim=-1)
        * w
    )


def update_after_a_break(x, w):
    y = x * w + 1
    view = y[:1]
    torch._dynamo.graph_break()
    view.mul_(3)
    return y


def gradient_of_an_intermediate(x, w):
    y = x * 2 + 1
    z = (y * w + 1).tanh()
    torch._dynamo.graph_break()
    return torch.autograd.grad(z.sum(), y, create_graph=True)[0]


def straight_through(x, w):
    y = x * w + 1
    with torch.no_grad():
        y.clamp_(-1, 1)
    return y * x


def update_through_an_activation(x, w):
    h = x.detach().sin()
    y = F.relu(h, inplace=True)
    y *= 2
    return h * w


def update_between_two_halves(x, w):
    out, half = torch.empty_like(x), x[..., :4] * 2
    out[..., 0::2] = half
    half.neg_()
    out[..., 1::2] = half
    return out * w


def running_statistics(x, w):
    mean, variance = w.detach()[:4].clone(), w.detach()[:4].exp()
    y = torch.tanh(x - mean[:, None, None])
    return y + F.batch_norm(x, mean, variance, training=True) * w


def root_of_a_relu(x, w):
    return x.relu().sqrt() * w


def part_of_a_cat_unread(x, w):
    return torch.cat([w.expand(1, 4, 3, 8), x])[1:].tanh() * 2


def float_range(x, w):
    return (torch.arange(1.0, device=x.device) + (x[0, 0, 0, 0] > 9).long()).lerp(
        w.float(), 0.5
    ) * 0 + x * w


PROGRAMS = [
    read_under_no_grad_first, write_to_a_group_norm, write_to_a_complex_product, sum_of_a_repeat,
    update_after_a_break, gradient_of_an_intermediate, straight_through, root_of_a_relu,
    update_through_an_activation, update_between_two_halves, running_statistics, float_range,
    part_of_a_cat_unread,
]  # fmt: skip


def leaves(*shapes, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    made = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes)
    return [each.to(device).requires_grad_() for each in made]


def outcome(function, *more, shapes=((2, 4, 3, 8), (8,)), device="cpu"):
    given = leaves(*shapes, device=device)
    result = function(*given, *more)
    result.sin().sum().backward()
    return [result, *(each.grad for each in given)]


def assert_same(found, expected):
    assert [each is None for each in found] == [each is None for each in expected]
    for ours, theirs in zip(found, expected, strict=True):
        if theirs is not None:
            assert_close(ours, theirs, 1e-10)


@pytest.mark.parametrize("program", PROGRAMS)
def test_agrees_with_eager(program, device):
    compiled = torch.compile(program, backend=Backend())
    assert_same(outcome(compiled, device=device), outcome(program))


def test_a_symbolic_int_may_be_zero_or_negative(device):
    def window(x, table, start):
        return (x * table[start : start + 2 or None] + 1).tanh()

    compiled, shapes = torch.compile(window, backend=Backend()), ((2, 8), (20, 8))
    for start in (4, 8, 12, 0, -5):
        found = outcome(compiled, start, shapes=shapes, device=device)
        assert_same(found, outcome(window, start, shapes=shapes))


def test_two_leaves_get_gradients_of_their_own():
    given = leaves(*[(4, 8)] * 3)
    result = torch.compile(lambda a, b, c: torch.cat([a + b, c]), backend=Backend())(*given)
    (result * 2).sum().backward()
    given[0].grad.mul_(3)
    assert [float(each.grad.mean()) for each in given] == [6, 2, 2]
    assert sharing([each.grad for each in given[:2]]) == [0, 1]


def test_two_losses_go_backward_one_after_the_other():
    def heads(x, w, v):
        return F.silu(x * w + 1), F.silu(x * v + 1)

    def gradients(function):
        given = leaves((4, 8), (8,), (8,))
        for each in function(*given):
            each.sum().backward()
        return [each.grad for each in given]

    assert_same(gradients(torch.compile(heads, backend=Backend())), gradients(heads))


def test_a_table_from_inference_mode_serves_in_training():
    with torch.inference_mode():
        table = torch.arange(8.0, dtype=torch.float64)

    def block(x, w):
        return F.silu(x + table) * w

    assert_same(outcome(torch.compile(block, backend=Backend())), outcome(block))


def whole_numbers(*shapes, dtype, device):
    """So small that bfloat16 holds their products exactly."""
    return [each.detach().sign().to(device, dtype).requires_grad_() for each in leaves(*shapes)]


def joining_casts(count):
    def backend(module, inputs):
        run = Backend()(module, inputs)
        casts = [node for node in module.graph.nodes if node.name.startswith("cast_together")]
        assert [len(node.users) for node in casts] == [count]
        return run

    return backend


@pytest.mark.parametrize("way", ["once", "twice", "batched", "one output"])
def test_autocast_weights_are_cast_together(way, device):
    def block(x, w, b, v, other):
        return F.linear(F.linear(x, w, b), v), F.linear(x, other)

    def gradients(function, dtype, device="cpu"):
        given = whole_numbers((2, 2), (2, 2), (2,), (2, 2), (2, 2), dtype=dtype, device=device)
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.float32):
            y, z = function(*given)
        if way == "one output":
            z.sum().backward()
            assert [each.grad is None for each in given] == [False, True, True, True, False]
            return y.sum().backward() or [each.grad.double() for each in given]
        cotangent = torch.ones(*[3] * (way == "batched"), 2, 2).to(y)
        options = {"create_graph": way == "twice", "is_grads_batched": way == "batched"}
        found = torch.autograd.grad(y, given[:4], cotangent, **options)
        if way == "twice":
            found = torch.autograd.grad(sum(each.sum() for each in found), given[:4])
        assert {each.dtype for each in found} == {dtype}
        return [each.double() for each in found]

    ours = gradients(torch.compile(block, backend=joining_casts(3)), torch.float32, device)
    assert_same(ours, gradients(block, torch.float64))


JOINED = {
    "a region gives the bias's gradient": lambda x, w, b, v: F.linear(
        F.linear(x, w, b).relu() * 2, v
    ),
    "transposed weights": lambda x, w, b, v: F.linear(torch.addmm(b, x, w), v.transpose(0, 1)),
}


@pytest.mark.parametrize("name", JOINED)
def test_what_a_layer_reads_indirectly_is_cast_with_the_rest(name, device):
    block = JOINED[name]

    def gradients(function, dtype, device="cpu"):
        given = whole_numbers((2, 2), (2, 2), (2,), (2, 2), dtype=dtype, device=device)
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.float32):
            loss = function(*given).sum()
        return [each.double() for each in torch.autograd.grad(loss, given)]

    ours = gradients(torch.compile(block, backend=joining_casts(3)), torch.float32, device)
    assert_same(ours, gradients(block, torch.float64))


@pytest.mark.parametrize("is_frozen", [True, False])
def test_adapters_are_cast_together_unless_the_layer_beside_them_learns(is_frozen):
    def block(x, a, b, c, base):
        h = F.linear(x, a)
        return F.linear(h, base) + F.linear(F.linear(h, b), c)

    def gradients(function, dtype):
        *given, base = whole_numbers(*[(2, 2)] * 5, dtype=dtype, device="cpu")
        base = base.detach().requires_grad_(not is_frozen)
        with torch.autocast("cpu", enabled=dtype == torch.float32):
            loss = function(*given, base).sum()
        # Neither pass frees what the other needs.
        asked = [given] if is_frozen else [given[3], base]
        return [each.double() for own in asked for each in torch.autograd.grad(loss, own)]

    backend = joining_casts(3) if is_frozen else Backend()
    ours = gradients(torch.compile(block, backend=backend), torch.float32)
    assert_same(ours, gradients(block, torch.float64))


def updated_in_place(x, a, b, c):
    y, z = F.linear(x, b) + F.linear(x, c), x.bfloat16().clone()
    z[:1] += (h := F.linear(x, a))[:1]
    return z, y + h


UNREACHED = {
    "detached": lambda x, a, b, c: [F.linear(F.linear(x, a).detach(), b) + F.linear(x, c)],
    "an index": lambda x, a, b, c: [
        F.linear(x, b).gather(1, F.linear(x, a).argmax(1, True)) + F.linear(x, c)
    ],
    "a shape": lambda x, a, b, c: [F.linear(x, b).expand_as(F.linear(x, a)) + F.linear(x, c)],
    "updated in place": updated_in_place,
}


@pytest.mark.parametrize("name", UNREACHED)
def test_hooks_run_only_for_the_cast_weights_that_get_a_gradient(name):
    def hooked(function):
        x, *weights = whole_numbers(*[(2, 2)] * 4, dtype=torch.float32, device="cpu")
        seen = set()
        for key, weight in zip("abc", weights, strict=True):
            weight.register_post_accumulate_grad_hook(lambda _, key=key: seen.add(key))
        with torch.autocast("cpu"):
            function(x, *weights)[0].sum().backward()
        return seen

    block = UNREACHED[name]
    assert hooked(torch.compile(block, backend=Backend())) == hooked(block) != {"a", "b", "c"}


def test_mixed_dtypes_are_refused_without_autocast():
    def block(x, a, b):
        return F.linear(F.linear(x, a) @ a, b)

    x, *weights = whole_numbers((2, 8), (2, 8), (2, 8), dtype=torch.float32, device="cpu")
    with pytest.raises(RuntimeError, match="dtype"):
        torch.compile(block, backend=Backend())(x.bfloat16(), *weights)


def test_a_convolutions_weight_is_cast_with_the_others(device):
    def block(x, kernel, bias, w):
        return F.linear(F.conv1d(x, kernel, bias), w)

    def gradients(function, dtype, device="cpu"):
        given = whole_numbers((1, 2, 2), (2, 2, 1), (2,), (2, 2), dtype=dtype, device=device)
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.float32):
            loss = function(*given).sum()
        return [each.double() for each in torch.autograd.grad(loss, given)]

    # Where torch adds the bias in a pass of its own, a region does, and reads it as it is.
    backend = joining_casts(2 if device == "cuda" else 3)
    ours = gradients(torch.compile(block, backend=backend), torch.float32, device)
    assert_same(ours, gradients(block, torch.float64))


def test_batched_gradients():
    def block(x, w):
        return F.silu(F.layer_norm(x * w + 1, (8,)))

    def jacobians(function):
        given = tuple(leaves((2, 8), (8,)))
        return torch.autograd.functional.jacobian(function, given, vectorize=True)

    assert_same(jacobians(torch.compile(block, backend=Backend())), jacobians(block))


def test_many_readers_under_autocast_lose_no_precision():
    def block(x, *weights):
        y = F.layer_norm(x, (64,))
        return torch.cat([F.linear(y, each) for each in weights])

    def gradient(function, dtype):
        given = [each.bfloat16().to(dtype) for each in leaves((64, 64), *[(64, 64)] * 12)]
        with torch.autocast("cpu", enabled=dtype == torch.float32):
            result = function(*given)
        return torch.autograd.grad(result, given[0], leaves(result.shape)[0].bfloat16().to(result))[
            0
        ]

    exact = gradient(block, torch.float64)
    ours = gradient(torch.compile(block, backend=Backend()), torch.float32)
    assert (ours - exact).norm() <= 1.05 * (gradient(block, torch.float32) - exact).norm()
