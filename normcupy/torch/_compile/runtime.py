"""What a rewritten graph calls to run a region, and how autograd differentiates that."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from normcupy._cuda import compile, driver
from normcupy._frameworks.torch import library, private
from normcupy._frameworks.torch.adapter import ADAPTER
from normcupy._frameworks.torch.gradients import records_gradient
from normcupy._layout import Spec
from normcupy._ops import OPS
from normcupy.torch._compile.passes import Options, Pass
from normcupy.torch._compile.plainly import run_plainly
from normcupy.torch._compile.region import Region, Term
from normcupy.torch._compile.sizes import hint
from normcupy.torch._compile.tensors import Tensor

_OPTIONS = Options()
_Execute = Callable[[Pass, Sequence[Any]], Sequence[Any]]


def _directly(op: Pass, tensors: Sequence[Any]) -> Sequence[Any]:
    return ADAPTER.call_directly(op, tensors, _OPTIONS, (), None) or run_plainly(op, tensors)


def _by_operator(op: Pass, tensors: Sequence[Any]) -> Sequence[Any]:
    """So that a compiler sees it."""
    if op.name not in OPS:
        library._register(op)
        OPS[op.name] = op
    return [*library.call(op, tensors, _OPTIONS, ()).values()]


def _with_aliases(places: Sequence[int], tensors: Sequence[Any], inputs: int) -> tuple[Any, ...]:
    """Autograd tells outputs apart by their objects."""
    return tuple(
        tensors[place].detach() if place < inputs or place in places[:output] else tensors[place]
        for output, place in enumerate(places)
    )


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Region, _Execute], *inputs: Any) -> tuple[Any, ...]:
        region, execute = ctx.call = call
        tensors = (*inputs, *execute(region.forward, inputs))
        ctx.save_for_backward(*[tensors[place] for place in region.saved])
        ctx.set_materialize_grads(False)
        return _with_aliases(region.outputs, tensors, len(inputs))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        region, execute = ctx.call
        op, places, terms = region.backward(tuple([each is not None for each in cotangents]))
        tensors = (*ctx.saved_tensors, *cotangents)
        operands = [tensors[place] for place in places]
        results = op and (run_plainly if records_gradient(operands) else execute)(op, operands)
        gradients = [None] * len(ctx.needs_input_grad)
        for place, own in enumerate(terms, 1):
            for term in own:
                part = results[term.result] if term.result is not None else _slice(term, cotangents)
                gradients[place] = part if gradients[place] is None else gradients[place] + part
        return tuple(gradients)


def _slice(term: Term, cotangents: Sequence[Any]) -> torch.Tensor:
    cotangent = cotangents[term.cotangent]
    for part in term.slices:
        cotangent = cotangent.narrow(*part)
    return cotangent


def function_of(region: Region, is_traced: bool) -> Callable[..., Sequence[Any]]:
    """It takes the region's inputs, and gives its outputs."""
    is_direct = private.PRESENT and not is_traced
    execute, op, places = _directly if is_direct else _by_operator, region.forward, region.outputs
    call = region, execute
    own = [place - len(op.inputs) for place in places]
    pick = operator.itemgetter(*own, 0)

    def recorded(*inputs: Any) -> Sequence[Any]:
        if is_direct and private.is_intercepted():
            tensors = (*inputs, *run_plainly(op, inputs))
            return [tensors[place] for place in places]
        return _Recorded.apply(call, *inputs)

    def fused(*inputs: Any) -> Sequence[Any]:
        return pick(execute(op, inputs))

    return recorded if region.records else fused


def _spec(tensor: Tensor) -> Spec:
    return Spec(tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.strides)), tensor.dtype)


def compile_ahead(regions: Iterable[Region], values: Any) -> None:
    """Compiles all the kernels side by side, for the layouts that they are expected to meet.
    `values` has each symbol's."""
    kernels: dict[int, list[Any]] = {}
    for region in regions:
        device = region.results[0].device
        if device.type != "cuda":
            continue

        def planned(op: Pass, given: Sequence[Spec], ordinal: int = device.index) -> list[Spec]:
            specs = dict(zip(op.inputs, given, strict=True))
            specs |= {name: each.spec() for name, each in op.results(specs, _OPTIONS).items()}
            plan = op.plan(specs, _OPTIONS, driver.device_facts(ordinal))
            kernels.setdefault(ordinal, []).extend(plan.kernels)
            return [*specs.values()]

        shape = tuple(values[each] for each in region.symbols)
        sizes = [Spec(shape, (0,) * len(shape), "float32")] * bool(shape)
        specs = planned(region.forward, [*map(_spec, region.inputs), *sizes])
        if region.records:
            op, places, _ = region.backward((True,) * len(region.outputs))
            specs = [specs[place] for place in (*region.saved, *region.outputs)]
            if op:
                planned(op, [specs[place] for place in places])
    for ordinal, each in kernels.items():
        compile.load(each, ordinal)
