"""The loss for JAX's arrays. Its loop is a scan, so that XLA holds one chunk at a time."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from normcupy._frameworks.jax.adapter import ADAPTER
from normcupy._frameworks.jax.sharding import manual_axes, mesh_axes, vary_like
from normcupy._linear_loss import chunks
from normcupy._linear_loss.chunks import Options, Step


class _Jax(chunks.Framework):
    overwrites = False

    def add_product(self, total: Any, a: Any, b: Any, dtype: Any) -> Any:
        product = jnp.matmul(a, b, preferred_element_type=dtype)
        return product if total is None else total + product

    def scan(self, step: Step, arrays: Sequence[Any], size: int) -> tuple[Any, Sequence[Any]]:
        """A chunk takes rows at even intervals, so that each device has its share of it. The rows
        that pad the arrays have a cotangent of 0."""
        rows = arrays[0].shape[0]
        count = -(-rows // size)
        if count in (0, 1):  # It is symbolic in an export with a symbolic batch.
            return step((None, None), arrays)

        def split(array: Any) -> Any:
            padded = jnp.pad(array, [(0, count * size - rows), *[(0, 0)] * (array.ndim - 1)])
            return padded.reshape(size, count, *array.shape[1:]).swapaxes(0, 1)

        def joined(array: Any) -> Any:
            return array.swapaxes(0, 1).reshape(count * size, *array.shape[2:])[:rows]

        def zeros(like: Any) -> Any:
            return vary_like([jnp.zeros(like.shape, like.dtype)], arrays)[0]

        stacks = [*map(split, arrays)]
        sums, _ = jax.eval_shape(step, (None, None), [each[0] for each in stacks])
        sums, results = jax.lax.scan(step, jax.tree.map(zeros, sums), stacks)
        return sums, [*map(joined, results)]


_run = functools.partial(chunks.run, _Jax(jnp))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(options: Options, *inputs: Any) -> Any:
    return _run(inputs, None, options, chunks.NO_GRADIENTS)[0]


def _forward(options: Options, *given: Any) -> Any:
    inputs = [each and each.value for each in given]
    wanted = [bool(each and each.perturbed) for each in given[:3]]
    loss, early = _run(inputs, None, options, chunks.made_early(inputs[0], options, wanted))
    # What is saved can hold no bools, so None stands for False.
    return loss, (inputs, early, [() if each else None for each in wanted])


def _backward(options: Options, saved: Any, cotangent: Any) -> tuple[Any, ...]:
    if isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
        return (None,) * 4
    inputs, early, marks = saved
    wanted = [each is not None for each in marks]
    gradients = chunks.backward(
        inputs, early, cotangent, wanted, lambda: _run(inputs, cotangent, options, wanted)[1]
    )
    return *gradients, None


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


def _on_one_shard(options: Options, *inputs: Any) -> Any:
    present = [each for each in inputs if each is not None]
    varied = (None if each is None else vary_like([each], present)[0] for each in inputs)
    return _differentiable(options, *varied)


@functools.partial(jax.jit, static_argnums=0)
def _linear_cross_entropy(options: Options, x: Any, weight: Any, bias: Any, labels: Any) -> Any:
    dtype = chunks.product_dtype(x, weight, bias)
    inputs = x.astype(dtype), weight.astype(dtype), bias, labels
    shardings = [jax.typeof(each).sharding for each in inputs if each is not None]
    cut = [each for each in shardings if mesh_axes(each.spec)]
    if not cut:
        return _on_one_shard(options, *inputs)

    # On an explicit mesh each device loops over its own rows, and has the whole weight.
    mesh, rows, whole = cut[0].mesh, PartitionSpec(*shardings[0].spec[:-1]), PartitionSpec()
    specs = rows, whole, whole, rows

    def on_shards(*shards: Any) -> Any:
        loss, axes = _on_one_shard(options, *shards), sorted(mesh_axes(rows), key=str)
        return jax.lax.psum(loss, tuple(axes)) if options.is_summed else loss

    placed = (
        None if each is None else jax.sharding.reshard(each, NamedSharding(mesh, spec))
        for each, spec in zip(inputs, specs, strict=True)
    )
    return jax.shard_map(
        on_shards,
        mesh=mesh,
        in_specs=specs,
        out_specs=whole if options.is_summed else rows,
        axis_names=manual_axes(mesh, cut),
    )(*placed)


def loss(x: Any, weight: Any, bias: Any, labels: Any, options: Options) -> Any:
    if isinstance(labels, np.ndarray):  # JAX's own cast to 32 bits could wrap a label into range.
        labels = ADAPTER.from_foreign("labels", labels)
    return _linear_cross_entropy(options, x, weight, bias, labels)
