"""Normalisation and gated-activation kernels for NVIDIA GPUs, on any framework's arrays."""

import importlib.util as _import_util
import typing as _typing
from importlib import import_module as _import_module

from normcupy import math, nn
from normcupy._capture import capture
from normcupy._dropout import dropout
from normcupy._explain import explain
from normcupy._fuse.function import fuse
from normcupy._linear import linear
from normcupy._linear_loss import linear_cross_entropy
from normcupy._quantizing import quantize
from normcupy.activations import geglu, reglu, swiglu
from normcupy.autodiff import custom_vjp, grad, stop_gradient, value_and_grad, vjp
from normcupy.formats import FP8, INT8, MXFP8, NVFP4
from normcupy.losses import cross_entropy, log_softmax, logsumexp, softmax
from normcupy.norms import add_layer_norm, add_rms_norm, group_norm, l2_norm, layer_norm, rms_norm
from normcupy.rotary import qk_norm_rope, rope

__version__ = "0.2.0"

__all__ = [
    "FP8",
    "INT8",
    "MXFP8",
    "NVFP4",
    "add_layer_norm",
    "add_rms_norm",
    "capture",
    "cross_entropy",
    "custom_vjp",
    "dropout",
    "explain",
    "fuse",
    "geglu",
    "grad",
    "group_norm",
    "l2_norm",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "logsumexp",
    "math",
    "nn",
    "qk_norm_rope",
    "quantize",
    "reglu",
    "rms_norm",
    "rope",
    "softmax",
    "stop_gradient",
    "swiglu",
    "value_and_grad",
    "vjp",
]

# Submodules that are imported on first use, and the package that each needs.
_LAZY = {"compat": "numpy", "flax": "flax", "jax": "jax", "torch": "torch"}

if _typing.TYPE_CHECKING:
    from normcupy import compat as compat
    from normcupy import flax as flax
    from normcupy import jax as jax
    from normcupy import torch as torch
else:

    def __getattr__(name: str) -> object:
        if name in _LAZY:
            return _import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    """Leaves out a submodule whose framework is not installed, since `help` reads every name."""
    usable = (name for name, needed in _LAZY.items() if _import_util.find_spec(needed))
    return sorted({*globals(), *usable})
