"""A region's forward pass, what it saves, and its backward passes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from normcupy._dtypes import arithmetic_dtype
from normcupy._formula.graph import Node, Varies, leaves
from normcupy._formula.sized import statistic_count
from normcupy._formula.text import ARRAYS, RESULTS, parse
from normcupy._ops.base import Names
from normcupy.torch._compile.fusion import Kernel, Unsuited
from normcupy.torch._compile.indexing import Coordinate, are_disjoint, cover_once, hashable
from normcupy.torch._compile.passes import Output, Pass, Step, StepFormula, Walk
from normcupy.torch._compile.sizes import expression, hint
from normcupy.torch._compile.tensors import Tensor

_MOST_ALIASES = 3  # each has a cotangent of its own, which takes registers


class Term(NamedTuple):
    """Part of an input's gradient: a result of the backward pass, or else a cotangent's slice."""

    input: int
    result: int | None
    cotangent: int = 0
    slices: tuple[tuple[int, Any, Any], ...] = ()  # an axis, a start and a length


class Backward(NamedTuple):
    op: Pass | None
    operands: tuple[int, ...]  # places among the saved tensors and then the cotangents
    terms: tuple[Term, ...]


def _names(count: int) -> Names:
    return ("x", *(f"a{place}" for place in range(1, count)))


def _output(tensor: Tensor) -> Output:
    return Output(tuple(map(expression, tensor.shape)), tensor.dtype, tensor.order)


def _clearing(name: str, shape: Sequence[Any]) -> Step:
    index = tuple(Coordinate(0, ((axis, 1),)) for axis in range(len(shape)))
    return Step("", (*shape, 1), 0, (), {"y0": Walk(name, index)})


class _Buffer(NamedTuple):
    """Loads of one input that do not overlap, so that one array can hold their gradients."""

    input: int
    loads: tuple[tuple[int, int], ...]  # the place of a kernel, and of one of its arrays
    covers: bool


class Region:
    """A result is a new tensor, or an input that is `passed` on so that its later readers' gradient
    comes to our backward kernel. Each reader gets an alias of a result for the same reason."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        results: Sequence[Tensor],
        passed: Mapping[int, int],
        kernels: Sequence[Kernel],
    ) -> None:
        self.inputs, self.results, self.passed = inputs, results, passed
        self.records = results[0].requires_grad
        self.aliases: list[int] = []  # the result that each of the region's outputs is
        self._kernels = [self._without_symints(kernel) for kernel in kernels]
        self._hints = [tuple(map(hint, kernel.extents)) for kernel in kernels]
        self._buffers = [*self._gradient_buffers(kernels)] if self.records else []
        self._shapes = [_output(each) for each in inputs]
        self._backwards: dict[tuple[bool, ...], Backward] = {}
        sizes = [n for each in (*inputs, *results) for n in map(expression, each.shape)]
        sizes += [n for kernel in self._kernels for n in _sizes_in(kernel)]
        symbols = {each for size in sizes for each in getattr(size, "free_symbols", ())}
        self.symbols = tuple(sorted(symbols, key=str))
        for place, kernel in enumerate(self._kernels):
            results_of = self._formula(place).forward().results if kernel.formula else {}
            if any(n in RESULTS and v.varies != Varies.BY_ELEMENT for n, v in results_of.items()):
                raise Unsuited

    @staticmethod
    def _without_symints(kernel: Kernel) -> Kernel:
        loads, stores = (
            tuple(Walk(array, hashable(index)) for array, index in walks)
            for walks in (kernel.loads, kernel.stores)
        )
        return kernel._replace(
            extents=tuple(map(expression, kernel.extents)), loads=loads, stores=stores
        )

    def _gradient_buffers(self, kernels: Sequence[Kernel]) -> Iterator[_Buffer]:
        for place, given in enumerate(self.inputs):
            visits = {
                (k, a): (load.index, kernel.extents)
                for k, kernel in enumerate(kernels)
                for a, load in enumerate(kernel.loads)
                if load.array == place and given.requires_grad
            }
            while visits:
                taken: dict[tuple[int, int], Any] = {}
                for key, visit in [*visits.items()]:
                    if all(are_disjoint(visit, other) for other in taken.values()):
                        taken[key] = visits.pop(key)
                yield _Buffer(place, tuple(taken), cover_once([*taken.values()], given.size))

    def output_for(self, result: int) -> int:
        """For one more reader of a result."""
        own = [place for place, each in enumerate(self.aliases) if each == result]
        if own and (not self.records or len(own) == _MOST_ALIASES):
            return own[-1]
        self.aliases.append(result)
        return len(self.aliases) - 1

    def _cotangents(self, place: int) -> dict[str, tuple[str, int, Any]]:
        """Of a kernel, by the name of an alias: its result's name, its place and its index."""
        return {
            f"{name}_{output}": (name, output, store.index)
            for name, store in zip(RESULTS, self._kernels[place].stores, strict=False)
            for output, result in enumerate(self.aliases)
            if result == store.array
        }

    def _step(self, place: int, walks: Mapping[str, Walk]) -> Step:
        formula, extents, leading, loads, stores = self._kernels[place]
        aliases = {alias: name for alias, (name, _, _) in self._cotangents(place).items()}
        reused = tuple(
            name
            for name, store in zip(RESULTS, stores, strict=False)
            if store.array and store.array not in self.passed
        )
        indices = tuple(load.index for load in loads)
        return Step(formula, extents, leading, indices, walks, aliases, reused)

    def _formula(self, place: int) -> StepFormula:
        return StepFormula(self._step(place, {}), self._hints[place])

    def _operands(self, place: int) -> dict[str, Walk]:
        """All that a kernel's forward pass reads and writes, by the names that the pass has."""
        kernel, names = self._kernels[place], _names(len(self.inputs))
        walks = {
            a: Walk(names[n], index) for a, (n, index) in zip(ARRAYS, kernel.loads, strict=False)
        }
        for name, (result, index) in zip(RESULTS, kernel.stores, strict=False):
            if result not in self.passed:
                walks[name] = Walk(f"result{result}", index)
        if self.records and kernel.formula and parse(kernel.formula).reductions:
            leading = (Coordinate(0, ((axis, 1),)) for axis in range(kernel.leading))
            walks["statistics"] = Walk(f"statistics{place}", (*leading, Coordinate()))
        return walks

    def finish(self) -> None:
        """Once every reader has its output. It sets `forward`, `outputs` and `saved`, which are
        places among the forward pass's inputs and then its results."""
        real = arithmetic_dtype(*(each.dtype for each in self.results))
        outputs = {
            f"result{place}": _output(each)
            for place, each in enumerate(self.results)
            if place not in self.passed
        }
        steps, read = [], set()
        for place, kernel in enumerate(self._kernels):
            walks = self._operands(place)
            steps.append(self._step(place, walks)._replace(aliases={}, reused=()))
            if statistics := walks.get("statistics"):
                count = statistic_count(parse(kernel.formula))
                outputs[statistics.array] = Output((*kernel.extents[: kernel.leading], count), real)
            if self.records and kernel.formula:
                gradients = self._gradients(place, self._cotangents(place))
                read |= {walks[name].array for name in self._read(gradients) if name in walks}
        self.forward = Pass(_names(len(self.inputs)), outputs, steps, self.symbols, False)
        slots = self.forward.slots
        self.outputs = tuple(  # with whether each must be an alias
            (self.passed[each], True)
            if each in self.passed
            else (slots.index(f"result{each}"), each in self.aliases[:output])
            for output, each in enumerate(self.aliases)
        )
        self._saved = [name for name in slots if name in read]
        self.saved = (*map(slots.index, self._saved), *[len(self.inputs)] * bool(self.symbols))

    def _gradients(self, place: int, aliases: Any) -> list[dict[str, Node]]:
        """Those that are wanted and not zero: with saved statistics, and without."""
        wanted = [f"d{ARRAYS[a]}" for each in self._buffers for k, a in each.loads if k == place]
        present, formula = [f"d{alias}" for alias in aliases], self._formula(place)
        both = [formula.backward(present, saved=s) for s in (True, False) if present]
        return [
            {n: node for n, node in each.only(wanted).results.items() if leaves([node], "array")}
            for each in both
        ] or [{}]

    @staticmethod
    def _read(gradients: Sequence[Mapping[str, Node]]) -> list[str]:
        nodes = itertools.chain.from_iterable(each.values() for each in gradients)
        names = (each.detail for each in leaves(nodes, "array"))
        return ["statistics" if name.startswith("s") else name for name in names]

    def backward(self, present: tuple[bool, ...]) -> Backward:
        """For these of the outputs' cotangents."""
        if present not in self._backwards:
            self._backwards[present] = self._backward(present)
        return self._backwards[present]

    def _slice_of_cotangent(self, buffer: _Buffer, node: Node, cotangents: Any) -> Term | None:
        """If the gradient is no more than that, as a sum's or a concatenation's is."""
        (place, array), *others = buffer.loads
        if others or not buffer.covers or node.op != "array":
            return None
        _, output, index = cotangents[node.detail[1:]]
        load = self._kernels[place].loads[array].index
        is_alike = [each.terms for each in load] == [each.terms for each in index]
        own, whole = self._shapes[buffer.input], _output(self.results[self.aliases[output]])
        if not is_alike or own.dtype != whole.dtype:
            return None
        slices = tuple(
            (axis, index[axis].offset, length)
            for axis, length in enumerate(own.shape)
            if length != whole.shape[axis]
        )
        is_static = all(isinstance(each, int) for each in itertools.chain(*slices))
        return Term(buffer.input, None, output, slices) if is_static else None

    def _backward(self, present: tuple[bool, ...]) -> Backward:
        places = range(len(self._kernels))
        cotangents = [
            {a: c for a, c in self._cotangents(k).items() if present[c[1]]} for k in places
        ]
        gradients = [
            self._gradients(k, cotangents[k]) if self._kernels[k].formula else [{}] for k in places
        ]
        terms = []
        outputs: dict[Any, Output] = {}
        writes: list[dict[str, Walk]] = [{} for _ in places]
        steps = []
        for buffer in self._buffers:
            found = [
                (k, f"d{ARRAYS[a]}", self._kernels[k].loads[a].index, node)
                for k, a in buffer.loads
                if (node := gradients[k][0].get(f"d{ARRAYS[a]}"))
            ]
            if not found:
                continue
            term = self._slice_of_cotangent(buffer, found[0][3], cotangents[found[0][0]])
            output = self._shapes[buffer.input]
            key = output, *((k, index, node) for k, _, index, node in found)
            if term is None and key not in outputs:  # the terms of a sum share one gradient
                name = f"gradient{len(outputs)}"
                outputs[key] = output
                if not buffer.covers or len(found) < len(buffer.loads):
                    steps.append(_clearing(name, output.shape))
                for k, own, index, _ in found:
                    writes[k][own] = Walk(name, index)
            terms.append(term or Term(buffer.input, [*outputs].index(key)))

        operands: dict[int, str] = {}

        def operand(place: int) -> str:
            return operands.setdefault(place, _names(len(operands) + 1)[-1])

        for k in filter(writes.__getitem__, places):
            walks = {
                f"d{alias}": Walk(operand(len(self.saved) + output), index)
                for alias, (_, output, index) in cotangents[k].items()
            }
            own = [{name: each[name] for name in writes[k]} for each in gradients[k]]
            for name, (array, index) in self._operands(k).items():
                if name in self._read(own):
                    walks[name] = Walk(operand(self._saved.index(array)), index)
            steps.append(self._step(k, walks | writes[k]))
        named = {f"gradient{place}": each for place, each in enumerate(outputs.values())}
        op = Pass(tuple(operands.values()), named, steps, self.symbols, True) if named else None
        sizes = [len(self.saved) - 1] * bool(self.symbols)
        return Backward(op, (*operands, *sizes), tuple(terms))


def _sizes_in(kernel: Kernel) -> Iterator[Any]:
    yield from kernel.extents
    for _, index in (*kernel.loads, *kernel.stores):
        for offset, terms in index:
            yield from (offset, *(step for _, step in terms))
