"""Many small tasks in a few of the pool's workers, which all prepare and then measure in turn."""

import traceback
from typing import NamedTuple

import torch

from benchmarks.harness.pool import CONTEXT
from benchmarks.harness.results import failure
from benchmarks.harness.timing import pool_owner, release_memory
from benchmarks.peers.inductor import autotune_in_turn

SPARE_BYTES = 20 << 30


class Batch(NamedTuple):
    """A task has `prepare()`, and `measure()`, which yields rows."""

    tasks: list
    taken: object  # how many of the tasks the batches have taken between them
    gigabytes: float = 0  # A task holds memory only while it is prepared or measured.

    def __str__(self):
        return "a batch of tasks"

    def _share(self):
        while True:
            with self.taken.get_lock():
                index, self.taken.value = self.taken.value, self.taken.value + 1
            if index >= len(self.tasks):
                return
            yield self.tasks[index]

    def run(self, turns, scratch):
        autotune_in_turn(turns.gpu)
        torch._functorch.config.donated_buffer = False  # a backward pass is replayed
        torch.cuda.set_stream(torch.cuda.Stream())  # graphs are not captured on the default stream
        prepared = []
        for task in self._share():
            try:
                task.prepare()
                prepared.append(task)
            except Exception:
                yield failure(task, traceback.format_exc(limit=-4))
            torch.cuda.empty_cache()
        with turns.alone():
            release_memory()
            for task in prepared:
                if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > SPARE_BYTES:
                    release_memory()
                try:
                    yield from task.measure()
                except Exception:
                    yield failure(task, traceback.format_exc(limit=-4))
            pool_owner.cache_clear()
            torch.cuda.empty_cache()


def batches(tasks, cores):
    """Gives the pool's jobs, which it must not interrupt: one that is preparing holds memory."""
    return [Batch(tasks, CONTEXT.Value("i", 0))] * min(cores, len(tasks))
