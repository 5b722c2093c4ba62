"""Checks of single arguments. Each returns the value in the one form that the package uses."""

import math
import numbers
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn, cast

import numpy as np

from normcupy._base.dtypes import FLOATS, dtype_name

_FLOAT32 = np.finfo(np.float32)


class Symbolic:
    """A value inside a formula that is being traced."""

    node: Any
    detach: Callable[[], Any]


def choice(name: str, value: Any, allowed: Collection[Any]) -> Any:
    if not (value is None or isinstance(value, str)) or value not in allowed:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, allowed))}")
    return value


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def integer(name: str, value: Any, *, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {type(value).__name__} {value!r}")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def number(name: str, value: Any, *, minimum: float | None = None) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        if isinstance(value, Symbolic):
            return cast(float, value)
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if not abs(float(value)) <= float(_FLOAT32.max):
        raise ValueError(f"{name} must be a finite number within float32's range, got {value}")
    if minimum is not None and float(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum:g}, got {value}")
    if float(value) == 0:
        return 0.0  # -0.0 and 0.0 are the same cache key, so they must give the same result
    return float(value)


def number_or_array(name: str, value: Any, minimum: float, maximum: float = math.inf) -> Any:
    """Checks a number that a formula takes. Under `jax.jit` it may be an array with no axes."""
    if getattr(value, "ndim", None) == 0 and not isinstance(value, np.generic):
        return value
    checked = number(name, value)
    if not minimum <= checked <= maximum:
        refuse_range(name, checked, minimum, maximum)
    return checked


def refuse_range(name: str, value: float, minimum: float, maximum: float) -> NoReturn:
    allowed = f"at least {minimum:g}" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
    raise ValueError(f"{name} must be {allowed}, got {value}")


def float_dtype(value: Any) -> str | None:
    if value is None:
        return None
    try:
        name = dtype_name(value)
    except (TypeError, ValueError):
        name = repr(value)
    if name not in FLOATS:
        raise TypeError(f"dtype is {name}; use one of {', '.join(FLOATS)}")
    return name


def axes(axis: Any) -> tuple[int, ...]:
    """Gives an axis, or a tuple or list of them, as a tuple of plain ints.

    A tuple must pass through here before it is used as a cache key: even a typed cache takes
    (True,) and (1.0,) for (1,).
    """
    if type(axis) is not tuple:
        axis = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    for each in axis:
        if type(each) is not int:
            break
    else:
        return axis
    return tuple(integer("axis", each) for each in axis)


def trailing_axes(shape: Sequence[int], normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    """The axes that a `normalized_shape` argument names."""
    sizes = (
        tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    )
    if not sizes or tuple(shape[-len(sizes) :]) != sizes:
        raise ValueError(f"x has shape {tuple(shape)}; it must end in normalized_shape, {sizes}")
    return tuple(range(-len(sizes), 0))


def required_residual(residual: Any) -> Any:
    if residual is None:
        raise TypeError("residual is None; pass an array, or call the norm without the add")
    return residual


def rename_arguments(error: Exception, names: Mapping[str, str]) -> None:
    """Makes an op's refusal use the names that its caller has for the op's arrays."""
    places = "^|(?<=overlaps )|(?<=leave )|(?<=exactly )"
    pattern = rf"(?:{places})(?:{'|'.join(map(re.escape, names))})(?=[ ,;])"
    error.args = (re.sub(pattern, lambda found: names[found[0]], str(error)),)
