"""Device time of single calls, and the floor that it is measured against."""

import functools
import statistics
import time

import torch

REPLAYS = 9


def calls_for(bytes_moved):
    """Each call has its own inputs and results, so that large cases never sit in L2."""
    return 2 if bytes_moved > 2e9 else max(6, min(64, int(2e9 // bytes_moved)))


@functools.cache
def pool_owner():
    """Keeps one memory pool alive for all the graphs."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    torch.zeros(1, device="cuda")
    graph.capture_end()
    return graph


def release_memory():
    """The driver clears freed memory in the background, which slows kernels by a sixth."""
    pool_owner.cache_clear()
    torch.cuda.empty_cache()
    time.sleep(0.4)


def median_microseconds(call):
    """Gives the device time of calls that follow one another with no wait."""
    call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    events[-1].synchronize()
    return 1e3 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def microseconds(calls):
    """The median over replays of one CUDA graph of all the calls."""
    graph = torch.cuda.CUDAGraph()
    calls[0]()
    graph.capture_begin(pool_owner().pool())
    try:
        results = [call() for call in calls]
    finally:
        graph.capture_end()
    us = median_microseconds(graph.replay) / len(calls)
    del results
    return us


def floor(bytes_moved):
    """An elementwise pass that moves as many bytes."""
    size = int(bytes_moved) // 4
    inputs = [
        torch.randn(size, device="cuda", dtype=torch.bfloat16)
        for _ in range(calls_for(bytes_moved))
    ]
    return microseconds([x.neg for x in inputs])
