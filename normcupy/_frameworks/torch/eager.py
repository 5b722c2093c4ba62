"""Plain tensors in eager mode go straight to the back ends, and are recorded for autograd.

That costs a fraction of what a registered operator does.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from normcupy._frameworks.base import Outs
from normcupy._frameworks.gpu import LAYOUTS_KEPT, Routine, start_routine, variables
from normcupy._frameworks.torch import private, storage
from normcupy._frameworks.torch.gradients import Rule, records_gradient, rule_for
from normcupy._frameworks.torch.runner import QuickRunner
from normcupy._ops.base import Arrays, Names, Op, by_name
from normcupy._straight_line import StraightLine, listed


def _goes_unseen(tensors: Iterable[Any]) -> bool:
    return not private.is_watched() and all(t is None or storage.is_plain(t) for t in tensors)


class _Variable(NamedTuple):
    """Stands in for a tensor while an op's rule is written out."""

    name: str
    dtype: Any = None


def _backward(ctx: Any, *cotangents: Any) -> Any:
    """The nodes of one forward routine share their rule, their needs and their routines."""
    (rule, needs, routines), saved = ctx.way_back, ctx.saved_tensors
    for routine in routines:
        if gradients := routine(saved, cotangents):
            return gradients
    named = by_name(rule.op.outputs, cotangents)
    tensors = (*saved, *named.values())
    if not _goes_unseen(tensors) or records_gradient(tensors):
        return rule.gradients(saved, named, needs)
    routine = _prepare_backward(rule, saved, cotangents, needs)
    routines[:] = (routine, *routines)[:LAYOUTS_KEPT]
    return routine(saved, cotangents)


_record = private.recorder(_backward)


class _Runner(QuickRunner):
    def write_tests(self, code: StraightLine, arrays: Arrays) -> None:
        private.write_unwatched_test(code)
        if any(tensor.requires_grad for tensor in arrays.values()):
            enabled = code.bind("grad_enabled", torch.is_grad_enabled)
            code.require(f"{enabled}() is {torch.is_grad_enabled()}")
        super().write_tests(code, arrays)


class _ForwardRunner(_Runner):
    def prepare(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Routine | None:
        if not _goes_unseen((*arrays, *(outs or ()))):
            return None
        code, given = start_routine(op, arrays, outs)
        if records_gradient(given.values()):
            op.check_differentiable(options, outs is not None)
            return None if wanted else self._prepare_recorded(code, op, given, options)
        specs = self.write_call(code, op, given, options, wanted)
        if outs:
            private.write_version_bumps(code, listed(by_name(op.outputs, outs)))
        code.add(f"return {variables(op.outputs, specs)}")
        return code.function()

    def _prepare_recorded(self, code: StraightLine, op: Op, given: Arrays, options: Any) -> Routine:
        """Its outputs stop at the last that has a gradient."""
        specs = self.write_call(code, op, given, options, op.statistics)
        operands = {name: _Variable(name, spec.dtype) for name, spec in specs.items()}
        rule, saved = rule_for(op, options, tuple(given), operands)
        last = max(op.outputs.index(n) for n in op.outputs if n in specs and n not in op.statistics)
        needs = tuple(tensor.requires_grad for tensor in given.values())
        way_back = code.bind("way_back", (rule, needs, []))
        results = variables(op.outputs[: last + 1], specs)
        last_argument = listed([way_back, listed(each.name for each in saved), results])
        code.add(f"return {code.bind('record', _record)}{listed([*given, last_argument])}")
        return code.function()


class _BackwardRunner(_Runner):
    def write_addresses(self, code: StraightLine, names: Iterable[str]) -> None:
        """No argument crosses here: autograd hands back its own tensors, on a thread that has just
        woken, where every step is slow."""
        for name in names:
            code.add(f"{name}_at = {code.bind('address', self.address)}({name})")

    def prepare_backward(
        self, rule: Rule, saved: Sequence[Any], cotangents: Sequence[Any], needs: Sequence[bool]
    ) -> Routine:
        """It takes the saved tensors and the cotangents, and gives what `Rule.gradients` would."""
        code = StraightLine("saved", "cotangents")
        outputs = rule.op.outputs[: len(cotangents)]
        saved_names = [f"saved_{name}" for name in rule.saved]
        cotangent_names = [f"by_{name}" for name in outputs]
        tensors = by_name((*saved_names, *cotangent_names), (*saved, *cotangents))
        code.add(f"{listed(saved_names)} = saved; {listed(cotangent_names)} = cotangents")
        for name in cotangent_names:
            code.require(f"{name} is {'not None' if name in tensors else 'None'}")

        def write(op: Op, inputs: Arrays, options: Any, wanted: Names) -> Arrays:
            given = {name: tensors[inputs[name]] for name in op.inputs if name in inputs}
            for name in given:
                code.add(f"{name} = {inputs[name]}")
            self.write_call(code, op, given, options, wanted)
            return {name: name for name in wanted}

        present = {n: v for n, v in zip(outputs, cotangent_names, strict=True) if v in tensors}
        code.add(f"return {listed(map(str, rule.gradients(saved_names, present, needs, write)))}")
        return code.function()


_prepare_backward = _BackwardRunner().prepare_backward
# None, with nothing done, if torch must see the call or a tensor is not plain.
run = _ForwardRunner().run
