"""Takes a region's repeat calls straight to a launcher. In a model the host's caches are cold, and
the layers in between would take as long as the launch."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from normcupy._frameworks import registry
from normcupy._frameworks.base import Adapter, Outs
from normcupy._frameworks.launcher import Launcher
from normcupy._frameworks.torch import private
from normcupy._ops.base import Names, Op

if private.PRESENT:
    from normcupy._frameworks.torch.eager import forward


class _Slot(NamedTuple):
    """Stands in for an operand."""

    place: int


class _Listener(Adapter):
    def call(
        self, op: Op, arrays: Sequence[Any], options: Any, wanted: Names, outs: Outs
    ) -> Sequence[Any]:
        return [(op, [-1 if each is None else each.place for each in arrays], options)]

    call_directly = call


registry.register(_Slot, _Listener())


class OneCall:
    """A function that only hands some of its operands to one named op, and gives the result."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self._run = run

    def __call__(self, *operands: Any) -> Any:
        return self._run(*operands)

    def launcher(self, operands: Sequence[Any]) -> tuple[Launcher, Callable[..., Any]] | None:
        """With what picks its arrays out of the operands and a None after them. Its guards cover
        every tensor among the operands."""
        slots = [_Slot(i) if torch.is_tensor(each) else each for i, each in enumerate(operands)]
        op, places, options = self._run(*slots)
        if any(type(each) is _Slot and each.place not in places for each in slots):
            return None
        arrays_of = operator.itemgetter(*places)
        launcher = forward.prepare(op, arrays_of((*operands, None)), options, (), None)
        return launcher and (launcher, arrays_of)
