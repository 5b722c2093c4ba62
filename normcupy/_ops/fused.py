"""A user's formula. Its arrays fill the slots x, a1, a2... and x is one of the highest rank."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from normcupy._dtypes import arithmetic_dtype
from normcupy._formula.listing import listed
from normcupy._formula.sized import Sized, broadcast, shapes_of, statistic_count
from normcupy._formula.text import ARRAYS, RESULTS, parse
from normcupy._host import fused as host
from normcupy._layout import Result, Shape, Spec, memory_order
from normcupy._ops.backends import BackendOp, Planning, Views
from normcupy._ops.base import Arrays, Names, Run, Specs, by_input, gradient_names
from normcupy._ops.shapes import own_shape
from normcupy._options import FusedOptions
from normcupy.kernels.rows import _fused as kernels


def fused_options(
    formula: str,
    numbers: tuple[float, ...],
    axis: tuple[int, ...],
    *,
    dependent_launch: bool = True,
) -> FusedOptions:
    """The tracer has made these, so there is nothing to check."""
    return FusedOptions(formula, numbers, axis, dependent_launch)


class _FusedOp(BackendOp):
    options_type = FusedOptions
    make_options = staticmethod(fused_options)

    def row_axes(self, ndim: int, options: FusedOptions) -> Shape:
        """With nothing to reduce, the last axis serves as the row."""
        rank = ndim - options.batch
        axes = sorted(set(options.axis))
        if not all(-rank <= axis < 0 for axis in axes if rank or parse(options.formula).reductions):
            raise ValueError(f"axis {options.axis} is out of range for arrays of {rank} axes")
        return tuple(ndim + axis for axis in axes if rank)

    def independent_axes(self, ndim: int, options: FusedOptions) -> Shape:
        row = self.row_axes(ndim, options)
        return tuple(axis for axis in range(ndim) if axis not in row)

    def axis_order(self, ndim: int, options: FusedOptions) -> Shape:
        return self.independent_axes(ndim, options) + self.row_axes(ndim, options)

    def _padded(self, shapes: Mapping[str, Shape], options: FusedOptions) -> dict[str, Shape]:
        """With x's rank."""
        ndim, batch = len(shapes["x"]), options.batch
        return {
            name: (*shape[:batch], *[1] * (ndim - len(shape)), *shape[batch:])
            for name, shape in shapes.items()
        }

    def shard_axes(self, shapes: Mapping[str, Shape], options: FusedOptions) -> Shape:
        """Not those that a result lacks: each shard would count the whole of its cotangent."""
        program, ndim = parse(options.formula), len(shapes["x"])
        padded, row = self._padded(shapes, options), self.row_axes(ndim, options)
        found = shapes_of(program, padded, row)
        whole = broadcast(padded[name] for name in program.arrays)
        spanning = [padded["x"], *(found[node] for node in program.results.values())]
        axes = self.independent_axes(ndim, options) if program.reductions else range(ndim)
        return tuple(a for a in axes if all(shape[a] == whole[a] for shape in spanning))

    def _result_order(self, x: Spec, options: FusedOptions) -> Shape | None:
        """Results keep x's layout, unless the row is its last axes."""
        row = self.row_axes(x.ndim, options)
        return None if not row or row[0] + len(row) == x.ndim else memory_order(x)

    def _forward_results(self, inputs: Specs, options: FusedOptions) -> dict[str, Result]:
        program, x = parse(options.formula), inputs["x"]
        if {*inputs} & {*ARRAYS} != {*program.arrays} or len(options.numbers) != len(
            program.numbers
        ):
            raise ValueError("the call's arrays and numbers are not those that its formula takes")
        arrays = {name: inputs[name] for name in program.arrays}
        shapes = self._padded({name: spec.shape for name, spec in arrays.items()}, options)
        if not all(options.batch <= spec.ndim <= x.ndim for spec in arrays.values()):
            raise ValueError("a formula's first array must be one of the highest rank")
        whole, row = broadcast(shapes.values()), self.row_axes(x.ndim, options)
        if any(n != 1 and n != m for s in shapes.values() for n, m in zip(s, whole, strict=True)):
            listed = ", ".join(str(own_shape(spec, options)) for spec in arrays.values())
            raise ValueError(f"the arrays' shapes do not broadcast against each other: {listed}")

        found, results = shapes_of(program, shapes, row), {}
        order = self._result_order(x, options)
        for name, node in program.results.items():
            rank = max(arrays[each].ndim for each in program.sources[name])
            shape = found[node][: options.batch] + found[node][x.ndim - rank + options.batch :]
            if any(n == 0 for n in whole) and all(n != 0 for n in shape):
                raise ValueError(f"an array is empty, but a result has shape {shape}")
            results[name] = Result(shape, program.dtypes[name], order if rank == x.ndim else None)
        if program.reductions:
            lengths = dict.fromkeys(row, 1) | {row[-1]: statistic_count(program)}
            real = arithmetic_dtype(*program.dtypes.values(), *(s.dtype for s in arrays.values()))
            shape = tuple(lengths.get(axis, n) for axis, n in enumerate(whole))
            results["statistics"] = Result(shape, real)
        return results

    def sized(self, arrays: Arrays, options: FusedOptions, row: Shape) -> Sized:
        shapes = {name: tuple(array.shape) for name, array in arrays.items()}
        return Sized(parse(options.formula), options.numbers, shapes, row, host.value_of)

    def _prepared(self, arrays: Arrays, options: FusedOptions) -> tuple[Arrays, Sized, int]:
        """The arrays in `axis_order`, their formula, and how many axes precede the row's."""
        arranged, ndim = self._arranged(arrays, options), arrays["x"].ndim
        leading = len(self.independent_axes(ndim, options))
        return arranged, self.sized(arranged, options, tuple(range(leading, ndim))), leading

    def run_on_host(self, arrays: Arrays, options: FusedOptions) -> None:
        with np.errstate(all="ignore"):
            host.fill(*self._prepared(arrays, options), backward=self is FUSED_BACKWARD)

    def _planning(self, views: Views, options: FusedOptions) -> Planning:
        arranged, sized, leading = self._prepared(views, options)
        row, backward = self.row_axes(views["x"].ndim, options), self is FUSED_BACKWARD
        views, planner = kernels.planner(arranged, sized, leading, row, backward)
        # A forward piece could overwrite an input that later pieces share.
        return views, planner, leading if backward else 0


