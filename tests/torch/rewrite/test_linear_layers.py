"""What is done to the inputs and results of linear layers."""

import pytest
import torch
from torch.nn import functional as F
from torch_programs import Backend, assert_close, check, noise, with_gradients

import normcupy.torch  # noqa: F401 - registers the backends


def packed(x, weight, *bounds):
    qkv = F.linear(x, weight)
    return [qkv[..., start:stop] for start, stop in bounds]


def attends(x, weight):
    v, q, k = packed(x, weight, (-8, None), (None, 8), (8, 16))
    return (q * 2).sin() @ k.transpose(1, 2) @ v


def overlapping(x, weight):
    a, b = packed(x, weight, (None, 16), (8, None))
    return a.sin() * b


def with_a_gap(x, weight):
    a, b = packed(x, weight, (None, 8), (16, None))
    return a.sin() * b


def updated(x, weight):
    a, b = packed(x, weight, (None, 12), (12, None))
    return a.mul_(2) + b


@pytest.mark.parametrize("function", [attends, overlapping, with_a_gap, updated])
def test_slices_that_partition_a_result_are_a_split(function, device):
    backend = check(function, [(2, 5, 16), (24, 16)], device)
    assert ("split" in backend.code) == (function is attends)


def test_slices_that_the_caller_gets_can_be_updated():
    def halves(x, weight):
        return packed(x, weight, (None, 12), (12, None))

    def updating(function):
        return lambda *given: torch.mul(*(each.add_(1) for each in function(*given)[:1] * 2))

    shapes, compiled = [(2, 5, 16), (24, 16)], torch.compile(halves, backend=Backend())
    found = with_gradients(updating(compiled), noise(shapes))
    expected = with_gradients(updating(halves), noise(shapes, dtype=torch.float64))
    for ours, exact in zip(found, expected, strict=True):
        assert_close(ours, exact, 1e-5)


def test_a_slice_of_tokens_is_copied_by_our_kernel(device):
    def project(x, weight, bias):
        return F.linear(x[:, 2:], weight, bias)

    backend = check(project, [(2, 7, 16), (24, 16), (24,)], device, learned=False)
    assert backend.fused == ["copy"]


def test_tokens_that_a_kernel_left_row_major_are_not_copied(device):
    def project(image, weight, bias):
        return F.linear(F.group_norm(image.flatten(2), 2).transpose(1, 2), weight, bias)

    image, *parameters = noise([(2, 8, 3, 4), (24, 8), (24,)], device, learned=False)
    given, backend = (image.contiguous(memory_format=torch.channels_last), *parameters), Backend()
    found = torch.compile(project, backend=backend)(*given)
    assert_close(found, project(*(each.cpu().double() for each in given)), 2e-5)
    assert backend.fused == ["GroupNorm"]


@pytest.mark.parametrize("learned", [False, True])
def test_autocast_casts_a_shared_input_once(learned, device):
    def block(x, q, k, v):
        return (F.linear(x, q) * F.linear(x, k).sin()).sin() + F.linear(x, v).sin() + x

    shapes, backend = [(2, 40, 64), *[(64, 64)] * 3], Backend()

    def found(function, dtype):
        x, *weights = noise(shapes, device, dtype, learned)
        if learned:  # A length that changes is no reason to cast it for each reader.
            torch._dynamo.maybe_mark_dynamic(x, 1)
        cast = torch.autocast(device, torch.bfloat16)(function)
        return with_gradients(lambda x, *w: cast(x, *(each / 8 for each in w)), [x, *weights])

    results = found(torch.compile(block, backend=backend), torch.float32)
    for ours, eager, exact in zip(
        results, found(block, torch.float32), found(block, torch.float64), strict=True
    ):
        assert ours.dtype == eager.dtype
        assert (ours - exact).norm() <= 1.05 * (eager - exact).norm()
    assert backend.fused[0] == "copy"


def test_a_shape_that_is_built_from_sizes_parts_no_region():
    def conv1d(x, weight, bias):  # This is how GPT-2 spells its layers.
        shape = x.size()[:-1] + (8,)  # noqa: RUF005
        return F.silu(torch.addmm(bias, x.view(-1, 6), weight).view(shape))

    def backend(module, inputs):
        assert module.graph.find_nodes(op="call_function", target=torch.Size)
        return recorder(module, inputs)

    recorder, shapes = Backend(), [(2, 5, 6), (6, 8), (8,)]
    torch._dynamo.mark_dynamic((given := noise(shapes))[0], 1)
    found = with_gradients(torch.compile(conv1d, backend=backend), given)
    torch.testing.assert_close(found, with_gradients(conv1d, noise(shapes)))
    assert recorder.fused == ["bias + SiLU"]


def mlp(x, up, bias, down, approximate="tanh"):
    hidden = F.gelu(F.linear(x, up, bias), approximate=approximate)
    return F.linear(F.dropout(hidden, 0.1, training=False), down)


MLP = [(3, 40, 64), (256, 64), (256,), (64, 256)]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["normcupy", "normcupy_inductor"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", ["dense", "transposed", "unaligned", "odd"])
def test_a_gelu_between_layers_runs_in_the_first(layout, dtype, backend):
    shapes = [(3, 40, 61), (251, 61), (251,), (64, 251)] if layout == "odd" else MLP
    x, up, bias, down = noise(shapes, "cuda", dtype, learned=False)
    if layout == "transposed":
        x = x.transpose(0, 2).contiguous().transpose(0, 2)
    if layout == "unaligned":
        x, bias = (torch.cat([each[..., :1], each], -1)[..., 1:] for each in (x, bias))
    given = x, up / 4, bias, down
    compiled = torch.compile(mlp, backend=backend)
    compiled(*given)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        ours = compiled(*given)
    is_folded = "aten::_addmm_activation" in {event.name for event in trace.events()}
    assert is_folded == (layout != "odd" and dtype == torch.float16)
    exact, eager = mlp(*(each.double() for each in given)), mlp(*given)
    assert ours.stride() == eager.stride()
    assert (ours - exact).norm() <= (eager - exact).norm() * (1 if is_folded else 1.05)


def test_a_gelu_between_layers_takes_the_largest_values(device):
    x, up, bias, down = noise(MLP, device, torch.bfloat16, learned=False)
    given = x, up, bias.index_fill(0, torch.tensor(0, device=device), 2.0**127 * 1.5), down / 2**20
    torch.testing.assert_close(torch.compile(mlp, backend="normcupy")(*given), mlp(*given))


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("learned", [False, True])
def test_any_other_gelu_is_a_region(approximate, learned, device):
    backend, given = Backend(), noise(MLP, device, torch.bfloat16, learned)
    ours = torch.compile(mlp, backend=backend)(*given, approximate)
    exact = mlp(*(each.double() for each in given), approximate)
    assert (ours - exact).norm() <= 2**-8 * exact.norm()
    assert len(backend.fused) == 1
