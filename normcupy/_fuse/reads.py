"""Finds all that a function can read from outside, by following its bytecode through the values.

A path, such as `config.rate` or `table[3]`, reads only what it names. The value that it ends in is
followed whole: every item of a container, and each attribute of an object that some code names.
"""

import abc
import builtins
import enum
import functools
import gc
import logging
import operator
import sys
import types
import typing
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from normcupy._base.code_builder import CodeBuilder
from normcupy._fuse.bytecode import Access, Path, Summary, Taking, summary_of

MISSING = object()
# What these modules hold does not change, and their functions depend on their arguments alone.
PURE_MODULES = (
    *("builtins", "math", "operator", "_operator", "functools", "_functools", "itertools", "abc"),
    *("collections", "dataclasses", "numbers", "types", "typing", "warnings", "_warnings"),
    *("enum", "normcupy", "numpy", "ml_dtypes", "jax.numpy", "jax._src.numpy"),
    "jax._src.dtypes",
)
FRAMEWORKS = ("torch", "jax", "cupy")  # Their classes do not change either.
# Code that has one of these names may read an attribute without naming it.
_REFLECTIVE = {"getattr", "hasattr", "setattr", "vars", "dir", "__dict__", "__getattribute__"}
_REFLECTIVE |= {"attrgetter", "methodcaller", "asdict", "astuple", "replace", "format"}
_REFLECTIVE |= {"__match_args__"}
_COMPARED = (int, float, complex, str, bytes, range, np.generic, np.dtype)
_INERT = (types.NoneType, types.NotImplementedType, types.EllipsisType, logging.Logger)
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_GETTERS = (operator.attrgetter, operator.methodcaller)
_CONTAINERS = (dict, list, tuple, set, frozenset, OrderedDict, defaultdict)
_OPEN_TYPES = (object, types.SimpleNamespace, abc.ABC, typing.Generic, *_CONTAINERS)
_WRITTEN_IN_C = (types.WrapperDescriptorType, types.MethodDescriptorType, types.BuiltinFunctionType)

# The expressions that read a value, from its holder and a key.
ENTRY, ITEM, ATTRIBUTE = "{}.get({}, missing)", "{}[{}]", "getattr({}, {}, missing)"
LENGTH, KEYS, MEMBERS, CELL = "len({})", "(*{},)", "frozenset({})", "{}.cell_contents"


class Read(NamedTuple):
    expression: str
    holder: Any
    key: Any
    value: Any

    def now(self) -> Any:
        """Reads the value again."""
        try:
            return reader(self.expression)(self.holder, self.key)
        except Exception:
            return MISSING


@functools.cache
def reader(expression: str) -> Callable[[Any, Any], Any]:
    code = CodeBuilder("read", ["holder", "key"])
    code.bind("missing", MISSING)
    code.add(f"return {expression.format('holder', 'key')}")
    return code.function()


@functools.lru_cache(1024)
def is_within(module: Any, packages: tuple[str, ...]) -> bool:
    is_named = isinstance(module, str) and "random" not in module.split(".")
    return is_named and any(f"{module}.".startswith(f"{each}.") for each in packages)


