"""A few layers of each model, with no loss or optimiser, in each variant."""

import importlib
from functools import partial

import torch

from benchmarks.harness.steps import device_time, run_round, wall_milliseconds
from benchmarks.peers import inductor, liger
from benchmarks.suites.catalog import MODELS
from benchmarks.suites.variants import Variant, VariantJob, patched, suits_liger, unchanged

WARM_STEPS, STEPS_A_ROUND, PROFILED_STEPS = 3, 5, 3


def with_liger(module, model):
    # Its other kernels are on by default, and there is no loss to fuse.
    liger.apply_to(module, fused_linear_cross_entropy=False)
    return module


def compiled(module, model, backend="inductor"):
    mode = "reduce-overhead" if model.mode == "decoding" else None
    return torch.compile(module, backend=backend, mode=mode)


def compiled_by_block(module, model):
    inductor.compile_blocks(module, model.blocks)
    return module


def compiled_by_our_backend(module, model):
    importlib.import_module("normcupy.torch")  # a checkout has no entry points to register it
    return compiled(module, model, "normcupy_inductor")


# The slowest to compile come first.
VARIANTS = {
    "inductor": Variant(compiled),
    "normcupy_inductor": Variant(compiled_by_our_backend),
    "inductor_blocks": Variant(compiled_by_block, lambda model: model.blocks),
    "patch": Variant(patched),
    "patch_modules": Variant(partial(patched, blocks=False), channels_last=False),
    "liger": Variant(with_liger, suits_liger, changes_classes=True),
    "channels_last": Variant(unchanged, lambda model: model.convolutional),
    "eager": Variant(unchanged, channels_last=False),
}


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


class ModelJob(VariantJob):
    def run(self, turns, scratch):
        variant = VARIANTS[self.variant]
        module, call, forward, start = self.set_up(variant, turns, scratch)
        step = stepper(module, forward, call, self.model.mode)
        result = step().cpu()
        figures = {"first_step_s": turns.clock() - start}
        for _ in range(WARM_STEPS):
            run_round([step])
        torch.cuda.reset_peak_memory_stats()
        figures["wall_ms"] = wall_milliseconds(turns, [step] * STEPS_A_ROUND)
        figures["peak_mb"] = torch.cuda.max_memory_allocated() / 2**20
        figures |= device_time(turns, [step] * PROFILED_STEPS)
        row = self.row("models", module) | figures
        if not variant.changes_classes:  # A time means nothing if the result is wrong.
            del step, module, call, forward
            torch.cuda.empty_cache()
            with torch.no_grad():
                module, forward = self.built()
                plain = forward(module).cpu().float()
            row["difference"] = float((result.float() - plain).norm() / plain.norm())
        yield row


def model_jobs():
    return [
        ModelJob(name, key, model)
        for key, variant in VARIANTS.items()
        for name, model in reversed(MODELS.items())  # the convolutional ones compile slowest
        if variant.suits(model)
    ]
