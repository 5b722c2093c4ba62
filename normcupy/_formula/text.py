"""A user's formula as text, which is how calls, caches and exported programs hold it.

Format 1 is "1" and then steps, all joined by ";". A step is `op[:detail] input...`, where an input
is the position of an earlier step:

    1;array:0;number:0;normalize:rms 0 1;array:1;multiply 2 3;result:bfloat16 4

The text may come from a file, so parsing takes nothing from it but known words and numbers.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from normcupy._dtypes import FLOATS
from normcupy._formula.activations import ACTIVATIONS
from normcupy._formula.graph import (
    PAIRED,
    Node,
    Pairing,
    Varies,
    apply,
    array,
    constant,
    in_order,
    leaves,
    number,
)

_VERSION = "1"
MOST_ARRAYS, MOST_NUMBERS, MOST_RESULTS, MOST_REDUCTIONS, MOST_STEPS = 16, 32, 8, 8, 256
_LONGEST_TEXT = 64 * MOST_STEPS

ARRAYS = ("x", *(f"a{place}" for place in range(1, MOST_ARRAYS)))
NUMBERS = tuple(f"n{place}" for place in range(MOST_NUMBERS))
RESULTS = tuple(f"y{place}" for place in range(MOST_RESULTS))
CONDITIONS = ("less", "less_equal", "is_first")
OVER_ROW = ("normalize", "row_mean", "row_sum")

_UNARY = "negative abs exp log sqrt tanh sigmoid softplus stop_gradient round row_mean row_sum"
_BINARY = "add subtract multiply divide power less less_equal normalize"
_INPUT_COUNTS = {
    **dict.fromkeys(("array", "number", "constant"), (0,)),
    **dict.fromkeys((*_UNARY.split(), *PAIRED, "result"), (1,)),
    **dict.fromkeys(_BINARY.split(), (2,)),
    "activate": (1, 2),
    "where": (3,),
}
_DETAILS: dict[str, Mapping[str, Any]] = {
    "array": {str(place): name for place, name in enumerate(ARRAYS)},
    "number": {str(place): name for place, name in enumerate(NUMBERS)},
    "normalize": {"rms": False, "layer": True},
    "activate": {name: name for name in ACTIVATIONS},
    **{op: {name: name for name in FLOATS} for op in ("round", "result")},
}


class Program(NamedTuple):
    """A formula before the arrays' shapes are known."""

    results: Mapping[str, Node]
    dtypes: Mapping[str, str]  # of the results
    arrays: tuple[str, ...]
    numbers: tuple[str, ...]
    reductions: tuple[Node, ...]
    sources: Mapping[str, tuple[str, ...]]  # the arrays that each result depends on


def check_limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise ValueError(f"the formula has more than {most} {what}; split it in two")


def write(results: Sequence[tuple[Node, str]]) -> str:
    """Each result comes with its dtype."""
    order = in_order(node for node, _ in results)
    check_limit(len(order), MOST_STEPS, "steps")
    places, steps = {node: str(place) for place, node in enumerate(order)}, [_VERSION]
    for node in order:
        words = {value: f":{word}" for word, value in _DETAILS.get(node.op, {}).items()}
        detail = f":{node.detail!r}" if node.op == "constant" else words.get(node.detail, "")
        detail = f":{','.join(map(str, node.detail))}" if node.op in PAIRED else detail
        steps.append(" ".join([node.op + detail, *(places[each] for each in node.inputs)]))
    return ";".join([*steps, *(f"result:{dtype} {places[node]}" for node, dtype in results)])


def _pairing(word: str) -> dict[str, Pairing]:
    """Empty unless the word names one."""
    if not re.fullmatch(r"[1-9][0-9]{0,17}(,[1-9][0-9]{0,17}){2}", word):
        return {}
    pairing = Pairing(*map(int, word.split(",")))
    is_valid = pairing.span % (2 * pairing.distance) == 0 and pairing.span <= pairing.period
    return {word: pairing} if is_valid else {}


def _step(text: str, earlier: Mapping[str, Node]) -> tuple[str, Any, list[Node]]:
    head, *places = text.split(" ")
    op, _, word = head.partition(":")
    details = _pairing(word) if op in PAIRED else _DETAILS.get(op, {"": None})
    if len(places) not in _INPUT_COUNTS.get(op, ()) or not (op == "constant" or word in details):
        raise ValueError(f"the formula has an unknown step, {text!r:.60}")
    if not all(place in earlier for place in places):
        raise ValueError(f"the formula's step {text!r:.60} takes one that does not precede it")
    inputs = [earlier[place] for place in places]
    misplaced = any(
        (each.op in CONDITIONS) != ((op, place) == ("where", 0))
        for place, each in enumerate(inputs)
    )
    takes_number = op in ("normalize", "activate", "power") and len(inputs) == 2
    if (
        misplaced
        or (takes_number and inputs[1].varies != Varies.NEVER)
        or (op in (*OVER_ROW, *PAIRED, "result") and inputs[0].varies == Varies.NEVER)
        or (op == "activate" and len(inputs) == 2 and word != "silu")
    ):
        raise ValueError(f"the formula's step {text!r:.60} takes the wrong kind of value")
    return op, float(word) if op == "constant" else details[word], inputs


@functools.lru_cache(1024)
def parse(text: str) -> Program:
    check_limit(len(text), _LONGEST_TEXT, "characters")
    version, *steps = text.split(";")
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

    reductions = tuple(node for node in in_order(results.values()) if node.op in OVER_ROW)
    check_limit(len(reductions), MOST_REDUCTIONS, "norms, sums and means")
    arrays, numbers = (
        {node.detail for node in leaves(results.values(), op)} for op in ("array", "number")
    )
    sources = {n: tuple(a.detail for a in leaves([y], "array")) for n, y in results.items()}
    names = ARRAYS[: len(arrays)], NUMBERS[: len(numbers)]
    program = Program(results, dtypes, *names, reductions, sources)
    if not results or (arrays, numbers) != (set(program.arrays), set(program.numbers)):
        raise ValueError("the formula has no result, or skips an argument")
    return program
