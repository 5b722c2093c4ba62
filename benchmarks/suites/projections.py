"""A decoder layer's projections for a few rows, with its norms, SwiGLU and residual adds.

There is no attention: q stands in for its result. The weights are many times the size of L2.
"""

from typing import NamedTuple

import torch
from torch.nn import functional

import normcupy as nc
from benchmarks.harness.timing import microseconds


class Decoder(NamedTuple):
    width: int
    mlp: int
    queries: int
    keys: int
    layers: int

    def weights(self, device):
        """Gives each layer's q, k, v, output, gate, up and down."""
        width, mlp, queries, keys, layers = self
        shapes = [(queries, width), (keys, width), (keys, width), (width, queries)]
        shapes += [(mlp, width), (mlp, width), (width, mlp)]
        return [[randn(device, *s) * s[1] ** -0.5 for s in shapes] for _ in range(layers)]


DECODERS = {
    "Qwen3 0.6B": Decoder(1024, 3072, 2048, 1024, 28),
    "Llama 1B": Decoder(2048, 8192, 2048, 512, 16),
    "Llama 8B": Decoder(4096, 14336, 4096, 1024, 6),
}
ROWS = (1, 8)


def randn(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


@nc.fuse
def attention_in(x, gain, q, k, v):
    h = nc.rms_norm(x, gain)
    return nc.linear(h, q), nc.linear(h, k), nc.linear(h, v)


@nc.fuse
def mlp_in(x, gain, gate, up):
    h = nc.rms_norm(x, gain)
    return nc.swiglu(nc.linear(h, gate), nc.linear(h, up))


@nc.fuse
def added(x, weight, residual):
    return residual + nc.linear(x, weight)


def fused(x, gain, layers):
    for q, k, v, output, gate, up, down in layers:
        x = added(attention_in(x, gain, q, k, v)[0], output, x)
        x = added(mlp_in(x, gain, gate, up), down, x)
    return x


def by_cublas(x, gain, layers):
    """Our norms and SwiGLU run between cuBLAS's products."""
    h = nc.rms_norm(x, gain)
    for *qkv, output, gate, up, down in layers:
        queries, _, _ = (functional.linear(h, each) for each in qkv)
        h, x = nc.add_rms_norm(functional.linear(queries, output), x, gain)
        gated = nc.swiglu(functional.linear(h, gate), functional.linear(h, up))
        h, x = nc.add_rms_norm(functional.linear(gated, down), x, gain)
    return x


VARIANTS = {"normcupy": fused, "cublas": by_cublas}


class ProjectionsTask:
    def __init__(self, name):
        self.name, self.decoder = name, DECODERS[name]

    def __str__(self):
        return f"projections {self.name}"

    def calls(self, layers, device="cuda"):
        """Yields each count of rows and variant, with a call that runs that many layers."""
        width, weights = self.decoder.width, self.decoder._replace(layers=layers).weights(device)
        for rows in ROWS:
            arguments = randn(device, rows, width), randn(device, width) * 0.1 + 1, weights
            for variant, function in VARIANTS.items():
                yield rows, variant, lambda f=function, given=arguments: f(*given)

    def prepare(self):
        for *_, call in self.calls(layers=1):
            call()

    def measure(self):
        for rows, variant, call in self.calls(self.decoder.layers):
            yield {
                "suite": "projections",
                "case": f"{self.name}, {rows} row{'s' * (rows > 1)}",
                "variant": variant,
                "layer_us": microseconds([call]) / self.decoder.layers,
            }
