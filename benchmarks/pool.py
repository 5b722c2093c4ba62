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

from benchmarks.results import failure

# For the stopped workers' kernels to end, and the driver to clear the memory that was just freed.
SETTLE_SECONDS = 0.3
WAITING_FOR_A_PAUSE = 4
ASK, DONE = "ask", "done"


class Turns:
    """A worker's side of the pool."""

    def __init__(self, pipe, stopped_seconds, lock_path):
        self._pipe, self._stopped_seconds, self._lock_path = pipe, stopped_seconds, lock_path
        self._queued_seconds = 0

    def clock(self):
        """Seconds, less those for which it was stopped or in the queue for the GPU."""
        return time.perf_counter() - self._stopped_seconds.value - self._queued_seconds

    @contextlib.contextmanager
    def gpu(self):
        """One worker at a time, while the others go on compiling."""
        with open(self._lock_path, "w") as lock:
            start = self.clock()
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._queued_seconds += self.clock() - start
            yield

    @contextlib.contextmanager
    def alone(self):
        self._pipe.send(ASK)
        self._pipe.recv()
        try:
            yield
        finally:
            self._pipe.send(DONE)
            self._pipe.recv()


class Worker(NamedTuple):
    job: object
    process: multiprocessing.Process
    pipe: Connection

    def receive(self):
        """ASK, DONE or the job's row."""
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            return failure(self.job, "its process died")

    def let_go_on(self):
        with contextlib.suppress(ConnectionError):  # `receive` reports a death
            self.pipe.send(None)

    def send_signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.process.pid, number)


def work(job, pipe, stopped_seconds, scratch):
    try:
        row = job.run(Turns(pipe, stopped_seconds, Path(scratch).with_name("gpu")), scratch)
    except Exception:
        row = failure(job, traceback.format_exc(limit=-6))
    pipe.send(row)


def take_turns(waiting, others, stopped_seconds):
    start = time.perf_counter()
    for worker in others:
        worker.send_signal(signal.SIGSTOP)
    time.sleep(SETTLE_SECONDS)
    for worker in waiting:
        worker.let_go_on()
        worker.receive()
    stopped_seconds.value += time.perf_counter() - start
    for worker in waiting:
        worker.let_go_on()
    for worker in others:
        worker.send_signal(signal.SIGCONT)


def run_in_pool(jobs, cores, gigabytes):
    """Yields each job's row as it comes. A job has `gigabytes` and `run(turns, scratch)`."""
    context = multiprocessing.get_context("forkserver")
    stopped_seconds = context.RawValue("d")
    queued, busy, waiting = list(jobs), [], []

    def next_that_fits():
        free = gigabytes - sum(worker.job.gigabytes for worker in busy + waiting)
        return next((job for job in queued if job.gigabytes <= free or not busy + waiting), None)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            while queued or busy or waiting:
                while len(busy) < cores and (job := next_that_fits()):
                    queued.remove(job)
                    ours, theirs = context.Pipe()
                    arguments = (job, theirs, stopped_seconds, tempfile.mkdtemp(dir=folder))
                    process = context.Process(target=work, args=arguments)
                    process.start()
                    theirs.close()
                    busy.append(Worker(job, process, ours))
                if len(waiting) >= min(WAITING_FOR_A_PAUSE, len(busy)) and waiting:
                    take_turns(waiting, busy, stopped_seconds)
                    busy, waiting = busy + waiting, []
                ready = wait([worker.pipe for worker in busy])
                for worker in [worker for worker in busy if worker.pipe in ready]:
                    message = worker.receive()
                    busy.remove(worker)
                    if message == ASK:
                        waiting.append(worker)
                    else:
                        worker.process.kill()  # torch takes seconds to exit
                        worker.process.join()
                        yield message
        finally:
            for worker in busy + waiting:
                worker.process.kill()
