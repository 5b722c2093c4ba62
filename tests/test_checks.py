"""The comparisons must notice one wrong element: each of these plants one."""

import numpy as np
import pytest
import torch
from backends import Backend
from checks import BF16, DTYPES, F16, F32, as_double, assert_close, check, inputs, normal

SHAPE, AT = (7, 40_000), (3, 12_345)


def rounded(dtype, typical=1.01):
    expected = normal(SHAPE, np.float64)
    expected[AT] = typical
    return expected.astype(dtype), as_double(expected)


def moved(array, at, units):
    """One element, that many units in the last place further from zero."""
    array = array.copy()
    array.view(f"i{array.itemsize}")[at] += units
    return array


@pytest.mark.no_gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_rounded_result_passes(dtype):
    assert_close(*rounded(dtype))
    for shape in ((), (0,), (3, 0), (0, 3), (1,)):
        assert_close(np.zeros(shape, dtype), torch.zeros(shape))


@pytest.mark.no_gpu
@pytest.mark.parametrize("typical", [0.1, 1.01, -1.99])
@pytest.mark.parametrize(
    ("dtype", "units"), [(BF16, 2), (BF16, -2), (F16, 2), (F32, 2000)], ids=str
)
def test_a_few_units_in_the_last_place_of_one_element_fail(dtype, units, typical):
    actual, expected = rounded(dtype, typical)
    with pytest.raises(AssertionError, match=r"at \(3, 12345\).* 1 of 280000"):
        assert_close(moved(actual, AT, units), expected)


@pytest.mark.parametrize("error", [1.0, 0.02, np.nan, np.inf, -np.inf])
def test_one_wrong_element_fails_in_an_array_or_a_tensor(device, error):
    actual, expected = rounded(BF16)
    tensor = expected.to(device, torch.bfloat16).requires_grad_()
    assert_close(tensor, expected.to(device))
    actual[AT] += error
    tensor.detach()[AT] += error
    for wrong in (actual, tensor):
        with pytest.raises(AssertionError, match="error"):
            assert_close(wrong, expected)


@pytest.mark.no_gpu
def test_an_infinite_expectation_excuses_nothing():
    with pytest.raises(AssertionError):
        assert_close(np.ones(2, F32), torch.tensor([1, torch.inf]))


@pytest.mark.no_gpu
def test_a_bias_in_every_element_still_fails_the_l2_bound():
    _, expected = rounded(F32)
    with pytest.raises(AssertionError, match=r"error 1.5e-05 > 1e-05$"):
        assert_close((expected * (1 + 1.5e-5)).float(), expected)


class Planting(Backend):
    """Spoils a typical element in the first row of the nth array that is fetched."""

    def __init__(self, nth):
        self.remaining = nth

    def get(self, array):
        array, self.remaining = super().get(array), self.remaining - 1
        if self.remaining != -1:
            return array
        first = np.abs(array[0] if array.ndim > 1 else array).astype(F32)
        at = np.unravel_index(np.argsort(first, axis=None)[first.size // 2], first.shape)
        return moved(array, (0, *at) if array.ndim > 1 else at, 2)


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [("layer_norm", (7, 4000), {}), ("group_norm", (2, 512, 5, 6), {"num_groups": 4})],
)
@pytest.mark.parametrize(("nth", "what"), [(0, "y"), (2, "dx"), (3, "dweight"), (4, "dbias")])
def test_check_bounds_each_element_by_its_own_rows_terms(name, shape, options, nth, what):
    arrays = inputs(name, shape, BF16)
    arrays["x"][0] *= 1e4  # so this row's dx is far smaller than the others'
    check(Backend(), name, arrays, **options)
    with pytest.raises(AssertionError, match=f"^{what}: error .* 1 of"):
        check(Planting(nth), name, arrays, **options)
