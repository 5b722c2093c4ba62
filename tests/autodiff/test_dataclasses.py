"""Dataclasses as trees, and the names of a model's parameters."""

import dataclasses
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest

import normcupy as nc

pytestmark = pytest.mark.no_gpu


@dataclasses.dataclass(frozen=True, slots=True)
class Block:
    weight: Any
    rate: float = 0.5
    steps: Any = (np.tanh, "name", np.float32)


@dataclasses.dataclass
class Model:
    blocks: list
    norm: Any
    order: Any


def model():
    blocks = [Block(np.array([1.0, 2.0])), Block(np.array([3.0, 4.0]), 2.0)]
    return Model(blocks, nc.nn.RMSNorm(2), np.array([1, 0]))


def loss(m):
    first, second = m.blocks
    assert (type(second.rate), second.steps[0]) == (float, np.tanh)
    return (first.weight[m.order] * second.weight * second.rate * m.norm.weight).sum()


def test_a_gradient_has_the_float_arrays_and_none_for_the_rest():
    given = model()
    gradient = nc.grad(loss)(given)
    named = {name: each.tolist() for name, each in nc.nn.named_parameters(gradient).items()}
    assert named == {"blocks.0.weight": [8, 6], "blocks.1.weight": [4, 2], "norm.weight": [12, 8]}
    assert (gradient.order, gradient.blocks[1].rate) == (None, None)
    assert list(nc.nn.named_parameters(given)) == list(named)
    assert nc.nn.named_parameters(given)["blocks.0.weight"] is given.blocks[0].weight


def test_a_dataclass_may_be_a_result_a_cotangent_or_aux():
    def f(x):
        return Block(x * x), Model([x + 1], nc.stop_gradient(Block(x)), 3)

    y, pullback, aux = nc.vjp(f, np.array([1.0, 2.0]), has_aux=True)
    assert (y.weight.tolist(), y.rate, aux.blocks[0].tolist(), aux.order) == (
        [1, 4],
        0.5,
        [2, 3],
        3,
    )
    assert pullback(Block(np.ones(2)))[0].tolist() == [2, 4]
    with pytest.raises(TypeError, match="must be a Block"):
        pullback(np.ones(2))


def test_a_custom_derivative_is_used_for_a_dataclass():
    f = nc.custom_vjp(lambda block: block.weight * block.rate)
    f.defvjp(lambda block: (f(block), None), lambda _, dy: (Block(7 * dy),))
    assert nc.grad(lambda block: f(block).sum())(Block(np.ones(2))).weight.tolist() == [7, 7]


def test_an_array_that_is_no_field_is_refused():
    given = model()
    given.doubled = 2 * given.blocks[0].weight
    with pytest.raises(TypeError, match=r"Model\.doubled would get no gradient"):
        nc.grad(loss)(given)


@pytest.mark.parametrize(
    "holder",
    [
        lambda m: m.__repr__,
        lambda m: lambda x: x * m.blocks[0].weight,
        lambda m: SimpleNamespace(tied=m.blocks[1].weight),
        lambda m: m.norm.__call__,
    ],
    ids=["method", "closure", "object", "layer"],
)
@pytest.mark.parametrize("name", ["order", "extra"])
def test_a_parameter_that_is_also_held_out_of_reach_is_refused(holder, name):
    given = model()
    setattr(given, name, holder(given))
    with pytest.raises(TypeError, match=rf"Model\.{name} holds one of the arguments' arrays"):
        nc.grad(loss)(given)


def test_a_layer_that_was_called_and_another_models_method_are_no_obstacle():
    given = model()
    given.norm(np.ones(2))
    given.teacher = model().__repr__
    assert nc.grad(lambda m: m.norm.weight.sum())(given).norm.weight.tolist() == [1, 1]


def test_a_dataclass_that_is_its_own_copy_is_left_as_it_was():
    given = type("Shared", (Block,), {"__copy__": lambda self: self})(np.full(2, 3.0))
    assert nc.grad(lambda block: block.weight.prod())(given).weight.tolist() == [3, 3]
    assert type(given.weight) is np.ndarray


def test_two_parameters_cannot_share_a_name():
    with pytest.raises(ValueError, match=r"'a\.b'"):
        nc.nn.named_parameters({"a.b": np.ones(1), "a": {"b": np.ones(1)}})
