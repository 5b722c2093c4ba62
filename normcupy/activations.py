"""Gated activations, for any framework's arrays."""

from typing import Any, Literal

from normcupy._frameworks.dispatch import call
from normcupy._ops import GATED
from normcupy._options import Activation, Packing
from normcupy._quantizing import call_quantized
from normcupy.formats import FP8

__all__ = ["geglu", "reglu", "swiglu"]


def geglu(
    x: Any,
    up: Any = None,
    *,
    approximate: Literal["tanh", "none"] = "tanh",
    packing: Packing = "gate_up",
    quantize: FP8 | None = None,
    out: Any = None,
) -> Any:
    """gelu(gate) * up.

    Args:
        x: The gate, or with no `up`, both parts along the last axis.
        up: An array of the gate's shape.
        approximate: "tanh", or "none" for the exact GELU.
        packing: Where the gate lies in a packed x: "gate_up" (the first half), "up_gate" (the
            second) or "interleaved" (the even columns).
        quantize: Makes the result the pair `(values, scale)`; see `FP8`.
        out: Receives the result. With `up` given it may be x or up. Not allowed under
            differentiation.
    """
    if not isinstance(approximate, str) or approximate not in ("tanh", "none"):
        raise ValueError(f"approximate is {approximate!r}; use 'tanh' or 'none'")
    activation: Activation = "gelu_tanh" if approximate == "tanh" else "gelu"
    outs = None if out is None else (out,)
    run = call if quantize is None else call_quantized
    return run(GATED, (x, up, quantize), outs, (), activation, packing)[0]


def swiglu(
    x: Any,
    up: Any = None,
    *,
    packing: Packing = "gate_up",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    quantize: FP8 | None = None,
    out: Any = None,
) -> Any:
    """g * sigmoid(alpha * g) * (u + up_offset), with g = min(gate, limit), u = clip(up, ±limit).

    By default that is silu(gate) * up. gpt-oss uses `limit=7, alpha=1.702, up_offset=1`. The other
    arguments are `geglu`'s.
    """
    outs = None if out is None else (out,)
    run = call if quantize is None else call_quantized
    return run(GATED, (x, up, quantize), outs, (), "silu", packing, limit, alpha, up_offset)[0]


def reglu(
    x: Any,
    up: Any = None,
    *,
    packing: Packing = "gate_up",
    quantize: FP8 | None = None,
    out: Any = None,
) -> Any:
    """relu(gate) * up. The arguments are `geglu`'s."""
    outs = None if out is None else (out,)
    run = call if quantize is None else call_quantized
    return run(GATED, (x, up, quantize), outs, (), "relu", packing)[0]
