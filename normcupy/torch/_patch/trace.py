"""Traces a module's method into a graph for each way through it, and makes a program of those."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from normcupy.torch._patch import children
from normcupy.torch._patch.candidates import Kind, is_norm
from normcupy.torch._patch.guards import Guards, Source
from normcupy.torch._patch.program import Path, Program, write_program
from normcupy.torch._patch.sandbox import Sandbox
from normcupy.torch._patch.symbolic import Recorder, Unsupported
from normcupy.torch._regions import find_regions
from normcupy.torch._regions.nodes import call_module, has_effects, mutates

_MOST_PATHS = 64
_SYMBOLIC_ARGUMENTS = (torch.Tensor, int, float, str, torch.dtype)


Route = tuple[Any, ...]


class _NotInlinable(Exception):
    """Its argument is the child's route."""


class _Tracer:
    def __init__(self, guards: Guards, arguments: int, opaque: Collection[Route]) -> None:
        """The children in `opaque` are to be called, not traced."""
        self.guards, self._arguments, self._opaque = guards, arguments, opaque
        self._inlined: dict[Route, bool] = {}  # whether each is a norm; transparent ones aside
        self.hooked = False

    def paths(self, original: type, method: str, keywords: Sequence[str]) -> list[Path]:
        paths: list[Path] = []
        pending: list[list[bool]] = [[]]
        while pending:
            if len(paths) == _MOST_PATHS:
                raise Unsupported("has too many branches")
            outcomes = pending.pop()
            recorder = Recorder(outcomes)
            paths.append(self._path(recorder, original, method, keywords))
            taken = recorder.outcomes
            pending += [[*taken[:place], False] for place in range(len(outcomes), len(taken))]
        return paths

    def _path(
        self, recorder: Recorder, original: type, method: str, keywords: Sequence[str]
    ) -> Path:
        self._sandbox = Sandbox(self.guards, recorder, self._call_child)
        try:
            values = [self._argument(self.guards.argument(i)) for i in range(self._arguments)]
            positional = len(values) - len(keywords)
            named = dict(zip(keywords, values[positional:], strict=True))
            module = self.guards.module
            result = self._sandbox.run_method(module, original, method, values[:positional], named)
            if any(map(mutates, recorder.graph.nodes)):
                self._sandbox.require_no_hooks("works in place")
            recorder.graph.output(recorder.unwrapped(result))
        except _NotInlinable:
            raise
        except Exception as error:
            # The module's own code can take over if nothing has happened yet, or just to raise.
            raises = isinstance(error, ValueError | AssertionError)
            if not raises and any(map(has_effects, recorder.graph.nodes)):
                raise
            return Path(recorder.graph, [], _reason(error))
        return Path(recorder.graph, find_regions(recorder.graph), None)

    def _argument(self, source: Source) -> Any:
        if source.value is None:
            return None
        if not self.guards.same_kind(source, _SYMBOLIC_ARGUMENTS):
            raise Unsupported("lacks an argument, or has one that is not a tensor or a number")
        return self._sandbox.recorder.input(source.name)

    def _call_child(self, source: Source, args: Any, kwargs: Any) -> Any:
        child, guards, sandbox = source.value, self.guards, self._sandbox
        recorder = sandbox.recorder
        if source.route not in self._opaque and children.is_small(child):
            guards.same_type(source)
            if not guards.same_answer(source, children.has_hooks):
                if not guards.same_answer(source, children.is_wrapped):
                    return self._inline(source, args, kwargs)
                if guards.same_answer(source, children.only_moves_inputs) and not kwargs:
                    hook = guards.attribute(source, "_hf_hook")
                    device = sandbox.wrap(guards.attribute(hook, "execution_device"))
                    return self._inline(source, [each.to(device=device) for each in args], {})
            self.hooked = True
        sandbox.called.append(source)
        return recorder.record(call_module, recorder.input(source.name), *args, **kwargs)

    def _inline(self, source: Source, args: Any, kwargs: Any) -> Any:
        recorder, kind = self._sandbox.recorder, type(source.value)
        if kind not in children.TRANSPARENT:
            self._inlined[source.route] = is_norm(source.value)
        recorder.owner, outer = source.route, recorder.owner
        try:
            original = children.unpatched(kind, "forward")
            return self._sandbox.run_method(source, original, "forward", args, kwargs)
        except Exception as error:
            raise _NotInlinable(source.route) from error
        finally:
            recorder.owner = outer

    def needless(self, paths: Sequence[Path]) -> set[Route]:
        """The inlined children that add nothing to a region. A norm has its own region anyway."""
        matches = (match for path in paths for match in path.matches)
        regions = [{node.meta["owner"] for node in match.replaced} for match in matches]
        useful = {route for owners in regions if len(owners) > 1 for route in owners}
        useful |= {route for owners in regions for route in owners if not self._inlined.get(route)}
        # A child is traced too if one within it is.
        return {r for r in self._inlined if not any(each[: len(r)] == r for each in useful)}


def _reason(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return f"its code {error}"
    return f"tracing it raised {type(error).__name__}: {error}"


def trace(
    module: nn.Module, original: type, kind: Kind, arguments: Sequence[Any], keywords: Sequence[str]
) -> Program:
    """For calls whose arguments are None where these are. The last are passed as `keywords`."""
    opaque: set[Route] = set()
    while True:
        guards = Guards(module, arguments)
        tracer = _Tracer(guards, len(arguments), opaque)
        try:
            paths = tracer.paths(original, kind.method, keywords)
        except _NotInlinable as refusal:
            opaque.add(refusal.args[0])
            continue
        except Exception as error:  # a stranger's code may raise anything
            return Program(guards.function(()), None, _reason(error))
        finally:
            guards.release()
        if not (needless := tracer.needless(paths)):
            break
        opaque |= needless
    if any(path.matches for path in paths):
        return write_program(guards, paths)
    unmatched = "a module that fusing would skip has hooks" if tracer.hooked else kind.unmatched
    failure = all(path.failure for path in paths) and paths[0].failure
    return Program(guards.function(()), None, failure or unmatched)
