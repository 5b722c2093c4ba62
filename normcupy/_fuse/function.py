"""The function that `fuse` returns."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from normcupy._formula.text import MOST_ARRAYS
from normcupy._frameworks import lazy_torch, opaque, registry
from normcupy._frameworks.cache import BoundedCache
from normcupy._frameworks.dispatch import call
from normcupy._fuse.symbol import Symbol
from normcupy._fuse.trace import NUMBER, ArrayKind, Traced, constant_key, trace
from normcupy._ops import FUSED
from normcupy._options import unpack

_FLOATS, _NOT_ARRAYS = (float, np.floating), (type, np.generic)
_NO_ARRAYS = [None] * MOST_ARRAYS


def _kind(value: Any) -> Any:
    """What a trace depends on of an argument. An array's is a plain tuple, for speed."""
    if isinstance(value, _FLOATS):
        return NUMBER
    if isinstance(value, _NOT_ARRAYS) or not hasattr(value, "ndim"):
        return None, constant_key(value)
    registry.adapter_for("an argument", value)
    ndim = value.ndim
    return value.dtype, ndim, not ndim and getattr(value, "weak_type", False)


def _parts(values: Sequence[Any], paths: Sequence[tuple[Any, ...]]) -> list[Any]:
    """The op's arrays, with the halves taken of those that hold both a gate and up."""
    arrays = [values[path[0]] for path in paths]
    for halves in {path[1:] for path in paths} - {()}:
        places = [place for place, path in enumerate(paths) if path[1:] == halves]
        wide = [p for p in places if arrays[p].ndim and arrays[p].shape[-1] != 1]
        widths = [arrays[place].shape[-1] for place in wide]
        if not wide or widths[0] % 2 ** len(halves) or any(n != widths[0] for n in widths):
            shapes = ", ".join(str(tuple(arrays[place].shape)) for place in places)
            raise ValueError(
                f"arrays of shapes {shapes} hold both gate and up, so their last axes must "
                "broadcast to an even length"
            )
        for place, (packing, half) in itertools.product(wide, halves):
            arrays[place] = unpack(arrays[place], packing)[half]
    return arrays


def _checked_outs(out: Any, results: int | None) -> tuple[Any, ...] | None:
    if results is None and not isinstance(out, tuple | list):
        return (out,)
    if not isinstance(out, tuple | list) or len(out) != results:
        expected = "one array" if results is None else f"a tuple of {results} arrays"
        raise TypeError(f"out must be {expected}, as the function's result is")
    return tuple(out) if any(each is not None for each in out) else None


def _run(traced: Traced, values: list[Any], out: Any) -> Any:
    for place in traced.masks:
        mask = values[place]
        values[place] = mask.float() if hasattr(mask, "float") else mask.astype("float32")
    for place, name in traced.non_negative:
        if not values[place] >= 0:
            raise ValueError(f"{name} must be at least 0, got {values[place]}")
    arrays = _parts(values, traced.arrays)
    # Keys must compare equal just when they act alike, which -0.0 and NaN would not.
    given = (float(values[place]) for place in traced.numbers)
    floats = tuple([each + 0.0 if each == each else math.nan for each in given])
    outs = None if out is None else _checked_outs(out, traced.results)
    arrays += _NO_ARRAYS[len(arrays) :]
    results = call(FUSED, arrays, outs, (), traced.formula, floats, traced.axis)
    return results[0] if traced.results is None else traced.as_tuple(results[: traced.results])


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function of arrays one kernel, and its backward pass another.

    Arrays broadcast as in NumPy, and each gets a gradient. Floats are passed at each launch. Any
    other argument is a constant of the trace, as is all that the function reads from outside. The
    result also takes `out=`: an array, or a tuple with one for each result.
    """
    if "out" in inspect.signature(function).parameters:
        raise TypeError("the function has a parameter `out`, which fuse adds itself; rename it")
    traces = BoundedCache()

    def run(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        if Symbol in map(type, values):
            if out is not None:
                raise TypeError("out= cannot be used inside a formula")
            return function(*args, **kwargs)
        key = (*map(_kind, values), tuple(kwargs))
        traced = traces.get(key)
        if traced is None:
            kinds = [
                kind if kind == NUMBER or kind[0] is None else ArrayKind(*kind)
                for kind in key[: len(values)]
            ]
            traces.add(key, traced := trace(function, values, tuple(kwargs), kinds))
        return _run(traced, values, out)

    token = opaque.register(run)

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if hasattr(value, "__torch_function__"):
                if lazy_torch.is_dynamo_compiling():
                    from normcupy._frameworks.torch.dynamo import opaque_in_graph

                    return opaque_in_graph(token, *args, **kwargs)
                break
        return run(*args, **kwargs)

    return fused
