"""Makes a region of a light node and those behind it, and chooses what else that region gives."""

from collections.abc import Sequence
from itertools import chain, takewhile
from typing import Any, NamedTuple

from torch.fx import Node

from normcupy._base.dtypes import ITEMSIZE
from normcupy.torch._rewrite.fusion import kernels, policy
from normcupy.torch._rewrite.fusion.dataflow import Dataflow, inputs_of, takes_any_layout
from normcupy.torch._rewrite.fusion.description import describe_region
from normcupy.torch._rewrite.fusion.inputs import input_of
from normcupy.torch._rewrite.fusion.lowering import (
    MustStore,
    OverBudget,
    Piece,
    pairing_in,
    pieces_of,
)
from normcupy.torch._rewrite.fusion.region import Region
from normcupy.torch._rewrite.graph.calls import CONVOLUTIONS, name_of
from normcupy.torch._rewrite.graph.effects import no_barrier_between
from normcupy.torch._rewrite.graph.sizes import hint
from normcupy.torch._rewrite.graph.tensors import (
    TensorMeta,
    channels_last,
    float_meta,
    holds,
    is_large,
    meta,
)
from normcupy.torch._rewrite.ops.arithmetic import Arithmetic
from normcupy.torch._rewrite.ops.indexing import axes_of
from normcupy.torch._rewrite.ops.operations import Light, sources

# These are one region's limits. More would spill registers.
_MOST_NODES, _MOST_INPUTS, _MOST_SUMS, _MOST_RESULTS = 80, 10, 4, 4


class Group(NamedTuple):
    region: Region
    cone: Light
    inputs: list[Node]
    results: list[Node]
    description: str


def _sums(cone: Light) -> int:
    return sum(isinstance(each, Arithmetic) and bool(each.axes) for each in cone.values())


def must_run_first(flow: Dataflow, root: Node) -> Node | None:
    """Gives a node to take out of the root's region, if that is too large. It prefers a small table
    that is computed from several inputs."""
    cone = flow.cone(root)
    fits = len(cone) <= _MOST_NODES and len(inputs_of(cone)) <= _MOST_INPUTS
    if fits and _sums(cone) <= _MOST_SUMS:
        return None
    small = (n for n in reversed([*cone]) if 2 * hint(meta(n).size) <= hint(meta(root).size))
    tables = (n for n in small if len(inputs_of(own := flow.cone(n))) > 1 and not _sums(own))
    return next(chain(tables, (n for n in sources(cone[root]) if n in cone)), None)


def dropout_ahead(flow: Dataflow, node: Node) -> list[Node]:
    """Gives a later dropout of the node with the casts around it, if its key is drawn already. A
    LoRA layer has one beside its product, and the node's own kernel can store both."""
    if flow.escapes(node) or flow.aliases.is_written(node):  # All must read its one tensor.
        return []
    for first in flow.later_readers(node, ()):
        steps = [first]
        while steps[-1] in flow.light and len(readers := flow.readers[steps[-1]]) == 1:
            steps += readers
        steps = [*takewhile(lambda each: _casts_or_drops(flow, each), steps)]
        drops = [each for each in steps if name_of(each) == "keyed_dropout"]
        if len(drops) == 1 and first > flow.now and no_barrier_between(flow.now, steps[-1]):
            is_ready = flow.made.issuperset(inputs_of(flow.cone(steps[-1])))
            return steps if is_ready and not must_run_first(flow, steps[-1]) else []
    return []


def _casts_or_drops(flow: Dataflow, node: Node) -> bool:
    operation = flow.light.get(node)
    is_step = isinstance(operation, Arithmetic) and (operation.is_copy or operation.draws)
    return is_step and not flow.is_view(node)


def _keeps_values(flow: Dataflow, node: Node) -> bool:
    """Whether the node is a view, or a cast to a wider dtype."""
    operation, own = flow.light[node], meta(node)
    source = meta(sources(operation)[0])
    is_cast = isinstance(operation, Arithmetic) and operation.is_copy and own.dtype != source.dtype
    return flow.is_view(node) or (is_cast and holds(own, source))


def _only_feeds_kernels(flow: Dataflow, node: Node) -> bool:
    if flow.is_view(node):
        return all(_only_feeds_kernels(flow, each) for each in flow.readers[node])
    return node in flow.light


