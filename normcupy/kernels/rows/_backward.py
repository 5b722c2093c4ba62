"""Plans the row norms' backward pass. backward.cu says what segments and splits are."""

import math
from typing import NamedTuple

from normcupy import _definitions
from normcupy._dtypes import ITEMSIZE
from normcupy._formula.formula import Formula
from normcupy._formula.graph import in_order, leaves
from normcupy._layout import Shape, dense_strides
from normcupy._options import RowNormOptions
from normcupy.kernels._builder import Builder
from normcupy.kernels._view import BufferView, ceil_div, floor_power_of_two
from normcupy.kernels.rows._backward_code import backward_code, reductions_by_pass
from normcupy.kernels.rows._launch import launch_rows
from normcupy.kernels.rows._operands import flatten_rows, row_operands
from normcupy.kernels.rows._tiling import (
    LARGEST_BLOCK,
    WARP,
    RowTiling,
    fill_block,
    tile_row,
    vector_length,
)
from normcupy.kernels.utility._sum import plan_sums

_THREADS = 256
_ELEMENTS = 16  # for each thread, in float32 arithmetic
# Memory runs fastest with about this many bytes in flight on each SM. With twice as many, some SMs
# pull ahead and the others finish late.
_BYTES_IN_FLIGHT = 32 << 10
_OTHER_REGISTERS = 30  # addresses, indices and sums
_MOST_ROWS_PER_THREAD = 512  # added in one register, so this bounds the rounding error
# For the blocks that sum columns.
_FEW_ROWS = 10  # for each thread; with more, a second launch is quicker
_COLUMN_BLOCKS = 128  # the aim; narrow rows near it with more lanes to a column
_MOST_COLUMN_SUMS = 3  # each takes shared memory
_MOST_COLUMN_LANES = 4  # more would leave part of each 32-byte sector unused


class _PipelineConfig(NamedTuple):
    blocks_per_sm: int
    lookahead: bool  # whether the next row is loaded into registers before this one is reduced
    prefetch_rows: int


def _activates(formula: Formula) -> bool:
    return any(node.op == "sigmoid" for node in in_order(formula.results.values()))


def _registers(
    builder: Builder,
    formula: Formula,
    views: dict[str, BufferView],
    tiling: RowTiling,
    lookahead: bool,
) -> float:
    """An estimate of the fewest registers that a thread needs."""

    def packed(*names: str) -> float:
        return sum(max(views[n].itemsize * tiling.vec / 4, 1) for n in names if n in views)

    words = ITEMSIZE[builder.real] // 4
    kept = sum(name in views for name in formula.sums) + 2 * _activates(formula)
    held = [node.detail for node in formula.only(["dx"]).arrays()]
    loaded = packed(*formula.streamed()) * (1 + lookahead)
    loaded += packed(*(name for name in formula.parameters if name in held))
    return tiling.vectors * (loaded + tiling.vec * words * kept) + _OTHER_REGISTERS * words


