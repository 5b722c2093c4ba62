"""Device time a call on torch tensors, beside the floor and the peers."""

import functools
import importlib.util
import re

import torch

from benchmarks.harness.timing import calls_for, floor, microseconds, release_memory
from benchmarks.peers import liger, quack
from benchmarks.suites.cases import FORWARD_ONLY
from benchmarks.suites.ops import OPS


def torch_call(case, function, backward, unpack=False):
    """A function that makes one call, on inputs of its own."""
    op, tensors = OPS[case.op], case.tensors()
    if unpack:
        tensors = [half.contiguous() for half in tensors[0].chunk(2, -1)]
    if not backward:
        return lambda: function(*tensors)
    leaves = [tensor.requires_grad_() for tensor in tensors[: len(tensors) - op.constants]]
    results = function(*tensors)
    results = results if isinstance(results, tuple) else (results,)
    cotangents = [torch.randn_like(result) for result in results]
    if "nhwc" in case.op:
        cotangents = [op.layout(cotangent) for cotangent in cotangents]
    return lambda: torch.autograd.grad(results, leaves, cotangents, retain_graph=True)


def cudnn_candidates(case, backward):
    from benchmarks.peers import cudnn_norms

    return cudnn_norms.candidates(case, backward)


def leave_out(variant, what, error):
    """A peer may refuse a case, but we may not."""
    if variant == "normcupy":
        raise error
    print(f"{variant} cannot run {what}: {str(error)[:200]!r}", flush=True)


class KernelTask:
    """`wanted` is a pattern for the variants to time."""

    def __init__(self, suite, case, wanted=".*"):
        self.suite, self.case, self.wanted = suite, case, wanted

    def __str__(self):
        return str(self.case)

    def _variants(self):
        """For each, what gives its candidates for a pass. A candidate makes one call."""
        op, installed = OPS[self.case.op], importlib.util.find_spec

        def only(function, **options):
            return lambda backward: [
                functools.partial(torch_call, self.case, function, backward, **options)
            ]

        yield "normcupy", only(op.ours)
        if self.suite == "scale":
            return
        if op.torch:
            yield "eager", only(op.torch)
        if op.torch and re.fullmatch(self.wanted, "inductor"):  # even wrapping imports Inductor
            yield "inductor", only(torch.compile(op.torch, dynamic=False))
        if op.liger and liger.is_installed():
            # Its gated ops take two dense arrays, which is their best case.
            yield "liger", only(op.liger, unpack="glu" in self.case.op)
        if op.quack and quack.is_installed():
            yield "quack", only(op.quack)
        if self.case.op in ("rms", "layer") and installed("cudnn"):
            yield "cudnn", functools.partial(cudnn_candidates, self.case)

    # One formula is compiled for many shapes. Models keep the limit that users have.
    @torch._dynamo.config.patch(recompile_limit=64)
    def prepare(self):
        self.passes = {
            name: units * self.case.input_bytes
            for name, units in zip(("fwd", "bwd"), OPS[self.case.op].units, strict=True)
            if units and (name == "fwd" or self.case not in FORWARD_ONLY)
        }
        self.candidates = {name: {} for name in self.passes}
        for variant, candidates_for in self._variants():
            for name in self.passes if re.fullmatch(self.wanted, variant) else ():
                try:
                    candidates = candidates_for(name == "bwd")
                    for make_call in candidates:
                        make_call()()
                    self.candidates[name][variant] = candidates
                except Exception as error:
                    leave_out(variant, f"{self} {name}", error)

    def measure(self):
        for name, bytes_moved in self.passes.items():
            floor_us = floor(bytes_moved)
            if self.suite == "scale":
                release_memory()
            for variant, candidates in self.candidates[name].items():
                us = min(
                    microseconds([make_call() for _ in range(calls_for(bytes_moved))])
                    for make_call in candidates
                )
                yield {
                    "suite": self.suite,
                    "case": str(self.case),
                    "pass": name,
                    "variant": variant,
                    "floor_us": floor_us,
                    "over_floor": us / floor_us,
                }
