"""Launches backward.cu, whose first lines say what segments and splits are."""

import math

from normcupy._base.layout import Shape, dense_strides
from normcupy._formula.formula import Formula
from normcupy._formula.graph import in_order
from normcupy.kernels._builder import Builder
from normcupy.kernels._view import BufferView, ceil_div, floor_power_of_two
from normcupy.kernels.rows._backward_code import backward_code
from normcupy.kernels.rows._backward_pipeline import choose_pipeline, shared_sum_bytes
from normcupy.kernels.rows._launch import launch_rows
from normcupy.kernels.rows._operands import row_operands
from normcupy.kernels.rows._tiling import WARP, RowTiling
from normcupy.kernels.rows._traits import reductions_by_pass
from normcupy.kernels.utility._sum import plan_sums

_MOST_ROWS_PER_THREAD = 512  # added in one register, so this bounds the rounding error
# These limits are for the blocks that sum columns.
_FEW_ROWS = 20  # for each thread; with more, a second launch is quicker
_COLUMN_BLOCKS = 96  # a target, which narrow rows approach with more lanes for each column
_MOST_COLUMN_SUMS = 3  # each takes shared memory
_MOST_COLUMN_LANES = 8  # more would leave most of each 32-byte sector unused


def _segment_shape(formula: Formula, views: dict[str, BufferView]) -> Shape:
    """Gives x's leading axes, with length 1 where no parameter varies along them."""
    shapes = [views[name].shape for name in (*formula.parameters, *formula.sums) if name in views]
    return tuple(max([1, *(s[axis] for s in shapes)]) for axis in range(views["x"].ndim - 1))


def _splits_allowed(builder: Builder, formula: Formula, views: dict[str, BufferView]) -> float:
    each = math.prod(_segment_shape(formula, views)) * views["x"].shape[-1]
    return builder.room_for_terms(each * sum(name in views for name in formula.sums))


