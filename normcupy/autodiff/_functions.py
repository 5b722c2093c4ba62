"""NumPy's functions and methods for traced values: their signatures, in terms of the rules."""

import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from normcupy.autodiff import _einsum, _rules
from normcupy.autodiff._arrays import array_module
from normcupy.autodiff._rule import Rule
from normcupy.autodiff._traced import (
    FUNCTIONS,
    Traced,
    apply,
    derive,
    has_traced,
    refuse,
    slices,
    untraced,
)

__all__ = ["FUNCTIONS"]

_Function = Callable[..., Any]


def _checked(name: str, function: _Function) -> _Function:
    """Refuses `out`, and any keyword that the function lacks."""
    parameters = list(inspect.signature(function).parameters)
    out_at = parameters.index("out") if "out" in parameters else math.inf

    def call(*arguments: Any, **options: Any) -> Any:
        out = arguments[int(out_at)] if len(arguments) > out_at else options.pop("out", None)
        if out is not None:
            raise TypeError(
                f"{name} cannot write a value that is being differentiated to another array; "
                "leave out `out=`, or write `a = a + b` for `a += b` where a is a plain array"
            )
        for option in options:
            if option not in parameters:
                refuse(f"the option {option}= of {name}")
        return function(*arguments, **options)

    return call


def _function(*names: str, methods: Sequence[str] = ()) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        FUNCTIONS.update({name: _checked(name, function) for name in names})
        for name in methods:
            setattr(Traced, name, _checked(name, function))
        return function

    return register


def _method(name: str, *aliases: str) -> Callable[[_Function], _Function]:
    """Registers both a function and a method of this name."""
    return _function(name, *aliases, methods=[name])


def _ufunc(rule: Rule) -> _Function:
    if len(rule.backs) == 1:
        return lambda a, out=None: apply(rule, a)
    return lambda a, b, out=None: apply(rule, a, b)


for _name, _rule in _rules.UFUNCS.items():
    _function(_name)(_ufunc(_rule))
FUNCTIONS["true_divide"] = FUNCTIONS["divide"]


def _without_gradient(name: str, count: int | None) -> _Function:
    def call(*arguments: Any, **options: Any) -> Any:
        plain = [untraced(each) for each in arguments[:count]]
        rest = arguments[len(plain) :]
        if has_traced((*plain, *rest, *options.values())):
            refuse(f"that argument of {name}")
        return getattr(array_module(*plain), name)(*plain, *rest, **options)

    return call


# These functions have no gradient. Each count says how many leading arguments may be traced (None
# means all), since a small change of those does not change the result.
for _count, _names in (
    (1, "argmax argmin argsort argpartition nonzero count_nonzero any all shape ndim size"),
    (1, "zeros_like ones_like empty_like full_like isnan isinf isfinite sign floor ceil rint"),
    (2, "less less_equal greater greater_equal equal not_equal isclose allclose array_equal"),
    (None, "result_type"),
):
    for _name in _names.split():
        FUNCTIONS[_name] = _without_gradient(_name, _count)
        if callable(getattr(np.ndarray, _name, None)):
            setattr(Traced, _name, FUNCTIONS[_name])


@_method("astype")
def _astype(a: Any, dtype: Any, order: str = "K", *, copy: bool = True) -> Any:
    if np.dtype(dtype).kind in "biu":
        return untraced(a).astype(dtype, order)
    if not copy and order == "K" and np.dtype(dtype) == a.dtype:
        return a
    return apply(_rules.ASTYPE, a, dtype=dtype, order=order)


def _as(a: Any, dtype: Any) -> Any:
    return a if dtype is None else a.astype(dtype, copy=False)


_function("copy")(lambda a, order="K": _astype(a, a.dtype, order))
_function(methods=["copy"])(lambda a, order="C": _astype(a, a.dtype, order))
_function(methods=["flatten"])(lambda a, order="C": a.copy().reshape(-1, order=order))


def _accumulated(rule: Rule, a: Any, dtype: Any, **options: Any) -> Any:
    if dtype is not None and np.dtype(dtype).kind in "biu":
        refuse(f"a sum in {np.dtype(dtype)}")
    return apply(rule, _as(a, dtype), **options)


def _total(rule: Rule) -> _Function:
    def call(
        a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
    ) -> Any:
        return _accumulated(rule, a, dtype, axis=axis, keepdims=keepdims)

    return call


_method("sum")(_total(_rules.SUM))
_method("prod")(_total(_rules.PROD))
_method("mean")(_total(_rules.MEAN))


