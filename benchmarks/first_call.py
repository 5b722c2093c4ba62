"""What a first call costs, in a new process with no compiled kernels on disk."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time

import torch

from benchmarks.cases import OPS, SUITES

CASES = [*SUITES["targets"], *SUITES["formulas"]]


def first_calls(case):
    op, tensors = OPS[case.op], case.tensors()
    leaves = [tensor.requires_grad_() for tensor in tensors[: len(tensors) - op.constants]]
    # Torch's own first backward pass is slow too.
    torch.autograd.grad(2 * tensors[0], tensors[0], tensors[0].detach())
    torch.cuda.synchronize()
    input("ready\n")
    seconds = {}

    def timed(name, call):
        start = time.perf_counter()
        result = call()
        seconds[name] = time.perf_counter() - start
        return result

    timed("import_cupy_s", lambda: importlib.import_module("cupy"))
    results = timed("fwd_s", lambda: op.ours(*tensors))
    timed("bwd_s", lambda: torch.autograd.grad(results, leaves, results))
    return seconds


def in_new_processes(indices):
    """They start side by side, measure one at a time, and then exit."""
    with contextlib.ExitStack() as stack:
        processes = []
        for index in indices:
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(index)],
                env=os.environ | {"CUPY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
        for process in processes:
            assert process.stdout.readline() == "ready\n"
        found = []
        for process in processes:
            print(file=process.stdin, flush=True)
            found.append(json.loads(process.stdout.readline()))
        for process in processes:
            process.stdin.close()
        return found


class FirstCallJob:
    def __str__(self):
        return "first call"

    def prepare(self):
        """Anything done here would spoil the measurement."""

    def measure(self):
        cases = CASES
        indices, together, found = range(len(cases)), min(os.cpu_count(), 16), []
        for first in indices[::together]:
            found += in_new_processes(indices[first : first + together])
        for op in dict.fromkeys(case.op for case in cases):
            own = [seconds for seconds, case in zip(found, cases, strict=True) if case.op == op]
            slowest = {key: max(seconds[key] for seconds in own) for key in own[0]}
            yield {
                "suite": "first",
                "case": op,
                "variant": "normcupy",
                "shapes": len(own),
                **slowest,
            }


if __name__ == "__main__":
    print(json.dumps(first_calls(CASES[int(sys.argv[1])])), flush=True)
    sys.stdin.read()
