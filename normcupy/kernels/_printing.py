"""Prints a formula's nodes as CUDA. Only our own names and checked numbers ever reach the text."""

import collections
import functools
from collections.abc import Container, Iterable, Mapping, Sequence

from normcupy._formula.activations import activate
from normcupy._formula.derivative import vjp
from normcupy._formula.graph import Node, Varies, array, in_order
from normcupy._formula.primitives import lowered

UNROLL = "#pragma unroll"
# The parameters that generated methods take.
ARGS, COORD, INDEX = "const Arguments& args", "const ThreadCoord& coord", "const Index<RANK>& index"


def operand_at(name: str) -> str:
    """Prints the expression for row `index` of the named array."""
    return f"{name.upper()}(args, index)"


def loaded(fragments: Iterable[str], others: Iterable[str] = ()) -> list[str]:
    """Prints the loads of the named arrays' fragments, and of the `others`' values for the row."""
    operands = {name: operand_at(name) for name in fragments}
    return [
        *(f"{name} = {{coord, {operand}}};" for name, operand in operands.items()),
        *(f"{name} = {operand_at(name)}.get();" for name in others),
        *(f"{name}.load_ends(coord, {operand});" for name, operand in operands.items()),
    ]


def indented(lines: Iterable[str]) -> list[str]:
    return [line if line.startswith("#") else f"  {line}" for line in lines]


def braced(opening: str, lines: Iterable[str], closing: str = "}") -> list[str]:
    return [f"{opening} {{", *indented(lines), closing]


def unrolled(index: str, start: str, stop: str, lines: Iterable[str]) -> list[str]:
    return [UNROLL, *braced(f"for (int {index} = {start}; {index} < {stop}; ++{index})", lines)]


def _leaf(node: Node) -> str:
    if node.op == "counter":
        return f"counter_of({operand_at(node.detail)}, args, coord, i)"
    return f"real({node.detail!r})" if node.op == "constant" else f"args.{node.detail}.value"


def expressions(targets: Sequence[Node], known: Mapping[Node, str]) -> tuple[list[str], list[str]]:
    """Prints the code for one element: statements, and then an expression for each target.

    `known` has the expression of each array, and of each rounding and reduction.
    """
    order = in_order(targets, known)
    uses = collections.Counter(each for node in order if node not in known for each in node.inputs)
    uses.update(targets)
    text: dict[Node, str] = {}
    statements: list[str] = []
    for node in order:
        if node in known or not node.inputs:
            text[node] = known.get(node) or _leaf(node)
            continue
        template = node.primitive.cuda
        assert template, f"the kernel must compute each {node.op} itself"
        text[node] = template.format(*(text[each] for each in node.inputs), detail=node.detail)
        if uses[node] > 1:
            name = f"t{len(statements)}"
            statements.append(f"const auto {name} = {text[node]};")
            text[node] = name
    return statements, [text[target] for target in targets]


def expression(node: Node, known: Mapping[Node, str]) -> str:
    statements, (value,) = expressions([node], known)
    return f"[&] {{ {' '.join(statements)} return {value}; }}()" if statements else value


def row_steps(targets: Iterable[Node], known: dict[Node, str]) -> list[str]:
    """Computes the targets' steps that have one value for each row, and adds them to `known`. They
    come before a loop over elements, since the compiler does not move them out of its branches."""
    lines = []
    for node in in_order(targets, known):
        if node not in known and node.varies == Varies.BY_ROW:
            name = f"of_row{len(known)}"
            lines.append(f"const auto {name} = {expression(node, known)};")
            known[node] = name
    return lines


def accumulations(
    sums: Mapping[str, Node], known: Mapping[Node, str], conditions: Mapping[str, str] | None = None
) -> list[str]:
    """Adds a term to each of these variables, if its condition holds. A product always goes in by
    fma."""
    factors = {name: t.inputs if t.op == "multiply" else (t,) for name, t in sums.items()}
    statements, values = expressions([each for term in factors.values() for each in term], known)
    remaining = iter(values)
    for name, term in factors.items():
        printed = ", ".join(next(remaining) for _ in term)
        total = f"math::fma({printed}, {name})" if len(term) == 2 else f"{name} + {printed}"
        total = f"either({conditions[name]}, {total}, {name})" if conditions else total
        statements.append(f"{name} = {total};")
    return statements


def arguments_struct(base: str, numbers: Mapping[str, float]) -> list[str]:
    members = [
        f"{'Whole' if isinstance(n, int) else ''}Number {name};" for name, n in numbers.items()
    ]
    return braced(f"struct Arguments : {base}", members, "};")


def row_value(name: str, integers: Container[str]) -> str:
    """Declares the variable that holds an array's one value for the row."""
    return f"{name.upper()}::Element::Native {name};" if name in integers else f"real {name};"


@functools.cache
def activation_functions(name: str | None) -> str:
    """Prints `activation(x)` and `activation_vjp(x, dy)`, for a kernel that is written by hand."""
    x, dy = array("x"), array("dy")
    y = activate(name, x)
    lines = ['#include "include/special.cuh"']
    for signature, node in (
        ("activation(real x)", y),
        ("activation_vjp(real x, real dy)", vjp([(y, dy)], {"dx": x})["dx"]),
    ):
        statements, (value,) = expressions([*lowered({"": node}).values()], {x: "x", dy: "dy"})
        lines += braced(f"INLINE real {signature}", [*statements, f"return {value};"])
    return "\n".join(lines)
