"""A region: kernels that together fill some tensors, as one node of the graph and of autograd."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from normcupy._base.dtypes import arithmetic_dtype
from normcupy._formula.graph import Varies
from normcupy._formula.text import ARRAYS, RESULTS, parse
from normcupy.torch._rewrite.fusion.inputs import Input
from normcupy.torch._rewrite.fusion.kernels import Kernel, Unsuited
from normcupy.torch._rewrite.graph.gradient_paths import MOST_ALIASES
from normcupy.torch._rewrite.graph.sizes import can_evaluate, expression, hint
from normcupy.torch._rewrite.graph.tensors import TensorMeta
from normcupy.torch._rewrite.ops.indexing import Coordinate, Index, hashable
from normcupy.torch._rewrite.runtime.region_op import (
    Access,
    KernelCall,
    KernelFormula,
    Output,
    RegionOp,
    input_names,
)


class Cotangent(NamedTuple):
    result: str  # its name in a kernel's formula
    output: int
    at: Index


def output_like(tensor: TensorMeta) -> Output:
    return Output(tuple(map(expression, tensor.shape)), tensor.dtype, tensor.order)


def _with_expressions(kernel: Kernel) -> Kernel:
    loads, stores, counters = (
        tuple(Access(array, hashable(index)) for array, index in accesses)
        for accesses in (kernel.loads, kernel.stores, kernel.counters)
    )
    extents = tuple(map(expression, kernel.extents))
    return kernel._replace(extents=extents, loads=loads, stores=stores, counters=counters)


def _sizes_in(kernel: Kernel) -> Iterator[Any]:
    yield from kernel.extents
    for _, index in (*kernel.loads, *kernel.stores, *kernel.counters):
        for offset, terms in index:
            yield from (offset, *(step for _, step in terms))


class Region:
    """The kernels of one call, with their inputs and results. A result is a new tensor, or an input
    that is `passed` on so that its later readers' gradient comes to our backward kernel. Each
    reader gets an alias of a result for the same reason."""

    def __init__(
        self,
        inputs: Sequence[Input],
        results: Sequence[TensorMeta],
        passed: Mapping[int, int],
        reusable: Collection[int],
        kernels: Sequence[Kernel],
    ) -> None:
        """The backward pass may read the `reusable` results in place of their inputs."""
        self.inputs, self.results, self.passed, self._reusable = inputs, results, passed, reusable
        self.records = results[0].requires_grad
        self.aliases: list[int] = []  # the result that each of the region's outputs is
        self.traced_kernels, self.kernels = kernels, [*map(_with_expressions, kernels)]
        self._hints = [tuple(map(hint, kernel.extents)) for kernel in kernels]
        tensors = (*(each.tensor for each in inputs), *results)
        sizes = [n for each in tensors for n in map(expression, each.shape)]
        sizes += [n for kernel in self.kernels for n in _sizes_in(kernel)]
        if not all(map(can_evaluate, sizes)):
            raise Unsuited("it slices at a place that is too hard to compute from its sizes")
        symbols = {each for size in sizes for each in getattr(size, "free_symbols", ())}
        self.symbols = tuple(sorted(symbols, key=str))
        for place in (place for place, kernel in enumerate(kernels) if kernel.formula):
            stored = self.formula(place).forward().only(RESULTS).results.values()
            if any(each.varies != Varies.BY_ELEMENT for each in stored):
                raise Unsuited  # a kernel would store one value for the whole row

    def is_twin_of(self, other: "Region") -> bool:
        """Whether each is one kernel of the same formula, as those of q and k are."""
        formulas = {kernel.formula for kernel in (*self.kernels, *other.kernels)}
        traits = [(r.records, r.symbols, r.results[0].device, r.passed) for r in (self, other)]
        is_simple = len(self.results) == len(other.results) == len(self.kernels) == 1
        return is_simple and len(formulas) == len(other.kernels) == 1 and traits[0] == traits[1]

    def with_twin(self, other: "Region", places: Sequence[int]) -> "Region":
        """Gives one region that runs both. `places` says where each of the other's inputs goes
        among the joint inputs, of which ours come first."""
        inputs = dict(enumerate(self.inputs))
        for place, theirs in zip(places, other.inputs, strict=True):
            ours = inputs.get(place, theirs)
            inputs[place] = theirs._replace(
                cotangents=frozenset(),
                is_copied=ours.is_copied or theirs.is_copied,
                is_watched=ours.is_watched or theirs.is_watched,
            )
        (kernel,) = other.traced_kernels
        kernel = kernel._replace(
            loads=tuple(Access(places[array], at) for array, at in kernel.loads),
            stores=tuple(Access(1, at) for _, at in kernel.stores),
        )
        results, kernels = [*self.results, *other.results], [*self.traced_kernels, kernel]
        return Region([inputs[place] for place in sorted(inputs)], results, {}, (), kernels)

    def output_for(self, result: int) -> int:
        """Gives the output that one more reader of a result should take. In training each reader
        gets an alias of its own, up to a limit."""
        own = [place for place, each in enumerate(self.aliases) if each == result]
        if own and (not self.records or len(own) == MOST_ALIASES):
            return own[-1]
        self.aliases.append(result)
        return len(self.aliases) - 1

    def sources(self, result: int) -> set[int]:
        """The inputs that a result's formulas read."""
        return {
            kernel.loads[ARRAYS.index(array)].array
            for kernel in self.kernels
            for name, store in zip(RESULTS, kernel.stores, strict=False)
            if kernel.formula and store.array == result
            for array in parse(kernel.formula).sources[name]
        }

    def cotangents(self, place: int) -> dict[str, Cotangent]:
        """Gives the cotangents of a kernel's results, each by the name of its alias."""
        return {
            f"{name}_{output}": Cotangent(name, output, store.at)
            for name, store in zip(RESULTS, self.kernels[place].stores, strict=False)
            for output, result in enumerate(self.aliases)
            if result == store.array
        }

    def step(self, place: int, accesses: Mapping[str, Access]) -> KernelCall:
        formula, extents, leading, loads, stores, counters = self.kernels[place]
        aliases = {alias: each.result for alias, each in self.cotangents(place).items()}
        # Only through an output does a saved result have a derivative of its own.
        reused = tuple(
            name
            for name, (result, _) in zip(RESULTS, stores, strict=False)
            if result in self._reusable and result in self.aliases
        )
        indices = tuple(each.at for each in loads)
        return KernelCall(formula, extents, leading, indices, accesses, aliases, reused, counters)

    def formula(self, place: int) -> KernelFormula:
        """Gives a kernel's formula, bound to the sizes that were traced."""
        return KernelFormula(self.step(place, {}), self._hints[place])

    def operands(self, place: int) -> dict[str, Access]:
        """All that a kernel reads and writes in the forward pass."""
        kernel, names = self.kernels[place], input_names(len(self.inputs))
        accesses = {
            a: Access(names[n], at) for a, (n, at) in zip(ARRAYS, kernel.loads, strict=False)
        }
        for name, (result, at) in zip(RESULTS, kernel.stores, strict=False):
            if result not in self.passed:
                accesses[name] = Access(f"result{result}", at)
        if self.records and kernel.formula and parse(kernel.formula).statistics:
            leading = (Coordinate(0, ((axis, 1),)) for axis in range(kernel.leading))
            accesses["statistics"] = Access(f"statistics{place}", (*leading, Coordinate()))
        return accesses

    def forward(self) -> RegionOp:
        real, steps = arithmetic_dtype(*(each.dtype for each in self.results)), []
        outputs = {
            f"result{place}": output_like(each)
            for place, each in enumerate(self.results)
            if place not in self.passed
        }
        for place, kernel in enumerate(self.kernels):
            accesses = self.operands(place)
            steps.append(self.step(place, accesses)._replace(aliases={}, reused=()))
            if statistics := accesses.get("statistics"):
                count = len(parse(kernel.formula).statistics)
                outputs[statistics.array] = Output((*kernel.extents[: kernel.leading], count), real)
        names = input_names(len(self.inputs))
        given = zip(names, self.inputs, strict=True)
        learned = {name for name, each in given if self.records and each.tensor.requires_grad}
        return RegionOp(names, outputs, steps, self.symbols, False, learned)

    def outputs(self, forward: RegionOp) -> list[tuple[int, bool]]:
        """Gives each output's place among the forward op's inputs and results, and whether it is an
        alias."""
        return [
            (self.passed[result], True)
            if result in self.passed
            else (forward.slots.index(f"result{result}"), result in self.aliases[:output])
            for output, result in enumerate(self.aliases)
        ]
