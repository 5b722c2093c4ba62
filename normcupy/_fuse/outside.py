"""A snapshot of all that a fused function can read from outside, and guards that it still holds.

The function runs on the real values. Its trace stays good until one of them changes. Where a value
has state that cannot be compared, as a clock or a generator has, the snapshot is not complete, and
the function is traced at each call.
"""

import copy
import functools
import itertools
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from normcupy._base.code_builder import CodeBuilder
from normcupy._fuse.bytecode import Access, Path, Summary, summary_of
from normcupy._fuse.promotion import number_type
from normcupy._fuse.reads import (
    ENTRY,
    FRAMEWORKS,
    ITEM,
    KEYS,
    MISSING,
    PURE_MODULES,
    Read,
    Walk,
    is_same,
    is_within,
)

_VERSIONS_KEPT = 8  # Dynamo keeps this many graphs of a frame.
_IMPURE_BUILTINS = (eval, exec, globals, input, open, __import__)
# NumPy is taken to be pure, but for what has these names.
_IMPURE_NAMES = {"random", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "datetime64"}
_IMPURE_NAMES |= {"geterr", "get_printoptions"}
_ARRAY_TESTS = ("ndarray", "Tensor", "Parameter", "Array", "Tracer", "is_tensor")


class Snapshot(Walk):
    most_reads: float = 512  # Beyond this, tracing again is not much slower than comparing.

    def __init__(self, *roots: Any, has_changed: bool = False) -> None:
        """The roots are the function, and those of its arguments that are constants. `has_changed`
        says that an earlier snapshot of them no longer holds."""
        super().__init__()
        self._has_changed = has_changed
        self.is_complete = True
        self.needs_numbers = False  # whether it must get real numbers, and no symbols for them
        self.uses_autograd = False  # whether it may change torch's grad mode
        self.array_tests: set[tuple[types.CodeType, int | None]] = set()  # their code and line
        self.type_calls: set[tuple[types.CodeType, int | None]] = set()
        self._literals: set[tuple[type, Any]] = set()
        self._numbers: set[int] = set()  # the ids of those that were read
        self._added_to: set[int] = set()  # the ids of lists and sets
        self._pending += roots
        while self._pending and len(self.reads) <= self.most_reads:
            self._follow(self._pending.pop())
        self.is_complete &= not self._pending
        self.needs_numbers |= any(id(each.holder) in self._added_to for each in self.reads.values())
        self._waiting.clear()

    def with_numbers(self, numbers: Iterable[Any]) -> "Snapshot":
        """Gives a copy with the same reads, for a trace that takes these arguments as constants."""
        other = copy.copy(self)
        other._numbers = self._numbers.union(map(id, numbers))
        return other

    def may_change(self, number: Any) -> bool:
        """Whether a number that the function uses may be another in its next trace.

        A wrong answer costs a kernel, and changes no result. Python shares small ints, so one that
        equals a literal is taken for it.
        """
        was_read = id(number) in self._numbers and not isinstance(number, int)
        is_literal = (type(number), number) in self._literals and not was_read
        return not is_literal and (bool(self._numbers) or not self.is_complete)

    def _add_literals(self, values: Iterable[Any]) -> None:
        self._literals.update((type(each), each) for each in values if number_type(each))

    def write_guards(self, code: CodeBuilder, enforced: str = "True") -> None:
        """Writes guards that return None if anything has changed, provided that `enforced` is
        true."""
        if not self.reads:
            return
        code.bind("missing", MISSING)
        code.bind("is_same", is_same)
        tests = " and ".join(_test(code, *each) for each in enumerate(self.reads.values()))
        code.add(f"try: is_current = {tests}")
        code.add("except Exception: is_current = False")
        code.add(f"if not is_current and {enforced}: return None")

    @functools.cached_property
    def is_current(self) -> Callable[[], bool | None]:
        code = CodeBuilder("is_current", [])
        self.write_guards(code)
        code.add(f"return {self.is_complete}")
        return code.function()

    def _is_library(self, module: Any) -> bool:
        return is_within(module, PURE_MODULES)

    def _is_read_whole(self, kind: type) -> bool:
        return any(map(self._is_library_class, kind.__mro__[:-1]))

    def _may_run(self, getter: types.FunctionType) -> bool:
        return self._is_library(getter.__module__) or not summary_of(getter.__code__).writes

    def _follow(self, value: Any) -> None:
        if (found := number_type(value)) and found.category:
            self._numbers.add(id(value))
        super()._follow(value)

    def _follow_opaque(self, value: Any) -> None:
        """A cache is not pure, since it can be cleared, and what it holds can be changed."""
        module = getattr(value, "__module__", None) or type(value).__module__
        is_cache = isinstance(value, functools._lru_cache_wrapper)
        self.is_complete &= callable(value) and self._is_library(module) and not is_cache
        if isinstance(value, np.ufunc):  # One from `frompyfunc` hides the function that it calls.
            self.is_complete &= not all(each.endswith("O") for each in value.types)
        self._pending.append(getattr(value, "__wrapped__", None))

    def _follow_builtin(self, function: Any) -> None:
        module = getattr(function, "__module__", None)
        self.is_complete &= module is None or self._is_library(module)
        self.is_complete &= function not in _IMPURE_BUILTINS
        super()._follow_builtin(function)

    def _follow_module(self, module: types.ModuleType) -> None:
        if is_within(module.__name__, PURE_MODULES + FRAMEWORKS):
            super()._follow_module(module)
        else:
            self.is_complete = False

    def _follow_items(self, holder: Any, items: Iterable[tuple[Any, Any]]) -> None:
        if len(holder) > self.most_reads:
            self.is_complete = False
        else:
            super()._follow_items(holder, items)

    def _follow_class(self, kind: type) -> None:
        for base in kind.__mro__:
            self.uses_autograd |= is_within(base.__module__, ("torch.autograd",))
            if not self._is_library_class(base):
                made_by = vars(base).get("__new__")
                self.is_complete &= not isinstance(made_by, types.BuiltinFunctionType)
        super()._follow_class(kind)

    def _follow_function(
        self, function: types.FunctionType, bound: Sequence[Any] = (), arguments: Sequence[Any] = ()
    ) -> None:
        self._add_literals((function.__kwdefaults__ or {}).values())
        super()._follow_function(function, bound, arguments)

    def _paths(self, function: types.FunctionType, summary: Summary) -> Iterable[Path]:
        self._add_literals(summary.literals)
        self.needs_numbers |= summary.inspects or summary.writes
        self.is_complete &= _IMPURE_NAMES.isdisjoint(summary.names)
        self.is_complete &= all(map(self._is_library, summary.imports))
        if not is_within(function.__module__, FRAMEWORKS):
            self.type_calls.update(p.place for p in summary.paths if p[:2] == (True, "type"))
        return summary.paths

    def _follow_defaults(self, function: types.FunctionType) -> None:
        """A number counts as a literal until something has changed."""
        values = self._defaults(function)
        self._add_literals(values)
        self._pending += [each for each in values if self._has_changed or not number_type(each)]

    def _step(self, holder: Any, access: Access) -> Any:
        value = super()._step(holder, access)
        if value is MISSING and isinstance(holder, list | set):
            self._added_to.add(id(holder))
        is_pure = isinstance(holder, types.ModuleType) and self._is_library(holder.__name__)
        if is_pure and number_type(value):
            self._add_literals([value])
            return MISSING
        return value

    def _end_path(self, value: Any, path: Path) -> None:
        if _tests_for_arrays(value):
            self.array_tests.add(path.place)
        super()._end_path(value, path)


