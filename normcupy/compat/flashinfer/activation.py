"""FlashInfer's gated activations. The first half of the last axis is activated."""

from typing import Any

from normcupy._frameworks.dispatch import call
from normcupy._ops import GATED

__all__ = ["gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]


def _and_mul(activation: str, input: Any, out: Any, enable_pdl: bool | None) -> Any:
    dependent = enable_pdl is None or bool(enable_pdl)
    arguments = (activation, "gate_up", None, 1.0, 0.0, None, None, None, dependent)
    return call(GATED, (input, None, None), arguments, None if out is None else (out,))[0]


def silu_and_mul(input: Any, out: Any = None, enable_pdl: bool | None = None) -> Any:
    """SwiGLU."""
    return _and_mul("silu", input, out, enable_pdl)


def gelu_tanh_and_mul(input: Any, out: Any = None, enable_pdl: bool | None = None) -> Any:
    """GeGLU in its tanh form."""
    return _and_mul("gelu_tanh", input, out, enable_pdl)


def gelu_and_mul(input: Any, out: Any = None, enable_pdl: bool | None = None) -> Any:
    """GeGLU in its exact form."""
    return _and_mul("gelu", input, out, enable_pdl)
