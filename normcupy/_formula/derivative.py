"""Reverse mode over a graph. The result is another graph."""

from collections.abc import Iterable

from normcupy._formula.graph import (
    Node,
    Results,
    Varies,
    apply,
    array,
    in_order,
    mean_share,
    partner,
    substituted,
    where,
)
from normcupy._formula.primitives import lowered


def vjp(cotangents: Iterable[tuple[Node, Node]], arrays: Results) -> dict[str, Node]:
    """Gives each array's gradient, from pairs of a result and its cotangent.

    A gradient has a term for every element. Whoever stores it adds those up over the axes along
    which its array broadcasts.
    """
    seeds = list(cotangents)
    order = in_order(result for result, _ in seeds)
    depends = set(arrays.values())
    for node in order:
        if any(each in depends for each in node.inputs):
            depends.add(node)

    # A branch that is not taken has a cotangent of 0, which an infinite slope would turn to NaN.
    in_branch = {*in_order(each for n in order if n.op == "where" for each in n.inputs[1:])}
    totals: dict[Node, Node] = {}

    def add(node: Node, term: Node | None) -> None:
        if term is not None and node in depends:
            totals[node] = term + totals[node] if node in totals else term

    for result, cotangent in seeds:
        add(result, cotangent)
    for node in reversed(order):
        if node in totals and node.inputs:
            rule = node.primitive.vjp
            assert rule, f"{node.op} has no derivative"
            for each, term in zip(node.inputs, rule(node, totals[node]), strict=False):
                if term and node in in_branch and not node.primitive.passes_zero:
                    size = apply("abs", totals[node])
                    if node.primitive.pairs:
                        size += partner(size, node.detail)
                    size = mean_share(size) if node.primitive.reads_row else size
                    term = where(size <= 0, 0, term)
                add(each, term)
    return {name: totals[node] for name, node in arrays.items() if node in totals}


def with_saved(results: Results, saved: Results) -> dict[str, Node]:
    """Makes the results read each `saved` row value from an array of its name, not compute it."""
    arrays = {node: array(name, Varies.BY_ROW) for name, node in lowered(saved).items()}
    return substituted(lowered(results), arrays)
