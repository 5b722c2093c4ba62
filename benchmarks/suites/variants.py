"""What the ways to run a model have in common."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import normcupy as nc
from benchmarks.harness.steps import use_empty_caches
from benchmarks.peers import inductor, liger
from benchmarks.suites.catalog import Model


class Variant(NamedTuple):
    """`apply` takes the module and its `Model`, and returns what to call in the module's place."""

    apply: Callable
    suits: Callable = lambda model: True
    channels_last: bool = True  # for convolutional models
    changes_classes: bool = False  # so that no plain model can be built afterwards


def unchanged(module, model):
    return module


def suits_liger(model):
    return model.liger and liger.is_installed()


def patched(module, model, **options):
    module.patch_report = nc.torch.patch(module, **options)
    return module


def to_channels_last(module):
    """`module.to(memory_format=...)` refuses a mix of 2D and 3D convolutions."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    for weight in module.parameters():
        if weight.ndim in formats and weight.shape[1] > 1:
            weight.data = weight.data.contiguous(memory_format=formats[weight.ndim])


class VariantJob(NamedTuple):
    """One model in one variant, in a process of its own."""

    name: str
    variant: str
    model: Model
    device: str = "cuda"

    def __str__(self):
        return f"{self.name} {self.variant}"

    @property
    def gigabytes(self):
        return self.model.gigabytes

    def built(self):
        torch.manual_seed(0)
        with torch.device(self.device):
            module, forward = self.model.build()
        return module.train(self.model.mode == "training"), forward

    def set_up(self, variant, turns, scratch):
        """Gives the module, what to call in its place, its `forward`, and when the wait began."""
        use_empty_caches(scratch)
        module, forward = self.built()
        if self.model.convolutional and variant.channels_last:
            to_channels_last(module)
        torch.cuda.synchronize()
        start = turns.clock()
        if "inductor" in self.variant:  # this imports part of Inductor, as its first step would
            inductor.autotune_in_turn(turns.gpu)
        return module, variant.apply(module, self.model), forward, start

    def row(self, suite, module):
        report = str(getattr(module, "patch_report", ""))
        return {"suite": suite, "case": self.name, "variant": self.variant, "report": report}
