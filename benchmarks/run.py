"""Picks the jobs, runs them, and saves and prints their rows."""

import importlib.util
import os
import re
import subprocess
import time
from importlib import metadata

import torch

import normcupy
from benchmarks.harness import results
from benchmarks.harness.batch import batches
from benchmarks.harness.pool import run_in_pool
from benchmarks.report.tables import tables
from benchmarks.suites import losses, projections
from benchmarks.suites.calls import CallsTask
from benchmarks.suites.cases import SUITES
from benchmarks.suites.first_call import first_call_jobs, slowest_so_far
from benchmarks.suites.jobs import whole_jobs
from benchmarks.suites.kernels import KernelTask
from benchmarks.suites.models import model_jobs

LARGE_BYTES, USABLE_MEMORY = 50e6, 0.85
# Each of these needs the memory that the other suites' workers would hold.
HUNGRY_SUITES = ("losses", "scale")
PACKAGES = re.compile(
    "torch|triton|jax|flax|cupy-cuda.*|liger-kernel|quack-kernels|nvidia-cudnn-.*"
    "|transformers|diffusers|peft"
)


def tasks_of(suites, variants):
    """The slowest to compile come first."""
    if "flax" in suites and importlib.util.find_spec("flax"):
        from benchmarks.suites.flax_blocks import BLOCKS, FlaxTask

        yield from map(FlaxTask, BLOCKS)
    if "losses" in suites:
        yield from (losses.LossTask(case, variants) for case in losses.CASES)
    if "projections" in suites:
        yield from map(projections.ProjectionsTask, projections.DECODERS)
    if "calls" in suites:
        yield CallsTask()
    for suite in SUITES:
        yield from (KernelTask(suite, case, variants) for case in SUITES[suite] if suite in suites)
    if "jax" in suites and importlib.util.find_spec("jax"):
        from benchmarks.suites.jax_ops import JaxTask

        yield from (JaxTask(case) for case in SUITES["ops"] if case.input_bytes > LARGE_BYTES)


def this_run(commit):
    installed = {d.name.replace("_", "-"): d.version for d in metadata.distributions()}
    described = subprocess.getoutput("git describe --always --dirty 2>/dev/null")
    return {
        "cores": os.cpu_count(),
        "commit": commit or described or None,
        "versions": {
            name: installed[name] for name in sorted(filter(PACKAGES.fullmatch, installed))
        },
    }


def announce(row, report, arguments):
    if "glue_ms" in row:
        times = f"{row['wall_ms']:.2f} ms, with {row['glue_ms']:.2f} ms of glue"
        print(f"{row['case']} {row['variant']}: {times}", flush=True)
        for kernel, ms, launches in row["largest_glue"] if arguments.glue else ():
            print(f"  {ms:7.3f} ms in {launches:3} of {kernel}", flush=True)
    if report and arguments.reports:
        print(report, flush=True)


def measurements(arguments, gigabytes):
    """Yields each row as it is measured."""
    suites, cores = set(arguments.suites), arguments.workers

    def matching(jobs):
        return [job for job in jobs if re.search(arguments.match, str(job))]

    groups = [suites.difference(HUNGRY_SUITES), *(suites & {name} for name in HUNGRY_SUITES)]
    tasks = [matching(tasks_of(group, arguments.variants)) for group in groups]
    first = matching(first_call_jobs() if "first" in suites else [])
    models = [
        job
        for suite, jobs in (("jobs", whole_jobs), ("models", model_jobs))
        for job in matching(jobs())
        if suite in suites and re.fullmatch(arguments.variants, job.variant)
    ]
    if not any([*tasks, first, models]):
        raise SystemExit("no job matches")
    for group in filter(None, tasks):
        yield from run_in_pool(batches(group, cores), cores, gigabytes, interrupt=False)
    yield from slowest_so_far(run_in_pool(first, cores, gigabytes))
    yield from run_in_pool(models, cores, gigabytes)


def run(arguments):
    """Returns whether any job failed."""
    if not torch.cuda.is_available():
        raise SystemExit("the benchmarks need an NVIDIA GPU and a CUDA build of torch")
    start, card = time.time(), torch.cuda.get_device_properties()
    name = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    source = {"card": card.name, "version": normcupy.__version__, "run": name}
    runs, failed = {name: this_run(arguments.commit)}, False
    measured = {"runs": {}, "rows": []}
    for row in measurements(arguments, USABLE_MEMORY * card.total_memory / 2**30):
        if row["suite"] == "failed":
            print(f"{row['case']} failed:\n{row['error']}", flush=True)
            failed = True
            continue
        announce(row, row.pop("report", ""), arguments)
        new = {"runs": runs, "rows": [row | source]}
        measured = results.merged(measured, new)
        if arguments.json:
            results.save(results.merged(results.load(arguments.json), new), arguments.json)
    print(*tables(measured["rows"]), f"Took {time.time() - start:.0f} s.", sep="\n")
    return failed
