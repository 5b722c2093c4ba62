"""FlashInfer's gated activations. The first half of the last axis is activated."""

from typing import Any

from normcupy._frameworks.dispatch import call
from normcupy._ops import GATED
from normcupy._options import Activation

__all__ = ["gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]


def _and_mul(activation: Activation, input: Any, out: Any, enable_pdl: bool | None) -> Any:
    outs = None if out is None else (out,)
    pdl = enable_pdl is None or bool(enable_pdl)
    return call(GATED, (input, None, None), outs, (), activation, dependent_launch=pdl)[0]


def silu_and_mul(input: Any, out: Any = None, enable_pdl: bool | None = None) -> Any:
    """SwiGLU."""
    return _and_mul("silu", input, out, enable_pdl)


def gelu_tanh_and_mul(input: Any, out: Any = None, enable_pdl: bool | None = None) -> Any:
    """GeGLU in its tanh form."""
    return _and_mul("gelu_tanh", input, out, enable_pdl)


def gelu_and_mul(input: Any, out: Any = None, enable_pdl: bool | None = None) -> Any:
    """GeGLU in its exact form."""
    return _and_mul("gelu", input, out, enable_pdl)
