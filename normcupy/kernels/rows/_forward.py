"""Plans a formula's forward pass."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from normcupy._base.layout import VECTOR_BYTES, Shape
from normcupy._cuda.device import RESIDENT_THREADS
from normcupy._formula.derivative import with_saved
from normcupy._formula.formula import IDENTITY, Formula
from normcupy._formula.graph import Results, Varies
from normcupy.kernels._builder import Builder
from normcupy.kernels._view import BufferView, ceil_div
from normcupy.kernels.rows._call import (
    Call,
    Views,
    as_rows,
    by_element,
    elementwise_vectors,
    streaming_tables,
    within_shared_memory,
)
from normcupy.kernels.rows._joined import joined
from normcupy.kernels.rows._one_pass import launch_one_pass
from normcupy.kernels.rows._pairs import elementwise_pairs, tile_pairs
from normcupy.kernels.rows._peeling import peeling
from normcupy.kernels.rows._quantized import (
    Store,
    blocks_as_rows,
    fit_store,
    small_block_vector,
    tile_small_blocks,
)
from normcupy.kernels.rows._tiling import (
    THREADS,
    WARP,
    RowTiling,
    elementwise_tiling,
    fill_block,
    running_on,
    tile_forward,
    tile_softmax,
    tile_sweep,
    vector_length,
    wide_vector_length,
)
from normcupy.kernels.rows._traits import has_special_function, norms_in, reductions_by_pass
from normcupy.kernels.rows._transposing import transposing

_REDUCING_THREADS = 128  # In a small block, few threads idle while it waits at its barrier.
_SOFTMAX_ELEMENTS = 32  # for each thread, in float32 arithmetic
_MOST_LIGHT_ARRAYS = 6  # With more, a norm's longer fragments would spill.
# From this width on, the usual tiling of a special function cannot keep up with fast memory.
_NARROWEST_SLOW = (1 << 15) + 1
# A narrower row fits one block. A wider one would keep a lone block for too long.
_NARROWEST_SWEPT, _WIDEST_SWEPT = (1 << 14) + 1, 1 << 19


class _Blocks(NamedTuple):
    tiling: RowTiling
    threads: int
    per_sm: int = 1  # how many blocks on an SM the registers must leave room for


def plan_forward(call: Call, builder: Builder, views: Views) -> None:
    _stage_clashing_results(call, builder, views)
    x = views["x"]
    row, blocks = x.shape[call.leading :], _tile(call, builder, x.flattened_from(call.leading))
    fitted = [fit_store(store, blocks.tiling) for store in call.stores]
    if _cuts_rows_into_blocks(call, is_fitted=all(fitted)):
        return _plan_blocks_as_rows(call, builder, views, blocks)

    if builder.device.has_fast_memory and _reduces_apart(call, x):
        return _plan_reductions_apart(call, builder, views)

    later = []
    for store, is_fitted in zip(call.stores, fitted, strict=True):
        if not is_fitted:
            names = {"y": store.values, "scale": store.given, "found_scale": store.found}
            apart = {role: views[name] for role, name in names.items() if name and name in views}
            apart["x"] = views[store.values] = builder.scratch(store.values, x.shape, builder.real)
            alone = Store("y", store.how, store.given and "scale", "found_scale")
            later.append((Call("quantize", IDENTITY, x.ndim - 1, stores=[alone]), apart))
        elif store.given and store.has_float_blocks and store.how.block:
            # Flattening would leave too few scales, if they broadcast over a part of the row.
            scale, count = views[store.given], row[-1] // store.how.block
            shape = (*scale.shape[: call.leading], *row[:-1], count)
            views[store.given] = scale.restrided(shape, scale.strides)
    call = call._replace(stores=[store for store in fitted if store])
    _launch(call, builder, _rows(call, views), blocks, *x.shape[-1:])
    for quantizing, apart in later:
        plan_forward(quantizing, builder, apart)


def plan_forward_together(builder: Builder, calls: Sequence[tuple[Views, Call]]) -> None:
    """Plans several forward calls. Two calls of one formula share a launch if they can."""
    launches = [(call, _rows(call, views)) for views, call in calls]
    if len(launches) == 2:
        (first, rows), (second, others) = launches
        is_same = replace(first.formula, parameters=()) == replace(second.formula, parameters=())
        if is_same and not first.formula.counters() and (both := joined(rows, others)):
            launches = [(first, both)]
    for call, rows in launches:
        _launch(call, builder, rows, _tile(call, builder, rows["x"]))


def _may_be_read_later(source: BufferView, result: BufferView, whole: Shape) -> bool:
    """Whether the result may be this input, which other threads have yet to read."""
    if source.table and source.table.positions:
        own = (*[1] * (result.ndim - 2), source.table.rows, source.table.width)
        return (own, source.dtype) == (result.shape, result.dtype)
    return (source.shape, source.dtype) == (result.shape, result.dtype) and result.shape != whole


def _stage_clashing_results(call: Call, builder: Builder, views: Views) -> None:
    sources = [views[node.detail] for node in call.formula.arrays()]
    # A given scale is read last, even one for each element.
    scales = [(views[s.given].shape, views[s.given].dtype) for s in call.stores if s.given]
    for name in call.formula.results:
        clashes = any(_may_be_read_later(each, views[name], views["x"].shape) for each in sources)
        clashes |= (views[name].shape, views[name].dtype) in scales
        if clashes and name not in call.statistics:
            views[name] = builder.staged(views[name], is_result=True)


def _cuts_rows_into_blocks(call: Call, *, is_fitted: bool) -> bool:
    """Whether each block of a lone quantised result should become a row. With nothing to reduce,
    that is the quickest way. Otherwise it costs a launch, and serves blocks of odd lengths."""
    if len(call.stores) != 1 or call.pairing or not call.stores[0].has_float_blocks:
        return False
    return not (call.formula.reductions() and is_fitted)


def _reduces_apart(call: Call, x: BufferView) -> bool:
    """Whether a wide row needs so much arithmetic that fast memory should read it twice, as for a
    loss together with its gradient."""
    formula, width = call.formula, math.prod(x.shape[call.leading :])
    if call.stores or call.pairing or not _NARROWEST_SLOW <= width <= _WIDEST_SWEPT:
        return False
    passes = reductions_by_pass(formula)
    is_long = len(passes) == 1 and len(passes[0]) > 1 and has_special_function(formula)
    # A lone row does not show which arrays are parameters, and its bits must be those of a batch.
    # So all arrays count, but a loss may have a bias too.
    arrays = sum(node.varies.is_by_element for node in formula.arrays())
    is_loss = any(node.op == "pick" for node in formula.reductions())
    return is_long and arrays <= 1 + is_loss and _stores_elements(formula)


def _stores_elements(formula: Formula) -> bool:
    return any(node.varies.is_by_element for node in formula.results.values())


def _launch_alone(
    call: Call, builder: Builder, views: Views, results: Results, blocks: _Blocks | None = None
) -> None:
    """Launches a formula for these results, with only the arrays that they need."""
    call = call._replace(formula=replace(call.formula, results=results), stores=())
    rows = _rows(call, {name: views[name] for name in ["x", *results, *call.formula.operands()]})
    _launch(call, builder, rows, blocks or _tile(call, builder, rows["x"]))


def _row_values(call: Call, builder: Builder, x: BufferView) -> tuple[Results, Views]:
    """Names the numbers that a formula's reductions give, and makes room for them in scratch."""
    saved = {f"row{k}": node for k, node in enumerate(call.formula.row_values())}
    shape = (*x.shape[: call.leading], *[1] * (x.ndim - call.leading - 1), len(saved))
    found = builder.scratch("statistics", shape, builder.real)
    return saved, {name: found[..., k : k + 1] for k, name in enumerate(saved)}


