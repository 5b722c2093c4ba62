"""Flax blocks under jit, with Flax's norm layers and with ours. Nothing else differs."""

from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

import normcupy.flax
from benchmarks.harness.jax_timing import device_microseconds

DEPTH, HEAD_DIM = 2, 128
LAYERS = {"flax": linen, "normcupy": normcupy.flax.linen}
MIXED = {"dtype": jnp.bfloat16}  # parameters stay float32
# Both variants then run the same matmuls, and compile in seconds.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}
Dense, Conv = partial(linen.Dense, **MIXED), partial(linen.Conv, kernel_size=(3, 3), **MIXED)


def attention(x, head_norm, causal):
    q, k, v = (Dense(x.shape[-1], False)(x).reshape(*x.shape[:2], -1, HEAD_DIM) for _ in range(3))
    implementation = "cudnn" if jax.default_backend() == "gpu" else None
    mixed = jax.nn.dot_product_attention(
        head_norm(q), head_norm(k), v, is_causal=causal, implementation=implementation
    )
    return Dense(x.shape[-1], False)(mixed.reshape(x.shape))


def language_block(layers, x):
    """As in Qwen3, without RoPE."""

    def norm(x):
        return layers.RMSNorm(**MIXED)(x)

    x = x + attention(norm(x), norm, causal=True)
    gate, up = jnp.split(Dense(6 * x.shape[-1], False)(norm(x)), 2, -1)
    return x + Dense(x.shape[-1], False)(linen.silu(gate) * up)


def vision_block(layers, x):
    """As in ViT."""
    x = x + attention(layers.LayerNorm(**MIXED)(x), lambda heads: heads, causal=False)
    return x + Dense(x.shape[-1])(linen.gelu(Dense(4 * x.shape[-1])(layers.LayerNorm(**MIXED)(x))))


def resnet_block(layers, x):
    """As in Stable Diffusion's VAE."""
    y = x
    for _ in range(2):
        y = Conv(x.shape[-1])(linen.silu(layers.GroupNorm(**MIXED)(y)))
    return x + y


BLOCKS = {
    "RMSNorm transformer": (language_block, (4, 2048, 2048)),
    "LayerNorm transformer": (vision_block, (64, 256, 1024)),
    "GroupNorm ResNet": (resnet_block, (16, 64, 64, 256)),
}


class Stack(linen.Module):
    name_of_block: str
    layers: ModuleType

    @linen.compact
    def __call__(self, x):
        for _ in range(DEPTH):
            x = BLOCKS[self.name_of_block][0](self.layers, x)
        return x


def forward(model, arguments):
    variables, x, _ = arguments
    return model.apply(variables, x)


def forward_and_backward(model, arguments):
    variables, x, cotangent = arguments
    y, pullback = jax.vjp(model.apply, variables, x)
    return y, pullback(cotangent)


class FlaxTask:
    def __init__(self, block):
        self.block = block

    def __str__(self):
        return f"flax {self.block}"

    def prepare(self):
        x = jax.ShapeDtypeStruct(BLOCKS[self.block][1], jnp.bfloat16)
        self.arguments = jax.eval_shape(Stack(self.block, linen).init, jax.random.key(0), x), x, x
        self.programs = {
            (name, variant): jax.jit(partial(run, Stack(self.block, layers)))
            .lower(self.arguments)
            .compile(COMPILER_OPTIONS)
            for name, run in (("fwd", forward), ("fwd+bwd", forward_and_backward))
            for variant, layers in LAYERS.items()
        }

    def measure(self):
        generator = np.random.default_rng(0)

        def random(kind):
            fan_in = kind.size // kind.shape[-1] if kind.dtype == jnp.float32 else 1
            values = generator.standard_normal(kind.shape, np.float32) / fan_in**0.5
            return jnp.asarray(values.astype(kind.dtype))

        times = device_microseconds(self.programs, jax.tree.map(random, self.arguments))
        for (name, variant), us in times.items():
            yield {
                "suite": "flax",
                "case": self.block,
                "pass": name,
                "variant": variant,
                "block_us": us / DEPTH,
            }
