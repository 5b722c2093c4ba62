"""Times a model's steps: their wall time, and the GPU's time in heavy kernels and in glue."""

import collections
import os
import re
import time

import torch
from torch.profiler import ProfilerActivity, profile

TURNS, MOST_ROUNDS, SECONDS_A_TURN, NAMED_KERNELS = 3, 4, 0.12, 12
MATMUL = "gemm|gemv|nvjet|cublas|cutlass|xmma|splitk|^linear$"
ATTENTION = "flash|fmha|sdpa|attention_kernel"
CONVOLUTION = "conv(?!ert)|wgrad|dgrad"
# Inductor names a kernel after the ops around it, and cuDNN's transposes carry its prefixes.
GLUE_DESPITE_ITS_NAME = "^triton|nchwToNhwc|nhwcToNchw"


def is_heavy(kernel):
    heavy = re.search(f"{MATMUL}|{ATTENTION}|{CONVOLUTION}", kernel, re.IGNORECASE)
    return bool(heavy) and not re.search(GLUE_DESPITE_ITS_NAME, kernel)


def short_name(kernel):
    noise = r"\b(void|at::native::|c10::|at::TensorIterator\w*&?)|\(anonymous namespace\)::| "
    return re.sub(noise, "", kernel)[:120]


def split_device_time(kernels, steps):
    """Milliseconds a step in heavy kernels and in glue, from (start_ns, end_ns, name) triples."""
    spent, launches, reached = collections.Counter(), collections.Counter(), float("-inf")
    for start, end, name in sorted(kernels):
        # Dependent launch overlaps kernels. Time that two share goes to the first.
        if end > reached:
            spent[name] += (end - max(start, reached)) / 1e6 / steps
            reached = end
        launches[name] += 1
    glue = [(name, ms) for name, ms in spent.most_common() if not is_heavy(name)]
    return {
        "heavy_ms": sum(ms for name, ms in spent.items() if is_heavy(name)),
        "glue_ms": sum(ms for _, ms in glue),
        "launches": len(kernels) // steps,
        "largest_glue": [
            [short_name(name), round(ms, 3), launches[name] // steps]
            for name, ms in glue[:NAMED_KERNELS]
        ],
    }


def use_empty_caches(folder):
    for cache in ("TORCHINDUCTOR", "TRITON", "CUPY"):
        os.environ[f"{cache}_CACHE_DIR"] = os.path.join(folder, cache)


def run_round(steps):
    for step in steps:
        step()
    torch.cuda.synchronize()


def wall_milliseconds(turns, steps):
    """Gives a step's mean time in the fastest round of all the steps."""
    fastest = []
    # A shared host's speed drifts by up to a third, so the rounds are spread out.
    for _ in range(TURNS):
        rounds = []
        with turns.alone():
            while len(rounds) < MOST_ROUNDS and sum(rounds) < SECONDS_A_TURN:
                torch.cuda.synchronize()
                start = time.perf_counter()
                run_round(steps)
                rounds.append(time.perf_counter() - start)
        fastest.append(min(rounds))
    return min(fastest) / len(steps) * 1e3


def profiled(steps):
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run_round(steps)
    return trace


def kernels_in(trace):
    """Reads the raw events, since `trace.events()` takes seconds on a whole `generate`."""
    return [
        (event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
        for event in trace.profiler.kineto_results.events()
        if event.device_type().name == "CUDA"
    ]


def device_time(turns, steps, profiles=TURNS, tokens=1):
    """Splits the fastest profile. Call it last: a started profiler makes every launch cost more."""
    profiled(steps[:1])  # its start takes a while, and needs no turn
    splits = []
    # Matmuls slow down by several percent once the card is at its power limit.
    for _ in range(profiles):
        with turns.alone():
            trace = profiled(steps)
        splits.append(split_device_time(kernels_in(trace), len(steps) * tokens))
    return min(splits, key=lambda split: split["heavy_ms"] + split["glue_ms"])
