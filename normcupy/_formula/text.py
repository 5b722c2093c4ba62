"""A user's formula as text, which is how calls, caches and exported programs hold it.

Format 1 is "1" and then steps, all joined by ";". A step is `op[:detail] input...`, where an input
is the position of an earlier step:

    1;array:0;number:0;normalize:rms 0 1;array:1;multiply 2 3;result:bfloat16 4

`rope:half,64 x cos sin [positions]` rotates 64 channels, or with no number, all; `interleaved` may
take the place of `half`. The arrays that cos and sin come from are tables, and have no other use.

`quantize:e4m3,float32,128,0,1,0 y [scale]` can only be a result. Its words are a format's values,
scales, block (or 0), power_of_two, row_multiple and swizzle. The scale is a number, or an array
that follows all others and has no other use. Scales that are found follow all other results.

`integer:int32 x` converts to an integer dtype. It is the only step that can read an array of
integers or bools. `integer_add:int32` and its like wrap around, and `real` converts back. A result
of an integer dtype is such a step, and a `bool` result is one of `uint8`.

`pick x column` takes each row's element at an integer column, and `is_picked x column` is a
condition that holds there. `counter:0 x` numbers the elements of x's shape, for
`is_kept counter threshold low high`, which is dropout's mask. `is_kept_at:8` takes two more words,
of an offset that it adds to the counter. The offset is a multiple of 8, or of 1.

`linear:bfloat16 h weight` is h @ weight.T. h is an array or a `round`, and the weight an array. A
framework's product is rounded to the dtype. products.py cuts such a formula into stages, which are
all that an exported program holds.

`arithmetic:float64` is a step with no value. It asks for float64 though no array has that dtype.

The text may come from a file, so parsing takes nothing from it but known words and numbers.
"""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from normcupy._base.dtypes import FLOATS
from normcupy._formula.graph import (
    PRIMITIVES,
    Node,
    Pairing,
    Primitive,
    Rotation,
    Varies,
    apply,
    array,
    constant,
    in_order,
    integer_arrays,
    leaves,
    number,
)

_VERSION, _IN_FLOAT64 = "1", "arithmetic:float64"
MOST_ARRAYS, MOST_NUMBERS, MOST_RESULTS, MOST_REDUCTIONS, MOST_STEPS = 16, 32, 8, 8, 256
_LONGEST_TEXT = 64 * MOST_STEPS

ARRAYS = ("x", *(f"a{place}" for place in range(1, MOST_ARRAYS)))
NUMBERS = tuple(f"n{place}" for place in range(MOST_NUMBERS))
RESULTS = tuple(f"y{place}" for place in range(MOST_RESULTS))

_STORES = ("quantize", "result")
_SIZE = "[1-9][0-9]{0,17}"
_SLOTS = {
    "array": {str(place): name for place, name in enumerate(ARRAYS)},
    "number": {str(place): name for place, name in enumerate(NUMBERS)},
}


class Store(NamedTuple):
    """How a result is quantised."""

    format: tuple[Any, ...]  # The op must check these words.
    scale: Node | None  # the scale, if one is given
    found: str  # the result that holds the scales, if no given array does

    @property
    def given(self) -> str | None:
        return self.scale.detail if self.scale and self.scale.op == "array" else None


class Program(NamedTuple):
    """A formula before the arrays' shapes are known."""

    results: Mapping[str, Node]
    dtypes: Mapping[str, str]  # of the results
    arrays: tuple[str, ...]
    numbers: tuple[str, ...]
    statistics: tuple[Node, ...]  # the values that each row saves for the backward pass
    sources: Mapping[str, tuple[str, ...]]  # the arrays that each result depends on
    rotation: Rotation | None = None  # the one that all `rope` steps share
    tables: Mapping[str, str | None] = {}  # each table, and the positions that index it
    stores: Mapping[str, Store] = {}  # of the quantised results
    integers: tuple[str, ...] = ()  # the arrays that `integer` steps read
    in_float64: bool = False  # whether it asks for float64 though no operand has that dtype
    counters: tuple[Node, ...] = ()
    products: tuple[Node, ...] = ()

    @property
    def positions(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, self.tables.values())))


def check_limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise ValueError(f"the formula has more than {most} {what}; split it in two")


def _word(node: Node) -> str:
    if node.op == "constant":
        return f":{node.detail!r}"
    if node.primitive.pairs:
        return f":{','.join(map(str, node.detail))}"
    if node.op == "quantize":
        values, scales, *numbers = node.detail
        return f":{','.join([values, scales, *(str(int(each or 0)) for each in numbers)])}"
    if node.op == "rope":
        interleaved, size = node.detail
        return f":{'interleaved' if interleaved else 'half'}{f',{size}' if size else ''}"
    words = _SLOTS.get(node.op, node.primitive.text_words)
    return next(
        (f":{word}" for word, detail in words.items() if word and detail == node.detail), ""
    )