def _splits(
    builder: Builder,
    formula: Formula,
    views: dict[str, BufferView],
    tiling: RowTiling,
    blocks_per_sm: int,
) -> int:
    multiprocessors, segments = (
        builder.device.multiprocessors,
        math.prod(_segment_shape(formula, views)),
    )
    if tiling.cluster > 2:  # a cluster cannot span GPCs, so some SMs stay idle
        multiprocessors = multiprocessors * 7 // 8
    filling = multiprocessors * blocks_per_sm // (tiling.blocks_per_row * segments)
    splits = max(int(min(filling, _splits_allowed(builder, formula, views))), 1)
    iterations = ceil_div(views["x"].size // tiling.width // segments, tiling.rows_per_block)
    return min(splits * ceil_div(iterations, splits * _MOST_ROWS_PER_THREAD), iterations)


def _sum_job(terms: BufferView, gradient: BufferView) -> tuple[BufferView, BufferView]:
    """Makes a job for `plan_sums`. The terms come as (segments..., splits, width), and the
    gradient's row may have several axes."""
    *segments, splits, _ = terms.shape
    row = gradient.shape[len(segments) :]
    strides = (*terms.strides[:-2], *dense_strides(row), terms.strides[-2])
    return terms.restrided((*segments, *row, splits), strides), gradient[..., None]


def launch_backward(
    builder: Builder,
    kernel: str,
    formula: Formula,
    rows: dict[str, BufferView],
    views: dict[str, BufferView],
    tiling: RowTiling,
) -> None:
    """Plans a formula's launches of backward.cu. `rows` are the `views` with each row as one
    axis."""
    if _splits_allowed(builder, formula, rows) < 1:
        # A gradient summed across segments has no room for its partial sums, so it gets a launch of
        # its own, in which it alone sets the segments.
        for name in formula.sums:
            if name in rows and rows[name].shape[:-1] != _segment_shape(formula, rows):
                needed = ["x", *formula.only([name]).operands()]
                alone = {key: rows[key] for key in needed} | {name: rows.pop(name)}
                with builder.piece():
                    _plan_pass(builder, kernel, formula, alone, views, tiling)
    if any(name in rows for name in formula.results):
        _plan_pass(builder, kernel, formula, rows, views, tiling)


def _plan_pass(
    builder: Builder,
    kernel: str,
    formula: Formula,
    views: dict[str, BufferView],
    unflattened: dict[str, BufferView],
    tiling: RowTiling,
) -> None:
    *leading, width = views["x"].shape
    segment_shape = _segment_shape(formula, views)
    segment_axes = [axis for axis, length in enumerate(segment_shape) if length > 1]
    segments, rows = math.prod(segment_shape), math.prod(leading)
    tiling, pipeline = choose_pipeline(builder, formula, views, tiling, segments)
    if pipeline.rows_ahead:
        splits = ceil_div(rows, tiling.rows_per_block)
    else:
        splits = _splits(builder, formula, views, tiling, pipeline.blocks_per_sm)
    blocks = segments * splits * tiling.blocks_per_row
    is_resident = blocks <= builder.device.multiprocessors * pipeline.blocks_per_sm
    ahead, turn = pipeline.ahead_and_turn(splits, tiling.rows_per_block, is_resident)

    # A lone block could always skip the partial sums, but that is another kernel. Small plain calls
    # keep the usual one, so that a new row count compiles nothing.
    spares_partials = splits == 1 and bool(segment_axes or math.isfinite(builder.scratch_limit))
    by_column = formula.only(formula.sums).only(views)
    traits = (node.primitive for node in in_order(by_column.results.values()))
    is_local = not any(each.reduces or each.pairs or each.needs_place for each in traits)
    is_simple = len(by_column.sums) <= _MOST_COLUMN_SUMS and is_local
    has_column_blocks = tiling.blocks_per_row == 1 and not segment_axes and is_simple
    column_vec = math.gcd(tiling.vec, 2)
    column_lanes = min(
        floor_power_of_two(_COLUMN_BLOCKS * WARP * column_vec // width), _MOST_COLUMN_LANES
    )
    few_rows = has_column_blocks and rows <= _FEW_ROWS * column_lanes * tiling.block // WARP
    sums = []
    for name in formula.sums:
        gradient = views.get(name)
        if not gradient or (spares_partials and gradient.shape[:-1] == segment_shape):
            continue  # one block has each whole sum, so it writes the gradient itself
        if has_column_blocks:
            views[f"whole_{name}"] = gradient
        terms = builder.scratch(
            name, (*segment_shape, 0 if few_rows else splits, width), builder.real
        )
        views[name] = terms.restrided((*segment_shape, width), (*terms.strides[:-2], 1))
        sums.append(_sum_job(terms, unflattened[name]))
    column_blocks = ceil_div(width * column_lanes, WARP * column_vec) if few_rows and sums else 0

    formula = formula.only(views)
    names = dict.fromkeys([*views, *(f"whole_{name}" for name in formula.sums)])
    extents, operands = row_operands(views, list(names), tiling.vec, segment_axes)
    constants = {
        "SUMS": len(formula.sums) * has_column_blocks,
        "HAS_COLUMN_BLOCKS": has_column_blocks and bool(sums),
        "MIN_BLOCKS": pipeline.room_for,
        "PERSISTENT": not pipeline.rows_ahead,
        "LOOKAHEAD": pipeline.lookahead,
        "VOLATILE_LOADS": pipeline.lookahead,
        "PREFETCH_ROWS": pipeline.prefetch_rows,
        "CROSS_PREFETCH": bool(pipeline.cross_lead),
        "SHARED_SUMS": pipeline.shared_sums,
        "COLUMN_VEC": column_vec,
        "COLUMN_LANES": column_lanes,
    }
    scalars = [segments, rows // segments, splits, column_blocks, ahead, turn]
    passes = reductions_by_pass(formula)
    launch_rows(
        builder,
        kernel,
        tiling,
        constants,
        operands,
        extents,
        [*scalars, *formula.used_numbers().values()],
        blocks=blocks + column_blocks,
        reductions=len(passes),
        sums_at_once=max(map(len, passes), default=1),
        formula=backward_code(formula, has_column_blocks),
        skeleton="backward",
        shared_bytes=pipeline.shared_sums * shared_sum_bytes(builder, tiling),
    )
    plan_sums(builder, sums, compile_only=few_rows)
