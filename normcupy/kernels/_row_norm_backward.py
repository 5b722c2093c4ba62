"""Plans the row norms' backward pass. row_norm_backward.cu says what segments and splits are."""

import math
from typing import NamedTuple

from normcupy._dtypes import ITEMSIZE
from normcupy._options import RowNormOptions
from normcupy.kernels._builder import Builder
from normcupy.kernels._rows import (
    LARGEST_BLOCK,
    Tiling,
    flatten_rows,
    launch_rows,
    pack_length,
    row_operands,
    tile_row,
    with_rows,
)
from normcupy.kernels._sum import plan_sums
from normcupy.kernels._view import View, ceil_div

_INPUTS = ("x", "weight", "bias", "gate", "mean", "rstd", "dy", "dtotal")
_RESULTS = ("dx", "dresidual", "dweight", "dbias", "dgate")
_FIRST_PASS = ("x", "dy", "gate")  # what a row's reduction waits for

_THREADS = 256
_ELEMENTS = 16  # for each thread, in float32 arithmetic
# Memory runs fastest with about this much asked for by each multiprocessor. With twice as much,
# some pull ahead and leave the others a tail.
_BYTES_IN_FLIGHT = 32 << 10
_OTHER_REGISTERS = 30  # addresses, indices and sums
_LONGEST_WALK = 512  # rows that a team adds in one register, which bounds the rounding error
_SCRATCH_SHARE = 0.08  # of a large x's size, for partial sums


class _Pace(NamedTuple):
    resident: int  # blocks on each multiprocessor
    lookahead: bool  # whether the next row is loaded into registers before this one is reduced
    prefetch_rows: int


def _registers(builder: Builder, views: dict[str, View], tiling: Tiling, lookahead: bool) -> float:
    """The fewest that a thread can do with."""

    def packed(*names: str) -> float:
        return sum(max(views[n].itemsize * tiling.vec / 4, 1) for n in names if n in views)

    words = ITEMSIZE[builder.real] // 4
    kept = sum(name in views for name in ("dweight", "dbias")) + (2 if "gate" in views else 0)
    loaded = packed(*_FIRST_PASS, "dtotal") * (1 + lookahead) + packed("weight")
    return tiling.vectors * (loaded + tiling.vec * words * kept) + _OTHER_REGISTERS * words


