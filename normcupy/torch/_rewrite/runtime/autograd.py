"""What a rewritten graph calls to run a region, and how autograd differentiates that."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from normcupy._frameworks.base import Outs
from normcupy._frameworks.launcher import Launcher
from normcupy._frameworks.torch import library, private, storage, tangents
from normcupy._frameworks.torch.eager import DirectRunner, can_bypass_dispatcher
from normcupy._frameworks.torch.gradients import records_gradient
from normcupy._ops import OPS
from normcupy._ops.base import Names, Op
from normcupy.torch._rewrite.fusion.inputs import Input
from normcupy.torch._rewrite.fusion.region import Region
from normcupy.torch._rewrite.runtime import versions
from normcupy.torch._rewrite.runtime.decomposed import run_decomposed
from normcupy.torch._rewrite.runtime.gradients import Gradients
from normcupy.torch._rewrite.runtime.region_op import OPTIONS, RegionOp

Tensors = Sequence[Any]
_OTHER_PATH = (
    "A fused region saves other tensors under torch.func or forward mode, so it cannot run there "
    "within a checkpoint or other saved-tensor hooks. Run that code unpatched and uncompiled."
)


def _gives_all_gradients(op: Any, tensors: Tensors) -> bool:
    """Whether the region gives a gradient to each input that needs one. An update in place can make
    a tensor need one that tracing did not see."""
    others = (each for name, each in zip(op.inputs, tensors, strict=True) if name not in op.learned)
    return not records_gradient(others)


class Runner(DirectRunner):
    """Launches regions' ops. It leaves gradients to its caller, and gives None where torch must see
    each op. Each graph has its own, so that the launchers are freed with the graph."""

    def prepare(
        self, op: Op, arrays: Tensors, options: Any, wanted: Names, outs: Outs
    ) -> Launcher | None:
        can_run = can_bypass_dispatcher(arrays) and _gives_all_gradients(op, arrays)
        return super().prepare(op, arrays, options, wanted, outs) if can_run else None


def _by_operator(op: RegionOp, tensors: Tensors) -> Tensors:
    """Runs the op as a registered torch operator, so that a compiler or a dispatch mode sees it."""
    if op.name not in OPS:
        library.register(op)
        OPS[op.name] = op
    return [*library.call(op, tensors, OPTIONS, ()).values()]


def _is_transformed(tensors: Tensors) -> bool:
    is_dual = tangents.are_possible(tensors[0]) and any(map(tangents.is_dual, tensors))
    return is_dual or private.is_under_torch_func()


def _when_intercepted(op: RegionOp, tensors: Tensors) -> Tensors | None:
    """Runs the region as one operator for a dispatch mode to see, or gives None if it cannot. The
    region then saves the same tensors as without the mode, which a checkpoint needs if only one of
    its passes has that mode."""
    if _is_transformed(tensors) or not all(map(storage.is_plain, tensors)):
        return None
    if not _gives_all_gradients(op, tensors):
        return None
    with torch.no_grad():
        return _by_operator(op, tensors)


class RegionOps:
    """A region's forward and backward ops. Build it after scheduling, when its outputs are set."""

    def __init__(self, region: Region, runner: Runner) -> None:
        self.region, self.forward, self.run = region, region.forward(), runner.run
        self.outputs = region.outputs(self.forward)
        self.gradients = None
        if region.records:
            self.gradients = Gradients(region, self.forward)

    def saved_inputs(self) -> dict[int, Input]:
        """Gives the inputs that are saved, by their places among the saved tensors."""
        assert self.gradients is not None
        inputs = self.region.inputs
        return {k: inputs[p] for k, p in enumerate(self.gradients.saved) if p < len(inputs)}

    def inputs_sharing_gradients(self) -> list[list[int]]:
        """Groups the inputs whose gradient is one result of the backward op."""
        if self.gradients is None:
            return []
        terms = self.gradients[(True,) * len(self.outputs)].terms
        results = {term.result for term in terms} - {None}
        return [[term.input for term in terms if term.result == each] for each in results]

    def saved_and_outputs(self, tensors: Tensors) -> tuple[Tensors, Tensors]:
        """Picks the tensors to save and the outputs from the forward op's inputs and results. Each
        alias is a new object, since autograd tells outputs apart by identity."""
        assert self.gradients is not None
        outputs = [tensors[p].detach() if is_alias else tensors[p] for p, is_alias in self.outputs]
        return tuple([tensors[place] for place in self.gradients.saved]), tuple(outputs)


