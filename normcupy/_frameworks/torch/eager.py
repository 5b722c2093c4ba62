"""Plain tensors in eager mode go straight to the back ends, and are recorded for autograd.

That costs a fraction of what a registered operator does.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from normcupy._frameworks.base import Outs
from normcupy._frameworks.gpu import Routine, variables
from normcupy._frameworks.torch import storage
from normcupy._frameworks.torch.gradients import rule_for, save
from normcupy._ops.base import Arrays, Names, Op, by_name
from normcupy._straight_line import StraightLine, listed

_transforms_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracing = torch._C._is_tracing


def _watched() -> Any:
    """Whether torch must see each op."""
    return (
        _transforms_active()
        or _dispatch_modes()
        or _jit_tracing()
        or forward_ad._current_level >= 0
    )


def records_gradient(tensors: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class _Eager(torch.autograd.Function):
    """Adopts results that are already made. Its arguments are an op's inputs, and then (the rule,
    what that saves, the results that have a gradient)."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
        rule, saved, results = arguments[-1]
        save(ctx, rule, saved)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return ctx.rule.gradients(run, ctx, cotangents)


# Function.apply adds only what torch.func needs, and that goes another way.
_record = super(torch.autograd.Function, _Eager).apply
# The node's own method only looks for `backward`.
_Eager._backward_cls.apply = _Eager.backward  # type: ignore[attr-defined]


class _Runner(storage.Runner):
    def write_tests(self, code: StraightLine, arrays: Arrays) -> None:
        code.require(f"not {code.bind('watched', _watched)}()")
        if any(tensor.requires_grad for tensor in arrays.values()):
            enabled = code.bind("grad_enabled", torch.is_grad_enabled)
            code.require(f"{enabled}() is {torch.is_grad_enabled()}")
        super().write_tests(code, arrays)

    def prepare(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Routine | None:
        tensors = by_name(op.slots, (*arrays, *(outs or ()))).values()
        if _watched() or not all(map(storage.is_plain, tensors)):
            return None
        if records_gradient(tensors):
            op.check_differentiable(options, outs is not None)
            return None if wanted else self._prepare_recorded(op, arrays, options)
        code, specs = self.write_call(op, arrays, options, wanted, outs)
        if outs:
            bump = code.bind("bump_versions", torch._C._increment_version)
            code.add(f"{bump}({listed(by_name(op.outputs, outs))})")
        code.add(f"return {variables(op.outputs, specs)}")
        return code.function()

    def _prepare_recorded(self, op: Op, arrays: Sequence[Any], options: Any) -> Routine:
        """Its outputs stop at the last that has a gradient."""
        code, specs = self.write_call(op, arrays, options, op.statistics, None)
        rule = rule_for(op, options, specs)
        last = max(op.outputs.index(n) for n in op.outputs if n in specs and n not in op.statistics)
        results = variables(op.outputs[: last + 1], specs)
        note = f"({code.bind('rule', rule)}, {listed(rule.saved)}, {results})"
        code.add(f"return {code.bind('record', _record)}({', '.join(op.inputs)}, {note})")
        return code.function()


# None, with nothing done, if torch must see the call or a tensor is not plain.
run = _Runner().run
