"""Plans the gated ops."""

import math
from dataclasses import replace

from normcupy._options import GatedOptions, unpack
from normcupy.kernels._builder import Builder, Constants
from normcupy.kernels._rows import (
    Tiling,
    flatten_rows,
    fp8_output,
    launch_rows,
    pack_length,
    row_operands,
    rows_ahead,
    tile_forward,
)
from normcupy.kernels._view import View, ceil_div

_THREADS = 256
_RESIDENT_THREADS = 1024  # on each multiprocessor, so that registers stay at 64 a thread


def _halves(views: dict[str, View], options: GatedOptions) -> tuple[dict[str, View], bool]:
    """The operands with gate and up apart, unless they are interleaved: one load takes both."""
    if "up" in views or options.activation is None:
        return views, False
    if options.packing == "interleaved":
        return views, True
    views["x"], views["up"] = unpack(views["x"], options.packing)
    if "dx" in views:
        views["dx"], views["dup"] = unpack(views["dx"], options.packing)
    return views, False


def _blocks_as_rows(views: dict[str, View], count: int) -> dict[str, View]:
    """Cuts each row in `count`, so that a scale for each block becomes one for each row."""
    cut = {}
    for name, view in views.items():
        *leading, length = view.shape
        *strides, step = view.strides
        each = max(length // count, 1)
        cut[name] = view.restrided((*leading, length // each, each), (*strides, step * each, step))
    return cut


def _formula(options: GatedOptions, interleaved: bool) -> tuple[Constants, list[float]]:
    constants: Constants = {
        "ACTIVATION": f"Activation::{options.activation or 'none'}",
        "INTERLEAVED": interleaved,
        "CLAMPED": options.limit is not None,
        "SCALED": options.alpha != 1,
        "OFFSET": options.up_offset != 0,
    }
    numbers = [options.limit or 0.0, options.alpha, options.up_offset, options.fp8_scale or 1.0]
    return constants, numbers


def _elementwise(views: dict[str, View], width: int) -> Tiling:
    """One full-width access a thread, in narrower packs where rows are not aligned for it."""
    x = views["x"]
    full = pack_length(0, x.itemsize)
    vec = math.gcd(width, full)
    if x.strides[-1] == 1:
        vec = math.gcd(vec, x.alignment(x.strides[:-1]) // x.itemsize)
    vectors = min(full // vec, ceil_div(width // vec, 32))
    return Tiling(width, vec, vectors, ceil_div(width // vec, vectors))


def _launch(
    builder: Builder,
    name: str,
    views: dict[str, View],
    names: tuple[str, ...],
    tiling: Tiling,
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
    constants, numbers = _formula(options, interleaved)
    launch_rows(
        builder,
        name,
        tiling,
        {
            **constants,
            **output,
            "MIN_BLOCKS": _RESIDENT_THREADS // threads
            if reduces and builder.real == "float32"
            else 1,
        },
        operands,
        extents,
        [rows, rows_ahead(builder.device, map(views.get, ("x", "up", "dy"))), *numbers],
        blocks=ceil_div(rows * tiling.threads * tiling.parts, threads),
        threads=threads,
        reductions=int(reduces),
    )


def plan_forward(builder: Builder, views: dict[str, View], options: GatedOptions) -> None:
    views = flatten_rows(builder, views, max(views["x"].ndim - 1, 0), ())
    views, interleaved = _halves(views, options)
    if options.fp8_block:
        views = _blocks_as_rows(views, views["y"].shape[-1] // options.fp8_block)
        options = options._replace(fp8_block=None)
    output = fp8_output(views, options)
    width = views["y"].shape[-1]
    if output["SCALING"] == "Scaling::row":
        tiling = tile_forward(builder, views["x"], width, costly=False).filling(_THREADS)
    else:
        tiling = _elementwise(views, width)
    names = ("x", "up", "scale", "y", "found_scale")
    _launch(builder, "gated_forward", views, names, tiling, options, interleaved, output)


def plan_quantize(
    builder: Builder, source: View, views: dict[str, View], options: GatedOptions
) -> None:
    """Only the FP8 store, from an array that holds y."""
    outputs: dict[str, View] = {
        name: views[name] for name in ("y", "scale", "found_scale") if name in views
    }
    plan_forward(
        builder, {"x": replace(source, name="x"), **outputs}, options._replace(activation=None)
    )


def plan_backward(builder: Builder, views: dict[str, View], options: GatedOptions) -> None:
    views = flatten_rows(builder, views, max(views["x"].ndim - 1, 0), ())
    views, interleaved = _halves(views, options)
    tiling = _elementwise(views, views["dy"].shape[-1])
    names = ("x", "up", "dy", "dx", "dup")
    _launch(builder, "gated_backward", views, names, tiling, options, interleaved, {})
