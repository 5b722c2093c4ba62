"""Checks a `Quantization`, whether it comes from a caller or from a stored program."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from normcupy._base.arguments import choice, flag, integer, number
from normcupy._base.dtypes import FP8_DTYPES, SCALE_DTYPES, VALUE_DTYPES
from normcupy._base.quantization import Quantization

_LARGEST_SCALE = float(np.finfo(np.float32).max)
_LARGEST_ROW_MULTIPLE = 1 << 16


def _is_a_format(given: Quantization) -> bool:
    """Whether one of the classes of formats.py describes it."""
    if given.scales == "float32" and given.values in FP8_DTYPES:
        return not (given.swizzle or (given.power_of_two and given.number is not None))
    return given in (
        Quantization("int8", number=given.number),
        Quantization("e2m1", "e4m3", 16, swizzle=given.swizzle, number=given.number),
        *(Quantization(values, "e8m0", 32, swizzle=given.swizzle) for values in FP8_DTYPES),
    )


def _checked_scale(name: str, scale: Any) -> float:
    """A scale that comes from an amax may be 0 or infinite, and acts as a float32 array would."""
    if isinstance(scale, numbers.Real) and float(scale) > _LARGEST_SCALE:
        return math.inf
    return number(name, scale, minimum=0)


def checked_quantization(format: Sequence[Any] | None, scale: Any = None) -> Quantization | None:
    """Checks and builds a `Quantization`. `format` has all its fields but the last, which is
    `scale`."""
    if format is None:
        return None
    values, scales, block, power_of_two, row_multiple, swizzle = format
    name = "global_scale" if values == "e2m1" else "scale"
    checked = Quantization(
        choice("format", values, VALUE_DTYPES),
        choice("the scales' format", scales, SCALE_DTYPES),
        None if block is None else integer("block", block, minimum=1),
        flag("power_of_two", power_of_two),
        integer("row_multiple", row_multiple, minimum=1),
        flag("swizzle", swizzle),
        None if scale is None else _checked_scale(name, scale),
    )
    if checked.row_multiple > _LARGEST_ROW_MULTIPLE:
        raise ValueError(
            f"row_multiple must be at most {_LARGEST_ROW_MULTIPLE}, got {row_multiple}"
        )
    if not _is_a_format(checked):
        raise ValueError(f"{checked} is not one of the formats")
    return checked
