"""A user's formula. Its arrays fill the slots x, a1, a2... and x is one of the highest rank."""

import functools
import math
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import replace
from typing import Any

from normcupy._base.dtypes import FLOATS, INTEGERS, arithmetic_dtype, dtype_name
from normcupy._base.layout import Result, Shape, Spec, memory_order
from normcupy._formula.bound import BoundFormula, broadcast, shapes_of
from normcupy._formula.evaluate import backward_pass, forward_pass
from normcupy._formula.graph import Node, array, in_order, leaves, pairing_of
from normcupy._formula.library import Library
from normcupy._formula.listing import listed
from normcupy._formula.shards import Start, can_take_offsets, offsets, with_offsets
from normcupy._formula.stored_sum import stored_sum
from normcupy._formula.tables import Tables, find_tables
from normcupy._formula.text import ARRAYS, RESULTS, parse
from normcupy._ops.backends import BackendOp, Views
from normcupy._ops.base import (
    NOT_DIFFERENTIABLE,
    Arrays,
    Dtypes,
    Names,
    Run,
    Specs,
    gradient_names,
)
from normcupy._ops.numpy_library import value_of
from normcupy._ops.options import FusedOptions
from normcupy._ops.quantization.checks import checked_quantization
from normcupy._ops.quantization.shapes import quantized
from normcupy._ops.shapes import own_shape
from normcupy.kernels._view import BufferView
from normcupy.kernels.rows._call import Call
from normcupy.kernels.rows._planner import call_of
from normcupy.kernels.rows._quantized import Store


def fused_options(
    formula: str,
    numbers: tuple[float, ...],
    axis: tuple[int, ...],
    *,
    dependent_launch: bool = True,
) -> FusedOptions:
    """The tracer has made these options, so there is nothing to check."""
    return FusedOptions(formula, numbers, axis, dependent_launch)


def stores_of(options: FusedOptions) -> list[Store]:
    """Gives a formula's quantised results, and checks their formats."""
    program, stores = parse(options.formula), []
    for name, store in program.stores.items():
        numbers = dict(zip(program.numbers, options.numbers, strict=True))
        number = value_of(store.scale, numbers) if store.scale and not store.given else None
        how = checked_quantization(store.format, number)
        assert how
        stores.append(Store(name, how, store.given, store.found))
    return stores


def _shapes(arrays: Arrays) -> dict[str, Shape]:
    return {name: tuple(array.shape) for name, array in arrays.items()}


def _expanded_views(views: Views, tables: Tables) -> Views:
    """Gives the views of tables and positions the shapes that they expand to, and marks them."""
    views, shapes = dict(views), tables.shapes(_shapes(views))
    for name, rows in tables.positions.items():
        views[name] = replace(views[name][..., None], table_rows=rows)
    for name, table in tables.with_gradients(views).items():
        strides = views[name].strides
        if table.positions:
            *mapped, row_stride, step = strides
            table = table._replace(row_stride=row_stride)
            strides = (*mapped, *[0] * (len(shapes[name]) - len(mapped) - 1), step)
        views[name] = replace(views[name].restrided(shapes[name], strides), table=table)
    return views


def _check_labels(shapes: Mapping[Node, Shape], leading: Shape) -> None:
    """Checks that each `pick` has a column for every row. Labels that broadcast are a mistake."""
    for pick in leaves(shapes, "pick"):
        rows, labels = (tuple(shapes[n][a] for a in leading if n in shapes) for n in pick.inputs)
        if labels != rows:
            raise ValueError(f"labels has shape {labels}; it must be {rows}, one for each row")


@functools.lru_cache(1024)
def _only_drops(formula: str) -> bool:
    """Whether the formula multiplies x by a dropout's factor, and reads x for nothing else."""
    program, x = parse(formula), array("x")
    result, *others = program.results.values()
    if others or program.statistics or not program.counters or result.op != "multiply":
        return False
    return result.inputs[0] is x and x not in in_order(result.inputs[1:], program.counters)


