"""Plans the row norms' forward pass."""

import math
from dataclasses import replace

from normcupy._dtypes import narrower
from normcupy._options import GatedOptions, RowNormOptions
from normcupy.kernels._builder import Builder, Type
from normcupy.kernels._gated import plan_quantize
from normcupy.kernels._rows import (
    WARP,
    Tiling,
    flatten_rows,
    fp8_output,
    launch_rows,
    row_operands,
    rows_ahead,
    tile_forward,
    with_rows,
)
from normcupy.kernels._view import View, ceil_div

_INPUTS = ("x", "residual", "weight", "bias", "gate", "scale")
_RESULTS = ("y", "total", "found_scale", "mean", "rstd")
_THREADS = 128  # small blocks leave the least idle while one waits at its barrier


def _stores_blocks(tiling: Tiling, block: int, finds_scale: bool) -> bool:
    """Whether FP8 blocks are whole packs, and where a peak is needed, lanes of one warp."""
    lanes, rest = divmod(block, tiling.vec)
    return rest == 0 and not (
        finds_scale and (tiling.rows_first or min(tiling.threads, WARP) % lanes)
    )


def plan_forward(builder: Builder, views: dict[str, View], options: RowNormOptions) -> None:
    costly = bool(options.fp8) or not options.is_trailing(views["x"].ndim)
    leading = views["x"].ndim - len(options.axis)
    if "scale" in views and options.fp8_block:
        # Spread over all of a row's blocks, or its axes would merge into too few.
        scale, (*outer, columns) = views["scale"], views["x"].shape[leading:]
        blocks = (*scale.shape[:leading], *outer, columns // options.fp8_block)
        views["scale"] = scale.restrided(blocks, scale.strides)
    views = flatten_rows(builder, views, leading, _RESULTS)
    x = views["x"]
    tiling = tile_forward(builder, x, x.shape[-1], costly=costly)
    block_lanes = (options.fp8_block or 0) // tiling.vec
    if tiling.threads < block_lanes <= WARP and WARP % block_lanes == 0:
        vectors = ceil_div(tiling.width, block_lanes * tiling.vec)
        tiling = replace(tiling, threads=block_lanes, vectors=vectors)
    tiling = with_rows(tiling, x, _THREADS)

    y_dtype = options.dtype or x.dtype
    finds_scale = "scale" not in views and options.fp8_scale is None
    if options.fp8_block and not _stores_blocks(tiling, options.fp8_block, finds_scale):
        unquantized = builder.scratch("y", x.shape, "float32")
        plain = {name: view for name, view in views.items() if "scale" not in name}
        without_fp8 = options._replace(fp8=None, fp8_block=None, fp8_scale=None)
        _launch(builder, plain | {"y": unquantized}, tiling, without_fp8, y_dtype)
        fp8 = GatedOptions(
            fp8=options.fp8, fp8_block=options.fp8_block, fp8_scale=options.fp8_scale
        )
        plan_quantize(builder, unquantized, views, fp8)
    else:
        _launch(builder, views, tiling, options, y_dtype)


def _launch(
    builder: Builder, views: dict[str, View], tiling: Tiling, options: RowNormOptions, y_dtype: str
) -> None:
    output = fp8_output(views, options)
    extents, operands = row_operands(views, _INPUTS + _RESULTS, tiling.vec)
    rows = math.prod(extents)
    ahead = rows_ahead(builder.device, map(views.get, ("x", "residual", "gate")))
    constants = {
        "CENTERED": options.centered,
        "GATE_FIRST": options.gate_first,
        "STEPWISE": options.stepwise,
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
        blocks=ceil_div(rows, tiling.rows) * tiling.parts,
        reductions=2 if output["SCALING"] == "Scaling::row" else 1,
    )
