"""The programs that stand in for one module's method: one for each state that it has been in."""

import copy
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from normcupy.torch._patch.candidates import Kind
from normcupy.torch._patch.program import Program
from normcupy.torch._patch.report import PatchReport
from normcupy.torch._patch.trace import trace

_MOST_PROGRAMS = 8  # for each set of absent arguments; a module that changes more runs its own code
_MOST_FORESEEN = 4  # arguments whose every combination of None and tensor is traced at once

Absent = tuple[bool, ...]  # for each argument, whether it is None


class Shared(dict[tuple[type, Absent], list[Program]]):
    """The latest programs of each class, so that like layers are traced once and compile once."""


class Programs:
    """It holds no module, and so serves a module's shallow copies too."""

    def __init__(
        self, original: type, kind: Kind, shared: Shared, report: PatchReport | None, name: str
    ) -> None:
        self.method, self._original, self._kind = kind.method, original, kind
        self._shared, self._report, self._name = shared, report, name
        signature = inspect.signature(getattr(original, kind.method), follow_wrapped=False)
        named = [
            each
            for each in list(signature.parameters.values())[1:]
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        self._names = tuple(each.name for each in named)
        self._positional = sum(each.kind is not each.KEYWORD_ONLY for each in named)
        self._defaults = tuple(
            ... if each.default is each.empty else each.default for each in named
        )
        self._programs: dict[Absent, list[Program]] = {}

    def __deepcopy__(self, memo: Any) -> "Programs":
        duplicate = copy.copy(self)
        duplicate._programs = {absent: list(each) for absent, each in self._programs.items()}
        duplicate._report = None
        return duplicate

    def prepare(self, module: nn.Module) -> tuple[str, bool]:
        """Traces the likely calls, since none can be traced under torch.compile. Gives what the
        report says, and whether anything fuses."""
        tensor = torch.empty(0, device="meta")
        choices = [
            (tensor, None) if 0 < place <= _MOST_FORESEEN else (tensor if is_tensor else default,)
            for place, default in enumerate(self._defaults)
            for is_tensor in [place == 0 or default is ...]
        ]
        found = [self._find(module, arguments) for arguments in itertools.product(*choices)]
        fusing = [program for program in found if program.run]
        return (fusing or found)[0].description, bool(fusing)

    def _find(self, module: nn.Module, arguments: Sequence[Any]) -> Program:
        absent = tuple(each is None for each in arguments)
        shared = self._shared.setdefault((self._original, absent), [])
        program = next((p for p in shared if p.guard(module, arguments) is not None), None)
        if program is None:
            keywords = self._names[self._positional :]
            program = trace(module, self._original, self._kind, arguments, keywords)
            shared[:] = [program, *shared][:_MOST_PROGRAMS]
        self._programs.setdefault(absent, []).append(program)
        return program

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any] | None:
        rest = self._names[len(args) :]
        if len(args) > self._positional or any(name not in rest for name in kwargs):
            return None
        defaults = self._defaults[len(args) :]
        return (*args, *[kwargs.get(name, d) for name, d in zip(rest, defaults, strict=True)])

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The method's result, or NotImplemented where its own code must run."""
        complete = not kwargs and len(args) == self._positional == len(self._names)
        arguments = args if complete else self._bind(args, kwargs)
        if arguments is None:
            return self.note("it was given arguments that its signature does not name")
        known = self._programs.get(tuple([each is None for each in arguments]), ())
        for program in known:
            inputs = program.guard(module, arguments)
            if inputs is not None:
                break
        else:
            if torch.compiler.is_dynamo_compiling():
                return NotImplemented
            if len(known) >= _MOST_PROGRAMS:
                return self.note("the attributes that its code reads keep changing")
            program = self._find(module, arguments)
            inputs = program.guard(module, arguments)
        if program.run is None or inputs is None:
            return self.note(program.description)
        return program.run(self, *inputs)

    def note(self, reason: str) -> Any:
        """Tells the report that a call runs the module's own code."""
        if not torch.compiler.is_dynamo_compiling() and self._report is not None:
            self._report.left[self._name] = f"a call ran its own code: {reason}"
        return NotImplemented