class _Forward(_FusedOp):
    name = "fused"
    inputs = overwritable = ARRAYS
    outputs = (*RESULTS, "statistics")
    statistics = ("statistics",)

    def _results(self, inputs: Specs, options: FusedOptions, wanted: Names) -> dict[str, Result]:
        results = self._forward_results(inputs, options)
        return {name: each for name, each in results.items() if name in (*RESULTS, *wanted)}

    def listing(self, specs: Specs, options: FusedOptions) -> str:
        """Both passes, for people to read."""
        program = parse(options.formula)
        shapes = self._padded({name: specs[name].shape for name in program.arrays}, options)
        row = self.row_axes(specs["x"].ndim, options)
        sized = Sized(program, options.numbers, shapes, row, host.value_of)
        arrays = ", ".join(f"{n}: {specs[n].dtype}{[*specs[n].shape]}" for n in program.arrays)
        backward = sized.backward([f"d{name}" for name in program.results])
        heading = "Backward, with each gradient summed to its array's shape:"
        return "\n".join(
            [f"Formula of {arrays}:", *listed(sized.forward()), heading, *listed(backward)]
        )

    def save_for_backward(
        self, inputs: Arrays, results: Arrays, options: FusedOptions
    ) -> tuple[dict[str, Any], FusedOptions]:
        saved = {name: inputs[name] for name in self.inputs if name in inputs}
        return saved | {name: results[name] for name in self.statistics if name in results}, options

    def vjp(
        self,
        run: Run,
        saved: Arrays,
        options: FusedOptions,
        cotangents: Arrays,
        needed: Collection[str],
    ) -> dict[str, Any]:
        given = {f"d{name}": each for name, each in cotangents.items() if each is not None}
        wanted = gradient_names(needed, self.inputs)
        return by_input(run(FUSED_BACKWARD, {**saved, **given}, options, wanted)) if given else {}


class _Backward(_FusedOp):
    name = "fused_backward"
    inputs = (*ARRAYS, "statistics", *(f"d{name}" for name in RESULTS))
    outputs = sums = tuple(f"d{name}" for name in ARRAYS)

    def _results(self, inputs: Specs, options: FusedOptions, wanted: Names) -> dict[str, Result]:
        forward = self._forward_results(inputs, options)
        shapes = {
            name if name == "statistics" else f"d{name}": r.shape for name, r in forward.items()
        }
        for name in {*inputs, *({"statistics"} & {*shapes})} - {*ARRAYS}:
            if name not in inputs or tuple(inputs[name].shape) != shapes.get(name):
                raise ValueError(f"{name} does not match the formula's forward pass")
        x, order = inputs["x"], self._result_order(inputs["x"], options)
        return {
            f"d{name}": Result(spec.shape, spec.dtype, order if spec.ndim == x.ndim else None)
            for name, spec in inputs.items()
            if name in ARRAYS and f"d{name}" in wanted
        }


FUSED = _Forward()
FUSED_BACKWARD = _Backward()
