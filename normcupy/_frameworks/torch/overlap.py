"""Checks, each time that a traced program runs, that its caller's outputs overlap nothing.

A tracer assumes that inputs which do not overlap in one call never do. Stored programs name the
operator here, so it must keep its schema and its meaning.
"""

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Graph, Node

from normcupy._base.layout import Spec
from normcupy._frameworks.torch import onnx, private, storage
from normcupy._ops.base import Arrays, Names, Op
from normcupy._ops.overlap import OverlapCheck


class _Rules(NamedTuple):
    """All that `OverlapCheck` asks of an op."""

    outputs: Names
    in_place: Names  # such as "y=x"

    def may_overwrite(self, output: str, name: str) -> bool:
        return f"{output}={name}" in self.in_place


@functools.lru_cache(1024)
def _prepared(names: str, outputs: str, in_place: str, *specs: Spec) -> OverlapCheck:
    rules = _Rules(tuple(outputs.split()), tuple(in_place.split()))
    return OverlapCheck(cast(Op, rules), dict(zip(names.split(), specs, strict=True)))


def _check(tensors: Sequence[torch.Tensor], *texts: str) -> None:
    specs = (storage.spec_of("an argument", tensor) for tensor in tensors)
    _prepared(*texts, *specs).check([tensor.data_ptr() for tensor in tensors])


def _unless_for_onnx(keys: Any, *arguments: Any) -> None:
    """Passes the check on, except in an ONNX export. ONNX has no such op, and its tensors never
    overlap."""
    if not onnx.is_exporting():
        _OPERATOR.redispatch(keys.remove(keys.highestPriorityTypeId()), *arguments)


def _batched(info: Any, in_dims: Any, *arguments: Any) -> tuple[None, None]:
    _OPERATOR(*arguments)
    return None, None


_LIBRARY = torch.library.Library("normcupy", "FRAGMENT")
_LIBRARY.define("check_overlap(Tensor[] tensors, str names, str outputs, str in_place) -> ()")
_LIBRARY.impl("check_overlap", _check, "CompositeExplicitAutograd")
_LIBRARY.impl("check_overlap", _unless_for_onnx, "Autograd", with_keyset=True)
torch.library.register_fake("normcupy::check_overlap", lambda *_: None, lib=_LIBRARY)
torch.library.register_vmap("normcupy::check_overlap", _batched, lib=_LIBRARY)
_OPERATOR: Any = torch.fx.node.has_side_effect(torch.ops.normcupy.check_overlap.default)


def _texts(op: Op, names: Collection[str], may_alias: Collection[str]) -> tuple[str, ...] | None:
    """Gives the operator's other arguments, or None if these operands cannot overlap an output.
    Only operands in `may_alias` may be updated in place."""
    outputs = [name for name in names if name in op.outputs]
    if not outputs or len(names) < 2:
        return None
    pairs = itertools.product((out for out in outputs if out in may_alias), may_alias)
    in_place = (f"{out}={name}" for out, name in pairs if op.may_overwrite(out, name))
    return tuple(map(" ".join, (names, outputs, in_place)))


def _inputs_viewed(graph: Graph, given: Arrays) -> dict[str, tuple[Node, torch.Tensor]]:
    """Gives the graph's input that each operand views, if any, and that input's example. Other
    operands cannot overlap later, and a compiler may put two equal ones in one buffer."""
    nodes = graph.find_nodes(op="placeholder")
    inputs = [(node, node.meta.get("val", node.meta.get("example_value"))) for node in nodes]
    return {
        name: (node, example)
        for name, tensor in given.items()
        for node, example in inputs
        if isinstance(example, torch.Tensor)
        and storage.memory_of(example) is storage.memory_of(tensor)
    }


def _is_whole(view: torch.Tensor, whole: torch.Tensor) -> bool:
    """Whether a view has its base's layout. Comparing symbolic sizes as text adds no guard."""
    return str((view.shape, view.stride())) == str((whole.shape, whole.stride()))


def _check_at_start(tracer: Any, op: Op, given: Arrays) -> None:
    """Checks, before anything else in the graph, the whole inputs that the operands view.

    A compiler gives a tensor new memory at each write, which hides it from a check after that. It
    also writes a changed input back whole, so no part of that input may overlap another.
    """
    viewed = _inputs_viewed(tracer.graph, given)
    if private.PRESENT and not any(private.may_have_been_written(given[n]) for n in viewed):
        return
    # Operands of one storage have been checked already, so one stands for all, an output if any.
    ranked = sorted(viewed, key=lambda name: name in op.outputs)
    chosen = {viewed[name][0]: name for name in ranked}.values()
    names = [name for name in viewed if name in chosen]
    whole = [name for name in names if _is_whole(given[name], viewed[name][1])]
    if texts := _texts(op, names, whole):
        with tracer.graph.inserting_after(tracer.graph.find_nodes(op="placeholder")[-1]):
            nodes = [viewed[name][0] for name in names]
            node = tracer.create_node("call_function", _OPERATOR, (nodes, *texts), {})
            node.meta["example_value"] = None


def record_check(op: Op, given: Arrays) -> None:
    """Adds the check to the graph being traced, if any, for the operands that view its inputs."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # which is slow to import

    mode: Any = get_proxy_mode()
    if mode is None:
        if hasattr(given["x"], "fake_mode") and (state := private.dynamo_state()):
            _check_at_start(state.tracer, op, given)
        return
    if not onnx.is_exporting():
        _check_at_start(mode.tracer, op, given)
    written = [given[name] for name in op.outputs if name in given]
    inner = {
        name: tensor.from_functional() if hasattr(tensor, "from_functional") else tensor
        for name, tensor in given.items()
        if name in op.outputs or not any(tensor is out for out in written)
    }
    names = [*_inputs_viewed(mode.tracer.graph, inner)]
    if texts := _texts(op, names, names):
        _OPERATOR([inner[name] for name in names], *texts)
