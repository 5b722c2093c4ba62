"""An op's backward rule on an autograd context, for every route.

The rule deals in names, which is slow. So it is run once on stand-ins, and calls go by position.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from normcupy._frameworks.base import picker
from normcupy._frameworks.dispatch import call_mixed
from normcupy._ops.base import Arrays, Names, Op, by_name

_ABSENT = -1  # each list of tensors ends in None


class _StandIn(NamedTuple):
    position: int
    dtype: Any = None


_Pick = Callable[[Sequence[Any]], tuple[Any, ...]]


class _Backward(NamedTuple):
    """It picks from the saved tensors, the cotangents, and then its call's results."""

    call: tuple[Op, _Pick, Any, Names] | None
    pick_gradients: _Pick


class Rule:
    def __init__(self, op: Op, options: Any, dtypes: tuple[tuple[str, Any], ...]) -> None:
        operands = {name: _StandIn(op.slots.index(name), dtype) for name, dtype in dtypes}
        inputs = {name: operands.pop(name) for name in op.inputs if name in operands}
        kept, self._options = op.keep(inputs, operands, options)
        self.op = op
        self.saved = [op.slots[stand_in.position] for stand_in in kept.values()]
        self._saved_names = tuple(kept)  # as the backward pass knows them
        self._backwards: dict[tuple[Any, ...], _Backward] = {}

    def gradients(
        self, quickly: Callable[..., Any], ctx: Any, cotangents: Sequence[Any]
    ) -> tuple[Any, ...]:
        """One for each of the op's inputs, and None for the argument that follows them.

        `cotangents` follow the op's outputs, and may stop short. `quickly` is tried first.
        """
        key = (ctx.needs_input_grad, *map(type, cotangents))
        backward = self._backwards.get(key)
        if backward is None:
            backward = self._backwards[key] = self._trace(cotangents, ctx.needs_input_grad)
        backward_call, pick_gradients = backward
        tensors = [*ctx.saved_tensors, *cotangents, None]
        if backward_call:
            op, pick_inputs, options, wanted = backward_call
            inputs = pick_inputs(tensors)
            tensors[-1:-1] = quickly(op, inputs, options, wanted, None) or call_mixed(
                op, inputs, options, wanted
            )
        return pick_gradients(tensors)

    def _trace(self, cotangents: Sequence[Any], needs: Sequence[bool]) -> _Backward:
        self.op.check_differentiable(self._options, has_outs=False)
        saved = len(self._saved_names)
        calls = []

        def positions(names: Names, stand_ins: Arrays) -> list[int]:
            return [stand_ins[name].position if name in stand_ins else _ABSENT for name in names]

        def run(op: Op, inputs: Arrays, options: Any, wanted: Names) -> Arrays:
            calls.append((op, picker(positions(op.inputs, inputs)), options, wanted))
            first = saved + len(cotangents)
            return {name: _StandIn(first + op.outputs.index(name)) for name in wanted}

        given = [None if c is None else _StandIn(saved + i) for i, c in enumerate(cotangents)]
        found = self.op.pull_back(
            run,
            {name: _StandIn(i) for i, name in enumerate(self._saved_names)},
            self._options,
            by_name(self.op.outputs, given),
            [name for name, need in zip(self.op.inputs, needs, strict=False) if need],
        )
        pick_gradients = picker([*positions(self.op.inputs, found), _ABSENT])
        return _Backward(calls[0] if calls else None, pick_gradients)


_rule = functools.lru_cache(1024)(Rule)


def rule_for(op: Op, options: Any, operands: Arrays) -> Rule:
    """`operands` are a call's inputs and results, or their specs."""
    return _rule(op, options, tuple((name, each.dtype) for name, each in operands.items()))


def save(ctx: Any, rule: Rule, saved: Sequence[Any]) -> None:
    ctx.rule = rule
    ctx.save_for_backward(*saved)
    ctx.set_materialize_grads(False)
