"""Plans a user's formula, with the kernels of the row norms and the gated ops."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from normcupy._dtypes import ITEMSIZE
from normcupy._formula.formula import Formula
from normcupy._formula.graph import Pairing, Varies, apply, array, substituted
from normcupy._formula.sized import Sized
from normcupy._layout import Shape
from normcupy._options import QuantizeOptions, RowNormOptions
from normcupy.kernels._builder import Builder
from normcupy.kernels._view import BufferView
from normcupy.kernels.elementwise._quantize import plan_quantize
from normcupy.kernels.elementwise._tiling import elementwise_tiling, running_on
from normcupy.kernels.rows._backward import plan_formula_backward, tile_backward
from normcupy.kernels.rows._forward import tile_small_blocks
from normcupy.kernels.rows._joined import joined
from normcupy.kernels.rows._one_pass import launch_one_pass
from normcupy.kernels.rows._operands import flatten_rows
from normcupy.kernels.rows._pairs import elementwise_pairs, tile_pairs
from normcupy.kernels.rows._quantized import small_block_vector
from normcupy.kernels.rows._stores import Store, fit_store
from normcupy.kernels.rows._tables import plan_gradients
from normcupy.kernels.rows._tiling import WARP, RowTiling, fill_block, tile_forward, vector_length

Views = dict[str, BufferView]
_FORWARD_THREADS, _THREADS = 128, 256
# A column-major block passes each thread's reduction states through shared memory.
_MOST_TRANSPOSED_BYTES = 32
_NOT_QUANTIZED = RowNormOptions()


class Call(NamedTuple):
    formula: Formula
    pairing: Pairing | None  # of the whole formula, so that the results asked for change no tiling
    leading: int  # how many axes precede the row's
    trailing: bool  # whether the row's axes were the caller's last
    backward: bool
    stores: Sequence[Store] = ()

    def plan(self, builder: Builder, views: Views) -> None:
        if self.backward:
            _backward(self, builder, views)
        else:
            _forward(self, builder, views)


def planner(
    views: Mapping[str, BufferView], sized: Sized, leading: int, row: Shape, backward: bool
) -> tuple[Views, Callable[[Builder, Views], None]]:
    views, call = call_of(views, sized, leading, row, backward)
    return views, call.plan


def call_of(
    views: Mapping[str, BufferView], sized: Sized, leading: int, row: Shape, backward: bool
) -> tuple[Views, Call]:
    """The planners take the call's whole shape from x, so the array in that slot becomes a0."""
    views = {**views, "a0": views["x"], "x": views["x"].restrided(sized.shape, views["x"].strides)}
    if packed := views.pop("statistics", None):
        views |= {name: packed[..., k : k + 1] for k, name in enumerate(sized.statistics)}
    formula = (sized.backward(views) if backward else sized.forward()).only(views).lowered()
    renamed = {array("x", varies): array("a0", varies) for varies in Varies}
    formula = replace(
        formula,
        results=substituted(formula.results, renamed),
        parameters=tuple("a0" if name == "x" else name for name in formula.parameters),
    )
    trailing = not row or row[0] == leading
    return views, Call(formula, sized.pairing, leading, trailing, backward)


def _rows(views: Views, leading: int, whole: list[str]) -> Views:
    """Each view with its row as one axis. Those that are not `whole` may have length 1 there."""
    row = views["x"].shape[leading:]
    spread = {
        name: view.restrided(view.shape[:leading] + row, view.strides) if name in whole else view
        for name, view in views.items()
    }
    for name, view in spread.items():
        if view.table:  # one that all periods share needs no fold
            outer = (
                view.shape[leading:-1] if any(view.strides[leading:-1]) else [1] * (len(row) - 1)
            )
            shape = (*view.shape[:leading], *outer, view.table.width)
            spread[name] = view.restrided(shape, view.strides)
    return flatten_rows(spread, len(row))


def _by_element(formula: Formula) -> list[str]:
    return [node.detail for node in formula.arrays() if node.varies == Varies.BY_ELEMENT]


