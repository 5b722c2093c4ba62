"""Unusual graphs under the backend's "reduce-overhead" mode, beside the same code run eagerly."""

import importlib.util

import pytest
import torch
from torch import nn

from normcupy import _dynamo_backends
from normcupy.torch._replay import interface


def assert_as_eager(function, use):
    """`use(function, step)` gives what to compare."""
    compiled = torch.compile(function, backend="normcupy", mode="reduce-overhead")
    for step in range(4):
        found = []
        for each in (compiled, function):
            torch.manual_seed(step)
            found.append(use(each, step))
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.fixture
def leaf(device):
    return lambda: torch.randn(4, 4, device=device, requires_grad=True)


def test_updates_that_count_no_version_reach_the_arguments(device, recorder):
    def function(a, b):
        torch._foreach_mul_([a], 2.0)
        b.data.mul_(a)
        return (a @ b).sin()

    def use(run, step):
        a, b = (torch.randn(4, 4, device=device) for _ in range(2))
        return run(a, b), a, b

    assert_as_eager(function, use)
    assert recorder.replays == 3


def test_parts_of_a_flat_buffer_are_not_taken_for_updated(device, recorder):
    weight = nn.Parameter(torch.empty(0, device=device))
    weight.data = torch.randn(8, 4, device=device)[4:]

    def use(run, step):
        x = torch.randn(8, 4, device=device)[2:6].detach()
        return torch.autograd.grad(run(x).sum(), weight), x._version

    assert_as_eager(lambda x: (x @ weight).sin() @ x, use)
    assert recorder.replays == 6


def test_a_graph_that_reads_the_memory_around_an_input(device, recorder):
    assert_as_eager(
        lambda x: (x.as_strided((4, 4), (4, 1), 0) @ x).sin(),
        lambda run, step: run(torch.randn(8, 4, device=device)[2:6]),
    )


def test_tensors_that_are_made_of_numbers(device, recorder):
    def function(x):
        huge = torch.tensor(1e9, dtype=torch.float16, device=device)
        whole = torch.tensor(3, device=device)
        return torch.cat([torch.tensor([], device=device), x @ x]), huge, whole

    assert_as_eager(function, lambda run, step: run(torch.randn(4, 4, device=device)))
    assert recorder.replays == 3


@pytest.mark.parametrize("how", ["detached", "unused"])
def test_an_argument_that_gets_no_gradient_keeps_its_history(recorder, leaf, how):
    def function(a, y):
        square = a @ a
        return (square @ y.detach(),) if how == "detached" else (square @ a, square @ y)

    def use(run, step):
        a, b = leaf(), leaf()
        run(a, y := b.exp())[0].sum().backward()
        y.sum().backward()
        return a.grad, b.grad

    assert_as_eager(function, use)


def test_a_graph_that_switches_gradients_on(recorder, leaf):
    def function(a):
        with torch.enable_grad():
            return (a @ a).sin()

    def use(run, step):
        a = leaf()
        with torch.no_grad():
            y = run(a)
        return torch.autograd.grad(y.sum(), a)

    assert_as_eager(function, use)


def test_a_weight_that_is_frozen_between_the_passes(recorder, leaf):
    weight = nn.Parameter(leaf())

    def use(run, step):
        weight.requires_grad_()
        y = run(a := leaf())
        weight.requires_grad_(False)
        return torch.autograd.grad(y.sum(), a, create_graph=step == 3)

    assert_as_eager(lambda a: (a @ weight).tanh() @ a, use)
    assert recorder.replays == 5


def test_one_recording_serves_cotangents_of_any_strides(recorder, leaf):
    def use(run, step):
        a, dense = leaf(), leaf().detach()
        y = run(x := a.clone())
        x += 1  # Nothing has saved x, but a second forward pass would need it.
        return torch.autograd.grad(y, a, (dense, dense[0].expand(4, 4), dense.T, dense)[step])

    assert_as_eager(lambda x: ((h := x.exp()) @ h).sin(), use)
    assert (recorder.recordings, recorder.replays) == (2, 6)


def test_a_weight_that_dynamo_puts_in_the_graph(device, recorder):
    layer = nn.Linear(4, 4, device=device)

    def use(run, step):
        if step == 3:
            layer.weight.data = torch.randn(4, 4, device=device)
        return run(torch.randn(4, 4, device=device))

    with torch._dynamo.config.patch(install_free_tensors=True), torch.no_grad():
        assert_as_eager(lambda x: layer(layer(x).sin()), use)


def test_a_backward_pass_in_inference_mode(recorder, leaf):
    def use(run, step):
        loss = run(a := leaf()).sum()
        with torch.inference_mode(step == 1):
            loss.backward()
        return a.grad

    assert_as_eager(lambda a: (a @ a).cos() @ a, use)


def test_only_a_saved_buffer_must_stay_unchanged_between_the_passes(device, recorder, leaf):
    module = nn.Module()
    module.angles, module.matrix = (nn.Buffer(leaf().detach()) for _ in range(2))

    def use(run, step):
        y = run(a := leaf())
        buffer = module.matrix if step == 3 else module.angles
        buffer.copy_(buffer.clone())  # DDP does this before each forward pass.
        if step < 3:
            return torch.autograd.grad(y.sum(), a)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
        return y

    assert_as_eager(lambda a: a @ module.angles.cos() @ module.matrix, use)
    assert recorder.replays == 5


def test_an_interrupt_leaves_no_pool_half_used(device, recorder):
    compiled = torch.compile(lambda x: x @ x @ x, backend="normcupy", mode="reduce-overhead")
    compiled(x := torch.randn(4, 4, device=device))
    recorder.error = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        compiled(x)
    assert _dynamo_backends._store().is_empty()
    torch.testing.assert_close(compiled(x), x @ x @ x)
    assert recorder.replays == 1


def test_a_fault_in_examining_a_graph_costs_only_the_replay(recorder, leaf, monkeypatch):
    monkeypatch.setattr(interface, "_written_memory", None)
    assert_as_eager(lambda a: (a @ a).sin(), lambda run, step: run(leaf()))
    assert recorder.recordings == 0


def test_the_first_import_may_be_in_inference_mode():
    specification = importlib.util.find_spec("normcupy.torch._replay.training")
    with torch.inference_mode():
        specification.loader.exec_module(fresh := importlib.util.module_from_spec(specification))
    assert not fresh._NOTHING.is_inference()
