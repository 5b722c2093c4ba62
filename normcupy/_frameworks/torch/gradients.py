"""An op's backward rule in autograd's terms, shared by eager calls and registered operators."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from normcupy._ops.base import Arrays, Names, Op, Run, by_name


def records_gradient(tensors: Iterable[Any]) -> bool:
    return (
        torch.is_grad_enabled()
        and any(tensor.requires_grad for tensor in tensors)
        and not torch.is_inference_mode_enabled()  # even if gradients are enabled within it
    )


class Rule(NamedTuple):
    op: Op
    options: Any
    inputs: Names  # the autograd node's tensor arguments; a last one, with no gradient, follows
    saved: Names

    def gradients(
        self, saved: Sequence[Any], cotangents: Arrays, needs: Sequence[bool], run: Run
    ) -> tuple[Any, ...]:
        """Gives a gradient or None for each of the node's arguments."""
        op = self.op
        op.check_differentiable(self.options, has_outs=False)
        needed = [name for name, need in zip(self.inputs, needs, strict=False) if need]
        found = op.vjp(run, by_name(self.saved, saved), self.options, cotangents, needed)
        return (*map(found.get, self.inputs), None)


def rule_for(
    op: Op, options: Any, inputs: Names, operands: Arrays, needs: Sequence[bool]
) -> tuple[Rule, list[Any]]:
    """Gives the rule for a call with these operands, and those of them that it saves."""
    given = {name: each for name, each in operands.items() if name in op.inputs}
    results = {name: each for name, each in operands.items() if name in op.outputs}
    kept, kept_options = op.save_for_backward(given, results, options)
    needed = [name for name, need in zip(inputs, needs, strict=False) if need]
    unread = op.unread(given, options, needed)
    kept = {name: each for name, each in kept.items() if name not in unread}
    return Rule(op, kept_options, inputs, tuple(kept)), list(kept.values())
