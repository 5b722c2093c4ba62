"""A formula that holds matrix products, cut into formulas that hold none.

The prologue gives h, which is the one input of all the products, and the results that need no
product. The other results are grouped into branches, so that no two branches share a product. A
reduction that a branch reads is a stage of its own, since its rows may have another width.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from normcupy._formula import text
from normcupy._formula.graph import Node, apply, array, in_order, leaves, number, substituted
from normcupy._formula.integer_sums import terms_of

H = "h"
MOST_PRODUCTS = 3


class Stage(NamedTuple):
    """A formula, with the whole formula's names for its arrays and results."""

    formula: str
    arrays: tuple[str, ...]  # A product is named as in `Stages.products`.
    numbers: tuple[int, ...]  # places among the whole formula's numbers
    results: tuple[str, ...]

    def inputs(self, named: Mapping[str, Any]) -> dict[str, Any]:
        return {slot: named[name] for slot, name in zip(text.ARRAYS, self.arrays, strict=False)}

    @property
    def outputs(self) -> dict[str, str]:
        return dict(zip(text.RESULTS, self.results, strict=False))


class Product(NamedTuple):
    weight: str
    dtype: str  # A framework's product rounds to this.


class Stages(NamedTuple):
    prologue: Stage | None
    input: str  # This is H, or the array that the products take as it is.
    products: Mapping[str, Product]
    reductions: tuple[Stage, ...]
    branches: tuple[Stage, ...]

    @property
    def before(self) -> tuple[Stage, ...]:
        """The stages that need no product."""
        return (self.prologue, *self.reductions) if self.prologue else self.reductions


def check_products(results: Sequence[Node]) -> None:
    """Refuses a formula whose products are not of one input, or that needs their rows whole."""
    products = leaves(results, "linear")
    text.check_limit(len(products), MOST_PRODUCTS, "products")
    if len({node.inputs[0] for node in products}) > 1:
        raise ValueError("all of a formula's products must take the same input; split it in two")
    after = set(products)
    for node in in_order(results) if products else ():
        follows = not after.isdisjoint(node.inputs)
        needs_row = node.primitive.is_by_row or node.primitive.reads_row or node.primitive.pairs
        if node.op == "quantize" or (follows and (needs_row or node.op in ("rope", "is_picked"))):
            raise ValueError(
                "a formula with a product cannot quantise, and only elementwise steps can follow "
                "the product; split it in two"
            )
        if follows:
            after.add(node)


def _stage(
    program: text.Program, results: Mapping[str, tuple[Node, str]], ranks: Mapping[str, int]
) -> Stage:
    nodes = {name: node for name, (node, _) in results.items()}
    read = {node.detail for node in leaves(nodes.values(), "array")}
    arrays = [name for name in ranks if name in read]
    ordinary = [name for name in arrays if name not in (*program.tables, *program.positions)]
    first = max(ordinary, key=ranks.__getitem__)
    arrays.sort(key=lambda name: name != first)
    text.check_limit(len(arrays), text.MOST_ARRAYS, "arrays and products")
    numbers = [node.detail for node in leaves(nodes.values(), "number")]
    slots = dict(zip(map(array, arrays), map(array, text.ARRAYS), strict=False))
    slots |= zip(map(number, numbers), map(number, text.NUMBERS), strict=False)
    stored = [(node, results[name][1]) for name, node in substituted(nodes, slots).items()]
    formula = text.write(stored, in_float64=program.in_float64)
    return Stage(formula, tuple(arrays), tuple(map(text.NUMBERS.index, numbers)), tuple(results))


def _reductions(results: Sequence[Node]) -> list[Node]:
    """Finds the values of rows that these results read outside their products."""
    order = in_order(results)
    by_row = {node for node in order if node.primitive.is_by_row}
    ends = by_row | {node for node in order if terms_of(node) is not None}
    for node in leaves(results, "multiply"):
        # A row's count is a number, which no stage can store. It stays with the mean it scales.
        factor = {each.op for each in in_order(node.inputs[1:], by_row) if each in by_row}
        if node.inputs[0].op == "row_mean" and factor == {"row_count"}:
            ends.add(node)
    return [node for node in in_order(results, {*ends, *leaves(results, "linear")}) if node in ends]


