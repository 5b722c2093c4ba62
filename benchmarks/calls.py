"""What an eager call costs the host, on an input so small that the GPU is never behind."""

import statistics
import time

import torch
from torch.nn import functional

import normcupy as nc

ROUNDS, CALLS = 25, 200


class CallsJob:
    def __str__(self):
        return "host cost"

    def prepare(self):
        import cupy

        x, residual, dy = torch.randn(3, 32, 4096, device="cuda", dtype=torch.bfloat16)
        weight = torch.ones(4096, device="cuda", dtype=torch.bfloat16)
        arrays = [cupy.from_dlpack(tensor) for tensor in (x, weight)]
        leaves = [tensor.clone().requires_grad_() for tensor in (x, weight)]

        def theirs(x, weight):
            return functional.rms_norm(x, (4096,), weight, 1e-6)

        self.pairs = {
            "RMSNorm, torch tensors": (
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
            "RMSNorm forward + backward": (
                lambda: torch.autograd.grad(nc.rms_norm(*leaves), leaves, dy),
                lambda: torch.autograd.grad(theirs(*leaves), leaves, dy),
            ),
        }
        for pair in self.pairs.values():
            for call in pair:
                call()

    def measure(self):
        def once(call):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            return (time.perf_counter() - start) / CALLS * 1e6

        for name, pair in self.pairs.items():
            # In turn, against drift.
            rounds = [[once(call) for call in pair] for _ in range(ROUNDS)]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            yield {
                "suite": "calls",
                "call": name,
                "normcupy_us": ours,
                "torch_us": theirs,
                "ratio": ours / theirs,
            }
