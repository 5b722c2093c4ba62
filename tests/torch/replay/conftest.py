import pytest
from recorder import Recorder

from normcupy import _dynamo_backends
from normcupy.torch._replay import replayer


@pytest.fixture
def recorder(device, monkeypatch):
    monkeypatch.setattr(replayer, "_FEWEST_CALLS", 2)  # The tests' blocks are small.
    _dynamo_backends._store.cache_clear()  # Its pools would be those of another recorder.
    with Recorder().installed(device) as found:
        yield found
