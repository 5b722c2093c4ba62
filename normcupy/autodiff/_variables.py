"""Finds the variables and arrays that a `custom_vjp`'s fwd and bwd share behind the tape's back."""

import array
import contextvars
import functools
import gc
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from normcupy._fuse.bytecode import APPENDING, Access, Path, Summary, Taking
from normcupy._fuse.reads import (
    ENTRY,
    FRAMEWORKS,
    ITEM,
    KEYS,
    LENGTH,
    MEMBERS,
    MISSING,
    PURE_MODULES,
    Read,
    Walk,
    is_same,
    is_within,
)
from normcupy.autodiff._arrays import is_mutable_array, overlap, owner
from normcupy.autodiff._guard import Watched
from normcupy.autodiff._traced import Traced

# A longer table of plain values is read in one piece, which is far quicker.
_LONGEST_BY_ITEM, _PLAIN = 64, {int, float, bool, str, types.NoneType}
_VALUES, _ITEMS = "(*{}.values(),)", "(*{}[:],)"
_LAYOUT = ("shape", "dtype", "ndim", "size", "itemsize", "nbytes", "strides")


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


@functools.lru_cache(1024)
def _is_installed(package: str) -> bool:
    folders = PurePath(getattr(sys.modules.get(package), "__file__", None) or "").parts
    is_known = package in sys.stdlib_module_names or is_within(package, PURE_MODULES + FRAMEWORKS)
    return is_known or "site-packages" in folders or "dist-packages" in folders


def _is_namespace(value: Any) -> bool:
    return type(value).__name__ in ("SimpleNamespace", "Namespace")


def _cached_by(cached: Any) -> Iterator[Any]:
    """Yields what an `lru_cache` holds, but not its table, which changes with use. A cache with a
    limit holds its results outside the table, whose values are links."""
    has_limit = cached.cache_info().maxsize is not None
    for held in gc.get_referents(cached):
        if type(held) is not dict:
            yield held
        elif not has_limit:
            yield from held.values()
        elif held and type(next(iter(held.values()))).__name__ != "_lru_list_elem":
            yield held


class _Variables(Walk):
    """What one call of a function may read. The caches and counters of an installed library change
    all the time, so its code is left unread, unless it is the function's own."""

    def __init__(self, function: Any, arguments: Sequence[Any], objects: Sequence[Any]) -> None:
        super().__init__()
        self.arrays: list[Any] = []
        self.may_grow: set[int] = set()  # the ids of caches, and of tables of attributes
        self.added_to: set[int] = set()  # the ids of lists, deques and sets
        self._own = _package(getattr(getattr(function, "func", function), "__module__", None))
        self._pending += objects
        plain = getattr(function, "__func__", function)
        if isinstance(plain, types.FunctionType):
            self._follow_function(
                plain, () if plain is function else [function.__self__], arguments
            )
        else:
            self._pending.append(function)
        while self._pending:
            self._follow(self._pending.pop())
        self._waiting.clear()

    def _is_library(self, module: Any) -> bool:
        package = _package(module)
        is_own = package == self._own and not is_within(package, PURE_MODULES)
        return not is_own and _is_installed(package)

    def _is_read_whole(self, kind: type) -> bool:
        return False

    def _may_run(self, getter: types.FunctionType) -> bool:
        return self._is_library(getter.__module__)

    def _follow(self, value: Any) -> None:
        if is_mutable_array(value):
            self.arrays += [value] if self._is_new(value) else []
        elif not isinstance(value, Traced):
            super()._follow(value)

    def _follow_object(self, value: Any) -> None:
        is_foreign = self._is_library(type(value).__module__)
        attributes = getattr(value, "__dict__", {})
        if is_foreign and not _is_namespace(value):  # A sparse matrix's code reads these.
            self._pending += filter(is_mutable_array, attributes.values())
        if is_foreign and callable(value):  # such as a compiled kernel
            self._pending.append(attributes.get("__wrapped__"))
        elif is_foreign and isinstance(value, Mapping) and not isinstance(value, dict):
            self._follow_items(value, value.items())
        else:
            super()._follow_object(value)

    def _follow_items(self, holder: Any, items: Iterable[tuple[Any, Any]]) -> None:
        is_long = len(holder) > _LONGEST_BY_ITEM and isinstance(holder, dict | list)
        if is_long and id(holder) not in self.may_grow:
            values = (*(holder.values() if isinstance(holder, dict) else holder),)
            if _PLAIN.issuperset(map(type, values)):
                self._read(_VALUES if isinstance(holder, dict) else _ITEMS, holder, None, values)
                if isinstance(holder, dict):
                    self._read(KEYS, holder, None, (*holder,))
                return
        super()._follow_items(holder, items)

    def _follow_opaque(self, value: Any) -> None:
        if isinstance(value, deque | array.array | bytearray):
            self._follow_items(value, enumerate(value))
        elif isinstance(value, contextvars.ContextVar):
            self._pending.append(self._read("{}.get(missing)", value, None, value.get(MISSING)))
        elif isinstance(value, weakref.ref):
            self._pending.append(value())
        elif isinstance(value, functools._lru_cache_wrapper):
            self._pending += [value.__wrapped__, *_cached_by(value)]
        else:
            self._follow_object(value)

    def _follow_module(self, module: types.ModuleType) -> None:
        if not self._is_library(module.__name__):
            super()._follow_module(module)

    def _follow_names(self, namespace: Mapping[str, Any]) -> None:
        self.may_grow.add(id(namespace))

    def _paths(self, function: types.FunctionType, summary: Summary) -> list[Path]:
        imported = (sys.modules.get(name) for name in summary.imports)
        self._pending += imported
        return summary.paths + summary.stores

    def _step(self, holder: Any, access: Access) -> Any:
        is_layout = access.taking == Taking.ATTRIBUTE and access.key in _LAYOUT
        if isinstance(holder, Traced) or (is_mutable_array(holder) and not is_layout):
            raise LookupError(access.key)
        is_adding = access.taking == Taking.ATTRIBUTE and access.key in (*APPENDING, "add")
        if is_adding and isinstance(holder, list | deque | set):
            self.added_to.add(id(holder))
            return MISSING
        if access == Access(Taking.ATTRIBUTE, "setdefault") and isinstance(holder, dict):
            raise LookupError(access.key)
        return super()._step(holder, access)

    def _end_path(self, value: Any, path: Path) -> None:
        fills_itself = path.is_indexed and isinstance(value, defaultdict)
        if fills_itself or (path.gets_an_item and isinstance(value, Mapping)):
            self.may_grow.add(id(value))
        super()._end_path(value, path)


