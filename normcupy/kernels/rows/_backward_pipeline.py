"""Fits backward.cu to an SM: what a thread keeps in registers, and how far ahead it loads."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

from normcupy._base.dtypes import ITEMSIZE
from normcupy._base.layout import VECTOR_BYTES
from normcupy._cuda.device import H100, STATIC_SHARED_BYTES
from normcupy._formula.formula import Formula
from normcupy._formula.graph import Varies, in_order, leaves
from normcupy.kernels._builder import Builder
from normcupy.kernels._view import BufferView, ceil_div
from normcupy.kernels.rows._launch import rows_ahead
from normcupy.kernels.rows._tiling import LARGEST_BLOCK, SMALL_BLOCK, THREADS, WARP, RowTiling
from normcupy.kernels.rows._traits import (
    has_special_function,
    is_bound_by_memory,
    reductions_by_pass,
)

Views = Mapping[str, BufferView]
# Memory runs fastest with about this many bytes in flight on each SM. With twice as many, some SMs
# pull ahead and the others finish late.
_BYTES_IN_FLIGHT = 32 << 10
# Blocks that prefetch for each other do best this far ahead, in bytes that an SM writes meanwhile.
# That is on an H100, and it grows with the bandwidth.
# A third further, they take up to 1.3 times as long. So only Hopper, which was measured, does it.
_CROSS_LEAD_BYTES = 15.5 * 1024
_CROSS_CAPABILITY = 90
_LEAST_LEAD = 1.1  # in iterations; lookahead loads the next one's rows anyway
# Each iteration, the block that a block prefetches for moves on by this share of the splits. The
# golden ratio soon brings every block near every other.
_TURN = 0.382
_MOST_BLOCKS = 3  # on an SM
_OTHER_REGISTERS = 30  # addresses, indices and sums
_SPILLED_REGISTERS = 6  # With fast memory, more blocks that all look ahead are worth this many.
_ENOUGH_AHEAD = 36 << 10  # With more bytes of lookahead on an SM, such memory needs no prefetch.
_USUAL_STREAMS = 4  # the arrays read or written per row that _OTHER_REGISTERS allows for


class Pipeline(NamedTuple):
    blocks_per_sm: int
    room_for: int  # how many blocks on an SM the registers must leave room for
    lookahead: bool  # whether the next row is loaded into registers before this one is reduced
    prefetch_rows: int
    shared_sums: int = 0  # how many of the parameters' gradients are summed in shared memory
    cross_lead: float = 0  # how many iterations ahead blocks prefetch for each other, if they do
    rows_ahead: int = 0  # how far ahead blocks prefetch if they are not persistent

    def ahead_and_turn(self, splits: int, slots: int, is_resident: bool) -> tuple[int, int]:
        """Gives backward.cu's `ahead` and `turn`. Blocks prefetch for each other only if all run at
        once."""
        if self.rows_ahead:
            return self.rows_ahead, 0
        if not (self.cross_lead and is_resident):
            return self.prefetch_rows * splits * slots, 0
        turn = next(n for n in itertools.count(int(splits * _TURN)) if math.gcd(n, splits) == 1)
        return round(self.cross_lead * splits * slots), turn % splits * slots


def _registers(
    builder: Builder, formula: Formula, views: Views, tiling: RowTiling, lookahead: bool
) -> float:
    """Estimates the fewest registers that a thread needs."""
    formula, words = formula.only(views), ITEMSIZE[builder.real] // 4
    loaded = 0.0
    for node in formula.arrays():
        copies = 1 + (lookahead and node.detail not in formula.parameters)
        if node.varies == Varies.BY_ELEMENT:
            loaded += copies * tiling.vectors * max(views[node.detail].itemsize * tiling.vec / 4, 1)
    # The compiler recomputes cheap values in each pass, but keeps a special function and its slope,
    # and both columns of a pair. With lookahead it also keeps one value that the passes share.
    # A mask has no slope.
    special = (node for node in in_order(formula.results.values()) if node.primitive.is_special)
    kept = max((2 - node.primitive.is_condition for node in special), default=0)
    kept += bool(formula.pairing())
    unpacked = tiling.vectors * tiling.vec * ((len(formula.sums) + kept) * words + lookahead)
    streams = len(formula.streamed()) + len(formula.results) - len(formula.sums)
    extra = max(streams - _USUAL_STREAMS, 0) * (8 if lookahead else 2)
    return loaded + unpacked + _OTHER_REGISTERS * words + extra


def _register_limit(threads: int) -> int:
    """Gives the most registers that each thread may have. Each of an SM's four schedulers has 512
    for each lane."""
    return min(512 // ceil_div(threads, 128), 255)


def _fits_in_registers(
    builder: Builder,
    formula: Formula,
    views: Views,
    tiling: RowTiling,
    blocks: int = 1,
    lookahead: bool = False,
) -> bool:
    needed = _registers(builder, formula, views, tiling, lookahead)
    return needed <= _register_limit(blocks * tiling.block)


def fits_in_any_batch(builder: Builder, formula: Formula, views: Views, tiling: RowTiling) -> bool:
    """Whether one block of a formula that `is_bound_by_memory` has enough registers. A lone row
    does not show which gradients are summed over rows, so all but one are taken to be."""
    words = ITEMSIZE[builder.real] // 4
    arrays = (views[node.detail] for node in formula.arrays() if node.varies == Varies.BY_ELEMENT)
    loaded = tiling.vectors * sum(max(view.itemsize * tiling.vec / 4, 1) for view in arrays)
    sums = tiling.vectors * tiling.vec * (len({*formula.results.values()}) - 1) * words
    return loaded + sums + _OTHER_REGISTERS * words <= _register_limit(tiling.block)


def shared_sum_bytes(builder: Builder, tiling: RowTiling) -> int:
    return tiling.block * tiling.vectors * tiling.vec * ITEMSIZE[builder.real]


def _shared_sums(builder: Builder, formula: Formula, views: Views, tiling: RowTiling) -> int:
    """Counts the sums to move to shared memory, to free the registers that a lone block lacks. The
    sums' bits stay the same."""
    lacking = _registers(builder, formula, views, tiling, False) - _register_limit(tiling.block)
    each = shared_sum_bytes(builder, tiling)
    room = (builder.device.shared_bytes - STATIC_SHARED_BYTES) // each
    wanted = math.ceil(lacking * 4 * tiling.block / each)
    return max(min(wanted, room, len(formula.only(views).sums)), 0)


