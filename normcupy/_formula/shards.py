"""Makes a shard draw its own part of the whole array's dropout mask.

A counter numbers the shard's elements. Their numbers in the whole array are larger by an offset,
which changes only along the axes before the last one that is cut. So the offsets are a small
array. The shard's formula takes it as two arrays of words, since JAX may have no 64-bit integers.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from normcupy._base.layout import dense_strides
from normcupy._formula.dropout import GROUP, add_words
from normcupy._formula.graph import Node, apply, array, in_order, rewritten
from normcupy._formula.library import WORD_BITS, Library, Shape
from normcupy._formula.text import ARRAYS, MOST_ARRAYS, MOST_STEPS, Program, write


class Start(NamedTuple):
    """Along an axis, a shard starts at `pieces * length`."""

    pieces: Any  # an int, or an array that is known only when the call runs
    length: int


class Offsets(NamedTuple):
    low: Any
    high: Any
    multiple: int  # Each is a multiple of this. Whole groups keep a kernel's draws shared.


def can_take_offsets(program: Program) -> bool:
    """Whether the formula has room for its counters' offsets, and has none yet."""
    steps, count = in_order(program.results.values()), len(program.counters)
    return (
        not program.stores
        and all(node.op != "is_kept_at" for node in steps)
        and len(program.arrays) + 2 * count <= MOST_ARRAYS
        and len(steps) + 4 * count <= MOST_STEPS
    )


def offsets(
    xp: Library, whole: Shape, own: Shape, starts: Mapping[int, Start], batch: int, like: Any
) -> Offsets | None:
    """Gives a counter's offsets, from its two shapes, or None if the shard has all of it."""
    cut = [axis for axis in starts if own[axis] != whole[axis]]
    if not cut:
        return None
    strides, own_strides = dense_strides(whole), dense_strides(own)
    terms = [(starts[axis].pieces, starts[axis].length * strides[axis]) for axis in cut]
    # An axis that the counter's array lacks must not add to a result's rank.
    varying = [axis for axis in range(max(cut)) if own[axis] > 1]
    rank = batch + len(own) - min(varying, default=len(own))
    for axis in varying:
        index = xp.arange(own[axis], like).reshape(-1, *[1] * (len(own) - 1 - axis))
        terms.append((index, strides[axis] - own_strides[axis]))
    words = (xp.as_word(xp.arange(1, like).reshape((1,) * rank)),) * 2
    for index, factor in terms:
        high, low = xp.multiply_words(xp.as_word(index), factor & WORD_BITS)
        words = add_words(xp, words, (low, high + xp.as_word(index) * xp.as_word(factor >> 32)))
    return Offsets(*words, 1 if any(factor % GROUP for _, factor in terms) else GROUP)


def with_offsets(program: Program, found: Mapping[str, Offsets]) -> tuple[str, dict[str, Any]]:
    """Gives the text of a formula whose named counters have offsets, and its further arrays."""
    free = iter(ARRAYS[len(program.arrays) :])
    slots = {name: (next(free), next(free)) for name in found}

    def moved(node: Node) -> Node:
        if node.op != "is_kept" or (name := node.inputs[0].detail) not in found:
            return node
        words = (apply("integer", array(slot), detail="int32") for slot in slots[name])
        return apply("is_kept_at", *node.inputs, *words, detail=found[name].multiple)

    results = [(y, program.dtypes[name]) for name, y in rewritten(program.results, moved).items()]
    arrays = {slot: found[name][k] for name in found for k, slot in enumerate(slots[name])}
    return write(results, in_float64=program.in_float64), arrays
