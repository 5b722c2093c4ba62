"""Sends a call to the adapter for its arrays."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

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
_by_type: dict[type, Adapter] = {}


def register(kind: type, adapter: Adapter) -> None:
    _by_type[kind] = adapter


def adapter_for(name: str, array: Any) -> Adapter:
    adapter = _by_type.get(type(array))
    if adapter is None:
        module = importlib.import_module(f"normcupy._frameworks.{_adapter_name(name, array)}")
        adapter = _by_type[type(array)] = module.ADAPTER
    return adapter


def _adapter_name(name: str, array: Any) -> str:
    for framework, paths, adapter in _FRAMEWORKS:
        for path in paths:
            kind: Any = sys.modules.get(framework)
            for part in path.split("."):
                kind = getattr(kind, part, None)
            if kind is not None and isinstance(array, kind):
                return adapter
    if hasattr(array, "__dlpack__"):
        return "dlpack"
    raise TypeError(
        f"{name} is a {type(array).__name__}; it must be a CuPy, NumPy, torch or JAX array, "
        "or have __dlpack__"
    )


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
        options = op.cached_options(*arguments)
    except TypeError:  # either unhashable, as a list of axes is, or about to raise again
        options = None
    if options is None:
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
    own = [
        array
        if owner is None or owner is adapter
        else adapter.adopt(name, owner.lend(name, array, writing=position >= len(arrays)))
        for position, ((name, array), owner) in enumerate(zip(named, owners, strict=True))
    ]
    return adapter.call(op, own[: len(arrays)], options, wanted, tuple(own[len(arrays) :]) or None)


run_mixed = run_by(call_mixed)
