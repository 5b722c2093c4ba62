import pytest
import torch
from recorder import Recorder

from normcupy import _dynamo_backends
from normcupy.torch._replay import replayer


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    if torch.cuda.is_initialized():  # Another test's peak would pass for a step's activations.
        torch.cuda.reset_peak_memory_stats()


@pytest.fixture
def recorder(device, monkeypatch):
    monkeypatch.setattr(replayer, "_FEWEST_CALLS", 2)  # The tests' blocks are small.
    _dynamo_backends._store.cache_clear()  # Its pools would be those of another recorder.
    with Recorder().installed(device) as found:
        yield found