def _cross_lead(builder: Builder, formula: Formula, views: Views, elements: int) -> float:
    """Gives how many iterations ahead blocks should prefetch for each other, or 0 if that gains
    nothing. An SM takes `elements` in each iteration."""
    formula = formula.only(views)
    stored = (name for name in formula.results if name not in (*formula.sums, *formula.per_row))
    written = sum(views[name].itemsize for name in stored)
    read = sum(views[name].itemsize for name in formula.streamed())
    scale = builder.device.bandwidth / H100.bandwidth
    lead = scale * _CROSS_LEAD_BYTES / (elements * max(written, read / 3, 1))
    is_one_pass = len(reductions_by_pass(formula)) <= 1
    shortest = 0.92 if builder.device.has_fast_memory else 0.95
    return max(lead, _LEAST_LEAD) if is_one_pass and shortest < lead < 3 * scale else 0


def _without_persisting(
    builder: Builder, formula: Formula, views: Views, tiling: RowTiling
) -> Pipeline | None:
    """Gives each row a place in a block of its own, if no gradient is summed over rows. Blocks then
    hide each other's loads, so two must fit on an SM."""
    formula = formula.only(views)
    most = _MOST_BLOCKS if tiling.block <= THREADS else 2
    fitting = [n for n in (2, most) if _fits_in_registers(builder, formula, views, tiling, n)]
    # Small blocks wait long for their cluster, and five of them are worth some recomputing.
    is_small = tiling.cluster > 1 and tiling.block <= SMALL_BLOCK
    fitting += [5] if is_small and _fits_in_registers(builder, formula, views, tiling, 4) else []
    if formula.sums or tiling.column_major or tiling.multi_launch or not fitting:
        return None
    streamed = (views[name] for name in formula.streamed() if name not in formula.tables)
    ahead = rows_ahead(builder.device, streamed)
    return Pipeline(fitting[-1], fitting[-1], lookahead=False, prefetch_rows=1, rows_ahead=ahead)


def _is_narrow(views: Views, tiling: RowTiling) -> bool:
    """Whether accesses are so narrow that instructions limit them, and not memory."""
    return tiling.column_major or tiling.vec * views["x"].itemsize < 8


def _has_fast_rows(builder: Builder, formula: Formula, views: Views, tiling: RowTiling) -> bool:
    """Whether memory can bring rows faster than one usual block on an SM issues instructions."""
    is_slow = _is_narrow(views, tiling) or formula.pairing() or tiling.multi_launch
    return builder.device.has_fast_memory and tiling.cluster <= 2 and not is_slow


def _all_look_ahead(
    builder: Builder, formula: Formula, views: Views, tiling: RowTiling, blocks: int
) -> bool:
    needed = _registers(builder, formula, views, tiling, True) - _SPILLED_REGISTERS
    return needed <= _register_limit(blocks * tiling.block)


def _awaited_bytes(formula: Formula, views: Views, tiling: RowTiling) -> int:
    """Counts the bytes that a block loads before it can reduce its rows."""
    awaited = {node.detail for node in leaves(formula.reductions(), "array")} - {*formula.tables}
    names = [name for name in formula.streamed() if name in awaited and name in views]
    return tiling.block_elements * sum(views[name].itemsize for name in names)


