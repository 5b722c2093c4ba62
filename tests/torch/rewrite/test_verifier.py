"""Plants unsound passes, to show that the verifier notices each kind."""

import pytest
import torch
from eager import leaf
from torch.nn import functional as F
from torch_programs import Backend

from normcupy.torch import _rewrite
from normcupy.torch._rewrite.fusion import inputs, schedule
from normcupy.torch._rewrite.graph.calls import name_of


def named(graph, name):
    return next(node for node in graph.nodes if name_of(node) == name)


def refuses(message, function, *given):
    with pytest.raises(Exception, match=f"Unsound: .*{message}"):
        torch.compile(function, backend=Backend())(*given)


def plant(monkeypatch, unsound):
    monkeypatch.setattr(_rewrite, "PASSES", ((unsound, {"eager"}),))


def skip_the_copy(graph):
    copy = named(graph, "clone")
    named(graph, "cos").replace_input_with(copy, copy.args[0])


def test_a_path_that_goes_around_a_returned_tensor(monkeypatch):
    plant(monkeypatch, skip_the_copy)
    refuses("no longer goes", lambda x: (t := x.clone(), t.cos()), leaf(4))


def test_a_second_path_around_a_returned_tensor(monkeypatch):
    plant(monkeypatch, skip_the_copy)
    refuses("by a new way", lambda x: (t := x.clone(), t.cos() + t), leaf(4))


def updated(x, y):
    t = x.clone()
    y.add_(1)
    return t.cos()


def test_a_read_that_comes_after_an_update(monkeypatch):
    plant(monkeypatch, skip_the_copy)
    refuses("read past a barrier", updated, torch.ones(4), torch.ones(4))


def test_a_node_that_moves_past_an_update(monkeypatch):
    plant(monkeypatch, lambda graph: named(graph, "add_").append(named(graph, "clone")))
    refuses("past a barrier", updated, torch.ones(4), torch.ones(4))


def test_a_region_that_is_put_off_past_an_update(monkeypatch):
    monkeypatch.setattr(schedule.Schedule, "_catch_up", lambda self: None)
    refuses("moved past a barrier", updated, torch.ones(4), torch.ones(4))


def test_two_leaves_that_would_share_a_gradient(monkeypatch):
    monkeypatch.setattr(inputs, "_keeps_gradient", lambda flow, node: False)
    refuses("would share memory", lambda a, b: F.silu(a + b), leaf(4, 8), leaf(4, 8))
