"""What a rule is, and how it is put on the tape.

A rule is a function of plain arrays, then for each operand a function from the result's cotangent
`g` to that operand's. The latter's other parameters name all that the tape keeps for it: the
operands `a`, `b` and `c`, or all the `others`; its own operand's `shape` and `position`; and
options of the call. They get 16-bit arrays as float32, and may leave the axes that broadcasting
added for `apply` to sum.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from normcupy._dtypes import NUMPY_DTYPES
from normcupy.autodiff._arrays import wide
from normcupy.autodiff._tape import CONSTANT, Tape, Value

Shape = tuple[int, ...]
Options = Mapping[str, Any]

_OPERANDS = ("a", "b", "c")
_BFLOAT16 = NUMPY_DTYPES["bfloat16"]


class Rule:
    """If there are more operands than `backs`, the last of those serves the rest."""

    def __init__(self, forward: Callable[..., Any], *backs: Callable[..., Any]) -> None:
        self.forward = forward
        self.backs = [(f, f.__code__.co_varnames[1 : f.__code__.co_argcount]) for f in backs]


def apply(tape: Tape, rule: Rule, operands: Sequence[Value], options: Options) -> Value:
    result = rule.forward(*(operand.array for operand in operands), **options)

    def save(operand: Value) -> Any:
        return tape.save(operand.array, operand.node is CONSTANT)

    def saved(name: str, position: int) -> Any:
        if name in _OPERANDS:
            return save(operands[_OPERANDS.index(name)])
        if name == "others":
            return [save(other) for place, other in enumerate(operands) if place != position]
        if name == "shape":
            return operands[position].node.shape
        return position if name == "position" else copy.deepcopy(options[name])  # it may change

    needed = []
    for position, (_, node) in enumerate(operands):
        if node is not CONSTANT:
            back, names = rule.backs[min(position, len(rule.backs) - 1)]
            needed.append((node, back, {name: saved(name, position) for name in names}))
    inputs = [node for node, *_ in needed]
    return tape.record(inputs, [result], functools.partial(_pull_back, needed))[0]


def _pull_back(needed: Sequence[Any], cotangents: list[Any]) -> list[Any]:
    g = wide(cotangents[0])
    return [
        sum_to(
            back(g, **{name: wide(v) if name in _OPERANDS else v for name, v in saved.items()}),
            node.shape,
        )
        for node, back, saved in needed
    ]


def sum_to(gradient: Any, shape: Shape) -> Any:
    """Undoes broadcasting."""
    if gradient.shape == shape:
        return gradient
    added = gradient.ndim - len(shape)
    stretched = (added + a for a, n in enumerate(shape) if n != gradient.shape[added + a])
    return gradient.sum((*range(added), *stretched)).reshape(shape)


def keeping_bfloat16(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Runs on bfloat16 as float32, and rounds the result if no array was of another dtype.

    CuPy has no bfloat16 matrix product, and ml_dtypes lets a Python number widen bfloat16.
    """

    def forward(*operands: Any, **options: Any) -> Any:
        dtypes = {each.dtype for each in operands if hasattr(each, "dtype")}
        if _BFLOAT16 not in dtypes:
            return operation(*operands, **options)
        result = operation(*map(wide, operands), **options)
        return result.astype(_BFLOAT16) if len(dtypes) == 1 else result

    return forward
