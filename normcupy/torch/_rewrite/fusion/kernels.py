"""Gives a group of pieces their final form: which axes make a row, and what each kernel stores."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from normcupy._base.dtypes import ITEMSIZE
from normcupy._formula import graph, text
from normcupy._formula.graph import Varies
from normcupy.kernels.rows._transposing import SHORTEST_ROW
from normcupy.torch._rewrite.fusion.lowering import OverBudget, Piece
from normcupy.torch._rewrite.graph.sizes import Size, hint, is_static
from normcupy.torch._rewrite.graph.tensors import TensorMeta, meta
from normcupy.torch._rewrite.ops.indexing import Coordinate, Index, axes_of, cover_once, strided
from normcupy.torch._rewrite.runtime.region_op import Access

Layouts = Callable[[Node], TensorMeta]  # gives a node's metadata, with its expected strides

_SHORT_ROW = 32  # A shorter row is worth joining even with axes whose strides do not merge.
_LONG_ROW = 512


class Unsuited(Exception):
    """Says why our kernels should not run something."""


class Kernel(NamedTuple):
    formula: str  # If it is empty, the kernel writes zeros.
    extents: tuple[Size, ...]
    leading: int
    loads: tuple[Access, ...]  # in the order of the formula's arrays
    stores: tuple[Access, ...]  # in the order of the formula's results
    counters: tuple[Access, ...] = ()  # by name


def strides_in(piece: Piece, index: Index, layout: TensorMeta) -> list[int]:
    return [*map(hint, strided(index, layout.strides, len(piece.extents))[1])]


def largest_load(piece: Piece, layouts: Layouts) -> graph.Node:
    """Gives the load with the most elements. In a tie it prefers one with a stride of 1, and then
    the narrowest dtype, which gives the longest vectors."""

    def rank(load: graph.Node) -> tuple[int, bool, int]:
        node, index = piece.loads[load]
        size = math.prod(hint(piece.extents[axis]) for axis in axes_of(index))
        return size, 1 in strides_in(piece, index, layouts(node)), -ITEMSIZE[meta(node).dtype]

    return max(piece.loads, key=rank)


def transposed_axis(piece: Piece, result: TensorMeta, layouts: Layouts) -> int | None:
    """Gives the axis along which a full-size load has stride 1, if the result has another such axis
    and our kernels can transpose the two in tiles."""
    own = strides_in(piece, piece.box.at, result)
    if piece.row or piece.pair is not None or result.requires_grad or 1 not in own:
        return None
    for node, index in piece.loads.values():
        strides = strides_in(piece, index, layouts(node))
        if axes_of(index) == axes_of(piece.box.at) and 1 in strides:
            axis, length = strides.index(1), piece.extents[strides.index(1)]
            fits = is_static(length) and length % SHORTEST_ROW == 0
            if fits and own[axis] != 1 and hint(piece.extents[own.index(1)]) >= SHORTEST_ROW:
                return axis
    return None


def leading_and_row(
    piece: Piece, result: TensorMeta, layouts: Layouts
) -> tuple[list[int], list[int]]:
    """Splits the box's axes into leading axes and a row's, each in the result's memory order."""
    own = strides_in(piece, piece.box.at, result)
    axes = sorted(axes_of(piece.box.at), key=lambda axis: -own[axis])
    if not axes:
        raise Unsuited
    across = transposed_axis(piece, result, layouts)
    row = [axis for axis in axes if axis in piece.row or axis == across]
    if not row:
        accesses = [own, *(strides_in(piece, i, layouts(n)) for n, i in piece.loads.values())]
        row = axes[axes.index(axes[-1] if piece.pair is None else piece.pair) :]
        for axis in reversed(axes[: -len(row)]):
            width, inner = math.prod(hint(piece.extents[a]) for a in row), row[0]
            merges = all(s[axis] == s[inner] * hint(piece.extents[inner]) for s in accesses)
            is_worthwhile = width < (_LONG_ROW if merges and piece.pair is None else _SHORT_ROW)
            if not is_static(piece.extents[axis]) or not is_worthwhile:
                break
            row.insert(0, axis)
    if piece.loads and not all(is_static(piece.extents[axis]) for axis in row):
        raise Unsuited("its rows change their length, and each length would compile a kernel")
    return [axis for axis in axes if axis not in row], row


def can_store(pieces: Sequence[Piece], node: Node) -> bool:
    """Whether the pieces compute each of the node's elements exactly once."""
    visits = []
    for piece in pieces:
        for index, value in piece.values.get(node, {}).values():
            if axes_of(index) != axes_of(piece.box.at) or value.varies != Varies.BY_ELEMENT:
                return False
            visits.append((index, piece.extents))
        if len(piece.values.get(node, ())) > 1:
            return False
    return cover_once(visits, meta(node).size)


def kernel_of(
    piece: Piece,
    axes: tuple[list[int], list[int]],
    inputs: Mapping[Node, int],
    results: Sequence[Node],
    layouts: Layouts,
) -> Kernel:
    order = [*axes[0], *axes[1]]

    def access(array: int | str, index: Index) -> Access:
        renumbered = (
            Coordinate(offset, tuple((order.index(axis), step) for axis, step in terms))
            for offset, terms in index
        )
        return Access(array, tuple(renumbered))

    extents = tuple(piece.extents[axis] for axis in order)
    if piece.result.varies == Varies.NEVER:
        return Kernel("", extents, len(axes[0]), (), (access(0, piece.box.at),))
    stored = [
        (place, *visit)
        for place, node in enumerate(results)
        for visit in piece.values.get(node, {}).values()
    ]
    values = {str(place): value for place, _, value in stored}
    first = largest_load(piece, layouts)
    loads = sorted(graph.leaves(values.values(), "array"), key=lambda load: load is not first)
    if len(loads) > len(text.ARRAYS):
        raise OverBudget
    names = dict(zip(loads, map(graph.array, text.ARRAYS), strict=False))
    dtypes = [meta(results[place]).dtype for place, _, _ in stored]
    try:
        formula = text.write([*zip(graph.substituted(values, names).values(), dtypes, strict=True)])
        text.parse(formula)
    except ValueError as error:  # It is past one of a formula's limits.
        raise OverBudget from error
    accesses = (access(inputs[node], index) for node, index in map(piece.loads.__getitem__, loads))
    stores = (access(place, index) for place, index, _ in stored)
    counters = (access(n.detail, piece.counters[n.detail]) for n in text.parse(formula).counters)
    return Kernel(formula, extents, len(axes[0]), tuple(accesses), tuple(stores), tuple(counters))
