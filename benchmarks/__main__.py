"""Times normcupy on a GPU, beside the memory floor and the peers that are installed."""

import argparse
import os
from multiprocessing import forkserver
from pathlib import Path

from benchmarks.harness.results import OUR_VARIANTS

KERNEL_SUITES = ("ops", "sweep", "scale", "formulas", "serving", "quantised", "fusions")
KERNEL_SUITES += ("softmax", "dropout")
ALL_SUITES = (*KERNEL_SUITES, "losses", "calls", "first", "jax", "flax", "models", "jobs")
ALL_SUITES += ("projections",)
ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.2",
    # Each worker has one core.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    # Otherwise a library's import would start CUDA in the process that workers are forked from.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", help=f"any of {', '.join(ALL_SUITES)}, or all; default: ops")
    add("--match", default="", help="a pattern for 'op shape dtype', or for 'model variant'")
    add("--variants", default=".*", help="a pattern for the whole name of each variant to time")
    ours = f"{OUR_VARIANTS}|eager"
    add("--ours", dest="variants", action="store_const", const=ours, help=f"--variants '{ours}'")
    add("--json", type=Path, help="merge each row into this file as soon as it is measured")
    add("--commit", help="what to record, where git cannot tell")
    add("--workers", type=int, default=min(os.cpu_count(), 16))
    add("--glue", action="store_true", help="print each model's largest glue kernels by name")
    add("--reports", action="store_true", help="print the report of each patched model")
    arguments = parser.parse_args()
    arguments.suites = ALL_SUITES if "all" in arguments.suites else arguments.suites or ["ops"]
    if unknown := set(arguments.suites) - set(ALL_SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")
    return arguments


def main():
    arguments = parse_arguments()
    os.environ.update(ENVIRONMENT | dict(os.environ))
    # Workers are forked with the slow imports done, which their server does while we do ours.
    libraries = ["benchmarks.suites.preload"] if {"models", "jobs"} & set(arguments.suites) else []
    forkserver.set_forkserver_preload(["torch._dynamo", *libraries])
    forkserver.ensure_running()
    from benchmarks.run import run

    return run(arguments)


if __name__ == "__main__":
    raise SystemExit(main())
