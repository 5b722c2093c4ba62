"""Turns a call's views into rows, and those into a kernel's operands."""

import itertools
from collections.abc import Collection, Mapping, Sequence

from normcupy._layout import Shape
from normcupy.kernels._builder import OperandLayout
from normcupy.kernels._view import BufferView, merge_axes, slowest_first


def flatten_rows(views: Mapping[str, BufferView], row_axes: int = 1) -> dict[str, BufferView]:
    """Each view with its last axes as one, the row."""
    leading = max(views["x"].ndim - row_axes, 0)
    return {name: view.flattened_from(leading) for name, view in views.items()}


def row_operands(
    views: Mapping[str, BufferView],
    names: Sequence[str],
    vec: int,
    first_axes: Collection[int] = (),
) -> tuple[Shape, dict[str, OperandLayout | None]]:
    """The leading extents and the operands, with rows in x's memory order after `first_axes`."""
    x = views["x"]
    others = (axis for axis in range(x.ndim - 1) if axis not in first_axes)
    order = [*first_axes, *slowest_first(x, others)]
    present = [name for name in names if name in views]
    extents, strides = merge_axes(
        [x.shape[axis] for axis in order],
        [[views[name].strides[axis] for axis in order] for name in present],
    )
    operands: dict[str, OperandLayout | None] = dict.fromkeys(name.upper() for name in names)
    for name, leading in zip(present, strides, strict=True):
        view = views[name]
        dense = view.strides[-1] == 1 and "scale" not in name
        alignment = view.alignment(itertools.chain(leading, [vec], *view.folds)) if dense else 0
        operands[name.upper()] = OperandLayout(view, leading, view.strides[-1], alignment)
    return extents, operands
