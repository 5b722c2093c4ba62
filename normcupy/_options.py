"""Each family's options: checked, hashable, and written as JSON into compiled programs.

Exported torch and JAX programs store that JSON, so a field is never renamed or removed, and a new
one has a default.
"""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from normcupy._dtypes import FLOATS, FP8_DTYPES, dtype_name

_FLOAT32 = np.finfo(np.float32)
GROUP_ACTIVATIONS = (None, "silu", "relu", "gelu", "gelu_tanh")
PACKINGS = ("gate_up", "up_gate", "interleaved")


class RowNormOptions(NamedTuple):
    centered: bool = False
    axis: tuple[int, ...] = (-1,)
    eps: float = 1e-6
    weight_offset: float = 0.0
    stepwise: bool = False
    gate_first: bool = False
    dtype: str | None = None  # of y, or of dx in the backward pass
    fp8: str | None = None
    fp8_block: int | None = None
    fp8_scale: float | None = None  # a scale given as a number
    dependent_launch: bool = True
    batch: int = 0  # leading axes that vmap has added to every array
    # Normalise x + residual before it is rounded to be stored. The backward pass has only the
    # stored sum, so this is for in-place calls, which have no gradient.
    unrounded_sum: bool = False

    def is_trailing(self, ndim: int) -> bool:
        """Whether the normalised axes are the last of an x of this rank."""
        rank = ndim - self.batch
        return min(axis % rank for axis in self.axis) == rank - len(self.axis)


class GroupNormOptions(NamedTuple):
    groups: int = 1
    eps: float = 1e-5
    activation: str | None = None
    channel_axis: int = 1
    dtype: str | None = None
    dependent_launch: bool = True
    batch: int = 0


class GatedOptions(NamedTuple):
    activation: str = "silu"
    packing: str = "gate_up"
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0
    fp8: str | None = None
    fp8_block: int | None = None
    fp8_scale: float | None = None
    dependent_launch: bool = True
    batch: int = 0


def choice(name: str, value: Any, allowed: Collection[Any]) -> Any:
    if not (value is None or isinstance(value, str)) or value not in allowed:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, allowed))}")
    return value


def integer(name: str, value: Any, *, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {type(value).__name__} {value!r}")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def number(name: str, value: Any, *, minimum: float | None = None) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if not abs(float(value)) <= float(_FLOAT32.max):
        raise ValueError(f"{name} must be a finite number within float32's range, got {value}")
    if minimum is not None and float(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum:g}, got {value}")
    if float(value) == 0:
        return 0.0  # to every cache -0.0 is the same key, so it must be the same number
    return float(value)


def float_dtype(value: Any) -> str | None:
    if value is None:
        return None
    try:
        name = dtype_name(value)
    except (TypeError, ValueError):
        name = repr(value)
    if name not in FLOATS:
        raise TypeError(f"dtype is {name}; use one of {', '.join(FLOATS)}")
    return name


def trailing_axes(shape: Sequence[int], normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    """The axes that a `normalized_shape` argument names."""
    sizes = (
        tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    )
    if not sizes or tuple(shape[-len(sizes) :]) != sizes:
        raise ValueError(f"x has shape {tuple(shape)}; it must end in normalized_shape, {sizes}")
    return tuple(range(-len(sizes), 0))


def fp8_options(format: Any, block: Any, scale: Any) -> tuple[str | None, int | None, float | None]:
    return (
        None if format is None else choice("format", format, FP8_DTYPES),
        None if block is None else integer("block", block, minimum=1),
        None if scale is None else number("scale", scale, minimum=float(_FLOAT32.tiny)),
    )


def row_norm_options(
    centered: bool,
    axis: Any,
    eps: Any,
    weight_offset: Any,
    rounding: Any,
    gate_position: Any,
    dtype: Any,
    fp8: Any = None,
    fp8_block: Any = None,
    fp8_scale: Any = None,
    dependent_launch: bool = True,
    unrounded_sum: bool = False,
) -> RowNormOptions:
    axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not axes:
        raise ValueError("axis is empty; name at least one axis to normalise over")
    return RowNormOptions(
        centered,
        tuple(integer("axis", each) for each in axes),
        number("eps", eps, minimum=0),
        number("weight_offset", weight_offset),
        choice("rounding", rounding, ("once", "stepwise")) == "stepwise",
        choice("gate_position", gate_position, ("after", "before")) == "before",
        float_dtype(dtype),
        *fp8_options(fp8, fp8_block, fp8_scale),
        dependent_launch,
        unrounded_sum=unrounded_sum,
    )


def group_norm_options(
    num_groups: Any, eps: Any, activation: Any, channel_axis: Any, dtype: Any
) -> GroupNormOptions:
    if integer("channel_axis", channel_axis) not in (1, -1):
        raise ValueError(f"channel_axis is {channel_axis}; use 1 or -1")
    return GroupNormOptions(
        integer("num_groups", num_groups, minimum=1),
        number("eps", eps, minimum=0),
        choice("activation", activation, GROUP_ACTIVATIONS),
        int(channel_axis),
        float_dtype(dtype),
    )


def gated_options(
    activation: str,
    packing: Any,
    limit: Any = None,
    alpha: Any = 1.0,
    up_offset: Any = 0.0,
    fp8: Any = None,
    fp8_block: Any = None,
    fp8_scale: Any = None,
    dependent_launch: bool = True,
) -> GatedOptions:
    unlimited = limit is None or (isinstance(limit, float) and limit == math.inf)
    return GatedOptions(
        activation,
        choice("packing", packing, PACKINGS),
        None if unlimited else number("limit", limit, minimum=0),
        number("alpha", alpha),
        number("up_offset", up_offset),
        *fp8_options(fp8, fp8_block, fp8_scale),
        dependent_launch,
    )


def unpack(packed: Any, packing: str) -> tuple[Any, Any]:
    """Views of the gate and of up in an array whose last axis holds both."""
    if packing == "interleaved":
        return packed[..., 0::2], packed[..., 1::2]
    half = packed.shape[-1] // 2
    first, second = packed[..., :half], packed[..., half:]
    return (first, second) if packing == "gate_up" else (second, first)
