"""Turns a light node, and the light nodes behind it, into formulas over boxes."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch.fx import Node

from normcupy._base.layout import dense_strides
from normcupy._formula import graph, text
from normcupy._formula.graph import Pairing, Varies, partner
from normcupy._formula.primitives import MOST_COUNTERS
from normcupy.torch._rewrite.fusion import pairs
from normcupy.torch._rewrite.graph.sizes import Size, all_same, is_static, same, simplified
from normcupy.torch._rewrite.graph.tensors import meta
from normcupy.torch._rewrite.ops.arithmetic import Arithmetic
from normcupy.torch._rewrite.ops.indexing import (
    Box,
    Coordinate,
    Cut,
    Index,
    NotLinear,
    Split,
    axes_of,
    divided,
    hashable,
    located,
    strided,
    within,
)
from normcupy.torch._rewrite.ops.movement import ComplexProduct, Joined, Moved, Padded
from normcupy.torch._rewrite.ops.operations import Operation, sources

_MOST_BOXES, _MOST_AXES = 12, 10
_MOST_VISITS = 300  # Slices of slices can reach one node at exponentially many indices.
_ANY_PAIRING = Pairing(1, 2, 2)  # a placeholder until the box's axes are in order


class MustStore(Exception):
    """This node's tensor has to exist before the kernel can read it."""

    def __init__(self, node: Node) -> None:
        self.node = node


class OverBudget(Exception):
    """The region is too large for one formula, and must be cut somewhere."""


