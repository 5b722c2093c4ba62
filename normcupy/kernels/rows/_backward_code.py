"""Prints a formula as the `Inputs` and `Formula` of backward.cu.

Each pass over a row recomputes what it needs from the packed inputs, and the compiler keeps what it
has registers for.
"""

from collections.abc import Iterable

from normcupy._formula.formula import Formula
from normcupy._formula.graph import Node, Varies, in_order, integer_arrays
from normcupy.kernels._printing import (
    ARGS,
    COORD,
    INDEX,
    accumulations,
    arguments_struct,
    braced,
    expressions,
    loaded,
    operand_at,
    row_steps,
    row_value,
    unrolled,
)
from normcupy.kernels.rows._traits import passes_before, reductions_by_pass


def _each_vector(lines: list[str]) -> list[str]:
    """In a row with a tail, a warp's threads store together, so none of them skips a vector."""
    skip = "if (!TAIL && !coord.in_bounds(vector)) continue;"
    return unrolled("vector", "0", "VECTORS", [skip, *lines])


def _each_element(lines: list[str]) -> list[str]:
    return unrolled("i", "vector * VEC", "(vector + 1) * VEC", lines)


def _inputs(formula: Formula, by_row: list[str]) -> list[str]:
    streamed, integers = formula.streamed(), integer_arrays(formula.results.values())
    members = [f"Fragment<{name.upper()}> {name};" for name in streamed]
    members += [row_value(name, integers) for name in by_row]
    gaps = {name: 128 if name in formula.tables else 32 for name in streamed}
    prefetches = [f"coord.prefetch<{gap}>({operand_at(name)});" for name, gap in gaps.items()]
    prefetches += braced(
        "if (coord.thread == 0)", [f"prefetch_to_l2({operand_at(name)}.start);" for name in by_row]
    )
    methods = [
        "Inputs() = default;",
        *braced(f"INLINE Inputs({ARGS}, {COORD}, {INDEX})", loaded(streamed, by_row)),
        *braced(f"static INLINE void prefetch({ARGS}, {COORD}, {INDEX})", prefetches),
    ]
    return braced("struct Inputs", [*members, *methods], "};")


def _partners(targets: Iterable[Node], known: dict[Node, str]) -> list[str]:
    """Computes every element of each value whose partners the targets take. It adds to `known`."""
    lines = []
    for node in in_order(targets, known):
        if node.op == "partner" and node not in known:
            name = f"paired{len(known)}"
            statements, (value,) = expressions(node.inputs, known)
            lines.append(f"real {name}[ELEMENTS_PER_THREAD];")
            lines += unrolled(
                "i", "0", "ELEMENTS_PER_THREAD", [*statements, f"{name}[i] = {value};"]
            )
            known[node] = f"coord.partner({name}, i)"
    return lines


def _row(formula: Formula, known: dict[Node, str]) -> list[str]:
    """Prints the passes over one row. Each forms the sums that it can, of the row and of the
    parameters' gradients. The last stores the other gradients."""
    passes, lines, known = passes_before(formula), [], dict(known)
    for k, reductions in enumerate([*reductions_by_pass(formula), []]):
        terms = {f"sums{k}.of[{place}]": node.inputs[0] for place, node in enumerate(reductions)}
        terms |= {
            f"{n}[i]": formula.results[n] for n in formula.sums if passes[formula.results[n]] == k
        }
        if reductions:
            lines.append(f"Sums<{len(reductions)}> sums{k}{{}};")
        if terms:
            lines += row_steps(terms.values(), known) + _partners(terms.values(), known)
            # A thread with no row repeats the last, which must not reach the parameters' sums.
            conditions = dict.fromkeys(terms, "coord.holds(i)")
            conditions |= {f"{n}[i]": "active && coord.holds(i)" for n in formula.sums}
            added = accumulations(terms, known, conditions)
            lines += unrolled("i", "0", "ELEMENTS_PER_THREAD", added)
        if reductions:
            lines.append(f"sums{k} = reduce{k}(sums{k}, args, row);")
            lines.append(f"if constexpr (decltype(reduce{k})::ENDS_LAUNCH) return;")
        for place, node in enumerate(reductions):
            known[node] = name = f"{node.op}{k}_{place}"
            factor = " * (real(1) / WIDTH)" if node.primitive.averages else ""
            lines.append(f"const real {name} = sums{k}.of[{place}]{factor};")
    lines.append("if (!active) return;")

    results = {name: node for name, node in formula.results.items() if name not in formula.sums}
    for name in formula.per_row:
        if name in results:
            total = known[results.pop(name)]
            lines.append(f"if (coord.thread == 0) {operand_at(name)}.set(0, {total});")
    lines += row_steps(results.values(), known) + _partners(results.values(), known)
    statements, values = expressions([*results.values()], known)
    statements += [
        f"{name}[i % VEC] = {value};" for name, value in zip(results, values, strict=True)
    ]
    stores = [f"store_vector(coord, {operand_at(name)}, vector, {name});" for name in results]
    arrays = [f"real {name}[VEC];" for name in results]
    return lines + _each_vector([*arrays, *_each_element(statements), *stores])


