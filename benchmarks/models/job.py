"""One model in one variant: its first step, wall time, memory and kernels."""

import collections
import os
import re
import time
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.models.catalog import MODELS, Model
from benchmarks.models.variants import VARIANTS, to_channels_last
from benchmarks.worker import autotune_in_turn

WARM_STEPS, STEPS_A_ROUND, PROFILED_STEPS, NAMED_KERNELS = 3, 5, 3, 10
TURNS, MOST_ROUNDS, SECONDS_A_TURN = 3, 4, 0.12
MATMUL = "gemm|gemv|nvjet|cublas|cutlass|xmma|splitk"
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
    """Milliseconds a step in heavy kernels and in glue, from (start_us, end_us, name) triples."""
    spent, launches, reached = collections.Counter(), collections.Counter(), float("-inf")
    for start, end, name in sorted(kernels):
        # Dependent launch overlaps kernels. Time that two share goes to the first.
        if end > reached:
            spent[name] += (end - max(start, reached)) / 1e3 / steps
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


def wall_milliseconds(step):
    """In the fastest round of one turn."""
    rounds = []
    while len(rounds) < MOST_ROUNDS and sum(rounds) < SECONDS_A_TURN:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS_A_ROUND):
            step()
        torch.cuda.synchronize()
        rounds.append(time.perf_counter() - start)
    return min(rounds) / STEPS_A_ROUND * 1e3


def profiled(step, steps):
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    return trace


def kernels_in(trace):
    return [
        (event.time_range.start, event.time_range.end, event.name)
        for event in trace.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]


def stepper(module, forward, call, mode):
    """A training step is the body's forward and backward passes, with no loss or optimiser."""
    if mode != "training":
        return torch.no_grad()(lambda: forward(call))
    cotangent = None

    def step():
        nonlocal cotangent
        result = forward(call)
        if cotangent is None:
            cotangent = torch.randn(result.shape, dtype=result.dtype, device=result.device)
        result.backward(cotangent)
        module.zero_grad()
        return result.detach()

    return step


class ModelJob(NamedTuple):
    name: str
    variant: str
    model: Model
    device: str = "cuda"

    def __str__(self):
        return f"{self.name} {self.variant}"

    @property
    def gigabytes(self):
        return self.model.gigabytes

    def _built(self):
        torch.manual_seed(0)
        with torch.device(self.device):
            module, forward = self.model.build()
        return module.train(self.model.mode == "training"), forward

    def run(self, turns, scratch):
        """Gives the row. `turns` is the pool's, and `scratch` an empty folder."""
        for cache in ("TORCHINDUCTOR", "TRITON", "CUPY"):
            os.environ[f"{cache}_CACHE_DIR"] = os.path.join(scratch, cache)
        variant, (module, forward) = VARIANTS[self.variant], self._built()
        if self.model.convolutional and variant.channels_last:
            to_channels_last(module)
        torch.cuda.synchronize()
        start = turns.clock()
        if "inductor" in self.variant:  # this imports part of Inductor, as its first step would
            autotune_in_turn(turns.gpu)
        step = stepper(module, forward, variant.apply(module, self.model), self.model.mode)
        result = step().cpu()
        row = {"suite": "models", "case": self.name, "variant": self.variant}
        row["first_step_s"] = turns.clock() - start
        for _ in range(WARM_STEPS):
            step()
            torch.cuda.synchronize()

        # A shared host's speed drifts by up to a third, so the rounds are spread out.
        torch.cuda.reset_peak_memory_stats()
        walls = []
        for _ in range(TURNS):
            with turns.alone():
                walls.append(wall_milliseconds(step))
        row |= {"wall_ms": min(walls), "peak_mb": torch.cuda.max_memory_allocated() / 2**20}

        # The profiler comes second, because once started it makes every launch cost more.
        profiled(step, 1)  # its start takes a while, and needs no turn
        # Matmuls slow down by several percent once the card is at its power limit.
        splits = []
        for _ in range(TURNS):
            with turns.alone():
                trace = profiled(step, PROFILED_STEPS)
            splits.append(split_device_time(kernels_in(trace), PROFILED_STEPS))
        row |= min(splits, key=lambda split: split["heavy_ms"] + split["glue_ms"])
        if hasattr(module, "patch_report"):
            row["details"] = str(module.patch_report)
        if variant.changes_classes:
            return row

        # A time means nothing if the result is wrong.
        del step, module, forward
        torch.cuda.empty_cache()
        with torch.no_grad():
            module, forward = self._built()
            plain = forward(module).cpu().float()
        row["difference"] = float((result.float() - plain).norm() / plain.norm())
        return row


def model_jobs():
    return [
        ModelJob(name, key, model)
        for key, variant in VARIANTS.items()
        for name, model in reversed(MODELS.items())  # the convolutional ones compile slowest
        if variant.suits(model)
    ]
