"""The large rows under jax.jit, beside XLA's own compilation of the formula."""

import jax
import jax.numpy as jnp

import normcupy as nc
from benchmarks.harness.jax_timing import device_microseconds
from benchmarks.harness.timing import floor
from benchmarks.peers.xla import FORMULAS
from benchmarks.suites.ops import EPS, GROUPS, OPS

CALLS = 6


def there_and_back(function):
    def both(arrays, cotangent):
        result, pullback = jax.vjp(function, *arrays)
        # In a model other layers come between, so the two passes cannot be fused.
        result, cotangent = jax.lax.optimization_barrier((result, cotangent))
        return result, pullback(cotangent)

    return both


def one_after_another(call, arguments):
    """Many calls in one program. Barriers stop XLA merging them or running them side by side."""
    results = [call(*arguments[0])]
    for index in range(1, CALLS):
        each = arguments[index % len(arguments)]
        each, results[-1] = jax.lax.optimization_barrier((each, results[-1]))
        results.append(call(*each))
    return results


class JaxTask:
    def __init__(self, case):
        self.case = case

    def __str__(self):
        return f"jax {self.case}"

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
        self.programs = {}
        for key, f in functions.items():
            self.programs["fwd", key] = program(lambda arrays, _, f=f: f(*arrays))
            self.programs["fwd+bwd", key] = program(there_and_back(f))

    def measure(self):
        import torch

        def random(kind):
            return jnp.from_dlpack(
                torch.randn(kind.shape, device="cuda", dtype=getattr(torch, kind.dtype.name))
            )

        arguments = jax.tree.map(random, self.arguments)
        torch.cuda.synchronize()

        units, times = OPS[self.case.op].units, device_microseconds(self.programs, arguments)
        for name, moved in {"fwd": units[0], "fwd+bwd": sum(units)}.items():
            floor_us = floor(moved * self.case.input_bytes)
            for variant in ("normcupy", "xla"):
                yield {
                    "suite": "jax",
                    "case": str(self.case),
                    "pass": name,
                    "variant": variant,
                    "floor_us": floor_us,
                    "over_floor": times[name, variant] / CALLS / floor_us,
                }
