"""Runs a large call in pieces that share their scratch memory, where it would need too much."""

import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from normcupy._base.dtypes import ITEMSIZE
from normcupy._base.layout import VECTOR_BYTES, Shape
from normcupy._cuda.plan import Plan
from normcupy.kernels._builder import Builder
from normcupy.kernels._view import BufferView, ceil_div, slowest_first
from normcupy.kernels.utility._sum import plan_sums

_LARGE_BYTES = 100e6  # below this, scratch is too small to be worth saving
_SCRATCH_SHARE = 0.1
_MOST_PIECES = 256
# If no cut meets the limit, a finer cut must shrink scratch to this share to be chosen.
_WORTHWHILE = 0.75

_Planner = Callable[[Builder, dict[str, BufferView]], None]


def _smaller_pieces(x: BufferView, axes: Sequence[int]) -> Iterator[Shape]:
    """Yields ever smaller piece lengths along x's leading axes, halving them in the given order."""
    lengths = list(x.shape[: len(axes)])
    for axis in axes:
        while lengths[axis] > 1:
            half = ceil_div(lengths[axis], 2)
            # Pieces that are aligned alike share their kernels.
            unit = VECTOR_BYTES if half > 4 * VECTOR_BYTES else 1
            lengths[axis] = ceil_div(half, unit) * unit
            if math.prod(map(ceil_div, x.shape, lengths)) > _MOST_PIECES:
                return
            yield tuple(lengths)


def _cut(view: BufferView, place: Shape, lengths: Sequence[int]) -> BufferView:
    """Gives the view's piece at `place`. Axes along which the view broadcasts stay as they are."""
    for axis, (index, length) in enumerate(zip(place, lengths, strict=True)):
        if view.shape[axis] > 1:
            view = view.cut(axis, slice(index * length, (index + 1) * length))
    return view


def _plan_pieces(
    builder: Builder,
    planner: _Planner,
    views: Mapping[str, BufferView],
    sums: Collection[str],
    lengths: Shape,
    *,
    ends_only: bool = False,
) -> Plan:
    """Plans a call in pieces of these lengths. `ends_only` plans just the first and the last, which
    is enough to learn the scratch that all would need."""
    ndim, counts = views["x"].ndim, tuple(map(ceil_div, views["x"].shape, lengths))
    # A sum that pieces share gets a pair: the running total, and then the latest piece's term.
    shared = {
        name: builder.scratch(name, (*views[name].shape, 2), builder.real, (ndim, *range(ndim)))
        for name in sums
        if name in views and any(map(operator.lt, views[name].shape, counts))
    }
    for pair in shared.values():
        builder.copy(None, pair[..., :1])

    places = list(itertools.product(*map(range, counts)))
    for place in {places[0], places[-1]} if ends_only else places:
        piece = {name: _cut(view, place, lengths) for name, view in views.items()}
        pairs = {name: _cut(pair, place, lengths) for name, pair in shared.items()}
        piece |= {name: pair[..., 1:].flattened_from(ndim - 1) for name, pair in pairs.items()}
        with builder.piece():
            planner(builder, piece)
        plan_sums(builder, [(pair, pair[..., :1]) for pair in pairs.values()])
    plan_sums(builder, [(pair[..., :1], views[name][..., None]) for name, pair in shared.items()])
    return builder.finish()


def usual_scratch_limit(x_bytes: int) -> float:
    return _SCRATCH_SHARE * x_bytes if x_bytes > _LARGE_BYTES else math.inf


def plan_within_scratch(
    new_builder: Callable[[], Builder],
    planner: _Planner,
    views: Mapping[str, BufferView],
    independent: int,
    sums: Collection[str],
) -> Plan:
    """Plans a call, in pieces if it would otherwise need too much scratch. x can be cut along its
    first `independent` axes. The results in `sums` are added up over any of those that they
    lack."""
    builder, chosen = new_builder(), None
    whole = _plan_pieces(builder, planner, views, sums, lengths=())
    scratch, limit = whole.scratch_bytes, builder.scratch_limit

    def shares_too_much(axis: int) -> bool:
        """Whether the sums that pieces along this axis share would break the limit alone."""
        shared = (views[name] for name in sums if name in views and views[name].shape[axis] == 1)
        return 2 * sum(view.size for view in shared) * ITEMSIZE[builder.real] > limit

    axes = sorted(slowest_first(views["x"], range(independent)), key=shares_too_much)
    for lengths in _smaller_pieces(views["x"], axes):
        if scratch < limit:
            break
        trial = _plan_pieces(new_builder(), planner, views, sums, lengths, ends_only=True)
        if trial.scratch_bytes < max(limit, _WORTHWHILE * scratch):
            chosen, scratch = lengths, trial.scratch_bytes
    return _plan_pieces(new_builder(), planner, views, sums, chosen) if chosen else whole
