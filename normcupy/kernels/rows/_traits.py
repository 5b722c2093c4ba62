"""What planners ask of a formula: how often it goes over a row, and how much it computes."""

from normcupy._formula.formula import Formula
from normcupy._formula.graph import Node, in_order


def passes_before(formula: Formula) -> dict[Node, int]:
    """Counts the passes over the row that must end before each node can be computed."""
    passes: dict[Node, int] = {}
    for node in in_order(formula.results.values()):
        latest = max((passes[each] for each in node.inputs), default=0)
        passes[node] = latest + node.primitive.reduces
    return passes


def reductions_by_pass(formula: Formula) -> list[list[Node]]:
    """Groups the reductions. Those that do not depend on each other share a pass."""
    passes, reductions = passes_before(formula), formula.reductions()
    count = max((passes[node] for node in reductions), default=0)
    return [[node for node in reductions if passes[node] == k + 1] for k in range(count)]


def has_special_function(formula: Formula) -> bool:
    return any(node.primitive.is_special for node in in_order(formula.results.values()))


def is_bound_by_memory(formula: Formula) -> bool:
    """Whether the pass has as little arithmetic as a plain norm's."""
    return not has_special_function(formula) and len(reductions_by_pass(formula)) <= 1


def norms_in(formula: Formula) -> list[bool]:
    """Says of each norm whether it is centred."""
    return [node.detail for node in formula.reductions() if node.op == "statistics"]