def _transposes(flow: Dataflow, own: Light, pieces: Sequence[Piece]) -> bool:
    """Whether these nodes read a tensor across the rows that the pieces reduce."""
    return any(
        piece.row < axes_of(index)
        and 1 not in [kernels.strides_in(piece, index, flow.layout(node))[a] for a in piece.row]
        for piece in pieces
        for node, index in piece.loads.values()
        if piece.row and node in inputs_of(own)
    )


def _bytes(node: Node) -> int:
    return hint(meta(node).size) * ITEMSIZE[meta(node).dtype]


def _saves_memory(flow: Dataflow, node: Node) -> bool:
    """Whether saving the node for the backward pass takes no more memory than saving its inputs.
    Those that an earlier region has passed on are saved already, and do not count."""
    given = inputs_of(flow.cone(node))
    return _bytes(node) <= sum(_bytes(each) for each in given if each not in flow.passed)


def _worth_storing(flow: Dataflow, root: Node, cone: Light, pieces: Sequence[Piece]) -> list[Node]:
    """Gives the nodes to store: the root, and those that later nodes would otherwise compute again
    at a greater cost."""
    stored = [root]
    for node in cone:
        readers = flow.later_readers(node, cone) if node is not root else []
        while readers and node in cone and _keeps_values(flow, node):
            (node,) = sources(cone[node])
        if not readers or node not in cone or node in stored:
            continue
        own = flow.cone(node, stored[1:])
        read = sum(hint(meta(each).size) for each in inputs_of(own))
        if meta(node).requires_grad and _transposes(flow, own, pieces):
            raise MustStore(node)  # A long backward kernel lacks the registers to transpose well.
        is_cheap = read < 1.5 * hint(meta(node).size) and not _sums(own)
        if (
            not (is_cheap and all(_only_feeds_kernels(flow, each) for each in readers))
            and meta(node).requires_grad == meta(root).requires_grad
            and kernels.can_store(pieces, node)
        ):
            if not flow.backward_also_reaches(node, root):
                raise MustStore(node)
            stored.append(node)
    return stored[:_MOST_RESULTS]


def _is_saved_elsewhere(flow: Dataflow, node: Node) -> bool:
    """Whether a heavy node reads this tensor, and so is likely to save it."""
    return any(
        _is_saved_elsewhere(flow, each) if flow.is_view(each) else each not in flow.light
        for each in flow.readers[node]
    )


def _worth_saving(flow: Dataflow, cone: Light, pieces: Sequence[Piece]) -> list[Node]:
    """Gives the norms' inputs that no later node reads, but that are much smaller than all that the
    backward pass would compute them from. Such is the sum in a block that ends with its norm."""
    norms = (n for n in cone if name_of(n) in ("layer_norm", "rms_norm") and meta(n).requires_grad)
    found = []
    for node in (sources(cone[each])[0] for each in norms):
        if node in cone and meta(node).requires_grad and not flow.later_readers(node, cone):
            given = inputs_of(flow.cone(node))
            freed = (n for n in given if n not in flow.passed and not _is_saved_elsewhere(flow, n))
            if sum(map(_bytes, freed)) >= 1.5 * _bytes(node) and kernels.can_store(pieces, node):
                found.append(node)
    return found if is_large(meta([*cone][-1])) and not flow.under_aot_autograd else []


def _is_worth_passing(flow: Dataflow, node: Node, cone: Light, stored: Sequence[Node]) -> bool:
    """Whether a later region will read this input too."""
    again = [r for r in flow.readers[node] if r in cone and r not in stored]
    later = [r for r in flow.later_readers(node, cone) if r in flow.light and not flow.is_view(r)]
    readers = [*later, *(each for each in again if flow.is_needed(each, cone))]
    has_gradient = meta(node).requires_grad and meta(stored[0]).requires_grad
    is_read = bool(readers) and all(flow.backward_also_reaches(each, stored[0]) for each in readers)
    return has_gradient and is_read and not flow.aliases.is_written(node)


