"""Times normcupy on a GPU, beside the memory floor and the peers that are installed.

Workers compile side by side, wait for each other, then measure one at a time.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import re
import time
from importlib import metadata
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.2")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import torch

from benchmarks import report
from benchmarks.calls import CallsJob
from benchmarks.cases import SUITES
from benchmarks.first_call import FirstCallJob
from benchmarks.kernels import KernelJob
from benchmarks.models import MODELS, ModelJob
from benchmarks.worker import work

ALL_SUITES = (*SUITES, "calls", "first", "jax", "models")
LARGE_BYTES = 50e6


def jobs_of(suites, peers):
    """The slowest to compile come first."""
    installed = importlib.util.find_spec
    if "models" in suites:
        for compiled in (True, False):
            for model in MODELS if installed("diffusers") else list(MODELS)[1:]:
                liger = (
                    ["liger"]
                    if "Llama" in model and not compiled and installed("liger_kernel")
                    else []
                )
                yield from (
                    ModelJob(model, variant, compiled) for variant in ("plain", "normcupy", *liger)
                )
    for suite in SUITES:
        yield from (KernelJob(suite, case, peers) for case in SUITES[suite] if suite in suites)
    if "calls" in suites:
        yield CallsJob()
    if "first" in suites:
        yield FirstCallJob()
    if "jax" in suites and installed("jax"):
        from benchmarks.xla import XlaJob

        yield from (XlaJob(case) for case in SUITES["targets"] if case.input_bytes > LARGE_BYTES)


def versions():
    names = (
        "torch",
        "triton",
        "jax",
        "liger-kernel",
        "cupy-cuda12x",
        "cupy-cuda13x",
        "transformers",
        "diffusers",
    )
    installed = {d.name.replace("_", "-"): d.version for d in metadata.distributions()}
    return {name: installed[name] for name in names if name in installed}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"any of {', '.join(ALL_SUITES)}, or all; default: targets"
    )
    parser.add_argument("--match", default="", help="only jobs whose name matches this pattern")
    parser.add_argument("--no-peers", action="store_true", help="time only normcupy's kernels")
    parser.add_argument("--json", type=Path, help="write the JSON here, not after the tables")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count(), 8))
    arguments = parser.parse_args()
    suites = ALL_SUITES if "all" in arguments.suites else arguments.suites or ["targets"]
    if unknown := set(suites) - set(ALL_SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need an NVIDIA GPU and a CUDA build of torch")
    jobs = [
        job
        for job in jobs_of(suites, not arguments.no_peers)
        if re.search(arguments.match, str(job))
    ]
    if not jobs:
        parser.error("no job matches")

    context, count, start = (
        multiprocessing.get_context("spawn"),
        min(arguments.workers, len(jobs)),
        time.time(),
    )
    with context.Manager() as manager:
        rows = manager.list()
        shared = (jobs, context.Value("i", 0), context.RLock(), context.Barrier(count), rows)
        workers = [context.Process(target=work, args=shared) for _ in range(count)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        rows = sorted(rows, key=lambda row: row.pop("order", -1))
    rows = [
        {key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()}
        for row in rows
    ]
    results = {"device": torch.cuda.get_device_name(), "versions": versions(), "rows": rows}

    print(report.tables(results), f"\nTook {time.time() - start:.0f} s.")
    if arguments.json:
        arguments.json.write_text(report.as_json(results))
    else:
        print(json.dumps(results))
    return any(row["suite"] == "failed" for row in rows)


if __name__ == "__main__":
    raise SystemExit(main())
