"""Turns a call's views into rows, and those into a kernel's operands."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from normcupy._base.layout import Shape
from normcupy.kernels._builder import Adapter, OperandLayout
from normcupy.kernels._view import BufferView, Fold, merge_axes, slowest_first


def flatten_rows(views: Mapping[str, BufferView], row_axes: int = 1) -> dict[str, BufferView]:
    """Flattens each view's last `row_axes` axes into one, the row."""
    leading = max(views["x"].ndim - row_axes, 0)
    return {name: view.flattened_from(leading) for name, view in views.items()}


def _table_adapters(name: str, view: BufferView) -> list[Adapter]:
    table = view.table
    assert table
    adapters, is_doubled = [], table.is_half_width and table.pairing.distance == 1
    if table.positions:
        stride = (name, table.row_stride * view.itemsize)
        adapters.append(Adapter("Gathered", (table.positions.upper(),), stride))
    step = table.width * (1 + is_doubled) * (view.shape[-1] > table.width)
    adapters += [Adapter("Doubled")] * is_doubled
    return [*adapters, Adapter("Table", (table.is_half_width and not is_doubled, step))]


def _row_layout(
    name: str, view: BufferView, leading: Shape, phase: Shape, width: int, vec: int
) -> OperandLayout:
    """`phase` has the strides of a row whose vectors are aligned."""
    adapters, distances = [], [own - other for own, other in zip(leading, phase, strict=True)]
    if view.table_rows:
        return OperandLayout(
            view, leading, 0, 0, (Adapter("Position", (), (name, view.table_rows)),)
        )
    # A much shorter row holds a value for each block of columns, and those are read one at a time.
    has_vectors = 2 * view.shape[-1] >= width or bool(view.table)
    ends_in_two = not view.strides[-1] and view.folds and view.folds[-1].period == 2
    if ends_in_two and width % vec == 0:
        *outer, inner = view.folds
        folds = tuple(Fold(each.period // 2, each.jump) for each in outer)
        view = replace(view, strides=(*view.strides[:-1], inner.jump), folds=folds)
        adapters.append(Adapter("Doubled"))
    if view.table:
        adapters += _table_adapters(name, view)
        distances.append(view.table.row_stride)
    distances.append(max(vec >> adapters.count(Adapter("Doubled")), 1))
    dense = view.strides[-1] == 1 and has_vectors
    alignment = view.alignment(itertools.chain(distances, *view.folds)) if dense else 0
    return OperandLayout(view, leading, view.strides[-1], alignment, tuple(adapters))


def row_operands(
    views: Mapping[str, BufferView],
    names: Sequence[str],
    vec: int,
    first_axes: Collection[int] = (),
) -> tuple[Shape, dict[str, OperandLayout | None]]:
    """Gives the leading extents and the operands. The rows' axes are ordered with `first_axes`
    first, and the rest as in x's memory."""
    x = views["x"]
    others = (axis for axis in range(x.ndim - 1) if axis not in first_axes)
    order = [*first_axes, *slowest_first(x, others)]
    # A table is declared after its positions.
    names = sorted(names, key=lambda name: name in views and bool(views[name].table))
    present = [(name, views[name]) for name in names if name in views]
    present += [(name, view.join.second) for name, view in present if view.join]
    # These strides keep a joined axis from merging, and show where it ends up.
    marks = [int(bool(x.join and axis == x.join.axis)) for axis in order]
    extents, (marks_after, *strides) = merge_axes(
        [x.shape[axis] for axis in order],
        [marks, *([view.strides[axis] for axis in order] for _, view in present)],
    )
    operands: dict[str, OperandLayout | None] = dict.fromkeys(name.upper() for name in names)
    merged = dict(zip((name for name, _ in present), strides, strict=True))
    phase = merged.get("phase", (0,) * len(extents))
    for (name, view), leading in zip(present, strides, strict=True):
        layout = _row_layout(name, view, leading, phase, x.shape[-1], vec)
        if (first := operands[name.upper()]) and x.join:
            alignments = first.alignment, layout.alignment
            either = Adapter("Either", (marks_after.index(1),), ("join", x.join.length), layout)
            layout = first._replace(
                alignment=math.gcd(*alignments) if all(alignments) else 0,
                adapters=(either, *first.adapters),
            )
        operands[name.upper()] = layout
    return extents, operands
