"""Runs an op on each device's own shard, under each of JAX's three ways of sharding."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from normcupy._formula.shards import Start
from normcupy._frameworks.jax.custom_call import emit
from normcupy._frameworks.jax.decomposed import JaxLibrary
from normcupy._frameworks.jax.export import unless_exported
from normcupy._frameworks.jax.request import Request
from normcupy._frameworks.jax.x64 import in_this_x64_mode
from normcupy._ops.base import by_name

# Each entry holds an operand's primary input and, for each axis of the operand, the matching axis
# of that input, or None.
Labels = list[tuple[str, tuple[int | None, ...]]]


def _labels(request: Request, arrays: Sequence[Any]) -> tuple[Labels, Labels]:
    operands = dict(zip(request.inputs, arrays, strict=True)) | request.results(arrays)
    shapes = {name: tuple(operand.shape) for name, operand in operands.items()}
    found = request.op.shard_labels(shapes, request.options)
    labels = [(request.op.primary_input(name), found[name]) for name in shapes]
    return labels[: len(arrays)], labels[len(arrays) :]


def _specs(request: Request, labels: Labels, shardings: Sequence[Any]) -> tuple[PartitionSpec, ...]:
    """Shards each operand like its primary input along the independent axes, and leaves its other
    axes whole."""
    cuts: dict[tuple[str, int | None], Any] = {
        (name, axis): cut
        for name, sharding in zip(request.inputs, shardings, strict=True)
        for axis, cut in enumerate(sharding.spec if request.op.primary_input(name) == name else ())
    }
    return tuple(PartitionSpec(*(cuts.get((lead, a)) for a in axes)) for lead, axes in labels)


def mesh_axes(spec: Any) -> set[Any]:
    return {axis for cut in spec if cut for axis in (cut if isinstance(cut, tuple) else (cut,))}


def may_vary_apart(arrays: Sequence[Any]) -> bool:
    """Whether the arrays may vary along different mesh axes in a shard_map, ours or the
    caller's."""
    is_cut = any(mesh_axes(jax.typeof(array).sharding.spec) for array in arrays)
    return is_cut or any(_varying(array) != _varying(arrays[0]) for array in arrays)


def _varying(array: Any) -> set[Any]:
    return set(jax.typeof(array).manual_axis_type.varying)


