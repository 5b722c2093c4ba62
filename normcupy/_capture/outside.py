"""All that a captured function can read from outside. A recording has those values built in, so it
keeps them alive, and is replayed only while they are unchanged."""

import collections
import functools
import io
import math
import os
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from normcupy._frameworks.registry import PROTOCOLS
from normcupy._fuse.bytecode import Access, Path, Summary, Taking
from normcupy._fuse.outside import Snapshot
from normcupy._fuse.reads import FRAMEWORKS, KEYS, LENGTH, Read, Walk, is_same
from normcupy.autodiff._arrays import array_module
from normcupy.autodiff._trees import held_by

_LIBRARIES = {*sys.stdlib_module_names, *FRAMEWORKS, "normcupy", "numpy", "ml_dtypes"}
_LIBRARIES |= {"cupyx", "cupy_backends", "cuda", "numba"}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)


def is_library(module: Any) -> bool:
    """Whether the module of this name has no state that a recording could depend on."""
    return str(module).partition(".")[0] in _LIBRARIES


def _described(path: Path | None, key: Any = None) -> str:
    """Names a value by the code that leads to it, and by its key if it lies deeper."""
    if path is None:
        return "a value that the function reads" if key is None else repr(key)
    text, keys = path.name, [path.name]
    for taking, each in path.accesses:
        keys.append(each)
        if taking == Taking.ATTRIBUTE:
            text += f".{each}"
        else:
            text += f"[{each}]" if taking == Taking.ITEM_AT_VARIABLE else f"[{each!r}]"
    inner = "" if key is None or key in keys else f"{key!r} in "
    return f"{inner}`{text}` ({path.place[0].co_filename}:{path.place[1]})"


class Outside(Snapshot):
    most_reads = math.inf

    def __init__(self, function: Callable[[], Any]) -> None:
        self.arrays: list[Any] = []  # CuPy's
        self._path: Path | None = None  # the one being followed
        self._paths_to: dict[int, Path | None] = {}  # by the id of a value
        self._paths_of: dict[tuple[str, int, Any], Path | None] = {}  # by the key of a read
        # What gives a new value each time that it is asked, with no state that could be compared.
        self._sources: list[Any] = []
        # Drawing from these between replays is harmless, so they are no part of the guards.
        self._generators: list[tuple[Callable[[], bytes], Any]] = [
            (lambda: pickle.dumps((random.getstate(), np.random.get_state(legacy=False))), None)
        ]
        super().__init__(function)
        self._generator_states = [state() for state, _ in self._generators]

    def has_changed(self) -> bool:
        return self.is_current() is None

    def change(self) -> str | None:
        """Names a value that is no longer what it was."""
        for key, read in self.reads.items():
            if not is_same(read.now(), read.value):
                return _described(self._paths_of[key], read.key)
        return None

    def source(self) -> str | None:
        """Names an iterator or a clock that the function reads, or a random generator on the host
        that has been drawn from."""
        for each in self._sources:
            return _described(self._paths_to.get(id(each)))
        for (state, each), before in zip(self._generators, self._generator_states, strict=True):
            if state() != before and each is None:
                return "Python's or NumPy's global random generator"
            if state() != before:
                return _described(self._paths_to.get(id(each)))
        return None

    def _is_library(self, module: Any) -> bool:
        return is_library(module)

    def _may_run(self, getter: types.FunctionType) -> bool:
        return False  # It may make a new array each time.

    def _paths(self, function: types.FunctionType, summary: Summary) -> Iterable[Path]:
        self._pending += map(sys.modules.get, summary.imports)
        for path in summary.paths:
            self._path = path
            yield path
        self._path = None

    def _read(self, expression: str, holder: Any, key: Any, value: Any) -> Any:
        path = self._path or self._paths_to.get(id(holder))
        self._paths_of.setdefault((expression, id(holder), key), path)
        value = super()._read(expression, holder, key, value)
        self._paths_to.setdefault(id(value), path)
        return value

    def _read_now(self, expression: str, holder: Any) -> Any:
        return self._read(expression, holder, None, Read(expression, holder, None, None).now())

    def _end_path(self, value: Any, path: Path) -> None:
        self._paths_to.setdefault(id(value), path)
        self._pending.append(value)

    def _step(self, holder: Any, access: Access) -> Any:
        if any(hasattr(type(holder), each) for each, _ in PROTOCOLS) or isinstance(
            holder, np.generic
        ):
            raise LookupError("An array is followed whole, since `.T` is new each time.")
        if isinstance(holder, types.ModuleType) and is_library(holder.__name__):
            return getattr(holder, access.key)
        if isinstance(holder, list | set) and access.taking == Taking.ATTRIBUTE:
            self._read_now(LENGTH, holder)  # The function may add to it.
        return Walk._step(self, holder, access)

    def _follow(self, value: Any) -> None:
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            self._generators.append((functools.partial(pickle.dumps, value), value))
        elif isinstance(value, Iterator | random.SystemRandom):
            self._sources += [] if isinstance(value, io.IOBase) else [value]
        else:
            Walk._follow(self, value)

    def _follow_builtin(self, function: Any) -> None:
        is_clock = getattr(function, "__module__", None) == "time" and function.__name__ != "sleep"
        if is_clock or function is os.urandom:
            self._sources.append(function)
        self._pending += [getattr(function, "__func__", None), function.__self__]

    def _follow_module(self, module: types.ModuleType) -> None:
        if not is_library(module.__name__):
            Walk._follow_module(self, module)

    def _follow_names(self, namespace: Mapping[str, Any]) -> None:
        """An object may gain attributes, such as the replay itself, unless code looks for them."""
        self._once_named([None], lambda: Walk._follow_names(self, namespace))

    def _follow_opaque(self, value: Any) -> None:
        if array_module(value) is not np:
            self.arrays.append(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable or not isinstance(value, np.memmap):
                self._read_now("{}.tobytes()", value)
        elif isinstance(value, collections.deque):
            self._pending += self._read_now(KEYS, value)
        elif isinstance(value, functools._lru_cache_wrapper):  # It may drop what it holds.
            self.arrays += (each for each in held_by(value) if array_module(each) is not np)
        elif hasattr(value, "data_ptr"):  # A torch tensor may be given other memory.
            self._read_now("{}.data_ptr()", value)
        self._pending.append(getattr(value, "__wrapped__", None))
