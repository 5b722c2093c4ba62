"""What a caller can see of autograd's graph: gradients' memory, hooks, and what is saved."""

import contextlib

import pytest
import torch
from eager import agrees, leaf
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_programs import Backend, sharing

SUMS = {
    "transposed": lambda a, b: 0.5 * a.T + 0.5 * b.T,
    "scaled after": lambda a, b: (a.T + b.T) * 2,
    "views": lambda a, b: (a.t()[None] * 1.0 + b.t()[None] * 1.0)[0],
    "normalised": lambda a, b: F.layer_norm(a.mT + b.mT, (8,)),
    "a chain of regions": lambda a, b: F.normalize(F.normalize(a.T * 1.0 + b.T, dim=0), dim=1),
}


@pytest.mark.parametrize("name", SUMS)
def test_two_leaves_get_gradients_in_memory_of_their_own(name, device):
    def scenario(wrap):
        a, b, f = leaf(8, 8, device=device), leaf(8, 8, device=device), wrap(SUMS[name])
        for _ in range(2):
            (f(a, b) * torch.randn(8, 8, device=device)).sum().backward()
        return a.grad, b.grad, sharing([a.grad, b.grad])

    agrees(scenario)


def test_leaves_that_are_transposed_outside_the_graph():
    def scenario(wrap):
        a, b, f = leaf(8, 8), leaf(8, 8), wrap(lambda a, b: (a + b) * 2)
        for _ in range(2):
            (f(a.T, b.T) * torch.randn(8, 8)).sum().backward()
        return a.grad, b.grad

    agrees(scenario)


@pytest.mark.parametrize(
    "f",
    [
        lambda a, b: torch.cat([a, b]) * 1.0,
        lambda a, b: torch.cat([a / 1, b.tanh()]),
        lambda a, b: torch.cat([a.view(2, 8) * 1, b]).clone(),
    ],
)
def test_a_gradient_is_no_view_of_the_callers_cotangent(f):
    def scenario(wrap):
        a, b, cotangent, g = leaf(2, 8), leaf(2, 8), torch.ones(4, 8), wrap(f)
        for _ in range(3):
            g(a, b.detach()).backward(cotangent)
        return a.grad, cotangent

    agrees(scenario)


def test_a_residual_and_a_layers_result_still_share_one_gradient(emulated):
    def block(x, w):
        return F.layer_norm(x + F.linear(x.detach(), w), (8,))

    x, seen = leaf(4, 8), []
    y = torch.compile(block, backend=Backend())(x, leaf(8, 8))
    y.grad_fn.register_hook(lambda gradients, _: seen.extend(g for g in gradients if g is not None))
    y.sum().backward()
    assert sharing(seen) == [0, 0]


def branch(h, weight):
    wide = h.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(h.dtype)


@pytest.mark.parametrize("way", ["plainly", "checkpoint", "save_on_cpu"])
def test_an_update_of_a_regions_input_raises_and_says_what_to_do(way, device):
    layer, weight = torch.compile(branch, backend=Backend()), leaf(8, device=device).bfloat16()

    def body(x):
        h = x.clone()
        h += layer(h, weight)
        return h.sin()

    x = leaf(4, 8, device=device).bfloat16()
    with torch.autograd.graph.save_on_cpu() if way == "save_on_cpu" else contextlib.nullcontext():
        y = checkpoint(body, x, use_reentrant=False) if way == "checkpoint" else body(x)
    with pytest.raises(RuntimeError, match=r"(?s)modified by an inplace operation.*exclude="):
        y.sum().backward()


def rotated(h, _):
    return F.silu(torch.view_as_real(torch.view_as_complex(h) * h.new_ones(1, dtype=torch.cfloat)))


UNSAVED_BY_EAGER = {
    "a complex product": rotated,
    "a norm of a transpose": lambda h, _: F.silu(F.group_norm(h.transpose(0, 2), 2)),
    "a norm's addend": lambda h, bias: F.group_norm(h.sin() + bias, 2),
}


