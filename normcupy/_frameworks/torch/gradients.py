"""An op's backward rule on an autograd context, for every route.

The rule deals in names, which is slow. So it is run once on stand-ins, and calls go by position.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from normcupy._frameworks.base import Call
from normcupy._ops.base import Arrays, Names, Op, by_name

_ABSENT = -1  # each list of tensors ends in None


class _StandIn(NamedTuple):
    position: int
    dtype: Any = None


class _Backward(NamedTuple):
    """Positions count through the saved tensors, the cotangents, and then the call's results."""

    call: tuple[Op, list[int], Any, Names] | None
    gradients: list[int]


class Rule:
    def __init__(self, op: Op, options: Any, dtypes: tuple[Any, ...]) -> None:
        """`dtypes` has an entry for each of the op's inputs and outputs, None where absent."""
        slots = [dtype and _StandIn(position, dtype) for position, dtype in enumerate(dtypes)]
        results = by_name(op.outputs, slots[len(op.inputs) :])
        kept, self._options = op.keep(by_name(op.inputs, slots), results, options)
        self.op = op
        self.saved = [stand_in.position for stand_in in kept.values()]
        self._saved_names = tuple(kept)
        self._backwards: dict[tuple[bool, ...], _Backward] = {}

    def gradients(
        self, call: Call, ctx: Any, cotangents: Sequence[Any], needs: Sequence[bool]
    ) -> list[Any]:
        """`cotangents` follow the op's outputs, and may stop short; `needs` follow its inputs."""
        key = (*needs, *[cotangent is None for cotangent in cotangents])
        if key not in self._backwards:
            self._backwards[key] = self._trace(cotangents, needs)
        backward_call, positions = self._backwards[key]
        tensors = [*ctx.saved_tensors, *cotangents, None]
        if backward_call:
            op, arguments, options, wanted = backward_call
            tensors[-1:-1] = call(op, [tensors[i] for i in arguments], options, wanted, None)
        return [tensors[i] for i in positions]

    def _trace(self, cotangents: Sequence[Any], needs: Sequence[bool]) -> _Backward:
        self.op.check_differentiable(self._options, has_outs=False)
        saved = len(self.saved)
        calls = []

        def positions(names: Names, stand_ins: Arrays) -> list[int]:
            return [stand_ins[name].position if name in stand_ins else _ABSENT for name in names]

        def run(op: Op, inputs: Arrays, options: Any, wanted: Names) -> Arrays:
            calls.append((op, positions(op.inputs, inputs), options, wanted))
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
        return _Backward(calls[0] if calls else None, positions(self.op.inputs, found))


_rule = functools.lru_cache(1024)(Rule)


def save(ctx: Any, op: Op, options: Any, slots: Sequence[Any]) -> None:
    """`slots` holds the op's inputs and outputs."""
    ctx.rule = rule = _rule(op, options, tuple([None if t is None else t.dtype for t in slots]))
    ctx.save_for_backward(*[slots[i] for i in rule.saved])
    ctx.set_materialize_grads(False)
