"""The large rows under jax.jit, beside XLA's own compilation of the formula."""

import time

import jax
import jax.numpy as jnp

import normcupy as nc
from benchmarks.cases import EPS, GROUPS, OPS
from benchmarks.kernels import floor

CALLS, DISPATCHES = 16, 6


def normalized(x, axes, centered):
    x = x.astype("float32")
    x = x - x.mean(axes, keepdims=True) if centered else x
    return x * jax.lax.rsqrt((x * x).mean(axes, keepdims=True) + EPS)


def rms(x, weight):
    return (normalized(x, -1, False) * weight).astype(x.dtype)


def geglu(x):
    gate, up = jnp.split(x.astype("float32"), 2, -1)
    return (jax.nn.gelu(gate) * up).astype(x.dtype)


def gn_nchw(x, weight, bias):
    n = normalized(x.reshape(len(x), GROUPS, -1), -1, True).reshape(x.shape)
    return (n * weight[:, None, None] + bias[:, None, None]).astype(x.dtype)


def gn_silu_nhwc(x, weight, bias):
    n = normalized(x.reshape(len(x), -1, GROUPS, len(weight) // GROUPS), (1, 3), True).reshape(
        x.shape
    )
    return jax.nn.silu(n * weight + bias).astype(x.dtype)


FORMULAS = {
    "rms": rms,
    "add_rms": lambda x, residual, weight: (rms(x + residual, weight), x + residual),
    "layer": lambda x, weight, bias: (normalized(x, -1, True) * weight + bias).astype(x.dtype),
    "geglu": geglu,
    "gn_nchw": gn_nchw,
    "gn_silu_nhwc": gn_silu_nhwc,
}


def there_and_back(function):
    def both(arrays, cotangent):
        result, pullback = jax.vjp(function, *arrays)
        # In a model other layers come between, so the two passes cannot be fused.
        result, cotangent = jax.lax.optimization_barrier((result, cotangent))
        return result, pullback(cotangent)

    return both


def one_after_another(call, arguments):
    """Many calls in one program, so that the host keeps up. Barriers stop XLA merging them."""
    seen = jnp.zeros(())
    for index in range(CALLS):
        each, seen = jax.lax.optimization_barrier((arguments[index % len(arguments)], seen))
        for result in jax.tree.leaves(jax.lax.optimization_barrier(call(*each))):
            seen += result.ravel()[0]
    return seen


class XlaJob:
    def __init__(self, case):
        self.case = case

    def __str__(self):
        return f"jax {' '.join(self.case)}"

    def prepare(self):
        name, op = self.case.op, OPS[self.case.op]
        shapes, ours = list(op.shapes(self.case.sizes)), op.ours
        if "nhwc" in name:
            shapes[0] = (shapes[0][0], *shapes[0][2:], shapes[0][1])

            def ours(x, weight, bias):
                return nc.group_norm(
                    x, GROUPS, weight, bias, eps=EPS, activation="silu", channel_axis=-1
                )

        arrays = [jax.ShapeDtypeStruct(shape, self.case.dtype) for shape in shapes]
        self.arguments = [(arrays, jax.eval_shape(FORMULAS[name], *arrays))] * 2

        def program(call):
            return (
                jax.jit(lambda arguments: one_after_another(call, arguments))
                .lower(self.arguments)
                .compile()
            )

        functions = {"normcupy": ours, "xla": FORMULAS[name]}
        self.programs = {
            "fwd": {
                key: program(lambda arrays, _, f=f: f(*arrays)) for key, f in functions.items()
            },
            "fwd+bwd": {key: program(there_and_back(f)) for key, f in functions.items()},
        }

    def measure(self):
        import torch

        def random(kind):
            return jnp.from_dlpack(
                torch.randn(kind.shape, device="cuda", dtype=getattr(torch, kind.dtype.name))
            )

        arguments = jax.tree.map(random, self.arguments)
        torch.cuda.synchronize()

        def microseconds(program):
            jax.block_until_ready(program(arguments))
            start = time.perf_counter()
            for _ in range(DISPATCHES):
                results = program(arguments)
            jax.block_until_ready(results)
            return (time.perf_counter() - start) / (CALLS * DISPATCHES) * 1e6

        units = OPS[self.case.op].units
        for (name, programs), moved in zip(
            self.programs.items(), (units[0], sum(units)), strict=True
        ):
            floor_us = floor(moved * self.case.input_bytes)
            times = {
                key: sorted(microseconds(p) for _ in range(3))[1] / floor_us
                for key, p in programs.items()
            }
            yield {
                "suite": "jax",
                **self.case._asdict(),
                "pass": name,
                "floor_us": floor_us,
                **times,
            }
