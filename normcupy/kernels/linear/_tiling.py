"""Chooses how blocks and threads share a product's weights."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from normcupy._base.layout import VECTOR_BYTES
from normcupy.kernels._builder import Builder, Constants
from normcupy.kernels._view import BufferView, ceil_div, ceil_power_of_two
from normcupy.kernels.rows._tiling import WARP, RowTiling, vector_length

MOST_ROWS = 8
TILE = 8  # rows of a weight
_LANES = WARP // TILE  # on each of those rows
_NARROW = 1024  # Up to this width, a block of 16 warps would leave each too little.
_WIDEST_IN_SMALL_BLOCK = 4096  # A wider prologue would not fit its threads' 64 registers.
_LOADS = 8  # vectors that a thread has in flight
_PROLOGUE_VECTORS = 4  # for each thread
_L2_SHARE_PREFETCHED = 8  # Weights that are larger than an eighth of L2 lose by a prefetch.

Weights = Sequence[Sequence[BufferView]]  # for each branch


class Tiling(NamedTuple):
    """How blocks walk over the weights. panel.cuh and linear.cu give each constant's meaning."""

    rows: int
    vec: int
    tensor_cores: bool
    tiles: int
    depth: int
    prefetches: bool
    min_blocks: int
    threads: int
    blocks: tuple[int, ...]  # for each branch

    def constants(self) -> Constants:
        return {name.upper(): getattr(self, name) for name in self._fields[:-2]}

    def __str__(self) -> str:
        how = "tensor cores" if self.tensor_cores else "fma"
        return f"{TILE * self.tiles} columns at a time, {self.depth} x {self.vec} deep, by {how}"


def _share_blocks(weights: Weights, tiles: int, most: int) -> tuple[int, ...]:
    """Gives each branch as many blocks as let all finish after about the same work."""
    panels = [(ceil_div(own[0].shape[0], TILE * tiles), len(own)) for own in weights]
    most = max(most, len(weights))
    least = ceil_div(sum(count * together for count, together in panels), most)
    shares = (
        tuple(ceil_div(count, max(work // together, 1)) for count, together in panels)
        for work in itertools.count(least)
    )
    return next(each for each in shares if sum(each) <= most)


def tile(builder: Builder, h: BufferView, weights: Weights, *, has_prologue: bool) -> Tiling:
    """One row of h is best served by many small blocks. Several rows take large blocks, since each
    block must compute or read all of h. So do low weights, which have few tiles to share out."""
    device, width, every = builder.device, h.shape[-1], [*itertools.chain(*weights)]
    vec, together = vector_length(width, min(w.itemsize for w in every)), max(map(len, weights))
    is_16_bit = {h.dtype, *(each.dtype for each in every)} in ({"float16"}, {"bfloat16"})
    tensor_cores = is_16_bit and vec * h.itemsize == VECTOR_BYTES and device.capability >= 80
    tensor_cores &= builder.real == "float32"
    rows = 1 if h.size == width else MOST_ROWS
    tiles_per_sm = sum(ceil_div(own[0].shape[0], TILE) for own in weights) / device.multiprocessors

    if not tensor_cores:
        warps, per_sm, tiles, loads = 8, 2, 1, _LOADS
    elif rows == 1 and (width <= _WIDEST_IN_SMALL_BLOCK if has_prologue else tiles_per_sm > 4):
        # With no prologue, h takes half of the registers that the weights would have.
        warps, per_sm, tiles, loads = 8, 4, 1, _LOADS if has_prologue else _LOADS // 2
    else:
        warps, per_sm = (8, 2) if width <= _NARROW else (16, 1)
        tiles, loads = 2 if tiles_per_sm > per_sm and together < 3 else 1, _LOADS
    steps = ceil_div(width, _LANES * vec * warps)
    depth = ceil_div(steps, ceil_div(steps, max(loads // (tiles * together), 1)))

    weight_bytes = sum(each.size * each.itemsize for each in every)
    prefetches = weight_bytes <= device.l2_bytes // _L2_SHARE_PREFETCHED
    blocks = _share_blocks(weights, tiles, per_sm * device.multiprocessors)
    # A block that leaves half of the registers free lets the next kernel start beside it.
    is_light = not has_prologue and depth * (tiles * together + 1) <= _LOADS
    room = max(per_sm, 2 * is_light)
    return Tiling(rows, vec, tensor_cores, tiles, depth, prefetches, room, warps * WARP, blocks)


def row_bytes(h: BufferView) -> int:
    """Pads h's rows in shared memory, so that two that are read together use different banks."""
    return ceil_div(h.shape[-1] * h.itemsize, 128) * 128 + 64


def tile_prologue(builder: Builder, h: BufferView, tiling: Tiling) -> RowTiling | None:
    """Shares h's rows among a block's threads, if its registers and shared memory hold them."""
    width, block = h.shape[-1], tiling.threads
    vectors = width // tiling.vec
    threads = max(block // tiling.rows, ceil_power_of_two(ceil_div(vectors, _PROLOGUE_VECTORS)))
    if threads > block or tiling.rows * row_bytes(h) > builder.device.shared_bytes // 2:
        return None
    return RowTiling(width, tiling.vec, ceil_div(vectors, threads), threads).filling(block)
