"""Turns the `quantize=` argument into an op's operand and options."""

import numbers
from collections.abc import Sequence
from typing import Any, cast

from normcupy._frameworks.base import Outs
from normcupy._frameworks.dispatch import Entry, call
from normcupy._ops.base import Names, Op
from normcupy.formats import FP8


def _call_quantized(
    op: Op, arrays: Sequence[Any], outs: Outs, wanted: Names, /, *args: Any, **kwargs: Any
) -> Sequence[Any]:
    """As `call`, with an `FP8` as the op's last input, `scale`. Output 0 is (values, scale)."""
    quantize = arrays[-1]
    if not isinstance(quantize, FP8):
        raise TypeError(f"quantize must be a normcupy.FP8 or None, got {type(quantize).__name__}")
    kwargs["fp8"], scale = quantize.format, quantize.scale
    if quantize.block is not None:
        kwargs["fp8_block"] = quantize.block
    # isinstance with an abstract class is slow, so the usual cases are tested first.
    if scale is not None and (type(scale) is float or isinstance(scale, numbers.Real)):
        kwargs["fp8_scale"], scale = scale, None
    results = [*call(op, (*arrays[:-1], scale), outs, wanted, *args, **kwargs)]
    results[0] = (results[0], results[op.outputs.index("found_scale")] if scale is None else scale)
    return results


call_quantized = cast(Entry, _call_quantized)
