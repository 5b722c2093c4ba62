"""A JAX primitive whose rules are given with each call.

JAX's own wrappers do not serve: custom_vjp has no forward mode, and scan drops the rule of a
custom_jvp from a body that it has differentiated once.

Arrays are passed by name, and a tangent or cotangent that is left out is zero.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from normcupy._frameworks.jax import sharding
from normcupy._ops.base import Arrays, Names, by_name


def _not_linear(*_: Any) -> Arrays:
    raise NotImplementedError("normcupy's ops are not linear; transpose their jax.linearize")


@dataclass(frozen=True)
class Rules:
    """The rules of one call. Its arguments are a pair: ordinary arrays, and the arrays in which it
    is linear."""

    value: Callable[[Arrays, Arrays], Arrays]
    # This takes that pair and the pair of their tangents, and gives the results and their tangents.
    jvp: Callable[[Sequence[Arrays], Sequence[Arrays]], tuple[Arrays, Arrays]]
    # This takes the ordinary arrays and the results' cotangents, and gives the cotangents of the
    # named linear arrays.
    transpose: Callable[[Arrays, Arrays, Names], Arrays] = _not_linear


@dataclass(frozen=True, eq=False, repr=False)
class _Call:
    rules: Rules
    names: tuple[Names, Names]
    types: Arrays  # the results' types
    x64: bool  # JAX may apply a rule much later, in another mode

    def __repr__(self) -> str:
        return f"{','.join(self.names[0] + self.names[1])}->{','.join(self.types)}"


_primitive = core.Primitive("normcupy")
_primitive.multiple_results = True


def _paired(names: tuple[Names, Names], flat: Sequence[Any]) -> tuple[Arrays, Arrays]:
    return by_name(names[0], flat), by_name(names[1], flat[len(names[0]) :])


def bind(rules: Rules, arrays: Arrays, linear: Arrays, types: Arrays | None = None) -> Arrays:
    """Applies the primitive, whose value is `rules.value(arrays, linear)`. If the results' `types`
    are given, that function is not traced until it has to run."""
    names, flat = (tuple(arrays), tuple(linear)), (*arrays.values(), *linear.values())

    def value(*flat: Any) -> Arrays:
        return rules.value(*_paired(names, flat))

    traced = None
    if types is None:
        traced, results = jax.make_jaxpr(value, return_shape=True)(*flat)
        types = by_name(tuple(sorted(results)), traced.out_avals)  # a dict's leaves are sorted
    call = _Call(rules, names, types, jax.enable_x64.value)
    # The jaxpr is a parameter of its own, since JAX looks in those for calls that need devices.
    return by_name(tuple(types), _primitive.bind(*flat, call=call, traced=traced))


def _in_x64_mode_of_call(rule: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(rule)
    def in_mode(*arguments: Any, call: _Call, traced: Any) -> Any:
        with jax.enable_x64(call.x64):
            return rule(call, traced, *arguments)

    return in_mode


def _nonzero(tangents: Sequence[Any]) -> list[Any]:
    return [None if isinstance(each, ad.Zero) else each for each in tangents]


@_in_x64_mode_of_call
def _evaluate(call: _Call, traced: Any, *flat: Any) -> Sequence[Any]:
    if traced is not None:
        return core.jaxpr_as_fun(traced)(*flat)
    results = call.rules.value(*_paired(call.names, flat))
    return [results[name] for name in call.types]


@_in_x64_mode_of_call
def _jvp(call: _Call, _: Any, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    results, found = call.rules.jvp(
        _paired(call.names, primals), _paired(call.names, _nonzero(tangents))
    )
    zeros = {name: ad.Zero(kind.to_tangent_aval()) for name, kind in call.types.items()}
    return [results[name] for name in zeros], [found.get(name, zeros[name]) for name in zeros]


@_in_x64_mode_of_call
def _transpose(call: _Call, _: Any, cotangents: Sequence[Any], *flat: Any) -> list[Any]:
    arrays, linear = _paired(call.names, flat)
    if any(map(ad.is_undefined_primal, arrays.values())):
        _not_linear()
    needed = tuple(name for name, each in linear.items() if ad.is_undefined_primal(each))
    present = by_name(tuple(call.types), _nonzero(cotangents))
    found = call.rules.transpose(arrays, present, needed) if present else {}
    return [None] * len(arrays) + [found.get(name) for name in linear]


def _mapped(rules: Rules, axes: Arrays) -> Rules:
    """Applies vmap to the rules. Linear arrays and results are mapped along their first axis."""

    def axes_of(arrays: Arrays) -> dict[str, int | None]:
        return {name: axes.get(name) for name in arrays}

    def value(arrays: Arrays, linear: Arrays) -> Arrays:
        return jax.vmap(rules.value, (axes_of(arrays), 0))(arrays, linear)

    def jvp(primals: Sequence[Arrays], tangents: Sequence[Arrays]) -> tuple[Arrays, Arrays]:
        in_axes = [(axes_of(arrays), 0) for arrays, _ in (primals, tangents)]
        return jax.vmap(rules.jvp, in_axes)(primals, tangents)

    def transpose(arrays: Arrays, cotangents: Arrays, needed: Names) -> Arrays:
        mapped = jax.vmap(lambda a, c: rules.transpose(a, c, needed), (axes_of(arrays), 0))
        return mapped(arrays, cotangents)

    return Rules(value, jvp, transpose)


@_in_x64_mode_of_call
def _batch(
    call: _Call, traced: Any, flat: Sequence[Any], axes: Sequence[int | None]
) -> tuple[Any, Any]:
    mapped = [axis is not None for axis in axes]
    first = mapped.index(True)
    like, axis = jax.typeof(flat[first]), axes[first]
    size, cut = like.shape[axis], like.sharding.spec[axis]
    flat = sharding.vary_like(flat, flat)
    arrays, linear = _paired(call.names, flat)
    array_axes, linear_axes = _paired(call.names, axes)
    # Repeating a linear array here leaves it to JAX to add up its cotangents.
    linear = {
        name: jnp.moveaxis(each, linear_axes[name], 0)
        if name in linear_axes
        else sharding.repeated(each, size, cut, like.sharding.mesh)
        for name, each in linear.items()
    }
    varying = jax.typeof(flat[0]).manual_axis_type
    types = {
        name: core.unmapped_aval(size, 0, kind, cut).update(manual_axis_type=varying)
        for name, kind in call.types.items()
    }
    rules = _mapped(call.rules, array_axes)
    results = bind(rules, arrays, linear, types if traced is None else None)
    return [results[name] for name in types], [0] * len(types)


_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(lambda *_, call, traced: list(call.types.values()))
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
