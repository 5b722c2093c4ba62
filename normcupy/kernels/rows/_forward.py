"""Plans the row norms' forward pass."""

from dataclasses import replace

from normcupy import _definitions
from normcupy._formula.derivative import with_saved
from normcupy._formula.formula import Formula
from normcupy._options import RowNormOptions
from normcupy.kernels._builder import Builder
from normcupy.kernels._view import BufferView
from normcupy.kernels.rows._fp8 import blocks_as_rows
from normcupy.kernels.rows._one_pass import launch_one_pass
from normcupy.kernels.rows._operands import flatten_rows
from normcupy.kernels.rows._tiling import WARP, RowTiling, fill_block, tile_forward

_THREADS = 128  # with small blocks, few threads idle while one block waits at its barrier


def _stores_blocks(tiling: RowTiling, block: int, finds_scale: bool) -> bool:
    """Whether FP8 blocks are whole vectors, and where a amax is needed, lanes of one warp."""
    lanes, rest = divmod(block, tiling.vec)
    return rest == 0 and not (
        finds_scale and (tiling.column_major or min(tiling.threads, WARP) % lanes)
    )


def plan_forward(builder: Builder, views: dict[str, BufferView], options: RowNormOptions) -> None:
    row_axes, block = len(options.axis), options.fp8_block or 0
    formula = _definitions.row_norm({name: view.dtype for name, view in views.items()}, options)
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
        _launch(builder, formula, rows, tiling, options)
        return

    # For odd blocks, one launch finds the statistics, and another takes each block as a row.
    names = ("mean", "rstd") if options.centered else ("rstd",)
    found = builder.scratch("statistics", (*rows["x"].shape[:-1], len(names)), builder.real)
    statistics = {name: found[..., place : place + 1] for place, name in enumerate(names)}
    sources = {name: rows[name] for name in formula.only(names).streamed()}
    plain = options._replace(fp8=None, fp8_block=None, fp8_scale=None)
    _launch(builder, formula, sources | statistics, tiling, plain)
    views |= {name: view[(..., *[None] * (row_axes - 1))] for name, view in statistics.items()}
    views = blocks_as_rows(views, block)
    tiling = _tile(builder, views["x"], costly)
    others = {name: node for name, node in formula.results.items() if name not in names}
    formula = replace(formula, results=with_saved(others, formula.only(names).results))
    _launch(builder, formula, views, tiling, options._replace(fp8_block=None))


def _tile(builder: Builder, x: BufferView, costly: bool, fp8_block: int = 0) -> RowTiling:
    tiling = tile_forward(builder, x, x.shape[-1], costly=costly, fp8_block=fp8_block)
    return fill_block(tiling, x, _THREADS)


def _launch(
    builder: Builder,
    formula: Formula,
    views: dict[str, BufferView],
    tiling: RowTiling,
    options: RowNormOptions,
) -> None:
    name = "row_norm_forward"
    launch_one_pass(builder, name, formula, views, tiling, options, threads=tiling.block)
