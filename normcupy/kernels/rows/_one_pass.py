"""Launches one_pass.cu: the row norms' forward pass, and both passes of the gated ops."""

import math
from typing import Any

from normcupy._formula.formula import Formula
from normcupy.kernels._builder import Builder
from normcupy.kernels._view import BufferView, ceil_div
from normcupy.kernels.rows._fp8 import fp8_output
from normcupy.kernels.rows._launch import launch_rows, rows_ahead
from normcupy.kernels.rows._one_pass_code import one_pass_code
from normcupy.kernels.rows._operands import row_operands
from normcupy.kernels.rows._tiling import RowTiling


def grid_size(rows: int, tiling: RowTiling, threads: int) -> int:
    return ceil_div(rows * tiling.threads * tiling.blocks_per_row, threads)


def launch_one_pass(
    builder: Builder,
    name: str,
    formula: Formula,
    views: dict[str, BufferView],
    tiling: RowTiling,
    options: Any,
    *,
    threads: int,
    pairs: dict[str, str] | None = None,
    blocks_per_sm: int = 1,
    shared_bytes: int = 0,
) -> None:
    """Computes the formula's results that are among `views`. `options` say how y is quantised."""
    pairs = pairs or {}
    formula = formula.only({*views, *(pairs[each] for each in pairs if each in views)}).lowered()
    output = fp8_output(views, options)
    names = dict.fromkeys([*views, "y", "scale", "found_scale"])
    extents, operands = row_operands(views, list(names), tiling.vec)
    rows = math.prod(extents)
    ahead = rows_ahead(builder.device, map(views.get, formula.streamed()))
    reductions = len(formula.reductions()) + (output["SCALING"] == "Scaling::row")
    launch_rows(
        builder,
        name,
        tiling,
        {**output, "REDUCES": reductions > 0, "MIN_BLOCKS": blocks_per_sm},
        operands,
        extents,
        [rows, ahead, options.fp8_scale or 1.0, *formula.used_numbers().values()],
        blocks=grid_size(rows, tiling, threads),
        threads=threads,
        reductions=reductions,
        shared_bytes=shared_bytes,
        formula=one_pass_code(formula, pairs),
        skeleton="one_pass",
    )
