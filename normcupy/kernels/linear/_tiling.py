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
_WARPS, _BLOCKS_PER_SM = 8, 2
_LOADS = 8  # vectors that a thread has in flight
_PROLOGUE_VECTORS = 4  # for each thread
_L2_SHARE_EARLY = 3  # A third of L2 is filled with weights before the PDL wait.

Weights = Sequence[Sequence[BufferView]]  # for each branch


class Tiling(NamedTuple):
    """How blocks walk over the weights. panel.cuh and linear.cu give each constant's meaning."""

    rows: int
    vec: int
    tensor_cores: bool
    tiles: int
    depth: int
    early_batches: int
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


def tile(builder: Builder, h: BufferView, weights: Weights) -> Tiling:
    device, width, every = builder.device, h.shape[-1], [*itertools.chain(*weights)]
    vec, together = vector_length(width, min(w.itemsize for w in every)), max(map(len, weights))
    is_narrow = {h.dtype, *(each.dtype for each in every)} in ({"float16"}, {"bfloat16"})
    tensor_cores = is_narrow and vec * h.itemsize == VECTOR_BYTES and device.capability >= 80
    tensor_cores &= builder.real == "float32"

    steps = ceil_div(width, _LANES * vec * _WARPS)
    batches = ceil_div(steps, max(_LOADS // together // (2 - tensor_cores), 1))
    depth = ceil_div(steps, batches)
    blocks = _share_blocks(weights, 1, _BLOCKS_PER_SM * device.multiprocessors)
    batch_bytes = sum(blocks) * together * _WARPS * WARP * depth * vec * every[0].itemsize
    early = max(device.l2_bytes // (_L2_SHARE_EARLY * batch_bytes), 1)
    rows = 1 if h.size == width else MOST_ROWS
    return Tiling(rows, vec, tensor_cores, 1, depth, early, _BLOCKS_PER_SM, _WARPS * WARP, blocks)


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
