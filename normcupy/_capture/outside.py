"""All that a captured function can read from outside. A recording has those values built in, so it
keeps them alive, and is replayed only while they are unchanged."""

import array
import collections
import contextlib
import contextvars
import datetime
import functools
import io
import math
import os
import pickle
import queue
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from typing import Any

import numpy as np

from normcupy._frameworks.dlpack.views import view
from normcupy._frameworks.registry import PROTOCOLS
from normcupy._fuse.bytecode import Access, Path, Summary, Taking
from normcupy._fuse.outside import Snapshot
from normcupy._fuse.reads import (
    ATTRIBUTE,
    CELL,
    ENTRY,
    FRAMEWORKS,
    ITEM,
    KEYS,
    LENGTH,
    MISSING,
    Read,
    Walk,
    is_same,
    reader,
)
from normcupy.autodiff._arrays import array_module
from normcupy.autodiff._trees import held_by

_LIBRARIES = {*sys.stdlib_module_names, *FRAMEWORKS, "normcupy", "numpy", "ml_dtypes"}
_LIBRARIES |= {"cupyx", "cupy_backends", "cuda", "numba"}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_SOURCES = (Iterator, random.SystemRandom, queue.SimpleQueue)
# These types are written in C. Each has an expression that gives what it holds.
_CONTENTS: dict[Any, str] = {
    collections.deque | MappingView: KEYS,
    types.MappingProxyType: "(*{}.items(),)",
    threading.local: "(*vars({}).items(),)",
    contextvars.ContextVar: "{}.get(missing)",
    weakref.ref: "{}()",
    bytearray | memoryview | array.array: "bytes({})",
}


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
    code, line = path.place
    return f"{inner}`{text}` ({code.co_filename}:{line or code.co_firstlineno})"


def _global_generators() -> bytes:
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(legacy=False)
    return pickle.dumps((states, torch and torch.get_rng_state().numpy()))


def _is_array(value: Any) -> bool:
    return any(hasattr(type(value), each) for each, _ in PROTOCOLS)


def _is_clock(function: Any) -> bool:
    if isinstance(owner := function.__self__, type) and issubclass(owner, datetime.date):
        return function.__name__ in ("now", "utcnow", "today")
    return getattr(function, "__module__", None) == "time" and function.__name__ != "sleep"


def _tensors_bytes(tensor: Any) -> bytes:
    return view("x", tensor.detach()).tobytes()


def _put_back(read: Read) -> None:
    """Gives a variable, an attribute or an item its old value, or a container its old length."""
    expression, holder, key, value = read
    if expression == LENGTH and isinstance(holder, list | dict):
        while len(holder) > value:
            holder.pop() if isinstance(holder, list) else holder.popitem()
    elif expression in (ENTRY, ITEM):
        holder.pop(key) if value is MISSING else holder.__setitem__(key, value)
    elif expression in (ATTRIBUTE, CELL):
        name = key or "cell_contents"
        delattr(holder, name) if value is MISSING else setattr(holder, name, value)


