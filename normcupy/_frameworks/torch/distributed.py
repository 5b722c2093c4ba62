"""Runs ops on DTensors. Where x is sharded along an independent axis, each rank uses its shard."""

import sys
from typing import Any

from normcupy._formula.shards import Start
from normcupy._frameworks.base import Call, run_by
from normcupy._frameworks.torch.decomposed import TorchLibrary
from normcupy._frameworks.torch.storage import spec_of
from normcupy._ops.base import Arrays, Names, Op


def takes(tensors: Arrays) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    if module is None:
        return False
    local = [name for name, tensor in tensors.items() if not isinstance(tensor, module.DTensor)]
    if 0 < len(local) < len(tensors):
        raise TypeError(f"{local[0]} is a plain tensor among DTensors; distribute it as they are")
    return not local


def _starts(shape: Any, cuts: list[int | None], mesh: Any) -> dict[int, Start]:
    """Finds where this rank's shard starts. Each mesh axis in turn cuts as `torch.chunk` does."""
    sizes, starts = list(shape), dict[int, Start]()
    for cut, count, place in zip(cuts, mesh.shape, mesh.get_coordinate() or (), strict=False):
        if cut is not None:
            length = -(-sizes[cut] // count)
            before = min(place * length, sizes[cut])
            sizes[cut] = min(length, sizes[cut] - before)
            starts[cut] = Start(1, before + (starts[cut].length if cut in starts else 0))
    return starts


def call(call_locally: Call, op: Op, inputs: Arrays, options: Any, wanted: Names) -> dict[str, Any]:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    results = op.results({name: spec_of(name, t) for name, t in inputs.items()}, options, wanted)
    shapes = {name: tuple(each.shape) for name, each in (*inputs.items(), *results.items())}
    labels = op.shard_labels(shapes, options)
    mesh = inputs["x"].device_mesh
    # x is gathered along any axis that the op reduces, so no statistic covers just one shard.
    cuts = [
        labels["x"][placement.dim] if type(placement) is Shard else None
        for placement in inputs["x"].placements
    ]

    def placements(name: str, lacking: Any) -> list[Any]:
        return [
            Replicate()
            if cut is None
            else Shard(labels[name].index(cut))
            if cut in labels[name]
            else lacking
            for cut in cuts
        ]

    shards: Arrays = {
        name: tensor.redistribute(mesh, placements(name, Replicate())).to_local(
            grad_placements=placements(name, Partial())
        )
        for name, tensor in inputs.items()
    }
    starts = _starts(shapes["x"], cuts, mesh)
    shards, options = op.for_shard(inputs, shards, options, starts, TorchLibrary(None))
    return {
        name: DTensor.from_local(
            shard,
            mesh,
            placements(name, Partial() if name in op.sums else Replicate()),
            shape=results[name].shape,  # type: ignore[arg-type]
            stride=results[name].spec().strides,
        )
        for name, shard in run_by(call_locally)(op, shards, options, wanted).items()
        if name in results
    }
