"""Plans the gated ops."""

import math

from normcupy import _definitions
from normcupy._cuda.device import RESIDENT_THREADS, Device
from normcupy._layout import VECTOR_BYTES
from normcupy._options import GatedOptions, unpack
from normcupy.kernels._builder import Builder
from normcupy.kernels._view import BufferView, ceil_div
from normcupy.kernels.rows._fp8 import blocks_as_rows
from normcupy.kernels.rows._one_pass import grid_size, launch_one_pass
from normcupy.kernels.rows._operands import flatten_rows
from normcupy.kernels.rows._tiling import RowTiling, tile_forward, vector_length

_THREADS = 256
_STREAMING_BLOCKS = 6  # per SM, which keeps 48 KB in flight
_LONG_WAVES = 8


def _halves(views: dict[str, BufferView], options: GatedOptions) -> dict[str, str]:
    """Takes gate and up apart, unless they are interleaved: one load then takes both. Gives the
    pairs that are."""
    if "up" in views:
        return {}
    if options.packing == "interleaved":
        return {"x": "up", "dx": "dup"}
    views["x"], views["up"] = unpack(views["x"], options.packing)
    if "dx" in views:
        views["dx"], views["dup"] = unpack(views["dx"], options.packing)
    return {}


def elementwise_tiling(x: BufferView, width: int) -> RowTiling:
    """16 bytes per thread, in narrower vectors where rows are not aligned for it."""
    full = vector_length(0, x.itemsize)
    vec = math.gcd(width, full)
    if x.strides[-1] == 1:
        vec = math.gcd(vec, x.alignment(x.strides[:-1]) // x.itemsize)
    vectors = min(full // vec, ceil_div(width // vec, 32))
    tiling = RowTiling(width, vec, vectors, ceil_div(width // vec, vectors))
    return tiling if _THREADS % tiling.threads else tiling.filling(_THREADS)


def _padding(device: Device, x: BufferView, tiling: RowTiling) -> int:
    """A long forward pass of 16-byte vectors runs fastest below full occupancy. Asking for this
    much shared memory, which goes unused, limits the blocks per SM."""
    full_width = x.strides[-1] == 1 and tiling.vec * x.itemsize == VECTOR_BYTES
    blocks = grid_size(math.prod(x.shape[:-1]), tiling, _THREADS)
    long = blocks > _LONG_WAVES * _STREAMING_BLOCKS * device.multiprocessors
    return device.shared_bytes // (_STREAMING_BLOCKS + 1) if full_width and long else 0


def plan_forward(builder: Builder, views: dict[str, BufferView], options: GatedOptions) -> None:
    views = flatten_rows(views)
    pairs = _halves(views, options)
    if options.fp8_block:
        views = blocks_as_rows(views, options.fp8_block)
        options = options._replace(fp8_block=None)
    width = views["y"].shape[-1]
    if options.fp8 and "scale" not in views and options.fp8_scale is None:  # it finds each amax
        tiling = tile_forward(builder, views["x"], width, costly=False).filling(_THREADS)
        threads = tiling.block
        blocks_per_sm = RESIDENT_THREADS // threads if builder.real == "float32" else 1
    else:
        tiling, threads, blocks_per_sm = elementwise_tiling(views["x"], width), _THREADS, 1
    launch_one_pass(
        builder,
        "gated_forward",
        _definitions.gated(options),
        views,
        tiling,
        options,
        threads=threads,
        pairs=pairs,
        blocks_per_sm=blocks_per_sm,
        shared_bytes=0 if options.fp8 else _padding(builder.device, views["x"], tiling),
    )


def plan_backward(builder: Builder, views: dict[str, BufferView], options: GatedOptions) -> None:
    views = flatten_rows(views)
    pairs = _halves(views, options)
    formula = _definitions.backward(_definitions.gated(options), views)
    tiling = elementwise_tiling(views["x"], views["dy"].shape[-1])
    name = "gated_backward"
    launch_one_pass(builder, name, formula, views, tiling, options, threads=_THREADS, pairs=pairs)
