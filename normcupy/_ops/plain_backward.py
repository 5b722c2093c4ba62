"""A backward op's formula on a framework's own arrays, for the framework to differentiate."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Protocol

from normcupy import _definitions
from normcupy._formula.evaluate import evaluate
from normcupy._formula.primitives import Library, lowered
from normcupy._layout import Result, Shape
from normcupy._ops import (
    FUSED,
    FUSED_BACKWARD,
    GATED,
    GATED_BACKWARD,
    GROUP_NORM,
    GROUP_NORM_BACKWARD,
    ROPE,
    ROPE_BACKWARD,
    ROW_NORM,
    ROW_NORM_BACKWARD,
)
from normcupy._ops.base import Arrays, Names, Op
from normcupy._ops.plain import arranged, definition
from normcupy._ops.plain_fused import fused_gradients

FORWARD_OF: dict[Op, Op] = {
    ROW_NORM_BACKWARD: ROW_NORM,
    GROUP_NORM_BACKWARD: GROUP_NORM,
    GATED_BACKWARD: GATED,
    FUSED_BACKWARD: FUSED,
    ROPE_BACKWARD: ROPE,
}


class BackwardLibrary(Library, Protocol):
    def following(self, x: Any, mean: Any, rstd: Any) -> tuple[Any, Any]:
        """These statistics of x, with the derivatives that they have as functions of x."""

    def broadcast_to(self, x: Any, shape: Shape, like: Any) -> Any:
        """x may be a number; it then takes `like`'s dtype and device."""

    def sum_to(self, x: Any, shape: Shape) -> Any: ...
    def stack(self, arrays: Sequence[Any], axis: int) -> Any: ...


def saved_statistics(op: Op) -> Names:
    """The inputs that are a forward op's statistics."""
    return FORWARD_OF[op].statistics if op in FORWARD_OF else ()


def _of_fused(
    inputs: Arrays, options: Any, library_over: Callable[[Shape], Any], wanted: Container[str]
) -> dict[str, Any]:
    tables = FUSED.tables(inputs, options)
    expanded = tables.expanded(inputs, library_over(()))
    arrays, row = arranged(FUSED, expanded, options)
    found, library = {}, library_over(row)
    for gradient, terms in fused_gradients(arrays, row, options, library, wanted).items():
        name = gradient.removeprefix("d")
        found[gradient] = terms.reshape(expanded[name].shape)
        if name in tables.tables:
            found[gradient] = tables.gradient(name, found[gradient], inputs, library)
    return found


def gradients_plainly(
    op: Op,
    inputs: Arrays,
    dtypes: _definitions.Dtypes,
    options: Any,
    library_over: Callable[[Shape], BackwardLibrary],
    results: Mapping[str, Result],
) -> dict[str, Any]:
    """The values of these results. The other arguments are as for `evaluate_plainly`."""
    if op is ROPE_BACKWARD:
        found: dict[str, Any] = {}
        for side in ROPE.sides(dtypes, options):
            given, wanted = side.inward(inputs), side.inward(results)
            found |= side.outward(_of_fused(given, side.options, library_over, wanted))
        return found
    if op is FUSED_BACKWARD:
        return _of_fused(inputs, options, library_over, results)
    arrays, row = arranged(FORWARD_OF[op], inputs, options)
    library, forward = library_over(row), definition(FORWARD_OF[op], dtypes, options)
    given = arrays | {**forward.numbers}
    for statistics in forward.reductions():
        source = evaluate(lowered({"source": statistics.inputs[0]}), given, library)["source"]
        given["mean"], given["rstd"] = library.following(source, given.get("mean"), given["rstd"])

    if op is ROW_NORM_BACKWARD:
        formula = _definitions.row_norm_backward(dtypes, options)
    else:
        formula = _definitions.backward(forward, dtypes)
    is_packed = op is GATED_BACKWARD and "up" not in inputs
    values = evaluate((formula if is_packed else formula.only(results)).results, given, library)
    if is_packed:
        halves = [values["dx"], values["dup"]][:: -1 if options.packing == "up_gate" else 1]
        values["dx"] = library.stack(halves, -1 if options.packing == "interleaved" else -2)
    for name in values.keys() & op.sums:
        values[name] = library.sum_to(values[name], arrays[name.removeprefix("d")].shape)
    return {name: values[name].reshape(result.shape) for name, result in results.items()}
