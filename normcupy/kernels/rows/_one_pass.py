"""Launches one_pass.cu, which runs every forward pass, and the backward passes with no sums."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from normcupy._base.dtypes import FLOATS
from normcupy._formula.formula import Formula
from normcupy._formula.graph import Varies
from normcupy.kernels._builder import Builder, Constants
from normcupy.kernels._view import ceil_div
from normcupy.kernels.rows._call import Views
from normcupy.kernels.rows._launch import launch_rows, rows_ahead
from normcupy.kernels.rows._one_pass_code import one_pass_code
from normcupy.kernels.rows._operands import row_operands
from normcupy.kernels.rows._quantized import Store
from normcupy.kernels.rows._tiling import RowTiling

_THROTTLED_BLOCKS = 5  # on each SM, which keeps 40 KB in flight
_LONG_WAVES = 2


def _interleaved(
    formula: Formula, views: Views, stores: Sequence[Store]
) -> dict[str, tuple[str, str]]:
    """Finds the pairs of arrays, and of results, that are the even and the odd columns of one
    buffer. Each pair gets a name, as one access moves both."""
    if formula.pairing():
        return {}
    quantized = [store.values for store in stores]
    results = [
        name
        for name, node in formula.results.items()
        if node.varies == Varies.BY_ELEMENT and name not in quantized
    ]
    pairs: dict[str, tuple[str, str]] = {}
    for names in (formula.streamed(), results):
        for first, second in itertools.permutations(names, 2):
            view, taken = views[first], itertools.chain(*pairs.values())
            is_plain = view.dtype in FLOATS and not (view.folds or view.table or view.join)
            odd = replace(view, name=views[second].name, offset=view.offset + view.itemsize)
            is_pair = is_plain and view.strides[-1] == 2 and views[second] == odd
            if is_pair and {first, second}.isdisjoint(taken):
                pairs[f"{first}_{second}"] = first, second
    return pairs


def launch_one_pass(
    builder: Builder,
    name: str,
    formula: Formula,
    views: Views,
    tiling: RowTiling,
    *,
    threads: int,
    blocks_per_sm: int = 1,
    is_throttled: bool = False,
    line: int = 0,
    stores: Sequence[Store] = (),
    in_order: bool = False,
) -> None:
    """Computes the formula's results. Rows are taken in x's memory order, unless `in_order` keeps
    the order of the axes. `line` is as for `Store.format_type`.

    A long launch that `is_throttled` asks for shared memory that it does not use, since it runs
    fastest below full occupancy. Fast memory needs every block, and gets them.
    """
    formats = {}
    for store in stores:
        views = store.with_dtypes(views)
        formats[f"{store.values.upper()}_FORMAT"] = store.format_type(tiling.width, line)
    pairs = {} if tiling.has_tail else _interleaved(formula, views, stores)
    for pair, (first, _) in pairs.items():
        view = views[first]
        both = view.restrided((*view.shape[:-1], 2 * view.shape[-1]), (*view.strides[:-1], 1))
        views = views | {pair: both}
    halves = {*itertools.chain(*pairs.values())}
    names = dict.fromkeys([*(n for n in views if n not in halves), *(s.found for s in stores)])
    first_axes = range(views["x"].ndim - 1 if in_order else 0)
    extents, operands = row_operands(views, list(names), tiling.vec, first_axes)
    rows = math.prod(extents)
    unshared = [views[name] for name in formula.streamed() if name not in formula.tables]
    ahead = 0 if tiling.sweeps else rows_ahead(builder.device, unshared)
    parts = 1 if tiling.sweeps else tiling.blocks_per_row
    blocks = ceil_div(rows * tiling.threads * parts, threads)
    is_throttled &= blocks > _LONG_WAVES * _THROTTLED_BLOCKS * builder.device.multiprocessors
    is_throttled &= not builder.device.has_fast_memory
    scalings, scales = [s.scaling for s in stores], [s.how.factor for s in stores]
    reductions = len(formula.reductions()) + scalings.count("row")
    # A long fragment of parameters takes too many registers to hold through a reduction. Loading
    # them again after it makes the first loads dead code, which the compiler removes.
    reloads = tiling.vectors > 2 or tiling.vectors * tiling.vec > 16
    constants: Constants = {
        **formats,
        "REDUCES": reductions > 0,
        "SHUFFLES": "block" in scalings,
        "MIN_BLOCKS": blocks_per_sm,
        "RELOADS_PARAMETERS": reloads,
        # With several inputs, the compiler would load the parameters only once those have arrived.
        # It would also move a peeled row's loads down past those of the row's ends.
        "VOLATILE_LOADS": (reductions > 0 and len(unshared) > 1 and not reloads) or tiling.peeled,
    }
    launch_rows(
        builder,
        name,
        tiling,
        constants,
        {"PHASE": None} | operands,
        extents,
        [rows, ahead, *scales, *formula.used_numbers().values()],
        blocks=blocks,
        threads=threads,
        reductions=reductions,
        shared_bytes=builder.device.shared_bytes // (_THROTTLED_BLOCKS + 1) * is_throttled,
        formula=one_pass_code(formula, pairs, stores),
        skeleton="one_pass",
    )
