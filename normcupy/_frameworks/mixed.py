"""Runs a call whose arrays may belong to several frameworks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from normcupy._frameworks.base import Adapter, Outs, run_by
from normcupy._frameworks.registry import adapter_for
from normcupy._ops.base import OUT_ARGUMENTS, Names, Op

_NUMPY_TYPES = (np.ndarray, np.generic)


def in_one_framework(
    op: Op, arrays: Sequence[Any], outs: Outs
) -> tuple[Adapter, Sequence[Any], Outs]:
    """Brings every array into x's framework, unless one of them is traced by normcupy itself."""
    named = [
        *zip(op.inputs, arrays, strict=True),
        *((OUT_ARGUMENTS.get(n, n), out) for n, out in zip(op.outputs, outs or (), strict=False)),
    ]
    owners = [None if array is None else adapter_for(name, array) for name, array in named]
    tracer = next((owner for owner in owners if owner and owner.takes_any_array), None)
    if tracer:
        return tracer, arrays, outs
    adapter = adapter_for("x", arrays[0])
    if isinstance(arrays[0], _NUMPY_TYPES):  # beside a JAX tracer, x is a constant of its trace
        for (_, array), owner in zip(named, owners, strict=True):
            if owner and hasattr(owner, "traces") and owner.traces(array):
                adapter = owner
    own = [
        array
        if owner is None or owner is adapter
        else adapter.from_foreign(
            name, owner.to_foreign(name, array, writing=position >= len(arrays))
        )
        for position, ((name, array), owner) in enumerate(zip(named, owners, strict=True))
    ]
    return adapter, own[: len(arrays)], tuple(own[len(arrays) :]) or None


def call_mixed(
    op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs = None
) -> Any:
    adapter, arrays, outs = in_one_framework(op, arrays, outs)
    return adapter.call(op, arrays, options, wanted, outs)


run_mixed = run_by(call_mixed)