def _test(code: CodeBuilder, place: int, read: Read) -> str:
    """Gives the quickest test that a read gives what it gave before."""
    expression, holder, key, value = read
    if expression == ENTRY and value is not MISSING and type(holder) is dict:
        expression = ITEM
    names = [code.bind(f"of{place}", holder)]
    if expression.count("{}") == 2:
        names.append(code.bind(f"at{place}", key))
    text, old = expression.format(*names), code.bind(f"old{place}", value)
    if expression == KEYS and all(type(each) is str for each in value):
        return f"{text} == {old}"
    return f"({text} is {old} or is_same({text}, {old}))"


def _tests_for_arrays(value: Any) -> bool:
    """Whether it is an array's class, a tuple or union that holds one, or `is_tensor`."""
    if isinstance(value, type | types.FunctionType):
        return value.__name__ in _ARRAY_TESTS
    members = value if isinstance(value, tuple) else typing.get_args(value)
    return any(map(_tests_for_arrays, members))


def watch_for(function: Callable[..., Any]) -> types.ModuleType:
    """Makes a module whose `snapshot` is always current, and whose `version` numbers that snapshot.
    The version is empty if there is no complete one, and `changes` counts the earlier ones.

    Dynamo reads a module's attributes without tracing how they are found.
    """
    known: list[tuple[str, Snapshot]] = []
    versions = itertools.count()

    def attribute(name: str) -> Any:
        if name not in ("version", "snapshot"):
            raise AttributeError(name)
        found = next((each for each in known if each[1].is_current()), None)
        if found is None:
            snapshot = Snapshot(function)
            vars(watch)["changes"] = count = next(versions)
            found = str(count) if snapshot.is_current() else "", snapshot
            known[:] = [found, *known][:_VERSIONS_KEPT]
        return found[name == "snapshot"]

    watch = types.ModuleType("outside")
    vars(watch).update(__getattr__=attribute, changes=0)
    return watch