def _plan_reductions_apart(call: Call, builder: Builder, views: Views) -> None:
    """Plans a launch that only reduces, and an elementwise one."""
    saved, scratch = _row_values(call, builder, views["x"])
    results, views = call.formula.results, views | scratch
    each = {name: node for name, node in results.items() if node.varies.is_by_element}
    by_row = {name: node for name, node in results.items() if name not in each}
    _launch_alone(call, builder, views, {**by_row, **saved})
    _launch_alone(call, builder, views, with_saved(each, saved))


def _plan_blocks_as_rows(call: Call, builder: Builder, views: Views, blocks: _Blocks) -> None:
    """Plans a launch that takes each quantised block as a row. If the formula reduces, a launch
    before it leaves the true rows' values in scratch."""
    (store,), formula, x = call.stores, call.formula, views["x"]
    if formula.reductions():
        saved, scratch = _row_values(call, builder, x)
        views = views | scratch
        _launch_alone(call, builder, views, saved, blocks)
        formula = replace(formula, results=with_saved(formula.results, saved))
    assert store.how.block
    views = blocks_as_rows(views, store.how.block)
    by_row = store._replace(how=store.how._replace(block=None))
    call = call._replace(formula=formula, leading=x.ndim, trailing=True, stores=[by_row])
    _launch(call, builder, _rows(call, views), _tile(call, builder, views["x"]))


def _rows(call: Call, views: Views) -> Views:
    results, quantized = call.formula.results, [store.values for store in call.stores]
    stored = [n for n in results if results[n].varies == Varies.BY_ELEMENT and n not in quantized]
    return as_rows(views, call.leading, [*by_element(call.formula), *stored])


