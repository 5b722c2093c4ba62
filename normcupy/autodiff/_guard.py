"""Finds that an array of the caller's has changed, which neither NumPy nor CuPy records."""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from normcupy._fuse.reads import is_same
from normcupy.autodiff._arrays import (
    array_module,
    as_bits,
    copied,
    is_capturing,
    is_mutable_array,
    same_bits,
)

_CHANGED_BEFORE_BWD = (
    "what a custom_vjp's bwd gets through nondiff_argnums, a global, an outer variable or a saved "
    "object has changed since fwd saw it; have fwd save the values themselves, alone or in dicts, "
    "lists and tuples"
)


@functools.cache
def _flag_a_difference() -> Any:
    return sys.modules["cupy"].ElementwiseKernel(
        "T a, T b", "raw int32 flag", "if (a != b) flag[0] = 1", "normcupy_flag_a_difference"
    )


def is_unchanged(now: list[Any], then: list[Any]) -> bool:
    """Whether these leaves are as they were. Arrays that cannot be compared count as unchanged."""
    return len(now) == len(then) and all(map(_is_same, now, then))


def _is_same(a: Any, b: Any) -> bool:
    if a is not b and type(a) is type(b) and is_mutable_array(a):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and same_bits(a, b) is not False
    return is_same(a, b)


def _flag(array: Any) -> Any:
    with array.device:
        return array_module(array).zeros(1, "int32")


def _flag_if_different(a: Any, b: Any, flag: Any) -> Any:
    with a.device:
        _flag_a_difference()(as_bits(a), as_bits(b), flag)
    return flag


def poisoned(value: Any, flags: Iterable[Any]) -> Any:
    """Makes the value NaN if a flag is set, since a graph's replay cannot raise."""
    xp = array_module(value)
    for flag in flags:
        if value is not None and xp is array_module(flag):
            value = value * xp.where(flag[0], np.nan, 1.0).astype(value.dtype)
    return value


class Watched(NamedTuple):
    """Something that a `custom_vjp`'s bwd gets uncopied."""

    place: Hashable  # It is the same in each call that watches this thing.
    now: Callable[[], list[Any]]  # gives its present leaves
    then: list[Any]


class Guard:
    """Checks that the caller's arrays have not changed. On a GPU a comparison only sets a flag, so
    that one wait serves them all."""

    def __init__(self) -> None:
        self._flags: dict[tuple[str, int], Any] = {}
        # The places that each bwd has been seen to write to. During a capture each has a flag.
        self._buffers: set[Hashable] = set()
        self._buffer_flags: dict[Hashable, Any] = {}

    def expect_same(self, a: Any, b: Any, complaint: str) -> None:
        xp = array_module(a)
        if xp is np:
            if same_bits(a, b) is False:
                raise RuntimeError(complaint)
            return
        if (key := (complaint, a.device.id)) not in self._flags:
            self._flags[key] = _flag(a)
        _flag_if_different(a, b, self._flags[key])

    def verify(self) -> None:
        """Raises if a comparison found a change. A graph's capture cannot wait for the flags, so
        there they are left for `poisoned`."""
        for key, flag in list(self._flags.items()):
            if not is_capturing(flag) and self._flags.pop(key):
                raise RuntimeError(key[0])

    def poisoned(self, cotangent: Any) -> Any:
        return poisoned(cotangent, self._flags.values())

    @contextlib.contextmanager
    def running(self, bwd: Any, watched: Iterable[Watched]) -> Iterator[list[Any]]:
        """Encloses a call of bwd, and raises if a watched thing has changed since fwd. A change is
        allowed if bwd writes there too, since that is a buffer. A capture cannot raise, so there
        flags are added afterwards to the list that this yields."""
        code, found = id(getattr(bwd, "__code__", bwd)), []
        for place, now, then in watched:
            if (code, place) not in self._buffers:
                is_as_then = is_unchanged(now(), then) and not any(map(is_capturing, then))
                found.append(
                    ((code, place), now, then if is_as_then else [*map(copied, now())], then)
                )
        flags: list[Any] = []
        yield flags
        for place, now, before, then in found:
            if not is_unchanged(now(), before):
                self._buffers.add(place)
            elif before is not then and not is_unchanged(before, then):
                raise RuntimeError(_CHANGED_BEFORE_BWD)
            elif before is not then:
                flags += self._flag_changes(place, now(), before, then)

    def _flag_changes(self, place: Hashable, *versions: list[Any]) -> Iterator[Any]:
        """Does in a captured graph what `running` does at once."""
        for now, before, then in zip(*versions, strict=True):
            if is_capturing(now) and now is not then:
                is_buffer = self._buffer_flags.setdefault(place, _flag(now))
                _flag_if_different(now, before, is_buffer)
                yield _flag_if_different(before, then, _flag(now)) > is_buffer
