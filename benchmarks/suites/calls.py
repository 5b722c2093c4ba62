"""What an eager call costs the host, on an input so small that the GPU is never behind."""

import statistics
import time

import torch
from torch.nn import functional

import normcupy as nc
from benchmarks.suites.ops import OPS

NAMED_OP, BOTH_PASSES = "RMSNorm, torch tensors", "RMSNorm forward + backward"
FUSED_FUNCTION = "RMSNorm + SiLU by `nc.fuse`, beside torch's RMSNorm alone"
IN_A_GRAPH = "RMSNorm inside an Inductor graph"

ROUNDS, CALLS, NORMS_IN_A_GRAPH = 25, 200, 20


def inductor_graph(norm, x, weight):
    """The norms share no input, so that Inductor gives each a kernel of its own."""
    pairs = [(x.clone(), weight.clone()) for _ in range(NORMS_IN_A_GRAPH)]
    graph = torch.compile(lambda pairs: [norm(*pair) for pair in pairs], fullgraph=True)
    return lambda: graph(pairs)


class CallsTask:
    def __str__(self):
        return "host cost"

    def prepare(self):
        import cupy

        x, residual, dy = torch.randn(3, 32, 4096, device="cuda", dtype=torch.bfloat16)
        weight = torch.ones(4096, device="cuda", dtype=torch.bfloat16)
        arrays = [cupy.from_dlpack(tensor) for tensor in (x, weight)]
        leaves = [tensor.clone().requires_grad_() for tensor in (x, weight)]

        fused = OPS["norm_silu"].ours

        def theirs(x, weight):
            return functional.rms_norm(x, (4096,), weight, 1e-6)

        self.pairs = {
            NAMED_OP: (
                lambda: nc.rms_norm(x, weight),
                lambda: functional.rms_norm(x, (4096,), weight, 1e-6),
            ),
            "RMSNorm, CuPy arrays": (
                lambda: nc.rms_norm(*arrays),
                lambda: functional.rms_norm(x, (4096,), weight, 1e-6),
            ),
            "add + RMSNorm, ours in place": (
                lambda: nc.add_rms_norm(x, residual, weight, out=x, residual_out=residual),
                lambda: functional.rms_norm(x + residual, (4096,), weight, 1e-6),
            ),
            FUSED_FUNCTION: (
                lambda: fused(x, weight),
                lambda: functional.rms_norm(x, (4096,), weight, 1e-6),
            ),
            IN_A_GRAPH: (inductor_graph(nc.rms_norm, x, weight), inductor_graph(theirs, x, weight)),
            BOTH_PASSES: (
                lambda: torch.autograd.grad(nc.rms_norm(*leaves), leaves, dy),
                lambda: torch.autograd.grad(theirs(*leaves), leaves, dy),
            ),
        }
        for pair in self.pairs.values():
            for call in pair:
                call()

    def measure(self):
        def once(call, norms):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS // norms):
                call()
            return (time.perf_counter() - start) / CALLS * 1e6

        for name, pair in self.pairs.items():
            norms = NORMS_IN_A_GRAPH if name == IN_A_GRAPH else 1
            # In turn, against drift.
            rounds = [[once(call, norms) for call in pair] for _ in range(ROUNDS)]
            for variant, times in zip(
                ("normcupy", "torch"), zip(*rounds, strict=True), strict=True
            ):
                yield {
                    "suite": "calls",
                    "case": name,
                    "variant": variant,
                    "host_us": statistics.median(times),
                }
