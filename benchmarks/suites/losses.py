"""Both passes of a loss: their time and their peak of memory.

Liger's losses wait for the host, so no CUDA graph can hold them. Every variant is therefore called
eagerly, on logits so large that Python keeps ahead of the GPU.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

import normcupy as nc
from benchmarks.harness.timing import floor, median_microseconds
from benchmarks.peers import liger, quack
from benchmarks.suites.cases import Case
from benchmarks.suites.kernels import leave_out

WARMING_ROUNDS = 2
CASES = [
    Case("linear_cross_entropy", "8192x2048x128256"),
    *(  # Each has just over 2 GB of logits.
        Case("cross_entropy", shape)
        for shape in ("32768x32000", "20480x50257", "8192x128256", "7168x151936", "4096x262144")
    ),
]


class Loss(NamedTuple):
    inputs: Callable  # gives the float arguments for a case's sizes; the labels follow them
    floor: Callable  # gives the least microseconds for those arguments
    ours: Callable
    torch: Callable
    liger: Callable  # gives the loss first, and then other figures
    quack: Callable


def cross_entropy(logits, labels):
    """It widens the logits, as transformers does."""
    return functional.cross_entropy(logits.float(), labels)


def hidden_and_weight(rows, width, classes):
    """The logits have unit variance. Larger ones would give gradients that are mostly zero."""
    hidden = torch.randn(rows, width, device="cuda") * width**-0.5
    return hidden, torch.randn(classes, width, device="cuda")


def steady_microseconds(call):
    """A card that was idle multiplies a tenth faster, until it reaches its power limit."""
    for _ in range(WARMING_ROUNDS):
        median_microseconds(call)
    return median_microseconds(call)


@torch.no_grad()
def three_matmuls(x, weight):
    def products():
        logits = x @ weight.T
        return logits @ weight, logits.T @ x

    return steady_microseconds(products)


LOSSES = {
    "cross_entropy": Loss(
        lambda *sizes: [torch.randn(sizes, device="cuda")],
        lambda logits: floor(3 * logits.nbytes),
        nc.cross_entropy,
        cross_entropy,
        liger.function("cross_entropy", "LigerCrossEntropyFunction", None),
        quack.function("cross_entropy", "cross_entropy"),
    ),
    "linear_cross_entropy": Loss(
        hidden_and_weight,
        three_matmuls,
        nc.linear_cross_entropy,
        lambda x, weight, labels: cross_entropy(x @ weight.T, labels),
        liger.function("fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction"),
        quack.function("linear_cross_entropy", "chunked_linear_cross_entropy"),
    ),
}


def arguments_of(case):
    dtype, (rows, *_, classes) = getattr(torch, case.dtype), case.sizes
    leaves = [each.to(dtype).requires_grad_() for each in LOSSES[case.op].inputs(*case.sizes)]
    return *leaves, torch.randint(classes, (rows,), device="cuda")


def both_passes(function, arguments):
    loss = function(*arguments)
    return loss, *torch.autograd.grad(loss, arguments[:-1])


class LossTask:
    """`wanted` is a pattern for the variants to time."""

    def __init__(self, case, wanted=".*"):
        self.case, self.wanted = case, wanted

    def __str__(self):
        return str(self.case)

    def _variants(self):
        loss = LOSSES[self.case.op]
        yield "normcupy", loss.ours
        yield "eager", loss.torch
        if re.fullmatch(self.wanted, "inductor"):
            yield "inductor", torch.compile(loss.torch, dynamic=False)
        if quack.is_installed():
            yield "quack", loss.quack
        if liger.is_installed():  # It comes last, since it overwrites the logits.
            yield "liger", lambda *arguments: loss.liger(*arguments)[0]

    def prepare(self):
        self.functions, arguments = {}, arguments_of(self.case)
        for variant, function in self._variants():
            if re.fullmatch(self.wanted, variant):
                try:
                    both_passes(function, arguments)
                    self.functions[variant] = function
                except Exception as error:
                    leave_out(variant, self, error)
                torch.cuda.empty_cache()

    def measure(self):
        arguments = arguments_of(self.case)
        floor_us = LOSSES[self.case.op].floor(*arguments[:-1])
        for variant, function in self.functions.items():
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            us = steady_microseconds(lambda function=function: both_passes(function, arguments))
            yield {
                "suite": "losses",
                "case": str(self.case),
                "pass": "fwd+bwd",
                "variant": variant,
                "floor_us": floor_us,
                "over_floor": us / floor_us,
                "peak_gib": (torch.cuda.max_memory_allocated() - before) / 2**30,
            }
