"""A forward op's formula on a framework's own arrays, so that the framework can see through it."""

from collections.abc import Callable
from typing import Any

from normcupy import _definitions
from normcupy._formula.evaluate import evaluate
from normcupy._formula.formula import Formula
from normcupy._formula.primitives import Library, lowered
from normcupy._layout import Shape
from normcupy._ops import FUSED, GATED, GROUP_NORM, ROPE
from normcupy._ops.base import Arrays, Names, Op
from normcupy._ops.plain_fused import fused_results
from normcupy._options import unpack


def _aligned(op: Op, name: str, array: Any, ndim: int, options: Any) -> Any:
    """With x's rank, and length 1 on the axes that it lacks."""
    present = op.placement(name, array.ndim, ndim, options)
    if len(present) == ndim:
        return array
    return array[tuple(slice(None) if axis in present else None for axis in range(ndim))]


def arranged(op: Op, inputs: Arrays, options: Any) -> tuple[dict[str, Any], Shape]:
    """A call's arrays as a forward op's formula takes them, and the axes of a row among theirs."""
    ndim = inputs["x"].ndim
    arrays = {name: _aligned(op, name, array, ndim, options) for name, array in inputs.items()}
    row = tuple(axis for axis in range(ndim) if axis not in op.independent_axes(ndim, options))
    if op is GATED and "up" not in arrays:
        arrays["x"], arrays["up"] = unpack(arrays["x"], options.packing)
    if op is not GROUP_NORM:
        return arrays, row
    axis = ndim - 1 if options.channel_axis == -1 else options.batch + options.channel_axis
    for name, array in arrays.items():
        before, channels, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
        arrays[name] = array.reshape(*before, options.groups, channels // options.groups, *after)
    return arrays, tuple(each + (each >= axis) for each in row)


def definition(op: Op, dtypes: _definitions.Dtypes, options: Any) -> Formula:
    if op is GATED:
        return _definitions.gated(options)
    return (_definitions.group_norm if op is GROUP_NORM else _definitions.row_norm)(dtypes, options)


def evaluate_plainly(
    op: Op,
    inputs: Arrays,
    dtypes: _definitions.Dtypes,
    options: Any,
    library_over: Callable[[Shape], Library],
    statistics: Names = (),
) -> dict[str, Any]:
    """y before any quantising, the total if there is a residual, and these statistics.
    Or a user's formula's results, each with x's rank.

    `inputs` have been widened from `dtypes` to the arithmetic's dtype, which the results have too.
    `library_over(axes)` normalises over those axes. They remain in a statistic, with length 1.
    """
    if op is ROPE:
        found: dict[str, Any] = {}
        for side in ROPE.sides(dtypes, options):
            given, wanted = side.inward(inputs), tuple(side.inward(dict.fromkeys(statistics)))
            values = evaluate_plainly(FUSED, given, {}, side.options, library_over, wanted)
            found |= side.outward(values)
        return found
    if op is FUSED:
        inputs = FUSED.tables(inputs, options).expanded(inputs, library_over(()))
    arrays, row = arranged(op, inputs, options)
    if op is FUSED:
        return fused_results(arrays, row, options, library_over(row), bool(statistics))
    formula = definition(op, dtypes, options)
    results = formula.only(("y", *statistics, *["total"] * ("residual" in inputs))).results
    given = arrays | {**formula.numbers}
    values = evaluate(lowered(results, keep=["normalize"]), given, library_over(row))
    if op is GROUP_NORM:
        values["y"] = values["y"].reshape(inputs["x"].shape)
    return values
