"""The ops in JAX's own functions, for XLA to compile."""

import jax
import jax.numpy as jnp

from benchmarks.suites.ops import EPS, GROUPS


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
