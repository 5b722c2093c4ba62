"""A region's forward or backward pass, as an op: formulas that each run over a box in its
arrays."""

import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from normcupy._base.dtypes import NUMPY_DTYPES, arithmetic_dtype, dtype_name
from normcupy._base.layout import Result, Shape
from normcupy._cuda.device import Device
from normcupy._cuda.plan import Plan
from normcupy._formula.bound import BoundFormula
from normcupy._formula.evaluate import backward_pass, forward_pass
from normcupy._formula.formula import Formula
from normcupy._formula.graph import Node, array, rewritten, substituted
from normcupy._formula.library import Library
from normcupy._formula.text import parse
from normcupy._ops.base import Arrays, Names, Op, Specs
from normcupy._ops.numpy_library import NumpyLibrary, value_of
from normcupy.kernels._builder import Builder
from normcupy.kernels._pieces import usual_scratch_limit
from normcupy.kernels._view import BufferView, merge_axes, slowest_first
from normcupy.kernels.rows import _planner as kernels
from normcupy.torch._rewrite.graph.sizes import Size, evaluate
from normcupy.torch._rewrite.ops.indexing import Coordinate, Index, axes_of, strided

SIZES = "sizes"  # the input whose shape holds the values of an op's symbols, each plus one
_WHOLE = "whole"
_FEW_BYTES = 1 << 20  # With less, a second launch costs more than the work.
_WIDEST = 8  # bytes in an element


class Options(NamedTuple):
    dependent_launch: bool = True
    batch: int = 0


OPTIONS = Options()


class Access(NamedTuple):
    array: Any  # its name in a region op, or its position in a region
    at: Index


class KernelCall(NamedTuple):
    """One kernel. With no formula, it writes zeros."""

    formula: str
    extents: tuple[Size, ...]
    leading: int  # how many of the box's axes precede the row's
    loads: tuple[Index, ...]  # the index of each of the formula's arrays
    accesses: Mapping[str, Access]  # what it reads and writes, by the formula's names
    aliases: Mapping[str, str] = {}  # further names of results, with cotangents of their own
    reused: Names = ()  # the results that the backward pass may read
    counters: tuple[Access, ...] = ()  # each counter's name, and its value as one coordinate


def input_names(count: int) -> Names:
    return ("x", *(f"a{place}" for place in range(1, count)))


def _shape(index: Index, extents: Shape) -> Shape:
    return tuple(n if axis in axes_of(index) else 1 for axis, n in enumerate(extents))


class KernelFormula(BoundFormula):
    def __init__(self, step: KernelCall, extents: Shape) -> None:
        program = parse(step.formula)
        results = {**program.results, **{k: program.results[v] for k, v in step.aliases.items()}}
        shapes = {a: _shape(i, extents) for a, i in zip(program.arrays, step.loads, strict=True)}
        shapes |= {name: _shape(index, extents) for name, index in step.counters}
        # A box can have an axis that only repeats elements, which no array that it reads has.
        program = program._replace(results=results, arrays=(*program.arrays, _WHOLE))
        row = tuple(range(step.leading, len(extents)))
        super().__init__(program, (), {**shapes, _WHOLE: extents}, row, value_of)
        self._shapes |= {f"d{name}": extents for name in results}
        self._reused = step.reused

    def _reading_saved(self, gradients: Mapping[str, Node], saved: bool) -> dict[str, Node]:
        """Makes the gradients read a stored result too, instead of computing it again."""
        stored = super()._reading_saved({name: self._results[name] for name in self._reused}, saved)
        arrays = {node: array(name) for name, node in stored.items()}
        return substituted(super()._reading_saved(gradients, saved), arrays)

    def backward(self, present: Collection[str], *, saved: bool = True) -> Formula:
        formula = super().backward(present, saved=saved)
        cotangent = next(array(f"d{name}") for name in self._results if f"d{name}" in present)

        def shaped_like_cotangent(node: Node) -> Node:
            return node.with_inputs([cotangent]) if node.op == "is_first" else node

        return replace(formula, results=rewritten(formula.results, shaped_like_cotangent))


class Output(NamedTuple):
    shape: tuple[Size, ...]
    dtype: str
    order: Shape | None = None


# A Viewer makes a view of an array from its offset, shape and strides. Those count elements.
Viewer = Callable[[Any, int, Shape, Shape], Any]


def _numpy_view(array: Any, offset: int, shape: Shape, strides: Shape) -> Any:
    flat = np.lib.stride_tricks.as_strided(array, (offset + 1,), (array.itemsize,))
    return np.lib.stride_tricks.as_strided(
        flat[offset:], shape, [stride * array.itemsize for stride in strides]
    )


def _buffer_view(view: BufferView, offset: int, shape: Shape, strides: Shape) -> BufferView:
    return replace(view.restrided(shape, strides), offset=offset * view.itemsize)


def _counted(at: Coordinate, extents: Shape, library: Library, like: Any) -> Any:
    """Gives a counter's value at each element of a box."""
    values = at.offset
    for axis, step in at.terms:
        shape = [n if own == axis else 1 for own, n in enumerate(extents)]
        values = values + library.arange(extents[axis], like).reshape(shape) * step
    return values


