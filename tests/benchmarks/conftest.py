import contextlib
import sys
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

import normcupy as nc
from benchmarks.suites.ops import DROPOUT_KEY


class OnTheHost(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        def moved(value):
            return "cpu" if isinstance(value, str) and value == "cuda" else value

        keywords = {name: moved(value) for name, value in (keywords or {}).items()}
        return function(*map(moved, arguments), **keywords)


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.moment = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1e3 * (end.moment - self.moment)


class WithoutCuda:
    """Stands in for torch in the benchmark's own modules, so that no library sees the change."""

    def __init__(self):
        self.cuda = mock.Mock(spec=dir(torch.cuda))
        self.cuda.Event = Event
        for name in ("allocated", "reserved"):
            getattr(self.cuda, f"memory_{name}").return_value = 2**30
            getattr(self.cuda, f"max_memory_{name}").return_value = 3 * 2**30

    def __getattr__(self, name):
        return getattr(torch, name)


@pytest.fixture
def turns(monkeypatch):
    """Gives a worker's turns, and stands in for what the benchmark asks of `torch.cuda`."""
    stand_in = WithoutCuda()
    for name, module in list(sys.modules.items()):
        if name.startswith("benchmarks.") and hasattr(module, "torch"):
            monkeypatch.setattr(module, "torch", stand_in)
    monkeypatch.setattr("benchmarks.harness.batch.autotune_in_turn", lambda _: None)
    monkeypatch.setattr("benchmarks.peers.inductor.autotune_in_turn", lambda _: None)
    # These would last for the rest of the process.
    with mock.patch.dict("os.environ"), torch._functorch.config.patch(donated_buffer=False):
        nothing = contextlib.nullcontext
        yield SimpleNamespace(clock=time.perf_counter, alone=nothing, gpu=nothing)


@pytest.fixture
def on_the_host():
    """Tensors that are asked for on the GPU are made on the CPU."""
    with OnTheHost():
        yield


@pytest.fixture
def our_mask(monkeypatch):
    """torch's dropout keeps the elements that ours does, so that results can be compared."""

    def dropout(x, rate):
        kept = nc.dropout(torch.ones_like(x), rate, key=DROPOUT_KEY) != 0
        return x * kept / (1 - rate)

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
