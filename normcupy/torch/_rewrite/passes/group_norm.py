"""GroupNorm has kernels of its own, which take the addends before it and the activation after."""

from typing import Any

import torch
from torch.fx import Graph, Node

from normcupy import norms
from normcupy._formula import graph as formula
from normcupy._formula.activations import activate
from normcupy._formula.functions import relu
from normcupy.torch._rewrite.graph import sizes
from normcupy.torch._rewrite.graph.aliases import Aliases
from normcupy.torch._rewrite.graph.calls import insert, name_of
from normcupy.torch._rewrite.graph.effects import Kind, declared, no_barrier_between
from normcupy.torch._rewrite.graph.subgraph import Subgraph
from normcupy.torch._rewrite.graph.tensors import TensorMeta, float_meta, holds, meta
from normcupy.torch._rewrite.ops.arithmetic import Arithmetic
from normcupy.torch._rewrite.ops.layouts import REAL_ORDER, group_norm_order
from normcupy.torch._rewrite.ops.operations import operation_of, sources
from normcupy.torch._rewrite.runtime import versions

ORIGINAL = "normcupy_original"  # This key in a fused node's `meta` holds the ops that it replaces.
_A, _B = formula.array("a"), formula.array("b")


@declared(Kind.FRESH)
def fused_group_norm(
    x: torch.Tensor, groups: int, weight: Any, bias: Any, *addends: torch.Tensor,
    watched: tuple[int, ...], **options: Any,
) -> torch.Tensor:  # fmt: skip
    """Runs GroupNorm on our kernels. The result has x's layout, whatever torch's would be. The
    `watched` arguments are those that the caller could update, and that torch's backward pass would
    not read."""
    by_channel = [each.reshape(-1, x.shape[1]) for each in addends]
    pre_bias = sum(by_channel[1:], by_channel[0]) if addends else None
    y = norms.group_norm(x, groups, weight, bias, pre_bias=pre_bias, **options)
    if watched:
        versions.watch(y, ((x, groups, weight, bias, *addends)[k] for k in watched))  # type: ignore[misc]
    return y


def _elementwise(node: Node) -> tuple[Any, list[Node]]:
    """Gives a node's formula in the arrays a and b, and the nodes that those stand for. The formula
    is None unless the node is elementwise, and takes nothing else."""
    operation = operation_of(node)
    if not isinstance(operation, Arithmetic) or operation.axes or operation.draws:
        return None, []
    if len(operands := sources(operation)) > 2 or {*operands} != {*node.all_input_nodes}:
        return None, []
    arrays = iter((_A, _B))
    given = (next(arrays) if float_meta(n) else formula.constant(n) for n in operation.operands)
    return operation.compute(*given), operands


def _is_by_channel(addend: TensorMeta, x: TensorMeta) -> bool:
    shape = (1,) * (x.ndim - addend.ndim) + addend.shape
    return sizes.same(shape[1], x.shape[1]) and all(sizes.same(n, 1) for n in shape[2:])


def _before(node: Node, x: Node, aliases: Aliases) -> tuple[list[Node], list[Node]]:
    """The nodes from the norm's input back to the tensor that the kernel reads, and the addends."""

    def is_private(each: Node) -> bool:
        """Whether this tensor is never updated, and is either a parameter or hidden from the
        caller. Our backward pass reads the terms where torch's reads their sum, and skips the
        sum."""
        is_held = aliases.is_exposed(each) and not aliases.is_parameter(each)
        return not is_held and not aliases.is_ever_written(each)

    chain, addends = [x], list[Node]()
    while no_barrier_between(x := chain[-1], node):
        found, operands = _elementwise(x)
        if found is _A:
            fits = holds(meta(x), meta(operands[0]))
        else:
            fits = found is _A + _B and len(addends) < 2
            fits = fits and sizes.all_same(meta(operands[0]).shape, meta(x).shape)
            fits = fits and _is_by_channel(meta(operands[1]), meta(x))
        if not fits or (meta(node).requires_grad and not all(map(is_private, (x, *operands)))):
            break
        chain.append(operands[0])
        addends += operands[1:]
    return chain, addends


def _after(node: Node) -> tuple[list[Node], str | None]:
    """Gives the norm's node, followed by the activation and the cast that its kernel can take over.
    It also gives the activation's name."""
    chain, activation = [node], None
    for op in ("activate", "round"):
        user, *others = chain[-1].users or [node]
        found, operands = _elementwise(user)
        found = activate("relu", _A) if found is relu(_A) else found
        is_step = found and (found.op, found.inputs, operands) == (op, (_A,), chain[-1:])
        is_step = is_step and meta(user).order == meta(node).order
        if is_step and not others and no_barrier_between(node, user):
            chain.append(user)
            activation = found.detail if op == "activate" else activation
    return chain, activation


def _arguments(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5,
    cudnn_enabled: Any = True,
) -> Any:  # fmt: skip
    return input, num_groups, weight, bias, eps


def _fuse(node: Node, aliases: Aliases) -> None:
    x, groups, weight, bias, eps = _arguments(*node.args, **node.kwargs)
    tensors = [each for each in (node, x, weight, bias) if each is not None]
    if not all(map(float_meta, tensors)) or type(groups) is not int or not isinstance(eps, float):
        return
    order = group_norm_order(meta(x))
    is_saved_by_torch = meta(x).is_in_order(order) and meta(x).dtype == meta(node).dtype
    ((*before, x), addends), (chain, activation) = _before(node, x, aliases), _after(node)
    result, arguments = meta(chain[-1]), (x, groups, weight, bias, *addends)
    unsaved = [*range(4, len(arguments))]  # Our backward pass reads these, and torch's does not.
    if before or not is_saved_by_torch:
        unsaved.append(0)
    if activation and bias is not None:
        unsaved.append(3)
    if not result.requires_grad:
        unsaved.clear()
    if (
        eps < 0
        or not result.is_dense
        or any(aliases.is_written(arguments[k], node) for k in unsaved)
    ):
        return
    fused = insert(node, result, fused_group_norm, *arguments)
    watched = tuple(place for place in unsaved if aliases.is_exposed(arguments[place]))
    dtype = getattr(torch, result.dtype)
    fused.kwargs = {"eps": eps, "activation": activation, "dtype": dtype, "watched": watched}
    fused.meta[REAL_ORDER] = order
    inputs = fused.all_input_nodes
    fused.meta[ORIGINAL] = Subgraph(inputs, {*before, *chain} - {*inputs}, chain[-1:])
    chain[-1].replace_all_uses_with(fused)
    for each in (*reversed(chain), *before):
        if not each.users:
            node.graph.erase_node(each)


def fuse_group_norms(graph: Graph) -> None:
    if nodes := [node for node in graph.nodes if name_of(node) == "group_norm"]:
        aliases = Aliases(graph)
        for node in nodes:
            _fuse(node, aliases)
