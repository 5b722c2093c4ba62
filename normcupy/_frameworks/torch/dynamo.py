"""How Dynamo sees a call. Imported only while it traces, since importing Dynamo takes seconds."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from normcupy._frameworks import opaque
from normcupy._frameworks.base import Outs
from normcupy._frameworks.torch import library, statistics, tangents
from normcupy._frameworks.torch.adapter import ADAPTER
from normcupy._ops import OPS
from normcupy._ops.base import Names


def _concrete(argument: Any) -> Any:
    """Pins a symbolic option to its value, since options are compiled into the kernels."""
    if isinstance(argument, tuple | list):
        return getattr(type(argument), "_make", tuple)(map(_concrete, argument))
    if isinstance(argument, torch.SymInt):
        return operator.index(argument)
    return float(argument) if isinstance(argument, torch.SymFloat) else argument


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_in_graph(
    name: str, tensors: Sequence[Any], outs: Outs, wanted: Names, *args: Any, **kwargs: Any
) -> Any:
    """Dynamo records this as one node, without tracing it. AOTAutograd then traces into it."""
    op = OPS[name]
    keywords = {key: _concrete(value) for key, value in kwargs.items()}
    options = op.make_options(*_concrete(args), **keywords)
    if any(map(tangents.is_hidden_dual, tensors)):  # the back end runs Dynamo's graph as it is
        op.check_differentiable(options, outs is not None)
        if op.saved_statistics:
            raise NotImplementedError(statistics.NO_DERIVATIVE)
        results = library.call_decomposed(op, tensors, options, tuple(wanted))
        results |= statistics.following(tensors[0], results)
        return tuple(map(results.get, op.outputs))
    return tuple(ADAPTER.call(op, tuple(tensors), options, tuple(wanted), outs and tuple(outs)))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def opaque_in_graph(token: str, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function that `opaque.register` has named, as one node of Dynamo's graph."""
    keywords = {key: _concrete(value) for key, value in kwargs.items()}
    return opaque.FUNCTIONS[token](*_concrete(args), **keywords)
