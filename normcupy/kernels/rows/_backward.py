"""Plans a formula's backward pass."""

import math
from collections.abc import Callable
from dataclasses import replace

from normcupy._base.dtypes import ITEMSIZE
from normcupy._cuda.device import RESIDENT_THREADS
from normcupy._formula.formula import Formula
from normcupy._formula.graph import apply
from normcupy.kernels._builder import Builder
from normcupy.kernels._view import ceil_div
from normcupy.kernels.rows._backward_launch import launch_backward
from normcupy.kernels.rows._backward_pipeline import fits_in_any_batch
from normcupy.kernels.rows._call import (
    Call,
    Views,
    as_rows,
    by_element,
    elementwise_vectors,
    streaming_tables,
    within_shared_memory,
)
from normcupy.kernels.rows._one_pass import launch_one_pass
from normcupy.kernels.rows._pairs import elementwise_pairs, tile_pairs
from normcupy.kernels.rows._peeling import peeling
from normcupy.kernels.rows._tables import plan_gradients
from normcupy.kernels.rows._tiling import (
    LARGEST_BLOCK,
    THREADS,
    WARP,
    RowTiling,
    elementwise_tiling,
    fill_block,
    tile_row,
    tile_softmax,
    vector_length,
    wide_vector_length,
)
from normcupy.kernels.rows._traits import has_special_function, is_bound_by_memory

_ELEMENTS = 16  # for each thread, in float32 arithmetic
_MOST_LOADED = 14  # bytes for each element
_SHORTEST_FULL_ROW = 128  # With fewer threads on a row, their accesses would not coalesce.


def _without_idle_lanes(tiling: RowTiling, has_room: Callable[[RowTiling], bool]) -> RowTiling:
    """Takes an odd number of half vectors if that leaves fewer lanes idle, as in rows of 384 and
    1152. Idle lanes waste arithmetic."""
    if not tiling.is_ragged or tiling.vec < 8:
        return tiling
    half = tiling.vec // 2
    if tiling.threads <= WARP:
        vectors, rest = divmod(tiling.width, tiling.threads * half)
        return tiling if rest else replace(tiling, vec=half, vectors=vectors)
    if tiling.vectors != 2 or tiling.blocks_per_row > 1:
        return tiling
    halved = (
        replace(tiling, vec=half, vectors=n, threads=ceil_div(tiling.width, n * half * WARP) * WARP)
        for n in (3, 5)
    )
    # Shorter accesses cost instructions too, so they must save a tenth of the places.
    gaining = (each for each in halved if 10 * each.places <= 9 * tiling.places)
    return next((each for each in gaining if each.threads <= THREADS and has_room(each)), tiling)


def _is_like_softmax(formula: Formula) -> bool:
    """Whether one gradient comes from two arrays, by a special function and one reduction. A thread
    then has room for twice the usual elements, which share its work for the row."""
    is_small = len(by_element(formula)) <= 2 and len(formula.results) == 1
    return is_small and has_special_function(formula) and len(formula.reductions()) == 1


def _is_crowded(formula: Formula, rows: Views, tiling: RowTiling) -> bool:
    """Whether a warp that has a row to itself would lack the registers to look ahead."""
    loaded = sum(
        rows[name].itemsize for name in by_element(formula) if name not in formula.counters()
    )
    return (tiling.threads, tiling.vectors, tiling.vec) == (WARP, 3, 8) and loaded > _MOST_LOADED


