"""Like layers share a graph where they differ only in numbers, and never where that is wrong."""

import functools
import operator
import types

import pytest
import torch
from eager import our_masks
from patching import (
    Cache,
    Entry,
    Layer,
    Stack,
    assert_all_captured,
    assert_near,
    assert_same_step,
    trio,
)
from torch import nn

pytestmark = pytest.mark.no_gpu


class Scaler:
    def doubled(self, x):
        return x * 2

    def tripled(self, x):
        return x * 3


def scaling_by(factor):
    def scaled(x, factor=factor):
        return x * factor

    return scaled


def scaling_by_keyword(factor):
    def scaled(x, *, factor=factor):
        return x * factor

    return scaled


def assert_same_results(model, plain):
    x = torch.randn(3, 16)
    with torch.no_grad():
        assert_near(model(x), plain(x), 1e-5)


@pytest.mark.parametrize(
    "functions",
    [
        (torch.Tensor.relu, torch.Tensor.tanh),
        (torch.Tensor.__neg__, torch.Tensor.__abs__),
        (torch.relu, torch.tanh),
        (operator.neg, operator.abs),
        (operator.methodcaller("relu"), operator.methodcaller("tanh")),
        (
            functools.partial(torch.Tensor.add, other=2),
            functools.partial(torch.Tensor.mul, other=2),
        ),
        (Scaler().doubled, Scaler().tripled),
        (scaling_by(2), scaling_by(3)),
        (scaling_by_keyword(2.0), scaling_by_keyword(3.0)),
    ],
)
@pytest.mark.parametrize("holder", ["attribute", "list"])
def test_layers_that_hold_different_functions(functions, holder):
    model = Stack(2, lambda m, x, _: m.act(x) if holder == "attribute" else m.acts[0](x))
    for layer, function in zip(model.layers, functions, strict=True):
        layer.act, layer.acts = function, [function]
    assert_same_results(*trio(model)[:2])


@pytest.mark.parametrize("tied", [0, 1])
def test_only_one_layer_ties_its_weights(tied):
    model, plain, _ = trio(Stack(2, lambda m, x, _: x * (2 if m.up.weight is m.down.weight else 3)))
    for layer in (model.layers[tied], plain.layers[tied]):
        layer.down.weight = layer.up.weight
    assert_same_results(model, plain)


def asks_if_same(layer, x, cache):
    return x * (2 if layer.a is layer.b else 3)


def writes_one_and_reads_the_other(layer, x, cache):
    layer.a.total = x
    return x + layer.b.total


@pytest.mark.parametrize(
    ("make", "extra"),
    [
        *((make, asks_if_same) for make in (nn.Tanh, Entry, list, dict)),
        (Entry, writes_one_and_reads_the_other),
        (Entry, lambda m, x, _: x * (2 if operator.is_(m.a, m.b) else 3)),
        (list, lambda m, x, _: m.a.append(1) or x * (1 + len(m.b))),
        (lambda: {"k": 1}, lambda m, x, _: m.a.update(k=3) or x * m.b["k"]),
    ],
)
@pytest.mark.parametrize("tied", [0, 1])
def test_two_objects_are_one_in_only_one_layer(make, extra, tied):
    model = Stack(2, extra)
    for layer in model.layers:
        layer.a, layer.b = make(), make()
    model, plain, report = trio(model)
    for layer in (model.layers[tied], plain.layers[tied]):
        layer.b = layer.a
    assert_same_results(model, plain)
    assert_all_captured(report)


@pytest.mark.parametrize("has_index", [False, True])
@pytest.mark.parametrize("edited", ["block", "child", "method", "function"])
@pytest.mark.parametrize("how", ["in place", "replaced"])
def test_code_that_is_edited_after_compiling(edited, how, has_index):
    """A notebook's autoreload gives the old functions the new code."""
    helpers = types.ModuleType("helpers")
    helpers.function = lambda *args: args[-1] * 2

    class Child(nn.LayerNorm):
        def forward(self, x):
            return nn.functional.layer_norm(x, (16,))

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mix = Child(16), nn.Linear(16, 16)
            if has_index:
                self.layer_idx = 0

        def method(self, x):
            return x + 1

        def forward(self, x):
            return helpers.function(self.method(self.mix(self.norm(x))))

    def new(self, x=None):
        return (self if x is None else x).sin()

    def new_forward(self, x):
        return helpers.function(x.cos())

    model, plain, report = trio(nn.Sequential(Block(), Block(), Block()))
    assert_same_results(model, plain)
    owner, name, function = {
        "block": (Block, "forward", new_forward),
        "child": (Child, "forward", new),
        "method": (Block, "method", new),
        "function": (helpers, "function", new),
    }[edited]
    if how == "replaced":
        setattr(owner, name, function)
    else:
        old = getattr(owner, name)
        old.__code__, old.__defaults__ = function.__code__, function.__defaults__
    assert_same_results(model, plain)
    assert_all_captured(report)


def drop_path(layer, x, cache):
    kept = 1 - layer.rate
    return x * x.new_empty(len(x), 1).bernoulli_(kept).div_(kept)


def attends(layer, x, cache):
    return nn.functional.scaled_dot_product_attention(x[None], x[None], x[None], scale=layer.rate)[
        0
    ]