def _columns(formula: Formula) -> list[str]:
    """Adds one row's terms of COLUMN_VEC columns to `sums`, one gradient after another."""
    known, loads = {}, []
    for node in formula.only(formula.sums).arrays():
        name, by_row = node.detail, node.varies == Varies.BY_ROW
        known[node] = name if by_row else f"{name}[i]"
        load = "get()" if by_row else "load<COLUMN_VEC>(column)"
        loads.append(f"const auto {name} = {operand_at(name)}.{load};")
    terms = {
        f"sums[{place} * COLUMN_VEC + i]": formula.results[name]
        for place, name in enumerate(formula.sums)
    }
    return [*loads, *unrolled("i", "0", "COLUMN_VEC", accumulations(terms, known))]


def backward_code(formula: Formula, has_column_blocks: bool) -> str:
    arrays, sums = formula.arrays(), formula.sums
    parameters = [node.detail for node in arrays if node.detail in formula.parameters]
    by_row = [node.detail for node in arrays if node.varies == Varies.BY_ROW]
    known = {
        node: f"{'in.' * (node.detail not in parameters)}{node.detail}"
        + "[i]" * (node.detail not in by_row)
        for node in arrays
    }

    members = [
        f"RowReduction<Sums<{len(reductions)}>, {k}> reduce{k};"
        for k, reductions in enumerate(reductions_by_pass(formula))
    ]
    members += [f"Fragment<{name.upper()}> {name};" for name in parameters]
    members += [f"ParameterSum<{place}> {name};" for place, name in enumerate(sums)]
    row = [*(f"{name}.keep_packed();" for name in parameters), *_row(formula, known)]
    whole = [
        f"WHOLE_{name.upper()}(args).store<COLUMN_VEC>(column, sums + {place} * COLUMN_VEC);"
        for place, name in enumerate(sums)
    ]
    methods = {
        f"void load_parameters({ARGS}, {COORD}, {INDEX})": loaded(parameters),
        f"void compute({ARGS}, {COORD}, {INDEX}, const Inputs& in, i64 row, bool active)": row,
        f"void store_partials({ARGS}, {COORD}, {INDEX}, i64 split) const": [
            f"store_partial(coord, {operand_at(name)}, split, {name});" for name in sums
        ],
    }
    static_methods = {
        f"void add_columns({ARGS}, {INDEX}, u32 column, real* sums)": _columns(
            formula if has_column_blocks else formula.only(())
        ),
        f"void store_columns({ARGS}, u32 column, const real* sums)": whole,
    }
    for prefix, group in (("INLINE", methods), ("static INLINE", static_methods)):
        members += [
            line for head, body in group.items() for line in braced(f"{prefix} {head}", body)
        ]
    lines = arguments_struct("BackwardArguments", formula.used_numbers())
    lines += _inputs(formula, by_row)
    return "\n".join([*lines, *braced("struct Formula", members, "};")])
