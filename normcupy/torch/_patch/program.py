"""Writes a trace's graphs out as one function, with our ops in place of their regions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from normcupy._code_builder import CodeBuilder, listed
from normcupy.torch._patch.guards import Guards
from normcupy.torch._patch.symbolic import branch
from normcupy.torch._regions import Match
from normcupy.torch._regions.nodes import call_module, has_effects


class Program(NamedTuple):
    guard: Callable[..., Any]  # (module, arguments) -> the inputs of `run`, or None
    run: Callable[..., Any] | None  # (programs, *inputs); None where the module's own code runs
    description: str  # of what is fused, or of why nothing is


class Path:
    """One way through the code. It has no end if it failed."""

    def __init__(self, graph: Graph, matches: Sequence[Match], failure: str | None) -> None:
        self.matches, self.failure = matches, failure
        self.nodes = {node.name: node for node in graph.nodes}
        self.branches = [node for node in graph.nodes if node.target is branch]
        self.fused = {match.root: match for match in matches}
        self._skipped = {node.name for match in matches for node in match.replaced[:-1]}

    def needs(self, name: str) -> bool:
        return name in self.nodes and name not in self._skipped

    def still_reads(self, defined: set[str]) -> set[str]:
        """Which of the defined values the rest of the path may read."""
        pending = [node for name, node in self.nodes.items() if self.needs(name)]
        pending = [node for node in pending if node.name not in defined]
        seen = set(pending)
        while pending:
            for operand in pending.pop().all_input_nodes:
                if operand not in seen:
                    seen.add(operand)
                    pending += [operand] * (operand.name not in defined)
        return {node.name for node in seen} & defined


class _Writer:
    def __init__(self, inputs: Sequence[str]) -> None:
        self.code = CodeBuilder("program", ["programs", *inputs])
        self._inputs = set(inputs)
        self._indent = ""
        self._constants = 0

    def _line(self, text: str) -> None:
        self.code.add(self._indent + text)

    def _text(self, value: Any) -> str:
        if isinstance(value, Node):
            return value.name
        if isinstance(value, tuple | list):
            items = listed(map(self._text, value))
            return items if isinstance(value, tuple) else f"[*{items}]"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self._text(k)}: {self._text(v)}' for k, v in value.items())}}}"
        if isinstance(value, slice):
            return f"slice{self._text((value.start, value.stop, value.step))}"
        if value is None:
            return "None"
        self._constants += 1
        return self.code.bind(f"constant_{self._constants}", value)

    def _call(self, node: Node) -> str:
        arguments = [*map(self._text, node.args)]
        if node.op == "call_method":
            callee = f"getattr({arguments.pop(0)}, {self._text(node.target)})"
        else:
            callee = arguments.pop(0) if node.target is call_module else self._text(node.target)
        arguments += [f"**{self._text(node.kwargs)}"] if node.kwargs else []
        return f"{node.name} = {callee}({', '.join(arguments)})"

    def _compute(self, path: Path, node: Node, defined: set[str]) -> None:
        if node.name in defined:
            return
        match = path.fused.get(node)
        inner = match.replaced if match else [node]
        for each in inner:
            for operand in each.all_input_nodes:
                if operand not in inner:
                    self._compute(path, operand, defined)
        defined.add(node.name)
        if match is None:
            self._line(self._call(node))
            if node.target is call_module:  # the trace took it to be something
                self._line(f"if {node.name} is None: return programs.note('a child returned None')")
            return
        self._line(f"{node.name} = {self._text(match.region)}{self._text(tuple(match.operands))}")
        self._line(f"if isinstance({node.name}, str):")
        for line in (f"programs.note({node.name})", *map(self._call, inner)):
            self._line(f"  {line}")

    def write(self, paths: Sequence[Path], depth: int, defined: set[str]) -> None:
        """The paths agree up to their branch number `depth`."""
        first = next((path for path in paths if not path.failure), None)
        if first is None:
            self._line(f"return programs.note({self._text(paths[0].failure)})")
            return
        nodes = list(first.nodes.values())
        end = first.branches[depth] if depth < len(first.branches) else nodes[-1]
        shared, dropped = nodes[: nodes.index(end)], set(self._inputs)
        for place, node in enumerate(shared):
            # What only some paths need waits for the branch, unless an effect comes between.
            needing = [path for path in paths if path.needs(node.name)]
            urgent = len(needing) == len(paths) or any(map(has_effects, shared[place:]))
            if needing and urgent and node.target is not branch:
                path = first if first in needing else needing[0]
                self._compute(path, path.nodes[node.name], defined)
                # Holding every intermediate until the return would raise a model's peak memory.
                read = set().union(*(each.still_reads(defined) for each in paths))
                if dead := sorted(defined - read - dropped):
                    self._line(f"{' = '.join(dead)} = None")
                    dropped.update(dead)
        for operand in end.all_input_nodes:
            self._compute(first, operand, defined)
        if end.op == "output":
            self._line(f"return {self._text(end.args[0])}")
            return
        self._line(f"if {self._text(end.args[0])}:")
        self._indent += "  "
        self.write([p for p in paths if p.branches[depth].meta["taken"]], depth + 1, set(defined))
        self._indent = self._indent[:-2]
        self.write([p for p in paths if not p.branches[depth].meta["taken"]], depth + 1, defined)


def _describe(matches: Sequence[Match]) -> str:
    """Of two like ops, the later is the one that has more fused into it."""
    texts = [match.description for match in matches]
    if len(texts) == 2 and texts[1].startswith(texts[0].removesuffix(")")):
        return f"{texts[1]} twice"
    return " and ".join(texts)


def write_program(guards: Guards, paths: Sequence[Path]) -> Program:
    placeholders = (n for path in paths for n in path.nodes.values() if n.op == "placeholder")
    inputs = list(dict.fromkeys(node.name for node in placeholders))
    writer = _Writer(inputs)
    writer.write(paths, 0, set(inputs))
    fullest = max((path.matches for path in paths), key=len)
    return Program(guards.function(inputs), writer.code.function(), _describe(fullest))
