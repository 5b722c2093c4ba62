"""Knows which threads are running replayed models, so that a recording disturbs none of them.

While torch records, its random generator raises in every other thread, whichever model that runs.
"""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Iterator

from normcupy.torch._replay import cuda

_QUIET_SECONDS = 1.0


class _Caller:
    latest = -math.inf  # This is when its latest call began.
    generations = 0  # It is within this many calls of `generate`.


_callers: set[weakref.ref[_Caller]] = set()


class _Local(threading.local):
    def __init__(self) -> None:
        self.caller = _Caller()  # This dies with its thread.
        _callers.add(weakref.ref(self.caller, _callers.discard))


_local = _Local()


def note_call() -> None:
    _local.caller.latest = time.monotonic()


@contextlib.contextmanager
def generating() -> Iterator[None]:
    """Keeps other threads from recording, and first waits for one that is."""
    with cuda.recording:
        _local.caller.generations += 1
    try:
        yield
    finally:
        _local.caller.generations -= 1


def are_others_idle() -> bool:
    since, own = time.monotonic() - _QUIET_SECONDS, _local.caller
    others = (each for reference in [*_callers] if (each := reference()) and each is not own)
    return not any(each.generations or each.latest > since for each in others)
