"""Code that Dynamo alone, or a stage, would run in another way than Python does."""

import copy
import functools
import os
import random
import types

import numpy as np
import pytest
import torch
from patching import Stack, assert_all_captured, assert_near, assert_same_step, pair, trio
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.no_gpu

_SHARED, _SETTINGS = [1], types.ModuleType("settings")


@torch.no_grad()
def assert_same_results(model, plain):
    x, found = torch.randn(3, 16), []
    for each in (model, plain):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        noise.cache_clear()
        counts.cache_clear()
        found.append(torch.stack([each(x), each(x)]))
    assert_near(*found, 1e-5)


def holding(values, extra):
    model = Stack(2, extra)
    for layer, value in zip(model.layers, copy.deepcopy(values), strict=True):
        layer.value = value
    return trio(model)


@pytest.mark.parametrize(
    ("values", "extra"),
    [
        ((0.0, -0.0), lambda m, x, _: (x / m.value).tanh()),
        ((((0.0,),), ((-0.0,),)), lambda m, x, _: (x / m.value[0][0]).tanh()),
        (((1,), (True,)), lambda m, x, _: x * (2 if m.value[0] is True else 3)),
        (((2,), (2.0,)), lambda m, x, _: x + (x.byte() * m.value[0] - 9)),
    ],
)
def test_constants_that_are_equal_but_not_alike(values, extra):
    model, plain, report = holding(values, extra)
    assert_same_results(model, plain)
    assert_all_captured(report)


def test_lists_within_a_tuple():
    values = ([1], [1]), (_SHARED, _SHARED)
    model, plain, _ = holding(
        values, lambda m, x, _: x + m.value[0][0] * (m.value[0] is m.value[1])
    )
    assert_same_results(model, plain)
    for each in (model, plain):
        each.layers[1].value[0][0] = -5
    assert_same_results(model, plain)


@functools.cache
def noise(size):
    return torch.rand(size)


@functools.cache
def counts():
    return []


def factorises(layer, x, cache):
    try:
        return x + torch.linalg.cholesky(-x @ x.T).sum()
    except TypeError:
        return None
    except RuntimeError:
        return x


def works_around_a_missing_op(layer, x, cache):
    try:
        return x.to(torch.float8_e4m3fn).sin().float()
    except NotImplementedError:
        return x.cos()


@torch.library.custom_op("gaps::checked", mutates_args=())
def checked(x: torch.Tensor) -> torch.Tensor:
    raise ValueError("x is out of range")


checked.register_fake(torch.empty_like)


def catches_a_custom_ops_error(layer, x, cache):
    try:
        return checked(x)
    except ValueError:
        return x.cos()


@pytest.mark.filterwarnings("ignore:Dynamo detected")
@pytest.mark.parametrize(
    ("extra", "said"),
    [
        (lambda m, x, _: x + noise(16), "cache"),
        (lambda m, x, _: counts().append(1) or x * len(counts()), "cache"),
        (lambda m, x, _: x + torch.from_numpy(np.random.randn(16)).float(), "generators"),
        (lambda m, x, _: x * m.value.random(), "generators"),
        (factorises, "catches"),
        (works_around_a_missing_op, "catches"),
        (catches_a_custom_ops_error, "catches"),
    ],
)
def test_what_no_graph_can_do_is_left(extra, said):
    model, plain, report = holding((random.Random(1), random.Random(2)), extra)
    assert_same_results(model, plain)
    assert said in report.left["layers.0"]
    assert f"{__file__}:" in report.left["layers.0"]


@pytest.mark.parametrize("name", ["is_compiling", "is_dynamo_compiling", "is_exporting", "helper"])
def test_code_that_asks_whether_it_is_compiled_takes_its_eager_path(name):
    if name == "helper":
        asks = pytest.importorskip("transformers.utils").is_torchdynamo_compiling
    else:
        asks = getattr(torch.compiler, name)
    model, plain, report = trio(Stack(2, lambda m, x, _: x.sin() if asks() else x.cos()))
    assert_same_results(model, plain)
    assert_all_captured(report)


