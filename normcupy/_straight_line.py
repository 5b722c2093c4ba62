"""Writes a function with no loop or look-up left in it, as `dataclasses` writes an `__init__`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any


def listed(expressions: Iterable[str]) -> str:
    """The text of a tuple."""
    return f"({''.join(f'{each}, ' for each in expressions)})"


@functools.lru_cache(256)
def _compiled(text: str) -> Callable[..., Any]:
    namespace: dict[str, Any] = {}
    exec(compile(text, "<normcupy routine>", "exec"), namespace)
    return namespace["with_constants"]


class StraightLine:
    """Values are bound, never pasted into the text, so calls that differ in sizes share it."""

    def __init__(self, *parameters: str) -> None:
        self._parameters = parameters
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {}

    def bind(self, name: str, value: Any) -> str:
        bound = self._constants.setdefault(name, value)
        assert bound is value, f"{name} is taken"
        return name

    def add(self, line: str) -> None:
        self._lines.append(line)

    def require(self, condition: str) -> None:
        """The function returns None here unless this holds."""
        self.add(f"if not ({condition}): return None")

    @contextlib.contextmanager
    def borrowing(self, names: str, make: Callable[[], Any]) -> Iterator[None]:
        """The lines added meanwhile find in `names` something from `make` that no other thread is
        using. It is kept for later calls."""
        number = len(self._lines)
        spare, new = self.bind(f"spare_{number}", []), self.bind(f"make_{number}", make)
        self.add(f"try: {names} = borrowed_{number} = {spare}.pop()")
        self.add(f"except IndexError: {names} = borrowed_{number} = {new}()")
        yield
        self.add(f"{spare}.append(borrowed_{number})")

    def function(self) -> Callable[..., Any]:
        lines = [
            f"def with_constants({', '.join(self._constants)}):",
            f"  def routine({', '.join(self._parameters)}):",
            *(f"    {line}" for line in self._lines),
            "  return routine",
        ]
        return _compiled("\n".join(lines))(**self._constants)
