"""An op's forward or backward pass: a graph of its results, and what back ends must know of it."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

from normcupy._formula.graph import (
    Node,
    Pairing,
    Results,
    Varies,
    array,
    in_order,
    leaves,
    pairing_of,
)
from normcupy._formula.primitives import lowered


@dataclass(frozen=True)
class Formula:
    results: Results  # in the order in which they are best stored
    numbers: Mapping[str, float] = field(default_factory=dict)
    parameters: tuple[str, ...] = ()  # the arrays that many rows share
    sums: tuple[str, ...] = ()  # the results that are added up over those rows
    per_row: tuple[str, ...] = ()  # the gradients that have one value for each row
    tables: tuple[str, ...] = ()  # streamed arrays that adjacent rows share, so mostly in cache

    def only(self, names: Container[str]) -> "Formula":
        results = {name: node for name, node in self.results.items() if name in names}
        return replace(self, results=results, sums=tuple(n for n in self.sums if n in names))

    def lowered(self) -> "Formula":
        return replace(self, results=lowered(self.results))

    def arrays(self) -> list[Node]:
        return leaves(self.results.values(), "array")

    def counters(self) -> list[str]:
        return [node.detail for node in leaves(self.results.values(), "counter")]

    def operands(self) -> list[str]:
        """The names of the views that a kernel needs, apart from those of the results."""
        return [*(node.detail for node in self.arrays()), *self.counters()]

    def streamed(self) -> list[str]:
        """The arrays that have an element of their own for each of the result's."""
        elementwise = (each.detail for each in self.arrays() if each.varies == Varies.BY_ELEMENT)
        return [name for name in elementwise if name not in self.parameters]

    def reductions(self) -> list[Node]:
        return [node for node in in_order(self.results.values()) if node.primitive.reduces]

    def row_values(self) -> list[Node]:
        """The numbers that the reductions give for each row. A record of several counts by its
        fields."""
        order = in_order(self.results.values())
        records = {node for node in order if node.primitive.is_record}
        plain = {node for node in order if node.primitive.reduces} - records
        return [node for node in order if node in plain or records.intersection(node.inputs)]

    def pairing(self) -> Pairing | None:
        return pairing_of(self.results.values())

    def used_numbers(self) -> dict[str, float]:
        names = (each.detail for each in leaves(self.results.values(), "number"))
        return {name: self.numbers[name] for name in names}


IDENTITY = Formula({"y": array("x")})  # Quantising is a way to store, and no part of a formula.
