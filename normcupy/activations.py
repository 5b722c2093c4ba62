"""Gated activations, for any framework's arrays."""

from typing import Any, Literal

from normcupy import _fp8
from normcupy._fp8 import FP8
from normcupy._frameworks.dispatch import call
from normcupy._ops import GATED

__all__ = ["geglu", "reglu", "swiglu"]

_Packing = Literal["gate_up", "up_gate", "interleaved"]


def _gated(x: Any, up: Any, arguments: tuple[Any, ...], quantize: Any, out: Any) -> Any:
    outs = None if out is None else (out,)
    if quantize is None:
        return call(GATED, (x, up, None), arguments, outs)[0]
    scale, fp8 = _fp8.split(quantize)
    values, found_scale = call(GATED, (x, up, scale), arguments + fp8, outs)
    return values, found_scale if scale is None else scale


def geglu(
    x: Any,
    up: Any = None,
    *,
    approximate: Literal["tanh", "none"] = "tanh",
    packing: _Packing = "gate_up",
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
    activation = "gelu_tanh" if approximate == "tanh" else "gelu"
    return _gated(x, up, (activation, packing, None, 1.0, 0.0), quantize, out)


def swiglu(
    x: Any,
    up: Any = None,
    *,
    packing: _Packing = "gate_up",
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
    return _gated(x, up, ("silu", packing, limit, alpha, up_offset), quantize, out)


def reglu(
    x: Any,
    up: Any = None,
    *,
    packing: _Packing = "gate_up",
    quantize: FP8 | None = None,
    out: Any = None,
) -> Any:
    """relu(gate) * up. The arguments are `geglu`'s."""
    return _gated(x, up, ("relu", packing, None, 1.0, 0.0), quantize, out)