def _chosen_layout(flow: Dataflow, node: Node, pieces: Sequence[Piece]) -> TensorMeta:
    """Chooses the layout of a stored result. An image that only kernels and convolutions read is
    made channels-last if its source is, or a reading convolution's weight is. Tokens that are
    normalised over their channels get those adjacent in memory."""
    own = meta(node)
    if (
        own.ndim == 3
        and not own.requires_grad
        and own.order[-1] != 2
        and flow.are_strides_unobserved(node)
    ):
        visits = ((p, index) for p in pieces for index, _ in p.values.get(node, {}).values())
        is_normed = any(piece.row and piece.row == axes_of(index[2:]) for piece, index in visits)
        return own.in_order((0, 1, 2)) if is_normed else own
    if own.ndim not in (4, 5) or own.is_channels_last or not flow.are_strides_unobserved(node):
        return own
    heavy = filter(takes_any_layout, flow.readers[node])
    weights = [float_meta(each.args[1]) for each in heavy if name_of(each) in CONVOLUTIONS]
    is_wanted = any(each and each.is_channels_last for each in weights)
    for piece in pieces:
        channels = axes_of(index[1] for index, _ in piece.values.get(node, {}).values())
        for source, index in piece.loads.values():
            strides = kernels.strides_in(piece, index, flow.layout(source))
            is_wanted |= len(axes_of(index)) > 2 and any(strides[axis] == 1 for axis in channels)
    changed = own.in_order(channels_last(own.ndim))
    return changed if is_wanted and changed.is_channels_last else own


def _group(flow: Dataflow, root: Node, is_worthwhile: policy.Policy) -> Group:
    cone, readers = flow.cone(root), flow.readers.__getitem__
    pieces = pieces_of(root, cone, readers)
    cone = {node: op for node, op in cone.items() if any(node in p.values for p in pieces)}
    for node, operation in cone.items():
        unread = (n for n in sources(operation) if not any(n in piece.values for piece in pieces))
        if any(meta(each).requires_grad for each in unread):  # torch gives it zeros, not None
            raise MustStore(node)
    inputs = [*dict.fromkeys(node for piece in pieces for node, _ in piece.loads.values())]
    if not inputs or not is_worthwhile(flow, root, cone, pieces):
        raise kernels.Unsuited
    stored = _worth_storing(flow, root, cone, pieces)
    saved = [node for node in _worth_saving(flow, cone, pieces) if node not in stored]
    stored += (saved := saved[: _MOST_RESULTS - len(stored)])
    passed = [
        node
        for node in inputs
        if _is_worth_passing(flow, node, cone, stored) and kernels.can_store(pieces, node)
    ][: _MOST_RESULTS - len(stored)]
    results = [*stored, *passed]
    layouts = [_chosen_layout(flow, node, pieces) for node in stored]

    places, planned = {node: place for place, node in enumerate(inputs)}, []
    for piece in pieces:
        _, row = axes = kernels.leading_and_row(piece, layouts[0], flow.layout)
        pairing: list[Any] = []
        if piece.pair is not None:
            pairing = [pairing_in([piece.extents[axis] for axis in row], row.index(piece.pair))]
        final = Piece(root, piece.box, cone, readers, stored[1:], *pairing)
        planned.append(kernels.kernel_of(final, axes, places, results, flow.layout))
    region = Region(
        [input_of(flow, node, cone, results) for node in inputs],
        [*layouts, *map(flow.layout, passed)],
        {results.index(node): places[node] for node in passed},
        [place for place, n in enumerate(stored) if place and _saves_memory(flow, n)],
        planned,
    )
    for node in saved:  # The backward pass reads only results that are outputs.
        region.output_for(results.index(node))
    return Group(region, cone, inputs, results, describe_region(cone, pieces))


def group(flow: Dataflow, root: Node, is_worthwhile: policy.Policy) -> Group:
    """Makes the region that ends at the root. Raises `MustStore` if another node must run first,
    and `Unsuited` if torch should run it."""
    try:
        return _group(flow, root, is_worthwhile)
    except OverBudget:
        # Cutting it in the middle keeps the number of attempts low.
        if working := [n for n in flow.cone(root) if n is not root and not flow.is_view(n)]:
            raise MustStore(working[len(working) // 2]) from None
        raise kernels.Unsuited("it is too large for one kernel") from None
