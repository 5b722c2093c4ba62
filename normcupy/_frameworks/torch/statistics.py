"""Derivatives of the statistics that a caller gets or gives, as in `compat.flaggems`.

Our operators' own statistics are constants, and a backward operator takes them to be x's own.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normcupy._frameworks.torch import decomposed, storage, tangents
from normcupy._frameworks.torch.gradients import records_gradient
from normcupy._ops.base import Arrays, Names, Op, by_name

_NAMES = ("mean", "rstd")
NO_DERIVATIVE = (
    "a backward function that is given its statistics has no second derivative or jvp, "
    "since it cannot tell how they depend on x; differentiate the forward function twice"
)


def _among(results: Arrays) -> Arrays:
    return by_name(_NAMES, [*map(results.get, _NAMES)])


def following(x: Tensor, results: Arrays) -> Arrays:
    """Makes the statistics differentiable with respect to x. Each covers a run of x's elements, in
    logical order."""
    if "rstd" not in results or x.numel() == 0:
        return {}
    rstd = results["rstd"]
    column = {name: each.reshape(-1, 1) for name, each in _among(results).items()}
    rows = x.reshape(rstd.numel(), -1).to(rstd.dtype)
    library = decomposed.TorchLibrary(rstd.dtype, (1,))
    both = library.differentiable_statistics(rows, column.get("mean"), column["rstd"])
    return {name: each.reshape(rstd.shape) for name, each in by_name(_NAMES, both).items()}


class _FollowingLater(torch.autograd.Function):
    """Defers `following` to the backward pass, so that it costs nothing unless a gradient
    arrives."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, names: Names, *statistics: Tensor) -> tuple[Tensor, ...]:
        ctx.names = names
        ctx.save_for_backward(x, *statistics)
        ctx.set_materialize_grads(False)
        return tuple(each.clone() for each in statistics)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        x, *saved = ctx.saved_tensors
        statistics, given = by_name(ctx.names, saved), by_name(ctx.names, cotangents)
        found = decomposed.vjp(
            lambda inputs: following(inputs["x"], statistics), {"x": x}, given, ["x"]
        )
        return found.get("x"), None, *[None] * len(saved)


def for_caller(x: Tensor, results: Arrays) -> Arrays:
    """Gives a forward op's statistics, differentiable with respect to x where that may be
    needed."""
    statistics = _among(results)
    if not statistics or x.numel() == 0:
        return statistics
    if storage.is_transformed(x) or tangents.reach([x]) or storage.recording_mode(x):
        return following(x, statistics)
    if not records_gradient([x]):
        return statistics
    names = tuple(statistics)
    return by_name(names, _FollowingLater.apply(x, names, *statistics.values()))


def from_caller(op: Op, tensors: Sequence[Any]) -> list[Any]:
    """Gives a backward op's inputs, with rstd made to depend on x, so that the operator refuses a
    derivative. It adds an empty sum of x, which a tracer keeps, whereas it would drop a
    Function."""
    inputs = by_name(op.inputs, tensors)
    x, rstd = inputs["x"], inputs["rstd"]
    if rstd.is_floating_point() and rstd.device == x.device:  # or the operator says what is wrong
        inputs["rstd"] = rstd + x[None][:0].sum(dtype=rstd.dtype)
    return [*map(inputs.get, op.inputs)]
