"""What `nc.capture` finds that a function reads. None of this needs a GPU."""

import collections
import dataclasses
import inspect
import itertools
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest

import normcupy as nc
from normcupy._capture.outside import Outside

pytestmark = pytest.mark.no_gpu
RATE = 0.1


@dataclasses.dataclass
class Model:
    layers: list
    rate: float = 0.5
    steps: int = 0

    @property
    def transposed(self):
        return self.layers[0]["weight"].T

    def loss(self, x):
        return nc.rms_norm(x @ self.transposed).sum() * self.rate


@nc.fuse
def scaled(x):
    return x * RATE


def model():
    return Model([{"weight": np.eye(4)} for _ in range(2)])


def test_on_numpy_each_call_runs_the_function_once():
    total = np.zeros(())
    step = nc.capture(lambda: np.add(total, 1, out=total).copy())
    assert [float(total), float(step()), float(step())] == [1, 2, 3]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda m: setattr(m, "rate", 0.25), "`self.rate`"),
        (lambda m: m.layers[0].update(weight=np.eye(4)), "`self.layers[0]['weight'].T`"),
        (lambda m: m.layers[0]["weight"].fill(2), "`self.layers[0]['weight'].T`"),
        (lambda m: m.layers.reverse(), "`self.layers[0]['weight'].T`"),
        (lambda m: setattr(m, "steps", 1), None),
        (lambda m: setattr(m, "replay", print), None),
        (lambda m: setattr(m, "rate", float("0.5")), None),
    ],
)
def test_a_change_counts_if_the_function_reads_it(change, named):
    m, x = model(), np.ones((2, 4))
    outside = Outside(lambda: nc.grad(m.loss)(x))
    nc.grad(m.loss)(x)
    assert not outside.has_changed()
    change(m)
    assert outside.has_changed() == bool(named)
    assert outside.change().startswith(f"{named} ({__file__}:") if named else not outside.change()


def test_a_rebound_variable_is_named_with_its_line():
    batch = np.ones(2)
    outside, line = Outside(lambda: batch + 1), inspect.currentframe().f_lineno
    batch = np.ones(2)
    assert outside.change() == f"`batch` ({__file__}:{line})"


def test_a_global_of_a_fused_function_is_followed(monkeypatch):
    x = np.ones(2)
    outside = Outside(lambda: scaled(x))
    monkeypatch.setitem(globals(), "RATE", 0.2)
    assert outside.change().startswith("`RATE`")


def test_thousands_of_values_are_all_followed():
    parameters = {n: [float(n)] for n in range(2000)}
    outside = Outside(lambda: sum(each[0] for each in parameters.values()))
    assert not outside.has_changed()
    parameters[0][0] = 1.0
    assert outside.has_changed()


def test_a_functions_own_effects_show():
    state, log, queue = SimpleNamespace(count=0), [], collections.deque([1, 2])

    def count():
        state.count += 1

    for function in (count, lambda: log.append(1), lambda: queue.popleft()):
        outside = Outside(function)
        function()
        assert outside.change()


def test_what_gives_new_values_on_the_host_is_found():
    keys, batches, generator = itertools.count(), iter([1, 2]), np.random.default_rng(0)
    for function, named in [
        (lambda: next(keys), "`keys`"),
        (lambda: next(batches), "`batches`"),
        (lambda: generator.integers(9), "`generator.integers`"),
        (lambda: time.time_ns(), "`time.time_ns`"),
        (lambda: random.random(), "generator"),
        (lambda: np.random.rand(), "generator"),
    ]:
        outside = Outside(function)
        function()
        assert named in outside.source()


def test_a_generator_that_is_only_within_reach_is_no_obstacle():
    config = {"rate": 0.1, "generator": np.random.default_rng(0)}
    outside = Outside(lambda: dict(config)["rate"])
    assert outside.source() is None
    config["generator"].random()
    assert not outside.has_changed()
