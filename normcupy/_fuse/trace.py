"""Runs a user's function on symbols, once for each signature."""

import enum
import functools
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from normcupy._dtypes import FLOATS, INTEGERS, dtype_name
from normcupy._formula import text
from normcupy._formula.graph import Node, array, leaves, number, substituted
from normcupy._fuse.named_ops import POSITIONS, ROLES
from normcupy._fuse.results import Results, Returned
from normcupy._fuse.symbol import Symbol, Trace
from normcupy.formats import Format

_CONSTANTS = (
    types.NoneType,
    int,
    str,
    type,
    np.dtype,
    enum.Enum,
    types.FunctionType,
    functools.partial,
)
# The kinds of floats. As a cache key -0.0 is 0.0, so it is traced as the negation of that.
NUMBER, NEGATIVE_ZERO = "number", "negative zero"


class ArrayKind(NamedTuple):
    dtype: Any
    ndim: int
    is_weak: bool = False  # what JAX has made of a Python number


class Traced(NamedTuple):
    formula: str
    axis: tuple[int, ...]
    # For each of the op's arrays: its argument's position, and then the halves to take of it.
    arrays: tuple[tuple[Any, ...], ...]
    numbers: tuple[int, ...]  # their arguments' positions
    masks: tuple[int, ...]  # the positions of the arrays of bools
    non_negative: tuple[tuple[int, str], ...]  # see `Trace`
    returned: Returned


def constant_key(value: Any) -> Any:
    """It holds types too, since 1 == True, and signs, since 0.0 == -0.0.
    A mutable value could change behind the trace."""
    if isinstance(value, tuple):
        return type(value), *map(constant_key, value)
    if isinstance(value, Format):
        return type(value), *map(constant_key, vars(value).values())
    if isinstance(value, float | np.floating):
        return type(value), float(value).hex()
    if isinstance(value, (*_CONSTANTS, np.generic)) or type(value).__name__ == "dtype":
        return type(value), value
    raise TypeError(
        f"a fused function cannot take a {type(value).__name__}; it takes arrays, floats, and "
        "constants such as None, bools, ints, strings, dtypes, functions, formats that hold no "
        "array, and tuples of those"
    )


def _at_users_line(error: Exception) -> Exception:
    """That is the last line run in the traced function's file."""
    _, *frames = traceback.extract_tb(error.__traceback__)
    frames = [each for each in frames if each.filename == frames[0].filename]
    message = str(error)
    if isinstance(error, AttributeError):
        message = (
            f"a formula's values have no {error.name!r}; they have astype, dtype, sum and mean"
        )
    elif "Symbol" in message:
        message = f"a formula can call only normcupy's ops and nc.math ({message})"
    for frame in frames[-1:]:
        message += f'\n  File "{frame.filename}", line {frame.lineno}: {frame.line}'
    return (ValueError if isinstance(error, ValueError) else TypeError)(message)


def _wrong_dtype(place: int, dtype: Any) -> TypeError:
    return TypeError(
        f"argument {place + 1} has dtype {dtype_name(dtype)}; use bool or one of "
        f"{', '.join(FLOATS)}, and integers for RoPE's positions alone"
    )


def _role(path: tuple[Any, ...]) -> str | None:
    return path[-1][0] if path[1:] and path[-1][0] in ROLES else None


def _symbols(values: Sequence[Any], kinds: Sequence[Any]) -> tuple[list[Any], list[int]]:
    dtypes = {p: kind.dtype for p, kind in enumerate(kinds) if isinstance(kind, ArrayKind)}
    masks = [place for place, dtype in dtypes.items() if dtype_name(dtype) == "bool"]
    for place, dtype in dtypes.items():
        if dtype_name(dtype) not in ("bool", *FLOATS, *INTEGERS):
            raise _wrong_dtype(place, dtype)
    if not dtypes:
        raise TypeError("a fused function needs an array among its arguments")
    floats = {place: dtype for place, dtype in dtypes.items() if dtype_name(dtype) in FLOATS}
    typed = {place: dtype for place, dtype in floats.items() if not kinds[place].is_weak}
    trace = Trace([*typed.values(), *floats.values(), np.dtype(np.float32)][0])
    symbols = list(values)
    for place, kind in enumerate(kinds):
        if place in dtypes:
            promoted = dtype_name(typed[place]) if place in typed else None
            symbols[place] = Symbol(trace, array((place,)), kind.ndim, promoted)
        elif kind in (NUMBER, NEGATIVE_ZERO):
            node = number(place) if kind == NUMBER else -number(place)
            symbols[place] = Symbol(trace, node, 0, None)
    return symbols, masks


def trace(
    function: Callable[..., Any],
    values: Sequence[Any],
    keywords: Sequence[str],
    kinds: Sequence[Any],
) -> Traced:
    """`values` are the positional arguments, and then those of `keywords`."""
    symbols, masks = _symbols(values, kinds)
    some = next(each for each in symbols if isinstance(each, Symbol))
    split = len(values) - len(keywords)
    try:
        returned = function(*symbols[:split], **dict(zip(keywords, symbols[split:], strict=True)))
    except (TypeError, ValueError, AttributeError) as error:
        if isinstance(error, AttributeError) and not isinstance(error.obj, Symbol):
            raise
        raise _at_users_line(error) from error

    results = Results(returned, dtype_name(some.trace.dtype))
    nodes = {str(place): node for place, (node, _) in enumerate(results.stored)}
    paths = [node.detail for node in leaves(nodes.values(), "array")]
    paths.sort(key=lambda p: ((None, *ROLES).index(_role(p)), -kinds[p[0]].ndim, p[0] in masks, p))
    for path in paths:
        if (dtype_name(kinds[path[0]].dtype) in INTEGERS) != (_role(path) == POSITIONS):
            raise _wrong_dtype(path[0], kinds[path[0]].dtype)
    numbers = [node.detail for node in leaves(nodes.values(), "number")]
    text.check_limit(len(paths), text.MOST_ARRAYS, "arrays")
    text.check_limit(len(numbers), text.MOST_NUMBERS, "float arguments")
    slots: dict[Node, Node] = dict(zip(map(array, paths), map(array, text.ARRAYS), strict=False))
    slots |= zip(map(number, numbers), map(number, text.NUMBERS), strict=False)
    dtypes = [dtype for _, dtype in results.stored]
    formula = text.write([*zip(substituted(nodes, slots).values(), dtypes, strict=True)])
    axis = some.trace.axis if text.parse(formula).reductions else None
    if axis and some.trace.needs_last_axis and -1 not in axis:
        raise ValueError(
            f"the formula quantises along the last axis, but reduces over the axes {axis}; pass "
            "quantize= to its norm, or split it in two"
        )
    return Traced(
        formula,
        axis or (-1,),
        tuple(path[:-1] if _role(path) else path for path in paths),
        tuple(numbers),
        tuple(masks),
        tuple(some.trace.non_negative.items()),
        results.returned,
    )