def _within_shared_memory(
    builder: Builder, formula: Formula, tiling: RowTiling, stores: int = 0
) -> RowTiling:
    numbers = stores + sum(3 if node.detail else 1 for node in formula.reductions())
    fits = numbers * ITEMSIZE[builder.real] <= _MOST_TRANSPOSED_BYTES
    return tiling if fits else replace(tiling, column_major=False)


def _without_idle_lanes(tiling: RowTiling) -> RowTiling:
    """A formula's backward pass is close to being bound by arithmetic, which idle lanes waste. Rows
    such as 96 and 384 fill a warp's lanes with vectors of half the length."""
    if not tiling.is_ragged or tiling.threads > WARP or tiling.vec < 8:
        return tiling
    vectors, rest = divmod(tiling.width, tiling.threads * tiling.vec // 2)
    return tiling if rest else replace(tiling, vec=tiling.vec // 2, vectors=vectors)


def _streaming_tables(formula: Formula, rows: Views) -> Formula:
    """RoPE's tables change every few rows. As parameters, they would end a block's run there."""
    is_table = {
        name: math.prod(rows[name].shape[:-1]) > 1 for name in formula.parameters if name in rows
    }
    kept = tuple(
        name
        for name in is_table
        if not is_table[name] or f"d{name}".replace("da0", "dx") in formula.sums
    )
    return replace(formula, parameters=kept)


def _elementwise(x: BufferView, pairing: Pairing | None) -> RowTiling:
    tiling = elementwise_tiling(x, x.shape[-1])
    return elementwise_pairs(tiling, pairing, _THREADS) if pairing else tiling


def _may_be_read_later(source: BufferView, result: BufferView, whole: Shape) -> bool:
    """Whether the result may be this input, which other threads have yet to read."""
    if source.table and source.table.positions:
        own = (*[1] * (result.ndim - 2), source.table.rows, source.table.width)
        return (own, source.dtype) == (result.shape, result.dtype)
    return (source.shape, source.dtype) == (result.shape, result.dtype) and result.shape != whole


def _forward(call: Call, builder: Builder, views: Views) -> None:
    sources = [views[node.detail] for node in call.formula.arrays()]
    sources += [views[store.given] for store in call.stores if store.given]
    for name in call.formula.results:
        clashes = any(_may_be_read_later(each, views[name], views["x"].shape) for each in sources)
        if clashes and name.startswith("y"):
            views[name] = builder.staged(views[name], is_result=True)
    x = views["x"]
    tiling, threads = _forward_tiling(call, builder, x.flattened_from(call.leading))

    stores, later = [], []
    for store in call.stores:
        if fitted := fit_store(store, tiling, x.shape[call.leading :]):
            stores.append(fitted)
            continue
        names = {"y": store.values, "scale": store.given, "found_scale": store.found}
        apart = {role: views[name] for role, name in names.items() if name and name in views}
        apart["x"] = views[store.values] = builder.scratch(store.values, x.shape, builder.real)
        later.append((apart, QuantizeOptions(store.how)))
    call = call._replace(stores=stores)
    _launch_forward(call, builder, _forward_rows(call, views), tiling, threads, *x.shape[-1:])
    for each in later:
        plan_quantize(builder, *each)


def plan_together(builder: Builder, calls: Sequence[tuple[Views, Call]]) -> None:
    """Calls whose results are new, or replace their own x. Two forward calls of one formula share a
    launch if they can."""
    if calls[0][1].backward:
        for views, call in calls:
            with builder.piece():
                call.plan(builder, views)
        return
    launches = [(call, _forward_rows(call, views)) for views, call in calls]
    if len(launches) == 2:
        (first, rows), (second, others) = launches
        is_same = replace(first.formula, parameters=()) == replace(second.formula, parameters=())
        launches = [(first, both)] if is_same and (both := joined(rows, others)) else launches
    for call, rows in launches:
        _launch_forward(call, builder, rows, *_forward_tiling(call, builder, rows["x"]))


def _forward_rows(call: Call, views: Views) -> Views:
    results, quantized = call.formula.results, [store.values for store in call.stores]
    stored = [n for n in results if results[n].varies == Varies.BY_ELEMENT and n not in quantized]
    return _rows(views, call.leading, [*_by_element(call.formula), *stored])


def _forward_tiling(call: Call, builder: Builder, x: BufferView) -> tuple[RowTiling, int]:
    """And how many threads a block has."""
    width, pairing, stores = x.shape[-1], call.pairing, call.stores
    block = max((store.how.block or 0 for store in stores), default=0)
    has_small_blocks = any(store.how.scales != "float32" for store in stores)
    finds_row_scales = any(
        store.scaling == "row" or (store.scaling, store.how.block) == ("block", width)
        for store in stores
        if store.how.scales == "float32"
    )
    if not call.formula.reductions() and not finds_row_scales:
        vec = small_block_vector(x) if has_small_blocks else vector_length(width, x.itemsize)
        tiling = running_on(width, vec, 1) if block else elementwise_tiling(x, width)
        return elementwise_pairs(tiling, pairing, _THREADS) if pairing else tiling, _THREADS
    if has_small_blocks:
        smallest = [store.how.block or 0 for store in stores if store.how.scales != "float32"]
        tiling = tile_small_blocks(builder, x, max(smallest))
    else:
        costly = bool(stores) or not call.trailing
        tiling = tile_forward(builder, x, width, costly=costly, fp8_block=block)
    tiling = tile_pairs(builder, tiling, pairing) if pairing else tiling
    tiling = tiling.filling(_FORWARD_THREADS) if block else fill_block(tiling, x, _FORWARD_THREADS)
    tiling = _within_shared_memory(builder, call.formula, tiling, len(stores))
    return tiling, tiling.block


def _launch_forward(
    call: Call, builder: Builder, rows: Views, tiling: RowTiling, threads: int, line: int = 0
) -> None:
    formula = _streaming_tables(call.formula, rows) if call.pairing else call.formula
    # A result that is stored early frees its registers.
    early_first = sorted(formula.results, key=lambda name: len(formula.only([name]).reductions()))
    formula = replace(formula, results={name: formula.results[name] for name in early_first})
    launch_one_pass(
        builder,
        "fused_forward",
        formula,
        rows,
        tiling,
        _NOT_QUANTIZED,
        threads=threads,
        line=line,
        stores=call.stores,
    )


def _backward(call: Call, builder: Builder, views: Views) -> None:
    """The kernel sums a gradient over rows, or over the whole row. Where one needs both, or a sum
    over part of the row, the kernel leaves terms in scratch."""
    formula, pairing, leading, trailing, *_ = call
    shape, width = views["x"].shape, math.prod(views["x"].shape[leading:])
    results, per_row, jobs = dict(formula.results), [], []
    for name, node in formula.results.items():
        gradient = views[name]
        if math.prod(gradient.shape[leading:]) == 1 < width:
            results[name] = apply("row_sum", node)
            per_row.append(name)
            stored = shape[:leading] + gradient.shape[leading:]
        else:
            stored = gradient.shape[:leading] + shape[leading:]
        if stored != gradient.shape or gradient.table:
            views[name] = builder.scratch(name, stored, builder.real)
            jobs.append((views[name], gradient))
    formula = replace(formula, results=results, per_row=tuple(per_row))
    rows = _rows(views, leading, _by_element(formula))
    x = rows["x"]
    if formula.reductions() or formula.sums:
        tiling = tile_backward(builder, x, trailing, _THREADS)
        if pairing:
            tiling, formula = tile_pairs(builder, tiling, pairing), _streaming_tables(formula, rows)
        else:
            tiling = _without_idle_lanes(tiling)
        tiling = _within_shared_memory(builder, formula, fill_block(tiling, x, _THREADS))
        plan_formula_backward(builder, "fused_backward", formula, rows, views, tiling)
    else:
        by_element = {name: apply("each_element", node) for name, node in results.items()}
        formula, tiling = replace(formula, results=by_element), _elementwise(x, pairing)
        name = "fused_backward"
        launch_one_pass(builder, name, formula, rows, tiling, _NOT_QUANTIZED, threads=_THREADS)
    plan_gradients(builder, jobs, views)