class Outside(Snapshot):
    most_reads = math.inf

    def __init__(self, function: Callable[[], Any]) -> None:
        self.arrays: list[Any] = []  # CuPy's
        self.stream: str | None = None  # names one that the code uses
        self._path: Path | None = None  # the one being followed
        self._paths_to: dict[int, Path | None] = {}  # by the id of a value
        self._paths_of: dict[tuple[str, int, Any], Path | None] = {}  # by the key of a read
        # What gives a new value each time that it is asked, with no state that could be compared.
        self._sources: list[Any] = []
        # Drawing from these between replays is harmless, so they are no part of the guards.
        self._generators: list[tuple[Callable[[], bytes], Any]] = [(_global_generators, None)]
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

    def restore(self) -> None:
        """Undoes the assignments that were made since the snapshot."""
        for read in self.reads.values():
            # A value that is computed at each read was never assigned.
            if not is_same(now := read.now(), read.value) and is_same(now, read.now()):
                with contextlib.suppress(Exception):
                    _put_back(read)

    def source(self) -> str | None:
        """Names an iterator or a clock that the function reads, or a random generator on the host
        that has been drawn from."""
        for each in self._sources:
            return _described(self._paths_to.get(id(each)))
        for (state, each), before in zip(self._generators, self._generator_states, strict=True):
            if state() != before and each is None:
                return "a global random generator on the host"
            if state() != before:
                return _described(self._paths_to.get(id(each)))
        return None

    def _is_library(self, module: Any) -> bool:
        return is_library(module)

    def _may_run(self, getter: types.FunctionType) -> bool:
        return False  # It may make a new array each time.

    def _paths(self, function: types.FunctionType, summary: Summary) -> Iterable[Path]:
        self._pending += map(sys.modules.get, summary.imports)
        for path in (*summary.paths, *summary.stores):
            self._path = path
            yield path
        self._path = None

    def _read(self, expression: str, holder: Any, key: Any, value: Any) -> Any:
        path = self._path or self._paths_to.get(id(holder))
        self._paths_of.setdefault((expression, id(holder), key), path)
        value = super()._read(expression, holder, key, value)
        self._paths_to.setdefault(id(value), path)
        return value

    def _follow_contents(self, expression: str, holder: Any) -> None:
        with contextlib.suppress(Exception):  # A guard that raises would never hold.
            value = reader(expression)(holder, None)
            self._pending.append(self._read(expression, holder, None, value))

    def _end_path(self, value: Any, path: Path) -> None:
        self._paths_to.setdefault(id(value), path)
        self._pending.append(value)
        if hasattr(type(value), "__cuda_stream__"):
            self.stream = _described(path)

    def _step(self, holder: Any, access: Access) -> Any:
        if _is_array(holder) or isinstance(holder, np.generic):
            raise LookupError("An array is followed whole, since `.T` is new each time.")
        if isinstance(holder, types.ModuleType) and is_library(holder.__name__):
            return getattr(holder, access.key)
        if isinstance(holder, list | set) and access.taking == Taking.ATTRIBUTE:
            self._follow_contents(LENGTH, holder)  # The function may add to it.
        return Walk._step(self, holder, access)

    def _follow(self, value: Any) -> None:
        if isinstance(value, weakref.ProxyTypes):
            self._follow_contents("{}.__repr__.__self__", value)
        elif _is_array(value) and type(value).__module__.startswith("numba."):
            return  # It keeps its memory, and its attributes lead to all of Numba's context.
        elif isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            self._generators.append((functools.partial(pickle.dumps, value), value))
        elif isinstance(value, _SOURCES):
            self._sources += [] if isinstance(value, io.IOBase) else [value]
        else:
            Walk._follow(self, value)

    def _follow_builtin(self, function: Any) -> None:
        if _is_clock(function) or function is os.urandom:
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
                is_boxed = value.dtype == object
                self._follow_contents("(*{}.flat,)" if is_boxed else "{}.tobytes()", value)
        elif isinstance(value, functools._lru_cache_wrapper):  # It may drop what it holds.
            self.arrays += (each for each in held_by(value) if array_module(each) is not np)
        elif hasattr(value, "data_ptr"):  # A torch tensor may be given other memory.
            self._follow_contents("{}.data_ptr()", value)
            if getattr(value, "is_cpu", False):
                contents = functools.partial(_tensors_bytes, value)
                self._paths_to[id(contents)] = self._paths_to.get(id(value))
                self._follow_contents("{}()", contents)
        for kind, expression in _CONTENTS.items():
            if isinstance(value, kind):
                self._follow_contents(expression, value)
        if hasattr(value, "__dict__") and not is_library(type(value).__module__):
            self._follow_attributes(value)
        self._pending.append(getattr(value, "__wrapped__", None))
