"""Reads a module's state for a trace, and writes the function that reads it again for each call."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from normcupy._code_builder import CodeBuilder, listed

MISSING = ...  # what an absent attribute reads as


@dataclass(eq=False)
class Source:
    """A value of the trace, and the variable that holds it in the guard."""

    name: str
    value: Any
    route: tuple[Any, ...] = ()  # the attributes and keys that lead to it


class Guards:
    """Each line is written once, however often the ways through the code read the same thing."""

    def __init__(self, module: Any, arguments: Iterable[Any]) -> None:
        self._code = CodeBuilder("guard", ["module", "arguments"])
        self._constants: dict[Hashable, str] = {}
        self._sources: dict[str, Source] = {}
        self._required: set[str] = set()
        self._arguments = list(arguments)
        self.module = Source("module", module, ("module",))

    def constant(self, value: Any) -> str:
        key = value if type(value) is str else id(value)
        if key not in self._constants:
            self._constants[key] = self._code.bind(f"constant_{len(self._constants)}", value)
        return self._constants[key]

    def fixed(self, value: Any) -> Source:
        """An object that cannot be swapped for another, though what it holds may be."""
        return Source(self.constant(value), value)

    def _read(self, expression: str, get: Callable[[], Any], route: tuple[Any, ...]) -> Source:
        if expression not in self._sources:
            name = f"read_{len(self._sources)}"
            self._sources[expression] = Source(name, get(), route)
            self._code.add(f"{name} = {expression}")
        return self._sources[expression]

    def argument(self, place: int) -> Source:
        return self._read(f"arguments[{place}]", lambda: self._arguments[place], (place,))

    def _table(self, owner: Source, name: str) -> str:
        return self._read(f"{owner.name}.{name}", lambda: None, (*owner.route, name)).name

    def attribute(self, owner: Source, name: str) -> Source:
        expression = f"getattr({owner.name}, {self.constant(name)}, ...)"
        if getattr(type(owner.value), "__getattr__", None) is nn.Module.__getattr__:
            for table in ("_parameters", "_modules"):
                if name in getattr(owner.value, table):
                    # nn.Module finds these only after a failed look-up, which is slow.
                    key = self.constant(name)
                    held, own = (self._table(owner, each) for each in (table, "__dict__"))
                    is_held = f"{key} in {held} and {key} not in {own}"
                    expression = f"{held}[{key}] if {is_held} else {own}.get({key}, ...)"
        route = (*owner.route, name)
        return self._read(expression, lambda: getattr(owner.value, name, MISSING), route)

    def item(self, owner: Source, key: int | str) -> Source:
        if isinstance(key, str):
            present = key in owner.value
            self.require(f"({self.constant(key)} in {owner.name}) is {present}")
        expression = f"{owner.name}[{key if type(key) is int else self.constant(key)}]"
        return self._read(expression, lambda: owner.value[key], (*owner.route, key))

    def require(self, condition: str) -> None:
        if condition not in self._required:
            self._required.add(condition)
            self._code.require(condition)

    def same_object(self, source: Source) -> None:
        self.require(f"{source.name} is {self.constant(source.value)}")

    def same_type(self, source: Source) -> None:
        if source is not self.module:  # whose class `patch` itself changes
            self.require(f"type({source.name}) is {self.constant(type(source.value))}")

    def same_value(self, source: Source) -> None:
        self.same_type(source)
        self.require(f"{source.name} == {self.constant(source.value)}")

    def same_kind(self, source: Source, kind: Any) -> bool:
        """Gives `isinstance(value, kind)`, and guards on it."""
        holds = isinstance(source.value, kind)
        self.require(f"{'' if holds else 'not '}isinstance({source.name}, {self.constant(kind)})")
        return holds

    def same_answer(self, source: Source, function: Callable[..., Any], *names: str) -> Any:
        """Gives `function(value, *names)`, which must be a plain value, and guards on it."""
        answer = function(source.value, *names)
        arguments = listed([source.name, *map(self.constant, names)])
        self.require(f"{self.constant(function)}{arguments} == {self.constant(answer)}")
        return answer

    def function(self, names: Iterable[str]) -> Callable[..., Any]:
        """From a module and a call's arguments it gives these variables, or None."""
        self._code.add(f"return {listed(names)}")
        return self._code.function()

    def release(self) -> None:
        """Stand-ins form cycles, which would keep the model alive until the next collection."""
        self._arguments.clear()
        for source in (self.module, *self._sources.values()):
            source.value = None
