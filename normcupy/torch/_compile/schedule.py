"""Writes the new graph.

A light node is put off until something else needs its tensor. It then runs as one region with all
the light nodes behind it, which also stores those of them that later nodes need.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from normcupy._layout import Shape, dense_strides
from normcupy.torch._compile import fusion, policy
from normcupy.torch._compile.arithmetic import Arithmetic
from normcupy.torch._compile.calls import has_effects, name_of
from normcupy.torch._compile.fusion import Unsuited
from normcupy.torch._compile.hazards import Hazards
from normcupy.torch._compile.indexing import axes_of
from normcupy.torch._compile.lowering import MustStore, Piece, pairing_in, pieces_of
from normcupy.torch._compile.movement import SPLITS
from normcupy.torch._compile.operations import Operation, operation_of, shares_memory, sources
from normcupy.torch._compile.region import Region
from normcupy.torch._compile.sizes import hint
from normcupy.torch._compile.spelling import CONVOLUTIONS, symbols_of
from normcupy.torch._compile.tensors import Tensor, channels_last, described, holds, tensor

# Of one region. More would spill registers.
_MOST_NODES, _MOST_INPUTS, _MOST_SUMS, _MOST_RESULTS = 80, 10, 4, 4
_ANY_LAYOUT = ("linear", "fused_group_norm", *CONVOLUTIONS)


def in_order(x: torch.Tensor, order: Shape) -> torch.Tensor:
    """With its axes in this order in memory."""
    return x.permute(order).contiguous().permute([*map(order.index, sorted(order))])


def holding_sizes(like: torch.Tensor, *sizes: Any) -> torch.Tensor:
    return like.new_empty_strided(sizes, [0] * len(sizes), dtype=torch.float32)


class _Value(NamedTuple):
    """A tensor of the new graph."""

    take: Callable[[], Node]  # for one more reader
    layout: Tensor | None = None  # its expected one, unless it surely has the model's strides


def _in_layout(own: Tensor, order: Shape) -> Tensor:
    return own._replace(strides=dense_strides(own.shape, order))


class Schedule:
    def __init__(self, graph: Graph, is_worthwhile: policy.Policy) -> None:
        self.graph = Graph()
        self.regions: dict[Node, Region] = {}  # by the node that calls each
        self.fused: list[str] = []
        self._is_worthwhile, self._hazards = is_worthwhile, Hazards(graph)
        self.left = self._hazards.left
        self._place = {node: place for place, node in enumerate(graph.nodes)}
        self._light = {
            node: operation
            for node in graph.nodes
            if (operation := operation_of(node)) and self._hazards.can_wait(node, operation)
        }
        self._splits = {
            node
            for node in graph.nodes
            if name_of(node) in SPLITS and node.users and all(n in self._light for n in node.users)
        }
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for node in (node for node in graph.nodes if node not in self._splits):
            read = sources(self._light[node]) if node in self._light else node.all_input_nodes
            for source in dict.fromkeys(read):
                self._readers[source].append(node)
        self._values: dict[Node, _Value] = {}
        self._restored: dict[Node, Node] = {}
        self._passed: dict[Node, _Value] = {}
        self._symbols = symbols_of(graph)
        self._sizes: dict[Any, Node] = {}
        self._waiting: list[Node] = []
        self._now = 0
        for self._now, node in enumerate(graph.nodes):
            self._visit(node)

    def _visit(self, node: Node) -> None:
        if node in self._light:
            self._waiting.append(node)
            if self._is_too_large(node):
                for source in sources(self._light[node]):
                    self._make(source, exact=False)
            if self._hazards.is_written(node):
                self._pin(node)
        elif node not in self._splits:
            if has_effects(node):
                for each in reversed(self._waiting):
                    if each not in self._values and self._is_needed(each, ()):
                        self._make(each, exact=not self._is_hidden(each))
                self._waiting.clear()
            self._run_in_torch(node, exact=name_of(node) not in _ANY_LAYOUT)
            if self._hazards.is_written(node):
                self._pin(node)

    def _pin(self, node: Node) -> None:
        """What is updated in place must be one tensor for all its readers."""
        new = self._get(node, exact=True)
        self._values[node] = _Value(lambda: new)

    def _cone(self, root: Node, stops: Collection[Node] = ()) -> dict[Node, Operation]:
        """The light nodes behind the root that have not run, in the graph's order."""
        found, pending = set(), [root]
        while pending:
            node = pending.pop()
            if node in self._light and not (node in found or node in self._values or node in stops):
                found.add(node)
                pending += sources(self._light[node])
        return {node: self._light[node] for node in sorted(found, key=self._place.__getitem__)}

    @staticmethod
    def _inputs(cone: policy.Light) -> list[Node]:
        return [*dict.fromkeys(s for op in cone.values() for s in sources(op) if s not in cone)]

    def _is_too_large(self, node: Node) -> bool:
        cone = self._cone(node)
        sums = sum(bool(getattr(operation, "axes", ())) for operation in cone.values())
        return (
            len(cone) > _MOST_NODES or len(self._inputs(cone)) > _MOST_INPUTS or sums > _MOST_SUMS
        )

    def _later_readers(self, node: Node, cone: Collection[Node]) -> list[Node]:
        """Those outside the cone that have yet to read it."""
        return [
            reader
            for reader in self._readers[node]
            if reader not in cone and reader not in self._values and self._will_run(reader, cone)
        ]

    def _will_run(self, node: Node, cone: Collection[Node]) -> bool:
        return self._place[node] >= self._now or self._is_needed(node, cone)

    def _is_needed(self, node: Node, cone: Collection[Node]) -> bool:
        pending, seen = [node], {node}
        while pending:
            for reader in self._readers[pending.pop()]:
                if reader not in cone and reader not in self._values and reader not in seen:
                    if self._place[reader] >= self._now:
                        return True
                    seen.add(reader)
                    pending.append(reader)
        return False

    def _is_view(self, node: Node) -> bool:
        return node in self._light and shares_memory(node, self._light[node])

    def _is_hidden(self, node: Node) -> bool:
        """Whether no reader needs it to have the model's strides."""
        return not self._hazards.is_written(node) and all(
            self._is_hidden(reader)
            if self._is_view(reader)
            else reader in self._light or name_of(reader) in _ANY_LAYOUT
            for reader in self._readers[node]
        )

    def _layout(self, node: Node) -> Tensor:
        value = self._values.get(node)
        return value.layout if value and value.layout else tensor(node)

    def _get(self, node: Node, exact: bool) -> Node:
        """If `exact`, with the strides that the model gives it."""
        self._make(node, exact)
        value = self._values[node]
        if not exact or not value.layout:
            return value.take()
        if node not in self._restored:
            self._restored[node] = (
                self._copy(node, exact=True)
                if node in self._splits or self._is_view(node)
                else self.graph.call_function(in_order, (value.take(), tensor(node).order))
            )
        return self._restored[node]

    def _make(self, node: Node, exact: bool) -> None:
        while node not in self._values:
            if node in self._splits or self._is_view(node):
                return self._run_in_torch(node, exact)
            try:
                self._fuse(node, exact)
            except MustStore as error:
                if error.node is node:
                    return self._run_in_torch(node, exact)
                self._make(error.node, exact=False)
            except Unsuited as error:
                self.left += [f"{name_of(node)}: {reason}" for reason in error.args]
                return self._run_in_torch(node, exact)

    def _copy(self, node: Node, exact: bool) -> Node:
        for source in reversed(node.all_input_nodes):
            self._make(source, exact)

        def get(source: Node) -> Node:
            is_free = not exact and (
                node in self._light or node in self._splits or source is node.args[0]
            )
            if (
                is_free
                and source in self._passed
                and node in self._light
                and not self._is_view(node)
            ):
                return self._passed[source].take()
            return self._get(source, exact=not is_free)

        new = self.graph.node_copy(node, get)
        if hasattr(node, "_dynamo_source"):
            new._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]
        return new

    def _run_in_torch(self, node: Node, exact: bool) -> None:
        computes = node in self._light and not self._is_view(node)
        new = self._copy(node, exact and not computes)
        given = node.all_input_nodes
        loose = [] if exact and not computes else [n for n in given if self._values[n].layout]
        layout = None
        if name_of(node) == "fused_group_norm":
            layout = _in_layout(tensor(node), self._layout(given[0]).order)
        elif loose and name_of(node) != "linear":
            layout = described(node) or self._values[loose[0]].layout
            if layout and name_of(node) in CONVOLUTIONS and self._layout(loose[0]).is_channels_last:
                layout = _in_layout(layout, channels_last(layout.ndim))
            if name_of(node) in ("view", "view_as"):  # its source's strides may not allow a view
                new.target = str(new.target).replace("view", "reshape")
            elif name_of(node) == "contiguous" and self._is_view(node):
                new, layout = self._without(new), self._values[loose[0]].layout
        if name_of(node) == "dropout" and node in self._light:
            new = self._without(new)
        self._values[node] = _Value(lambda: new, layout)

    def _without(self, new: Node) -> Any:
        source = new.args[0]
        self.graph.erase_node(new)
        return source

    def _fuse(self, root: Node, exact: bool) -> None:
        cone = self._cone(root)
        pieces = pieces_of(root, cone, self._readers.__getitem__)
        cone = {node: op for node, op in cone.items() if any(node in p.values for p in pieces)}
        inputs = [*dict.fromkeys(node for p in pieces for node, _ in p.loads.values())]
        is_loose = any(self._values[node].layout for node in inputs)
        if not inputs or not self._is_worthwhile(root, cone, pieces, is_loose):
            raise Unsuited
        stored = self._worth_storing(root, cone, pieces)
        passed = self._worth_passing(root, cone, pieces, inputs)[: _MOST_RESULTS - len(stored)]
        results = [*stored, *passed]
        layouts = [self._chosen_layout(node, pieces) for node in stored]

        places, kernels = {node: place for place, node in enumerate(inputs)}, []
        for piece in pieces:
            _, row = axes = fusion.leading_and_row(piece, layouts[0], self._layout)
            more: list[Any] = [stored[1:]]
            if piece.pair is not None:
                more.append(pairing_in([piece.extents[a] for a in row], row.index(piece.pair)))
            final = Piece(root, piece.box, cone, self._readers.__getitem__, *more)
            kernels.append(fusion.kernel_of(final, axes, places, results, self._layout))
        region = Region(
            [*map(self._layout, inputs)],
            [*layouts, *map(self._layout, passed)],
            {results.index(node): places[node] for node in passed},
            kernels,
        )
        if not {*region.symbols} <= {*self._symbols}:
            raise Unsuited("its sizes do not follow from those of the graph's inputs")
        self._call(region, inputs, results)
        self.fused.append(policy.description(cone, pieces))

    def _call(self, region: Region, inputs: list[Node], results: list[Node]) -> None:
        arguments = [self._passed.get(node, self._values[node]).take() for node in inputs]
        if region.symbols:
            key = region.symbols, region.results[0].device
            if key not in self._sizes:
                sizes = [self._get(self._symbols[each], True) for each in region.symbols]
                self._sizes[key] = self.graph.call_function(holding_sizes, (arguments[0], *sizes))
            arguments.append(self._sizes[key])
        call = self.graph.call_function(print, tuple(arguments), name="fused")
        self.regions[call] = region
        outputs: dict[int, Node] = {}

        def taker(result: int) -> Callable[[], Node]:
            def take() -> Node:
                output = region.output_for(result)
                if output not in outputs:
                    with self.graph.inserting_after(call):
                        outputs[output] = self.graph.call_function(operator.getitem, (call, output))
                return outputs[output]

            return take

        for place, (node, layout) in enumerate(zip(results, region.results, strict=True)):
            if place in region.passed:
                self._passed[node] = _Value(taker(place))
            else:
                is_own = layout.order == tensor(node).order
                self._values[node] = _Value(taker(place), None if is_own else layout)

    def _worth_storing(self, root: Node, cone: policy.Light, pieces: list[Piece]) -> list[Node]:
        """The root, and what later nodes would otherwise compute again at a greater cost."""
        stored = [root]
        for node in cone:
            readers = self._later_readers(node, cone) if node is not root else []
            while readers and node in cone and self._keeps_values(node):
                (node,) = sources(cone[node])
            if not readers or node not in cone or node in stored:
                continue
            own = self._cone(node, stored[1:])
            read = sum(hint(tensor(each).size) for each in self._inputs(own))
            is_cheap = read < 1.5 * hint(tensor(node).size) and not any(
                getattr(operation, "axes", ()) for operation in own.values()
            )
            if (
                not (is_cheap and all(map(self._only_feeds_kernels, readers)))
                and tensor(node).requires_grad == tensor(root).requires_grad
                and fusion.can_store(pieces, node)
            ):
                stored.append(node)
        return stored[:_MOST_RESULTS]

    def _only_feeds_kernels(self, node: Node) -> bool:
        if self._is_view(node):
            return all(map(self._only_feeds_kernels, self._readers[node]))
        return node in self._light

    def _keeps_values(self, node: Node) -> bool:
        operation = self._light[node]
        widens = isinstance(operation, Arithmetic) and operation.is_copy
        return self._is_view(node) or (
            widens and not holds(tensor(sources(operation)[0]), tensor(node))
            and holds(tensor(node), tensor(sources(operation)[0]))
        )  # fmt: skip

    def _worth_passing(
        self, root: Node, cone: policy.Light, pieces: list[Piece], inputs: Iterable[Node]
    ) -> list[Node]:
        """The inputs that a later region reads too."""
        return [
            node
            for node in inputs
            if tensor(root).requires_grad
            and tensor(node).requires_grad
            and not self._hazards.is_written(node)
            and any(
                reader in self._light and (reader in cone or not self._is_view(reader))
                and reader is not root
                and (self._is_needed(reader, cone) if reader in cone else reader not in self._values
                     and self._will_run(reader, cone))
                for reader in self._readers[node]
            )
            and fusion.can_store(pieces, node)
        ]  # fmt: skip

    def _chosen_layout(self, node: Node, pieces: list[Piece]) -> Tensor:
        """An image that only kernels and convolutions read is channels-last if its source is."""
        own = tensor(node)
        if own.ndim not in (4, 5) or not self._is_hidden(node):
            return own
        weights = [r.args[1] for r in self._readers[node] if name_of(r) in CONVOLUTIONS]
        is_wanted = any(described(each) and tensor(each).is_channels_last for each in weights)
        for piece in (each for each in pieces if each.loads):
            for index, _ in piece.values.get(node, {}).values():
                for source, at in piece.loads.values():
                    strides = fusion.strides_in(piece, at, self._layout(source))
                    is_whole = len(axes_of(at)) > 2
                    is_wanted |= is_whole and any(strides[a] == 1 for a in axes_of(index[1:2]))
        changed = _in_layout(own, channels_last(own.ndim))
        return (
            changed if is_wanted and changed.is_channels_last and not own.is_channels_last else own
        )