@functools.lru_cache(1024)
def stages_of(formula: str, ndims: tuple[int, ...], real: str) -> Stages:
    """Cuts a formula whose arrays have these ranks, and which computes in the dtype `real`. Each
    stage starts with one of its highest arrays."""
    program = text.parse(formula)
    if not program.products or program.stores or len(ndims) != len(program.arrays):
        raise ValueError("the formula has no product, quantises, or takes other arrays")
    check_products([*program.results.values()])
    # An exact sum may rely on the float64 of an operand that its own stage lacks.
    program = program._replace(in_float64=real == "float64")
    h, names = program.products[0].inputs[0], {n: f"p{k}" for k, n in enumerate(program.products)}
    after = {name: node for name, node in program.results.items() if leaves([node], "linear")}
    reductions = {node: f"r{k}" for k, node in enumerate(_reductions([*after.values()]))}
    integers = {node: node.detail for node in reductions if node.op == "integer"}
    given = dict(zip(program.arrays, ndims, strict=True))

    def rank_of(node: Node) -> int:
        read = {each.detail for each in leaves([node], "array")}
        return max(given[name] for name in read - {*program.tables, *program.positions})

    ranks = dict.fromkeys(names.values(), rank_of(h)) | given
    ranks |= {name: rank_of(node) for node, name in reductions.items()}
    stand_ins = {node: array(name) for node, name in (names | reductions).items()}
    stand_ins |= {n: apply("integer", stand_ins[n], detail=dtype) for n, dtype in integers.items()}
    branches: dict[frozenset[str], dict[str, tuple[Node, str]]] = {}
    for name, node in substituted(after, stand_ins).items():
        own = {name: (node, program.dtypes[name])}
        used = frozenset(each.detail for each in leaves([node], "array")) & {*names.values()}
        for other in [each for each in branches if each & used]:
            used, own = used | other, branches.pop(other) | own
        branches[used] = own

    before = {} if h.op == "array" else {H: (h.inputs[0], h.detail)}
    before |= {n: (y, program.dtypes[n]) for n, y in program.results.items() if n not in after}
    stored = ({name: (node, integers.get(node, real))} for node, name in reductions.items())
    return Stages(
        _stage(program, before, ranks) if before else None,
        H if H in before else h.detail,
        {name: Product(node.inputs[1].detail, node.detail) for node, name in names.items()},
        tuple(_stage(program, each, ranks) for each in stored),
        tuple(_stage(program, each, ranks) for each in branches.values()),
    )


def terms_added(branch: Stage, product: str) -> list[str | None]:
    """Gives an entry for each use of a product: the array that is added to it, or else None."""
    names = dict(zip(map(array, text.ARRAYS), branch.arrays, strict=False))
    results = [*text.parse(branch.formula).results.values()]
    found: list[str | None] = [None for node in results if names.get(node) == product]
    for node in in_order(results):
        if product in (inputs := [*map(names.get, node.inputs)]):
            found.append(inputs[1] if node.op == "add" and inputs[0] == product else None)
    return found


def without_bias(branch: Stage, product: str, bias: str) -> Stage:
    """Gives the branch that follows a product to which the bias has been added already."""
    program, slots = text.parse(branch.formula), text.ARRAYS[: len(branch.arrays)]
    own, term = (array(slots[branch.arrays.index(name)]) for name in (product, bias))
    nodes = substituted(program.results, {own + term: own})
    results = {name: (node, program.dtypes[name]) for name, node in nodes.items()}
    # These ranks keep the arrays in their order.
    rest = _stage(program, results, {slot: -place for place, slot in enumerate(slots)})
    arrays = tuple(branch.arrays[slots.index(slot)] for slot in rest.arrays)
    numbers = tuple(branch.numbers[place] for place in rest.numbers)
    return Stage(rest.formula, arrays, numbers, branch.results)
