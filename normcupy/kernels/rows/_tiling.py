"""Chooses how threads share a row."""

import math
from dataclasses import dataclass, replace

from normcupy._base.dtypes import ITEMSIZE
from normcupy._base.layout import VECTOR_BYTES
from normcupy._cuda.device import Device
from normcupy.kernels._builder import Builder, Constants
from normcupy.kernels._view import BufferView, ceil_div, ceil_power_of_two, floor_power_of_two

WARP = 32
THREADS = 256  # in the usual block
SMALL_BLOCK, LARGEST_BLOCK = 128, 512
_MOST_ELEMENTS = 32  # per thread, in float32 arithmetic; more would halve the blocks that fit
_NARROWEST_ACCESS = 4  # bytes
_SHORTEST_WITH_TAIL = 1024  # Such a row has a whole warp, which shifted stores need.
_FEWEST_COLUMN_MAJOR_ROWS = 4  # fewer adjacent rows leave most of a 32-byte sector unused


@dataclass(frozen=True)
class RowTiling:
    """How threads share a row; include/thread_coord.cuh gives each field's meaning."""

    width: int
    vec: int
    vectors: int
    threads: int
    blocks_per_row: int = 1
    multi_launch: bool = False
    rows_per_block: int = 1
    column_major: bool = False
    sweeps: bool = False
    peeled: bool = False

    @property
    def block(self) -> int:
        return self.threads * self.rows_per_block

    @property
    def block_elements(self) -> int:
        return self.rows_per_block * self.width // self.blocks_per_row

    @property
    def has_tail(self) -> bool:
        """Whether the row ends in a partial vector."""
        return self.width % self.vec > 0

    @property
    def cluster(self) -> int:
        return 1 if self.multi_launch or self.sweeps else self.blocks_per_row

    @property
    def places(self) -> int:
        """How many elements the row's threads have room for."""
        return self.vec * self.vectors * self.threads * self.blocks_per_row

    @property
    def is_ragged(self) -> bool:
        """Whether some threads' last vector lies past the row's end."""
        return self.width < self.places

    def filling(self, block: int) -> "RowTiling":
        """Gives this tiling with as many rows to a block as fit in `block` threads."""
        return replace(
            self, rows_per_block=max(block // self.threads, 1) if self.blocks_per_row == 1 else 1
        )

    def constants(self) -> Constants:
        return {name.upper(): value for name, value in vars(self).items()}

    def __str__(self) -> str:
        threads = self.threads * self.blocks_per_row
        text = f"{threads} threads per row, {self.vectors} x {self.vec} elements per thread"
        if self.sweeps:
            text += f", in {self.blocks_per_row} steps of one block"
        elif self.blocks_per_row > 1:
            text += f", {self.blocks_per_row} blocks per row"
            text += "" if self.multi_launch else " (a cluster)"
        if self.rows_per_block > 1:
            text += f", {self.rows_per_block} rows per block"
            text += " (column-major)" if self.column_major else ""
        return text


def vector_length(width: int, itemsize: int) -> int:
    return math.gcd(width, VECTOR_BYTES // itemsize)


def wide_vector_length(width: int, itemsize: int) -> int:
    """Acts like `vector_length`, but lets a long row end in a partial vector if whole ones would be
    too narrow to keep memory busy."""
    vec = vector_length(width, itemsize)
    is_narrow = vec * itemsize < _NARROWEST_ACCESS
    return vector_length(0, itemsize) if is_narrow and width >= _SHORTEST_WITH_TAIL else vec


def tile_row(
    width: int, vec: int, device: Device, *, preferred: int, in_warp: int, most: int, block: int
) -> RowTiling:
    """Chooses how threads share a row. A thread holds `preferred` elements. It holds up to
    `in_warp` if a row then needs no barrier, and up to `most` once a block has `block` threads.

    The row count plays no part, which is what makes results independent of the batch.
    """
    row_vectors = ceil_div(width, vec)
    preferred, in_warp, most = (max(elements // vec, 1) for elements in (preferred, in_warp, most))
    blocks_per_row = ceil_div(row_vectors, block * most)
    multi_launch = blocks_per_row > device.largest_cluster
    if not multi_launch:
        blocks_per_row = ceil_power_of_two(blocks_per_row)
    block_vectors = ceil_div(row_vectors, blocks_per_row)
    if block_vectors <= WARP * in_warp:
        threads = min(ceil_power_of_two(block_vectors // preferred), WARP)
    else:
        threads = min(ceil_div(block_vectors, WARP * preferred) * WARP, block)
    vectors = ceil_div(block_vectors, threads)
    if threads > WARP:
        threads = ceil_div(block_vectors, WARP * vectors) * WARP
    return RowTiling(width, vec, vectors, threads, blocks_per_row, multi_launch)


def tile_forward(
    builder: Builder, width: int, vec: int, *, costly: bool, norms: list[bool], fp8_block: int = 0
) -> RowTiling:
    """Tiles a row for the forward pass. Two vectors per thread suit any number of rows. Where a
    thread or a row has a `costly` overhead, four amortise it better. An FP8 block gets a thread for
    each of its vectors.

    `norms` says of each of a light formula's norms whether it is centred. Those states are costly
    to merge, unless a few full warps hold them. A lone warp takes a fifth vector of any norm.
    """
    most = _MOST_ELEMENTS * 4 // ITEMSIZE[builder.real]
    warps = width / (WARP * most // 2)
    # In a larger block, four vectors would take the registers that a second block needs.
    costly |= any(norms) and 2 < warps <= LARGEST_BLOCK // WARP and warps not in (3, 4)
    preferred = most if costly else most // 2
    tiling = tile_row(
        width,
        vec,
        builder.device,
        preferred=preferred,
        in_warp=most * 5 // 4 if norms else most,
        most=most,
        block=LARGEST_BLOCK,
    )
    if tiling.vectors == 2 and tiling.threads <= WARP and 2 * width == 3 * tiling.threads * vec:
        # Rows such as 96 and 384 would leave a quarter of the lanes idle.
        tiling = replace(tiling, threads=tiling.threads // 2, vectors=3)
    lanes = fp8_block // vec
    if tiling.threads < lanes <= WARP and WARP % lanes == 0:
        return replace(tiling, threads=lanes, vectors=ceil_div(width, lanes * vec))
    return tiling


def tile_softmax(builder: Builder, x: BufferView, vec: int, doubled_from: float) -> RowTiling:
    """Tiles a formula such as softmax, in either pass. It computes for long between its loads, so
    an SM needs several blocks. They are small, unless a cluster of those cannot hold the row.

    From a width of `doubled_from`, a thread takes twice the usual elements of a 16-bit row, which
    share its part in the reduction.
    """
    width, most = x.shape[-1], _MOST_ELEMENTS * 4 // ITEMSIZE[builder.real]
    is_doubled = width >= doubled_from and vec == 8 and builder.real == "float32"
    if width > THREADS * most and (is_doubled or width % vec):
        each, cluster = most * (1 if width % vec else 2), builder.device.largest_cluster
        parts = min(ceil_div(width, SMALL_BLOCK * each), cluster)
        threads = ceil_div(width, parts * each * WARP) * WARP
        if threads <= THREADS:
            return RowTiling(width, vec, each // vec, threads, parts)
    small, large = (
        tile_row(width, vec, builder.device, preferred=most, in_warp=most, most=most, block=block)
        for block in (THREADS, LARGEST_BLOCK)
    )
    return large if small.multi_launch else small


def tile_sweep(builder: Builder, x: BufferView) -> RowTiling:
    """Tiles a wide row that is only reduced. One block takes its parts in turn."""
    width, words = x.shape[-1], ITEMSIZE[builder.real] // 4
    vec = wide_vector_length(width, x.itemsize)
    vectors = _MOST_ELEMENTS // words // vec
    parts = ceil_div(width, THREADS * vectors * vec)
    threads = ceil_div(width, parts * vectors * vec * WARP) * WARP
    return RowTiling(width, vec, vectors, threads, parts, sweeps=True)


def fill_block(tiling: RowTiling, x: BufferView, block: int) -> RowTiling:
    """Fills a block with rows. It is column-major where rows, not columns, are adjacent in x."""
    rows = min(
        floor_power_of_two(LARGEST_BLOCK // tiling.threads), max(WARP, block // tiling.threads)
    )
    across = x.strides[-1] not in (0, 1) and 1 in x.strides[:-1]
    if across and tiling.blocks_per_row == 1 and rows >= _FEWEST_COLUMN_MAJOR_ROWS:
        return replace(tiling, rows_per_block=rows, column_major=True)
    return tiling.filling(block)


def running_on(width: int, vec: int, vectors: int) -> RowTiling:
    """Tiles rows that nothing reduces, so that blocks run on across the rows' ends."""
    tiling = RowTiling(width, vec, vectors, ceil_div(width // vec, vectors))
    return tiling if THREADS % tiling.threads else tiling.filling(THREADS)


def elementwise_tiling(x: BufferView, vectors: int = 1) -> RowTiling:
    """Gives each thread `vectors` times 16 bytes, in narrower vectors if rows are not aligned."""
    width, full = x.shape[-1], vector_length(0, x.itemsize)
    vec = math.gcd(width, full)
    if x.strides[-1] == 1:
        vec = math.gcd(vec, x.alignment(x.strides[:-1]) // x.itemsize)
    return running_on(width, vec, min(vectors * full // vec, ceil_div(width // vec, WARP)))
