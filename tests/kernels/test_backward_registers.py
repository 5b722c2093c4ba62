"""The backward pass of a model's heaviest formulas fits in a thread's registers."""

import formulas
import numpy as np
import plans
import pytest
from checks import normal
from nvrtc import compiled, figure


def modulated(m, x, residual, bias, gate, weight, shift, scale, offset):
    total = residual + gate * (x + bias)
    y = m.layer_norm(total, weight, shift) * (1 + scale) + offset
    return y, y * 2, y * 3, total


def shapes_for(formula, rows, width):
    x, column, sample = (2, rows, width), (width,), (2, 1, width)
    return {
        modulated: [x, x, column, sample, column, column, sample, sample],
        formulas.gated_residual: [x, x, sample, sample, sample],
    }[formula]


def backward_launch(formula, width, dtype, device=plans.H100):
    return plans.fused(device, shapes_for(formula, 4096, width), formula, dtype)[1].launches[0]


@pytest.mark.no_gpu
@pytest.mark.parametrize("width", [1536, 4096, 8192])
@pytest.mark.parametrize("formula", [modulated, formulas.gated_residual])
def test_no_operand_spills(formula, width):
    """ptxas may spill a few of the loop's counters in any kernel. An operand takes 64 bytes."""
    _, log = compiled(backward_launch(formula, width, "float32").kernel, 90)
    assert figure(r"(\d+) bytes stack frame", log) <= 16


@pytest.mark.no_gpu
@pytest.mark.parametrize("capability", plans.DEVICES)
def test_sums_in_shared_memory_leave_room_for_the_rest(capability):
    device = plans.DEVICES[capability]
    launch = backward_launch(modulated, 4096, "float32", device)
    assert launch.shared_bytes
    plans.assert_shared_memory_fits(device, launch, 48 << 10)


@pytest.mark.parametrize(
    ("width", "dtype"), [(1024, "float32"), (1000, "float64"), (4095, "float32")]
)
def test_sums_in_shared_memory_are_right(backend, width, dtype):
    assert backward_launch(modulated, width, dtype).shared_bytes
    shapes = shapes_for(modulated, 19, width)
    arrays = [normal(shape, np.dtype(dtype), seed=seed) for seed, shape in enumerate(shapes)]
    formulas.check(backend, modulated, arrays)
