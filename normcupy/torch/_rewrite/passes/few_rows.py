"""Runs the linear layers of a few rows on our kernel, with the steps before and after them.

The layers that share an input become one call. It takes the light nodes that only they read, and
for each result the elementwise steps that lead to one tensor.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node

from normcupy._cuda import driver
from normcupy._formula import graph as formula
from normcupy._formula import text
from normcupy._formula.products import MOST_PRODUCTS
from normcupy._frameworks.torch import eager, private
from normcupy._fuse.stages import call_with_products
from normcupy._ops import LINEAR
from normcupy.kernels.linear._tiling import MOST_ROWS
from normcupy.torch._rewrite.fusion.description import describe_region
from normcupy.torch._rewrite.fusion.lowering import MustStore, OverBudget, pieces_of
from normcupy.torch._rewrite.graph.calls import insert, name_of
from normcupy.torch._rewrite.graph.effects import Kind, declared, no_barrier_between
from normcupy.torch._rewrite.graph.sizes import all_same, is_static
from normcupy.torch._rewrite.graph.tensors import TensorMeta, float_meta, is_large_count, meta
from normcupy.torch._rewrite.ops.arithmetic import Arithmetic
from normcupy.torch._rewrite.ops.layouts import certain_layouts
from normcupy.torch._rewrite.ops.movement import Moved
from normcupy.torch._rewrite.ops.operations import (
    Light,
    Operation,
    light_nodes,
    shares_memory,
    sources,
)

_DESCRIPTION = "normcupy_description"
_MOST_STEPS = 24  # of torch's, before the layers or after them
_LOWEST_WEIGHT = 128  # An adapter's has fewer rows, or fewer columns.
_ABSENT = (None,) * len(LINEAR.inputs)


@declared(Kind.FRESH)
def linear_layers(program: str, *tensors: torch.Tensor) -> Sequence[Any]:
    options = LINEAR.cached_options(program, (), (-1,))
    results = eager.run(LINEAR, (*tensors, *_ABSENT[len(tensors) :]), options, (), None)
    return results or call_with_products(options, tensors, None, {})


def beats_cublas(weight: TensorMeta) -> bool:
    """Whether our kernel would multiply by this weight on tensor cores, with most blocks busy."""
    is_narrow = weight.dtype in ("float16", "bfloat16") and weight.shape[1] % 8 == 0
    if not is_narrow or min(weight.shape) < _LOWEST_WEIGHT or weight.device.type != "cuda":
        return False
    return driver.device_facts(weight.device.index).capability >= 80


def _is_suited(node: Node) -> bool:
    """Whether the node is a linear layer of a few rows, with a given weight and no gradient."""
    if name_of(node) != "linear" or node.kwargs or len(node.args) < 2:
        return False
    operands: list[Any] = [each for each in node.args if each is not None]
    if not all(map(float_meta, (node, *operands))):
        return False
    result, x, weight, *bias = given = [*map(meta, (node, *operands))]
    return (
        not result.requires_grad
        and len({(each.dtype, each.device) for each in given}) == 1
        and all(is_static(n) for each in given for n in each.shape)
        and all(each.op == "placeholder" for each in operands[1:])
        and all(each.shape == weight.shape[:1] for each in bias)
        and weight.ndim == 2
        and weight.is_row_major
        and result.is_row_major
        and math.prod(x.shape[:-1]) <= MOST_ROWS
        and beats_cublas(weight)
    )


def _steps(light: Light) -> dict[Node, Operation]:
    """Gives the light nodes that leave each element in its place, and reduce only the last axis."""

    def is_step(node: Node, operation: Any) -> bool:
        own = meta(node)
        if isinstance(operation, Arithmetic):
            last = meta(operation.operands[0]).ndim - 1 if operation.axes else None
            return operation.axes in ((), (last,)) and not operation.draws
        if not isinstance(operation, Moved) or not shares_memory(node, operation):
            return False
        source = meta(operation.source)
        return all_same(own.shape, source.shape) and own.is_row_major and source.is_row_major

    return {n: op for n, op in light.items() if not meta(n).requires_grad and is_step(n, op)}


def _prologue(layers: Sequence[Node], steps: Light) -> Light:
    """Gives the steps that nothing needs but the layers' input."""
    readers, pending = {*layers}, {layers[0].all_input_nodes[0]}
    while pending and len(readers) < _MOST_STEPS:
        pending.remove(node := max(pending))
        if node in steps and readers.issuperset(node.users) and no_barrier_between(node, layers[0]):
            readers.add(node)
            pending.update(sources(steps[node]))
    return {node: steps[node] for node in sorted(readers) if node in steps}


