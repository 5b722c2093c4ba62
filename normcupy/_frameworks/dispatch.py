"""The entry point: sends a call to the adapter for its arrays. No adapter may import it."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

from normcupy._frameworks import lazy_torch
from normcupy._frameworks.base import Outs
from normcupy._frameworks.mixed import call_mixed
from normcupy._frameworks.registry import adapter_for, known_adapter
from normcupy._ops.base import Names, Op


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

    adapter = known_adapter(type(x)) or adapter_for("x", x)
    return adapter.call_directly(op, arrays, options, wanted, outs) or call_mixed(
        op, arrays, options, wanted, outs
    )
