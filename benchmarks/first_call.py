"""What a first call costs, in a new process with no compiled kernels on disk."""

import importlib
import os
import time
from typing import NamedTuple

import torch

from benchmarks.cases import OPS, SUITES, Case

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
        return row


def first_call_jobs():
    return [FirstCallJob(case) for case in (*SUITES["targets"], *SUITES["formulas"])]


def slowest_of_each_op(rows):
    """Passes failures on, and merges the other rows of an op."""
    ops = {}
    for row in rows:
        if row["suite"] == "failed":
            yield row
        else:
            ops.setdefault(row["case"], []).append(row)
    for own in ops.values():
        slowest = {stage: max(row[stage] for row in own) for stage in STAGES}
        yield own[0] | {"shapes": len(own)} | slowest