def is_same(a: Any, b: Any) -> bool:
    """Whether two values act alike. So 0.0 is not -0.0, and 1 is not True."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(is_same, a, b)))
    if isinstance(a, float | np.floating):
        return float(a).hex() == float(b).hex()
    return isinstance(a, (*_COMPARED, *_METHODS, frozenset)) and bool(a == b)


def _has_hidden_state(kind: type) -> bool:
    bases = (each for each in kind.__mro__ if each not in _OPEN_TYPES)
    return any(isinstance(each, _WRITTEN_IN_C) for base in bases for each in vars(base).values())


def _is_fixed(value: Any) -> bool:
    """Whether a value has no state to follow. A NumPy record has, since it is a view of its
    array."""
    if isinstance(value, _COMPARED):
        return not (isinstance(value, np.void) or hasattr(value, "__dict__"))
    is_dtype = type(value) is getattr(sys.modules.get("torch"), "dtype", None)
    return is_dtype or value is MISSING or isinstance(value, _INERT)


def _parts_of_member(name: str, member: Any) -> list[Any] | None:
    """Gives the values to follow from a class's member, or None for what Python itself keeps in a
    class."""
    if isinstance(member, staticmethod | classmethod):
        return [member.__func__]
    if isinstance(member, property):
        return [member.fget]
    if name.startswith("__"):
        return [member] if isinstance(member, types.FunctionType) and name != "__repr__" else None
    is_slot = hasattr(type(member), "__set__") and _has_hidden_state(type(member))
    return None if is_slot or name == "_abc_impl" else [member]


class Walk(abc.ABC):
    """Collects `reads`. A subclass says where the walk ends, and what to do there."""

    def __init__(self) -> None:
        self.reads: dict[tuple[str, int, Any], Read] = {}
        self._pending: list[Any] = []
        self._seen: dict[Any, Any] = {}
        self._names: set[str] = set()
        self._is_reflective = False
        # What to do if some code turns out to have a name, or with the key None, to be reflective.
        self._waiting: dict[str | None, list[Callable[[], Any]]] = defaultdict(list)

    @abc.abstractmethod
    def _is_library(self, module: Any) -> bool:
        """Whether the functions of the module of this name are left unread."""

    @abc.abstractmethod
    def _is_read_whole(self, kind: type) -> bool:
        """Whether unread code may use any attribute of this class's objects."""

    @abc.abstractmethod
    def _follow_opaque(self, value: Any) -> None:
        """Deals with a value whose state Python does not show."""

    @abc.abstractmethod
    def _may_run(self, getter: types.FunctionType) -> bool:
        """Whether a property is read by running it, and not by following its code."""

    def _read(self, expression: str, holder: Any, key: Any, value: Any) -> Any:
        read = Read(expression, holder, key, value)
        return self.reads.setdefault((expression, id(holder), key), read).value

    def _attribute(self, holder: Any, name: str) -> Any:
        return self._read(ATTRIBUTE, holder, name, getattr(holder, name, MISSING))

    def _entry(self, holder: Mapping[Any, Any], key: Any) -> Any:
        return self._read(ENTRY, holder, key, holder.get(key, MISSING))

    def _is_new(self, *values: Any) -> bool:
        return self._seen.setdefault(tuple(map(id, values)), values) is values

    def _learn(self, names: Iterable[str]) -> None:
        """Notes names that the code uses, and follows the attributes that have them."""
        new = {*names} - self._names
        self._names |= new
        self._is_reflective |= not _REFLECTIVE.isdisjoint(new)
        for name in (*new, None) if self._is_reflective else new:
            for action in self._waiting.pop(name, ()):
                action()

    def _once_named(self, names: Iterable[str | None], action: Callable[[], Any]) -> None:
        """Runs the action when code has one of the names. None stands for a reflective one."""
        for name in names:
            if name in self._names or (name is None and self._is_reflective):
                action()
                return
            self._waiting[name].append(action)

    def _follow_named(
        self, read: Callable[[Any, str], Any], holder: Any, name: str, *others: None
    ) -> None:
        self._once_named((name, *others), lambda: self._pending.append(read(holder, name)))

    def _follow(self, value: Any) -> None:
        """Reads all that the function could reach from a value."""
        if type(value) is str:
            self._learn([value])
        if _is_fixed(value) or not self._is_new(value):
            return
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            self._learn(_REFLECTIVE & {value.__name__})  # The code may have another name for it.
        if isinstance(value, types.ModuleType):
            self._follow_module(value)
        elif isinstance(value, enum.Enum):
            names = (name for name in vars(value) if not name.startswith("_"))
            self._pending += [type(value), value.value, *(self._attribute(value, n) for n in names)]
        elif isinstance(value, type):
            self._follow_class(value)
        elif isinstance(value, types.FunctionType):
            self._follow_function(value)
        elif isinstance(value, functools.partial):
            self._pending.append(value.keywords)
            if isinstance(value.func, types.FunctionType):
                self._follow_function(value.func, value.args)
            else:
                self._pending += [value.func, value.args]
        elif isinstance(value, types.MethodType) and type(value.__func__) is types.FunctionType:
            self._follow_function(value.__func__, [value.__self__])
        elif isinstance(value, _METHODS):
            self._follow_builtin(value)
        elif isinstance(value, _GETTERS):
            self._learn([type(value).__name__])
            self._pending += gc.get_referents(value)
        elif _has_hidden_state(type(value)):
            self._follow_opaque(value)
        else:
            self._follow_object(value)

    def _follow_builtin(self, function: Any) -> None:
        owner = None if getattr(function, "__module__", None) else function.__self__
        self._pending += [getattr(function, "__func__", None), owner]

    def _follow_module(self, module: types.ModuleType) -> None:
        if not is_within(module.__name__, PURE_MODULES):
            others = () if is_within(module.__name__, FRAMEWORKS) else (None,)
            for name in dir(module):
                if not name.startswith("__"):
                    self._follow_named(self._attribute, module, name, *others)

    def _follow_items(self, holder: Any, items: Iterable[tuple[Any, Any]]) -> None:
        self._read(LENGTH, holder, None, len(holder))
        self._pending += [self._read(ITEM, holder, *each) for each in items]
        if isinstance(holder, Mapping) and holder:  # The keys' order counts too.
            self._pending += self._read(KEYS, holder, None, (*holder,))

    def _follow_object(self, value: Any) -> None:
        if isinstance(value, tuple | frozenset):
            self._pending += value
        elif isinstance(value, dict):
            self._follow_items(value, value.items())
            if isinstance(value, defaultdict):
                self._pending.append(self._attribute(value, "default_factory"))
        elif isinstance(value, list):
            self._follow_items(value, enumerate(value))
        elif isinstance(value, set):
            self._pending += self._read(MEMBERS, value, None, frozenset(value))
        if type(value) not in _CONTAINERS:
            self._follow_attributes(value)

    def _follow_attributes(self, value: Any) -> None:
        kind = self._read("type({})", value, None, type(value))
        bases = (each for each in kind.__mro__ if each not in _OPEN_TYPES)
        members = {name: each for base in bases for name, each in vars(base).items()}
        slots = [name for name, each in members.items() if type(each) is types.MemberDescriptorType]
        own = self._attribute(value, "__dict__") if hasattr(value, "__dict__") else {}
        self._pending.append(kind)
        if self._is_read_whole(kind):
            self._pending += [*(self._attribute(value, name) for name in slots), own]
            return
        if hasattr(value, "__dict__"):
            self._follow_names(own)
            hidden = (name for name in members if not name.startswith("__") and name not in slots)
            for name in {*own, *hidden}:  # An attribute that is set later would hide a member.
                self._follow_named(self._entry, own, name, None)
        for name in slots:
            self._follow_named(self._attribute, value, name, None)

    def _follow_names(self, namespace: Mapping[str, Any]) -> None:
        self._read(LENGTH, namespace, None, len(namespace))

    def _follow_class(self, kind: type) -> None:
        self._pending += [type(kind), *(kind if issubclass(kind, enum.Enum) else ())]
        # A base that is left unread may call any method.
        bases = [each for each in kind.__mro__ if each not in _OPEN_TYPES]
        own = [each for each in bases if not self._is_library_class(each)]
        for base in own:
            members = vars(base)
            self._follow_names(members)
            for name, member in members.items():
                if issubclass(base, enum.Enum) and name.endswith("_") and name[1] != "_":
                    continue  # The enum module keeps its own tables under such names.
                if (parts := _parts_of_member(name, member)) is not None:
                    action = functools.partial(self._follow_member, members, name, parts)
                    if name.startswith("__") or own != bases:
                        action()
                    else:
                        self._once_named((name, None), action)

    def _is_library_class(self, kind: type) -> bool:
        return self._is_library(kind.__module__) or is_within(kind.__module__, FRAMEWORKS)

    def _follow_member(self, members: Mapping[str, Any], name: str, parts: list[Any]) -> None:
        self._read(ITEM, members, name, members[name])
        self._pending += parts

    def _follow_function(
        self, function: types.FunctionType, bound: Sequence[Any] = (), arguments: Sequence[Any] = ()
    ) -> None:
        """`bound` has the first arguments, which a method or a partial holds. `arguments` are the
        rest, if it has one call and they are known."""
        if not arguments and not self._is_new(function, *bound, None):
            return
        if self._is_library(function.__globals__.get("__name__")):
            self._pending += [*vars(function).values(), *bound]  # what it wraps or dispatches to
            return
        code = self._read("{}.__code__", function, None, function.__code__)
        summary = summary_of(code)
        self._learn({*summary.names, *(each for each in summary.literals if type(each) is str)})
        self._follow_defaults(function)
        self._once_named([None], lambda: self._pending.append(vars(function)))
        self._pending += [vars(function)] if vars(function) else []
        parameters = code.co_varnames[: code.co_argcount]
        is_unnamed = not summary.names.isdisjoint(("super", "locals", "vars"))
        self._pending += bound if is_unnamed else bound[len(parameters) :]
        held = dict(zip(parameters, bound, strict=False))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        given = dict(zip(parameters, (*bound, *arguments), strict=False))

        def variable(name: str) -> Any:
            if name not in cells:
                return given.get(name, MISSING)
            return self._read(CELL, cells[name], None, Read(CELL, cells[name], None, None).now())

        for path in self._paths(function, summary):
            if path.is_global:
                value = self._entry(function.__globals__, path.name)
                if value is MISSING and not callable(value := getattr(builtins, path.name, None)):
                    value = self._attribute(builtins, path.name)
            elif path.name in cells:
                value = variable(path.name)
            elif path.name in held:
                value = held[path.name]
            else:
                continue
            is_steady = path.place[0] is code  # An inner function may have other variables.
            known = (
                (lambda n: MISSING if n in summary.assigned else variable(n)) if is_steady else None
            )
            self._follow_path(value, path, known)

    def _paths(self, function: types.FunctionType, summary: Summary) -> Iterable[Path]:
        return summary.paths

    def _follow_defaults(self, function: types.FunctionType) -> None:
        self._pending += self._defaults(function)

    def _defaults(self, function: types.FunctionType) -> list[Any]:
        values = [*(function.__defaults__ or ())]
        if values:
            self._read("{}.__defaults__", function, None, function.__defaults__)
        if keywords := function.__kwdefaults__:
            self._read("{}.__kwdefaults__", function, None, keywords)
            values += [self._read(ITEM, keywords, *each) for each in keywords.items()]
        return values

    def _follow_path(self, value: Any, path: Path, variable: Callable[[str], Any] | None) -> None:
        """Only what the path ends in is followed whole, so the rest of an object may change."""
        for access in path.accesses:
            if access.taking == Taking.ITEM_AT_VARIABLE:
                key = variable(access.key) if variable else MISSING
                if type(key) not in (int, str):
                    break
                access = Access(Taking.ITEM, key)
            try:
                value = self._step(value, access)
            except Exception:  # The function may never run this access.
                break
            if value is MISSING:
                break
        self._end_path(value, path)

    def _end_path(self, value: Any, path: Path) -> None:
        self._pending.append(value)

    def _step(self, holder: Any, access: Access) -> Any:
        """Gives what the access takes, or MISSING if that needs no more following. It raises if the
        holder must be followed whole."""
        taking, key = access
        if taking == Taking.GET and type(holder) is dict:
            self._pending.append(self._entry(holder, key))
            return MISSING
        if taking == Taking.GET:
            key = "get"
        elif taking == Taking.ITEM:
            if type(holder) is dict:
                return self._entry(holder, key)
            if not (
                key in holder if isinstance(holder, Mapping) else isinstance(holder, list | tuple)
            ):
                raise LookupError(key)
            return self._read(ITEM, holder, key, holder[key])
        if isinstance(holder, list | set) and key in ("append", "extend", "add"):
            return MISSING
        if isinstance(holder, types.ModuleType) and is_within(holder.__name__, PURE_MODULES):
            return getattr(holder, key, MISSING)
        member = getattr(type(holder), key, None)
        getter = member.fget if isinstance(member, property) else None
        if isinstance(getter, types.FunctionType) and not self._may_run(getter):
            self._pending.append(types.MethodType(getter, holder))
            return MISSING
        return self._attribute(holder, key)
