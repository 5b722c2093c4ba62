"""Calls a function that has no rules of its own, until JAX needs one."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from normcupy._frameworks.base import Function
from normcupy._frameworks.jax.derivatives import jvp_of
from normcupy._frameworks.jax.export import unless_exported
from normcupy._frameworks.jax.primitive import Rules, bind
from normcupy._frameworks.jax.x64 import in_this_x64_mode
from normcupy._ops.base import Arrays


def _numbered(arrays: Sequence[Any]) -> dict[str, Any]:
    return {f"{place:02}": each for place, each in enumerate(arrays)}


def unless_transformed(quick: Function, general: Function, arrays: Sequence[Any]) -> Sequence[Any]:
    """Calls `quick(*arrays)`. Derivatives, vmap and exported programs call `general`."""
    general = in_this_x64_mode(general)
    call = jax.custom_batching.custom_vmap(lambda *given: unless_exported(quick, general, given))

    @call.def_vmap
    def mapped(size: int, is_mapped: Sequence[bool], *given: Any) -> tuple[Any, ...]:
        results = tuple(jax.vmap(general, [0 if each else None for each in is_mapped])(*given))
        return results, (True,) * len(results)

    def by_name(function: Function) -> Callable[..., Arrays]:
        return lambda named, _=None: _numbered(function(*(named[n] for n in sorted(named))))

    def jvp(primals: Sequence[Arrays], tangents: Sequence[Arrays]) -> tuple[Arrays, Arrays]:
        return jvp_of(by_name(general), primals[:1], tangents[:1])

    return [*bind(Rules(by_name(call), jvp), _numbered(arrays), {}).values()]
