"""The record of a computation, and the reverse sweep over it. It knows no derivative.

References run only from a result back to its inputs. So there is no cycle, and a step that no
result needs is freed with the last value that came of it.
"""

import heapq
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from normcupy._base.dtypes import FLOATS, dtype_name
from normcupy.autodiff._arrays import (
    array_module,
    copied,
    is_mutable_array,
    owner,
    same_bits,
    wide,
)
from normcupy.autodiff._guard import Guard

# A pullback takes a cotangent for each result, None where there is none, and gives one for each
# input.
Pullback = Callable[[list[Any]], Sequence[Any]]

# A constant up to this size is copied at each use, which costs less than comparing it on a GPU.
_SMALL_BYTES = 1 << 16


class Masked(NamedTuple):
    """A cotangent that is zero outside a mask, whatever `values` holds there.

    Elementwise steps pass the mask on, so a slope that is not finite does no harm in a branch
    that was not taken. An ordinary zero cannot do that, since zero times infinity may be anything.
    """

    values: Any
    mask: Any = None


def unmasked(cotangent: Any) -> Any:
    if not isinstance(cotangent, Masked):
        return cotangent
    values, mask = cotangent
    return values if mask is None else array_module(values).where(mask, values, 0)


def _added(a: Masked, b: Masked) -> Masked:
    if a.mask is b.mask:
        return Masked(wide(a.values) + wide(b.values), a.mask)
    mask = None if a.mask is None or b.mask is None else a.mask | b.mask
    return Masked(wide(unmasked(a)) + wide(unmasked(b)), mask)


@dataclass(slots=True, eq=False, repr=False)
class Step:
    number: int  # 0 for the step whose results are the arguments
    inputs: Sequence["Node"]
    result_count: int
    back: Pullback | None
    takes_masks: bool = False


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """An array's place on the tape. It does not keep the array alive."""

    step: Step | None = None
    position: int = 0
    shape: tuple[int, ...] = ()
    dtype: Any = None
    xp: Any = None

    @classmethod
    def of(cls, array: Any, step: Step | None, position: int) -> "Node":
        if dtype_name(array.dtype) not in FLOATS:
            raise TypeError(f"a value of dtype {array.dtype} has no gradient; use a float dtype")
        if type(array) is not np.ndarray and isinstance(array, np.matrix | np.ma.MaskedArray):
            raise TypeError(
                f"a {type(array).__name__} has arithmetic of its own, which has no derivative "
                "here; use a plain array"
            )
        return cls(step, position, array.shape, array.dtype, array_module(array))


CONSTANT = Node()


class Value(NamedTuple):
    """An array and its node. The layer never writes to the array."""

    array: Any
    node: Node = CONSTANT


class Tape:
    def __init__(self) -> None:
        self.open = True
        self.taken: set[int] = set()  # the `owner` of each array that a result must not share
        self.guard = Guard()
        self.at_close: list[Callable[[], None]] = []
        self.shared: dict[Any, Any] = {}  # what each `custom_vjp`'s fwd and bwd both reach
        self._numbers = itertools.count()
        self._snapshots: Any = weakref.WeakValueDictionary()

    def close(self) -> None:
        self.open = False
        self.shared.clear()
        while self.at_close:
            self.at_close.pop()()

    def record(
        self,
        inputs: Sequence[Node],
        results: Sequence[Any],
        back: Pullback | None,
        takes_masks: bool = False,
    ) -> list[Value]:
        step = Step(next(self._numbers), inputs, len(results), back, takes_masks)
        return [Value(array, Node.of(array, step, n)) for n, array in enumerate(results)]

    def save(self, array: Any, is_constant: bool) -> Any:
        """Gives an array for a pullback to read. A constant is copied, since f may yet overwrite
        it."""
        if not is_mutable_array(array):
            return array
        array = self._snapshot(array) if is_constant else array
        self.taken.add(owner(array))
        return array

    def _snapshot(self, array: Any) -> Any:
        """Copies a constant. One copy serves all the uses between which a large array is
        unchanged."""
        if array.nbytes <= _SMALL_BYTES:
            return copied(array)
        address = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
        key = (type(array), address, array.shape, array.strides, array.dtype)
        snapshot = self._snapshots.get(key)
        if snapshot is None or not same_bits(snapshot, array):
            snapshot = self._snapshots[key] = copied(array)
        return snapshot


def sweep(seeds: Iterable[tuple[Node, Any]], once: bool) -> list[Any] | None:
    """Runs the reverse sweep, and gives the arguments' cotangents, unrounded. It writes to no
    array. With `once`, it frees each step after using it."""
    pending: dict[int, tuple[Step, list[Any]]] = {}
    latest_first: list[int] = []

    def add(pairs: Iterable[tuple[Node, Any]]) -> None:
        for node, gradient in pairs:
            if node.step is None or gradient is None:
                continue
            if node.step.number not in pending:
                pending[node.step.number] = node.step, [None] * node.step.result_count
                heapq.heappush(latest_first, -node.step.number)
            totals = pending[node.step.number][1]
            total = gradient if isinstance(gradient, Masked) else Masked(gradient)
            if totals[node.position] is not None:
                total = _added(totals[node.position], total)
            if total.values.dtype != node.dtype:
                real = np.float64 if node.dtype == np.float64 else np.float32
                total = Masked(total.values.astype(real, copy=False), total.mask)
            totals[node.position] = total

    add(seeds)
    while latest_first:
        step, cotangents = pending.pop(-heapq.heappop(latest_first))
        if not step.takes_masks:
            cotangents = list(map(unmasked, cotangents))
        if step.back is None:
            return cotangents
        add(zip(step.inputs, step.back(cotangents), strict=True))
        if once:
            step.back = None
    return None
