"""Sends a call to the adapter for its arrays."""

import functools
import importlib
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from normcupy._frameworks import lazy_torch
from normcupy._frameworks.base import Adapter, Outs, run_by
from normcupy._ops.base import OUT_ARGUMENTS, Names, Op

# A framework's array types, and the module that holds its ADAPTER.
_FRAMEWORKS = (
    ("numpy", ("ndarray", "generic"), "numpy"),
    ("cupy", ("ndarray",), "cupy"),
    ("torch", ("Tensor",), "torch"),
    ("jax", ("Array", "core.Tracer"), "jax"),
)
_NUMPY_TYPES = (np.ndarray, np.generic)
PROTOCOLS = (("__jax_array__", "jax"), ("__dlpack__", "dlpack"))
_by_type: dict[type, Adapter] = {}


def register(kind: type, adapter: Adapter) -> None:
    _by_type[kind] = adapter


def adapter_for(name: str, array: Any) -> Adapter:
    adapter = _by_type.get(type(array))
    if adapter is None:
        module, for_whole_type = _adapter_name(name, array)
        adapter = importlib.import_module(f"normcupy._frameworks.{module}").ADAPTER
        if for_whole_type:
            _by_type[type(array)] = adapter
    return adapter


def _adapter_name(name: str, array: Any) -> tuple[str, bool]:
    """Also whether the type alone decides: a proxy answers for whatever it stands for."""
    for framework, paths, adapter in _FRAMEWORKS:
        for path in paths:
            kind: Any = sys.modules.get(framework)
            for part in path.split("."):
                kind = getattr(kind, part, None)
            if kind is not None and isinstance(array, kind):
                return adapter, issubclass(type(array), kind)
    for method, adapter in PROTOCOLS:
        if hasattr(array, method):
            forwards = hasattr(type(array), "__getattr__") or array.__class__ is not type(array)
            return adapter, hasattr(type(array), method) and not forwards
    raise TypeError(
        f"{name} is a {type(array).__name__}; it must be a CuPy, NumPy, torch or JAX array, "
        "or have __dlpack__ or __jax_array__"
    )


@functools.lru_cache(1024, typed=True)
def _are_integers(*items: Any) -> bool:
    for item in items:  # a generator would cost a tenth of a call
        if type(item) is not int and (type(item) is bool or not isinstance(item, numbers.Integral)):
            return False
    return True


def call(
    op: Op,
    arrays: Sequence[Any],
    arguments: tuple[Any, ...],
    outs: Outs = None,
    wanted: Names = (),
) -> Sequence[Any]:
    """Runs an op on `op.inputs`, with `arguments` for `op.make_options`, and gives `op.outputs`.

    Absent arrays are None. `outs` holds the caller's arrays for the first outputs, if any.
    """
    x = arrays[0]
    if hasattr(x, "__torch_function__") and lazy_torch.is_dynamo_compiling():
        from normcupy._frameworks.torch.dynamo import call_in_graph

        return call_in_graph(op.name, arrays, arguments, outs, wanted)

    try:
        options, axes_at = op.cached_options(*arguments)
    except TypeError:  # either unhashable, as a list of axes is, or about to raise again
        options = None
    if options is None or (axes_at and not _are_integers(*arguments[axes_at])):
        options = op.make_options(*arguments)

    adapter = _by_type.get(type(x)) or adapter_for("x", x)
    return adapter.call_directly(op, arrays, options, wanted, outs) or call_mixed(
        op, arrays, options, wanted, outs
    )


def call_mixed(
    op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs = None
) -> Any:
    """Brings every array into x's framework, unless one of them is traced by normcupy itself."""
    named = [
        *zip(op.inputs, arrays, strict=True),
        *zip(OUT_ARGUMENTS.values(), outs or (), strict=False),
    ]
    owners = [None if array is None else adapter_for(name, array) for name, array in named]
    tracer = next((owner for owner in owners if owner and owner.takes_any_array), None)
    if tracer:
        return tracer.call(op, arrays, options, wanted, outs)
    adapter = adapter_for("x", arrays[0])
    if isinstance(arrays[0], _NUMPY_TYPES):  # a constant of any JAX trace that the call is part of
        for (_, array), owner in zip(named, owners, strict=True):
            if owner and hasattr(owner, "traces") and owner.traces(array):
                adapter = owner
    own = [
        array
        if owner is None or owner is adapter
        else adapter.adopt(name, owner.lend(name, array, writing=position >= len(arrays)))
        for position, ((name, array), owner) in enumerate(zip(named, owners, strict=True))
    ]
    return adapter.call(op, own[: len(arrays)], options, wanted, tuple(own[len(arrays) :]) or None)


run_mixed = run_by(call_mixed)
