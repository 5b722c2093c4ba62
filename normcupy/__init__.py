"""Normalisation and gated-activation kernels for NVIDIA GPUs, on any framework's arrays."""

import importlib as _importlib

from normcupy import math, nn
from normcupy._explain import explain
from normcupy._fuse.function import fuse
from normcupy.activations import geglu, reglu, swiglu
from normcupy.autodiff import custom_vjp, grad, stop_gradient, value_and_grad, vjp
from normcupy.formats import FP8
from normcupy.norms import add_layer_norm, add_rms_norm, group_norm, layer_norm, rms_norm

__version__ = "0.1.0"

__all__ = [
    "FP8",
    "add_layer_norm",
    "add_rms_norm",
    "custom_vjp",
    "explain",
    "fuse",
    "geglu",
    "grad",
    "group_norm",
    "layer_norm",
    "math",
    "nn",
    "reglu",
    "rms_norm",
    "stop_gradient",
    "swiglu",
    "value_and_grad",
    "vjp",
]


def __getattr__(name: str) -> object:
    """`nc.torch` and its like work with no import of their own, and cost nothing until used."""
    if name in ("compat", "jax", "torch"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
