"""The entry point: sends a call to the adapter for its arrays. No adapter may import it."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, cast

from normcupy._frameworks import lazy_torch
from normcupy._frameworks.base import Outs
from normcupy._frameworks.mixed import call_mixed
from normcupy._frameworks.registry import adapter_for, known_adapter
from normcupy._ops.base import Names, Op

_P = ParamSpec("_P")


class _MakesOptions(Protocol[_P]):
    @property
    def make_options(self) -> Callable[_P, Any]: ...


class Entry(Protocol):
    """The type of `call`. With it, mypy checks a call's options against its op's `make_options`."""

    def __call__(
        self,
        op: _MakesOptions[_P],
        arrays: Sequence[Any],
        outs: Outs,
        wanted: Names,
        /,
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> Sequence[Any]: ...


def _call(
    op: Op, arrays: Sequence[Any], outs: Outs, wanted: Names, /, *args: Any, **kwargs: Any
) -> Sequence[Any]:
    """Runs an op on `op.inputs` and gives `op.outputs`. Absent arrays are None.

    `outs` holds the caller's arrays for the first outputs, if any, and `wanted` names the optional
    results. The remaining arguments are the options, for `op.make_options`.
    """
    x = arrays[0]
    if hasattr(x, "__torch_function__") and lazy_torch.is_dynamo_compiling():
        from normcupy._frameworks.torch.dynamo import call_in_graph

        return call_in_graph(op.name, arrays, outs, wanted, *args, **kwargs)

    try:
        options = op.cached_options(*args, **kwargs) if kwargs else op.cached_options(*args)
    except TypeError:  # perhaps only "unhashable"; the checks say which option is wrong
        options = op.make_options(*args, **kwargs)

    adapter = known_adapter(type(x)) or adapter_for("x", x)
    return adapter.call_directly(op, arrays, options, wanted, outs) or call_mixed(
        op, arrays, options, wanted, outs
    )


call = cast(Entry, _call)
