"""The primitives that pair a row's columns, in formulas that are built from nodes."""

import numpy as np
import pytest
import torch
from checks import F32, normal
from formulas import ORACLE, assert_near, expected

from normcupy._formula import graph, text
from normcupy._formula.graph import Pairing
from normcupy._frameworks.dispatch import call
from normcupy._ops import FUSED, FUSED_BACKWARD


def columns(pairing, width):
    """Each column's partner, and whether it is a pair's first."""
    partners, firsts = list(range(width)), [False] * width
    for column in range(width):
        channel = column % pairing.period
        if channel < pairing.span:
            firsts[column] = channel // pairing.distance % 2 == 0
            partners[column] += pairing.distance if firsts[column] else -pairing.distance
    return partners, firsts


@pytest.mark.parametrize(
    ("row", "table", "pairing", "reduces", "dtype"),
    [
        ((128,), (128,), (64, 128, 128), True, "float16"),
        ((3, 32, 2), (1, 32, 1), (1, 64, 64), True, "float16"),
        ((5, 2, 24), (1, 1, 24), (24, 48, 48), True, "float32"),
        ((80,), (80,), (40, 80, 80), True, "float16"),
        ((3, 7), (1, 7), (1, 4, 7), True, "float32"),
        ((40,), (40,), (4, 16, 40), False, "float16"),
        ((2, 12), (1, 12), (1, 8, 12), False, "float32"),
        ((120, 80), (1, 80), (16, 32, 80), True, "float16"),
    ],
)
def test_partners(backend, row, table, pairing, reduces, dtype):
    pairing, axis = Pairing(*pairing), tuple(range(-len(row), 0))
    x, weight, sin = map(graph.array, text.ARRAYS[:3])
    h = (graph.normalize(x, 1e-5, centered=True) if reduces else x) * weight
    other = graph.partner(h, pairing)
    y = h + graph.where(graph.is_first(h, pairing), -other, other) * graph.partner(sin, pairing)
    options = text.write([(y, dtype)]), (), axis

    def formula(m, x, weight, sin):
        partners, firsts = columns(pairing, x[0, 0].numel())
        h = ((ORACLE.layer_norm(x, axis=axis) if reduces else x) * weight).flatten(2)
        sin = sin.expand(x.shape).flatten(2)[..., partners]
        signs = 1 - 2 * torch.tensor(firsts).double()
        return (h + signs * h[..., partners] * sin).reshape(x.shape)

    shapes = (3, 2, *row), row, (3, 1, *table), (3, 2, *row)
    *arrays, dy = (normal(shape, dtype, seed=seed) for seed, shape in enumerate(shapes))
    inputs = [*map(backend.put, arrays), *[None] * (len(text.ARRAYS) - 3)]
    found, *_, statistics = call(FUSED, inputs, None, ("statistics",) * reduces, *options)
    (wanted,), gradients = expected(formula, arrays, [dy])
    assert_near(backend.get(found), wanted, "y", F32)
    inputs += [statistics, backend.put(dy), *[None] * (len(text.RESULTS) - 1)]
    for names in (("dx", "da1"), ("dx", "da1", "da2")):
        results = call(FUSED_BACKWARD, inputs, None, names, *options)
        for name, each, gradient in zip(names, results, gradients, strict=False):
            assert_near(backend.get(each), gradient, name, F32, dy.size / np.prod(each.shape))
