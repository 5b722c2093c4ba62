"""Plans the row norms."""

import math
from dataclasses import replace

from normcupy._dtypes import ITEMSIZE, narrower
from normcupy._options import GatedOptions, RowNormOptions
from normcupy.kernels._builder import TUNE, Builder, Type
from normcupy.kernels._gated import plan_quantize
from normcupy.kernels._rows import (
    WARP,
    Tiling,
    flatten_rows,
    fp8_output,
    launch_rows,
    pack_length,
    registers_per_element,
    row_operands,
    tile_row,
)
from normcupy.kernels._sum import plan_sums
from normcupy.kernels._view import View, ceil_div, floor_power_of_two

_FORWARD_INPUTS = ("x", "residual", "weight", "bias", "gate", "scale")
_FORWARD_RESULTS = ("y", "total", "found_scale", "mean", "rstd")
_BACKWARD_INPUTS = ("x", "weight", "bias", "gate", "mean", "rstd", "dy", "dtotal")
_BACKWARD_RESULTS = ("dx", "dresidual", "dweight", "dbias", "dgate")

# Fewer adjacent rows than this leave most of a 32-byte sector unused.
_FEWEST_ROWS_FIRST = 4
# A team adds this many rows in one register at most, which bounds the rounding error.
_LONGEST_WALK = 512
# The share of x's size that partial sums may take.
_SCRATCH_SHARE = 0.08


def _normalises_last_axes(ndim: int, options: RowNormOptions) -> bool:
    rank = ndim - options.batch
    return min(axis % rank for axis in options.axis) == rank - len(options.axis)