def _tile(call: Call, builder: Builder, x: BufferView) -> _Blocks:
    width, pairing, stores = x.shape[-1], call.pairing, call.stores
    reductions = len(call.formula.reductions())
    block = max((store.how.block or 0 for store in stores), default=0)
    small_block = max((s.how.block or 0 for s in stores if s.how.scales != "float32"), default=0)
    # To quantise a lone array is bound by instructions, so a thread takes more of it.
    is_alone = bool(stores) and len(call.formula.streamed()) == 1
    if not reductions and not any(store.finds_row_scales(width) for store in stores):
        vec, per_sm = small_block_vector(x), 1
        if not small_block:
            vectors = 2 if is_alone else elementwise_vectors(call.formula, x)
            whole_vectors = running_on(width, vector_length(width, x.itemsize), 1)
            tiling = whole_vectors if block else elementwise_tiling(x, vectors)
        elif is_alone and vec == block and width >= 2 * WARP * vec:
            tiling, per_sm = running_on(width, vec, 2), RESIDENT_THREADS // THREADS
        else:
            tiling = running_on(width, vec, 1)
        tiling = elementwise_pairs(tiling, pairing, THREADS) if pairing else tiling
        return _Blocks(tiling, THREADS, per_sm)

    if not (stores or pairing) and (wide := _tile_wide(call.formula, builder, x)):
        return wide
    if small_block:
        tiling = tile_small_blocks(builder, x, small_block)
    else:
        costly = is_alone or bool(stores and reductions) or not call.trailing
        vec = (vector_length if stores or pairing else wide_vector_length)(width, x.itemsize)
        costly |= vec * x.itemsize < VECTOR_BYTES // 2 or width % vec > 0
        is_light = not (stores or pairing) and len(by_element(call.formula)) <= _MOST_LIGHT_ARRAYS
        norms = norms_in(call.formula) if is_light else []
        tiling = tile_forward(builder, width, vec, costly=costly, norms=norms, fp8_block=block)
    tiling = tile_pairs(builder, tiling, pairing) if pairing else tiling
    threads = _REDUCING_THREADS if reductions else THREADS
    tiling = tiling.filling(threads) if block else fill_block(tiling, x, threads)
    tiling = within_shared_memory(builder, call.formula, tiling, len(stores))
    # Quantising takes so many registers that a large block would have its SM to itself, and nothing
    # would run while it waits. A few spilled registers cost less, unless the formula is long.
    is_short = len(stores) == 1 and reductions <= 1 and not pairing and builder.real == "float32"
    is_crowded = is_short and (tiling.block > THREADS or not reductions)
    return _Blocks(tiling, tiling.block, RESIDENT_THREADS // tiling.block if is_crowded else 1)


def _tile_wide(formula: Formula, builder: Builder, x: BufferView) -> _Blocks | None:
    """Tiles a wide row, if the formula is of one of two kinds that the usual tiling serves badly.

    A formula such as a loss only reduces, so no block need hold the row. One such as softmax
    computes for long between its loads, so an SM needs several blocks, and small ones serve best.
    """
    width, is_alone = x.shape[-1], len(by_element(formula)) == 1
    if not _stores_elements(formula) and len(reductions_by_pass(formula)) == 1:
        if not _NARROWEST_SWEPT <= width <= _WIDEST_SWEPT:
            return None
        tiling = tile_sweep(builder, x)
    elif is_alone and has_special_function(formula) and width > THREADS * _SOFTMAX_ELEMENTS:
        doubled_from = _NARROWEST_SLOW if len(formula.reductions()) == 1 else math.inf
        tiling = tile_softmax(builder, x, wide_vector_length(width, x.itemsize), doubled_from)
    else:
        return None
    # A doubled fragment takes twice the registers.
    resident = RESIDENT_THREADS // ceil_div(tiling.vectors * tiling.vec, _SOFTMAX_ELEMENTS)
    return _Blocks(tiling, tiling.block, resident // tiling.block if is_alone else 1)


def _is_gated(call: Call, rows: Views, tiling: RowTiling) -> bool:
    """Whether each thread loads two full vectors and stores one, as for a gated activation."""
    streamed = [rows[name] for name in call.formula.streamed()]
    is_full = all(
        view.strides[-1] in (1, 2) and tiling.vec * view.itemsize == VECTOR_BYTES
        for view in streamed
    )
    return is_full and len(streamed) == 2 and len(call.formula.results) == 1


def _launch(call: Call, builder: Builder, rows: Views, blocks: _Blocks, line: int = 0) -> None:
    formula = streaming_tables(call.formula, rows) if call.pairing else call.formula
    is_elementwise = not (formula.reductions() or call.pairing or call.stores)
    stores_all = all(node.varies == Varies.BY_ELEMENT for node in formula.results.values())
    if transposed := is_elementwise and stores_all and transposing(rows):
        rows, blocks = transposed[0], _Blocks(transposed[1], THREADS)
    elif peeled := is_elementwise and stores_all and peeling(formula, rows):
        rows, blocks = peeled[0], _Blocks(peeled[1], THREADS)
    # A result that is stored early frees its registers.
    early_first = sorted(formula.results, key=lambda name: len(formula.only([name]).reductions()))
    formula = replace(formula, results={name: formula.results[name] for name in early_first})
    launch_one_pass(
        builder,
        call.kernel,
        formula,
        rows,
        blocks.tiling,
        threads=blocks.threads,
        blocks_per_sm=blocks.per_sm,
        is_throttled=is_elementwise and not transposed and _is_gated(call, rows, blocks.tiling),
        line=line,
        stores=call.stores,
        in_order=bool(transposed),
    )
