"""A checkpoint's second pass draws the masks of its first, whichever path it takes."""

import contextlib

import pytest
import torch
from patching import Stack, assert_near, gradients, regions_run, trio
from torch.nn import functional
from torch.utils.checkpoint import CheckpointError, checkpoint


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
    model, _, report = trio(Stack(3, dropped))
    return model, report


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


@pytest.mark.parametrize("call", [reentrant, non_reentrant, nested])
@pytest.mark.parametrize(("first", "second"), [(False, False), (False, True), (True, False)])
def test_both_passes_draw_one_mask(patched, call, first, second):
    (model, report), found = patched, []
    for each in (plainly, call):
        model.zero_grad()
        with hooked(model, first):
            loss = forward(model, each)
        assert ("dropout" in report.replaced.get("layers.0", "")) != first
        with hooked(model, second):
            loss.backward()
        found.append((loss, gradients(model)))
    for ours, expected in zip(*found, strict=True):
        assert_near(ours, expected, 1e-4)


@pytest.mark.parametrize("between", [plainly, non_reentrant])
@pytest.mark.parametrize("first", [False, True])
def test_another_call_between_the_passes_changes_no_mask(patched, first, between):
    model, found = patched[0], []
    for each in (plainly, reentrant):
        model.zero_grad()
        with hooked(model, first):
            loss = forward(model, each)
        loss += forward(model, between)
        with hooked(model, not first):
            loss.backward()
        found.append(gradients(model))
    assert_near(*found, 1e-4)


def test_reentrant_first_passes_that_took_both_paths_are_refused():
    model, _, _ = trio(Stack(3, dropped))
    with hooked(model, True):
        loss = forward(model, reentrant)
    loss += forward(model, reentrant)
    with pytest.raises(CheckpointError, match="use_reentrant=False"):
        loss.backward()


def test_one_step_with_hooks_does_not_cost_later_steps_their_capture():
    model, _, _ = trio(Stack(3))
    for is_hooked in (True, False):
        with hooked(model, is_hooked):
            loss = forward(model, reentrant)
            with regions_run() as regions:
                loss.backward()
        assert any("add + RMSNorm" in each for each in regions) != is_hooked


def test_layers_that_share_a_graph_draw_their_own_masks(patched):
    model, x = patched[0], torch.randn(4, 16, requires_grad=True)
    model.layers[1].load_state_dict(model.layers[0].state_dict())
    assert (model.layers[0](x) != model.layers[1](x)).float().mean() > 0.5