def _with_rows(tiling: Tiling, x: View, block: int, rows_first_block: int) -> Tiling:
    """Fills a block with rows, across them where they and not the columns are adjacent."""
    rows = min(floor_power_of_two(rows_first_block // tiling.threads), max(TUNE.get("across", 32), block // tiling.threads))
    across = x.strides[-1] not in (0, 1) and 1 in x.strides[:-1]
    if across and tiling.parts == 1 and rows >= _FEWEST_ROWS_FIRST:
        return replace(tiling, rows=rows, rows_first=True)
    return tiling.filling(block)


def _stores_blocks(tiling: Tiling, block: int, finds_scale: bool) -> bool:
    """Whether FP8 blocks are whole packs, and if their peak is needed, a run of one warp's lanes."""
    lanes, rest = divmod(block, tiling.vec)
    return rest == 0 and not (
        finds_scale and (tiling.rows_first or min(tiling.threads, WARP) % lanes)
    )


def plan_forward(builder: Builder, views: dict[str, View], options: RowNormOptions) -> None:
    ndim = views["x"].ndim
    views = flatten_rows(builder, views, ndim - len(options.axis), _FORWARD_RESULTS)
    x = views["x"]
    width, cost = x.shape[-1], registers_per_element(builder)
    tiling = tile_row(
        width,
        pack_length(width, x.itemsize),
        builder.device,
        preferred=TUNE.get("preferred", 16 if _normalises_last_axes(ndim, options) else 32) // cost,
        most=TUNE.get("most", 32) // cost,
        block=TUNE.get("largest", 512),
    )
    tiling = _with_rows(tiling, x, TUNE.get("block", 128), TUNE.get("across_block", 512))

    y_dtype = options.dtype or x.dtype
    finds_scale = "scale" not in views and options.fp8_scale is None
    if options.fp8_block and not _stores_blocks(tiling, options.fp8_block, finds_scale):
        unquantized = builder.scratch("y", x.shape, "float32")
        plain = {name: view for name, view in views.items() if "scale" not in name}
        without_fp8 = options._replace(fp8=None, fp8_block=None, fp8_scale=None)
        _launch_forward(builder, plain | {"y": unquantized}, tiling, without_fp8, y_dtype)
        fp8 = GatedOptions(fp8=options.fp8, fp8_block=options.fp8_block, fp8_scale=options.fp8_scale)
        plan_quantize(builder, unquantized, views, fp8)
    else:
        _launch_forward(builder, views, tiling, options, y_dtype)


def _launch_forward(
    builder: Builder, views: dict[str, View], tiling: Tiling, options: RowNormOptions, y_dtype: str
) -> None:
    output = fp8_output(views, options)
    extents, operands = row_operands(views, _FORWARD_INPUTS + _FORWARD_RESULTS, tiling.vec)
    rows = math.prod(extents)
    width_bytes = tiling.width * views['x'].itemsize
    constants = {
        "CENTERED": options.centered,
        "GATE_FIRST": options.gate_first,
        "STEPWISE": options.stepwise,
        "NormalizedStep": Type(narrower(views.get("residual", views["x"]).dtype, y_dtype)),
        "ResultStep": Type(y_dtype),
        "EARLY_PARAMETERS": TUNE.get("early", tiling.vectors <= 2),
        "AHEAD": TUNE.get("ahead", 0) > 0,
        "MIN_BLOCKS": max(1, TUNE.get("resident", 1) // tiling.block),
        **output,
    }
    launch_rows(
        builder,
        "row_norm_forward",
        tiling,
        constants,
        operands,
        extents,
        [rows, max(1, (TUNE.get('ahead', 0) or 8) * (1 << 20) // (width_bytes)), options.eps, options.weight_offset, options.fp8_scale or 1.0],
        blocks=ceil_div(rows, tiling.rows) * tiling.parts,
        reductions=2 if output["SCALING"] == "Scaling::row" else 1,
    )


def plan_backward(builder: Builder, views: dict[str, View], options: RowNormOptions) -> None:
    ndim = views["x"].ndim
    views = flatten_rows(builder, views, ndim - len(options.axis), _BACKWARD_RESULTS)
    x = views["x"]
    *leading, width = x.shape
    cost = registers_per_element(builder)
    tiling = tile_row(
        width,
        pack_length(width, x.itemsize),
        builder.device,
        preferred=TUNE.get("preferred", 16) // cost,
        most=TUNE.get("most", 16) // cost,
        block=TUNE.get("largest", 512),
    )
    tiling = _with_rows(tiling, x, TUNE.get("block", 256), TUNE.get("across_block", 512))

    parameters = [views[name] for name in ("weight", "bias") if name in views]
    segment_axes = [a for a in range(len(leading)) if any(p.shape[a] > 1 for p in parameters)]
    segment_shape = tuple(n if a in segment_axes else 1 for a, n in enumerate(leading))
    segments = math.prod(segment_shape)
    segment_rows = math.prod(leading) // segments
    gradients = [name for name in ("dweight", "dbias") if name in views]

    resident = max(TUNE.get("resident", 512) // tiling.block, 1)
    multiprocessors = builder.device.multiprocessors
    if tiling.cluster > 2:
        multiprocessors = TUNE.get("cluster_sms", multiprocessors * 7 // 8)
    turns = ceil_div(segment_rows, tiling.rows)
    splits = max(TUNE.get("waves", 1) * multiprocessors * resident // (tiling.parts * segments), 1)
    if gradients and x.size * x.itemsize > builder.device.l2_bytes:
        partial_bytes = len(gradients) * ITEMSIZE[builder.real]
        splits = min(splits, max(int(_SCRATCH_SHARE * segment_rows * x.itemsize / partial_bytes), 1))
    splits *= ceil_div(turns, splits * _LONGEST_WALK)
    splits = min(splits, turns)
    if TUNE.get("even", True):
        splits = ceil_div(turns, ceil_div(turns, splits))

    sums = []
    for name in gradients:
        gradient = views[name]
        if segment_axes and splits == 1 and gradient.shape[:-1] == segment_shape:
            continue  # one block has each whole sum, so it writes the gradient itself
        partials = builder.scratch(name, (*segment_shape, splits, width), builder.real)
        without_splits = [*range(len(leading)), len(leading) + 1]
        views[name] = partials.transpose(without_splits)
        sums.append((partials, gradient[..., None].transpose([*without_splits, len(leading)])))

    extents, operands = row_operands(
        views, _BACKWARD_INPUTS + _BACKWARD_RESULTS, tiling.vec, segment_axes
    )
    needs_means = "dx" in views or "dresidual" in views or ("dgate" in views and options.gate_first)
    constants = {
        "CENTERED": options.centered,
        "GATE_FIRST": options.gate_first,
        "MIN_BLOCKS": resident,
        "LOOKAHEAD": TUNE.get("lookahead", True),
        "RECOMPUTE": TUNE.get("recompute", False),
        "PREFETCH_ROWS": TUNE.get("prefetch_rows", 2),
        "PREFETCH_BYTES": TUNE.get("prefetch_bytes", 32),
    }
    launch_rows(
        builder,
        "row_norm_backward",
        tiling,
        constants,
        operands,
        extents,
        [segments, segment_rows, splits, options.weight_offset],
        blocks=segments * splits * tiling.parts,
        reductions=int(needs_means),
    )
    plan_sums(builder, sums, width)
