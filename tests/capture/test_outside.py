"""What `nc.capture` finds that a function reads. None of this needs a GPU."""

import array
import collections
import contextvars
import dataclasses
import datetime
import inspect
import itertools
import queue
import random
import threading
import time
import weakref
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch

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


class Window(collections.deque):
    rate = 0.5


@pytest.mark.parametrize("case", range(13))
def test_a_value_is_followed_into_types_that_are_written_in_c(case):
    m, table, local = model(), {"rate": 1}, threading.local()
    variable, window, rate = (
        contextvars.ContextVar("rate"),
        Window(),
        torch.ones((), dtype=torch.bfloat16),
    )
    numbers, boxed = array.array("d", [1]), np.array([table])
    held, use, change = [
        (weakref.ref(m), lambda h: h().rate, lambda: setattr(m, "rate", 2)),
        (weakref.proxy(m), lambda h: h.rate, lambda: setattr(m, "rate", 2)),
        (weakref.WeakValueDictionary(m=m), lambda h: h["m"].rate, lambda: setattr(m, "rate", 2)),
        (MappingProxyType(table), dict, lambda: table.update(rate=2)),
        (table.values(), sum, lambda: table.update(rate=2)),
        (local, vars, lambda: setattr(local, "rate", 2)),
        (variable, lambda h: h.get(1), lambda: variable.set(2)),
        (window, lambda h: h.rate, lambda: setattr(window, "rate", 2)),
        (window, len, lambda: window.append(1)),
        (numbers, sum, lambda: numbers.__setitem__(0, 2)),
        (memoryview(numbers), sum, lambda: numbers.__setitem__(0, 2)),
        (boxed, lambda h: h[0]["rate"], lambda: table.update(rate=2)),
        (rate, float, lambda: rate.mul_(2)),
    ][case]
    outside = Outside(lambda: use(held))
    before = use(held)
    assert (outside.source(), outside.has_changed(), use(held)) == (None, False, before)
    change()
    assert outside.has_changed()
    assert outside.change()


def test_what_a_failed_recording_assigned_is_undone(monkeypatch):
    m, log, cache, total = model(), [1], {}, 0
    weight = m.layers[0]["weight"]
    monkeypatch.setitem(globals(), "RATE", 0.1)

    def function():
        global RATE
        nonlocal total
        RATE, total, m.steps, m.last = 0.2, total + 1, m.steps + 1, weight + 1
        for layer in m.layers:
            layer["weight"] = layer["weight"] - 1
        cache[total] = weight + 1
        log.append(weight + 1)

    outside = Outside(function)
    function()
    outside.restore()
    assert (RATE, total, m.steps, hasattr(m, "last"), log, cache) == (0.1, 0, 0, False, [1], {})
    assert m.layers[0]["weight"] is weight


def test_a_stream_that_the_code_uses_is_named():
    stream = type("Stream", (), {"__cuda_stream__": lambda _: (0, 3)})()
    config = SimpleNamespace(stream=stream, rate=1)
    assert Outside(lambda: print(config.stream)).stream.startswith("`config.stream`")
    assert Outside(lambda: vars(config)["rate"]).stream is None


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
    waiting = queue.SimpleQueue()
    waiting.put(1)
    for function, named in [
        (lambda: next(keys), "`keys`"),
        (lambda: next(batches), "`batches`"),
        (lambda: generator.integers(9), "`generator.integers`"),
        (lambda: time.time_ns(), "`time.time_ns`"),
        (lambda: datetime.datetime.now(), "`datetime.datetime.now`"),
        (lambda: waiting.get(), "`waiting.get`"),
        (lambda: torch.rand(()), "generator"),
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
