"""Picks the jobs, runs them, and saves and prints their rows."""

import importlib.util
import os
import re
import subprocess
import time
from importlib import metadata

import torch

from benchmarks import results
from benchmarks.calls import CallsJob
from benchmarks.cases import SUITES
from benchmarks.first_call import first_call_jobs, slowest_of_each_op
from benchmarks.kernels import KernelJob
from benchmarks.models.job import model_jobs
from benchmarks.pool import run_in_pool
from benchmarks.tables import tables
from benchmarks.worker import run_in_workers

LARGE_BYTES, USABLE_MEMORY = 50e6, 0.85
PACKAGES = re.compile(
    "torch|triton|jax|flax|cupy-cuda.*|liger-kernel|nvidia-cudnn-.*|transformers|diffusers"
)


def worker_jobs(suites, variants):
    """The slowest to compile come first."""
    if "flax" in suites and importlib.util.find_spec("flax"):
        from benchmarks.flax_blocks import BLOCKS, FlaxJob

        yield from map(FlaxJob, BLOCKS)
    if "calls" in suites:
        yield CallsJob()
    for suite in SUITES:
        yield from (KernelJob(suite, case, variants) for case in SUITES[suite] if suite in suites)
    if "jax" in suites and importlib.util.find_spec("jax"):
        from benchmarks.xla import XlaJob

        yield from (XlaJob(case) for case in SUITES["targets"] if case.input_bytes > LARGE_BYTES)


def this_run(commit):
    installed = {d.name.replace("_", "-"): d.version for d in metadata.distributions()}
    described = subprocess.getoutput("git describe --always --dirty 2>/dev/null")
    return {
        "device": torch.cuda.get_device_name(),
        "cores": os.cpu_count(),
        "commit": commit or described or None,
        "versions": {
            name: installed[name] for name in sorted(filter(PACKAGES.fullmatch, installed))
        },
    }


def announce(row, details, verbose):
    if row["suite"] == "failed":
        print(f"{row['case']} failed:\n{row['error']}", flush=True)
    elif row["suite"] == "models":
        print(f"{row['case']} {row['variant']}: {row['glue_ms']:.2f} ms of glue", flush=True)
        for kernel, ms, launches in row["largest_glue"] if verbose else ():
            print(f"  {ms:7.3f} ms in {launches:3} of {kernel}")
        if verbose and details:
            print(details)


def measurements(arguments):
    """Yields each row as it is measured."""

    def matching(jobs):
        return [job for job in jobs if re.search(arguments.match, str(job))]

    suites = set(arguments.suites)
    small = matching(worker_jobs(suites - {"scale"}, arguments.variants))
    # These need the memory that the other jobs' workers hold, so they run after those have ended.
    large = matching(worker_jobs(suites & {"scale"}, arguments.variants))
    models = matching(model_jobs() if "models" in arguments.suites else [])
    models = [job for job in models if re.search(arguments.variants, job.variant)]
    first = matching(first_call_jobs() if "first" in arguments.suites else [])
    if not small + large + first + models:
        raise SystemExit("no job matches")
    for jobs in filter(None, (small, large)):
        yield from run_in_workers(jobs, arguments.workers)
    gigabytes = USABLE_MEMORY * torch.cuda.get_device_properties().total_memory / 2**30
    yield from slowest_of_each_op(run_in_pool(first, arguments.workers, gigabytes))
    yield from run_in_pool(models, arguments.workers, gigabytes)


def run(arguments):
    """Whether any job failed."""
    if not torch.cuda.is_available():
        raise SystemExit("the benchmarks need an NVIDIA GPU and a CUDA build of torch")
    start = time.time()
    name = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    runs, rows, failed = {name: this_run(arguments.commit)}, [], False
    for row in measurements(arguments):
        announce(row, row.pop("details", ""), arguments.verbose)
        if row["suite"] == "failed":
            failed = True
            continue
        rows.append(row | {"run": name})
        if arguments.json:
            new = {"runs": runs, "rows": rows[-1:]}
            results.save(results.merged(results.load(arguments.json), new), arguments.json)
    print(runs[name]["device"], *tables(rows), f"Took {time.time() - start:.0f} s.", sep="\n")
    return failed