def write(results: Sequence[tuple[Node, str]], *, in_float64: bool = False) -> str:
    """Gives a formula's text. Each result comes with its dtype."""
    order = in_order(node for node, _ in results)
    check_limit(len(order), MOST_STEPS, "steps")
    places, steps = {node: str(place) for place, node in enumerate(order)}, [_VERSION]
    for node in order:
        steps.append(" ".join([node.op + _word(node), *(places[each] for each in node.inputs)]))
    steps += [f"result:{dtype} {places[node]}" for node, dtype in results]
    return ";".join([*steps, _IN_FLOAT64] if in_float64 else steps)


def _details(op: str, word: str) -> Mapping[str, Any]:
    """Maps the words that may follow this op to details. `word` is among them if it is valid."""
    if op == "quantize":
        found = re.fullmatch(f"(\\w+),(\\w+),(0|{_SIZE}),([01]),({_SIZE}),([01])", word)
        if not found:
            return {}
        values, scales, block, power, multiple, swizzle = found.groups()
        fields = int(block) or None, power == "1", int(multiple), swizzle == "1"
        return {word: (values, scales, *fields)}
    if op == "rope":
        found = re.fullmatch(f"(half|interleaved)(?:,({_SIZE}))?", word)
        return {word: Rotation(found[1] != "half", int(found[2] or 0) or None)} if found else {}
    if not PRIMITIVES[op].pairs:
        return _SLOTS.get(op, PRIMITIVES[op].text_words)
    if not re.fullmatch(f"{_SIZE},{_SIZE},{_SIZE}", word):
        return {}
    pairing = Pairing(*map(int, word.split(",")))
    is_valid = pairing.span % (2 * pairing.distance) == 0 and pairing.span <= pairing.period
    return {word: pairing} if is_valid else {}


def _mixes_integers(op: str, word: str, inputs: Sequence[Node]) -> bool:
    """Whether a step takes an integer for a real, a real for an integer, or two dtypes as one."""
    primitive = PRIMITIVES[op]
    dtypes = {each.detail if each.primitive.is_integer else None for each in inputs}
    if places := primitive.integer_inputs:
        return any(each.primitive.is_integer != (k in places) for k, each in enumerate(inputs))
    if op == "integer" or (primitive.is_condition and not primitive.pairs):
        return len(dtypes) > 1
    if op == "real":
        return None in dtypes
    if primitive.is_integer or (op == "result" and word not in FLOATS):
        return dtypes != {"uint8" if word == "bool" else word}
    return any(dtypes)


def _integers(results: Sequence[Node]) -> tuple[str, ...]:
    """Names the arrays of integers or bools, and checks that they have no other use."""
    names = integer_arrays(results)
    readers = (node for node in in_order(results) if node.op != "integer")
    used = [*results, *(each for node in readers for each in node.inputs)]
    if any(node.op == "array" and node.detail in names for node in used):
        raise ValueError("the formula reads one of its arrays both as integers and as floats")
    return tuple(sorted(names))


def _step(text: str, earlier: Mapping[str, Node]) -> tuple[str, Any, list[Node]]:
    head, *places = text.split(" ")
    op, _, word = head.partition(":")
    primitive = PRIMITIVES.get(op, Primitive())
    details = _details(op, word) if primitive.text_inputs else {}
    if len(places) not in primitive.text_inputs or not (op == "constant" or word in details):
        raise ValueError(f"the formula has an unknown step, {text!r:.60}")
    if not all(place in earlier for place in places):
        raise ValueError(f"the formula's step {text!r:.60} takes one that does not precede it")
    inputs = [earlier[place] for place in places]
    misplaced = any(
        each.primitive.is_condition != ((op, place) == ("where", 0))
        or (each.op == "counter") != (op in ("is_kept", "is_kept_at") and place == 0)
        for place, each in enumerate(inputs)
    )
    takes_array = primitive.reads_row or primitive.pairs or primitive.bind or op in _STORES
    if (
        misplaced
        or _mixes_integers(op, word, inputs)
        or (primitive.takes_number and any(each.varies != Varies.NEVER for each in inputs[1:]))
        or ((takes_array or primitive.needs_place) and inputs[0].varies == Varies.NEVER)
        or (op == "rope" and any(each.varies == Varies.NEVER for each in inputs))
        or (op == "rope" and any(each.op != "array" for each in inputs[3:]))
        or (op == "quantize" and any(n.inputs and n.varies != Varies.NEVER for n in inputs[1:]))
        or (op != "result" and any(each.op == "quantize" for each in inputs))
        or (op == "linear" and (inputs[0].op not in ("array", "round") or inputs[1].op != "array"))
        or (op == "linear" and inputs[0].varies == Varies.NEVER)
        or (op == "activate" and len(inputs) == 2 and word != "silu")
    ):
        raise ValueError(f"the formula's step {text!r:.60} takes the wrong kind of value")
    return op, float(word) if op == "constant" else details[word], inputs


