"""Prints a formula as the `Formula` of one_pass.cu."""

import itertools
from collections.abc import Mapping, Sequence

from normcupy._formula.formula import Formula
from normcupy._formula.graph import Node, Varies, in_order, integer_arrays
from normcupy.kernels._printing import (
    ARGS,
    COORD,
    INDEX,
    UNROLL,
    arguments_struct,
    braced,
    expression,
    expressions,
    loaded,
    operand_at,
    row_steps,
    row_value,
    unrolled,
)
from normcupy.kernels.rows._quantized import Store


class _Body:
    """Computes a thread's elements in one loop after another. A loop ends only where its values are
    needed all together: to round them in pairs, to swap, reduce or store them."""

    def __init__(self, known: dict[Node, str], reloads: Sequence[str]) -> None:
        self.lines: list[str] = []
        self.members: list[str] = []
        self._reductions = 0
        self._known, self._reloads = known, reloads
        self._arrays: dict[Node, str] = {}
        self._numbers = itertools.count()

    def _prepare(self, targets: Sequence[Node]) -> None:
        for node in in_order(targets, self._known):
            if node in self._known:
                continue
            if node.primitive.reduces:
                self._reduce(node)
            elif node.op == "round" and node.varies == Varies.BY_ELEMENT:
                self._round(node)
            elif node.op == "partner":
                values = self.elements(*node.inputs)
                self._keep(node.inputs[0], values)
                self._known[node] = f"coord.partner({values}, i)"

    def _loop(self, targets: Sequence[Node]) -> str:
        """Computes the targets into a new array, interleaved if there are several, and names it."""
        self._prepare(targets)
        self.lines += row_steps(targets, self._known)
        name, count = f"values{next(self._numbers)}", len(targets)
        statements, values = expressions(targets, self._known)
        places = ["i"] if count == 1 else [f"{count} * i + {k}" for k in range(count)]
        statements += [f"{name}[{at}] = {value};" for at, value in zip(places, values, strict=True)]
        element = f"{targets[0].detail}::Native" if targets[0].primitive.is_integer else "real"
        self.lines.append(f"{element} {name}[{f'{count} * ' * (count > 1)}ELEMENTS_PER_THREAD];")
        self.lines += unrolled("i", "0", "ELEMENTS_PER_THREAD", statements)
        return name

    def elements(self, *targets: Node) -> str:
        self._prepare(targets)
        computed = self._arrays.get(targets[0]) if len(targets) == 1 else None
        return computed or self._loop(targets)

    def stored(self, node: Node) -> str:
        """Acts like `elements`. Later steps read the array, as the compiler may not see that they
        would compute the same again."""
        name = self.elements(node)
        if node not in self._known:
            self._keep(node, name)
        return name

    def scalar(self, node: Node) -> str:
        self._prepare([node])
        return expression(node, self._known)

    def _keep(self, node: Node, name: str) -> None:
        self._arrays[node], self._known[node] = name, f"{name}[i]"

    def _round(self, node: Node) -> None:
        name = self._loop(node.inputs)
        self.lines += [UNROLL, "for (int i = 0; i < ELEMENTS_PER_THREAD; i += VEC)"]
        self.lines.append(f"  round_to<{node.detail}, VEC>({name} + i);")
        self._keep(node, name)

    def _reduce(self, node: Node) -> None:
        x, *eps = node.inputs
        values = self.elements(x)
        if x.varies == Varies.BY_ELEMENT:
            self._keep(x, values)
        number, self._reductions = self._reductions, self._reductions + 1
        assert node.primitive.reducer
        reducer = node.primitive.reducer.format(detail=str(node.detail).lower(), number=number)
        self.members.append(f"{reducer} reduce{number};")
        self._known[node] = name = f"{node.op}{number}"
        call = f"reduce{number}({', '.join([values, *map(self.scalar, eps)])}, args, coord, row)"
        self.lines.append(
            f"const auto {name} = {call}{' / WIDTH' if node.primitive.averages else ''};"
        )
        self.lines.append(f"if constexpr (decltype(reduce{number})::ENDS_LAUNCH) return;")
        if self._reloads:
            self.lines += braced("if constexpr (RELOADS_PARAMETERS)", self._reloads)

    def quantize(self, node: Node, store: Store) -> None:
        values, name = self.elements(node), store.values
        types = [f"{name}_format", name, store.given, store.found]
        arguments = ", ".join(each.upper() if each else "Absent" for each in types)
        self.members.append(f"Output<{self._reductions}, {arguments}> {name}_output;")
        self._reductions += store.scaling == "row"
        number = f"args.{name}_scale.value"
        self.lines.append(f"{name}_output.store(args, coord, row, active, {values}, {number});")
        self.lines.append(f"if constexpr (decltype({name}_output)::ENDS_LAUNCH) return;")


