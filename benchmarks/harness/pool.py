"""Runs each job in a process of its own, many at once, and stops the others while one measures.

Compiling takes most of a job's time and only a CPU core. Measuring needs the GPU and a quiet host.
"""

import contextlib
import fcntl
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.results import failure

# For the stopped workers' kernels to end, and the driver to clear the memory that was just freed.
SETTLE_SECONDS = 0.3
# The busy workers are stopped once this many wait for a turn, or nothing has happened for so long.
WAITING_FOR_A_PAUSE, PATIENCE_SECONDS = 4, 1.0
ASK, DONE, ENDED, DIED = "ask", "done", "ended", "died"
CONTEXT = multiprocessing.get_context("forkserver")


class Turns:
    """A worker's side of the pool."""

    def __init__(self, pipe, stopped_seconds, lock_path):
        self._pipe, self._stopped_seconds, self._lock_path = pipe, stopped_seconds, lock_path
        self._queued_seconds, self._is_alone = 0, False

    def clock(self):
        """Seconds, less those for which it was stopped or in the queue for the GPU."""
        return time.perf_counter() - self._stopped_seconds.value - self._queued_seconds

    @contextlib.contextmanager
    def gpu(self):
        """One worker at a time, while the others go on compiling."""
        with open(self._lock_path, "w") as lock:
            start = self.clock()
            if not self._is_alone:  # A stopped worker may hold the lock.
                fcntl.flock(lock, fcntl.LOCK_EX)
            self._queued_seconds += self.clock() - start
            yield

    @contextlib.contextmanager
    def alone(self):
        """Every other worker is stopped, or waits for its own turn."""
        self._pipe.send(ASK)
        self._pipe.recv()
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False
            self._pipe.send(DONE)
            self._pipe.recv()


class Worker(NamedTuple):
    job: object
    process: multiprocessing.Process
    pipe: Connection

    def receive(self):
        """Gives a row, ASK, DONE, ENDED or DIED."""
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            return DIED

    def let_go_on(self):
        with contextlib.suppress(ConnectionError):  # `receive` reports a death
            self.pipe.send(None)

    def send_signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.process.pid, number)


def work(job, pipe, stopped_seconds, scratch):
    try:
        for row in job.run(Turns(pipe, stopped_seconds, Path(scratch).with_name("gpu")), scratch):
            pipe.send(row)
    except Exception:
        pipe.send(failure(job, traceback.format_exc(limit=-6)))
    pipe.send(ENDED)


def take_turns(waiting, others, stopped_seconds):
    """Yields the rows that are sent during the turns."""
    start = time.perf_counter()
    for worker in others:
        worker.send_signal(signal.SIGSTOP)
    time.sleep(SETTLE_SECONDS)
    for worker in waiting:
        worker.let_go_on()
        while (message := worker.receive()) not in (DONE, DIED):
            yield message
    stopped_seconds.value += time.perf_counter() - start
    # Only now may they end, since a process that exits would disturb the one that is measuring.
    for worker in waiting:
        worker.let_go_on()
    for worker in others:
        worker.send_signal(signal.SIGCONT)


def started(job, stopped_seconds, folder):
    ours, theirs = CONTEXT.Pipe()
    arguments = (job, theirs, stopped_seconds, tempfile.mkdtemp(dir=folder))
    process = CONTEXT.Process(target=work, args=arguments)
    process.start()
    theirs.close()
    return Worker(job, process, ours)


def run_in_pool(jobs, cores, gigabytes, interrupt=True):
    """Yields each row as it comes.

    A job has the `gigabytes` of GPU memory that it needs, and `run(turns, scratch)`, which yields
    rows. Without `interrupt`, the turns begin only once every worker waits for one.
    """
    stopped_seconds = CONTEXT.RawValue("d")
    queued, busy, waiting = list(jobs), [], []

    def next_that_fits():
        free = gigabytes - sum(worker.job.gigabytes for worker in busy + waiting)
        return next((job for job in queued if job.gigabytes <= free or not busy + waiting), None)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            while queued or busy or waiting:
                while len(busy) < cores and (job := next_that_fits()):
                    queued.remove(job)
                    busy.append(started(job, stopped_seconds, folder))
                ready = busy and wait([worker.pipe for worker in busy], PATIENCE_SECONDS)
                for worker in [worker for worker in busy if worker.pipe in ready]:
                    message = worker.receive()
                    if isinstance(message, dict):
                        yield message
                        continue
                    busy.remove(worker)
                    if message == ASK:
                        waiting.append(worker)
                        continue
                    worker.process.kill()  # torch takes seconds to exit
                    worker.process.join()
                    if message == DIED:
                        yield failure(worker.job, "its process died")
                is_due = not ready or len(waiting) >= min(WAITING_FOR_A_PAUSE, len(busy))
                if waiting and (is_due if interrupt else not busy):
                    yield from take_turns(waiting, busy, stopped_seconds)
                    busy, waiting = busy + waiting, []
        finally:
            for worker in busy + waiting:
                worker.process.kill()