def _register_limit(threads: int) -> int:
    """Each of an SM's four schedulers has 512 registers for each lane."""
    return min(512 // ceil_div(threads, 128), 255)


def tile_backward(
    builder: Builder, x: BufferView, trailing: bool, block: int, fullness: int = 1
) -> RowTiling:
    """Once a block has `block` threads, each takes up to `fullness` times the usual elements."""
    width, elements = x.shape[-1], _ELEMENTS * 4 // ITEMSIZE[builder.real]
    return tile_row(
        width,
        vector_length(width, x.itemsize),
        builder.device,
        preferred=elements if trailing else elements * 3 // 2,
        in_warp=elements * 3 // 2,
        most=fullness * elements,
        block=block,
    )


def _tile(
    builder: Builder, formula: Formula, views: dict[str, BufferView], trailing: bool
) -> RowTiling:
    """Depends on the width, x's dtype and the options alone, so that dx is batch-invariant."""
    x = views["x"]
    # An activation needs more registers than a thread of the largest block has.
    tiling = tile_backward(builder, x, trailing, _THREADS if _activates(formula) else LARGEST_BLOCK)
    if tiling.multi_launch and not _activates(formula):
        fuller = tile_backward(builder, x, trailing, LARGEST_BLOCK, 2)
        needed = _registers(builder, formula, views, fuller, False)
        if not fuller.multi_launch and needed <= _register_limit(fuller.block):
            tiling = fuller
    return fill_block(tiling, x, _THREADS)


def _pipeline_config(
    builder: Builder, formula: Formula, views: dict[str, BufferView], tiling: RowTiling
) -> _PipelineConfig:
    awaited = [node.detail for node in leaves(formula.reductions(), "array")]
    first_pass = [name for name in formula.streamed() if name in awaited and name in views]
    element_bytes = sum(views[name].itemsize for name in first_pass)
    block_bytes = tiling.rows_per_block * tiling.width // tiling.blocks_per_row * element_bytes

    def fits(blocks: int, lookahead: bool) -> bool:
        # Lookahead also takes a register for each element, to keep what both passes use.
        needed = (
            _registers(builder, formula, views, tiling, lookahead)
            + lookahead * tiling.vectors * tiling.vec
        )
        return needed <= _register_limit(blocks * tiling.block)

    # Narrow accesses are bound by instructions, not by memory, and want more warps.
    narrow = tiling.column_major or tiling.vec * views["x"].itemsize < 8
    # So is a long formula in a small block, if it stalls on masks or on its cluster.
    stalls = tiling.cluster > 1 or tiling.is_ragged
    long = len(formula.streamed()) > 3 and tiling.block < _THREADS and stalls
    wants_two = narrow or long or 2 * block_bytes < _BYTES_IN_FLIGHT * 0.9
    blocks_per_sm = 2 if wants_two and fits(2, False) else 1
    lookahead = blocks_per_sm == 1 and not narrow and fits(1, True)  # a second block does as well
    in_flight = blocks_per_sm * block_bytes / _BYTES_IN_FLIGHT  # by one row for each slot
    if tiling.column_major or (lookahead and in_flight >= 1 and tiling.cluster <= 2):
        return _PipelineConfig(blocks_per_sm, lookahead, 0)
    # Large clusters leave some SMs idle, so the others need more bytes in flight.
    too_few_bytes_in_flight = in_flight <= 0.65 or tiling.cluster > 4
    return _PipelineConfig(blocks_per_sm, lookahead, 2 if too_few_bytes_in_flight else 1)


def _segment_shape(formula: Formula, views: dict[str, BufferView]) -> Shape:
    """x's leading axes, with length 1 where no parameter varies along them."""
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
    """Terms come as (segments..., splits, width); the gradient's row may have several axes."""
    *segments, splits, _ = terms.shape
    row = gradient.shape[len(segments) :]
    strides = (*terms.strides[:-2], *dense_strides(row), terms.strides[-2])
    return terms.restrided((*segments, *row, splits), strides), gradient[..., None]


def plan_backward(builder: Builder, views: dict[str, BufferView], options: RowNormOptions) -> None:
    dtypes = {name: view.dtype for name, view in views.items()}
    formula = _definitions.row_norm_backward(dtypes, options)
    rows = flatten_rows(views, len(options.axis))
    tiling = _tile(builder, formula, rows, options.is_trailing(views["x"].ndim))
    plan_formula_backward(builder, "row_norm_backward", formula, rows, views, tiling)


def plan_formula_backward(
    builder: Builder,
    kernel: str,
    formula: Formula,
    rows: dict[str, BufferView],
    views: dict[str, BufferView],
    tiling: RowTiling,
) -> None:
    """`rows` are the `views` with each row as one axis."""
    if _splits_allowed(builder, formula, rows) < 1:
        # A gradient summed across segments has no room for its partial sums, so it gets a launch of
        # its own, in which it alone sets the segments.
        for name in formula.sums:
            if name in rows and rows[name].shape[:-1] != _segment_shape(formula, rows):
                needed = ["x", *(node.detail for node in formula.only([name]).arrays())]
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
    pipeline = _pipeline_config(builder, formula, views, tiling)
    segment_shape, splits = (
        _segment_shape(formula, views),
        _splits(builder, formula, views, tiling, pipeline.blocks_per_sm),
    )
    segment_axes = [axis for axis, length in enumerate(segment_shape) if length > 1]
    segments, rows = math.prod(segment_shape), math.prod(leading)

    # A lone block could always skip the partial sums, but that is another kernel. Small plain calls
    # keep the usual one, so that a new row count compiles nothing.
    spares_partials = splits == 1 and bool(segment_axes or math.isfinite(builder.scratch_limit))
    by_column = formula.only(formula.sums).only(views)
    is_local = not by_column.reductions() and not by_column.pairing()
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
        "MIN_BLOCKS": pipeline.blocks_per_sm,
        "LOOKAHEAD": pipeline.lookahead,
        "VOLATILE_LOADS": pipeline.lookahead,
        "PREFETCH_ROWS": pipeline.prefetch_rows,
        "COLUMN_VEC": column_vec,
        "COLUMN_LANES": column_lanes,
    }
    passes = reductions_by_pass(formula)
    launch_rows(
        builder,
        kernel,
        tiling,
        constants,
        operands,
        extents,
        [segments, rows // segments, splits, column_blocks, *formula.used_numbers().values()],
        blocks=segments * splits * tiling.blocks_per_row + column_blocks,
        reductions=len(passes),
        sums_at_once=max(map(len, passes), default=1),
        formula=backward_code(formula, has_column_blocks),
        skeleton="backward",
    )
    plan_sums(builder, sums, compile_only=few_rows)
