"""Flax's norm layers on normcupy's kernels: these for NNX, and `normcupy.flax.linen` for Linen.

Each is a subclass of Flax's layer, with its constructor and parameters, so checkpoints are shared.
"""

from normcupy.flax import linen
from normcupy.flax._nnx import GroupNorm, LayerNorm, RMSNorm

__all__ = ["GroupNorm", "LayerNorm", "RMSNorm", "linen"]

# Pickles and reprs name the public module.
GroupNorm.__module__ = LayerNorm.__module__ = RMSNorm.__module__ = __name__