def _ropes(results: Sequence[Node]) -> tuple[Rotation | None, dict[str, str | None]]:
    """Finds a program's rotation, and the positions that index each of its tables."""
    ropes = leaves(results, "rope")
    rotations = {node.detail for node in ropes}
    if len(rotations) > 1:
        raise ValueError("all of a formula's rotations must pair channels alike; split it in two")
    roles: set[tuple[str, str | None]] = set()
    for node in ropes:
        positions = next((each.detail for each in node.inputs[3:]), None)
        steps = in_order(node.inputs[1:3])
        if any(n.primitive.reads_row or n.primitive.pairs or n.primitive.bind for n in steps):
            raise ValueError("a formula cannot normalise, sum or rotate cos and sin, or drop any")
        roles |= {(each.detail, positions) for each in leaves(node.inputs[1:3], "array")}
    tables = dict(sorted(roles, key=lambda role: role[0]))
    reached = in_order([*results, *(node.inputs[0] for node in ropes)], ropes)
    ordinary = {"x", *(node.detail for node in reached if node.op == "array")}
    indices = {*tables.values()}
    if len(tables) < len(roles) or ordinary & {*tables, *indices} or indices & {*tables}:
        raise ValueError("the formula has another use for one of its tables or positions")
    return next(iter(rotations), None), tables


def _statistics(results: Iterable[Node]) -> tuple[Node, ...]:
    readers = [node for node in in_order(results) if node.primitive.reads_row]
    saved = {tuple(n.primitive.saves(n)) if n.primitive.saves else (n,): None for n in readers}
    check_limit(len(saved), MOST_REDUCTIONS, "norms, sums and means")
    return tuple(node for each in saved for node in each)


@functools.lru_cache(1024)
def parse(text: str) -> Program:
    check_limit(len(text), _LONGEST_TEXT, "characters")
    in_float64 = text.endswith(f";{_IN_FLOAT64}")
    version, *steps = text.removesuffix(f";{_IN_FLOAT64}").split(";")
    if version != _VERSION:
        raise ValueError(f"the formula is in format {version!r:.20}, not {_VERSION}")
    nodes: dict[str, Node] = {}
    results: dict[str, Node] = {}
    dtypes = {}
    leaf: dict[str, Any] = {"array": array, "number": number, "constant": constant}
    for place, step in enumerate(steps):
        op, detail, inputs = _step(step, nodes)
        if op == "result":
            check_limit(len(results) + 1, MOST_RESULTS, "results")
            name = RESULTS[len(results)]
            results[name], dtypes[name] = inputs[0], detail
        else:
            check_limit(len(nodes) + 1, MOST_STEPS, "steps")
            nodes[str(place)] = apply(op, *inputs, detail=detail) if inputs else leaf[op](detail)

    stores: dict[str, Store] = {}
    for name, node in results.items():
        if node.op == "quantize":
            check_limit(len(results) + len(stores) + 1, MOST_RESULTS, "results, counting scales")
            results[name], scale = node.inputs[0], next(iter(node.inputs[1:]), None)
            stores[name] = Store(node.detail, scale, RESULTS[len(results) + len(stores)])

    counters = tuple(leaves(results.values(), "counter"))
    if len({node.detail for node in counters}) < len(counters):
        raise ValueError("two of the formula's counters have one number")
    scales = [store.scale for store in stores.values() if store.scale]
    arrays = {node.detail for node in leaves(results.values(), "array")}
    numbers = {node.detail for node in leaves([*results.values(), *scales], "number")}
    given = {node.detail for node in leaves(scales, "array")}
    sources = {n: tuple(a.detail for a in leaves([y], "array")) for n, y in results.items()}
    names = ARRAYS[: len(arrays)], NUMBERS[: len(numbers)]
    ropes, integers = _ropes([*results.values()]), _integers([*results.values()])
    program = Program(
        results,
        dtypes,
        *names,
        _statistics(results.values()),
        sources,
        *ropes,
        stores,
        integers,
        in_float64,
        counters,
        tuple(leaves(results.values(), "linear")),
    )
    slots = {*program.arrays}, {*program.numbers}, {*ARRAYS[len(arrays) :][: len(given)]}
    if not results or (arrays, numbers, given) != slots:
        raise ValueError("the formula has no result, or skips an argument")
    return program
