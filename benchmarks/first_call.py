"""What a first call costs, in a new process with no compiled kernels on disk."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.cases import OPS, SUITES


def first_calls(case):
    op, dtype = OPS[case.op], getattr(torch, case.dtype)
    x, *others = (torch.randn(s, device="cuda", dtype=dtype) for s in op.shapes(case.sizes))
    tensors = [tensor.requires_grad_() for tensor in (op.layout(x), *others)]
    torch.autograd.grad(
        2 * tensors[0], tensors[0], x
    )  # torch's own first backward pass is slow too
    seconds = {}

    def timed(name, call):
        start = time.perf_counter()
        result = call()
        seconds[name] = time.perf_counter() - start
        return result

    timed("import_cupy_s", lambda: importlib.import_module("cupy"))
    results = timed("fwd_s", lambda: op.ours(*tensors))
    timed("bwd_s", lambda: torch.autograd.grad(results, tensors, results))
    return seconds


def in_new_process(index):
    with tempfile.TemporaryDirectory() as cache:
        printed = subprocess.check_output(
            [sys.executable, "-m", __name__, str(index)],
            env=os.environ | {"CUPY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"},
        )
    return json.loads(printed)


class FirstCallJob:
    def __str__(self):
        return "first call"

    def prepare(self):
        """Anything done here would spoil the measurement."""

    def measure(self):
        cases = SUITES["targets"]
        with ThreadPoolExecutor(max(os.cpu_count() // 3, 1)) as pool:  # a plan has three kernels
            found = list(pool.map(in_new_process, range(len(cases))))
        for op in dict.fromkeys(case.op for case in cases):
            own = [seconds for seconds, case in zip(found, cases, strict=True) if case.op == op]
            slowest = {key: max(seconds[key] for seconds in own) for key in own[0]}
            yield {"suite": "first", "op": op, "shapes": len(own), **slowest}


if __name__ == "__main__":
    print(json.dumps(first_calls(SUITES["targets"][int(sys.argv[1])])))
