import pytest
from recorder import Recorder

from normcupy.torch._replay import replayer


@pytest.fixture
def recorder(device, monkeypatch):
    monkeypatch.setattr(replayer, "_FEWEST_CALLS", 2)  # The tests' blocks are small.
    with Recorder().installed(device) as found:
        yield found
