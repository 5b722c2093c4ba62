"""A checkpoint's second pass takes the path of its first, whatever came or went in between."""

import contextlib
import copy

import pytest
import torch
from patching import (
    TOKENS,
    Stack,
    assert_near,
    gradients,
    language_model,
    norm_class,
    regions_run,
    scrambled,
    trio,
)
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normcupy.torch as nct
from normcupy.torch._patch import family

pytestmark = pytest.mark.no_gpu


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def stack():
    torch.manual_seed(0)
    model = Stack(2, lambda layer, x, cache: x + layer.mlp(x))
    for layer in model.layers:
        layer.mlp = Gated()
    return model


def checkpointed(function, *args, reentrant=False):
    return checkpoint(function, *args, use_reentrant=reentrant)


def layer_by_layer(model, x, reentrant=False):
    for layer in model.layers:
        x = checkpointed(layer, x, reentrant=reentrant)
    return x


WAYS = {
    "layers": layer_by_layer,
    "reentrant": lambda model, x: layer_by_layer(model, x, reentrant=True),
    "whole, twice": lambda model, x: checkpointed(lambda x: model(model(x)), x),
    "copies": lambda model, x: checkpointed(lambda x: copy.copy(model.layers[0])(x), x),
    "nested": lambda model, x: checkpointed(lambda x: model(layer_by_layer(model, x)), x),
}


def hook_on(name):
    def hooked(model):
        return model.get_submodule(name).register_forward_hook(lambda *_: None)

    return hooked


EVENTS = {
    "hook on a norm": hook_on("layers.1.first"),
    "hook on a projection": hook_on("layers.0.mlp.up"),
    "hook on every module": lambda _: nn.modules.module.register_module_forward_hook(
        lambda *_: None
    ),
    "flop counter": lambda _: FlopCounterMode(display=False),
}


@pytest.fixture(scope="module")
def models():
    return trio(stack())


def assert_same_gradients(model, plain, step):
    found = []
    for each in (model, plain):
        each.zero_grad()
        torch.manual_seed(1)
        step(each, x := torch.randn(16, 16, requires_grad=True))
        found.append(torch.cat([x.grad.flatten(), gradients(each)]))
    assert_near(*found, 1e-4)


@pytest.mark.parametrize("during", ["forward", "backward"])
@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize("way", WAYS)
def test_something_is_there_for_only_one_pass(models, way, event, during):
    def step(model, x):
        def only_in(part):
            return EVENTS[event](model) if part == during else contextlib.nullcontext()

        with only_in("forward"):
            loss = WAYS[way](model, x).sin().sum()
        with only_in("backward"):
            loss.backward()

    with regions_run() as regions:
        assert_same_gradients(*models[:2], step)
    assert regions or during == "forward"


def test_several_forward_passes_that_differ_and_two_backward_passes(models):
    def step(model, x):
        loss = layer_by_layer(model, x).sin().sum()
        for event in EVENTS.values():
            with event(model):
                loss = loss + layer_by_layer(model, x).cos().sum()
        loss.backward(retain_graph=True)
        with EVENTS["hook on a norm"](model):
            loss.backward()

    assert_same_gradients(*models[:2], step)


def test_the_cap_is_lifted_and_the_graphs_are_reset(monkeypatch):
    def step(model, x):
        loss = layer_by_layer(model, x).sin().sum()
        with monkeypatch.context() as patch:
            patch.setattr(family, "_MOST_ALIKE", 1)
            loss = loss + layer_by_layer(model, x[:5]).sin().sum()
        torch.compiler.reset()
        loss.backward()

    model, plain, report = trio(Stack(1))
    assert_same_gradients(model, plain, step)
    assert report.fused


def test_hidden_states_are_asked_for_between_the_passes():
    model, plain, report = trio(language_model("llama").train())
    for each in (model, plain):
        each.gradient_checkpointing_enable({"use_reentrant": False})
        loss = each(TOKENS, labels=TOKENS, use_cache=False).loss
        with torch.no_grad():
            each(TOKENS, output_hidden_states=True, use_cache=False)
        loss.backward()
    assert_near(gradients(model), gradients(plain), 1e-4)
    assert not report.left


def test_patching_between_the_passes():
    def step(each, x):
        loss = layer_by_layer(each, x).sin().sum()
        if each is model:
            nct.patch(model)
        loss.backward()

    model, plain = scrambled(stack()), scrambled(stack())
    assert_same_gradients(model, plain, step)


@pytest.mark.parametrize(
    ("change", "message"),
    [(nct.unpatch, "unpatched"), (nct.patch, "again"), (nn.Module.double, "weights changed")],
)
def test_a_pass_that_cannot_be_repeated_is_an_error(change, message):
    model, _, _ = trio(Stack(1))
    loss = layer_by_layer(model, torch.randn(4, 16, requires_grad=True)).sum()
    change(model)
    with pytest.raises(CheckpointError, match=message):
        loss.backward()


@pytest.mark.parametrize("blocks", [False, True])
def test_a_residual_added_in_place_is_an_error_that_names_the_way_out(blocks):
    def body(model, x):
        h = x.clone()
        h += model(h)
        return h.sin()

    def step(model, x):
        checkpointed(body, model, x).sum().backward()

    plain = scrambled(nn.Sequential(norm_class("llama", "RMSNorm")(16), nn.Linear(16, 16)))
    plain = plain.bfloat16()
    nct.patch(model := copy.deepcopy(plain), blocks=blocks)
    x = torch.randn(4, 16).bfloat16().requires_grad_()
    step(plain, x)
    with pytest.raises(RuntimeError, match=r"(?s)modified.*exclude="):
        step(model, x)
