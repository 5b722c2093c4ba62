"""Plans the gated ops."""

import math

from normcupy._cuda.device import RESIDENT_THREADS, Device
from normcupy._layout import VECTOR_BYTES
from normcupy._options import GatedOptions, unpack
from normcupy.kernels._builder import Builder, Constants
from normcupy.kernels._view import BufferView, ceil_div
from normcupy.kernels.rows._fp8 import blocks_as_rows, fp8_output
from normcupy.kernels.rows._launch import launch_rows, rows_ahead
from normcupy.kernels.rows._operands import flatten_rows, row_operands
from normcupy.kernels.rows._tiling import RowTiling, tile_forward, vector_length

_THREADS = 256
_STREAMING_BLOCKS = 6  # per SM, which keeps 48 KB in flight
_LONG_WAVES = 8


def _halves(
    views: dict[str, BufferView], options: GatedOptions
) -> tuple[dict[str, BufferView], bool]:
    """The operands with gate and up apart, unless they are interleaved: one load takes both."""
    if "up" in views:
        return views, False
    if options.packing == "interleaved":
        return views, True
    views["x"], views["up"] = unpack(views["x"], options.packing)
    if "dx" in views:
        views["dx"], views["dup"] = unpack(views["dx"], options.packing)
    return views, False


def _formula(options: GatedOptions, interleaved: bool) -> tuple[Constants, list[float]]:
    constants: Constants = {
        "ACTIVATION": f"Activation::{options.activation}",
        "INTERLEAVED": interleaved,
        "CLAMPED": options.limit is not None,
        "SCALED": options.alpha != 1,
        "OFFSET": options.up_offset != 0,
    }
    numbers = [options.limit or 0.0, options.alpha, options.up_offset, options.fp8_scale or 1.0]
    return constants, numbers


def _elementwise(views: dict[str, BufferView], width: int) -> RowTiling:
    """16 bytes per thread, in narrower vectors where rows are not aligned for it."""
    x = views["x"]
    full = vector_length(0, x.itemsize)
    vec = math.gcd(width, full)
    if x.strides[-1] == 1:
        vec = math.gcd(vec, x.alignment(x.strides[:-1]) // x.itemsize)
    vectors = min(full // vec, ceil_div(width // vec, 32))
    return RowTiling(width, vec, vectors, ceil_div(width // vec, vectors))


def _padding(device: Device, x: BufferView, tiling: RowTiling, blocks: int) -> int:
    """A long forward pass of 16-byte vectors runs fastest below full occupancy. Asking for this
    much shared memory, which goes unused, limits the blocks per SM."""
    full_width = x.strides[-1] == 1 and tiling.vec * x.itemsize == VECTOR_BYTES
    long = blocks > _LONG_WAVES * _STREAMING_BLOCKS * device.multiprocessors
    return device.shared_bytes // (_STREAMING_BLOCKS + 1) if full_width and long else 0


def _launch(
    builder: Builder,
    name: str,
    views: dict[str, BufferView],
    names: tuple[str, ...],
    tiling: RowTiling,
    options: GatedOptions,
    interleaved: bool,
    output: Constants,
) -> None:
    reduces = output.get("SCALING") == "Scaling::row"
    extents, operands = row_operands(views, names, tiling.vec)
    rows = math.prod(extents)
    threads = tiling.block if reduces else _THREADS
    if not reduces and threads % tiling.threads == 0:
        tiling = tiling.filling(threads)
    blocks = ceil_div(rows * tiling.threads * tiling.blocks_per_row, threads)
    plain_forward = output.get("SCALING") == "Scaling::none"
    constants, numbers = _formula(options, interleaved)
    launch_rows(
        builder,
        name,
        tiling,
        {
            **constants,
            **output,
            "MIN_BLOCKS": RESIDENT_THREADS // threads
            if reduces and builder.real == "float32"
            else 1,
        },
        operands,
        extents,
        [rows, rows_ahead(builder.device, map(views.get, ("x", "up", "dy"))), *numbers],
        blocks=blocks,
        threads=threads,
        reductions=int(reduces),
        shared_bytes=_padding(builder.device, views["x"], tiling, blocks) if plain_forward else 0,
    )


def plan_forward(builder: Builder, views: dict[str, BufferView], options: GatedOptions) -> None:
    views, interleaved = _halves(flatten_rows(views), options)
    if options.fp8_block:
        views = blocks_as_rows(views, options.fp8_block)
        options = options._replace(fp8_block=None)
    output = fp8_output(views, options)
    width = views["y"].shape[-1]
    if output["SCALING"] == "Scaling::row":
        tiling = tile_forward(builder, views["x"], width, costly=False).filling(_THREADS)
    else:
        tiling = _elementwise(views, width)
    names = ("x", "up", "scale", "y", "found_scale")
    _launch(builder, "gated_forward", views, names, tiling, options, interleaved, output)


def plan_backward(builder: Builder, views: dict[str, BufferView], options: GatedOptions) -> None:
    views, interleaved = _halves(flatten_rows(views), options)
    tiling = _elementwise(views, views["dy"].shape[-1])
    names = ("x", "up", "dy", "dx", "dup")
    _launch(builder, "gated_backward", views, names, tiling, options, interleaved, {})
