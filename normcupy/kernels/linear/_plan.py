"""Plans the launch of linear.cu."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from normcupy._base.layout import Shape
from normcupy._formula.formula import Formula
from normcupy._formula.products import H
from normcupy.kernels._builder import Builder, Constants, OperandLayout
from normcupy.kernels._view import BufferView
from normcupy.kernels.linear._code import PROLOGUES_H, Epilogue, linear_code
from normcupy.kernels.linear._tiling import Tiling, row_bytes, tile, tile_prologue
from normcupy.kernels.rows import _planner
from normcupy.kernels.rows._call import Call, Views, as_rows, by_element
from normcupy.kernels.rows._operands import row_operands


class Branch(NamedTuple):
    """Weights of one height, and the elementwise formula in which their products meet."""

    weights: Mapping[str, BufferView]  # by the formula's names for their products
    formula: Formula
    views: Views


def _stores_h_in_rows(h: BufferView, views: Views, call: Call) -> bool:
    """Whether the prologue's rows are h's, and it computes each of h's elements."""
    if views.get(PROLOGUES_H) != h or views["x"].shape != h.shape or call.pairing:
        return False
    is_by_element = call.formula.results[PROLOGUES_H].varies.is_by_element
    return is_by_element and call.trailing and call.leading == h.ndim - 1


def _weight_operand(weight: BufferView, extents: Shape, vec: int) -> OperandLayout:
    """A weight's row is the first coordinate of its index."""
    stride, step = weight.strides
    alignment = weight.alignment((stride, vec)) if step == 1 else 0
    return OperandLayout(weight, (stride, *[0] * (len(extents) - 1)), step, alignment)


def plan_linear(
    builder: Builder,
    h: BufferView,
    prologue_of: Callable[[BufferView], tuple[Views, Call]] | None,
    branches: Sequence[Branch],
) -> None:
    """Plans the products of h. `prologue_of` gives the call that stores h in a given view, and any
    results that need no product. It gets a launch of its own only if a block cannot run it."""
    weights = [[*branch.weights.values()] for branch in branches]
    if prologue_of:
        (views, call), tiling = prologue_of(h), tile(builder, h, weights, has_prologue=True)
        if _stores_h_in_rows(h, views, call) and (rows := tile_prologue(builder, h, tiling)):
            stored = (n for n, node in call.formula.results.items() if node.varies.is_by_element)
            views = as_rows(views, call.leading, [*by_element(call.formula), *stored])
            del views[PROLOGUES_H]
            return _launch(builder, h, tiling, branches, views, call.formula, rows.constants())
        h = builder.scratch(H, h.shape, h.dtype) if h.name == H else h
        views, call = prologue_of(h)
        with builder.piece():  # Its end copies out the results that the planner has staged.
            _planner.plan(call, builder, views)
    tiling = tile(builder, h, weights, has_prologue=False)
    _launch(builder, h, tiling, branches, {"x": h, H: h}, None, {})


def _launch(
    builder: Builder,
    h: BufferView,
    tiling: Tiling,
    branches: Sequence[Branch],
    views: Views,
    prologue: Formula | None,
    row_constants: Constants,
) -> None:
    epilogues, weights, first = list[Epilogue](), dict[str, BufferView](), 0
    for (own_weights, formula, own), count in zip(branches, tiling.blocks, strict=True):
        prefix, blocks = f"b{len(epilogues)}_", range(first, first := first + count)
        epilogues.append(Epilogue(prefix, formula, [*own_weights], own["x"].shape[-1], blocks))
        weights |= {(prefix + name).upper(): each for name, each in own_weights.items()}
        views |= {prefix + n: view for n, view in own.items() if n not in ("x", *own_weights)}
    extents, operands = row_operands(views, [*views], tiling.vec, range(h.ndim - 1))
    operands |= {name: _weight_operand(each, extents, tiling.vec) for name, each in weights.items()}

    rows = math.prod(extents)
    # The prologue's arguments are those of one_pass.cu, with no row to prefetch.
    scalars = [rows, 0, *prologue.used_numbers().values()] if prologue else [rows]
    scalars += [n for branch in branches for n in branch.formula.used_numbers().values()]
    constants = {
        **row_constants,
        **tiling.constants(),
        "WIDTH": h.shape[-1],
        "ROW_BYTES": row_bytes(h),
        "MOST_WEIGHTS": max(len(branch.weights) for branch in branches),
        "VOLATILE_LOADS": True,
        "REDUCTIONS": 0,
        "LAUNCH": 0,
        "LAST_LAUNCH": True,
        "RELOADS_PARAMETERS": False,
    }
    builder.launch(
        "linear",
        constants,
        {**operands, "EXCHANGE": None},
        extents,
        scalars,
        blocks=sum(tiling.blocks),
        threads=tiling.threads,
        shared_bytes=rows * row_bytes(h) if prologue else 0,
        formula=linear_code(prologue, h.dtype, epilogues),
        summary=str(tiling),
    )
