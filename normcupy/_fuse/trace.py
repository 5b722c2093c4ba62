"""Runs a user's function on symbols, once for each signature."""

import contextlib
import enum
import functools
import inspect
import math
import os
import traceback
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from normcupy._base.dtypes import FLOATS, INTEGERS, dtype_name
from normcupy._formula import text
from normcupy._formula.graph import Node, apply, array, constant, leaves, number, substituted
from normcupy._fuse import named_ops  # noqa: F401 - It registers the adapter for symbols.
from normcupy._fuse.outside import Snapshot
from normcupy._fuse.paths import KEY_WORD, ROLES, Path, is_jax_key, last_step, rank_at
from normcupy._fuse.promotion import Form, Type, number_type, promotion_among
from normcupy._fuse.results import Results, Returned
from normcupy._fuse.state import Trace
from normcupy._fuse.symbol import NO_CLASS_TESTS, JaxKey, Symbol
from normcupy._ops.options import PACKINGS
from normcupy.formats import Format

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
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
# The kinds of numbers that are passed at launch. As a cache key -0.0 is 0.0, so it is traced as the
# negation of that.
NUMBER_KINDS = FLOAT, NEGATIVE_ZERO, INT = "float", "negative zero", "int"


class ArrayKind(NamedTuple):
    dtype: Any
    ndim: int
    is_weak: bool = False  # what JAX has made of a Python number
    framework: str = "numpy"
    is_cuda: bool = False  # whether it is a torch tensor on a GPU


class Traced(NamedTuple):
    formula: str
    axis: tuple[int, ...]
    arrays: tuple[Path, ...]
    names: Mapping[str, str]  # the function's own names for those arrays
    numbers: tuple[int | float, ...]  # An int is an argument's position, and a float is a value.
    ranges: tuple[tuple[int, str, float, float], ...]  # see `Trace`
    returned: Returned
    kinds: tuple[Any, ...]  # of the arguments, with numbers as constants where they had to be
    outside: Snapshot
    settings: Mapping[Callable[[], Any], Any]  # see `Promotion`
    depends_on_device: bool


def constant_key(value: Any) -> Any:
    """Gives a constant argument's cache key. The key holds types, since 1 == True, and signs, since
    0.0 == -0.0. A mutable value is refused, since it could change after the trace."""
    if isinstance(value, tuple):
        return type(value), *map(constant_key, value)
    if isinstance(value, Format):
        return type(value), *map(constant_key, vars(value).values())
    if isinstance(value, float | np.floating):
        return type(value), float(value).hex()
    if isinstance(value, (*_CONSTANTS, np.generic)) or type(value).__name__ == "dtype":
        return type(value), value
    raise TypeError(
        f"a fused function cannot take a {type(value).__name__}; it takes arrays, numbers, and "
        "constants such as None, bools, strings, dtypes, functions, formats that hold no "
        "array, and tuples of those"
    )


def _at_users_line(error: Exception) -> Exception:
    """Gives the error again, with the last line that ran in the traced function's file. If that
    is one of normcupy's, the traceback shows the user's line."""
    _, *frames = traceback.extract_tb(error.__traceback__)
    frames = [each for each in frames if each.filename == frames[0].filename]
    message = str(error)
    if isinstance(error, AttributeError):
        message = (
            f"a formula's values have no {error.name!r}; they have astype, dtype, clip, sum, mean, "
            "var, max and min"
        )
    elif "Symbol" in message:
        message = f"a formula can call only normcupy's ops and nc.math ({message})"
    for frame in frames[-1:] if frames and not frames[0].filename.startswith(_PACKAGE) else ():
        message += f'\n  File "{frame.filename}", line {frame.lineno}: {frame.line}'
    return (ValueError if isinstance(error, ValueError) else TypeError)(message)


def _role(path: Path) -> str | None:
    return last_step(path) if last_step(path) in ROLES else None


def _array_symbol(trace: Trace, place: int, kind: ArrayKind) -> Symbol:
    if is_jax_key(kind.dtype):
        return JaxKey(trace, apply("integer", array((place,)), detail="uint32"), Type("uint32"))
    node, dtype = array((place,)), dtype_name(kind.dtype)
    if dtype == "bool":
        node = apply("real", apply("integer", node, detail="uint8")) > 0
    elif dtype in INTEGERS:
        trace.narrowed |= {place} if trace.promotion.held(dtype) != dtype else set()
        node = apply("integer", node, detail=trace.promotion.held(dtype))
    elif dtype not in FLOATS:
        raise TypeError(
            f"argument {place + 1} has dtype {dtype}; use bool, an integer dtype or one of "
            f"{', '.join(FLOATS)}"
        )
    form = Form.WEAK_ARRAY if kind.is_weak else Form.ARRAY
    symbol = Symbol(trace, node, Type(trace.promotion.held(dtype), form, kind.ndim))
    symbol.is_shared = True
    return symbol


def _argument_names(function: Callable[..., Any], count: int, keywords: Sequence[str]) -> list[str]:
    """The names of `count` positional arguments, and then the keywords."""
    names: list[str] = []
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.VAR_POSITIONAL:
            names += [f"{each.name}[{place}]" for place in range(count)]
        names.append(each.name)
    names += [f"argument {place + 1}" for place in range(len(names), count)]
    return [*names[:count], *keywords]


def _name(path: Path, names: Sequence[str]) -> str:
    halves = (("gate", "up")[step[1]] for step in path[1:] if step[0] in PACKINGS)
    return ".".join([names[path[0]], *halves])


