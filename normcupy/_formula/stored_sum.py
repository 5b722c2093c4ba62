"""Finds add + norm in a formula. Its backward pass can read the stored sum and not the two terms,
and one gradient serves both, so it moves four arrays and not six."""

import collections
import functools
from collections.abc import Mapping
from typing import NamedTuple

from normcupy._formula.graph import array, in_order, leaves, substituted
from normcupy._formula.text import ARRAYS, parse, write


class StoredSum(NamedTuple):
    result: str
    first: str  # the slot of one term
    second: str  # the slot of the other, which is later
    formula: str  # the same formula, of the sum in place of its terms
    slots: Mapping[str, str]  # each array's slot in that formula; both terms have the sum's


@functools.lru_cache(1024)
def stored_sum(formula: str) -> StoredSum | None:
    """Finds a result that a norm reads, and that is the rounded sum of two arrays with no other
    use."""
    program = parse(formula)
    order = in_order(program.results.values())
    uses = collections.Counter(each for node in order for each in node.inputs)
    uses.update(program.results.values())
    normalized = {node.inputs[0] for node in leaves(order, "normalize")}
    for name, total in program.results.items():
        if total not in normalized or (total.op, total.detail) != ("round", program.dtypes[name]):
            continue
        if (added := total.inputs[0]).op != "add" or uses[added] > 1:
            continue
        if program.stores or any(each.op != "array" or uses[each] > 1 for each in added.inputs):
            continue
        first, second = sorted((each.detail for each in added.inputs), key=ARRAYS.index)
        slots = dict(zip((n for n in program.arrays if n != second), ARRAYS, strict=False))
        moved = {array(old): array(new) for old, new in slots.items()}
        results = substituted(program.results, moved | {total: array(slots[first])})
        typed = [(results[each], dtype) for each, dtype in program.dtypes.items()]
        text = write(typed, in_float64=program.in_float64)
        return StoredSum(name, first, second, text, slots | {second: slots[first]})
    return None
