"""Rows that start at every alignment, which are shifted or peeled to move in wide accesses."""

import formulas
import numpy as np
import plans
import pytest
from checks import BF16, F16, F32, F64, normal, padded, same_bits, shifted


def normalized(m, x, weight, bias):
    return m.layer_norm(m.softmax(x) * 64 + m.dropout(x, 0.25, key=5), weight, bias)


def elementwise(m, x, bias):
    return m.dropout(x + bias, 0.25, key=5)


def two_dtypes(m, x, other):
    return m.rms_norm(x) * other, x * 2


def constants(formula, shapes):
    return [each.launches[0].kernel.constants for each in plans.fused(plans.H100, shapes, formula)]


@pytest.mark.no_gpu
def test_an_odd_width_keeps_its_vectors_whole():
    for each in constants(lambda m, x: m.softmax(x), [(64, 50257)]):
        assert "VEC = 8;" in each
    for each in constants(lambda m, x, y: x * y, [(64, 4095)] * 2):
        assert "VEC = 8;" in each
        assert "PEELED = true" in each


# The last width needs a cluster, or several launches.
@pytest.mark.parametrize("width", [1025, 1279, 16387])
def test_shifted_rows_are_right(backend, width):
    arrays = [normal(shape, BF16, seed=k) for k, shape in enumerate([(9, width), width, width])]
    formulas.check(backend, normalized, arrays)


@pytest.mark.parametrize(("width", "dtype"), [(129, BF16), (1031, F16), (1030, BF16), (257, F32)])
def test_peeled_rows_are_right(backend, width, dtype):
    x = normal((9, width), dtype)
    formulas.check(backend, elementwise, [x, normal(width, dtype)], wrt=[0])
    formulas.check(backend, elementwise, [shifted(x, 3), normal((9, 1), dtype)], wrt=[0])


@pytest.mark.parametrize(("first", "second"), [(BF16, F32), (F16, F64)])
def test_vectors_of_several_chunks_are_right(backend, first, second):
    formulas.check(backend, two_dtypes, [normal((9, 1027), first), normal((9, 1027), second)])


def test_where_a_row_starts_changes_no_bit(backend):
    if not backend.runs_kernels:
        pytest.skip("NumPy chooses its own order")
    row = normal((1, 1025), BF16)
    x, formula = np.repeat(row, 9, 0), formulas.ours(lambda m, x: m.layer_norm(x).astype("float32"))
    alone = backend.get(formula(backend.put(row)))
    for layout in (x, padded(x, 7), shifted(x), np.asfortranarray(x)):
        assert same_bits(backend.get(formula(backend.put(layout))), np.repeat(alone, 9, 0))


def test_a_result_may_replace_its_input_and_leaves_the_padding(backend):
    x = normal((9, 1031), BF16)
    for formula in (lambda m, x: m.softmax(x), lambda m, x: m.dropout(x, 0.5, key=1)):
        fused, whole = formulas.ours(formula), backend.put(x)
        part = whole[:, :-2]
        wanted = backend.get(fused(part))
        fused(part, out=part)
        assert same_bits(backend.get(whole), np.concatenate([wanted, x[:, -2:]], 1))


def test_a_mask_that_rows_share_is_the_same_wherever_they_start(backend):
    arrays = [normal((9, 131), BF16), normal(131, BF16)]
    formulas.check(backend, lambda m, x, y: x + m.dropout(y, 0.5, key=3), arrays, wrt=[0])
