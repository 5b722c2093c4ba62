"""Runs a large call in pieces that share their scratch memory, where it would need too much."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from normcupy._cuda.plan import Plan
from normcupy._layout import VECTOR_BYTES, Shape
from normcupy.kernels._builder import Builder
from normcupy.kernels._sum import plan_sums
from normcupy.kernels._view import View, ceil_div, slowest_first

_LARGE_BYTES = 100e6  # below this, scratch is too small to be worth more launches
_SCRATCH_SHARE = 0.1
_MOST_PIECES = 256
_WORTHWHILE = 0.75  # where no cut meets the share, a finer one must leave this much or less

_Planner = Callable[[Builder, dict[str, View]], None]


def _smaller_pieces(x: View, independent: int) -> Iterator[Shape]:
    """Their lengths along the independent axes, halving the slowest in memory first."""
    lengths = list(x.shape[:independent])
    for axis in slowest_first(x, range(independent)):
        while lengths[axis] > 1:
            half = ceil_div(lengths[axis], 2)
            # Pieces that are aligned alike share their kernels.
            unit = VECTOR_BYTES if half > 4 * VECTOR_BYTES else 1
            lengths[axis] = ceil_div(half, unit) * unit
            if math.prod(map(ceil_div, x.shape, lengths)) > _MOST_PIECES:
                return
            yield tuple(lengths)


def _cut(view: View, place: Shape, lengths: Sequence[int]) -> View:
    """Axes along which it broadcasts stay as they are."""
    for axis, (index, length) in enumerate(zip(place, lengths, strict=True)):
        if view.shape[axis] > 1:
            view = view.cut(axis, slice(index * length, (index + 1) * length))
    return view


def _plan_pieces(
    builder: Builder,
    planner: _Planner,
    views: Mapping[str, View],
    sums: Collection[str],
    lengths: Shape,
    *,
    ends_only: bool = False,
) -> Plan:
    """The first and last pieces are enough to learn the scratch that all would need."""
    counts = tuple(map(ceil_div, views["x"].shape, lengths))
    shared_sums = {}  # each piece writes its own term of these
    for name in (name for name in sums if name in views):
        shape = views[name].shape
        leading = (count if n == 1 else n for n, count in zip(shape, counts, strict=False))
        if (with_terms := (*leading, *shape[len(counts) :])) != shape:
            shared_sums[name] = builder.scratch(name, with_terms, builder.real)

    places = list(itertools.product(*map(range, counts)))
    for place in {places[0], places[-1]} if ends_only else places:
        piece = {name: _cut(view, place, lengths) for name, view in views.items()}
        for name, terms in shared_sums.items():
            own = [
                n if whole > 1 else 1 for n, whole in zip(lengths, views[name].shape, strict=False)
            ]
            piece[name] = _cut(terms, place, own)
        with builder.piece():
            planner(builder, piece)
    plan_sums(builder, [(terms, views[name]) for name, terms in shared_sums.items()])
    return builder.finish()


def plan_within_scratch(
    new_builder: Callable[[], Builder],
    planner: _Planner,
    views: Mapping[str, View],
    independent: int,
    sums: Collection[str],
) -> Plan:
    """x can be cut along its first `independent` axes; `sums` add up over those that they lack."""
    x, chosen = views["x"], None
    whole = _plan_pieces(new_builder(), planner, views, sums, lengths=())
    x_bytes, scratch = x.size * x.itemsize, whole.scratch_bytes
    allowed = _SCRATCH_SHARE * x_bytes
    if x_bytes <= _LARGE_BYTES or scratch < allowed:
        return whole
    for lengths in _smaller_pieces(x, independent):
        trial = _plan_pieces(new_builder(), planner, views, sums, lengths, ends_only=True)
        if trial.scratch_bytes < max(allowed, _WORTHWHILE * scratch):
            chosen, scratch = lengths, trial.scratch_bytes
        if scratch < allowed:
            break
    return _plan_pieces(new_builder(), planner, views, sums, chosen) if chosen else whole