def _backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
    """Gives a gradient for each of the region's inputs, and None for the node's last argument."""
    ops, is_traced, witnesses = ctx.backward_state
    op, places, terms = ops.gradients[tuple([each is not None for each in cotangents])]
    tensors = (*versions.saved_tensors(ctx, witnesses), *cotangents)
    operands = [tensors[place] for place in places]
    results: Any = None
    if op and not records_gradient(operands):
        if is_traced:
            results = _by_operator(op, operands)
        else:
            results = ops.run(op, operands, OPTIONS, (), None) or _when_intercepted(op, operands)
    results = results or (op and run_decomposed(op, operands))
    gradients: list[Any] = [None] * (len(ops.forward.inputs) + 1)
    for place, result, cotangent, slices in terms:
        part = cotangents[cotangent] if result is None else results[result]
        for each in slices:
            part = part.narrow(*each)
        gradients[place] = part if gradients[place] is None else gradients[place] + part
    return tuple(gradients)


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensors:
        *inputs, ops = arguments
        ctx.backward_state = ops, True, ()
        tensors = (*inputs, *_by_operator(ops.forward, inputs))
        saved, outputs = ops.saved_and_outputs(tensors)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return _backward(ctx, *cotangents)


if private.PRESENT:
    _record = private.recorder(_backward)


def _recording(ops: RegionOps) -> Callable[..., Tensors]:
    op, state, saved_inputs = ops.forward, (ops, False, ()), ops.saved_inputs()
    run = ops.run
    copied = {place for place, each in saved_inputs.items() if each.is_copied}
    watched = [place for place, each in saved_inputs.items() if each.is_watched]

    def recorded(*inputs: Any) -> Tensors:
        results = run(op, inputs, OPTIONS, (), None) or _when_intercepted(op, inputs)
        if not results:
            if private.saved_tensor_hooks() and _is_transformed(inputs):
                raise RuntimeError(_OTHER_PATH)
            tensors = (*inputs, *run_decomposed(op, inputs))
            return [tensors[place] for place, _ in ops.outputs]
        saved, outputs = ops.saved_and_outputs((*inputs, *results))
        if copied or True in map(torch.is_inference, saved):  # Autograd refuses to save those.
            saved = tuple(
                each.clone() if place in copied or each.is_inference() else each
                for place, each in enumerate(saved)
            )
        if watched and private.saved_tensor_hooks():
            witnesses = versions.witnesses_of(saved[place] for place in watched)
            return _record(*inputs, ((ops, False, witnesses), saved, outputs))
        return _record(*inputs, (state, saved, outputs))

    return recorded


def function_of(ops: RegionOps, is_traced: bool) -> Callable[..., Tensors]:
    """Gives a function from the region's inputs to its outputs."""
    op, records, run = ops.forward, ops.region.records, ops.run
    # An itemgetter gives a tuple only for two places or more.
    among_results = operator.itemgetter(*(p - len(op.inputs) for p, _ in ops.outputs), 0)

    def traced(*inputs: Any) -> Tensors:
        if records:
            return _Traced.apply(*inputs, ops)
        return among_results(_by_operator(op, inputs))

    def fused(*inputs: Any) -> Tensors:
        results = run(op, inputs, OPTIONS, (), None) or _when_intercepted(op, inputs)
        return among_results(results or run_decomposed(op, inputs))

    if is_traced or not private.PRESENT:
        return traced
    return _recording(ops) if records else fused
