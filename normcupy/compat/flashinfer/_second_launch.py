"""Quantises in a second launch, whose arguments are checked before the first launch writes."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from normcupy._base.arguments import rename_arguments
from normcupy._base.layout import Result, Shape, Spec, dense_strides
from normcupy._cuda.device import Device
from normcupy._cuda.plan import Plan
from normcupy._formula.bound import broadcast
from normcupy._frameworks import lazy_torch, opaque
from normcupy._frameworks.base import Outs
from normcupy._frameworks.mixed import in_one_framework
from normcupy._frameworks.registry import adapter_for
from normcupy._ops import QUANTIZE, ROW_NORM
from normcupy._ops.base import OUT_ARGUMENTS, Arrays, Names, Op, Specs, by_name
from normcupy._ops.overlap import OverlapCheck
from normcupy._quantizing import call_quantized
from normcupy.formats import Format

# These slots hold what earlier launches write. The values and the scales follow them.
_EARLIER = ("y0", "y1", "y2")
_OUTPUTS = (*_EARLIER, *QUANTIZE.outputs)


class QuantizeCheck(Op):
    """The quantise op's checks, on a call that also holds the earlier launches' arrays.

    It is an op that computes nothing, so that a repeat call costs only a launcher's guards.
    """

    name = "quantize_check"
    outputs = _OUTPUTS
    options_type = QUANTIZE.options_type
    make_options = staticmethod(QUANTIZE.make_options)

    def __init__(self, terms: Names, *, after_formula: bool = False, batch: int = 0) -> None:
        """`terms` names the first launch's inputs besides x. That launch is a row norm or, with
        `after_formula`, a formula, whose terms may all be overwritten and may broadcast its result
        to a shape larger than x's."""
        self.inputs = ("x", *terms, "global_scale")
        self.overwritable = ("x", *terms) if after_formula else ROW_NORM.overwritable
        self._shaping = ("x", *terms) if after_formula else ("x",)
        self._batch = batch
        self._opaque = self._run  # the registry's reference is weak
        self._token = opaque.register(self._opaque)
        super().__init__()

    def __call__(self, inputs: Sequence[Any], format: Format, outs: Mapping[str, Any]) -> None:
        """Runs the checks. `outs` holds what earlier launches write, then the values and the
        scales, under the caller's names for them."""
        padding = [None] * (len(_OUTPUTS) - len(outs))
        call = tuple(inputs), *format._described(), (*padding, *outs.values()), tuple(outs)
        if hasattr(inputs[0], "__torch_function__") and lazy_torch.is_dynamo_compiling():
            from normcupy._frameworks.torch.dynamo import opaque_in_graph

            opaque_in_graph(self._token, *call)
        else:
            self._run(*call)

    def _run(
        self, inputs: Sequence[Any], format: Any, scale: Any, outs: tuple[Any, ...], names: Names
    ) -> None:
        is_number = isinstance(scale, numbers.Real)
        number, arrays = (scale, (*inputs, None)) if is_number else (None, (*inputs, scale))
        options = self.cached_options(format=format, scale=number, batch=self._batch)
        try:
            if not adapter_for("x", arrays[0]).call_directly(self, arrays, options, (), outs):
                self._run_slowly(arrays, options, outs)
        except (TypeError, ValueError) as error:
            slots = map(OUT_ARGUMENTS.__getitem__, _OUTPUTS[-len(names) :])
            rename_arguments(error, {"x": "input", **dict(zip(slots, names, strict=True))})
            raise

    def _run_slowly(self, arrays: Sequence[Any], options: Any, outs: Outs) -> None:
        adapter, arrays, outs, _ = in_one_framework(self, arrays, outs)
        if adapter.takes_any_array or not hasattr(arrays[0], "__torch_function__"):
            adapter.call(self, arrays, options, (), outs)
            return
        if adapter.call_directly(self, arrays, options, (), outs):
            return
        # torch's adapter would go on from these checks to an operator, and copy its results.
        from normcupy._frameworks.torch import checks, gradients, storage

        given = by_name(self.slots, (*arrays, *(outs or ())))
        if gradients.records_gradient(given.values()):
            self.check_differentiable(options, has_outs=True)
        checks.checked_results(self, given, options, ())
        checks.check_memory(self, given)
        for name, out in by_name(QUANTIZE.outputs, (outs or ())[len(_EARLIER) :]).items():
            spec = storage.spec_of(name, out)
            if all(type(size) is int for size in (*spec.shape, *spec.strides)):  # not symbolic
                OverlapCheck(self, {name: spec})

    def _of_quantize(self, specs: Specs) -> dict[str, Spec]:
        """Gives the quantise op's operands. Its x is float32, since no check depends on which float
        it is."""
        shapes = [tuple(specs[name].shape) for name in self._shaping if name in specs]
        ndim = max(map(len, shapes))
        shape = broadcast((1,) * (ndim - len(each)) + each for each in shapes)
        others = (specs.get(name) for name in ("global_scale", *QUANTIZE.outputs))
        return by_name(QUANTIZE.slots, (Spec(shape, dense_strides(shape), "float32"), *others))

    def fresh_results(self, given: Specs, options: Any, wanted: Names) -> dict[str, Result]:
        QUANTIZE.fresh_results(self._of_quantize(given), options, ())
        return {}

    def plan(
        self, specs: Specs, options: Any, device: Device, scratch_limit: float | None = None
    ) -> Plan:
        """Runs the quantise op's planner, which refuses some layouts, and plans no launch."""
        own = self._of_quantize(specs)
        own |= {name: r.spec() for name, r in QUANTIZE.fresh_results(own, options, ()).items()}
        QUANTIZE.plan(own, options, device)
        return Plan()

    def may_overwrite(self, output: str, name: str) -> bool:
        return output in _EARLIER and name in self.overwritable

    def _results(self, inputs: Specs, options: Any, wanted: Names) -> dict[str, Result]:
        return {}

    def independent_axes(self, ndim: int, options: Any) -> Shape:
        return ()

    def run_on_host(self, arrays: Arrays, options: Any) -> None:
        pass


def quantize(
    y: Any, format: Format, out: Any, scale_out: Any, *, pdl: bool = True, batch: int = 0
) -> tuple[Any, Any]:
    outs = None if out is None and scale_out is None else (out, scale_out)
    return call_quantized(QUANTIZE, (y, format), outs, (), dependent_launch=pdl, batch=batch)[0]