def _in_wide_elements(view: BufferView) -> BufferView:
    """Views an array that is to be cleared as 8-byte elements, if it can. Zero has the same bits in
    every dtype, and wide elements take fewer stores."""
    view = view.transpose(slowest_first(view, range(view.ndim)))
    (*outer, inner), ((*strides, step),) = merge_axes(view.shape, [view.strides])
    count = _WIDEST // view.itemsize
    if step != 1 or inner % count or view.alignment(strides) < _WIDEST:
        return view
    shape, strides = (*outer, inner // count), [*(each // count for each in strides), 1]
    return replace(view.restrided(shape, strides), dtype="float64")


class RegionOp(Op):
    options_type = Options
    make_options = staticmethod(Options)

    def __init__(
        self,
        inputs: Names,
        outputs: Mapping[str, Output],
        steps: Collection[KernelCall],
        symbols: tuple[Any, ...],
        is_backward: bool,
        learned: Collection[str] = (),
    ) -> None:
        """The region gives gradients to the `learned` inputs, and to no others."""
        self.inputs = (*inputs, SIZES) if symbols else inputs
        self.outputs = tuple(outputs)
        self.is_backward, self.learned = is_backward, learned
        self._outputs, self._steps, self._symbols = outputs, steps, symbols
        # Inductor's caches know an op by its name alone.
        description = repr((self.inputs, outputs, steps, symbols, is_backward))
        self.name = f"region_{hashlib.sha256(description.encode()).hexdigest()[:24]}"
        super().__init__()

    def independent_axes(self, ndim: int, options: Any) -> Shape:
        return ()

    def _sizes(self, arrays: Arrays) -> Callable[[Size], Any]:
        held = arrays[SIZES].shape if self._symbols else ()
        values = {symbol: n - 1 for symbol, n in zip(self._symbols, held, strict=True)}
        return lambda size: evaluate(size, values)

    def _results(self, inputs: Specs, options: Any, wanted: Names) -> dict[str, Result]:
        value = self._sizes(inputs)
        return {
            name: Result(tuple(map(value, shape)), dtype, order)
            for name, (shape, dtype, order) in self._outputs.items()
        }

    def views(
        self, arrays: Arrays, strides_of: Callable[[Any], Shape], view: Viewer
    ) -> Iterator[tuple[KernelCall, Shape, dict[str, Any]]]:
        """Gives each kernel call with its box's extents and its view of each array."""
        value = self._sizes(arrays)

        def known(index: Index) -> Index:
            return tuple(
                Coordinate(value(offset), tuple((axis, value(n)) for axis, n in terms))
                for offset, terms in index
            )

        for step in self._steps:
            extents, views = tuple(map(value, step.extents)), {}
            for name, (own, index) in step.accesses.items():
                index = known(index)
                shape = _shape(index, extents)
                if own in arrays:
                    offset, strides = strided(index, strides_of(arrays[own]), len(extents))
                    if name == "statistics":  # A row's statistics lie side by side.
                        shape, strides[-1] = (*shape[:-1], arrays[own].shape[-1]), 1
                    views[name] = view(arrays[own], offset, shape, tuple(strides))
            counters = tuple(Access(name, known(index)) for name, index in step.counters)
            yield step._replace(counters=counters), extents, views

    def evaluate(
        self, step: KernelCall, extents: Shape, views: Arrays, library: Library
    ) -> dict[str, Any]:
        """Gives the values of the views that one kernel call writes, in a library's own ops."""
        shapes = {name: view.shape for name, view in views.items()}
        run = backward_pass if self.is_backward else forward_pass
        like = next(iter(views.values()))
        counters = {name: _counted(at, extents, library, like) for name, (at,) in step.counters}
        return run(KernelFormula(step, extents), {**views, **counters}, library, shapes)

    def run_on_host(self, arrays: Arrays, options: Any) -> None:
        def strides_of(array: Any) -> Shape:
            return tuple(stride // array.itemsize for stride in array.strides)

        for step, extents, views in self.views(arrays, strides_of, _numpy_view):
            if step.formula:
                real = arithmetic_dtype(*(dtype_name(view.dtype) for view in views.values()))
                library = NumpyLibrary(NUMPY_DTYPES[real])
                with np.errstate(all="ignore"):
                    for name, values in self.evaluate(step, extents, views, library).items():
                        views[name][...] = values
            else:
                for each in views.values():
                    each[...] = 0

    def plan(
        self, specs: Specs, options: Any, device: Device, scratch_limit: float | None = None
    ) -> Plan:
        buffers = {
            n: BufferView.of(n, place, spec) for place, (n, spec) in enumerate(specs.items())
        }
        real = arithmetic_dtype(*(spec.dtype for spec in specs.values()))
        largest = max(math.prod(specs[name].shape) * specs[name].itemsize for name in self.outputs)
        builder = Builder(device, len(specs), real, scratch_limit or usual_scratch_limit(largest))
        calls = []
        for step, extents, views in self.views(buffers, lambda view: view.strides, _buffer_view):
            if not step.formula:
                for each in views.values():
                    builder.copy(None, _in_wide_elements(each))
                continue
            # The planner fits its tiling to x, which a backward pass may not read.
            whole = (view for view in views.values() if view.shape == extents)
            views["x"] = x = views.get("x") or min(whole, key=lambda view: view.itemsize)
            for name, index in step.counters:
                offset, strides = strided(index, (1,), len(extents))
                counter, shape = BufferView.counter(name, ()), _shape(index, extents)
                views[name] = _buffer_view(counter, offset, shape, tuple(strides))
            row = (step.leading if x.strides[-1] in (0, 1) else -1,)
            formula = KernelFormula(step, extents)
            calls.append(kernels.call_of(views, formula, step.leading, row, self.is_backward))
        if len(calls) == 2 and largest < _FEW_BYTES:
            kernels.plan_together(builder, calls)
        else:
            for views, call in calls:
                with builder.piece():
                    kernels.plan(call, builder, views)
        return builder.finish()