def _register_limit(threads: int) -> int:
    """Each of a multiprocessor's four schedulers has 512 registers for each lane."""
    return min(512 // ceil_div(threads, 128), 255)


def _tile(builder: Builder, views: dict[str, View], trailing: bool) -> Tiling:
    """Depends on the width, x's dtype and the options alone, so that dx does not on the batch."""
    x = views["x"]
    width, elements = x.shape[-1], _ELEMENTS * 4 // ITEMSIZE[builder.real]

    def holding(most: int, block: int) -> Tiling:
        return tile_row(
            width,
            pack_length(width, x.itemsize),
            builder.device,
            preferred=elements if trailing else elements * 3 // 2,
            in_warp=elements * 3 // 2,
            most=most,
            block=block,
        )

    # A gate needs more registers than a thread of the largest block has.
    tiling = holding(elements, _THREADS if "gate" in views else LARGEST_BLOCK)
    if tiling.split and "gate" not in views:
        fuller = holding(2 * elements, LARGEST_BLOCK)
        if not fuller.split and _registers(builder, views, fuller, False) <= _register_limit(
            fuller.block
        ):
            tiling = fuller
    return with_rows(tiling, x, _THREADS)


def _pace(builder: Builder, views: dict[str, View], tiling: Tiling) -> _Pace:
    element_bytes = sum(views[name].itemsize for name in _FIRST_PASS if name in views)
    block_bytes = tiling.rows * tiling.width // tiling.parts * element_bytes

    def fits(blocks: int, lookahead: bool) -> bool:
        # It takes one more for each element to keep what both passes use.
        needed = (
            _registers(builder, views, tiling, lookahead) + lookahead * tiling.vectors * tiling.vec
        )
        return needed <= _register_limit(blocks * tiling.block)

    # Narrow accesses are bound by instructions, not by memory, and want more warps.
    narrow = tiling.rows_first or tiling.vec * views["x"].itemsize < 8
    wants_two = narrow or 2 * block_bytes < _BYTES_IN_FLIGHT * 0.9
    resident = 2 if wants_two and fits(2, False) else 1
    lookahead = resident == 1 and not narrow and fits(1, True)  # a second block does as well
    asked = resident * block_bytes / _BYTES_IN_FLIGHT  # by one row for each team
    if tiling.rows_first or (lookahead and asked >= 1 and tiling.cluster <= 2):
        return _Pace(resident, lookahead, 0)
    # Large clusters leave some multiprocessors idle, so the others must ask for more.
    thirsty = asked <= 0.65 or tiling.cluster > 4
    return _Pace(resident, lookahead, 2 if thirsty else 1)


def _is_large(builder: Builder, x: View) -> bool:
    return x.size * x.itemsize > builder.device.l2_bytes


def _splits(
    builder: Builder, views: dict[str, View], tiling: Tiling, blocks: int, segments: int
) -> int:
    x = views["x"]
    segment_rows = x.size // tiling.width // segments
    turns = ceil_div(segment_rows, tiling.rows)
    splits = max(blocks // (tiling.parts * segments), 1)
    partial_bytes = ITEMSIZE[builder.real] * sum(name in views for name in ("dweight", "dbias"))
    if partial_bytes and _is_large(builder, x):
        splits = min(
            splits, max(int(_SCRATCH_SHARE * segment_rows * x.itemsize / partial_bytes), 1)
        )
    return min(splits * ceil_div(turns, splits * _LONGEST_WALK), turns)


def plan_backward(builder: Builder, views: dict[str, View], options: RowNormOptions) -> None:
    trailing = options.is_trailing(views["x"].ndim)
    views = flatten_rows(builder, views, views["x"].ndim - len(options.axis), _RESULTS)
    *leading, width = views["x"].shape
    tiling = _tile(builder, views, trailing)
    pace = _pace(builder, views, tiling)

    parameters = [views[name] for name in ("weight", "bias") if name in views]
    segment_axes = [a for a in range(len(leading)) if any(p.shape[a] > 1 for p in parameters)]
    segment_shape = tuple(n if a in segment_axes else 1 for a, n in enumerate(leading))
    segments = math.prod(segment_shape)
    multiprocessors = builder.device.multiprocessors
    if tiling.cluster > 2:  # a cluster cannot span the chip's groups of multiprocessors
        multiprocessors = multiprocessors * 7 // 8
    splits = _splits(builder, views, tiling, multiprocessors * pace.resident, segments)

    # Elsewhere a lone block still writes partial sums, so that few rows compile no new kernel.
    spares_partials = splits == 1 and bool(segment_axes or _is_large(builder, views["x"]))
    sums = []
    for name in ("dweight", "dbias"):
        gradient = views.get(name)
        if not gradient or (spares_partials and gradient.shape[:-1] == segment_shape):
            continue  # one block has each whole sum, so it writes the gradient itself
        partials = builder.scratch(name, (*segment_shape, splits, width), builder.real)
        without_splits = [*range(len(leading)), len(leading) + 1]
        views[name] = partials.transpose(without_splits)
        sums.append((partials, gradient[..., None].transpose([*without_splits, len(leading)])))

    extents, operands = row_operands(views, _INPUTS + _RESULTS, tiling.vec, segment_axes)
    needs_means = "dx" in views or "dresidual" in views or ("dgate" in views and options.gate_first)
    constants = {
        "CENTERED": options.centered,
        "GATE_FIRST": options.gate_first,
        "MIN_BLOCKS": pace.resident,
        "LOOKAHEAD": pace.lookahead,
        "PINNED_LOADS": pace.lookahead,
        "PREFETCH_ROWS": pace.prefetch_rows,
    }
    launch_rows(
        builder,
        "row_norm_backward",
        tiling,
        constants,
        operands,
        extents,
        [segments, math.prod(leading) // segments, splits, options.weight_offset],
        blocks=segments * splits * tiling.parts,
        reductions=int(needs_means),
    )
    plan_sums(builder, sums)
