"""Finds the adapter for an array.

An adapter's module imports its framework, so it is loaded by name when its first array is seen.
"""

import importlib
import sys
from typing import Any

from normcupy._frameworks.base import Adapter

# Each row holds a framework, its array types, and the module that holds its ADAPTER.
_FRAMEWORKS = (
    ("numpy", ("ndarray", "generic"), "numpy"),
    ("cupy", ("ndarray",), "cupy"),
    ("torch", ("Tensor",), "torch"),
    ("jax", ("Array", "core.Tracer"), "jax"),
)
# An object of any other type is known by an attribute. Each row holds one, and its adapter.
PROTOCOLS = (
    ("__jax_array__", "jax"),
    ("__dlpack__", "dlpack"),
    ("__cuda_array_interface__", "dlpack"),
)
_by_type: dict[type, Adapter] = {}
# This gives a type's adapter if that is known, else None. Unlike `adapter_for` it runs no Python.
known_adapter = _by_type.get


def register(kind: type, adapter: Adapter) -> None:
    _by_type[kind] = adapter


def adapter_for(name: str, array: Any) -> Adapter:
    adapter = _by_type.get(type(array))
    if adapter is None:
        module, cacheable = _adapter_name(name, array)
        adapter = importlib.import_module(f"normcupy._frameworks.{module}").ADAPTER
        if cacheable:
            _by_type[type(array)] = adapter
    return adapter


def _adapter_name(name: str, array: Any) -> tuple[str, bool]:
    """Gives the adapter's module, and whether that answer holds for every object of this type.

    It does not for a proxy, whose next instance may wrap another framework's array.
    """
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
        "or have __dlpack__, __cuda_array_interface__ or __jax_array__"
    )