def _trace(
    function: Callable[..., Any],
    values: Sequence[Any],
    keywords: Sequence[str],
    kinds: Sequence[Any],
    outside: Snapshot,
) -> Traced:
    arrays = {place: kind for place, kind in enumerate(kinds) if isinstance(kind, ArrayKind)}
    if not arrays:
        raise TypeError("a fused function needs an array among its arguments")
    frameworks = [kind.framework for kind in arrays.values()]
    trace = Trace(promotion_among(frameworks, any(k.is_cuda for k in arrays.values())), outside)
    symbols = list(values)
    for place, kind in enumerate(kinds):
        if place in arrays:
            symbols[place] = _array_symbol(trace, place, kind)
        elif kind in NUMBER_KINDS and (own := number_type(values[place])):
            node = -number(place) if kind == NEGATIVE_ZERO else number(place)
            symbols[place] = Symbol(trace, node, own)
    split = len(values) - len(keywords)
    try:
        returned = function(*symbols[:split], **dict(zip(keywords, symbols[split:], strict=True)))
    except (TypeError, ValueError, AttributeError) as error:
        if isinstance(error, AttributeError) and not isinstance(error.obj, Symbol):
            raise
        raise _at_users_line(error) from error

    results = Results(returned)
    nodes = {str(place): node for place, (node, _) in enumerate(results.stored)}
    paths = [node.detail for node in leaves(nodes.values(), "array")]
    dtypes = {
        path: "uint32" if last_step(path) == KEY_WORD else dtype_name(kinds[path[0]].dtype)
        for path in paths
    }
    paths.sort(
        key=lambda p: (
            (None, *ROLES).index(_role(p)),
            -rank_at(p, kinds[p[0]].ndim),
            dtypes[p] not in FLOATS,
            p,
        )
    )
    text.check_limit(len(paths), text.MOST_ARRAYS, "arrays")
    slots: dict[Node, Node] = dict(zip(map(array, paths), map(array, text.ARRAYS), strict=False))

    numbers = sorted(leaves(nodes.values(), "number"), key=trace.lifted.__contains__)
    arguments = [each for each in numbers if each not in trace.lifted]
    text.check_limit(len(arguments), text.MOST_NUMBERS, "number arguments")
    numbers, rest = numbers[: text.MOST_NUMBERS], numbers[text.MOST_NUMBERS :]
    slots |= zip(numbers, map(number, text.NUMBERS), strict=False)
    slots |= {node: constant(float(trace.lifted[node])) for node in rest}

    stored = [dtype for _, dtype in results.stored]
    formula = text.write(
        [*zip(substituted(nodes, slots).values(), stored, strict=True)],
        in_float64=results.needs_float64 and "float64" not in (*dtypes.values(), *stored),
    )
    axis = trace.axis if text.parse(formula).statistics else None
    if axis and trace.needs_last_axis and -1 not in axis:
        raise ValueError(
            f"the formula quantises along the last axis, but reduces over the axes {axis}; pass "
            "quantize= to its norm, or split it in two"
        )
    paths = [path[:-1] if _role(path) else path for path in paths]
    names = _argument_names(function, split, keywords)
    return Traced(
        formula,
        axis or (-1,),
        tuple(paths),
        {slot: _name(path, names) for slot, path in zip(text.ARRAYS, paths, strict=False)},
        tuple(_as_key(trace.lifted[n]) if n in trace.lifted else n.detail for n in numbers),
        tuple(trace.ranges),
        results.returned,
        tuple(kinds),
        outside,
        trace.promotion.settings,
        trace.promotion.depends_on_device,
    )


def _as_key(value: Any) -> float:
    """Gives a float for a cache key. Every NaN becomes one object, since keys match a NaN only by
    identity."""
    return float(value) if value == value else math.nan


def with_constants(values: Sequence[Any], kinds: Sequence[Any], places: Collection[int]) -> Any:
    """Gives the kinds, with the numbers at these places taken as constants."""
    return tuple((None, constant_key(values[p])) if p in places else k for p, k in enumerate(kinds))


def trace(
    function: Callable[..., Any],
    values: Sequence[Any],
    keywords: Sequence[str],
    kinds: Sequence[Any],
    *,
    has_changed: bool = False,
) -> Traced:
    """Traces one call. `values` are the positional arguments, and then those of `keywords`.

    A number is a symbol if the function accepts one. If it needs the value, as for an axis or an
    `if`, that number is a constant.
    """

    def attempt(constants: Collection[int]) -> Traced:
        own = with_constants(values, kinds, constants)
        roots = [values[place] for place in constants]
        return _trace(function, values, keywords, own, outside.with_numbers(roots))

    numbers = [place for place, kind in enumerate(kinds) if kind in NUMBER_KINDS]
    others = (v for v, kind in zip(values, kinds, strict=True) if type(kind) is tuple)
    outside = Snapshot(function, *others, has_changed=has_changed)
    for code, line in outside.type_calls & outside.array_tests:  # A symbol cannot notice `type`.
        raise TypeError(f'{NO_CLASS_TESTS}\n  File "{code.co_filename}", line {line}:')
    if not numbers or outside.needs_numbers or not outside.is_complete:
        return attempt(numbers)
    with contextlib.suppress(Exception):  # An error of the function's own is raised again below.
        return attempt(())
    traced, constants = attempt(numbers), set(numbers)
    for place in numbers:
        with contextlib.suppress(Exception):
            if rest := constants - {place}:
                traced, constants = attempt(rest), rest
    return traced
