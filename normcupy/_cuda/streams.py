"""Orders the streams of a call in which one framework works on memory that another has lent it.

Every wait is queued on the GPU, so the host goes on.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from normcupy._cuda import context, driver
from normcupy._cuda.driver import checked

LEGACY, PER_THREAD = 1, 2  # the two default streams, in CUDA and in DLPack
_CONTEXT_WAITS = 12050  # the first version of the driver that has cuCtxWaitEvent


def cupys_stream(ordinal: int) -> int:
    return int(driver.import_cupy().cuda.get_current_stream(ordinal).ptr)


def is_captured(stream: int) -> bool:
    """Whether the stream is being captured. The legacy stream never is, and asking about it fails
    during a blocking stream's capture."""
    return stream > LEGACY and bool(checked(driver.api().cuStreamIsCapturing(stream)))


@contextlib.contextmanager
def _end_of(stream: int) -> Iterator[Any]:
    """Records an event after all the work that the stream holds now."""
    api = driver.api()
    event = checked(api.cuEventCreate(api.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    try:
        checked(api.cuEventRecord(event, stream))
        yield event
    finally:
        checked(api.cuEventDestroy(event))


def _order(ordinal: int, worker: int, lender: int, lender_waits: bool) -> None:
    worker, lender = worker or LEGACY, lender or LEGACY
    if worker == lender:
        return
    with context.made_current(ordinal):
        # A capture runs nothing yet, and CUDA lets it neither wait for nor hold up other work.
        if is_captured(worker) and not is_captured(lender):
            return
        first, second = (worker, lender) if lender_waits else (lender, worker)
        with _end_of(first) as event:
            checked(driver.api().cuStreamWaitEvent(second, event, 0))


def borrow(ordinal: int, worker: int, lender: int) -> None:
    """Makes the worker's stream wait for the lender's, which may still be using the memory."""
    _order(ordinal, worker, lender, lender_waits=False)


def hand_back(ordinal: int, worker: int, lender: int | None) -> None:
    """Makes the lender's stream wait for the worker's, so that it can read, overwrite or free the
    memory. If its stream is not known, all the streams of the context wait."""
    if lender is not None:
        return _order(ordinal, worker, lender, lender_waits=True)
    api, worker = driver.api(), worker or LEGACY
    with context.made_current(ordinal):
        if is_captured(worker):
            return
        with _end_of(worker) as event:
            if checked(api.cuDriverGetVersion()) >= _CONTEXT_WAITS:
                checked(api.cuCtxWaitEvent(context.primary_context(ordinal), event))
            else:
                checked(api.cuEventSynchronize(event))
