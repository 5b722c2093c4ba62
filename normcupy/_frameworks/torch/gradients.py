"""An op's backward rule on an autograd context, for every route."""

from collections.abc import Sequence
from typing import Any

from normcupy._ops.base import Arrays, Op, Run, by_name


def save(ctx: Any, op: Op, options: Any, tensors: Sequence[Any], results: Arrays) -> None:
    kept, ctx.options = op.keep(by_name(op.inputs, tensors), results, options)
    ctx.op, ctx.kept_names = op, tuple(kept)
    ctx.save_for_backward(*kept.values())
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[results[name] for name in op.statistics if name in results])


def gradients(ctx: Any, run: Run, cotangents: Arrays, needs: Sequence[bool]) -> list[Any]:
    op = ctx.op
    op.check_differentiable(ctx.options, has_outs=False)
    kept = dict(zip(ctx.kept_names, ctx.saved_tensors, strict=True))
    needed = [name for name, need in zip(op.inputs, needs, strict=False) if need]
    found = op.pull_back(run, kept, ctx.options, cotangents, needed)
    return [found.get(name) for name in op.inputs]
