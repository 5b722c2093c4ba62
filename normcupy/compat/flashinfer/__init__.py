"""FlashInfer's norms and activations.

`enable_pdl=False` turns programmatic dependent launch off for a call; otherwise it is on wherever
the device has it.
"""

from normcupy.compat.flashinfer import activation, norm
from normcupy.compat.flashinfer.activation import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
from normcupy.compat.flashinfer.norm import (
    fused_add_rmsnorm,
    fused_add_rmsnorm_quant,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    layernorm,
    rmsnorm,
    rmsnorm_quant,
)

__all__ = [
    "activation",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "norm",
    "rmsnorm",
    "rmsnorm_quant",
    "silu_and_mul",
]