def _occupancy(
    builder: Builder, formula: Formula, views: Views, tiling: RowTiling
) -> tuple[RowTiling, int, bool]:
    """Gives the blocks' tiling, how many of them an SM runs, and whether they look ahead."""
    if _has_fast_rows(builder, formula, views, tiling):
        if _all_look_ahead(builder, formula, views, tiling, 2):
            return tiling, 2, True
        small = tiling.filling(SMALL_BLOCK)
        if tiling.threads == WARP and _all_look_ahead(builder, formula, views, small, _MOST_BLOCKS):
            return small, _MOST_BLOCKS, True
    # Narrow accesses want more warps.
    narrow = _is_narrow(views, tiling)
    # A long formula in a small block wants more warps too, if it stalls on masks or on its cluster.
    stalls = tiling.cluster > 1 or tiling.is_ragged
    long = len(formula.streamed()) > 3 and tiling.block < THREADS and stalls
    # So does RoPE on the short rows of heads, where lookahead took 1.4 times as long.
    rotates_heads = bool(formula.pairing()) and tiling.rows_per_block > 1
    loads_little = 2 * _awaited_bytes(formula, views, tiling) < _BYTES_IN_FLIGHT * 0.9
    wants_two = narrow or long or rotates_heads or loads_little
    # A second block hides the loads as well as lookahead does.
    if wants_two and _fits_in_registers(builder, formula, views, tiling, 2):
        return tiling, 2, False
    return tiling, 1, not narrow and _fits_in_registers(builder, formula, views, tiling, 1, True)


def _persisting(
    builder: Builder, formula: Formula, views: Views, tiling: RowTiling, segments: int
) -> tuple[RowTiling, Pipeline]:
    tiling, blocks_per_sm, lookahead = _occupancy(builder, formula, views, tiling)
    elements = blocks_per_sm * tiling.block_elements
    # Prefetching for each other helps where memory is the limit and all SMs share one run of rows.
    is_costly = _is_narrow(views, tiling) or has_special_function(formula) or formula.pairing()
    is_one_run = segments == 1 and tiling.cluster <= 2 and not tiling.multi_launch
    suits_cross = builder.device.capability == _CROSS_CAPABILITY and is_one_run and not is_costly
    cross_lead = 0.0
    # Without lookahead it took a tenth longer, and with another block up to a quarter.
    if suits_cross and _fits_in_registers(builder, formula, views, tiling, blocks_per_sm, True):
        cross_lead = _cross_lead(builder, formula, views, elements)
        lookahead |= bool(cross_lead)
    # This is with one row for each slot.
    in_flight = blocks_per_sm * _awaited_bytes(formula, views, tiling) / _BYTES_IN_FLIGHT
    if lookahead and _has_fast_rows(builder, formula, views, tiling):
        sizes = [views[name].itemsize for name in formula.only(views).streamed()]
        prefetch_rows = 1 if formula.counters() else 2
        # A plain float32 norm still gains a twentieth from cross prefetching.
        if elements * sum(sizes) > _ENOUGH_AHEAD and not (cross_lead and sizes == [4, 4]):
            prefetch_rows, cross_lead = 0, 0
    elif tiling.column_major or (lookahead and in_flight >= 1 and tiling.cluster <= 2):
        prefetch_rows = 0
    else:  # Large clusters leave some SMs idle, so the others need more bytes in flight.
        prefetch_rows = 2 if in_flight <= 0.65 or tiling.cluster > 4 else 1
    shared_sums = _shared_sums(builder, formula, views, tiling)
    # A few short rows take so little time that the next kernel should find room to start.
    has_room = _fits_in_registers(builder, formula, views, tiling, 2, lookahead)
    room_for = max(2 if tiling.rows_per_block > 1 and has_room else 1, blocks_per_sm)
    pipeline = Pipeline(blocks_per_sm, room_for, lookahead, prefetch_rows, shared_sums, cross_lead)
    return tiling, pipeline


def choose_pipeline(
    builder: Builder, formula: Formula, views: Views, tiling: RowTiling, segments: int
) -> tuple[RowTiling, Pipeline]:
    """Gives the pipeline, and the tiling with as many rows to a block as suit it."""
    if segments == 1 and (pipeline := _without_persisting(builder, formula, views, tiling)):
        return tiling, pipeline
    tiling, pipeline = _persisting(builder, formula, views, tiling, segments)
    # One block with two rows leaves half the partial sums of two with one. But its SM idles at each
    # barrier, which only a light formula with whole vectors and lookahead can afford.
    is_light = is_bound_by_memory(formula) and tiling.vec * views["x"].itemsize == VECTOR_BYTES
    has_one_row = tiling.rows_per_block == tiling.blocks_per_row == 1
    would_spill = 2 * tiling.block > LARGEST_BLOCK and pipeline.cross_lead
    are_two = pipeline.blocks_per_sm == 2 and pipeline.lookahead and segments == 1
    if is_light and has_one_row and are_two and formula.only(views).sums and not would_spill:
        return tiling.filling(2 * tiling.block), pipeline._replace(blocks_per_sm=1, room_for=1)
    return tiling, pipeline
