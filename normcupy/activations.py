"""Gated activations, for any framework's arrays."""

from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from normcupy._frameworks.dispatch import call
from normcupy._ops import GATED
from normcupy._ops.options import Activation, Packing
from normcupy._quantizing import call_quantized
from normcupy.formats import Format

__all__ = ["geglu", "reglu", "swiglu"]

_Array = TypeVar("_Array")


class _Options(TypedDict, total=False):
    """The keywords of the overloads, which say that `quantize=` makes the result a pair."""

    packing: Packing
    out: Any


class _GegluOptions(_Options, total=False):
    approximate: Literal["tanh", "none"]


class _SwigluOptions(_Options, total=False):
    limit: float | None
    alpha: float
    up_offset: float


@overload
def geglu(
    x: _Array, up: Any = None, *, quantize: None = None, **options: Unpack[_GegluOptions]
) -> _Array: ...
@overload
def geglu(
    x: _Array, up: Any = None, *, quantize: Format, **options: Unpack[_GegluOptions]
) -> tuple[_Array, _Array]: ...
def geglu(
    x: Any,
    up: Any = None,
    *,
    approximate: Literal["tanh", "none"] = "tanh",
    packing: Packing = "gate_up",
    quantize: Format | None = None,
    out: Any = None,
) -> Any:
    """Computes gelu(gate) * up.

    Args:
        x: The gate, or with no `up`, both parts along the last axis.
        up: An array of the gate's shape.
        approximate: "tanh", or "none" for the exact GELU.
        packing: Where the gate lies in a packed x: "gate_up" (the first half), "up_gate" (the
            second) or "interleaved" (the even columns).
        quantize: Makes the result the pair `(values, scale)`; see `quantize`.
        out: Receives the result. With `up` given it may be x or up. Not allowed under
            differentiation.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.geglu(np.array([1.0, 0.0]), np.array([10.0, 10.0])).round(2)
        array([8.41, 0.  ])
    """
    if not isinstance(approximate, str) or approximate not in ("tanh", "none"):
        raise ValueError(f"approximate is {approximate!r}; use 'tanh' or 'none'")
    activation: Activation = "gelu_tanh" if approximate == "tanh" else "gelu"
    outs = None if out is None else (out,)
    run = call if quantize is None else call_quantized
    return run(GATED, (x, up, quantize), outs, (), activation, packing)[0]


@overload
def swiglu(
    x: _Array, up: Any = None, *, quantize: None = None, **options: Unpack[_SwigluOptions]
) -> _Array: ...
@overload
def swiglu(
    x: _Array, up: Any = None, *, quantize: Format, **options: Unpack[_SwigluOptions]
) -> tuple[_Array, _Array]: ...
def swiglu(
    x: Any,
    up: Any = None,
    *,
    packing: Packing = "gate_up",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    quantize: Format | None = None,
    out: Any = None,
) -> Any:
    """g * sigmoid(alpha * g) * (u + up_offset), with g = min(gate, limit), u = clip(up, ±limit).

    By default that is silu(gate) * up. gpt-oss uses `limit=7, alpha=1.702, up_offset=1`. The other
    arguments are `geglu`'s.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> gate_up = np.array([1.0, 0.0, 10.0, 10.0])
        >>> nc.swiglu(gate_up).round(2)
        array([7.31, 0.  ])
    """
    outs = None if out is None else (out,)
    run = call if quantize is None else call_quantized
    return run(GATED, (x, up, quantize), outs, (), "silu", packing, limit, alpha, up_offset)[0]


@overload
def reglu(
    x: _Array, up: Any = None, *, quantize: None = None, **options: Unpack[_Options]
) -> _Array: ...
@overload
def reglu(
    x: _Array, up: Any = None, *, quantize: Format, **options: Unpack[_Options]
) -> tuple[_Array, _Array]: ...
def reglu(
    x: Any,
    up: Any = None,
    *,
    packing: Packing = "gate_up",
    quantize: Format | None = None,
    out: Any = None,
) -> Any:
    """Computes relu(gate) * up. The arguments are `geglu`'s.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.reglu(np.array([2.0, -2.0]), np.array([10.0, 10.0]))
        array([20.,  0.])
    """
    outs = None if out is None else (out,)
    run = call if quantize is None else call_quantized
    return run(GATED, (x, up, quantize), outs, (), "relu", packing)[0]
