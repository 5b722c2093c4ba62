"""Turns a call's views into rows, and those into a kernel's operands."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from normcupy._layout import Shape
from normcupy.kernels._builder import OperandLayout
from normcupy.kernels._view import BufferView, Fold, merge_axes, slowest_first


def flatten_rows(views: Mapping[str, BufferView], row_axes: int = 1) -> dict[str, BufferView]:
    """Each view with its last axes as one, the row."""
    leading = max(views["x"].ndim - row_axes, 0)
    return {name: view.flattened_from(leading) for name, view in views.items()}


def _row_layout(view: BufferView, leading: Shape, width: int, vec: int) -> OperandLayout:
    """A row that is broadcast over a last axis of 2, as RoPE's tables may be, is doubled."""
    # A much shorter row holds a value for each block of columns, and those are read one at a time.
    has_vectors = 2 * view.shape[-1] >= width
    is_doubled = not view.strides[-1] and bool(view.folds) and view.folds[-1].period == 2
    if is_doubled:
        *outer, inner = view.folds
        folds = tuple(Fold(each.period // 2, each.jump) for each in outer)
        view = replace(view, strides=(*view.strides[:-1], inner.jump), folds=folds)
        vec = max(vec // 2, 1)
    dense = view.strides[-1] == 1 and has_vectors
    alignment = view.alignment(itertools.chain(leading, [vec], *view.folds)) if dense else 0
    return OperandLayout(view, leading, view.strides[-1], alignment, is_doubled)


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
        operands[name.upper()] = _row_layout(views[name], leading, x.shape[-1], vec)
    return extents, operands
