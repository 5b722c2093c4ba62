"""Compiles a graph's kernels side by side, where its first call would compile one after another."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from normcupy._cuda import compile, driver
from normcupy._cuda.plan import Kernel
from normcupy._layout import Spec
from normcupy.torch._compile.passes import OPTIONS, Pass
from normcupy.torch._compile.region import Region
from normcupy.torch._compile.sizes import hint


def _planned(op: Pass, given: Sequence[Spec], ordinal: int) -> tuple[list[Spec], list[Kernel]]:
    specs = dict(zip(op.inputs, given, strict=True))
    specs |= {name: each.spec() for name, each in op.results(specs, OPTIONS).items()}
    return [*specs.values()], op.plan(specs, OPTIONS, driver.device_facts(ordinal)).kernels


def _kernels(region: Region, symbols: Mapping[Any, int], ordinal: int) -> list[Kernel]:
    """For the layouts that it is expected to meet."""
    given = [Spec((*map(hint, t.shape),), (*map(hint, t.strides),), t.dtype) for t in region.inputs]
    if sizes := tuple(symbols[each] for each in region.symbols):
        given.append(Spec(sizes, (0,) * len(sizes), "float32"))
    specs, kernels = _planned(region.forward, given, ordinal)
    if region.records:
        op, places, _ = region.backward((True,) * len(region.outputs))
        specs = [specs[place] for place in (*region.saved, *(p for p, _ in region.outputs))]
        kernels += _planned(op, [specs[place] for place in places], ordinal)[1] if op else []
    return kernels


def compile_ahead(regions: Iterable[Region], symbols: Mapping[Any, int]) -> None:
    kernels: dict[int, list[Kernel]] = defaultdict(list)
    for region in regions:
        if (device := region.results[0].device).type == "cuda":
            kernels[device.index] += _kernels(region, symbols, device.index)
    for ordinal, each in kernels.items():
        compile.load(each, ordinal)