@pytest.mark.parametrize("name", UNSAVED_BY_EAGER)
def test_other_inputs_that_only_we_save_are_watched(name, device):
    h, bias = leaf(4, 4, 2, device=device) * 1, nn.Parameter(torch.randn(4, 1, device=device))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        y = torch.compile(UNSAVED_BY_EAGER[name], backend=Backend())(h, bias)
    (bias if "addend" in name else h).detach().add_(1)
    with pytest.raises(RuntimeError, match="exclude="):
        y.sum().backward()


def test_a_repeated_cache_may_be_updated_before_the_backward_pass():
    def scenario(wrap):
        q, (k, v) = leaf(1, 4, 1, 8), torch.randn(2, 1, 2, 5, 8)
        _, y = wrap(repeated_keys)(q, k, v)
        k.zero_()
        return torch.autograd.grad(y.sin().sum(), q)

    agrees(scenario, fuses=False)


@pytest.mark.parametrize("kind", ["frozen", "expanded"])
def test_a_running_mean_in_another_guise(kind):
    def scenario(wrap):
        x, mean = leaf(8, 4), nn.Parameter(torch.randn(4), requires_grad=False)
        y = wrap(lambda x, m: ((x - m) * 2).tanh())(
            x, mean if kind == "frozen" else mean.expand(8, 4)
        )
        F.batch_norm(torch.randn(8, 4) + 5, mean, torch.ones(4), training=True)
        return torch.autograd.grad(y.sum(), x)

    agrees(scenario)


def test_a_checkpoints_second_pass_with_batched_cotangents():
    def scenario(wrap):
        y = checkpoint(wrap(lambda x: (x * 2).tanh()), x := leaf(4, 8), use_reentrant=False)
        return torch.autograd.grad(y, x, torch.randn(3, 4, 8), is_grads_batched=True)

    agrees(scenario)


def test_results_that_are_written_to_inputs_go_backward_one_after_the_other():
    def f(a, b, first, second):
        x, y = F.silu(a * 2), F.silu(b * 2)
        first[:], second[:] = x, y

    def scenario(wrap):
        a, b, targets = leaf(4, 8), leaf(4, 8), [torch.zeros(4, 8), torch.zeros(4, 8)]
        wrap(f)(a, b, *targets)
        for each in targets:
            each.sum().backward()
        return a.grad, b.grad

    agrees(scenario)


def test_watching_an_input_does_not_keep_its_memory():
    layer, weight, freed = torch.compile(branch, backend=Backend()), leaf(8).bfloat16(), []

    def body(x):
        h = x * 2
        freed.append(torch.multiprocessing.reductions.StorageWeakRef(h.untyped_storage()))
        return layer(h, weight)

    x = leaf(4, 8).bfloat16()
    body(x)  # Dynamo keeps the first call's inputs for a while.
    y = checkpoint(body, x, use_reentrant=False)
    assert freed[1].expired()
    y.sum().backward()


@pytest.mark.parametrize("place", ["before", "after", "outside"])
@pytest.mark.parametrize("learned", [False, True])
def test_a_running_mean_that_changes_with_no_new_version(place, learned, device):
    def scenario(wrap):
        norm, weight = nn.BatchNorm1d(8, momentum=0.9, device=device), leaf(8, device=device)

        def f(x, weight):
            before = norm(x) if place == "before" else 0
            y = (x - norm.running_mean[None]).tanh() * weight
            return before + y + (norm(x) if place == "after" else 0)

        g, loss = wrap(f), 0
        for shift in (0, 5):
            x = (torch.randn(4, 8, device=device) + shift).requires_grad_(learned)
            loss = loss + g(x, weight).sum()
            norm(x)
        return torch.autograd.grad(loss, weight)

    agrees(scenario, fuses=place != "after")