def vary_like(arrays: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Inside shard_map, marks arrays as differing between devices wherever an input does."""
    axes = set().union(*map(_varying, inputs))
    missing = [tuple(sorted(axes - _varying(array), key=str)) for array in arrays]
    return tuple(
        jax.lax.pcast(array, names, to="varying") if names else array
        for array, names in zip(arrays, missing, strict=True)
    )


def repeated(array: Any, size: int, cut: Any, mesh: Any) -> Any:
    """Repeats an array along a new first axis, which is sharded over the explicit axes `cut` of
    the mesh. A constant has no mesh of its own."""
    spec = PartitionSpec(cut, *jax.typeof(array).sharding.spec)
    placed = NamedSharding(mesh, spec) if cut else None
    return jnp.broadcast_to(array, (size, *array.shape), out_sharding=placed)


def stacked(size: int, mapped: Sequence[bool], arrays: Sequence[Any]) -> list[Any]:
    """Adds the mapped axis to each array that vmap does not map, sharded as it is in the others."""
    like = jax.typeof(arrays[list(mapped).index(True)]).sharding
    pairs = zip(arrays, mapped, strict=True)
    return [
        a if is_mapped else repeated(a, size, like.spec[0], like.mesh) for a, is_mapped in pairs
    ]


def manual_axes(mesh: Any, shardings: Sequence[Any]) -> set[Any]:
    """Gives shard_map's `axis_names`. To it an empty set means every axis but those of a vmap,
    which it forbids naming."""
    cut = set().union(*(mesh_axes(each.spec) for each in shardings))
    return set() if mesh.are_all_axes_explicit else cut


def _on_shard(
    request: Request, function: Callable[..., Any], whole: Any, shards: Any, spec: Any
) -> Any:
    """Calls `function(request, *arrays)` for one device's shards. `spec` is x's."""
    op, names, options, _ = request
    cuts = {axis: cut for axis, cut in enumerate(spec) if cut}
    starts = {a: Start(jax.lax.axis_index(cut), shards[0].shape[a]) for a, cut in cuts.items()}
    given = by_name(names, whole), by_name(names, shards)
    arrays, options = op.for_shard(*given, options, starts, JaxLibrary(None))
    names = tuple(name for name in op.inputs if name in arrays)
    return function(request._replace(inputs=names, options=options), *map(arrays.get, names))


def over_explicit_mesh(
    request: Request, function: Callable[..., Any], arrays: Sequence[Any]
) -> Any:
    """Calls `function(request, *arrays)`, inside a shard_map if the arrays' types say how they are
    sharded."""
    shardings = [jax.typeof(array).sharding for array in arrays]
    mesh = next((s.mesh for s in shardings if mesh_axes(s.spec)), None)
    if mesh is None:
        return function(request, *arrays)
    in_specs, out_specs = (_specs(request, side, shardings) for side in _labels(request, arrays))
    placed = [
        jax.sharding.reshard(array, NamedSharding(mesh, spec))
        for array, spec in zip(arrays, in_specs, strict=True)
    ]

    def on_shards(*shards: Any) -> tuple[Any, ...]:
        results = _on_shard(request, function, arrays, shards, in_specs[0])
        return _summed(request, results, shards, in_specs, out_specs)

    return jax.shard_map(
        on_shards,
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=manual_axes(mesh, shardings),
    )(*placed)


def _summed(
    request: Request, results: Any, shards: Any, in_specs: Any, out_specs: Any
) -> tuple[Any, ...]:
    """Reduces the results that lack a mesh axis of their primary input: psum for sums, pmax for
    copies."""
    complete = []
    for name, result, spec in zip(request.results(shards), results, out_specs, strict=True):
        primary = in_specs[request.inputs.index(request.op.primary_input(name))]
        if lacking := tuple(sorted(mesh_axes(primary) - mesh_axes(spec), key=str)):
            result = (jax.lax.psum if name in request.op.sums else jax.lax.pmax)(result, lacking)
        complete.append(result)
    return tuple(complete)


def partitioned(request: Request, *arrays: Any) -> tuple[Any, ...]:
    """Emits the custom call, with a rule that keeps the compiler from gathering its operands."""
    # Inside shard_map JAX cannot apply such a rule, so axes left automatic there are gathered.
    if arrays[0].size == 0 or jax.sharding.get_abstract_mesh().manual_axes:
        return vary_like(emit(request, *arrays), arrays)
    inputs, results = _labels(request, arrays)
    whole = in_this_x64_mode(lambda *operands: emit(request, *operands))

    @in_this_x64_mode
    def partition(mesh: Any, arguments: Any, _: Any) -> tuple[Any, ...]:
        given = [argument.sharding for argument in arguments]
        # The program's arguments and results name no mesh, so the operands can only be gathered.
        if mesh.empty:
            mesh = Mesh(list(given[0].device_set), ("all",))
            given = [NamedSharding(mesh, PartitionSpec())] * len(given)
        in_specs, out_specs = (_specs(request, side, given) for side in (inputs, results))
        shardings = (tuple(NamedSharding(mesh, s) for s in side) for side in (out_specs, in_specs))

        def on_shards(*shards: Any) -> tuple[Any, ...]:
            found = _on_shard(request, emit, arguments, shards, in_specs[0])
            return _summed(request, found, shards, in_specs, out_specs)

        return mesh, in_this_x64_mode(on_shards), *shardings

    def infer(mesh: Any, arguments: Any, shapes: Any) -> Any:
        return partition(mesh, arguments, shapes)[2]

    def factors(side: Labels, prefix: str) -> str:
        return ", ".join(
            " ".join(
                f"{prefix}{i}_{a}" if label is None else f"{primary}{label}"
                for a, label in enumerate(each)
            )
            for i, (primary, each) in enumerate(side)
        )

    call = custom_partitioning(whole)
    rule = f"{factors(inputs, 'in')} -> {factors(results, 'out')}"
    call.def_partition(partition, infer, sharding_rule=rule)
    # Before partitioning, the program identifies this call only by the rule's address, and a JAX
    # option drops that from the persistent cache's key. The digest keeps calls distinct there.
    digest = hashlib.sha256(request.text(arrays).encode()).hexdigest()
    with set_xla_metadata(normcupy=digest):
        # An exported program cannot hold the rule, so there the operands are gathered.
        return unless_exported(call, whole, arrays)
