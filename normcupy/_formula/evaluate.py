"""Evaluates a formula with any array library. Its arrays all have one rank here."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from normcupy._formula.bound import BoundFormula
from normcupy._formula.formula import Formula
from normcupy._formula.graph import Node, in_order, rewritten
from normcupy._formula.integer_sums import added_as_integers
from normcupy._formula.library import Library, Shape
from normcupy._formula.primitives import lowered

Arrays = Mapping[str, Any]


@functools.lru_cache(256)
def _schedule(
    keeps_norms: bool, *named: tuple[str, Node]
) -> tuple[Mapping[str, Node], Sequence[Node], Mapping[Node, Node | None]]:
    """Gives the lowered results, their nodes in order, and the node after which each is freed."""
    results = lowered(dict(named), keep=["normalize"] if keeps_norms else [])
    order = in_order(results.values())
    last_user: dict[Node, Node | None] = {each: node for node in order for each in node.inputs}
    return results, order, last_user | dict.fromkeys(results.values())


def evaluate(formula: Formula, arrays: Arrays, library: Library) -> dict[str, Any]:
    """Gives the value of each result. A framework keeps each norm as one step, because it can then
    take more stable derivatives of it."""
    results, order, last_user = _schedule(library.is_differentiated, *formula.results.items())
    given = {**library.operands(order, arrays), **formula.numbers}
    values: dict[Node, Any] = {}
    for node in order:
        if not node.inputs:
            values[node] = node.detail if node.op == "constant" else given[node.detail]
            continue
        function = node.primitive.evaluate
        assert function, f"{node.op} must be lowered first"
        detail = () if node.detail is None else (node.detail,)
        values[node] = function(library, *[values[each] for each in node.inputs], *detail)
        for each in node.inputs:
            if last_user[each] is node:
                values.pop(each, None)
    return {name: values[node] for name, node in results.items()}


def forward_pass(
    bound: BoundFormula, arrays: Arrays, library: Library, wanted: Collection[str]
) -> dict[str, Any]:
    """Gives the wanted results. "statistics" holds all of a row's, along the row's last axis."""
    library = library.for_rows(bound.row, bound.shape)
    statistics = bound.statistics if "statistics" in wanted else {}
    formula = bound.forward().only({*wanted, *statistics})
    if library.is_differentiated:
        formula = replace(formula, results=rewritten(formula.results, added_as_integers))
    values = evaluate(formula, arrays, library)
    if statistics:
        shape = tuple(1 if axis in bound.row else n for axis, n in enumerate(bound.shape))
        each = [library.broadcast_to(values.pop(n), shape, arrays["x"]) for n in statistics]
        values["statistics"] = library.concatenate(each, bound.row[-1])
    return values


def backward_pass(
    bound: BoundFormula, arrays: Arrays, library: Library, wanted: Mapping[str, Shape]
) -> dict[str, Any]:
    """Gives the wanted gradients, each summed to its shape, from the cotangents among `arrays`."""
    library = library.for_rows(bound.row, bound.shape, is_backward=True)
    like, saved = next(iter(arrays.values())), not library.is_differentiated
    if saved and "statistics" in arrays:
        before, packed = (slice(None),) * bound.row[-1], arrays["statistics"]
        each = {name: packed[*before, k : k + 1] for k, name in enumerate(bound.statistics)}
        arrays = {**arrays, **each}
    terms = evaluate(bound.backward(arrays, saved=saved).only(wanted), arrays, library)
    return {name: library.sum_to(each, wanted[name], like) for name, each in terms.items()}