class _BwdVariables(_Variables):
    """Leaves out what is bwd's own to change: a table that it only writes to, such as a log, and
    the order of a stack or a queue that it takes from."""

    def _step(self, holder: Any, access: Access) -> Any:
        if access.key in ("pop", "popleft") and isinstance(holder, list | deque):
            self._read(LENGTH, holder, None, len(holder))
            self.may_grow.add(id(holder))
            self._pending += holder
            return MISSING
        return super()._step(holder, access)

    def _end_path(self, value: Any, path: Path) -> None:
        if not (path.only_writes and isinstance(value, dict | list)):
            super()._end_path(value, path)
        elif path.gets_an_item and isinstance(value, dict):
            self.may_grow.add(id(value))


def _places(read: Read) -> Iterator[Hashable]:
    """Gives the marks by which two reads are known to be of one variable. A name may be reached in
    several ways: as a global or a module's attribute, and through an object or its class."""
    yield ITEM if read.expression == ENTRY else read.expression, id(read.holder), read.key
    if isinstance(read.holder, list) and isinstance(read.key, int) and read.key < 0:
        yield ITEM, id(read.holder), read.key + len(read.holder)
    if isinstance(read.key, str) and read.value is not MISSING:
        yield read.key, id(read.value)


def _is_whole(read: Read) -> bool:
    return read.expression in (_VALUES, _ITEMS)


def _now(read: Read) -> list[Any]:
    return [read.now()]


class Shared:
    """The variables and the arrays of bwd that fwd reaches too. Each function comes with its
    positional arguments, and the objects among them that are neither arrays nor containers."""

    def __init__(self, *calls: tuple[Callable[..., Any], Sequence[Any], Sequence[Any]]) -> None:
        fwd, bwd = _Variables(*calls[0]), _BwdVariables(*calls[1])
        self._all = [*fwd.reads.values(), *bwd.reads.values()]
        places = {place for read in fwd.reads.values() for place in _places(read)}
        wholes = {id(read.holder) for read in fwd.reads.values() if _is_whole(read)} | fwd.added_to
        holders = {id(read.holder) for read in fwd.reads.values()} | fwd.added_to

        def is_shared(read: Read) -> bool:
            is_in_table = id(read.holder) in (holders if _is_whole(read) else wholes)
            return is_in_table or not places.isdisjoint(_places(read))

        may_grow = fwd.may_grow | bwd.may_grow
        self.variables = [
            Watched(place, functools.partial(_now, read), [read.value])
            for place, read in bwd.reads.items()
            if is_shared(read)
            and not (read.expression in (LENGTH, KEYS) and id(read.holder) in may_grow)
            # A set that bwd adds to is its own record, as of the warnings that it has given.
            and not (read.expression == MEMBERS and id(read.holder) in bwd.added_to)
        ]
        by_owner = defaultdict(list)
        for each in fwd.arrays:
            by_owner[owner(each)].append(each)
        same = set(map(id, fwd.arrays))
        self.arrays = [
            each
            for each in bwd.arrays
            if id(each) in same or any(overlap(each, other) for other in by_owner[owner(each)])
        ]

    def is_current(self) -> bool:
        return all(is_same(read.now(), read.value) for read in self._all)
