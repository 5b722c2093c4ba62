"""In training under autocast, torch casts each weight in a kernel and an autograd node of its own.
For small weights that costs the host more than the layers cost the GPU, so this pass casts them
together."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from normcupy._frameworks.torch import private
from normcupy.torch._rewrite.graph.calls import CONVOLUTIONS, insert_traced, name_of
from normcupy.torch._rewrite.graph.effects import Kind, declared, is_barrier, no_barrier_between
from normcupy.torch._rewrite.graph.gradient_paths import (
    SOURCES,
    gradient_sources,
    may_need_gradient,
    outputs_reached,
    updates_a_gradients_path,
)
from normcupy.torch._rewrite.graph.sizes import hint
from normcupy.torch._rewrite.graph.tensors import example, float_meta, meta, set_meta

_SMALL = 1 << 22  # This counts elements. All the gradients are held at once, in both dtypes.


def _converted(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    if torch.is_grad_enabled() or not tensors or private.is_intercepted():
        return [each.to(dtype) for each in tensors]
    results = [torch.empty_like(each, dtype=dtype) for each in tensors]
    private.copy_each(results, tensors)
    return results


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        results = _converted(weights, dtype)
        needs = ctx.needs_input_grad[1:]
        ctx.mark_non_differentiable(
            *[r for r, need in zip(results, needs, strict=True) if not need]
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        present = iter(_converted([each for each in cotangents if each is not None], torch.float32))
        return None, *[each if each is None else next(present) for each in cotangents]


@declared(Kind.ANY_VIEW)
def cast_together(dtype: torch.dtype, *weights: torch.Tensor) -> Sequence[torch.Tensor]:
    is_autocast = torch.is_autocast_enabled(weights[0].device.type)
    if not is_autocast or not private.PRESENT or private.is_intercepted():
        return weights  # Each layer then casts its own, or refuses them.
    return _Cast.apply(dtype, *weights)


def _is_small_parameter(node: Any) -> bool:
    """Whether a node is a small float32 input that needs a gradient and has one reader. A bias
    whose gradient comes from a region is detached, and counts too."""
    if not float_meta(node) or len(node.users) > 1:
        return False
    given = node.args[0] if name_of(node) == "detach" and node.args else node
    own = meta(given)
    is_small = own.dtype == "float32" and hint(own.size) <= _SMALL
    return given.op == "placeholder" and own.requires_grad and is_small


def _untransposed(node: Any, layer: Node) -> Any:
    """Looks past a transpose that only the layer reads, as GPT-2's weights have."""
    is_own = name_of(node) == "transpose" and node.args and len(node.users) == 1
    is_of_input = is_own and node.args[0].op == "placeholder"
    return node.args[0] if is_of_input and no_barrier_between(node, layer) else node


def _cast_by_autocast(node: Node) -> list[Any]:
    """Gives the small parameters that autocast would cast for this layer, and that get
    gradients."""
    result = float_meta(node) if name_of(node) in ("linear", *CONVOLUTIONS) else None
    if not result or not result.requires_grad or result.dtype not in ("float16", "bfloat16"):
        return []
    return [*filter(_is_small_parameter, (_untransposed(each, node) for each in node.args[1:3]))]


def _cast(readers: dict[Node, Node]) -> None:
    """Casts these weights in one call. `readers` maps each to its layer, in the graph's order."""
    first = next(iter(readers.values()))
    dtype = getattr(torch, meta(first).dtype)
    fakes = []
    for weight in readers:
        if is_detached := weight.op != "placeholder":
            first.prepend(weight)
        fake = example(weight.args[0] if is_detached else weight)
        fakes.append(fake.detach().to(dtype).requires_grad_(not is_detached))
    casts = insert_traced(first, fakes, cast_together, dtype, *readers)
    for place, (weight, reader) in enumerate(readers.items()):
        cast = insert_traced(first, fakes[place], operator.getitem, casts, place)
        cast.meta[SOURCES] = [weight]
        (user,) = (each for each in weight.users if each is not casts)
        user.replace_input_with(weight, cast)
        if user is not reader:
            reader.prepend(user)
            set_meta(user, meta(user)._replace(dtype=meta(cast).dtype, storage=meta(cast).storage))


def _ancestors(graph: Graph) -> dict[Node, set[Node]]:
    """Maps each node to those that its gradient flows back through, itself included."""
    found: dict[Node, set[Node]] = {}
    for node in filter(may_need_gradient, graph.nodes):
        found[node] = {node}.union(*(found.get(each, ()) for each in gradient_sources(node)))
    return found


def _chained(readers: dict[Node, Node], ancestors: dict[Node, set[Node]]) -> dict[Node, Node]:
    """Keeps the weights whose layers lead to the last one's, and to no branch that has an input of
    its own.

    Asking for one joined gradient computes all, and frees what their layers have saved. Eager torch
    frees what the last layer has saved too, so it needs `retain_graph` for any input behind that.
    """
    last = max(readers.values())
    others = {each for each in ancestors.keys() - ancestors[last] if each.op == "placeholder"}
    aside = (own for own in ancestors.values() if last not in own and not others.isdisjoint(own))
    chained = ancestors[last].difference(*aside)
    return {weight: reader for weight, reader in readers.items() if reader in chained}


def join_casts(graph: Graph) -> None:
    """Joins the casts of small weights. Weights are cast together only if every backward pass that
    reaches one of them reaches all."""
    if not any(map(_cast_by_autocast, graph.nodes)) or updates_a_gradients_path(graph):
        return
    reached, ancestors, barriers = outputs_reached(graph), _ancestors(graph), 0
    groups: dict[Any, dict[Node, Node]] = defaultdict(dict)
    for node in graph.nodes:
        barriers += is_barrier(node)
        for weight in _cast_by_autocast(node):
            groups[barriers, reached[node], meta(node).dtype, meta(node).device][weight] = node
    for (_, outputs, *_), readers in groups.items():
        while outputs and readers:
            if len(joined := _chained(readers, ancestors)) > 1:
                _cast(joined)
            readers = {weight: n for weight, n in readers.items() if weight not in joined}