class Piece:
    """One box's formula. `light` has the nodes that it computes, and it loads all others."""

    def __init__(
        self,
        root: Node,
        box: Box,
        light: Mapping[Node, Operation],
        readers: Callable[[Node], Collection[Node]],
        stored: Collection[Node] = (),
        pairing: Pairing = _ANY_PAIRING,
    ) -> None:
        self.box, self.extents = box, box.extents
        self.row: set[int] = set()  # the axes that it reduces
        self.pair: int | None = None  # the axis along which elements read each other
        self.loads: dict[graph.Node, tuple[Node, Index]] = {}
        self.counters: dict[str, Index] = {}  # each dropout's row-major index, as one coordinate
        self.values: dict[Node, dict[Index, tuple[Index, graph.Node]]] = {}
        self._light, self._readers, self._stored, self._pairing = light, readers, stored, pairing
        self._path: list[Node] = []
        self._known: dict[Any, graph.Node] = {}
        self.result = self._value(root, box.at, None)

    def _value(self, node: Node, index: Index, side: int | None) -> graph.Node:
        """Gives the formula of a node's element at this index. With a `side`, the index lacks the
        pair's axis, and only that side's value matters.

        Where the node broadcasts, the index still has its reader's axes, which a sum needs.
        """
        key = node, hashable(index), side
        if key not in self._known:
            if len(self._known) > _MOST_VISITS or len(self.loads) > text.MOST_ARRAYS:
                raise OverBudget
            self._path.append(node)
            own, operation = within(index, meta(node).shape), self._light.get(node)
            try:
                if isinstance(operation, Arithmetic):
                    value = self._computed(node, operation, index, side)
                else:
                    value = self._moved(node, operation, own, side)
            except NotLinear:
                raise MustStore(node) from None
            if node in self._stored and operation and value.op != "round":
                value = graph.rounded(value, meta(node).dtype)  # as later kernels will read it
            self.values.setdefault(node, {})[hashable(own)] = own, value
            self._known[key] = value
            self._path.pop()
        return self._known[key]

    def _operand(self, operand: Any, index: Index, side: int | None) -> graph.Node:
        if not isinstance(operand, Node):
            return graph.constant(operand)
        return self._value(operand, index[len(index) - meta(operand).ndim :], side)

    def _computed(
        self, node: Node, operation: Arithmetic, index: Index, side: int | None
    ) -> graph.Node:
        if operation.axes:
            self._reduce(operation, index)
        values = [self._operand(each, index, side) for each in operation.operands]
        for operand, value in zip(operation.operands, values, strict=True):
            if isinstance(operand, Node) and value.varies == Varies.NEVER and not operation.is_copy:
                raise MustStore(operand)  # The operand is padding here.
        if operation.axes and not self.row <= self._axes_read(values[0]):
            raise MustStore(operation.operands[0])  # A formula's sum would miss the repeats.
        if operation.draws:
            values.append(self._counter(node, index, values[0]))
        return operation.compute(*values)

    def _counter(self, node: Node, index: Index, like: graph.Node) -> graph.Node:
        """Numbers a dropout's elements in its own tensor, so that every box finds one mask."""
        shape = meta(node).shape
        index = within(index, shape)
        if axes_of(index) != axes_of(self.box.at):
            raise MustStore(node)  # The kernel would draw each element many times.
        if len(self.counters) == MOST_COUNTERS:
            raise OverBudget
        offset, steps = strided(index, dense_strides(shape), len(self.extents))
        terms = tuple((axis, simplified(steps[axis])) for axis in sorted(axes_of(index)))
        name = f"counter{len(self.counters)}"
        self.counters[name] = (Coordinate(simplified(offset), terms),)
        return graph.apply("counter", like, detail=name)

    def _axes_read(self, value: graph.Node) -> set[int]:
        """Gives the box's axes along which a value varies."""
        sums = {step for step in graph.in_order([value]) if step.varies != Varies.BY_ELEMENT}
        loads = (step for step in graph.in_order([value], sums) if step in self.loads)
        return axes_of(each for load in loads for each in self.loads[load][1])

    def _reduce(self, operation: Arithmetic, index: Index) -> None:
        shape = meta(operation.operands[0]).shape
        row = axes_of(index[axis] for axis in operation.axes)
        if (
            not row
            or not all(index[axis].spans(shape[axis], self.extents) for axis in operation.axes)
            or axes_of(within(index, shape)) != axes_of(self.box.at)
            or self.row not in (set(), row)
            or self.pair not in (None, *row)
        ):
            raise MustStore(self._end_of_norm(shape))
        self.row = row

    def _end_of_norm(self, shape: Sequence[Size]) -> Node:
        """Gives the node to store when the current sum needs a kernel of its own. That kernel also
        takes the elementwise steps that finish the norm."""
        *before, node = path = self._path
        for reader in reversed(before):
            operation = self._light[reader]
            if not isinstance(operation, Arithmetic):
                break
            is_whole = all_same(meta(node).shape, shape)
            goes_on = len(self._readers(node)) == 1 and all_same(meta(reader).shape, shape)
            widens = operation.is_copy and meta(reader).dtype == "float32"
            if is_whole and (not goes_on or operation.axes or widens):
                break
            node = reader
        return path[-1] if node is path[0] else node

    def _moved(
        self, node: Node, operation: Operation | None, index: Index, side: int | None
    ) -> graph.Node:
        if isinstance(operation, Moved):
            return self._through(node, operation, index, side)
        lacking = axes_of(self.box.at) - axes_of(index) - {self.pair}
        if isinstance(operation, Joined | Padded) and lacking:
            raise MustStore(node)  # Its seams would cut a much larger box into slivers.
        if isinstance(operation, Joined):
            return self._joined(node, operation, index, side)
        if isinstance(operation, Padded):
            return self._padded(node, operation, index, side)
        if isinstance(operation, ComplexProduct):
            self._take_pair(index[-1], 1)
            a, b = (self._operand(each, index, None) for each in operation.sources)
            return pairs.complex_product(a, b, self._pairing)
        load = graph.array((id(node), hashable(index)))
        self.loads[load] = node, index
        return load

    def _through(self, node: Node, moved: Moved, index: Index, side: int | None) -> graph.Node:
        source = [*moved.locate(index, self.extents)]
        if side is not None and moved.half and self.pair is not None:
            axis, distance, taken = moved.half
            offset, terms = source[axis].scaled(1, -taken * distance)
            own = ((self.pair, distance),)
            source[axis] = Coordinate(offset, terms + own if same(distance, 1) else own + terms)
            value = self._value(moved.source, tuple(source), None)
            return value if taken == side else partner(value, self._pairing)
        others = (reader for reader in self._readers(moved.source) if reader not in self._light)
        if moved.selects and meta(node).requires_grad and any(others):
            raise MustStore(node)  # torch joins the slices' gradients in one pass.
        return self._value(moved.source, tuple(source), side)

    def _locate(self, coordinate: Coordinate, lengths: Sequence[Size]) -> tuple[int, Coordinate]:
        try:
            return located(coordinate, lengths, self.extents)
        except Cut as cut:
            if cut.axis in (*self.row, self.pair):
                raise NotLinear from None
            raise

    def _joined(self, node: Node, joined: Joined, index: Index, side: int | None) -> graph.Node:
        axis = joined.axis
        lengths = [1 if joined.stacks else meta(each).shape[axis] for each in joined.sources]

        def part(place: int, at: Coordinate, side: int | None) -> graph.Node:
            own = (*index[:axis], *(() if joined.stacks else (at,)), *index[axis + 1 :])
            return self._value(joined.sources[place], own, side)

        is_whole = index[axis].spans(meta(node).shape[axis], self.extents)
        if side is None and is_whole and self._rotates(node, joined, lengths):
            inner = self._take_pair(index[axis], lengths[0])
            return pairs.merged(part(0, inner, 0), part(1, inner, 1), self._pairing)
        return part(*self._locate(index[axis], lengths), side)

    def _rotates(self, node: Node, joined: Joined, lengths: Sequence[Size]) -> bool:
        """Whether a join swaps a tensor's halves as RoPE does: its first part reads the second
        half, and its second part reads the first."""
        if len(lengths) != 2 or not same(*lengths) or not is_static(lengths[0]):
            return False
        halves = [self._halves(each, set()) for each in joined.sources]
        crosses = any((source, 1) in halves[0] for source, taken in halves[1] if taken == 0)
        return crosses and joined.axis >= meta(node).ndim - 1 - joined.stacks

    def _halves(self, node: Node, seen: set[Node]) -> set[tuple[Node, int]]:
        operation = self._light.get(node)
        if isinstance(operation, Moved) and operation.half:
            return {(operation.source, operation.half.side)}
        if not isinstance(operation, Arithmetic | Moved) or node in seen:
            return set()
        seen.add(node)
        return set().union(*(self._halves(each, seen) for each in sources(operation)))

    def _take_pair(self, coordinate: Coordinate, distance: Size) -> Coordinate:
        """Finds the axis that tells a coordinate's halves apart, and gives the place in a half."""
        half, inner = divided(coordinate, distance, self.extents)
        axis = half.terms[0][0] if len(half.terms) == 1 else None
        if axis is None or self.pair not in (None, axis) or (self.row and axis not in self.row):
            raise NotLinear
        self.pair = axis
        return inner

    def _padded(self, node: Node, padded: Padded, index: Index, side: int | None) -> graph.Node:
        own = []
        shapes = zip(meta(node).shape, meta(padded.source).shape, padded.before, strict=True)
        for coordinate, (whole, length, before) in zip(index, shapes, strict=True):
            lengths = {0: before, 1: length, 2: whole - before - length}
            parts = [part for part, n in lengths.items() if not same(n, 0)]
            place, inside = self._locate(coordinate, [lengths[part] for part in parts])
            if parts[place] != 1:
                return graph.constant(0)
            own.append(inside)
        return self._value(padded.source, tuple(own), side)


def pieces_of(
    root: Node, light: Mapping[Node, Operation], readers: Callable[[Node], Collection[Node]]
) -> list[Piece]:
    """Gives pieces whose boxes cover the root's tensor once, or raises `MustStore`."""
    boxes, pieces = [Box.over(meta(root).shape)], list[Piece]()
    while boxes:
        box = boxes.pop(0)
        if len(boxes) + len(pieces) >= _MOST_BOXES or len(box.extents) > _MOST_AXES:
            raise MustStore(root)
        try:
            pieces.append(Piece(root, box, light, readers))
        except Split as split:
            boxes.insert(0, box.split(split.axis, split.inner))
        except Cut as cut:
            boxes[:0] = box.cut(cut.axis, cut.at)
    return pieces


def pairing_in(extents: Sequence[int], pair: int) -> Pairing:
    """Gives the pairing of a row with these extents, whose axis `pair` tells partners apart. The
    period is the width that is rotated. It spans that axis and those inside it, and if partners are
    adjacent, the next axis out as well."""
    distance = math.prod(extents[pair + 1 :])
    period = 2 * distance * (extents[pair - 1] if distance == 1 and pair else 1)
    return Pairing(distance, period, period)