def _epilogues(
    layers: Sequence[Node], steps: Light, certain: Collection[Node]
) -> Iterator[set[Node]]:
    """Divides the layers and the steps after them into sets, each of which is read only through
    its last node. Those steps' other operands must exist before the first layer runs."""
    cones = {layer: {layer} for layer in layers}
    pending = {user for layer in layers for user in layer.users}
    while pending and len(cones) < _MOST_STEPS:
        pending.remove(node := min(pending))
        if node not in steps or getattr(steps[node], "axes", None):
            continue
        inner = [each for each in sources(steps[node]) if each >= layers[0]]
        fits = all(each in cones and meta(each).shape == meta(node).shape for each in inner)
        if inner and fits and no_barrier_between(layers[0], node):
            cones[node] = {node}.union(*map(cones.__getitem__, inner))
            pending.update(node.users)
    taken: set[Node] = set()
    for node in sorted(cones, reverse=True):
        cone = cones[node]
        is_closed = all(cone.issuperset(each.users) for each in cone - {node})
        is_dense = node in layers or (node in certain and meta(node).is_row_major)
        if is_closed and is_dense and taken.isdisjoint(cone):
            taken |= cone
            yield cone


class _Lowering:
    """Builds the formula of one call, and its description."""

    def __init__(self) -> None:
        self.arrays: dict[Node, formula.Node] = {}
        self.words: list[str] = []

    def array(self, node: Any) -> formula.Node:
        if node not in self.arrays:
            text.check_limit(len(self.arrays) + 1, text.MOST_ARRAYS - MOST_PRODUCTS, "arrays")
            self.arrays[node] = formula.array(text.ARRAYS[len(self.arrays)])
        return self.arrays[node]

    def value(self, root: Node, cone: Light, known: Mapping[Node, formula.Node]) -> formula.Node:
        if not cone:
            return known.get(root) or self.array(root)
        (piece,) = pieces = pieces_of(root, cone, lambda node: node.users)
        self.words += describe_region(cone, pieces).split(" + ")
        loads = {load: known.get(n) or self.array(n) for load, (n, _) in piece.loads.items()}
        return formula.substituted({"": piece.result}, loads)[""]

    def product(self, layer: Node, h: formula.Node) -> formula.Node:
        """The product is rounded as torch's is, so that ties among logits stay ties."""
        dtype, (weight, *bias) = meta(layer).dtype, (n for n in layer.args[1:] if n is not None)
        h = (
            h
            if h.op == "array" or (h.op, h.detail) == ("round", dtype)
            else formula.rounded(h, dtype)
        )
        product = formula.apply("linear", h, self.array(weight), detail=dtype)
        self.words.append("linear")
        return formula.rounded(product + self.array(*bias) if bias else product, dtype)


def _fuse(layers: Sequence[Node], steps: dict[Node, Operation], certain: Collection[Node]) -> None:
    before, after = _prologue(layers, steps), sorted(_epilogues(layers, steps, certain), key=max)
    lowering, results = _Lowering(), []
    try:
        h = lowering.value(layers[0].all_input_nodes[0], before, {})
        products = {layer: lowering.product(layer, h) for layer in layers}
        for cone in after:
            own = {node: steps[node] for node in sorted(cone) if node in steps}
            results.append((lowering.value(max(cone), own, products), meta(max(cone)).dtype))
        text.parse(program := text.write(results))
    except (MustStore, OverBudget, ValueError):  # It is past one of a formula's limits.
        return
    call = insert(layers[0], None, linear_layers, program, *lowering.arrays)
    call.meta[_DESCRIPTION] = " + ".join(dict.fromkeys(w for w in lowering.words if w != "copy"))
    for place, end in enumerate(map(max, after)):
        end.op, end.target, end.args, end.kwargs = "call_function", getitem, (call, place), {}
        steps.pop(end, None)
    absorbed = {*before, *(node for cone in after for node in cone - {max(cone)})}
    for node in sorted(absorbed, reverse=True):
        node.graph.erase_node(node)


def fuse_few_rows(graph: Graph) -> None:
    pending = [*filter(_is_suited, graph.nodes)] if private.PRESENT else []
    if not pending:
        return
    light = light_nodes(graph)
    steps, certain = _steps(light), certain_layouts(graph, light)
    while pending:
        first = pending[0]
        alike = (n for n in pending if n.args[0] is first.args[0] and no_barrier_between(first, n))
        layers = [*alike][:MOST_PRODUCTS]
        pending = [node for node in pending if node not in layers]
        if is_large_count(sum(meta(layer.args[1]).size for layer in layers)):
            _fuse(layers, steps, certain)


def fused_layers(graph: Graph) -> list[str]:
    """Describes each of the graph's calls of our kernel."""
    return [
        n.meta[_DESCRIPTION] for n in graph.find_nodes(op="call_function", target=linear_layers)
    ]