def test_a_handler_that_no_op_can_reach_is_no_obstacle():
    def extra(layer, x, cache):
        try:
            with torch.no_grad():
                scale = x.mean()
            return x * scale * layer.missing
        except (AttributeError, KeyError):
            return x
        finally:
            layer.was_called = True

    model, plain, report = trio(Stack(2, extra))
    assert_same_results(model, plain)
    assert_all_captured(report)


def scale_or_one(owner):
    try:
        return owner.scale
    except AttributeError:
        return 1


class Holder:
    pass


@pytest.mark.parametrize(
    "read",
    [
        scale_or_one,
        lambda m: scale_or_one(m.value),
        lambda m: m.__dict__.get("scale", 1),
        lambda m: vars(m).get("scale", 1),
        lambda m: getattr(_SETTINGS, "scale", 1),
    ],
)
def test_an_attribute_that_was_missing_is_set(monkeypatch, read):
    model, plain, _ = holding((Holder(), Holder()), lambda m, x, _: x * read(m))
    assert_same_results(model, plain)
    for owner in (model.layers[1], plain.layers[1]):
        owner.scale = owner.value.scale = -3
    monkeypatch.setattr(_SETTINGS, "scale", -3, raising=False)
    assert_same_results(model, plain)


def test_a_class_is_called_in_another_way(monkeypatch):
    model, plain, _ = trio(Stack(2))
    assert_same_results(model, plain)
    monkeypatch.setattr(nn.Linear, "__call__", lambda self, x: x.cos())
    assert_same_results(model, plain)


def test_a_variable_of_the_environment_is_set(monkeypatch):
    model, plain, _ = trio(Stack(2, lambda m, x, _: x * int(os.getenv("LAYER_SCALE", "1"))))
    assert_same_results(model, plain)
    monkeypatch.setenv("LAYER_SCALE", "-3")
    assert_same_results(model, plain)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch.Tensor, "sigmoid"), (torch.Tensor, "__neg__"), (functional, "gelu"), (torch, "tanh")],
)
def test_a_function_of_torchs_is_replaced(monkeypatch, owner, name):
    model, plain, _ = trio(Stack(2, lambda m, x, _: torch.tanh(-x) * x.sigmoid()))
    assert_same_results(model, plain)
    monkeypatch.setattr(owner, name, lambda x: x.cos())
    assert_same_results(model, plain)


class Mlp(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)
        self.formula = formula
        self.up.register_forward_hook(lambda module, args, y: y + torch.rand(12))

    def glu(self, x):
        return functional.silu(self.gate(x)) * self.up(x)

    def forward(self, x):
        return self.formula(self, x)


def uses_a_draw_again(m, x):
    h = functional.dropout(m.glu(x), 0.5)
    return m.down(h) * h.mean() + torch.rand(8)


def branches_on_a_draw(m, x):
    h = functional.dropout(m.glu(x), 0.5)
    return m.down(h if h.any() else -h)


def halves_until_small(m, x):
    h = m.glu(x)
    while h.abs().max() > 0.01:
        h = h / 2
    return m.down(h)


def checks_its_input(m, x):
    assert x.isfinite().all()
    return m.down(m.glu(x))


@pytest.mark.parametrize(
    ("formula", "fuses"),
    [
        (lambda m, x: m.down(m.glu(functional.dropout(x, 0.5))), False),
        (lambda m, x: m.down(m.glu(x.view(-1, 8))), True),
        (uses_a_draw_again, True),
        (branches_on_a_draw, False),
        (halves_until_small, False),
        (checks_its_input, True),
    ],
)
def test_stages_neither_repeat_nor_skip_a_draw(formula, fuses):
    model, plain, report = pair(Mlp(formula))
    x = torch.randn(2, 3, 8, requires_grad=True)
    assert_same_step(model, plain, lambda each: checkpoint(each, x, use_reentrant=False))
    assert report.fused or not fuses
    assert_same_step(model, plain, lambda each: each(x))
    assert report.graphs < 10
