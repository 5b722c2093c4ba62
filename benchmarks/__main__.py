"""Times normcupy on a GPU, beside the memory floor and the peers that are installed."""

import argparse
import importlib.util
import itertools
import os
import re
import subprocess
import time
from importlib import metadata
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.2")
# Each worker has one core.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Otherwise a library's import would start CUDA in the process that workers are forked from.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

import torch

from benchmarks import results
from benchmarks.calls import CallsJob
from benchmarks.cases import SUITES
from benchmarks.first_call import FirstCallJob
from benchmarks.kernels import KernelJob
from benchmarks.models.catalog import LIBRARIES
from benchmarks.models.job import model_jobs
from benchmarks.models.pool import run_in_pool
from benchmarks.tables import tables
from benchmarks.worker import run_in_workers

ALL_SUITES = (*SUITES, "calls", "first", "jax", "flax", "models")
LARGE_BYTES, USABLE_MEMORY = 50e6, 0.85
PACKAGES = re.compile(
    "torch|triton|jax|flax|cupy-cuda.*|liger-kernel|nvidia-cudnn-.*|transformers|diffusers"
)


def small_jobs(suites, variants):
    """The slowest to compile come first."""
    if "flax" in suites and importlib.util.find_spec("flax"):
        from benchmarks.flax_blocks import BLOCKS, FlaxJob

        yield from map(FlaxJob, BLOCKS)
    if "calls" in suites:
        yield CallsJob()
    for suite in SUITES:
        yield from (KernelJob(suite, case, variants) for case in SUITES[suite] if suite in suites)
    if "first" in suites:
        yield FirstCallJob()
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


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", help=f"any of {', '.join(ALL_SUITES)}, or all; default: targets")
    add("--match", default="", help="a pattern for 'op shape dtype', or for 'model variant'")
    add("--variants", default="", help="a pattern for the variants of kernels and models")
    add("--no-peers", dest="variants", action="store_const", const="normcupy|fused|patched")
    add("--json", type=Path, help="merge each row into this file as soon as it is measured")
    add("--commit", help="what to record, where git cannot tell")
    add("--workers", type=int, default=min(os.cpu_count(), 16))
    add("--verbose", action="store_true", help="print each model's largest glue kernels and report")
    arguments = parser.parse_args()
    arguments.suites = ALL_SUITES if "all" in arguments.suites else arguments.suites or ["targets"]
    if unknown := set(arguments.suites) - set(ALL_SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need an NVIDIA GPU and a CUDA build of torch")
    return arguments


def measurements(arguments):
    """Yields the rows of one job at a time."""

    def matching(jobs):
        return [job for job in jobs if re.search(arguments.match, str(job))]

    small = matching(small_jobs(arguments.suites, arguments.variants))
    models = matching(model_jobs() if "models" in arguments.suites else [])
    models = [job for job in models if re.search(arguments.variants, job.variant)]
    if not small and not models:
        raise SystemExit("no job matches")
    if small:
        yield from run_in_workers(small, arguments.workers)
    if models:
        gigabytes = USABLE_MEMORY * torch.cuda.get_device_properties().total_memory / 2**30
        yield from run_in_pool(models, arguments.workers, gigabytes, LIBRARIES)


def main():
    arguments, start = parse_arguments(), time.time()
    name = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    runs, rows, failed = {name: this_run(arguments.commit)}, [], False
    for row in itertools.chain.from_iterable(measurements(arguments)):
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


if __name__ == "__main__":
    raise SystemExit(main())