def _tile(call: Call, builder: Builder, formula: Formula, rows: Views) -> RowTiling:
    """Chooses the tiling. The count of rows plays no part, so the batch never changes a row's
    gradient."""
    x, elements = rows["x"], _ELEMENTS * 4 // ITEMSIZE[builder.real]
    is_float32 = x.dtype == builder.real == "float32"

    def tiled(block: int, most: int = elements) -> RowTiling:
        width, more = x.shape[-1], elements * 3 // 2
        vec = vector_length(width, x.itemsize)
        preferred = elements if call.trailing else more
        # With more float32 elements, an iteration would be too long for cross prefetching.
        in_warp = elements if is_float32 and call.trailing else more
        return tile_row(
            width, vec, builder.device, preferred=preferred, in_warp=in_warp, most=most, block=block
        )

    def has_room(other: RowTiling) -> bool:
        full = other.filling(LARGEST_BLOCK)
        is_light = is_bound_by_memory(formula) and fits_in_any_batch(builder, formula, rows, full)
        return is_light or other.vec * other.vectors <= elements

    tiling = tiled(THREADS)
    if call.pairing:
        tiling = tile_pairs(builder, tiling, call.pairing)
    elif _is_like_softmax(formula) and x.shape[-1] >= _SHORTEST_FULL_ROW:
        # Partial sums are stored in whole vectors.
        fitted = vector_length if formula.sums else wide_vector_length
        tiling = tile_softmax(builder, x, fitted(x.shape[-1], x.itemsize), math.inf)
    elif is_bound_by_memory(formula) and fits_in_any_batch(
        builder, formula, rows, large := tiled(LARGEST_BLOCK)
    ):
        fuller = tiled(LARGEST_BLOCK, 2 * elements)
        spares_launches = large.multi_launch and not fuller.multi_launch
        is_fuller = spares_launches and fits_in_any_batch(builder, formula, rows, fuller)
        tiling = fuller if is_fuller else large
        # A large block of float32 vectors has no registers to look ahead, but each of a pair has.
        is_large = tiling.blocks_per_row == 1 and tiling.threads > THREADS and tiling.vectors == 4
        if is_float32 and is_large and builder.device.largest_cluster > 1:
            tiling = replace(tiling, vectors=2, blocks_per_row=2)
    elif _is_crowded(formula, rows, tiling):
        tiling = replace(tiling, vectors=1, threads=tiling.vectors * WARP)
        return within_shared_memory(builder, formula, fill_block(tiling, x, THREADS * 3 // 2))
    tiling = tiling if call.pairing else _without_idle_lanes(tiling, has_room)
    return within_shared_memory(builder, formula, fill_block(tiling, x, THREADS))


def plan_backward(call: Call, builder: Builder, views: Views) -> None:
    """Plans the backward pass. The kernel sums a gradient over rows, or over the whole row. Where a
    gradient needs both, or a sum over part of the row, the kernel leaves terms in scratch."""
    formula, pairing, leading = call.formula, call.pairing, call.leading
    shape, width = views["x"].shape, math.prod(views["x"].shape[leading:])
    results, per_row, jobs = dict(formula.results), [], []
    for name, node in formula.results.items():
        gradient = views[name]
        if math.prod(gradient.shape[leading:]) == 1 < width:
            results[name] = apply("row_sum", node)
            per_row.append(name)
            stored = shape[:leading] + gradient.shape[leading:]
        else:
            stored = gradient.shape[:leading] + shape[leading:]
        if stored != gradient.shape or gradient.table:
            views[name] = builder.scratch(name, stored, builder.real)
            jobs.append((views[name], gradient))
    formula = replace(formula, results=results, per_row=tuple(per_row))
    rows = as_rows(views, leading, by_element(formula))
    if formula.reductions() or formula.sums:
        tiling = _tile(call, builder, formula, rows)
        formula = streaming_tables(formula, rows) if pairing else formula
        launch_backward(builder, call.kernel, formula, rows, views, tiling)
    else:
        vectors = elementwise_vectors(formula, rows["x"])
        each = {name: apply("each_element", node) for name, node in results.items()}
        formula, tiling = replace(formula, results=each), elementwise_tiling(rows["x"], vectors)
        if pairing:
            tiling = elementwise_pairs(tiling, pairing, THREADS)
        elif peeled := peeling(formula, rows):
            rows, tiling = peeled
        # Left alone, the compiler would give a peeled row's ends so many registers that only two
        # blocks fit.
        is_light = tiling.peeled and len(formula.streamed()) == 1 and builder.real == "float32"
        per_sm = RESIDENT_THREADS // THREADS if is_light else 1
        launch_one_pass(
            builder, call.kernel, formula, rows, tiling, threads=THREADS, blocks_per_sm=per_sm
        )
    plan_gradients(builder, jobs, views)
