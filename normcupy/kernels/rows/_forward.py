"""Plans the row norms' forward pass."""

import math

from normcupy._dtypes import narrower
from normcupy._options import RowNormOptions
from normcupy.kernels._builder import Builder, Type
from normcupy.kernels._view import BufferView, ceil_div
from normcupy.kernels.rows._fp8 import blocks_as_rows, fp8_output
from normcupy.kernels.rows._launch import launch_rows, rows_ahead
from normcupy.kernels.rows._operands import flatten_rows, row_operands
from normcupy.kernels.rows._tiling import WARP, RowTiling, fill_block, tile_forward

_SOURCES = ("x", "residual", "gate")  # what the statistics may depend on
_INPUTS = (*_SOURCES, "weight", "bias", "scale")
_RESULTS = ("y", "total", "found_scale", "mean", "rstd")
_THREADS = 128  # with small blocks, few threads idle while one block waits at its barrier


def _stores_blocks(tiling: RowTiling, block: int, finds_scale: bool) -> bool:
    """Whether FP8 blocks are whole vectors, and where a amax is needed, lanes of one warp."""
    lanes, rest = divmod(block, tiling.vec)
    return rest == 0 and not (
        finds_scale and (tiling.column_major or min(tiling.threads, WARP) % lanes)
    )


def plan_forward(builder: Builder, views: dict[str, BufferView], options: RowNormOptions) -> None:
    row_axes, block = len(options.axis), options.fp8_block or 0
    costly = bool(options.fp8) or not options.is_trailing(views["x"].ndim)
    if "scale" in views and block:
        # Broadcast over all of a row's blocks first, or flattening would leave too few scales.
        scale, (*outer, columns) = views["scale"], views["x"].shape[-row_axes:]
        blocks = (*scale.shape[:-row_axes], *outer, columns // block)
        views["scale"] = scale.restrided(blocks, scale.strides)
    rows = flatten_rows(views, row_axes)
    tiling = _tile(builder, rows["x"], costly, block)
    finds_scale = "scale" not in views and options.fp8_scale is None
    if not block or _stores_blocks(tiling, block, finds_scale):
        _launch(builder, rows, tiling, options)
        return

    # For odd blocks, one launch finds the statistics, and another takes each block as a row.
    names = ("mean", "rstd") if options.centered else ("rstd",)
    found = builder.scratch("statistics", (*rows["x"].shape[:-1], len(names)), builder.real)
    statistics = {name: found[..., place : place + 1] for place, name in enumerate(names)}
    sources = {name: rows[name] for name in _SOURCES if name in rows}
    plain = options._replace(fp8=None, fp8_block=None, fp8_scale=None)
    _launch(builder, sources | statistics, tiling, plain)
    views |= {name: view[(..., *[None] * (row_axes - 1))] for name, view in statistics.items()}
    views = blocks_as_rows(views, block)
    tiling = _tile(builder, views["x"], costly)
    _launch(builder, views, tiling, options._replace(fp8_block=None), statistics_given=True)


def _tile(builder: Builder, x: BufferView, costly: bool, fp8_block: int = 0) -> RowTiling:
    tiling = tile_forward(builder, x, x.shape[-1], costly=costly, fp8_block=fp8_block)
    return fill_block(tiling, x, _THREADS)


def _launch(
    builder: Builder,
    views: dict[str, BufferView],
    tiling: RowTiling,
    options: RowNormOptions,
    statistics_given: bool = False,
) -> None:
    y_dtype = options.dtype or views["x"].dtype
    output = fp8_output(views, options)
    extents, operands = row_operands(views, _INPUTS + _RESULTS, tiling.vec)
    rows = math.prod(extents)
    ahead = rows_ahead(builder.device, map(views.get, _SOURCES))
    constants = {
        "CENTERED": options.centered,
        "GATE_FIRST": options.gate_first,
        "STATISTICS_GIVEN": statistics_given,
        "STEPWISE": options.stepwise,
        "UNROUNDED_SUM": options.unrounded_sum,
        "NormalizedStep": Type(narrower(views.get("residual", views["x"]).dtype, y_dtype)),
        "ResultStep": Type(y_dtype),
        "MIN_BLOCKS": 1,
        **output,
    }
    launch_rows(
        builder,
        "row_norm_forward",
        tiling,
        constants,
        operands,
        extents,
        [rows, ahead, options.eps, options.weight_offset, options.fp8_scale or 1.0],
        blocks=ceil_div(rows, tiling.rows_per_block) * tiling.blocks_per_row,
        reductions=(not statistics_given) + (output["SCALING"] == "Scaling::row"),
    )
