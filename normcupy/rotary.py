"""Rotary position embeddings (RoPE), alone and after the norms of q and k."""

from typing import Any, TypeVar

from normcupy._frameworks.dispatch import call
from normcupy._ops import ROPE
from normcupy._ops.options import Rounding

__all__ = ["qk_norm_rope", "rope"]

_Array = TypeVar("_Array")


def rope(
    x: _Array,
    cos: Any,
    sin: Any,
    *,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    positions: Any = None,
    out: Any = None,
) -> _Array:
    """Turns each pair of channels (a, b) into (a * cos - b * sin, b * cos + a * sin).

    Args:
        x: A float array whose last axis holds the channels. The result has its shape and dtype.
        cos: Broadcasts to x's leading axes. Its last axis has a value for each pair, or for each
            rotated channel.
        sin: Likewise.
        interleaved: Pair i is channels (2i, 2i + 1), and not (i, i + rotary_dim / 2).
        rotary_dim: How many channels to rotate, if not all. The rest pass through.
        positions: Integers that broadcast to x's leading axes. cos and sin then have a row for each
            position. A position that they lack reads nothing, and gives a row of NaN.
        out: Receives the result. It may be x. Not allowed under differentiation.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> x = np.array([1.0, 2.0, 3.0, 4.0])
        >>> nc.rope(x, np.array([0.0, 1.0]), np.array([1.0, 0.0]))
        array([-3.,  2.,  1.,  4.])
    """
    arrays = (x, None, cos, sin, positions, None, None, None, None, None)
    return call(ROPE, arrays, None if out is None else (out,), (), interleaved, rotary_dim)[0]


def qk_norm_rope(
    q: _Array,
    k: _Array,
    q_weight: Any,
    k_weight: Any,
    cos: Any,
    sin: Any,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    interleaved: bool = False,
    rotary_dim: int | None = None,
    positions: Any = None,
    out: Any = None,
) -> tuple[_Array, _Array]:
    """Computes `rope(rms_norm(q, q_weight), cos, sin)` and the same for k, in one launch.

    q and k may have different head counts, and may be slices of one buffer. A weight of None means
    no norm. `eps`, `weight_offset` and `rounding` are the norm's, and the other options `rope`'s.
    `out` is a pair of arrays; `out=(q, k)` works in place.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> qkv = np.ones((5, 8 + 2 + 2, 64), np.float32)  # tokens, heads, channels
        >>> q, k, w = qkv[:, :8], qkv[:, 8:10], np.ones(64, np.float32)
        >>> angles = np.outer(np.arange(100), 1e4 ** -(np.arange(32) / 32)).astype(np.float32)
        >>> cos, sin, positions = np.cos(angles), np.sin(angles), np.arange(5)[:, None]
        >>> q, k = nc.qk_norm_rope(q, k, w, w, cos, sin, positions=positions, out=(q, k))
        >>> k.shape
        (5, 2, 64)
    """
    if out is not None:
        if not isinstance(out, tuple | list) or len(out) != 2:
            raise TypeError("out must be a pair of arrays, for q and for k")
        if out[0] is k or out[1] is q:
            raise ValueError("the result for q may overwrite only q, and that for k only k")
        out = None if out[0] is None and out[1] is None else tuple(out)
    sides = (q, q_weight, cos, sin, positions), (k, k_weight, cos, sin, positions)
    options = interleaved, rotary_dim, eps, weight_offset, rounding
    if hasattr(q, "placements"):  # DTensors, of which k need not be sharded as q is
        q, k = (
            call(ROPE, (*side, *[None] * 5), None if each is None else (each,), (), *options)[0]
            for side, each in zip(sides, out or (None, None), strict=True)
        )
        return q, k
    results = call(ROPE, sides[0] + sides[1], out, (), *options)
    return results[0], results[1]
