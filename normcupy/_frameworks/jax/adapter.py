"""Gives each op its rules for jit, grad and vmap."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from normcupy._frameworks.base import Adapter, Outs, lost_gradient, not_writable
from normcupy._frameworks.dlpack import views
from normcupy._frameworks.jax import sharding
from normcupy._frameworks.jax.request import Request, dense_spec
from normcupy._frameworks.jax.x64 import in_this_x64_mode
from normcupy._layout import Spec
from normcupy._ops.base import OUT_ARGUMENTS, Arrays, Names, Op, by_name


def _mappable(request: Request) -> Callable[..., tuple[Any, ...]]:
    """Under vmap it is still one call, with one more batch axis on every array."""
    call = jax.custom_batching.custom_vmap(lambda *arrays: sharding.partitioned(request, *arrays))

    @call.def_vmap
    @in_this_x64_mode
    def stack(size: int, mapped: Sequence[bool], *arrays: Any) -> tuple[Any, ...]:
        options = request.options._replace(batch=request.options.batch + 1)
        whole = request._replace(options=options)
        stacked = sharding.stacked(size, mapped, arrays)
        results = sharding.over_explicit_mesh(whole, _mappable(whole), stacked)
        return results, (True,) * len(results)

    return call


def _run(op: Op, inputs: Arrays, options: Any, wanted: Names) -> Arrays:
    """Runs an op inside a vjp rule, where differentiating it again is refused."""
    inputs = by_name(op.inputs, [inputs.get(name) for name in op.inputs])  # x first
    request = Request(op, tuple(inputs), options, wanted)
    call = jax.custom_jvp(_mappable(request))

    @call.defjvp
    def refuse(*_: Any) -> Any:
        raise NotImplementedError("normcupy's ops have no second derivative")

    arrays = tuple(inputs.values())
    return by_name(tuple(request.results(arrays)), call(*arrays))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """What the backward pass needs that follows from the request and the arguments' types alone."""

    options: Any
    results: Names
    dtypes: tuple[Any, ...]


def _differentiable(request: Request) -> Callable[..., tuple[Any, ...]]:
    """The call with its vjp.

    JAX caches a trace of `forward` for each set of perturbed arguments, but keeps only the latest
    trace's pytree of residuals. So that set cannot be static data in the pytree. It is encoded in
    the shape of an empty array instead, which each trace keeps for itself.
    """
    op, names, options, wanted = request
    call = jax.custom_vjp(lambda *arrays: _mappable(request)(*arrays))

    def forward(*primals: Any) -> tuple[Any, Any]:
        op.check_differentiable(options, has_outs=False)
        arrays = [primal.value for primal in primals]
        inputs, visible = by_name(names, arrays), tuple(request.results(arrays))
        results = _run(op, inputs, options, wanted or op.statistics)
        kept, kept_options = op.save_for_backward(inputs, results, options)
        perturbed = jnp.zeros((0, *(int(primal.perturbed) for primal in primals)), np.float32)
        static = _Static(kept_options, visible, tuple(array.dtype for array in arrays))
        return tuple(results[name] for name in visible), (kept, perturbed, static)

    def backward(saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        kept, perturbed, static = saved
        needed = tuple(itertools.compress(names, perturbed.shape[1:]))
        present = [None if isinstance(each, SymbolicZero) else each for each in cotangents]
        op.check_cotangents(by_name(static.results, present))
        found = op.vjp(_run, kept, static.options, by_name(static.results, present), needed)
        return tuple(
            found[name].astype(dtype) if name in found else None
            for name, dtype in zip(names, static.dtypes, strict=True)
        )

    call.defvjp(in_this_x64_mode(forward), in_this_x64_mode(backward), symbolic_zeros=True)
    return lambda *arrays: call(*sharding.vary_like(arrays, arrays))


@functools.lru_cache(256)
def _jitted(request: Request) -> Callable[..., dict[str, Any]]:
    def call(*arrays: Any) -> dict[str, Any]:
        names = tuple(request.results(arrays))
        return by_name(
            names, sharding.over_explicit_mesh(request, _differentiable(request), arrays)
        )

    call.__name__ = f"normcupy_{request.op.name}"
    return jax.jit(call)


def _unwrapped(array: Any) -> Any:
    """The array that an object such as Flax's `nnx.Param` stands for."""
    if isinstance(array, jax.Array) or not hasattr(array, "__jax_array__"):
        return array
    return array.__jax_array__()


class JaxAdapter(Adapter):
    def traces(self, array: Any) -> bool:
        return isinstance(_unwrapped(array), jax.core.Tracer)

    def call(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> list[Any]:
        for name in by_name(op.outputs, outs or ()):
            raise not_writable(
                OUT_ARGUMENTS[name], "given in a call on JAX arrays, which are immutable"
            )
        inputs = by_name(op.inputs, arrays)
        results = _jitted(Request(op, tuple(inputs), options, wanted))(
            *map(_unwrapped, inputs.values())
        )
        return [results.get(name) for name in op.outputs]

    def to_foreign(self, name: str, array: Any, writing: bool) -> Any:
        if writing:
            raise not_writable(name, "a JAX array, which is immutable")
        if self.traces(array):
            raise lost_gradient(name, "JAX")
        return views.view(name, _unwrapped(array))

    def from_foreign(self, name: str, array: Any) -> Any:
        """A NumPy array is a constant with no device, as it is everywhere in JAX."""
        if isinstance(array, np.ndarray):
            return array
        return jnp.from_dlpack(views.on_plain_device(array))

    def layout(self, name: str, array: Any) -> tuple[Spec, int | None]:
        array = _unwrapped(array)
        devices = () if self.traces(array) or isinstance(array, np.ndarray) else array.devices()
        gpus = (device.local_hardware_id for device in devices if device.platform == "gpu")
        return dense_spec(array), next(gpus, None)


ADAPTER = JaxAdapter()