def one_pass_code(
    formula: Formula, pairs: Mapping[str, tuple[str, str]], stores: Sequence[Store]
) -> str:
    """Prints the formula's code. Each of the `pairs` is an operand that carries two arrays or two
    results, interleaved."""
    arrays = {node.detail: node for node in formula.arrays()}
    carriers = {name: pair for pair, names in pairs.items() for name in names}
    known, members, fragments, by_row = {}, [], [], []
    for name in sorted(arrays, key=lambda name: name not in formula.parameters):
        node, carrier = arrays[name], carriers.get(name, name)
        if node.varies == Varies.BY_ROW:
            known[node] = name
            by_row.append(name)
            members.append(row_value(name, integer_arrays(formula.results.values())))
            continue
        paired = carrier in pairs
        known[node] = f"{carrier}[2 * i + {pairs[carrier].index(name)}]" if paired else f"{name}[i]"
        if carrier not in fragments:
            members.append(f"Fragment<{carrier.upper()}{', 2 * VEC' * paired}> {carrier};")
            fragments.append(carrier)

    loads = [*fragments, *by_row]
    parameters = [name for name in fragments if name in formula.parameters]
    body = _Body(known, loaded(parameters))
    quantized = {store.values: store for store in stores}
    for name, node in formula.results.items():
        operand = operand_at(carriers.get(name, name))
        if name in quantized:
            body.quantize(node, quantized[name])
            continue
        if node.varies == Varies.BY_ROW:
            store = f"if (stores && coord.thread == 0) {operand}.set(0, {body.scalar(node)});"
        elif name not in carriers:
            store = f"if (stores) store_fragment(coord, {operand}, {body.stored(node)});"
        elif name == (both := pairs[carriers[name]])[0]:
            values = body.elements(*(formula.results[each] for each in both))
            store = f"if (stores) store_fragment<2 * VEC>(coord, {operand}, {values});"
        else:
            continue
        body.lines.append(store)

    elementwise = [carriers.get(name, name) for name in formula.streamed()]
    streamed = ", ".join(name.upper() for name in loads if name in elementwise)
    prefetches = [f"coord.prefetch<128>({operand_at(name)});" for name in parameters]
    addresses = ", ".join(f"{operand_at(name)}.address(coord.column(0))" for name in loads)
    compute = f"INLINE void compute({ARGS}, {COORD}, {INDEX}, i64 row, bool active)"
    methods = [
        *braced(
            f"static INLINE void prefetch({ARGS}, {COORD}, i64 row)",
            [f"args.prefetch<{streamed}>(coord, row);"],
        ),
        *braced(f"static INLINE void prefetch_parameters({ARGS}, {COORD}, {INDEX})", prefetches),
        *braced(
            f"static INLINE void compute_addresses({ARGS}, {COORD}, {INDEX})",
            [f"compute_now({addresses});"],
        ),
        *braced(f"INLINE void load({ARGS}, {COORD}, {INDEX})", loaded(fragments, by_row)),
        *braced(compute, ["const bool stores = active && LAST_LAUNCH;", *body.lines]),
    ]
    struct = [*body.members, *members, *methods]
    scales = {f"{store.values}_scale": 1.0 for store in stores}
    lines = arguments_struct("RowArguments", scales | formula.used_numbers())
    return "\n".join([*lines, *braced("struct Formula", struct, "};")])
