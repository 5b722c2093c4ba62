"""Tiles an elementwise formula whose arrays disagree on which axis is adjacent in memory.

Its rows are cut short, and a block takes many of them, with adjacent threads in adjacent rows. An
array that runs along the rows then moves in vectors, and one that runs across them in scalars that
a warp coalesces.
"""

import math

from normcupy.kernels._view import BufferView, slowest_first
from normcupy.kernels.rows._call import Views
from normcupy.kernels.rows._tiling import THREADS, WARP, RowTiling, vector_length

SHORTEST_ROW, _LONGEST_ROW = 32, 64


def _axis_across(view: BufferView) -> int | None:
    """Gives the view's axis of stride 1, or None if that is the row or there is none."""
    *leading, step = view.strides
    return leading.index(1) if step not in (0, 1) and 1 in leading else None


def transposing(rows: Views) -> tuple[Views, RowTiling] | None:
    """Gives the views cut into short rows, with their axes in the order to walk them, and their
    tiling. Gives None if that would not help."""
    x = rows["x"]
    width = math.gcd(x.shape[-1], _LONGEST_ROW)
    whole = (_axis_across(view) for view in rows.values() if view.shape == x.shape)
    across = next((axis for axis in whole if axis is not None), None)
    if across is None or x.shape[across] < WARP or width < SHORTEST_ROW:
        return None
    if any(view.folds or view.table or view.table_rows or view.join for view in rows.values()):
        return None
    others = slowest_first(x, (axis for axis in range(x.ndim - 1) if axis != across))

    def shortened(view: BufferView) -> BufferView:
        (*shape, length), (*strides, step) = view.shape, view.strides
        parts = (length // width, width) if length > 1 else (1, 1)
        cut = view.restrided((*shape, *parts), (*strides, step * width, step))
        return cut.transpose([x.ndim - 1, *others, across, x.ndim])

    vec = vector_length(width, x.itemsize)
    threads = width // vec
    tiling = RowTiling(width, vec, 1, threads, rows_per_block=THREADS // threads, column_major=True)
    return {name: shortened(view) for name, view in rows.items()}, tiling