@pytest.mark.parametrize("shape", [(8,), (4, 8)])
@pytest.mark.parametrize("inside", [False, True])
def test_a_buffer_that_each_call_updates(inside, shape):
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.average = nn.Parameter(torch.randn(8)), nn.Buffer(torch.zeros(shape))

        def forward(self, x):
            if inside:
                self.average.mul_(0.5).add_(x.mean(0))
            return (x - self.average) * self.weight

    def scenario(wrap):
        module, loss = Centred(), 0
        for x in torch.randn(2, 4, 8):
            loss = loss + wrap(module)(x).sum()
            module.average += 1
        return torch.autograd.grad(loss, module.weight)

    agrees(scenario)


def before_a_convolution(x, kernel):
    feature = F.silu(F.group_norm(x.transpose(1, 2), 2))
    return feature, F.conv2d(feature, kernel)


def repeated_keys(q, k, v):
    k, v = (t[:, :, None].expand(1, 2, 2, 5, 8).reshape(1, 4, 5, 8) for t in (k, v))
    return k, F.scaled_dot_product_attention(q, k, v)


IMAGE = (2, 4, 3, 3)
RETURNED = {
    "a sum": (lambda x, b: (t := x.sin() + b.sin(), F.group_norm(t, 2)), IMAGE, (4, 1, 1)),
    "a copy": (lambda x: (t := x.sin().clone(), F.group_norm(t, 2)), IMAGE),
    "another layout": (before_a_convolution, (2, 3, 4, 3), (4, 4, 1, 1)),
    "repeated keys": (repeated_keys, (1, 4, 1, 8), (1, 2, 5, 8), (1, 2, 5, 8)),
    "a view": (lambda x: (t := (x * 2 + 1).flatten(1), t.tanh() * 2), IMAGE),
    "a product": (lambda x, w, b: (t := F.linear(x, w, b), F.gelu(t) * 2), (4, 8), (8, 8), (8,)),
}


@pytest.mark.parametrize("name", RETURNED)
def test_a_returned_tensor_gets_the_gradient_of_every_path(name, device):
    f, *shapes = RETURNED[name]

    def scenario(wrap):
        feature, y = wrap(f)(*(leaf(*shape, device=device) for shape in shapes))
        feature.retain_grad()
        ((y * torch.randn(y.shape, device=device)).sum() + feature.sum()).backward()
        return feature.grad

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        agrees(scenario, fuses=False)


def test_a_hook_on_a_node_may_keep_what_it_sees():
    def scenario(wrap):
        y = wrap(lambda x, w: F.linear(F.gelu(x * 2), w))(leaf(4, 8), leaf(2, 8))
        kept = []
        y.grad_fn.register_hook(lambda gradients, _: kept.append(gradients[0]))
        y.sin().sum().backward()
        return kept

    agrees(scenario)


def test_cast_weights_of_separate_branches_give_gradients_one_at_a_time():
    def scenario(wrap):
        x, a, b = torch.randn(4, 8), leaf(8, 8), leaf(8, 8)
        with torch.autocast("cpu"):
            loss = wrap(lambda x, a, b: F.linear(x, a) + F.linear(x, b))(x, a, b)
        cotangent = torch.ones_like(loss)
        return [torch.autograd.grad(loss, each, cotangent) for each in (a, b)]

    agrees(scenario, fuses=False)


@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_a_region_saves_the_same_under_a_dispatch_mode(counted, device):
    def backend(module, inputs):
        runs.append(Backend()(module, inputs))
        return runs[0]

    def counting(name):
        return FlopCounterMode(display=False) if name == counted else contextlib.nullcontext()

    runs, given = [], (leaf(4, 8, device=device), leaf(8, device=device))
    torch.compile(branch, backend=backend)(*given)
    with counting("forward"):
        (y,) = checkpoint(runs[0], *given, use_reentrant=False)
    with counting("backward"):
        found = torch.autograd.grad(y.sin().sum(), given)
    torch.testing.assert_close(found, torch.autograd.grad(branch(*given).sin().sum(), given))
