"""Plans the quantised stores of include/store.cuh."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from normcupy._base.dtypes import ITEMSIZE, SCALE_DTYPES, VALUE_DTYPES
from normcupy._base.layout import (
    TILE_COLUMNS,
    TILE_ROWS,
    VECTOR_BYTES,
    Shape,
    dense_strides,
    round_up,
)
from normcupy._base.quantization import Quantization
from normcupy.kernels._builder import Builder, Type
from normcupy.kernels._view import BufferView, ceil_div
from normcupy.kernels.rows._pairs import PairedTiling
from normcupy.kernels.rows._tiling import LARGEST_BLOCK, WARP, RowTiling, tile_row

_SMALL_BLOCK_VECTOR = 16
_SMALL_BLOCK_BYTES = 128  # of `real` values in each thread


class Store(NamedTuple):
    """One quantised result: its format, and the names of its views."""

    values: str
    how: Quantization
    given: str | None  # the caller's array of scales, if there is one
    found: str  # the scales that are stored, if they are among the views

    @property
    def scaling(self) -> str:
        """The source of the scales, as dtypes.cuh's `Scaling` names it."""
        if self.how.finds_scales(self.given is not None):
            return "block" if self.how.block else "row"
        return "array" if self.given else "number"

    @property
    def has_float_blocks(self) -> bool:
        return bool(self.how.block) and self.how.scales == "float32"

    def finds_row_scales(self, width: int) -> bool:
        is_one_block = self.has_float_blocks and self.how.block == width
        return self.scaling == "row" or (self.scaling == "block" and is_one_block)

    def with_dtypes(self, views: Mapping[str, BufferView]) -> dict[str, BufferView]:
        """Sets the true dtypes of the store's views, which a framework may hold as uint8."""
        how = self.how
        dtypes = {self.values: VALUE_DTYPES[how.values], self.found: SCALE_DTYPES[how.scales]}
        return {n: replace(view, dtype=dtypes.get(n, view.dtype)) for n, view in views.items()}

    def format_type(self, width: int, line: int = 0) -> Type:
        """Gives the `Format` of rows of this width. `line` is the length of their last axis, if
        they have several."""
        columns = self.how.block or width
        swizzled = (line or width) // columns * self.how.swizzle
        fields = f"{columns}, {str(self.how.power_of_two).lower()}, {swizzled}"
        return Type(f"Format<Scaling::{self.scaling}, {fields}>")


def fit_store(store: Store, tiling: RowTiling) -> Store | None:
    """Adapts a store to a launch of this tiling, or gives None if it needs a launch of its own.
    Blocks must be whole vectors, and where an amax is needed, lanes of one warp."""
    block = store.how.block
    if not block:
        return store
    if store.has_float_blocks and block == tiling.width:
        return store._replace(how=store.how._replace(block=None))
    if isinstance(tiling, PairedTiling) and tiling.pair_distance >= tiling.vec:
        # Adjacent threads hold adjacent columns only within one run of a side.
        unpaired = tiling.pair_period - tiling.pair_span
        if tiling.pair_distance % block or unpaired % (2 * block):
            return None
    lanes, rest = divmod(block, tiling.vec)
    if rest or tiling.vec % store.how.per_byte:
        return None
    shuffles = lanes > 1 and store.scaling == "block"
    is_in_warp = not (tiling.column_major or WARP % lanes or tiling.threads % lanes)
    return store if is_in_warp or not shuffles else None


def small_block_vector(x: BufferView) -> int:
    """Gives the vector length for MXFP8 and NVFP4. Every thread works out its block's scale, which
    costs much for so few columns, so a vector is longer than usual."""
    return min(2 * VECTOR_BYTES // x.itemsize, _SMALL_BLOCK_VECTOR)


def tile_small_blocks(builder: Builder, x: BufferView, block: int) -> RowTiling:
    """Tiles a row for MXFP8 or NVFP4. Adjacent threads take adjacent columns in any layout, since
    they share a block's amax."""
    width, vec = x.shape[-1], small_block_vector(x)
    each = _SMALL_BLOCK_BYTES // ITEMSIZE[builder.real]
    tiling = tile_row(
        width, vec, builder.device, preferred=each, in_warp=each, most=each, block=LARGEST_BLOCK
    )
    if tiling.threads < block // vec:
        return replace(tiling, threads=block // vec, vectors=ceil_div(width, block))
    return tiling


def blocks_as_rows(views: Mapping[str, BufferView], block: int) -> dict[str, BufferView]:
    """Cuts the last axis into blocks, so that a scale for each becomes one for each row."""
    cut, count = {}, views["x"].shape[-1] // block
    for name, view in views.items():
        *leading, length = view.shape
        *strides, step = view.strides
        each = max(length // count, 1)
        cut[name] = view.restrided((*leading, length // each, each), (*strides, step * each, step))
    return cut


def unswizzled(flat: BufferView, shape: Shape, axis: int) -> BufferView:
    """Views swizzled scales in this shape, as if they were a padded matrix with `axis` as its
    columns. The kernel turns an address in that matrix into the true one, so the view must not be
    cut."""
    batch = flat.ndim - 1
    padded = [*shape[batch:]]
    padded[axis - batch] = round_up(shape[axis], TILE_COLUMNS)
    order = sorted(range(len(padded)), key=lambda each: each == axis - batch)
    return flat.restrided(shape, (*flat.strides[:batch], *dense_strides(padded, order)))


def clear_padding(builder: Builder, flat: BufferView, shape: Shape, axis: int) -> None:
    """Clears the tiles of swizzled scales that hold padding, before the scales are written."""
    batch, word = flat.ndim - 1, ITEMSIZE["float32"]
    rows, columns = math.prod(shape[batch:]) // shape[axis], shape[axis]
    words = flat.shape[-1] // word
    band = TILE_ROWS * round_up(columns, TILE_COLUMNS) // word
    # With nothing to clear, the kernel is still compiled, for calls with other row counts.
    length = words if columns % TILE_COLUMNS else band * bool(rows % TILE_ROWS)
    target = replace(flat, dtype="float32", offset=(words - length) * word)
    builder.copy(None, target.restrided((flat.size // flat.shape[-1], length), (words, 1)))
