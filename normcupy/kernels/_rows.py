"""What the row norms' and gated ops' planners share: tilings, row addressing and FP8 output."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from normcupy._cuda.device import Device
from normcupy._dtypes import FP8_DTYPES, ITEMSIZE
from normcupy._layout import VECTOR_BYTES, Shape
from normcupy.kernels._builder import Builder, Constants, Operand
from normcupy.kernels._view import (
    View,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
    merge_axes,
    slowest_first,
)

WARP = 32
LARGEST_BLOCK = 512
_MOST_ELEMENTS = 32  # in float32 registers; more would halve the blocks that fit
_L2_SHARE_AHEAD = 12  # prefetching further than a twelfth of L2 loses lines before they are read
_FEWEST_ROWS_FIRST = 4  # fewer adjacent rows leave most of a 32-byte sector unused
_RECORD_NUMBERS = 3  # the largest thing that a row reduces: count, mean and squares
_REDUCTIONS = 2  # statistics, and the FP8 peak


@dataclass(frozen=True)
class Tiling:
    """How threads share a row; row.cuh gives each field's meaning."""

    width: int
    vec: int
    vectors: int
    threads: int
    parts: int = 1
    split: bool = False
    rows: int = 1
    rows_first: bool = False

    @property
    def block(self) -> int:
        return self.threads * self.rows

    @property
    def cluster(self) -> int:
        return 1 if self.split else self.parts

    def filling(self, block: int) -> "Tiling":
        """With as many rows to a block as fit in that many threads."""
        return replace(self, rows=max(block // self.threads, 1) if self.parts == 1 else 1)

    def constants(self) -> Constants:
        return {name.upper(): value for name, value in vars(self).items()}

    def __str__(self) -> str:
        text = f"{self.threads} threads a row, {self.vectors} x {self.vec} elements each"
        if self.parts > 1:
            text += f", in each of {self.parts} blocks ({'split' if self.split else 'a cluster'})"
        if self.rows > 1:
            text += f", {self.rows} rows a block{' (rows first)' if self.rows_first else ''}"
        return text


def pack_length(width: int, itemsize: int) -> int:
    return math.gcd(width, VECTOR_BYTES // itemsize)


def tile_row(
    width: int, vec: int, device: Device, *, preferred: int, in_warp: int, most: int, block: int
) -> Tiling:
    """A thread holds `preferred` elements; up to `in_warp` if a row then needs no barrier, and up
    to `most` once a block has `block` threads.

    The row count plays no part, which is what makes results independent of the batch.
    """
    packs = width // vec
    preferred, in_warp, most = (max(elements // vec, 1) for elements in (preferred, in_warp, most))
    parts = ceil_div(packs, block * most)
    split = parts > device.largest_cluster
    if not split:
        parts = ceil_power_of_two(parts)
    share = ceil_div(packs, parts)
    if share <= WARP * in_warp:
        threads = min(ceil_power_of_two(share // preferred), WARP)
    else:
        threads = min(ceil_div(share, WARP * preferred) * WARP, block)
    vectors = ceil_div(share, threads)
    if threads > WARP:
        threads = ceil_div(share, WARP * vectors) * WARP
    return Tiling(width, vec, vectors, threads, parts, split)


def tile_forward(
    builder: Builder, x: View, width: int, *, costly: bool, fp8_block: int = 0
) -> Tiling:
    """Two packs a thread serve one row and a million alike. Where the work for each thread or row
    is `costly`, four spread it thinner. An FP8 block gets a thread for each of its packs."""
    vec, words = pack_length(width, x.itemsize), ITEMSIZE[builder.real] // 4
    most = _MOST_ELEMENTS // words
    preferred = most if costly or vec * x.itemsize < VECTOR_BYTES // 2 else most // 2
    tiling = tile_row(
        width,
        vec,
        builder.device,
        preferred=preferred,
        in_warp=most,
        most=most,
        block=LARGEST_BLOCK,
    )
    lanes = fp8_block // vec
    if tiling.threads < lanes <= WARP and WARP % lanes == 0:
        return replace(tiling, threads=lanes, vectors=ceil_div(width, lanes * vec))
    return tiling


def with_rows(tiling: Tiling, x: View, block: int) -> Tiling:
    """Fills a block with rows, across them where they and not the columns are adjacent."""
    rows = min(
        floor_power_of_two(LARGEST_BLOCK // tiling.threads), max(WARP, block // tiling.threads)
    )
    across = x.strides[-1] not in (0, 1) and 1 in x.strides[:-1]
    if across and tiling.parts == 1 and rows >= _FEWEST_ROWS_FIRST:
        return replace(tiling, rows=rows, rows_first=True)
    return tiling.filling(block)


def rows_ahead(device: Device, inputs: Iterable[View | None]) -> int:
    row_bytes = sum(view.shape[-1] * view.itemsize for view in inputs if view)
    return max(device.l2_bytes // (_L2_SHARE_AHEAD * row_bytes), 1)


def flatten_rows(views: Mapping[str, View], row_axes: int = 1) -> dict[str, View]:
    """Each view with its last axes as one, the row."""
    leading = max(views["x"].ndim - row_axes, 0)
    return {name: view.flattened_from(leading) for name, view in views.items()}


def blocks_as_rows(views: Mapping[str, View], block: int) -> dict[str, View]:
    """Cuts y's last axis into FP8 blocks, so that a scale for each becomes one for each row."""
    cut, count = {}, views["y"].shape[-1] // block
    for name, view in views.items():
        *leading, length = view.shape
        *strides, step = view.strides
        each = max(length // count, 1)
        cut[name] = view.restrided((*leading, length // each, each), (*strides, step * each, step))
    return cut


def row_operands(
    views: Mapping[str, View], names: Sequence[str], vec: int, first_axes: Collection[int] = ()
) -> tuple[Shape, dict[str, Operand | None]]:
    """The leading extents and the operands, with rows in x's memory order after `first_axes`."""
    x = views["x"]
    others = (axis for axis in range(x.ndim - 1) if axis not in first_axes)
    order = [*first_axes, *slowest_first(x, others)]
    present = [name for name in names if name in views]
    extents, strides = merge_axes(
        [x.shape[axis] for axis in order],
        [[views[name].strides[axis] for axis in order] for name in present],
    )
    operands: dict[str, Operand | None] = dict.fromkeys(name.upper() for name in names)
    for name, leading in zip(present, strides, strict=True):
        view = views[name]
        dense = view.strides[-1] == 1 and "scale" not in name
        alignment = view.alignment(itertools.chain(leading, [vec], *view.folds)) if dense else 0
        operands[name.upper()] = Operand(view, leading, view.strides[-1], alignment)
    return extents, operands


def fp8_output(views: dict[str, View], options: Any) -> Constants:
    """Gives y its FP8 dtype, since CuPy holds it as uint8, and says where its scale comes from."""
    scaling = "none"
    if options.fp8:
        views["y"] = replace(views["y"], dtype=FP8_DTYPES[options.fp8])
        if "scale" in views:
            scaling = "array"
        elif options.fp8_scale is not None:
            scaling = "number"
        else:
            scaling = "block" if options.fp8_block else "row"
    columns = options.fp8_block or views["x"].shape[-1]
    return {"SCALING": f"Scaling::{scaling}", "SCALE_COLUMNS": columns}


def launch_rows(
    builder: Builder,
    name: str,
    tiling: Tiling,
    constants: Constants,
    operands: Mapping[str, Operand | None],
    extents: Shape,
    scalars: Sequence[int | float],
    *,
    blocks: int,
    reductions: int,
    threads: int | None = None,
    shared_bytes: int = 0,
) -> None:
    """One launch, or where the row is split, one for each reduction and one more."""
    stages = reductions + 1 if tiling.split else 1
    exchange = None
    if stages > 1:
        shape = (math.prod(extents) * tiling.parts * _REDUCTIONS, _RECORD_NUMBERS)
        exchange = Operand(builder.scratch("exchange", shape, builder.real), (), _RECORD_NUMBERS)
    for stage in range(stages):
        builder.launch(
            name,
            {**tiling.constants(), "STAGE": stage, "LAST_STAGE": stage == stages - 1, **constants},
            {**operands, "EXCHANGE": exchange},
            extents,
            scalars,
            blocks=blocks,
            threads=threads or tiling.block,
            cluster=tiling.cluster,
            shared_bytes=shared_bytes,
            summary=f"{tiling}{f'; stage {stage + 1} of {stages}' if stages > 1 else ''}",
        )
