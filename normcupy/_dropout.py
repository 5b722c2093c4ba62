"""Dropout, for any framework's arrays."""

import numbers
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np

from normcupy._base.arguments import number_or_array
from normcupy._base.dtypes import INTEGERS, ITEMSIZE, SIGNED
from normcupy._formula.dropout import dropout_factor
from normcupy._formula.graph import Node, apply, in_order, leaves
from normcupy._frameworks import registry
from normcupy._fuse.function import fuse
from normcupy._fuse.named_ops import float_array
from normcupy._fuse.paths import KEY_WORD, SCALAR, with_step
from normcupy._fuse.promotion import JaxPromotion, Type
from normcupy._fuse.symbol import Symbol

_Array = TypeVar("_Array")


def _as_int64(key: int) -> int:
    if not -(2**63) <= key < 2**64:
        raise ValueError(f"key is {key}; it must fit in 64 bits")
    return key - 2**64 if key >= 2**63 else key


def _key_words(x: Symbol, key: Any) -> list[Node]:
    """Gives the key's low and high word, as integers."""
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        words = reversed(divmod(_as_int64(int(key)), 2**32))
        return [apply("integer", x.trace.at_launch(word), detail="int64") for word in words]
    if not isinstance(key, Symbol) or key.type.dtype not in INTEGERS:
        given = key.type.dtype if isinstance(key, Symbol) else type(key).__name__
        raise TypeError(f"key is a {given}; pass an int, an array of one integer, or a JAX key")
    arrays = leaves([key.node], "array")
    if not key.is_shared and any(each.detail[0] in x.trace.narrowed for each in arrays):
        raise TypeError(
            "JAX has no 64-bit integers in which to compute this key; compute it before the call"
        )
    is_argument = key.node.op == "integer" and key.node.inputs[0].op == "array"
    if is_argument and isinstance(x.trace.promotion, JaxPromotion):
        return [with_step(key.node, KEY_WORD, place) for place in range(2)]
    dtype = key.type.dtype
    if any(node.primitive.reads_row for node in in_order([key.node])):
        raise TypeError("a formula cannot take a key from a sum; pass it as an argument")
    low = with_step(x.integer_of(key, dtype), SCALAR)
    if dtype not in SIGNED and ITEMSIZE[dtype] < 8:
        return [low, apply("integer", 0, detail="int32")]
    wide = apply("integer", low, detail="int64")
    return [low, apply("high_word", wide, detail="int64")]


@fuse
def _dropout(x: Any, rate: Any, key: Any) -> Any:
    value = float_array("x", x).value_of(x)
    if x.type_of(rate).ndim or getattr(rate, "dropped", ()):
        raise TypeError("rate must be a number, not an array")
    x.trace.require_between("rate", rate, 0, 1)
    factor = dropout_factor(x.trace.new_counter(value), x.value_of(rate), *_key_words(x, key))
    return x.made(value * factor, Type(x.type.dtype, ndim=x.ndim))


def _on_device(key: int, x: Any) -> Any:
    """Puts an int key in an array beside x. A number would be planned into the launch, and each
    step of a training has a new key."""
    if hasattr(x, "new_full"):
        import torch

        return x.new_full((), _as_int64(key), dtype=torch.int64)
    if hasattr(x, "__array_function__"):
        device = getattr(x, "device", None)
        with device if isinstance(device, AbstractContextManager) else nullcontext():
            return np.full_like(x, _as_int64(key), dtype=np.int64, shape=(1,))
    if registry.adapter_for("x", x).framework == "jax":
        import jax.numpy as jnp

        return jnp.asarray(np.array(divmod(_as_int64(key) % 2**64, 2**32), np.uint32))
    return key


def dropout(x: _Array, rate: float, *, key: Any, out: Any = None) -> _Array:
    """Multiplies each element by 0 with probability `rate`, and otherwise by 1 / (1 - rate).

    The mask depends only on the key, the rate and each element's row-major index, so it is the
    same in every framework and layout. The backward pass draws it again, and stores none.

    Args:
        x: A float array of any framework.
        rate: A number from 0 to 1.
        key: An int, an array of one integer, or a JAX key. Give each call a key of its own.
        out: Receives the result. It may be x. Not allowed under differentiation.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> nc.dropout(np.ones(8), 0.5, key=1)
        array([2., 0., 2., 0., 2., 0., 2., 2.])
    """
    rate = number_or_array("rate", rate, 0, 1)
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        key = _on_device(int(key), x)
    return _dropout(x, rate, key, out=out)
