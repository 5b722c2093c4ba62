"""The function that `fuse` returns."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from normcupy._frameworks import lazy_torch, mixed, opaque, registry
from normcupy._frameworks.cache import BoundedCache
from normcupy._frameworks.dlpack import adapter as dlpack
from normcupy._fuse.caller import Caller, write_caller
from normcupy._fuse.outside import watch_for
from normcupy._fuse.results import StandIn
from normcupy._fuse.state import LARGEST_INT
from normcupy._fuse.symbol import Symbol
from normcupy._fuse.trace import (
    FLOAT,
    INT,
    NEGATIVE_ZERO,
    ArrayKind,
    constant_key,
    trace,
    with_constants,
)

_Returned = TypeVar("_Returned")
_FLOATS, _NOT_ARRAYS = (float, np.floating), (type, np.generic, np.dtype)
_RECENT = 4  # This many recent callers are tried before a call's kinds are looked up.


def unwrapped(value: Any) -> Any:
    """Gives the array behind an object of no known framework, so that it has a dtype and a rank.
    Any other value is returned as it is."""
    if isinstance(value, type) or not any(hasattr(value, each) for each, _ in registry.PROTOCOLS):
        return value
    if registry.adapter_for("an argument", value) is dlpack.ADAPTER:
        return dlpack.ADAPTER.to_foreign("an argument", value, writing=False)
    return value if hasattr(value, "ndim") else value.__jax_array__()


def _kind(value: Any) -> Any:
    """Gives the traits of an argument that a trace depends on."""
    if isinstance(value, _FLOATS):
        return FLOAT if value or math.copysign(1, value) > 0 else NEGATIVE_ZERO
    if (type(value) is int or isinstance(value, np.integer)) and abs(int(value)) < LARGEST_INT:
        return INT
    if isinstance(value, _NOT_ARRAYS) or not hasattr(value, "ndim"):
        return None, constant_key(value)
    adapter = registry.adapter_for("an argument", value)
    framework = value.framework if isinstance(value, StandIn) else adapter.framework
    is_weak, is_cuda = getattr(value, "weak_type", False), framework == "torch" and value.is_cuda
    return ArrayKind(value.dtype, value.ndim, is_weak, framework, is_cuda)


def fuse(function: Callable[..., _Returned]) -> Callable[..., _Returned]:
    """Makes a function of arrays one kernel, and its backward pass another.

    Arrays broadcast as in NumPy, and each gets a gradient. The results have the dtypes that the
    plain function gives. Numbers are passed at each launch, and any other argument is a constant
    of the trace. A global or closure variable that changes takes effect at the next call. The
    result also takes `out=`: an array, or a tuple with one for each result.

    Example:
        >>> import numpy as np, normcupy as nc
        >>> @nc.fuse
        ... def modulated(x, scale, shift):
        ...     return nc.rms_norm(x, eps=0.0) * (1 + scale) + shift
        >>> modulated(np.array([3.0, -3.0]), np.array([1.0, 2.0]), 0.5)
        array([ 2.5, -2.5])
    """
    if "out" in inspect.signature(function).parameters:
        raise TypeError("the function has a parameter `out`, which fuse adds itself; rename it")
    # `pinned` maps a call's signature to the places of the numbers that its last trace took as
    # constants. `callers` maps that signature, with those constants, to its callers, which differ
    # in what they read outside.
    pinned, callers = BoundedCache(), BoundedCache()
    recent: tuple[Caller, ...] = ()

    def look_up_and_call(values: list[Any], keywords: tuple[str, ...], out: Any) -> Any:
        nonlocal recent
        split = len(values) - len(keywords)
        given = values[:split], dict(zip(keywords, values[split:], strict=True)), out
        kinds, form = tuple(map(_kind, values)), (keywords, *map(type, values))
        known = with_constants(values, kinds, pinned.get((kinds, form), ()))
        for caller in callers.get((known, form), ()):
            if (results := caller(*given)) is not None:
                if caller not in recent:
                    recent = (caller, *recent)[:_RECENT]
                return results

        traced = trace(function, values, keywords, kinds, has_changed=(known, form) in callers)
        caller, key = write_caller(traced, values, keywords), (traced.kinds, form)
        if traced.outside.is_current():  # It is not if the function changes what it reads.
            pinned.add((kinds, form), [p for p, k in enumerate(kinds) if k != traced.kinds[p]])
            callers.add(key, (caller, *callers.get(key, ()))[:_RECENT])
            recent = (caller, *recent)[:_RECENT]
        return caller(*given, True)

    def run(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        values = [*map(unwrapped, given)]
        if any(isinstance(value, Symbol) for value in values):
            if out is not None:
                raise TypeError("out= cannot be used inside a formula")
            return function(*args, **kwargs)
        results = look_up_and_call(values, tuple(kwargs), out)
        mixed.hand_back(
            mixed.Loan(dlpack.ADAPTER, value)
            for value, each in zip(values, given, strict=True)
            if value is not each and not hasattr(each, "__jax_array__")
        )
        return results

    token, watch = opaque.register(run), watch_for(function)

    @functools.wraps(function)
    def fused(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()) if kwargs else args:
            if hasattr(value, "__torch_function__"):
                if lazy_torch.is_dynamo_compiling():
                    from normcupy._fuse.dynamo import call

                    return call(token, watch, *args, out=out, **kwargs)
                break
        for caller in recent:
            if (results := caller(args, kwargs, out)) is not None:
                return results
        return run(*args, out=out, **kwargs)

    return fused
