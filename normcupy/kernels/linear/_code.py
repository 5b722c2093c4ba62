"""Prints a product's prologue and epilogues as the `Input` and the `Branches` of linear.cu."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from normcupy._formula.formula import Formula
from normcupy._formula.graph import integer_arrays, number
from normcupy.kernels._printing import ARGS, INDEX, braced, expressions, operand_at
from normcupy.kernels.rows._one_pass_code import one_pass_code

PROLOGUES_H = "y0"  # h is the prologue's first result.


class Epilogue(NamedTuple):
    """A branch's formula. Its operands, weights and numbers are named with its prefix."""

    prefix: str
    formula: Formula
    products: Sequence[str]  # the formula's arrays that are products
    height: int
    blocks: range


def _branch(epilogue: Epilogue) -> list[str]:
    prefix, formula, products, height, blocks = epilogue
    integers = integer_arrays(formula.results.values())
    known = {number(name): f"args.{prefix}{name}.value" for name in formula.used_numbers()}
    members, loads = [], []
    for node in formula.arrays():
        name = node.detail
        known[node] = f"products[{products.index(name)}]" if name in products else name
        if name not in products:
            kind = f"{(prefix + name).upper()}::Element::Native" if name in integers else "real"
            members.append(f"{kind} {name};")
            loads.append(f"{name} = {operand_at(prefix + name)}.get(column);")
    statements, values = expressions([*formula.results.values()], known)
    for name, value in zip(formula.results, values, strict=True):
        statements.append(f"{operand_at(prefix + name)}.set(column, {value});")
    place = f"{ARGS}, {INDEX}, i64 column"
    names = [*(n.detail for n in formula.arrays() if n.detail not in products), *formula.results]
    addresses = ", ".join(f"{operand_at(prefix + name)}.address(column)" for name in names)
    lines = [
        f"using Weights = Panels<{', '.join((prefix + name).upper() for name in products)}>;",
        f"static constexpr i64 HEIGHT = {height};",
        f"static constexpr int FIRST_BLOCK = {blocks.start}, BLOCKS = {len(blocks)};",
        *members,
        *braced(f"static INLINE void compute_addresses({place})", [f"compute_now({addresses});"]),
        *braced(f"INLINE void load({place})", loads),
        *braced(f"INLINE void store({place}, const real* products) const", statements),
    ]
    return braced(f"struct {prefix}branch", lines, "};")


def _prologue(formula: Formula, dtype: str) -> list[str]:
    """Prints one_pass.cu's code, in a namespace where its results' names have other types."""
    names = (name.upper() for name in formula.results if name != PROLOGUES_H)
    types = [f"using {name} = StoredOnce<::{name}>;" for name in names]
    types.append(f"using {PROLOGUES_H.upper()} = SharedRow<{dtype}>;")
    code = one_pass_code(formula, {}, ()).splitlines()
    return ['#include "linear/staged.cuh"', *braced("namespace prologue", [*types, *code])]


def _arguments(base: str, members: Iterable[str], epilogues: Sequence[Epilogue]) -> list[str]:
    numbers = [
        f"{'Whole' if isinstance(value, int) else ''}Number {each.prefix}{name};"
        for each in epilogues
        for name, value in each.formula.used_numbers().items()
    ]
    return braced(f"struct Arguments : {base}", [*members, *numbers], "};")


def linear_code(prologue: Formula | None, dtype: str, epilogues: Sequence[Epilogue]) -> str:
    """Prints the kernel's generated code. `dtype` is h's."""
    if prologue:
        lines = _prologue(prologue, dtype) + _arguments("prologue::Arguments", [], epilogues)
        kind = f"Staged<prologue::{PROLOGUES_H.upper()}, Arguments, prologue::Formula>"
    else:
        lines = ['#include "linear/direct.cuh"', *_arguments("Layout", ["i64 rows;"], epilogues)]
        kind = "Direct<H, Arguments>"
    for each in epilogues:
        lines += _branch(each)
    names = ", ".join(f"{each.prefix}branch" for each in epilogues)
    return "\n".join([*lines, f"using Input = {kind};", f"using Branches = List<{names}>;"])
