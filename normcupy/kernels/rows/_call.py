"""A call as the planner takes it, and what the plans of its two passes share."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from normcupy._base.dtypes import ITEMSIZE
from normcupy._base.layout import VECTOR_BYTES
from normcupy._formula.formula import Formula
from normcupy._formula.graph import Pairing, Varies
from normcupy.kernels._builder import Builder
from normcupy.kernels._view import BufferView
from normcupy.kernels.rows._operands import flatten_rows
from normcupy.kernels.rows._quantized import Store
from normcupy.kernels.rows._tiling import RowTiling

Views = dict[str, BufferView]
# A column-major block passes each thread's reduction states through shared memory.
_MOST_TRANSPOSED_BYTES = 32


class Call(NamedTuple):
    """One pass of a formula. It comes with views of its arrays and results, by name. Their rows'
    axes come last, and the view named x has the whole shape."""

    kernel: str  # the name that profilers show
    formula: Formula  # lowered, with only the results that are wanted
    leading: int  # how many axes precede the row's
    trailing: bool = True  # whether the row's axes were the caller's last
    backward: bool = False
    statistics: Collection[str] = ()  # the results that only the backward pass reads
    # It is the whole formula's, so that the tiling does not depend on the results asked for.
    pairing: Pairing | None = None
    stores: Sequence[Store] = ()
    flushes_sigmoid: bool = False  # as in `Builder`


def as_rows(views: Views, leading: int, whole: list[str]) -> Views:
    """Makes the row one axis of each view. Those that are not `whole` may have length 1 there."""
    row = views["x"].shape[leading:]
    spread = {
        name: view.restrided(view.shape[:leading] + row, view.strides) if name in whole else view
        for name, view in views.items()
    }
    for name, view in spread.items():
        if view.table:  # a table that all periods share needs no fold
            outer = (
                view.shape[leading:-1] if any(view.strides[leading:-1]) else [1] * (len(row) - 1)
            )
            shape = (*view.shape[:leading], *outer, view.table.width)
            spread[name] = view.restrided(shape, view.strides)
    return flatten_rows(spread, len(row))


def by_element(formula: Formula) -> list[str]:
    arrays = (node.detail for node in formula.arrays() if node.varies == Varies.BY_ELEMENT)
    return [*arrays, *formula.counters()]


def elementwise_vectors(formula: Formula, x: BufferView) -> int:
    """Gives how many vectors a thread takes where nothing is reduced. With one array to stream,
    more of them share the thread's work on the values of its row, such as a label or a key."""
    has_row_values = any(node.varies == Varies.BY_ROW for node in formula.arrays())
    if len(formula.streamed()) != 1 or not (has_row_values or formula.counters()):
        return 1
    return 4 if x.shape[-1] * x.itemsize % VECTOR_BYTES else 2


def within_shared_memory(
    builder: Builder, formula: Formula, tiling: RowTiling, stores: int = 0
) -> RowTiling:
    states = (3 if node.detail else node.primitive.state_numbers for node in formula.reductions())
    numbers = stores + sum(states)
    fits = numbers * ITEMSIZE[builder.real] <= _MOST_TRANSPOSED_BYTES
    return tiling if fits else replace(tiling, column_major=False)


def streaming_tables(formula: Formula, rows: Views) -> Formula:
    """Streams RoPE's tables with the rows. They change every few rows, so as parameters they would
    end a block's run of rows each time."""
    tables = tuple(
        name
        for name in formula.parameters
        if name in rows
        and math.prod(rows[name].shape[:-1]) > 1
        and ("dx" if name == "a0" else f"d{name}") not in formula.sums
    )
    kept = tuple(name for name in formula.parameters if name not in tables)
    return replace(formula, parameters=kept, tables=tables)
