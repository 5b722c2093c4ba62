"""Every call that the benchmark times gives the right result, at the size at which it is timed."""

import pytest
import torch
from backends import needs_gigabytes
from checks import BOUND, F32, assert_close
from quantized import assert_quantized, on_host

from benchmarks.suites import losses
from benchmarks.suites.cases import SUITES
from benchmarks.suites.ops import FORMATS, OPS

BAND = 128  # rows, whose swizzled scales lie together


def assert_nearest_fp8(values, scale, y, what):
    runs = y.unflatten(-1, (scale.shape[-1], -1))
    assert_close(scale, runs.abs().amax(-1) / 448, what=what)
    exact = runs / scale.double()[..., None]
    half_spacing = exact.abs().clamp_(min=2**-6).log2_().floor_().exp2_() / 16
    error = (values.double().view_as(exact) - exact).abs_()
    assert (error <= half_spacing + 448 * BOUND[F32]).all(), what


def assert_first_and_last_rows(values, scale, y, format):
    """The oracle of the other formats runs on the CPU, and is too slow for all rows."""
    bands = [*zip(*(each.chunk(len(y) // BAND) for each in (values, scale, y)), strict=True)]
    for values, scale, y in (bands[0], bands[-1]):
        noise = BOUND[F32] * float(y.abs().max())
        assert_quantized(on_host(values), on_host(scale), y.cpu().numpy(), format, noise)


def check_quantised(case, tensors, doubles):
    op, _, format = case.op.partition("_")
    y = doubles[0] if op == "quantize" else OPS[op].torch(*doubles)
    if format in FORMATS:
        assert_first_and_last_rows(*OPS[case.op].ours(*tensors), y, FORMATS[format][0])
    else:
        assert_nearest_fp8(*OPS[case.op].ours(*tensors), y, str(case))


def check(case, device):
    op, tensors = OPS[case.op], case.tensors(device)
    doubles = [each.double() if each.is_floating_point() else each for each in tensors]
    if case in SUITES["quantised"]:
        return check_quantised(case, tensors, doubles)
    has_backward = bool(op.units[1])
    leaves = [each.requires_grad_(has_backward) for each in tensors if each.is_floating_point()]
    ours = op.ours(*tensors)
    if case.op == "add_rms":  # y is measured from the stored total
        assert_close(ours[1], doubles[0] + doubles[1], what=f"{case}, total")
        doubles[:2] = ours[1].detach().double(), torch.zeros_like(doubles[1])
    exact = [each.requires_grad_(has_backward) for each in doubles if each.is_floating_point()]
    theirs = op.torch(*doubles)
    ours, theirs = (each if isinstance(each, tuple) else (each,) for each in (ours, theirs))
    if has_backward:
        cotangents = [torch.randn_like(result) for result in ours]
        ours += torch.autograd.grad(ours, leaves, cotangents)
        theirs += torch.autograd.grad(theirs, exact, [each.double() for each in cotangents])
    for place, pair in enumerate(zip(ours, theirs, strict=True)):
        assert_close(*pair, what=f"{case}, result {place}")


@pytest.mark.gpu
@pytest.mark.parametrize("share", range(2))
def test_every_benchmarked_call_is_right_at_full_size(share, our_mask):
    needs_gigabytes(20)
    for case in [case for name in SUITES if name != "scale" for case in SUITES[name]][share::2]:
        check(case, "cuda")
        torch.cuda.empty_cache()


@pytest.mark.gpu
def test_every_benchmarked_loss_is_right_at_full_size():
    needs_gigabytes(30)
    for case in losses.CASES:
        loss, (*leaves, labels) = losses.LOSSES[case.op], losses.arguments_of(case)
        ours = losses.both_passes(loss.ours, (*leaves, labels))
        wide = [leaf.detach().float().requires_grad_() for leaf in leaves]
        theirs = losses.both_passes(loss.torch, (*wide, labels))
        for found, expected in zip(ours, theirs, strict=True):
            # The logits, their gradient and the result are each rounded to bfloat16.
            assert (found - expected).norm() < 3 * 2**-8 * expected.norm(), case
        del ours, theirs, found, expected
        torch.cuda.empty_cache()