class _FusedOp(BackendOp):
    options_type = FusedOptions
    make_options = staticmethod(fused_options)

    def row_axes(self, ndim: int, options: FusedOptions) -> Shape:
        """With nothing to reduce, the last axis serves as the row."""
        rank = ndim - options.batch
        axes = sorted(set(options.axis))
        if not all(-rank <= axis < 0 for axis in axes if rank or parse(options.formula).statistics):
            raise ValueError(f"axis {options.axis} is out of range for arrays of {rank} axes")
        return tuple(ndim + axis for axis in axes if rank)

    def independent_axes(self, ndim: int, options: FusedOptions) -> Shape:
        row = self.row_axes(ndim, options)
        return tuple(axis for axis in range(ndim) if axis not in row)

    def axis_order(self, ndim: int, options: FusedOptions) -> Shape:
        return self.independent_axes(ndim, options) + self.row_axes(ndim, options)

    def _padded(self, shapes: Mapping[str, Shape], options: FusedOptions) -> dict[str, Shape]:
        """Pads each shape to x's rank."""
        ndim, padded = len(shapes["x"]), {}
        for name, shape in shapes.items():
            sizes = dict(zip(self.placement(name, len(shape), ndim, options), shape, strict=True))
            padded[name] = tuple(sizes.get(axis, 1) for axis in range(ndim))
        return padded

    def integer_inputs(self, options: FusedOptions) -> Names:
        program = parse(options.formula)
        return (*program.positions, *program.integers)

    def dtypes_of(self, name: str, options: FusedOptions) -> Names:
        if name in parse(options.formula).integers:
            return (*INTEGERS, "bool")
        return super().dtypes_of(name, options)

    def arithmetic(self, dtypes: Iterable[str], options: FusedOptions) -> str:
        """A result's own dtype counts, even if its `out` is narrower."""
        program = parse(options.formula)
        own = ["float64"] if program.in_float64 else program.dtypes.values()
        return arithmetic_dtype(*dtypes, *own)

    def tables(self, arrays: Arrays, options: FusedOptions) -> Tables:
        return find_tables(parse(options.formula), _shapes(arrays), options.batch)

    def shard_labels(
        self, shapes: Mapping[str, Shape], options: FusedOptions
    ) -> dict[str, tuple[int | None, ...]]:
        tables = find_tables(parse(options.formula), shapes, options.batch)
        labels = super().shard_labels(tables.shapes(shapes), options)
        labels |= {name: labels[name][:-1] for name in tables.positions}
        gathered = (name for name, t in tables.with_gradients(shapes).items() if t.positions)
        return labels | {name: (*labels[name][: options.batch], None, None) for name in gathered}

    def shard_axes(self, shapes: Mapping[str, Shape], options: FusedOptions) -> Shape:
        """An axis that a result lacks cannot be sharded, since each shard would count the whole of
        that result's cotangent. The shapes of tables have been expanded."""
        program, ndim = parse(options.formula), len(shapes["x"])
        padded, row = self._padded(shapes, options), self.row_axes(ndim, options)
        found = shapes_of(program, padded, row)
        whole = broadcast(padded[name] for name in program.arrays)
        spanning = [padded["x"], *(found[node] for node in program.results.values())]
        # Swizzling needs all the rows, and a counter's offsets need sizes that are not symbolic.
        is_static = all(isinstance(n, int) for n in whole)
        cannot_count = program.counters and not (is_static and can_take_offsets(program))
        if cannot_count or any(store.how.swizzle for store in stores_of(options)):
            return tuple(range(options.batch))
        has_rows = program.statistics or program.rotation or program.stores or pairing_of(found)
        axes = self.independent_axes(ndim, options) if has_rows else range(ndim)
        return tuple(a for a in axes if all(shape[a] == whole[a] for shape in spanning))

    def for_shard(
        self,
        whole: Arrays,
        shards: Arrays,
        options: FusedOptions,
        starts: Mapping[int, Start],
        xp: Library,
    ) -> tuple[Arrays, FusedOptions]:
        program, x = parse(options.formula), shards["x"]
        if not program.counters or 0 in x.shape:
            return shards, options
        all_of, own = (
            self._counters(self.tables(arrays, options).shapes(_shapes(arrays)), options)
            for arrays in (whole, shards)
        )
        found = {n: offsets(xp, all_of[n], own[n], starts, options.batch, x) for n in own}
        formula, more = with_offsets(program, {name: each for name, each in found.items() if each})
        return {**shards, **more}, options._replace(formula=formula)

    def _result_order(self, x: Spec, options: FusedOptions) -> Shape | None:
        """Results keep x's layout, unless the row is its last axes."""
        row = self.row_axes(x.ndim, options)
        return None if not row or row[0] + len(row) == x.ndim else memory_order(x)

    def _forward_results(self, inputs: Specs, options: FusedOptions) -> dict[str, Result]:
        program, x = parse(options.formula), inputs["x"]
        slots = {*program.arrays, *(store.given for store in program.stores.values())} - {None}
        if {*inputs} & {*ARRAYS} != slots or len(options.numbers) != len(program.numbers):
            raise ValueError("the call's arrays and numbers are not those that its formula takes")
        if program.products:
            raise ValueError("this op takes no formula with a product")
        arrays = {name: inputs[name] for name in program.arrays}
        expanded = self.tables(arrays, options).shapes(_shapes(arrays))
        if not all(options.batch <= len(shape) <= x.ndim for shape in expanded.values()):
            raise ValueError("a formula's first array must be one of the highest rank")
        shapes = self._padded(expanded, options)
        whole, row = broadcast(shapes.values()), self.row_axes(x.ndim, options)
        found, results = shapes_of(program, shapes, row), {}
        _check_labels(found, self.independent_axes(x.ndim, options)[options.batch :])
        if any(n != 1 and n != m for s in shapes.values() for n, m in zip(s, whole, strict=True)):
            listed = ", ".join(str(own_shape(spec, options)) for spec in arrays.values())
            raise ValueError(f"the arrays' shapes do not broadcast against each other: {listed}")

        for rope in leaves(program.results.values(), "rope"):
            widths = [found[each][axis] for each in rope.inputs[3:] for axis in row]
            if x.ndim - 1 not in row or any(n != 1 for n in widths):
                raise ValueError(
                    "a formula with RoPE must reduce over the last axis, and over none along which "
                    "the positions vary; split it in two"
                )
            if found[rope.inputs[0]][-1] != whole[-1]:
                raise ValueError("what RoPE rotates must have the formula's whole last axis")
        order = self._result_order(x, options)
        for name, node in program.results.items():
            rank = max(len(expanded[each]) for each in program.sources[name])
            shape = found[node][: options.batch] + found[node][x.ndim - rank + options.batch :]
            if any(n == 0 for n in whole) and all(n != 0 for n in shape):
                raise ValueError(f"an array is empty, but a result has shape {shape}")
            results[name] = Result(shape, program.dtypes[name], order if rank == x.ndim else None)
        for name, how, given, found_name in stores_of(options):
            if results[name].shape != whole:
                raise ValueError(
                    f"a quantised result has shape {results[name].shape}, and not the formula's "
                    f"whole shape, {whole}; quantise it outside the formula"
                )
            scale = inputs.get(given or "")
            results[name], scales = quantized(results[name], row, how, scale, options.batch)
            results |= {found_name: scales} if scales else {}
        if program.statistics:
            lengths = dict.fromkeys(row, 1) | {row[-1]: len(program.statistics)}
            real = self.arithmetic((spec.dtype for spec in arrays.values()), options)
            shape = tuple(lengths.get(axis, n) for axis, n in enumerate(whole))
            results["statistics"] = Result(shape, real)
        return results

    def _counters(self, shapes: Mapping[str, Shape], options: FusedOptions) -> dict[str, Shape]:
        """Gives the shape of each counter, from those of arrays whose tables are expanded. Axes
        that vmap has added are not counted."""
        program, batch = parse(options.formula), options.batch
        if not program.counters:
            return {}
        row = self.row_axes(len(shapes["x"]), options)
        found = shapes_of(program, self._padded(shapes, options), row)
        return {node.detail: (1,) * batch + found[node][batch:] for node in program.counters}

    def bound(self, arrays: Arrays, options: FusedOptions, row: Shape) -> BoundFormula:
        program = parse(options.formula)
        bound = BoundFormula(program, options.numbers, _shapes(arrays), row, value_of)
        dtypes = (dtype_name(arrays[name].dtype) for name in program.arrays)
        if self.arithmetic(dtypes, options) == "float32":
            bound.check_sums_in_float32()
        return bound

    def decomposed(
        self,
        inputs: Arrays,
        dtypes: Dtypes,
        options: FusedOptions,
        library: Library,
        wanted: Collection[str],
    ) -> dict[str, Any]:
        tables = self.tables(inputs, options)
        expanded = tables.expanded(inputs, library)
        arrays = self._aligned(expanded, options)
        for name, shape in self._counters(_shapes(expanded), options).items():
            arrays[name] = library.arange(math.prod(shape), inputs["x"]).reshape(shape)
        # A formula that quantises has no gradient, so only an exporter brings it to a framework.
        if library.is_differentiated and parse(options.formula).stores:
            raise ValueError(
                "a formula that quantises cannot be exported to ONNX; quantise after it"
            )
        bound = self.bound(arrays, options, self.row_axes(inputs["x"].ndim, options))
        if not self.forward_op:
            return forward_pass(bound, arrays, library, wanted)
        shapes = {f"d{name}": a.shape for name, a in arrays.items() if f"d{name}" in wanted}
        found = backward_pass(bound, arrays, library, shapes)
        for name in tables.tables:
            if (gradient := f"d{name}") in found:
                terms = library.as_real(found[gradient]).reshape(expanded[name].shape)
                found[gradient] = tables.gradient(name, terms, inputs, library)
        return found

    def stores(self, present: Container[str], options: FusedOptions) -> list[Store]:
        return stores_of(options)

    def kernel_call(self, views: Views, options: FusedOptions) -> tuple[Views, Call]:
        ndim, row = views["x"].ndim, self.row_axes(views["x"].ndim, options)
        views = _expanded_views(views, self.tables(views, options))
        counters = self._counters(_shapes(views), options)
        views |= {name: BufferView.counter(name, shape) for name, shape in counters.items()}
        views = self.arranged(views, options)
        leading = ndim - len(row)
        bound = self.bound(views, options, tuple(range(leading, ndim)))
        return call_of(views, bound, leading, row, self.forward_op is not None)

    def _cuttable_axes(self, views: Views, call: Call) -> int:
        # A forward piece could overwrite an input that later pieces share. Pieces cannot add up a
        # gradient that positions scatter.
        scatters = any(v.table and v.table.positions for n, v in views.items() if n in self.sums)
        return call.leading if call.backward and not scatters else 0