@pytest.mark.parametrize(
    "extra",
    [
        drop_path,
        attends,
        lambda m, x, _: nn.functional.dropout(x, m.rate),
        lambda m, x, _: x * m.rate,
        lambda m, x, _: x / (m.depth + 1),
    ],
    ids=["drop path", "attention scale", "dropout", "scale", "depth"],
)
@our_masks()
def test_a_number_for_each_layer(extra):
    model = Stack(5, extra)
    for depth, layer in enumerate(model.layers):
        layer.rate, layer.depth = 0.1 + depth / 20, depth
    model, plain, report = trio(model)
    x = torch.randn(8, 16, requires_grad=True)
    assert_same_step(model, plain, lambda each: each(x))
    assert_all_captured(report)
    assert report.graphs <= 2 + 1  # the first value, all others, and the last norm


def in_a_list(layer, x, cache):
    cache[layer.layer_id] = cache[layer.layer_id] + x.sum(0)
    return x + cache[layer.layer_id]


@pytest.mark.parametrize(
    ("make", "extra"),
    [
        (Cache, lambda m, x, cache: x + cache.update(x, m.layer_id)),
        (lambda layers: [*torch.zeros(layers, 16)], in_a_list),
    ],
    ids=["object", "list"],
)
@torch.no_grad()
def test_a_cache_that_is_indexed_by_another_name(make, extra):
    model = Stack(5, extra)
    for layer in model.layers:
        layer.layer_id = vars(layer).pop("layer_idx")
    model, plain, report = trio(model)
    ours, theirs = make(5), make(5)
    for x in torch.randn(2, 3, 16):
        assert_near(model(x, ours), plain(x, theirs), 1e-5)
    assert_all_captured(report)
    assert report.graphs <= 2 + 1


def marking(read):
    def extra(layer, x, cache):
        cache.layers[layer.layer_idx].count = layer.layer_idx + 1
        if layer.layer_idx == 1:
            cache.is_updated[layer.layer_idx] = True
        return x + read(layer, cache)

    return extra


def keeps(layer, cache):
    layer.kept = cache.layers
    return 0


def tries(layer, cache):
    try:
        return cache.layers.count(None)
    except AttributeError:
        return 7


READS = {
    "last": lambda m, c: c.layers[-1].count,
    "slice": lambda m, c: c.layers[1:][-1].count,
    "loop": lambda m, c: sum(each.count for each in c.layers),
    "another name": lambda m, c: c.last.count,
    "truth": lambda m, c: 1 if c.is_updated else 2,
    "length": lambda m, c: len(c.is_updated),
    "membership": lambda m, c: 1 if 1 in c.is_updated else 2,
    "isinstance": lambda m, c: 1 if isinstance(c.layers, list) else 2,
    "type": lambda m, c: 1 if type(c.is_updated) is dict else 2,
    "hasattr": lambda m, c: 1 if hasattr(c.layers, "append") else 2,
    "equality": lambda m, c: 1 if c.is_updated == {} else 2,
    "caught": tries,
    "kept": keeps,
    "kept in a dict": lambda m, c: setattr(m, "kept", {"layers": c.layers}) or 0,
}


@pytest.mark.parametrize("read", READS)
@torch.no_grad()
def test_a_cache_answers_as_it_would_unpatched(read):
    model, plain, _ = trio(Stack(3, marking(READS[read])))
    x, found = torch.randn(3, 16), []
    for each in (model, plain):
        cache = Cache(3)
        for entry in cache.layers:
            entry.count = 0
        cache.last, layers = cache.layers[-1], cache.layers
        for layer in each.layers:
            found.append(layer(x, cache))
            kept = getattr(layer, "kept", layers)
            assert (kept["layers"] if type(kept) is dict else kept) is layers
        assert (cache.layers, cache.is_updated) == (layers, {1: True})
    assert_near(torch.stack(found[:3]), torch.stack(found[3:]), 1e-5)


@pytest.mark.parametrize("container", [nn.ModuleDict, nn.Module])
def test_layers_that_are_held_by_name(container):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = container()
            for index in range(6):
                self.layers.add_module(f"layer{index}", Layer(index))

        def forward(self, x):
            return functools.reduce(lambda x, layer: layer(x), self.layers.children(), x)

    model, plain, report = trio(Model())
    assert_same_results(model, plain)
    assert str(report).startswith("6 of 6 blocks are captured now. Graphs compiled: 1.")


@pytest.mark.parametrize("reads_name", [False, True])
def test_adapters_that_take_turns(reads_name):
    peft = pytest.importorskip("peft")
    model = Stack(2, lambda m, x, _: x * len(m.up.active_adapter[0]) if reads_name else x)
    names = []
    for count in range(1, 5 if reads_name else 9):
        names.append("a" * count)
        config = peft.LoraConfig(
            r=2, lora_alpha=count, target_modules=["up", "down"], init_lora_weights=False
        )
        peft.inject_adapter_in_model(config, model, names[-1])
    model, plain, report = trio(model)
    x = torch.randn(3, 16, requires_grad=True)
    for name in (*names, names[0]):
        for module in (*model.modules(), *plain.modules()):
            if hasattr(module, "lora_A"):
                module.set_adapter(name)
        assert_same_step(model, plain, lambda each: each(x))
    assert_all_captured(report)
    assert report.graphs <= 4 + 1  # two adapters' own, then a scale and any scale; the last norm
    assert model.state_dict().keys() == plain.state_dict().keys()
