"""Runs many small jobs in a few processes, which prepare side by side and then measure in turn."""

import contextlib
import multiprocessing
import queue
import traceback

import torch

from benchmarks.kernels import pool_owner, release_memory
from benchmarks.results import failure

SPARE_BYTES = 20 << 30


def autotune_in_turn(take_gpu):
    """torch.compile picks its kernels by timing them, which it cannot do on a shared device."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    choose = CachingAutotuner.autotune_to_one_config

    def choose_alone(*args, **kwargs):
        with take_gpu():
            return choose(*args, **kwargs)

    CachingAutotuner.autotune_to_one_config = choose_alone


def work(jobs, taken, gpu, compiled, rows):
    autotune_in_turn(lambda: gpu)
    torch._functorch.config.donated_buffer = False  # a backward pass is replayed
    torch.cuda.set_stream(torch.cuda.Stream())  # graphs are not captured on the default stream

    def attempt(job, step):
        try:
            step()
        except Exception:
            rows.put([failure(job, traceback.format_exc(limit=-4))])
            return False
        return True

    mine = []
    try:
        while True:
            with taken.get_lock():
                index, taken.value = taken.value, taken.value + 1
            if index >= len(jobs):
                break
            mine += [index] * attempt(jobs[index], jobs[index].prepare)
            torch.cuda.empty_cache()
    finally:
        compiled.wait()
    with gpu:
        release_memory()
        for index in mine:
            job = jobs[index]
            if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > SPARE_BYTES:
                release_memory()
            attempt(job, lambda job=job: rows.put(list(job.measure())))
        pool_owner.cache_clear()
        torch.cuda.empty_cache()
    compiled.wait()  # a process that exits would disturb the one that is measuring


def run_in_workers(jobs, cores):
    """Yields the rows as they come. A job has `prepare()` and `measure()`."""
    context, count = multiprocessing.get_context("forkserver"), min(cores, len(jobs))
    rows = context.Queue()
    shared = (jobs, context.Value("i", 0), context.RLock(), context.Barrier(count), rows)
    workers = [context.Process(target=work, args=shared) for _ in range(count)]
    for worker in workers:
        worker.start()
    try:
        for _ in jobs:
            yield from next_rows(rows, workers)
    finally:
        for worker in workers:
            worker.kill()  # torch takes seconds to exit
            worker.join()


def next_rows(rows, workers):
    while not any(worker.exitcode for worker in workers):
        with contextlib.suppress(queue.Empty):
            return rows.get(timeout=1)
    raise RuntimeError("a worker died")
