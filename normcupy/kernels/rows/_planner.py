"""The one planner of every op but GroupNorm. It takes a formula and views of its arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from normcupy._base.dtypes import FLOATS
from normcupy._base.layout import Shape
from normcupy._formula.bound import BoundFormula
from normcupy._formula.graph import Varies, array, substituted
from normcupy.kernels._builder import Builder
from normcupy.kernels._view import BufferView
from normcupy.kernels.rows._backward import plan_backward
from normcupy.kernels.rows._call import Call, Views
from normcupy.kernels.rows._forward import plan_forward, plan_forward_together


def call_of(
    views: Mapping[str, BufferView], bound: BoundFormula, leading: int, row: Shape, backward: bool
) -> tuple[Views, Call]:
    """Gives the views and the `Call` for one pass of a bound formula. The planner takes the call's
    whole shape from x, so the array in that slot is renamed a0."""
    views = {n: replace(v, dtype="uint8") if v.dtype == "bool" else v for n, v in views.items()}
    x = views["x"].restrided(bound.shape, views["x"].strides)
    # It also fits its vectors to x's elements, which are no guide if those are integers.
    views |= {"a0": views["x"], "x": x if x.dtype in FLOATS else replace(x, dtype="float32")}
    if packed := views.pop("statistics", None):
        views |= {name: packed[..., k : k + 1] for k, name in enumerate(bound.statistics)}
    formula = (bound.backward(views) if backward else bound.forward()).only(views).lowered()
    renamed = {array("x", varies): array("a0", varies) for varies in Varies}
    formula = replace(
        formula,
        results=substituted(formula.results, renamed),
        parameters=tuple("a0" if name == "x" else name for name in formula.parameters),
    )
    kernel, trailing = (
        f"fused_{'backward' if backward else 'forward'}",
        not row or row[0] == leading,
    )
    statistics = tuple(bound.statistics)
    return views, Call(kernel, formula, leading, trailing, backward, statistics, bound.pairing)


def plan(call: Call, builder: Builder, views: Views) -> None:
    builder.flushes_sigmoid = call.flushes_sigmoid
    (plan_backward if call.backward else plan_forward)(call, builder, views)


def plan_together(builder: Builder, calls: Sequence[tuple[Views, Call]]) -> None:
    """Plans calls of one pass. The results of each must be new, or replace its own x."""
    if not calls[0][1].backward:
        return plan_forward_together(builder, calls)
    for views, call in calls:
        with builder.piece():
            plan_backward(call, builder, views)
