"""What a first call costs, in a new process with no compiled kernels on disk."""

import importlib
import os
import time
from typing import NamedTuple

import torch

from benchmarks.suites.cases import SUITES, Case
from benchmarks.suites.ops import OPS

STAGES = ("import_cupy_s", "fwd_s", "bwd_s")


class FirstCallJob(NamedTuple):
    case: Case
    gigabytes: float = 3

    def __str__(self):
        return f"first {self.case}"

    def run(self, turns, scratch):
        os.environ.update(CUPY_CACHE_DIR=scratch, CUDA_CACHE_DISABLE="1")
        op, tensors = OPS[self.case.op], self.case.tensors()
        leaves = [tensor.requires_grad_() for tensor in tensors[: len(tensors) - op.constants]]
        # Torch's own first backward pass is slow too.
        torch.autograd.grad(2 * tensors[0], tensors[0], tensors[0].detach())
        torch.cuda.synchronize()
        row = {"suite": "first", "case": self.case.op, "variant": "normcupy"}

        def timed(stage, call):
            start = time.perf_counter()
            result = call()
            row[stage] = time.perf_counter() - start
            return result

        with turns.alone():
            timed("import_cupy_s", lambda: importlib.import_module("cupy"))
            results = timed("fwd_s", lambda: op.ours(*tensors))
            timed("bwd_s", lambda: torch.autograd.grad(results, leaves, results))
        yield row


def first_call_jobs():
    return [FirstCallJob(case) for case in (*SUITES["ops"], *SUITES["formulas"])]


def slowest_so_far(rows):
    """An op has one row, with the slowest times of its shapes. Each new shape replaces that row."""
    ops = {}
    for row in rows:
        if row["suite"] == "first":
            own = ops[row["case"]] = [*ops.get(row["case"], ()), row]
            slowest = {stage: max(each[stage] for each in own) for stage in STAGES}
            row = row | {"shapes": len(own)} | slowest
        yield row
