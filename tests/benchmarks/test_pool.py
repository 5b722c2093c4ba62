"""The pool of workers, with jobs that need no GPU."""

import itertools
import os
import time
from typing import NamedTuple

import pytest

from benchmarks.harness.pool import run_in_pool

pytestmark = pytest.mark.no_gpu


class Sleeper(NamedTuple):
    """It notes when it is running, so that a turn can be seen to be its own."""

    busy_seconds: float
    gigabytes: float = 1

    def run(self, turns, scratch):
        if self.busy_seconds < 0:
            raise ValueError("a negative time")
        start, ticks = turns.clock(), []
        while turns.clock() < start + self.busy_seconds:
            time.sleep(0.01)
            ticks.append(time.time())
        with turns.alone():
            began = time.time()
            time.sleep(0.05)
            yield {"suite": "sleep", "ticks": ticks, "turn": (began, time.time())}


def test_no_worker_runs_during_anothers_turn():
    jobs = [Sleeper(1.5), Sleeper(-1), Sleeper(0), Sleeper(0.1), Sleeper(0, gigabytes=9)]
    rows = list(run_in_pool(jobs, 4, 4))
    (failed,) = (row for row in rows if row["suite"] == "failed")
    assert "a negative time" in failed["error"]
    rows.remove(failed)
    moments = [moment for row in rows for moment in (*row["ticks"], *row["turn"])]
    assert len(rows) == 4
    assert not any(row["turn"][0] < moment < row["turn"][1] for row in rows for moment in moments)


class Tuner(NamedTuple):
    gigabytes: float = 1

    def run(self, turns, scratch):
        with turns.alone():  # so that all go on together
            pass
        start = turns.clock()
        with turns.gpu():
            began = time.time()
            time.sleep(0.4)
            held = began, time.time()
        yield {"held": held, "seconds": turns.clock() - start}


def test_workers_tune_one_at_a_time_and_their_wait_is_not_counted():
    rows = sorted(run_in_pool([Tuner()] * 3, 3, 3), key=lambda row: row["held"])
    assert all(a["held"][1] <= b["held"][0] for a, b in itertools.pairwise(rows))
    assert all(row["seconds"] < row["held"][1] - row["held"][0] + 0.3 for row in rows)


class Crasher(NamedTuple):
    in_its_turn: bool
    gigabytes: float = 1

    def run(self, turns, scratch):
        yield {"suite": "before"}
        if self.in_its_turn:
            with turns.alone():
                os._exit(1)
        os._exit(1)


def test_a_worker_that_dies_keeps_its_rows_and_the_others_go_on():
    rows = run_in_pool([Crasher(True), Crasher(False), Sleeper(0.1)], 3, 3)
    assert sorted(row["suite"] for row in rows) == [*["before"] * 2, *["failed"] * 2, "sleep"]


def test_without_interrupting_no_turn_begins_until_all_are_ready():
    rows = list(run_in_pool([Sleeper(1.5), Sleeper(0), Sleeper(0)], 3, 3, interrupt=False))
    assert max(tick for row in rows for tick in row["ticks"]) < min(row["turn"][0] for row in rows)


class Compiler(NamedTuple):
    """It holds the GPU's lock until a file exists, or makes that file in its turn."""

    path: object
    makes_it: bool
    gigabytes: float = 1

    def run(self, turns, scratch):
        with turns.alone():  # so that all go on together
            pass
        if self.makes_it:
            time.sleep(0.2)
            with turns.alone(), turns.gpu():
                self.path.touch()
        else:
            with turns.gpu():
                give_up = turns.clock() + 20
                while not self.path.exists() and turns.clock() < give_up:
                    time.sleep(0.01)
        yield {"found": self.path.exists()}


def test_a_turn_does_not_wait_for_slow_workers_or_their_lock(tmp_path):
    jobs = [Compiler(tmp_path / "file", makes_it) for makes_it in (False, False, True)]
    assert [row["found"] for row in run_in_pool(jobs, 3, 3)] == [True] * 3
