"""An op's derivatives of every order.

The forward pass's tangent is a linear call, whose transpose is the backward kernels. JAX gets
reverse mode by transposing, so `jax.grad` runs kernels alone. The formula gives that call's value,
which is forward mode, and the derivatives of both the call and its transpose.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from normcupy._frameworks.jax import decomposed, sharding
from normcupy._frameworks.jax.primitive import Rules, bind
from normcupy._frameworks.jax.request import Request
from normcupy._frameworks.jax.x64 import in_this_x64_mode
from normcupy._ops.base import Arrays, Names, Op, by_name

# Marks the copy of a statistic that is saved. It has no tangent, since the formula recomputes it.
_SAVED = "saved "


def _mappable(request: Request) -> Callable[..., tuple[Any, ...]]:
    """Gives the call a vmap rule, so that it stays one call, with one more batch axis on every
    array."""
    call = jax.custom_batching.custom_vmap(lambda *arrays: sharding.partitioned(request, *arrays))

    @call.def_vmap
    @in_this_x64_mode
    def stack(size: int, mapped: Sequence[bool], *arrays: Any) -> tuple[Any, ...]:
        options = request.options._replace(batch=request.options.batch + 1)
        whole = request._replace(options=options)
        stacked = sharding.stacked(size, mapped, arrays)
        results = sharding.over_explicit_mesh(whole, lambda r, *a: _mappable(r)(*a), stacked)
        return results, (True,) * len(results)

    return call


def _run(op: Op, inputs: Arrays, options: Any, wanted: Names) -> Arrays:
    """Runs an op's kernels, with no rule for differentiating them."""
    inputs = by_name(op.inputs, [inputs.get(name) for name in op.inputs])  # x first
    request, arrays = Request(op, tuple(inputs), options, wanted), tuple(inputs.values())
    return by_name(tuple(request.results(arrays)), _mappable(request)(*arrays))


def _only(arrays: Arrays, names: Any) -> dict[str, Any]:
    return {name: arrays[name] for name in names if name in arrays}


def _types(arrays: Arrays) -> dict[str, Any]:
    return {name: jax.typeof(array) for name, array in arrays.items()}


def jvp_of(
    function: Callable[..., Arrays], primals: Sequence[Arrays], tangents: Any
) -> tuple[Arrays, Arrays]:
    """Gives the results and their tangents. A missing tangent is zero, and is never multiplied by
    an infinity."""

    def of_perturbed(*perturbed: Arrays) -> Arrays:
        return function(*({**a, **b} for a, b in zip(primals, perturbed, strict=True)))

    return jax.jvp(of_perturbed, tuple(map(_only, primals, tangents)), tuple(tangents))


@dataclass(frozen=True)
class _Jacobian:
    """A call's Jacobian, as a function of the arrays that the op saves for its backward pass."""

    request: Request
    saved_options: Any
    inputs: Arrays  # the inputs' types, not their values
    results: Arrays

    def _formula(self, saved: Arrays) -> tuple[Callable[[Arrays], Arrays], Arrays]:
        """Gives the op's formula, and the inputs at which to differentiate it."""
        self.request.op.vjp(_run, saved, self.saved_options, {}, ())  # raises if the op has none
        # An input that is not saved has been added into one that is, as the residual into x, or
        # the op is linear in it.
        zeros = {n: jnp.zeros(t.shape, t.dtype) for n, t in self.inputs.items() if n not in saved}
        zeros = by_name(tuple(zeros), sharding.vary_like([*zeros.values()], [*saved.values()]))
        types = self.inputs, self.results
        inputs = decomposed.widened(self.request, _only(saved, self.inputs) | zeros, *types)
        return partial(decomposed.formula, self.request, *types), inputs

    def _decomposed_jvp(self, saved: Arrays, tangents: Arrays) -> Arrays:
        formula, inputs = self._formula(saved)
        wide = decomposed.widened(self.request, tangents, self.inputs, self.results)
        return jvp_of(formula, [inputs], [wide])[1]

    def _decomposed_vjp(self, needed: Names, saved: Arrays, cotangents: Arrays) -> Arrays:
        formula, inputs = self._formula(saved)
        _, pullback = jax.vjp(
            lambda some: _only(formula({**inputs, **some}), cotangents), _only(inputs, needed)
        )
        return self._as_inputs(pullback(dict(cotangents))[0])

    def _as_inputs(self, gradients: Arrays) -> Arrays:
        return {name: each.astype(self.inputs[name].dtype) for name, each in gradients.items()}

    def jvp(self, saved: Arrays, tangents: Arrays, needed: Names) -> Arrays:
        def value(*arguments: Arrays) -> Arrays:
            return _only(self._decomposed_jvp(*arguments), needed)

        def jvp(primals: Sequence[Arrays], theirs: Sequence[Arrays]) -> tuple[Arrays, Arrays]:
            return self.jvp(primals[0], primals[1], needed), jvp_of(value, primals, theirs)[1]

        # With its types given, the formula is not even traced for reverse mode.
        return bind(Rules(value, jvp, self.vjp), saved, tangents, _only(self.results, needed))

    def vjp(self, saved: Arrays, cotangents: Arrays, needed: Names) -> Arrays:
        op = self.request.op
        op.check_cotangents(cotangents)

        def value(saved: Arrays, cotangents: Arrays) -> Arrays:
            return self._as_inputs(op.vjp(_run, saved, self.saved_options, cotangents, needed))

        def jvp(primals: Sequence[Arrays], theirs: Sequence[Arrays]) -> tuple[Arrays, Arrays]:
            found = self.vjp(primals[0], primals[1], needed)
            return found, jvp_of(partial(self._decomposed_vjp, tuple(found)), primals, theirs)[1]

        return bind(Rules(value, jvp, self.jvp), saved, cotangents)


def _forward(request: Request, inputs: Arrays, saving: bool) -> Arrays:
    """Gives the op's results and, if `saving`, its statistics under their marked names."""
    op, names, options, wanted = request
    visible = tuple(request.results([inputs[name] for name in names]))

    def value(inputs: Arrays, _: Arrays) -> Arrays:
        if not saving:
            return _run(op, inputs, options, wanted)
        found = _run(op, inputs, options, wanted or op.statistics)
        statistics = _only(found, op.statistics)
        return _only(found, visible) | {_SAVED + name: each for name, each in statistics.items()}

    def jvp(primals: Sequence[Arrays], tangents: Sequence[Arrays]) -> tuple[Arrays, Arrays]:
        op.check_differentiable(options, has_outs=False)
        inputs = primals[0]
        found = _forward(request, inputs, saving=True)
        results = _only(found, visible)
        statistics = by_name(op.statistics, [found.get(_SAVED + name) for name in op.statistics])
        saved, saved_options = op.save_for_backward(inputs, results | statistics, options)
        unread = op.unread(inputs, options, tangents[0])
        saved = {name: each for name, each in saved.items() if name not in unread}
        floats = {
            n: each for n, each in results.items() if jnp.issubdtype(each.dtype, jnp.floating)
        }
        jacobian = _Jacobian(request, saved_options, _types(inputs), _types(floats))
        theirs = jacobian.jvp(saved, tangents[0], tuple(floats)) if floats else {}
        return found if saving else results, theirs

    return bind(Rules(value, jvp), inputs, {})


def differentiable(request: Request, *arrays: Any) -> tuple[Any, ...]:
    inputs = by_name(request.inputs, sharding.vary_like(arrays, arrays))
    results = _forward(request, inputs, saving=False)
    return tuple(results[name] for name in request.results(arrays))
