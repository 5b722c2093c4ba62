"""A checkpoint's second pass draws the masks of its first, whichever path it takes."""

import contextlib

import pytest
import torch
from patching import Stack, assert_near, gradients, regions_run, trio
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import normcupy.torch


def dropped(layer, x, cache):
    return x + functional.dropout(x.sin(), 0.5) * functional.dropout(x, 0.25)


@contextlib.contextmanager
def hooked(model, is_hooked):
    """A hook within a block makes it run its own code."""
    with contextlib.ExitStack() as hooks:
        for layer in model.layers if is_hooked else ():
            hooks.enter_context(layer.up.register_forward_hook(lambda *_: None))
        yield


@pytest.fixture(scope="module")
def patched():
    return trio(Stack(3, dropped))


def plainly(layer, x):
    return layer(x)


def reentrant(layer, x):
    return checkpoint(layer, x, use_reentrant=True)


def non_reentrant(layer, x):
    return checkpoint(layer, x, use_reentrant=False)


def nested(layer, x):
    return reentrant(lambda h: non_reentrant(layer, h), x)


def forward(model, call):
    torch.manual_seed(0)
    x = torch.randn(4, 16, requires_grad=True)
    for layer in model.layers:
        x = call(layer, x)
    return x.sin().sum()


def step(model, call, first=False, second=False):
    model.zero_grad()
    with hooked(model, first):
        loss = forward(model, call)
    with hooked(model, second):
        loss.backward()
    return loss, gradients(model)


def assert_same_step(found, expected):
    for pair in zip(found, expected, strict=True):
        assert_near(*pair, 1e-4)


PATHS = pytest.mark.parametrize(("first", "second"), [(False, False), (False, True), (True, False)])


@PATHS
def test_both_passes_draw_our_mask(patched, first, second):
    model, _, report = patched
    found = step(model, non_reentrant, first, second)
    assert_same_step(found, step(model, plainly, first, second))
    assert ("dropout" in report.replaced.get("layers.0", "")) != first


@PATHS
@pytest.mark.parametrize("call", [reentrant, nested])
def test_a_reentrant_checkpoint_draws_torchs_masks(patched, call, first, second):
    model, plain, _ = patched
    step(model, plainly)  # It leaves a graph that draws keys, whose guards hold in the second pass.
    with regions_run() as regions:
        found = step(model, call, first, second)
    assert any("add + RMSNorm" in each for each in regions) or first or second
    assert_same_step(found, step(plain, call))


def test_unpatching_between_reentrant_passes_changes_no_mask():
    model, plain, _ = trio(Stack(2, dropped))
    loss = forward(model, reentrant)
    normcupy.torch.unpatch(model)
    loss.backward()
    assert_same_step((loss, gradients(model)), step(plain, reentrant))


def test_the_backend_keeps_the_masks_of_a_pass_that_it_does_not_run(patched):
    plain, compiled = patched[1], torch.compile(plainly, backend="normcupy")
    expected = step(plain, reentrant)
    plain.zero_grad()
    loss = forward(plain, lambda layer, x: reentrant(lambda h: compiled(layer, h), x))
    with torch.compiler.set_stance("force_eager"):
        loss.backward()
    assert_same_step((loss, gradients(plain)), expected)


def test_layers_that_share_a_graph_draw_their_own_masks(patched):
    model, x = patched[0], torch.randn(4, 16, requires_grad=True)
    model.layers[1].load_state_dict(model.layers[0].state_dict())
    assert (model.layers[0](x) != model.layers[1](x)).float().mean() > 0.5