def _dispersion(rule: Rule) -> _Function:
    def call(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Any:
        return _accumulated(rule, a, dtype, axis=axis, ddof=ddof, keepdims=keepdims)

    return call


_method("var")(_dispersion(_rules.VAR))
_method("std")(_dispersion(_rules.STD))


@_method("max", "amax")
def _max(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return apply(_rules.MAX, a, axis=axis, keepdims=keepdims)


@_method("min", "amin")
def _min(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return apply(_rules.MIN, a, axis=axis, keepdims=keepdims)


@_function("linalg.norm")
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    rank = x.ndim if axis is None else len(normalize_axis_tuple(axis, x.ndim))
    wide = _as(x, "float32" if x.itemsize < 4 else None)
    if ord is None or (ord, rank) == ("fro", 2):
        ord = 2
    elif rank != 1 or isinstance(ord, str) or ord == 0:
        refuse(f"linalg.norm with ord={ord!r} over {rank} axes")
    if math.isinf(ord):
        norm = (_max if ord > 0 else _min)(abs(wide), axis, keepdims=keepdims)
    else:
        norm = apply(_rules.NORM, wide, ord=float(ord), axis=axis, keepdims=keepdims)
    return _as(norm, x.dtype)


def _with_axis(a: Any, axis: int | None) -> tuple[Any, int]:
    """Gives the array and a non-negative axis. As in NumPy, an axis of None flattens the array."""
    if axis is None or not a.ndim:
        a, axis = a.ravel(), axis or 0
    return a, normalize_axis_index(axis, a.ndim)


@_method("cumsum")
def _cumsum(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
    a, axis = _with_axis(a, axis)
    return _accumulated(_rules.CUMSUM, a, dtype, axis=axis)


@_function("where")
def _where(condition: Any, *choices: Any) -> Any:
    condition = untraced(condition)
    if not has_traced(choices):
        return _rules.xp.where(condition, *choices)
    condition = array_module(*map(untraced, choices)).asarray(condition, bool)
    return apply(_rules.WHERE, *choices, condition=condition)


@_method("clip")
def _clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    low = next(each for each in (a_min, min, -math.inf) if each is not None)
    high = next(each for each in (a_max, max, math.inf) if each is not None)
    return apply(_rules.CLIP, a, low, high)


@_function("tril")
def _tril(m: Any, k: int = 0) -> Any:
    return _where(_below_diagonal(m, k), m, 0)


@_function("triu")
def _triu(m: Any, k: int = 0) -> Any:
    return _where(_below_diagonal(m, k - 1), 0, m)


def _below_diagonal(m: Any, k: int) -> Any:
    return array_module(untraced(m)).tri(*m.shape[-2:], k=k, dtype=bool)


@_function(methods=["reshape"])
def _reshape(a: Any, *sizes: Any, order: str = "C", copy: bool | None = None) -> Any:
    if order != "C" or copy is False:
        refuse(f"the options order={order!r}, copy={copy} of reshape")
    return derive(_rules.RESHAPE, a.copy() if copy else a, sizes=sizes)


@_function("reshape")
def _reshape_to(a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    return _reshape(a, shape, order=order, copy=copy)


@_method("ravel")
def _ravel(a: Any, order: str = "C") -> Any:
    if order != "C":
        refuse(f"the option order={order!r} of ravel")
    return derive(_rules.RAVEL, a)


_method("squeeze")(lambda a, axis=None: derive(_rules.SQUEEZE, a, axis=axis))
_function("expand_dims")(lambda a, axis: derive(_rules.EXPAND_DIMS, a, axis=axis))
_function("broadcast_to")(lambda array, shape: derive(_rules.BROADCAST, array, sizes=shape))


@_function("transpose")
def _transpose(a: Any, axes: Any = None) -> Any:
    order = range(a.ndim)[::-1] if axes is None else axes
    return derive(_rules.TRANSPOSE, a, axes=normalize_axis_tuple(order, a.ndim))


@_function(methods=["transpose"])
def _transpose_method(a: Any, *axes: Any) -> Any:
    return _transpose(a, axes[0] if len(axes) == 1 else axes or None)


def _axis_numbers(a: Any) -> Any:
    """Gives an empty array whose shape is (0, 1, 2, ...), and so shows where its axes are moved."""
    return np.empty(tuple(range(a.ndim)))


@_method("swapaxes")
def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    return _transpose(a, _axis_numbers(a).swapaxes(axis1, axis2).shape)


@_function("moveaxis")
def _moveaxis(a: Any, source: Any, destination: Any) -> Any:
    return _transpose(a, np.moveaxis(_axis_numbers(a), source, destination).shape)


@_function("flip")
def _flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if each in axes else 1) for each in range(m.ndim))]


def _arrays(values: Any) -> list[Any]:
    values = list(values)
    module = array_module(*map(untraced, values))
    return [each if isinstance(each, Traced) else module.asarray(each) for each in values]


@_function("concatenate", "concat")
def _concatenate(arrays: Any, axis: int | None = 0, out: Any = None, *, dtype: Any = None) -> Any:
    arrays = [each.ravel() if axis is None else each for each in _arrays(arrays)]
    if len({each.ndim for each in arrays}) > 1:
        raise ValueError("the arrays to concatenate must have the same number of axes")
    axis = normalize_axis_index(axis or 0, arrays[0].ndim)
    starts = [0, *itertools.accumulate(each.shape[axis] for each in arrays)]
    return _as(apply(_rules.concatenation(axis, starts), *arrays), dtype)


@_function("stack")
def _stack(arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None) -> Any:
    arrays = _arrays(arrays)
    axis = normalize_axis_index(axis, arrays[0].ndim + 1)
    return _concatenate([each[_rules.along(axis, None)] for each in arrays], axis, dtype=dtype)


def _with_rank(arrays: Any, least: int) -> list[Any]:
    return [each[(None,) * (least - each.ndim)] for each in _arrays(arrays)]


@_function("hstack")
def _hstack(tup: Any, *, dtype: Any = None) -> Any:
    arrays = _with_rank(tup, 1)
    return _concatenate(arrays, min(arrays[0].ndim - 1, 1), dtype=dtype)


_function("vstack")(lambda tup, *, dtype=None: _concatenate(_with_rank(tup, 2), dtype=dtype))


def _splitting(split: _Function) -> _Function:
    def call(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
        axis = normalize_axis_index(axis, ary.ndim)
        cuts = getattr(indices_or_sections, "tolist", lambda: indices_or_sections)()
        runs = split(np.arange(ary.shape[axis]), cuts)
        parts = (slice(int(run[0]), int(run[-1]) + 1) if run.size else slice(0) for run in runs)
        return slices(ary, [_rules.along(axis, part) for part in parts])

    return call


_function("split")(_splitting(np.split))
_function("array_split")(_splitting(np.array_split))


def _select(name: str, a: Any, *arguments: Any) -> Any:
    if has_traced(arguments):
        refuse(f"the indices or counts of {name}")
    return apply(_rules.selection(name), a, arguments=arguments)


_function("tile")(lambda A, reps: _select("tile", A, reps))
_function("roll")(lambda a, shift, axis=None: _select("roll", a, shift, axis))
_function("take_along_axis")(
    lambda arr, indices, axis=-1: _select("take_along_axis", arr, indices, axis)
)
_method("take")(lambda a, indices, axis=None, out=None: _select("take", a, indices, axis))


@_method("repeat")
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    if not isinstance(repeats, Integral):
        return _select("repeat", a, repeats, axis)
    a, axis = _with_axis(a, axis)
    return apply(_rules.REPEAT, a, count=int(repeats), axis=axis)


@_function("pad")
def _pad(array: Any, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Any:
    if isinstance(pad_width, dict):
        by_axis = {normalize_axis_index(a, array.ndim): width for a, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(array.ndim)]
    widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return _select("pad", array, widths, mode)
    if mode != "constant" or has_traced([constant_values]):
        refuse("the constant_values of pad" if mode == "constant" else f"pad with mode={mode!r}")
    return apply(_rules.PAD, array, widths=widths, values=constant_values)


@_function("tensordot")
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    def as_matrix(array: Any, summed: Any) -> tuple[Any, list[int], list[int]]:
        summed = normalize_axis_tuple(summed, array.ndim)
        kept = [axis for axis in range(array.ndim) if axis not in summed]
        outer, inner = ([array.shape[axis] for axis in each] for each in (kept, summed))
        matrix = array.transpose([*kept, *summed]).reshape(math.prod(outer), math.prod(inner))
        return matrix, outer, inner

    axes = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    (a, rows, inner), (b, columns, other) = map(as_matrix, _arrays([a, b]), axes)
    if inner != other:
        raise ValueError(f"the summed axes have sizes {inner} and {other}; they must be equal")
    return apply(_rules.UFUNCS["matmul"], a, b.T).reshape([*rows, *columns])


@_method("dot")
def _dot(a: Any, b: Any, out: Any = None) -> Any:
    ranks = [getattr(each, "ndim", 0) for each in (a, b)]
    if 0 in ranks:
        return apply(_rules.UFUNCS["multiply"], a, b)
    return _tensordot(a, b, (-1, -2)) if ranks[1] > 2 else apply(_rules.UFUNCS["matmul"], a, b)


@_function("outer")
def _outer(a: Any, b: Any, out: Any = None) -> Any:
    a, b = _arrays([a, b])
    return a.ravel()[:, None] * b.ravel()


@_function("einsum")
def _einsum_of(*arguments: Any, optimize: Any = False, dtype: Any = None) -> Any:
    subscripts, operands = _einsum.as_text(arguments)
    operands = [_as(each, dtype) for each in _arrays(operands)]
    rule = _einsum.rule(subscripts, [each.ndim for each in operands], optimize)
    return derive(rule, *operands) if len(operands) == 1 else apply(rule, *operands)
