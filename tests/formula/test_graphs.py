"""The formula layer: graphs, their derivatives, and the code printed from them."""

import math
import random
import re
from pathlib import Path

import numpy as np
import oracle
import plans
import pytest
import torch
from checks import assert_close, check, normal

import normcupy as nc
from normcupy._formula import functions, graph
from normcupy._formula.activations import ACTIVATIONS, activate
from normcupy._formula.derivative import vjp
from normcupy._formula.evaluate import evaluate
from normcupy._formula.formula import Formula
from normcupy._ops import definitions
from normcupy._ops.numpy_library import NumpyLibrary
from normcupy._ops.options import RowNormOptions

# How each step is built from two earlier values, and what it is in torch.
STEPS = [
    (lambda a, b: a + b, lambda a, b: a + b),
    (lambda a, b: a * b, lambda a, b: a * b),
    (lambda a, b: a * 0.5 + 1, lambda a, b: a * 0.5 + 1),
    (lambda a, b: functions.at_most(a, 0.7), lambda a, b: a.clamp(max=0.7)),
    (lambda a, b: functions.clip(a, graph.constant(0.7)), lambda a, b: a.clamp(-0.7, 0.7)),
    (lambda a, b: graph.where(a > 0.1, a, b), lambda a, b: torch.where(a > 0.1, a, b)),
    *(
        (
            lambda a, b, c=c: graph.normalize(a, 0.1, centered=c),
            lambda a, b, c=c: oracle.Normalized(a, -1, 0.1, c).n,
        )
        for c in (False, True)
    ),
    *(
        (lambda a, b, n=n: activate(n, a), lambda a, b, n=n: oracle.ACTIVATIONS[n](a))
        for n in ACTIVATIONS
    ),
]


@pytest.mark.no_gpu
@pytest.mark.parametrize("seed", range(60))
def test_a_random_formula_and_its_derivative(seed):
    draw = random.Random(seed)
    given = {name: normal((3, 8), np.float64, seed=i) for i, name in enumerate(("a", "b", "dy"))}
    nodes = [graph.array("a"), graph.array("b")]
    tensors = [torch.tensor(given[name], requires_grad=True) for name in "ab"]
    for _ in range(8):
        other, (build, compute) = draw.randrange(len(nodes)), draw.choice(STEPS)
        nodes.append(build(nodes[-1], nodes[other]))
        tensors.append(compute(tensors[-1], tensors[other]))
    gradients = vjp([(nodes[-1], graph.array("dy"))], {"a": nodes[0], "b": nodes[1]})
    found = evaluate(Formula({"y": nodes[-1], **gradients}), given, NumpyLibrary(np.float64, (1,)))

    assert_close(found["y"], tensors[-1])
    expected = torch.autograd.grad(
        tensors[-1], tensors[:2], torch.tensor(given["dy"]), allow_unused=True
    )
    for name, gradient in zip("ab", expected, strict=True):
        assert (name in found) == (gradient is not None)
        if gradient is not None:
            np.testing.assert_allclose(found[name], gradient, rtol=1e-10, atol=1e-12)


@pytest.mark.no_gpu
def test_equal_nodes_are_shared_and_unused_ones_are_dropped():
    x = graph.array("x")
    assert (x * x + 1) is (x * x + 1.0)
    assert (x + 0.0) is not (x + -0.0)
    dtypes = dict.fromkeys(("x", "weight", "bias", "dy"), "float32")
    formula = definitions.row_norm_backward(dtypes, RowNormOptions(centered=True))
    assert [node.detail for node in formula.only(["dbias"]).arrays()] == ["dy"]
    assert not formula.only(formula.sums).reductions()


@pytest.mark.no_gpu
def test_a_new_number_compiles_nothing():
    def kernels(**options):
        rows = plans.row_norm(plans.H100, (8, 64), eps=options["limit"])
        return [plan.kernels for plan in (*rows, *plans.gated(plans.H100, (8, 64), **options))]

    assert kernels(limit=7.0, alpha=1.7) == kernels(limit=3.0, alpha=2.0)


def test_a_new_activation_is_one_row(backend, monkeypatch):
    def gaussian(x):
        value = graph.apply("gaussian", x)
        return value, -x * value

    monkeypatch.setitem(ACTIVATIONS, "gaussian", gaussian)
    monkeypatch.setitem(oracle.ACTIVATIONS, "gaussian", lambda v: math.e ** (-v * v / 2))
    check(backend, "group_norm", {"x": normal((2, 4, 16))}, num_groups=2, activation="gaussian")


@pytest.mark.no_gpu
def test_the_readme_shows_the_code_that_is_printed():
    readme = (Path(nc.__file__).parent / "kernels/README.md").read_text()
    (sample,) = re.findall(r"```cpp\n(.*?)\n```", readme, re.DOTALL)
    assert sample == plans.gated(plans.H100, (8, 64))[0].kernels[0].formula
