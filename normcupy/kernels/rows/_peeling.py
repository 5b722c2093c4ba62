"""Tiles an elementwise formula whose rows start at all alignments, as those of an odd width do.

No sum's order is at stake, so a thread's columns may depend on where its row starts. Each row then
begins with a partial vector, and the rest are aligned.
"""

from dataclasses import replace

from normcupy._base.layout import VECTOR_BYTES
from normcupy._formula.formula import Formula
from normcupy.kernels._view import BufferView, ceil_div
from normcupy.kernels.rows._call import Views
from normcupy.kernels.rows._tiling import RowTiling, running_on, vector_length

_SHORTEST_ROW = 128
_NARROWEST_ACCESS = 8  # bytes
_VECTORS = 4
_FEWEST_THREADS = 8  # They span a cache line.


def peeling(formula: Formula, rows: Views) -> tuple[Views, RowTiling] | None:
    """Gives the views, with the one that sets each row's phase, and their tiling. Gives None if
    that would not help."""
    x, results = rows["x"], [rows[name] for name in formula.results]
    width, vec = x.shape[-1], vector_length(0, x.itemsize)
    is_narrow = vector_length(width, x.itemsize) * x.itemsize < _NARROWEST_ACCESS
    if width < _SHORTEST_ROW or width % vec == 0 or not (is_narrow or formula.counters()):
        return None
    streamed = [*results, *(rows[name] for name in formula.streamed())]
    if any(view.folds for view in rows.values()) or any(v.strides[-1] != 1 for v in streamed):
        return None
    phase = BufferView.counter("phase", x.shape).restrided(x.shape, results[0].strides)
    for view in results:
        drift = (own - other for own, other in zip(view.strides, phase.strides, strict=True))
        if view.alignment([*drift, vec]) < min(vec * view.itemsize, VECTOR_BYTES):
            return None
    count = ceil_div(width + vec - 1, vec)
    tiling = running_on(count * vec, vec, min(_VECTORS, count // _FEWEST_THREADS))
    return rows | {"phase": phase}, replace(tiling, width=width, peeled=True)
