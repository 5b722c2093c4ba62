"""Plain tensors in eager mode bypass torch's dispatcher and go straight to launchers.

That costs a fraction of what a registered operator does. It needs torch's private names. If a call
needs a gradient, its launcher also records an autograd node, which has launchers of its own.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from normcupy._base.code_builder import CodeBuilder, listed
from normcupy._base.layout import Shape
from normcupy._frameworks.base import Outs
from normcupy._frameworks.cache import LAYOUTS_KEPT
from normcupy._frameworks.launcher import Launcher, start_launcher, variables
from normcupy._frameworks.torch import private, storage
from normcupy._frameworks.torch.gradients import Rule, records_gradient, rule_for
from normcupy._frameworks.torch.runner import QuickRunner
from normcupy._ops.base import Arrays, Names, Op, by_name


def can_bypass_dispatcher(tensors: Iterable[Any]) -> bool:
    return not private.is_intercepted() and all(t is None or storage.is_plain(t) for t in tensors)


def _write_mode_guards(code: CodeBuilder, tensors: Arrays) -> None:
    private.write_eager_guard(code)
    if any(tensor.requires_grad for tensor in tensors.values()):
        enabled = code.bind("grad_enabled", torch.is_grad_enabled)
        code.require(f"{enabled}() is {torch.is_grad_enabled()}")


class DirectRunner(QuickRunner):
    """A runner for tensors that torch itself passes, whose addresses it takes without DLPack."""

    may_be_nested = True
    unguarded: Names = ()  # the operands that nothing can have changed

    def write_guards(self, code: CodeBuilder, arrays: Arrays) -> None:
        guarded = {name: tensor for name, tensor in arrays.items() if name not in self.unguarded}
        _write_mode_guards(code, guarded)
        for name in guarded if self.may_be_nested else ():
            code.require(f"not getattr({name}, 'is_nested', True)")
        self.write_layout_guards(code, guarded)
        self.write_data_pointers(code, arrays)
        storage.write_storage_guards(code, guarded)


def _backward(ctx: Any, *cotangents: Any) -> Any:
    """Runs an autograd node's backward pass. Like nodes share one `backward_state`: the rule, which
    inputs need gradients, whether saved-tensor hooks were active, and the launchers so far."""
    (rule, needs, hooked, launchers), saved = ctx.backward_state, ctx.saved_tensors
    for launcher in launchers:
        if gradients := launcher(saved, cotangents):
            return gradients
    named = by_name(rule.op.outputs, cotangents)
    tensors = (*saved, *named.values())
    if not can_bypass_dispatcher(tensors) or records_gradient(tensors):
        from normcupy._frameworks.torch import library  # registering takes tenths of a second

        return rule.gradients(saved, named, needs, library.run_backward)
    launcher = _BackwardRunner(rule, hooked).prepare_backward(saved, cotangents, needs)
    launchers[:] = (launcher, *launchers)[:LAYOUTS_KEPT]
    return launcher(saved, cotangents)


class _BackwardRunner(DirectRunner):
    """Its launchers guard only what can have changed, since each step is slow in autograd's thread,
    which has just woken. A saved-tensor hook may give back anything. Without one, no tensor can be
    nested, and the statistics are as the forward launcher left them."""

    def __init__(self, rule: Rule, hooked: bool) -> None:
        super().__init__()
        self._rule, self.may_be_nested = rule, hooked
        self.unguarded = () if hooked else rule.op.statistics

    def prepare_backward(
        self, saved: Sequence[Any], cotangents: Sequence[Any], needs: Sequence[bool]
    ) -> Launcher:
        """Generates a launcher that takes the saved tensors and the cotangents, and returns what
        `Rule.gradients` would."""
        rule, code = self._rule, CodeBuilder("backward_launcher", ["saved", "cotangents"])
        outputs = rule.op.outputs[: len(cotangents)]
        saved_names = [f"saved_{name}" for name in rule.saved]
        cotangent_names = [f"grad_{name}" for name in outputs]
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


if private.PRESENT:
    _record = private.recorder(_backward)


class _Variable(NamedTuple):
    """A launcher's variable. An op is shown these in place of tensors, to say which it saves."""

    name: str
    dtype: str
    shape: Shape


class _ForwardRunner(QuickRunner):
    def write_guards(self, code: CodeBuilder, arrays: Arrays) -> None:
        _write_mode_guards(code, arrays)
        super().write_guards(code, arrays)

    def prepare(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Launcher | None:
        if not can_bypass_dispatcher((*arrays, *(outs or ()))):
            return None
        code, given = start_launcher(op, arrays, outs)
        if records_gradient(given.values()):
            op.check_differentiable(options, outs is not None)
            return None if wanted else self._prepare_recorded(code, op, given, options)
        specs = self.write_call(code, op, given, options, wanted)
        if outs:
            private.write_version_bumps(code, listed(by_name(op.outputs, outs)))
        code.add(f"return {variables(op.outputs, specs)}")
        return code.function()

    def _prepare_recorded(self, code: CodeBuilder, op: Op, given: Arrays, options: Any) -> Launcher:
        """Generates a launcher that also records an autograd node. It returns the outputs only as
        far as the last differentiable one, which leaves out the statistics."""
        specs = self.write_call(code, op, given, options, op.statistics)
        operands = {name: _Variable(name, spec.dtype, spec.shape) for name, spec in specs.items()}
        needs = tuple(tensor.requires_grad for tensor in given.values())
        rule, saved = rule_for(op, options, tuple(given), operands, needs)
        last = max(op.outputs.index(n) for n in op.outputs if n in specs and n not in op.statistics)
        hooked = code.bind("hooked_state", (rule, needs, True, []))
        unhooked = code.bind("unhooked_state", (rule, needs, False, []))
        state = f"{hooked} if {code.call('hooks', private.saved_tensor_hooks)} else {unhooked}"
        results = variables(op.outputs[: last + 1], specs)
        last_argument = listed([state, listed(each.name for each in saved), results])
        code.add(f"return {code.bind('record', _record)}{listed([*given, last_argument])}")
        return code.function()


# Each returns None, with nothing done, if the call cannot bypass the dispatcher.
_RUNNER = _ForwardRunner()
run, prepare = _RUNNER.run, _RUNNER.prepare
