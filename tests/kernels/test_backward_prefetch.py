"""Blocks of the row backward pass that prefetch for each other."""

import struct

import formulas
import plans
import pytest

pytestmark = pytest.mark.no_gpu


def prefetching(device, shape):
    """Whether the kernel is of that kind, the rows of one iteration, `ahead` and `turn`."""
    launch = plans.row_norm(device, shape)[1].launches[0]
    rows, splits, _, ahead, turn = struct.unpack("5q", launch.arguments[-40:])
    assert rows == shape[0], "the arguments no longer end with those of BackwardArguments"
    slots = int(launch.kernel.constants.partition("ROWS_PER_BLOCK = ")[2].partition(";")[0])
    return "CROSS_PREFETCH = true" in launch.kernel.constants, splits * slots, ahead, turn


@pytest.mark.parametrize("width", [128, 768, 2304, 3584, 5120, 8192, 16384])
def test_the_lead_stays_short_of_where_the_pass_slows_down(width):
    is_cross, stride, ahead, turn = prefetching(plans.H100, ((1 << 26) // width, width))
    assert is_cross
    assert 0 < turn < stride < ahead
    assert 14 << 10 < ahead * width * 2 / plans.H100.multiprocessors < 18 << 10


def test_blocks_that_run_in_several_waves_prefetch_their_own_rows():
    _, stride, ahead, turn = prefetching(plans.H100, (163840, 4096))
    assert stride > plans.H100.multiprocessors
    assert (ahead % stride, turn) == (0, 0)


@pytest.mark.parametrize("capability", [75, 80, 89, 100, 120])
def test_cards_that_were_not_measured_do_without(capability):
    assert not prefetching(plans.DEVICES[capability], (16384, 4096))[0]


@pytest.mark.parametrize("width", [1280, 5376])
def test_a_formula_with_no_room_for_lookahead_does_without(width):
    shapes = [(8192, width)] * 2 + [(width,)] * 2
    constants = plans.fused(plans.H100, shapes, formulas.sandwich)[1].launches[0].kernel.constants
    assert "LOOKAHEAD = false" in constants
    assert "CROSS_PREFETCH = false" in constants
