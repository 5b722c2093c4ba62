"""A formula with products, for a few rows, as one kernel.

It has no derivative and no batching rule, and no exported program holds it. Such calls take the
formula's stages one by one (`_fuse/stages.py`).
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from normcupy._base.dtypes import NUMPY_DTYPES, dtype_name
from normcupy._base.layout import Result, Shape, Spec
from normcupy._cuda.device import Device
from normcupy._cuda.plan import Plan
from normcupy._formula.products import H, Stage, Stages, stages_of
from normcupy._formula.text import ARRAYS, RESULTS, parse
from normcupy._ops.base import Arrays, Names, Op, Specs
from normcupy._ops.fused import FUSED, fused_options
from normcupy._ops.options import FusedOptions
from normcupy.kernels._builder import Builder
from normcupy.kernels._view import BufferView
from normcupy.kernels.linear._plan import Branch, plan_linear
from normcupy.kernels.linear._tiling import MOST_ROWS


def options_of(stage: Stage, options: FusedOptions) -> FusedOptions:
    return options._replace(
        formula=stage.formula,
        numbers=tuple(options.numbers[place] for place in stage.numbers),
        axis=options.axis if parse(stage.formula).statistics else (-1,),
    )


def _product_shape(x: Shape, weight: Shape, name: str) -> Shape:
    if not x or len(weight) != 2 or weight[1] != x[-1]:
        raise ValueError(
            f"{name} has shape {tuple(weight)}, and multiplies an x of shape {tuple(x)}; they must "
            "be (outputs, width) and (..., width)"
        )
    return (*x[:-1], weight[0])


def stages_for(inputs: Specs, options: FusedOptions) -> Stages:
    real = FUSED.arithmetic((spec.dtype for spec in inputs.values()), options)
    return stages_of(options.formula, tuple(inputs[n].ndim for n in ARRAYS if n in inputs), real)


def described(
    stages: Stages, inputs: Specs, options: FusedOptions, names: Sequence[str] = ARRAYS
) -> dict[str, Spec]:
    """Checks a call, and describes its inputs, h, its products and its results. An error calls the
    inputs by these `names`."""
    specs = dict(inputs)

    def describe(stage: Stage) -> None:
        results = FUSED.results(stage.inputs(specs), options_of(stage, options))
        specs.update({name: results[slot].spec() for slot, name in stage.outputs.items()})

    for stage in stages.before:
        describe(stage)
    for name, (weight, dtype) in stages.products.items():
        factors = specs[stages.input].shape, specs[weight].shape
        shape = _product_shape(*factors, names[ARRAYS.index(weight)])
        specs[name] = Result(shape, dtype).spec()
    for branch in stages.branches:
        describe(branch)
    return specs


class _Linear(Op):
    name = "linear"
    inputs, outputs = ARRAYS, RESULTS
    options_type = FusedOptions
    make_options = staticmethod(fused_options)
    rounds_to_out = True

    integer_inputs = staticmethod(FUSED.integer_inputs)
    dtypes_of = staticmethod(FUSED.dtypes_of)
    arithmetic = staticmethod(FUSED.arithmetic)

    def independent_axes(self, ndim: int, options: Any) -> Shape:
        return ()

    def shard_labels(self, shapes: Mapping[str, Shape], options: Any) -> dict[str, Any]:
        return {name: (None,) * len(shape) for name, shape in shapes.items()}

    def check_differentiable(self, options: Any, has_outs: bool) -> None:
        super().check_differentiable(options, has_outs)
        raise NotImplementedError(
            "this code was compiled for a product with no gradient; compile it again with one"
        )

    def serves(self, inputs: Specs, options: FusedOptions) -> bool:
        """Whether h has a few rows, and each thread can finish its own element of a product."""
        stages = stages_for(inputs, options)
        specs = described(stages, inputs, options)
        for branch in stages.branches:
            program = parse(branch.formula)
            names = (*branch.results, *(n for n in branch.arrays if n in stages.products))
            is_even = len({specs[name].shape for name in names}) == 1
            if not is_even or program.statistics or program.counters or program.rotation:
                return False
        rows = math.prod(specs[stages.input].shape[:-1])
        is_few = rows <= MOST_ROWS and all(spec.size for spec in specs.values())
        return is_few and not stages.reductions

    def _results(self, inputs: Specs, options: FusedOptions, wanted: Names) -> dict[str, Result]:
        program = parse(options.formula)
        if (*inputs, len(options.numbers)) != (*program.arrays, len(program.numbers)):
            raise ValueError("the call's arrays and numbers are not those that its formula takes")
        if options.batch or not self.serves(inputs, options):
            raise ValueError("one kernel cannot run this formula on arrays of these shapes")
        specs = described(stages_for(inputs, options), inputs, options)
        return {name: Result(specs[name].shape, specs[name].dtype) for name in program.results}

    def _operands(self, specs: Specs, options: FusedOptions) -> tuple[Stages, dict[str, Spec], str]:
        """Gives the stages, a description of all their operands, and the dtype of arithmetic."""
        inputs = {name: spec for name, spec in specs.items() if name in ARRAYS}
        stages = stages_for(inputs, options)
        operands = described(stages, inputs, options)
        return stages, operands, self.arithmetic((s.dtype for s in operands.values()), options)

    def run_on_host(self, arrays: Arrays, options: FusedOptions) -> None:
        given = {name: Spec(a.shape, a.strides, dtype_name(a.dtype)) for name, a in arrays.items()}
        stages, specs, real = self._operands(given, options)
        named = dict(arrays)

        def run(stage: Stage) -> None:
            outputs = {slot: named[name] for slot, name in stage.outputs.items()}
            FUSED.run_on_host(stage.inputs(named) | outputs, options_of(stage, options))

        if H in specs:
            named[H] = np.empty(specs[H].shape, NUMPY_DTYPES[specs[H].dtype])
        if stages.prologue:
            run(stages.prologue)
        h = named[stages.input].astype(real)
        rows = h.reshape(-1, h.shape[-1])
        for name, product in stages.products.items():
            with np.errstate(all="ignore"):
                found = rows @ named[product.weight].astype(real, copy=False).T
            named[name] = found.reshape(specs[name].shape)
        for branch in stages.branches:
            run(branch)

    def plan(
        self, specs: Specs, options: Any, device: Device, scratch_limit: float | None = None
    ) -> Plan:
        stages, operands, real = self._operands(specs, options)
        builder = Builder(device, len(specs), real, scratch_limit or math.inf)
        # h and the products have no memory, but their views give the stages their shapes.
        views = {name: BufferView.of(name, 0, spec) for name, spec in operands.items()}
        views |= {
            name: BufferView.of(name, i, each) for i, (name, each) in enumerate(specs.items())
        }

        def call_of(stage: Stage, h: BufferView) -> Any:
            outputs = {slot: h if n == H else views[n] for slot, n in stage.outputs.items()}
            return FUSED.kernel_call(stage.inputs(views) | outputs, options_of(stage, options))

        branches = []
        for stage in stages.branches:
            own, call = call_of(stage, views[stages.input])
            weights = {
                "a0" if slot == "x" else slot: views[stages.products[name].weight]
                for slot, name in zip(ARRAYS, stage.arrays, strict=False)
                if name in stages.products
            }
            branches.append(Branch(weights, call.formula, own))
        prologue = stages.prologue
        plan_linear(
            builder, views[stages.input], prologue and (lambda h: call_of(prologue, h)), branches
        )
        return builder.finish()


LINEAR = _Linear()
