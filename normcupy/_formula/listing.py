"""A formula as lines for people to read."""

import collections
from collections.abc import Mapping

from normcupy._formula.formula import Formula
from normcupy._formula.graph import Node, in_order


def _expression(node: Node, inputs: list[str]) -> str:
    if node.primitive.sign:
        return f"({inputs[0]} {node.primitive.sign} {inputs[1]})"
    if node.op in ("normalize", "statistics"):
        name = f"{'layer' if node.detail else 'rms'}_{node.op}"
    else:
        casts = dict.fromkeys(("round", "integer"), f"as_{node.detail}")
        name = {"activate": node.detail, **casts}.get(node.op, node.op)
    return f"{name}({', '.join(inputs)})"


def listed(formula: Formula, labels: Mapping[str, str]) -> list[str]:
    """Gives a formula's lines. A value gets a line of its own if it is a result or has several
    uses. `labels` replace the names of arrays and results."""
    order = in_order(formula.results.values())
    uses = collections.Counter(each for node in order for each in node.inputs)
    text: dict[Node, str] = {}
    lines: list[str] = []
    for node in order:
        if node.op in ("array", "counter"):
            text[node] = labels.get(node.detail, node.detail)
        elif not node.inputs:
            text[node] = f"{formula.numbers.get(node.detail, node.detail):g}"
        else:
            text[node] = _expression(node, [text[each] for each in node.inputs])
        names = [labels.get(name, name) for name, y in formula.results.items() if y is node]
        if names or (node.inputs and uses[node] > 1):
            names = names or [f"t{len(lines)}"]
            lines.append(f"  {' = '.join(names)} = {text[node]}")
            text[node] = names[0] if node.inputs else text[node]
    return lines
