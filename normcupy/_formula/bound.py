"""A user's formula for one call: its shapes, and its two passes.

Shapes here all have the same rank, and `row` lists the axes that the formula reduces.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from normcupy._formula.derivative import vjp, with_saved
from normcupy._formula.formula import Formula
from normcupy._formula.graph import (
    ROW_WIDTH,
    Binding,
    Node,
    Varies,
    array,
    constant,
    in_order,
    number,
    pairing_of,
    rewritten,
)
from normcupy._formula.integer_sums import check_count, terms_of
from normcupy._formula.pairs import paired_axes
from normcupy._formula.primitives import lowered
from normcupy._formula.text import Program

Shape = tuple[Any, ...]


def broadcast(shapes: Iterable[Shape]) -> Shape:
    """Broadcasts shapes of one rank. Sizes may be symbolic, so they are only compared."""
    return tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*shapes, strict=True))


def shapes_of(program: Program, shapes: Mapping[str, Shape], row: Shape) -> dict[Node, Shape]:
    """Gives the shape of each node, from those of the arrays and of any counters."""
    found: dict[Node, Shape] = {}
    whole = broadcast(shapes[name] for name in program.arrays)
    for node in in_order(program.results.values()):
        if node.op == "array" or (node.op == "counter" and node.detail in shapes):
            found[node] = tuple(shapes[node.detail])
        elif node.varies != Varies.NEVER:
            shape = broadcast(found[each] for each in node.inputs if each in found)
            if node.primitive.pairs:
                first = paired_axes(whole, row, node.detail)
                shape = shape[:first] + whole[first:]
            reduces = node.primitive.is_by_row
            found[node] = tuple(1 if reduces and a in row else n for a, n in enumerate(shape))
    return found


class BoundFormula:
    """A formula that is bound to one call's shapes and numbers. Its forward pass has the results
    y0, y1..., and then the statistics s0, s1... of each row."""

    def __init__(
        self,
        program: Program,
        numbers: Sequence[float],
        shapes: Mapping[str, Shape],
        row: Shape,
        value_of: Any,
    ) -> None:
        """`value_of(node, numbers)` works out a node that depends on numbers alone."""
        self.row, self._value_of = row, value_of
        self._shapes = {name: shapes[name] for name in program.arrays}
        self.shape = broadcast(self._shapes.values())
        self._numbers = dict(zip(program.numbers, map(float, numbers), strict=True))
        self._numbers[ROW_WIDTH.detail] = float(self._width(self.shape))
        self._sizes = sizes = shapes_of(program, shapes, row)
        self._shapes |= {f"d{name}": sizes[node] for name, node in program.results.items()}

        new: dict[Node, Node] = {}
        for node in in_order([*program.results.values(), *program.statistics]):
            new[node] = self._for_this_call(node, [new[each] for each in node.inputs], sizes)
        self._results = {name: new[node] for name, node in program.results.items()}
        self.pairing = pairing_of(self._results.values())
        self.statistics = {f"s{k}": new[node] for k, node in enumerate(program.statistics)}
        self._arrays = {f"d{name}": self._array(name) for name in program.arrays}

    def check_sums_in_float32(self) -> None:
        for terms in filter(None, map(terms_of, self._sizes)):
            check_count(self._width(self._sizes[terms]), self._width(self.shape))

    def _width(self, shape: Shape) -> int:
        return math.prod(shape[axis] for axis in self.row)

    def _array(self, name: str) -> Node:
        by_row = self._width(self._shapes[name]) == 1 < self._width(self.shape)
        return array(name, Varies.BY_ROW if by_row else Varies.BY_ELEMENT)

    def _number(self, value: float) -> Node:
        name = f"n{len(self._numbers)}"
        self._numbers[name] = value
        return number(name)

    def _for_this_call(self, node: Node, inputs: list[Node], sizes: Mapping[Node, Shape]) -> Node:
        if node.op == "array":
            return self._array(node.detail)
        if bind := node.primitive.bind:
            count, width = self._width(sizes[node.inputs[0]]), self._width(self.shape)
            copies, last = width // count if count < width else 1, self.shape[-1:] or (1,)
            return bind(node.with_inputs(inputs), Binding(count, copies, last[0], self._number))
        if node.op == "constant" and not abs(node.detail) < 1e38:  # C++ has no literal for it.
            return self._number(node.detail)
        return node.with_inputs(inputs)

    def _formula(self, results: Mapping[str, Node]) -> Formula:
        """Makes a `Formula` of these results. Arithmetic on numbers alone is done here, once and in
        float64, as Python would."""

        def fold(node: Node) -> Node:
            if node.varies != Varies.NEVER or not node.inputs:
                return node
            if node.op == "integer":  # A kernel takes an int as it is, where a float would round.
                whole = self._value_of(node.inputs[0], self._numbers)
                return node.with_inputs([self._number(int(whole) if abs(whole) < 2**63 else 0)])
            if node.primitive.is_integer:  # A kernel works it out, since a float would not wrap.
                return node
            value = self._number(self._value_of(node, self._numbers))
            return value > 0 if node.primitive.is_condition else value

        leading = [axis for axis in range(len(self.shape)) if axis not in self.row]
        parameters = tuple(
            name
            for name, shape in self._shapes.items()
            if self._array(name).varies == Varies.BY_ELEMENT
            and any(shape[axis] != self.shape[axis] for axis in leading)
        )
        return Formula(rewritten(results, fold), self._numbers, parameters)

    def _reading_saved(self, gradients: Mapping[str, Node], saved: bool) -> dict[str, Node]:
        return with_saved(gradients, self.statistics if saved else {})

    def forward(self) -> Formula:
        return self._formula(self._results | self.statistics)

    def backward(self, present: Collection[str], *, saved: bool = True) -> Formula:
        """Gives a term of `d<array>` for each element of `shape`, from the `d<result>` that are
        present. It reads the statistics if they are `saved`, and otherwise computes them."""
        cotangents = []
        for name, node in self._results.items():
            if f"d{name}" in present:
                cotangent, size = self._array(f"d{name}"), math.prod(self._shapes[f"d{name}"])
                if self._shapes[f"d{name}"] != self.shape:  # Its broadcast copies must sum to it.
                    cotangent *= self._number(size / math.prod(self.shape))
                cotangents.append((node, cotangent))
        gradients = dict.fromkeys(self._arrays, constant(0)) | vjp(cotangents, self._arrays)
        formula = self._formula(self._reading_saved(gradients, saved))
        sums = tuple(f"d{name}" for name in formula.parameters if f"d{name}" in gradients)
        return replace(formula, results=lowered(formula.results), sums=sums)
