"""The base classes of the ops whose formula is a fixed one from definitions.py."""

from collections.abc import Collection, Container, Mapping
from typing import Any

from normcupy._base.layout import Result, Shape
from normcupy._formula.evaluate import evaluate
from normcupy._formula.formula import Formula
from normcupy._formula.library import Library
from normcupy._ops import definitions
from normcupy._ops.backends import BackendOp, Views
from normcupy._ops.base import Arrays, Dtypes, Specs
from normcupy._ops.quantization.shapes import quantized
from normcupy.kernels.rows._call import Call
from normcupy.kernels.rows._quantized import Store


class NamedOp(BackendOp):
    forward_op: "NamedOp | None" = None
    kernel: str  # the name that profilers show

    def definition(self, dtypes: Dtypes, options: Any) -> Formula:
        """Gives the op's formula. A forward op must state its own, and a backward op derives it."""
        assert self.forward_op
        return definitions.backward(self.forward_op.definition(dtypes, options), dtypes)

    def kernel_call(self, views: Views, options: Any) -> tuple[Views, Call]:
        ndim, row = views["x"].ndim, self.row_axes(views["x"].ndim, options)
        # Where vmap has mapped every axis, the last one serves as the row.
        leading = ndim - len(row) if row else max(ndim - 1, 0)
        dtypes = {name: view.dtype for name, view in views.items()}
        formula = self.definition(dtypes, options).only(views).lowered()
        trailing, backward = not row or row[0] == leading, self.forward_op is not None
        call = Call(self.kernel, formula, leading, trailing, backward, self.statistics)
        return self.arranged(views, options), call

    def _formula_arrays(self, inputs: Arrays, options: Any) -> tuple[dict[str, Any], Shape]:
        """Gives the arrays as the formula takes them, and the axes of a row among theirs."""
        return self._aligned(inputs, options), self.row_axes(inputs["x"].ndim, options)

    def decomposed(
        self,
        inputs: Arrays,
        dtypes: Dtypes,
        options: Any,
        library: Library,
        wanted: Collection[str],
    ) -> dict[str, Any]:
        arrays, row = self._formula_arrays(inputs, options)
        library = library.for_rows(row, arrays["x"].shape)
        if self.forward_op and library.is_differentiated:
            forward = self.forward_op.definition(dtypes, options)
            for statistics in forward.reductions():
                source = Formula({"source": statistics.inputs[0]}, forward.numbers)
                arrays["mean"], arrays["rstd"] = library.differentiable_statistics(
                    evaluate(source, arrays, library)["source"], arrays.get("mean"), arrays["rstd"]
                )
        formula = self.definition(dtypes, options).only(wanted)
        found = evaluate(formula, arrays, library)
        for name in formula.parameters:
            if (gradient := f"d{name}") in found:
                found[gradient] = library.sum_to(found[gradient], arrays[name].shape, arrays["x"])
        return found


class QuantizingOp(NamedOp):
    """A forward op with the input `scale` and the outputs `y` and `found_scale`."""

    def stores(self, present: Container[str], options: Any) -> list[Store]:
        how, given = options.quantization, "scale" if "scale" in present else None
        return [Store("y", how, given, "found_scale")] if how else []

    def y_results(
        self, y: Result, row_axes: Shape, inputs: Specs, options: Any
    ) -> dict[str, Result]:
        if not options.quantization:
            return {"y": y}
        y, scale = quantized(y, row_axes, options.quantization, inputs.get("scale"), options.batch)
        return {"y": y, "found_scale": scale} if scale else {"y": y}

    def shard_axes(self, shapes: Mapping[str, Shape], options: Any) -> Shape:
        """Each shard would pad and swizzle its own rows, so swizzling takes them all."""
        if options.quantization and options.quantization.swizzle:
            return tuple(range(options.batch))
        return super().shard_axes(shapes, options)
