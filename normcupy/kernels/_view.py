"""Views into a plan's buffers, and the merging of their axes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from normcupy._base.dtypes import ITEMSIZE
from normcupy._base.layout import VECTOR_BYTES, Shape, Spec, alignment_of, dense_strides
from normcupy._formula.tables import Table


class Fold(NamedTuple):
    """A jump in an axis. After every `period` elements, it moves `jump` more than its stride."""

    period: int
    jump: int


class Join(NamedTuple):
    """A concatenation. Along `axis`, a view has `length` rows of its own, and then `second`'s."""

    axis: int
    length: int
    # Its offset is moved back by `length` rows, so that it takes the joined index.
    second: "BufferView"


@dataclass(frozen=True)
class BufferView:
    """A view of a buffer, like NumPy's but with strides in elements. An axis of length 1 has stride
    0."""

    name: str
    buffer: int
    buffer_alignment: int
    dtype: str
    shape: Shape
    strides: Shape
    offset: int = 0  # bytes
    folds: tuple[Fold, ...] = ()  # jumps in the last axis, which must then stay whole and last
    table: Table | None = None  # if it is one of RoPE's tables, or the gradient of one
    table_rows: int = 0  # if it holds positions, the length of the tables that they index
    join: Join | None = None  # no method here heeds this, so it is set last

    def __post_init__(self) -> None:
        strides = tuple(0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "strides", strides)

    @classmethod
    def of(cls, name: str, buffer: int, spec: Spec) -> "BufferView":
        return cls(name, buffer, spec.alignment, spec.dtype, tuple(spec.shape), tuple(spec.strides))

    @classmethod
    def counter(cls, name: str, shape: Shape) -> "BufferView":
        """Makes a view that is never read. Each element's offset is its row-major index."""
        return cls(name, 0, VECTOR_BYTES, "uint8", shape, dense_strides(shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    def alignment(self, strides: Iterable[int] = ()) -> int:
        """Gives the alignment that all addresses reached from the first by these strides share."""
        distances = (stride * self.itemsize for stride in strides)
        return alignment_of(self.buffer_alignment, self.offset, *distances)

    def restrided(self, shape: Iterable[int], strides: Iterable[int]) -> "BufferView":
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def transpose(self, order: Sequence[int]) -> "BufferView":
        return self.restrided((self.shape[a] for a in order), (self.strides[a] for a in order))

    def __getitem__(self, index: tuple[Any, ...]) -> "BufferView":
        """Supports `view[..., None, None]` and `view[..., start:stop:step]`."""
        _, *last = index
        if None in last or not last:
            return self.restrided(self.shape + (1,) * len(last), self.strides + (0,) * len(last))
        return self.cut(self.ndim - 1, last[0])

    def cut(self, axis: int, part: slice) -> "BufferView":
        shape, strides, kept = list(self.shape), list(self.strides), range(self.shape[axis])[part]
        moved = replace(self, offset=self.offset + kept.start * strides[axis] * self.itemsize)
        shape[axis], strides[axis] = len(kept), strides[axis] * kept.step
        return moved.restrided(shape, strides)

    def flattened_from(self, axis: int) -> "BufferView":
        """Flattens the axes from `axis` on into one, which has folds unless their strides merge."""
        extents, (strides,) = merge_axes(self.shape[axis:], [self.strides[axis:]])
        folds = tuple(
            Fold(math.prod(extents[inner:]), strides[inner - 1] - strides[inner] * extents[inner])
            for inner in range(1, len(extents))
        )
        shape = (*self.shape[:axis], math.prod(extents))
        return replace(self, shape=shape, strides=(*self.strides[:axis], strides[-1]), folds=folds)


def merge_axes(
    extents: Sequence[int], strides: Sequence[Sequence[int]]
) -> tuple[Shape, list[Shape]]:
    """Gives the fewest axes, at least one, that walk every operand in the same order."""
    merged: list[int] = []
    columns: list[Shape] = []
    for axis, extent in enumerate(extents):
        if extent == 1:
            continue
        column = tuple(each[axis] for each in strides)
        if merged and columns[-1] == tuple(stride * extent for stride in column):
            merged[-1] *= extent
            columns[-1] = column
        else:
            merged.append(extent)
            columns.append(column)
    if not merged:
        return (1,), [(0,)] * len(strides)
    return tuple(merged), list(zip(*columns, strict=True))


def slowest_first(view: BufferView, axes: Iterable[int]) -> list[int]:
    return sorted(axes, key=lambda axis: -abs(view.strides[axis]) or -math.inf)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power_of_two(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()


def floor_power_of_two(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)
