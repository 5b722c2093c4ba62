import numpy as np
import pytest
from backends import TINY_HOPPER
from emulator import Emulator
from numpy.lib.array_utils import byte_bounds
from nvrtc import compiled

from normcupy._cuda import launch
from normcupy.kernels.utility._copy_bytes import SPANS, plan

SIZES = (1, 15, 16, 17, 16_384, 16_385, 40_003, 4096) * 4


def on_the_emulator(sizes, target, source, addresses):
    emulator = Emulator(TINY_HOPPER)
    emulator._spans = [(*byte_bounds(target), 1), (*byte_bounds(source), 0)]
    emulator._execute(plan(sizes), *addresses(target.ctypes.data), *addresses(source.ctypes.data))
    return target


def on_the_gpu(sizes, target, source, addresses):
    import cupy

    target, source = cupy.asarray(target), cupy.asarray(source)
    copy = launch.load(plan(sizes), 2 * SPANS, 0, False)
    copy(0, *addresses(target.data.ptr), *addresses(source.data.ptr))
    return target.get()


@pytest.mark.parametrize("run", [on_the_emulator, pytest.param(on_the_gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("count", [1, 7, SPANS])
@pytest.mark.parametrize("offset", [0, 2])
def test_each_run_is_copied_and_nothing_else(run, count, offset):
    sizes = SIZES[:count]
    starts = [offset + 41_024 * place for place in range(count)]
    source = np.random.default_rng(0).integers(1, 256, 41_024 * count, np.uint8)
    expected = np.zeros_like(source)
    for start, size in zip(starts, sizes, strict=True):
        expected[start : start + size] = source[start : start + size]

    def addresses(base):
        return [base + start for start in starts] + [0] * (SPANS - count)

    np.testing.assert_array_equal(run(sizes, np.zeros_like(source), source, addresses), expected)


@pytest.mark.parametrize("capability", [75, 90])
def test_it_compiles(capability):
    assert compiled(plan(SIZES).kernels[0], capability)
