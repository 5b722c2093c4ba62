"""Rows are located along several axes in 32-bit arithmetic, wherever that is exact."""

import plans
import pytest

from normcupy.kernels._builder import _divisor_word

pytestmark = pytest.mark.no_gpu


@pytest.mark.parametrize("extent", [2, 3, 7, 641, 4096, 4097, 50_257, 2**30 + 1, 2**31 - 1])
def test_a_divisor_is_exact_up_to_the_last_row(extent):
    shift, inverse = divmod(_divisor_word(extent), 2**32)
    last = (2**31 - 1) // extent * extent
    for row in (0, extent - 1, extent, last - 1, last, 2**31 - 1):
        assert row * inverse >> 32 >> shift == row // extent


@pytest.mark.parametrize(
    ("shape", "is_short"),
    [((4, 2**10, 4096), True), ((2**20, 2**11, 8), False), ((2, 2**18, 4096), False)],
)
def test_many_rows_or_a_long_stride_take_64_bits(shape, is_short):
    forward, backward = plans.row_norm(plans.H100, shape, weight=(shape[0], 1, shape[2]))
    for launch in (forward.launches[0], backward.launches[0]):
        assert ("SHORT_INDEX = true" in launch.kernel.constants) == is_short
