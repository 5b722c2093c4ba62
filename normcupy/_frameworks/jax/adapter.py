"""Runs an op on JAX's arrays, as one jitted function for each request."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from normcupy._base.dtypes import arithmetic_dtype
from normcupy._base.layout import Spec
from normcupy._frameworks.base import Adapter, Call, Function, Outs, lost_gradient, not_writable
from normcupy._frameworks.dlpack import views
from normcupy._frameworks.jax import sharding
from normcupy._frameworks.jax.derivatives import differentiable
from normcupy._frameworks.jax.request import Request, dense_spec
from normcupy._frameworks.jax.shortcut import unless_transformed
from normcupy._ops.base import OUT_ARGUMENTS, Arrays, Names, Op, by_name

# `explain` sets this, to be told of each call in a function that it traces.
watcher: ContextVar[Call | None] = ContextVar("watcher", default=None)


def _one_primary_input_at_a_time(
    request: Request, primaries: Iterable[str], inputs: Arrays
) -> Arrays:
    """Makes a separate call for each primary input, such as q and k. In one shard_map, every result
    would count as varying wherever any input does. Also, one empty operand would stop the whole
    custom call from being emitted."""
    op = request.op
    results: dict[str, Any] = {}
    for primary in primaries:
        given = {
            op.name_in_single_call(name): a
            for name, a in inputs.items()
            if op.primary_input(name) == primary
        }
        found = _jitted(request._replace(inputs=tuple(given)))(*given.values())
        own = (name for name in op.outputs if op.primary_input(name) == primary)
        results |= {
            name: found[op.name_in_single_call(name)]
            for name in own
            if op.name_in_single_call(name) in found
        }
    return results


@functools.lru_cache(256)
def _jitted(request: Request) -> Callable[..., Arrays]:
    def call(*arrays: Any) -> Arrays:
        primaries = dict.fromkeys(map(request.op.primary_input, request.inputs))
        inputs = by_name(request.inputs, arrays)
        names = tuple(request.results(arrays))
        xs = [inputs[name] for name in primaries]
        if len(xs) > 1 and (sharding.may_vary_apart(xs) or any(x.size == 0 for x in xs)):
            return _one_primary_input_at_a_time(request, primaries, inputs)
        return by_name(names, sharding.over_explicit_mesh(request, differentiable, arrays))

    call.__name__ = f"normcupy_{request.op.name}"
    return jax.jit(call)


def _unwrapped(array: Any) -> Any:
    """The array that an object such as Flax's `nnx.Param` stands for."""
    if isinstance(array, jax.Array) or not hasattr(array, "__jax_array__"):
        return array
    return array.__jax_array__()


def _saturated(integers: Any) -> Any:
    """Narrows integers to 32 bits. JAX's own cast wraps, which could bring a position back inside
    its table."""
    narrow = np.iinfo(f"{integers.dtype.kind}4")
    return integers.clip(narrow.min, narrow.max).astype(narrow.dtype)


class JaxAdapter(Adapter):
    framework = "jax"

    def traces(self, array: Any) -> bool:
        return isinstance(_unwrapped(array), jax.core.Tracer)

    def call(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> list[Any]:
        if watch := watcher.get():
            watch(op, arrays, options, wanted, outs)
        for name in by_name(op.outputs, outs or ()):
            raise not_writable(
                OUT_ARGUMENTS[name], "given in a call on JAX arrays, which are immutable"
            )
        inputs = by_name(op.inputs, arrays)
        results = _jitted(Request(op, tuple(inputs), options, wanted))(
            *map(_unwrapped, inputs.values())
        )
        return [results.get(name) for name in op.outputs]

    def call_either(self, quick: Function, general: Function, arrays: Sequence[Any]) -> Any:
        """Under jit nothing says whether the arrays will be sharded, so `quick` needs a lone
        device. It is called as it is for arrays that are not traced."""
        if jax.device_count() > 1 or jax.sharding.get_abstract_mesh().manual_axes:
            return general(*arrays)
        if watcher.get() or not any(map(self.traces, arrays)):
            return quick(*arrays)
        return unless_transformed(quick, general, arrays)

    def product(self, x: Any, weight: Any, bias: Any, dtype: str) -> Any:
        # By default a GPU would round float32 factors to TF32.
        how: Any = {"precision": "highest", "preferred_element_type": arithmetic_dtype(dtype)}
        y = jnp.matmul(x, weight.T, **how)
        return (y if bias is None else y + bias).astype(dtype)

    def to_foreign(self, name: str, array: Any, writing: bool) -> Any:
        if writing:
            raise not_writable(name, "a JAX array, which is immutable")
        if self.traces(array):
            raise lost_gradient(name, "JAX")
        return views.view(name, _unwrapped(array))

    def from_foreign(self, name: str, array: Any) -> Any:
        """A NumPy array is a constant with no device, as it is everywhere in JAX. It is copied,
        since JAX may read it after the call has returned."""
        is_too_wide = array.dtype.kind in "iu" and array.itemsize == 8 and not jax.enable_x64.value
        if isinstance(array, np.ndarray):
            return np.asarray(_saturated(array)) if is_too_wide else array.copy()
        if is_too_wide:
            with array.device:
                array = _saturated(array)
        return jnp.from_dlpack(views.on_plain_device(array))

    def copy_if_saved(self, borrowed: Any, native: Sequence[Any]) -> Any:
        if isinstance(borrowed, np.ndarray) or not any(map(self.traces, native)):
            return borrowed
        # A traced call's results have no stream to wait for, so the host waits for the copy.
        with jax.ensure_compile_time_eval():
            return jax.block_until_ready(borrowed.copy())

    def stream_after(self, results: Sequence[Any], ordinal: int) -> int:
        """Gives CuPy's stream, made to wait for the results through DLPack. XLA hides its own."""
        for result in results:
            if result is not None and result.size and not self.traces(result):
                for shard in result.addressable_shards:
                    views.view("a result", shard.data)
        return super().stream_after(results, ordinal)

    def layout(self, name: str, array: Any) -> tuple[Spec, int | None]:
        array = _unwrapped(array)
        devices = () if self.traces(array) or isinstance(array, np.ndarray) else array.devices()
        gpus = (device.local_hardware_id for device in devices if device.platform == "gpu")
        return dense_spec(array), next(gpus, None)


ADAPTER = JaxAdapter()
