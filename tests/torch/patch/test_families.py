"""Whole models under `patch(blocks=True)` are as close to float64 as they are unpatched."""

import copy

import pytest
import torch
from families import FAMILIES
from patching import kinds_in, scrambled

import normcupy.torch as nct
from benchmarks.suites.variants import to_channels_last

# Two ways of rounding give errors of one size but not equal ones, in so small a model.
CHANCE = 1.5


class InFloat64(torch.overrides.TorchFunctionMode):
    """Models cast to float32 in their norms, which would make the reference no better than they."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        if function is torch.Tensor.float:
            function = torch.Tensor.double
        kwargs = {key: widened(value) for key, value in (kwargs or {}).items()}
        return function(*map(widened, args), **kwargs)


def step(model, run, size):
    """The result, and all the gradients as one vector."""
    model.zero_grad()
    y = run(model, size)
    cotangent = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    y.backward(cotangent.to(y))
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return y.detach(), torch.cat(gradients)


def exact_step(model, run, size):
    exact = copy.deepcopy(model).to("cpu", torch.float64)
    if hasattr(exact, "set_experts_implementation"):  # grouped matmuls have no float64
        exact.config._experts_implementation = "eager"
    with InFloat64():
        return step(exact, run, size)


def build(family, device, dtype, channels_last):
    torch.manual_seed(0)
    model, run = FAMILIES[family]()
    model = scrambled(model).eval().to(device, dtype)
    if channels_last:
        to_channels_last(model)
    return model, run


def first_block_gets_a_view(model, run):
    inputs = []
    model.blocks[0].register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    run(model, 16)
    return inputs[0]._base is not None


def assert_as_accurate_as_eager(family, device, dtype, sizes, channels_last=False, autocast=False):
    """Gives the report, and how many graphs it had after each size."""
    model, run = build(family, device, dtype, channels_last)
    plain = copy.deepcopy(model)
    report = nct.patch(model, blocks=True)
    graphs, cast = [], torch.autocast(device, torch.bfloat16, enabled=autocast)(run)
    for size in sizes:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            found = step(model, cast, size), step(plain, cast, size), exact_step(plain, run, size)
        assert found[0][0].stride() == found[1][0].stride()
        for ours, eager, exact in zip(*found, strict=True):
            assert (ours.dtype, ours.shape) == (eager.dtype, eager.shape)
            errors = [float((each.cpu() - exact).norm() / exact.norm()) for each in (ours, eager)]
            assert errors[1] < (
                0.2 if autocast or dtype == torch.bfloat16 else 1e-4
            )  # so the test can tell
            assert errors[0] <= CHANCE * errors[1]
        graphs.append(report.graphs)
    assert any("norm" in kind for kind in kinds_in(report.fused)), report
    return report, graphs


def assert_all_captured(report):
    assert not [why for why in report.left.values() if "not captured" in why], report


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_results_and_gradients(device, diffusers, family, dtype):
    assert_all_captured(assert_as_accurate_as_eager(family, device, dtype, [16])[0])


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "vit", "convnext", "flux", "sd_vae"])
def test_training_under_autocast(device, diffusers, family):
    report, _ = assert_as_accurate_as_eager(family, device, torch.float32, [16], autocast=True)
    assert_all_captured(report)


@pytest.mark.parametrize("family", ["qwen3", "flux", "wan", "sd_vae"])
def test_new_lengths_and_resolutions_compile_once_more(device, diffusers, family):
    sizes = [16, 10, 12, 6]
    report, graphs = assert_as_accurate_as_eager(
        family, device, torch.bfloat16, sizes, channels_last=True
    )
    assert_all_captured(report)
    # Where the convolution keeps channels last (on GPUs and some CPUs), Wan's first block alone
    # gets a view. Dynamo guards its base once sizes are symbolic, which takes one more graph.
    for_a_view = family == "wan" and first_block_gets_a_view(
        *build(family, device, torch.bfloat16, channels_last=True)
    )
    assert graphs[1] == graphs[-1] <= 2 * graphs[0] + for_a_view