class _Forward(_FusedOp):
    name = "fused"
    inputs = overwritable = ARRAYS
    outputs = (*RESULTS, "statistics")
    statistics = ("statistics",)
    rounds_to_out = True

    def _results(self, inputs: Specs, options: FusedOptions, wanted: Names) -> dict[str, Result]:
        results = self._forward_results(inputs, options)
        return {name: each for name, each in results.items() if name in (*RESULTS, *wanted)}

    def check_differentiable(self, options: FusedOptions, has_outs: bool) -> None:
        super().check_differentiable(options, has_outs)
        if parse(options.formula).stores:
            raise TypeError(NOT_DIFFERENTIABLE)

    def listing(self, specs: Specs, options: FusedOptions, names: Mapping[str, str]) -> str:
        """Lists both passes for people to read. `names` are the user's own for the arrays."""
        labels = {f"{d}{slot}": f"{d}{name}" for slot, name in names.items() for d in ("", "d")}
        program = parse(options.formula)
        shapes = self._padded(self.tables(specs, options).shapes(_shapes(specs)), options)
        row = self.row_axes(specs["x"].ndim, options)
        bound = BoundFormula(program, options.numbers, shapes, row, value_of)
        arrays = ", ".join(
            f"{labels[n]}: {specs[n].dtype}{[*specs[n].shape]}" for n in program.arrays
        )
        lines = [f"Formula of {arrays}:", *listed(bound.forward(), labels)]
        lines += [
            f"  {labels[n]} stands for 1, or NaN at a position outside the tables"
            for n in program.positions
        ]
        lines += [f"  {store.values} is stored as {store.how}" for store in stores_of(options)]
        if not program.stores:
            backward = bound.backward([f"d{y}" for y, t in program.dtypes.items() if t in FLOATS])
            floats = [f"d{n}" for n in program.arrays if n not in self.integer_inputs(options)]
            lines.append("Backward, with each gradient summed to its array's shape:")
            lines += listed(backward.only(floats), labels)
        return "\n".join(lines)

    def save_for_backward(
        self, inputs: Arrays, results: Arrays, options: FusedOptions
    ) -> tuple[dict[str, Any], FusedOptions]:
        """A residual sum that is stored and then normalised is saved in place of its two terms, as
        `add_rms_norm` saves it."""
        saved, _ = self.save_inputs(inputs, results, options)
        if total := stored_sum(options.formula):
            three = saved[total.first], saved[total.second], results[total.result]
            is_alike = len({dtype_name(each.dtype) for each in three}) == 1
            if is_alike and tuple(three[0].shape) == tuple(three[1].shape):
                saved[total.first] = results[total.result]
                del saved[total.second]
        return saved, options

    def unread(self, inputs: Arrays, options: FusedOptions, needed: Collection[str]) -> Names:
        """Dropout is linear in x. If the result is like x, its cotangent can stand in for x."""
        if {*needed} != {"x"} or not _only_drops(options.formula):
            return ()
        x, (dtype,) = inputs["x"], parse(options.formula).dtypes.values()
        mapped = tuple(x.shape[: options.batch])
        shapes = (shape for name, shape in _shapes(inputs).items() if name != "x")
        is_alike = all(shape in (mapped, (*mapped, 1)) for shape in shapes)
        return ("x",) if is_alike and dtype_name(x.dtype) == dtype else ()

    def vjp(
        self,
        run: Run,
        saved: Arrays,
        options: FusedOptions,
        cotangents: Arrays,
        needed: Collection[str],
    ) -> dict[str, Any]:
        given = {f"d{name}": each for name, each in cotangents.items() if each is not None}
        if given and "x" not in saved:
            saved = {"x": given[f"d{RESULTS[0]}"], **saved}
        total = stored_sum(options.formula)
        slots: Mapping[str, str] = {}
        if total and total.second not in saved:
            slots, options = total.slots, options._replace(formula=total.formula)
        inputs = {slots.get(name, name): each for name, each in saved.items()} | given
        wanted = gradient_names([slots.get(name, name) for name in needed], self.inputs)
        found = run(FUSED_BACKWARD, inputs, options, wanted) if given else {}
        gradients = {name: found.get(f"d{slots.get(name, name)}") for name in needed}
        return {name: each for name, each in gradients.items() if each is not None}


FUSED = _Forward()


class _Backward(_FusedOp):
    name = "fused_backward"
    forward_op = FUSED
    inputs = (*ARRAYS, "statistics", *(f"d{name}" for name in RESULTS))
    outputs = sums = tuple(f"d{name}" for name in ARRAYS)

    def _results(self, inputs: Specs, options: FusedOptions, wanted: Names) -> dict[str, Result]:
        FUSED.check_differentiable(options, has_outs=False)
        forward = self._forward_results(inputs, options)
        shapes = {
            name if name == "statistics" else f"d{name}": result.shape
            for name, result in forward.items()
            if result.dtype in FLOATS
        }
        for name in {*inputs, *({"statistics"} & {*shapes})} - {*ARRAYS}:
            if name not in inputs or tuple(inputs[name].shape) != shapes.get(name):
                raise ValueError(f"{name} does not match the formula's forward pass")
        x, order = inputs["x"], self._result_order(inputs["x"], options)
        return {
            f"d{name}": Result(spec.shape, spec.dtype, order if spec.ndim == x.ndim else None)
            for name, spec in inputs.items()
            if name in ARRAYS and f"d{name}" in wanted and name not in self.integer_inputs(options)
        }


FUSED_BACKWARD = _Backward()
