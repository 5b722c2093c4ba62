"""Between two linear layers, a GELU is cheapest inside the first, where cuBLAS can apply it."""

from typing import Any

import torch
from torch.fx import Graph, Node

from normcupy._frameworks.torch import private
from normcupy.torch._rewrite.graph.calls import name_of
from normcupy.torch._rewrite.graph.effects import Kind, declared, no_barrier_between
from normcupy.torch._rewrite.graph.sizes import all_same, divides
from normcupy.torch._rewrite.graph.tensors import float_meta, meta
from normcupy.torch._rewrite.ops.operations import operation_of

_ALIGNED = 8  # With other sizes, cuBLAS's fused result is less accurate than two kernels'.
# cuBLAS's GELU overflows above 1.7e38. bfloat16 holds such values, but no sum of products of
# float16 values reaches them.
_DTYPE = "float16"


@declared(Kind.FRESH)
def linear_gelu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return private.addmm_gelu(bias, x.flatten(0, -2), weight.T).view(*x.shape[:-1], -1)


def _feeds_linear(node: Node) -> bool:
    """Whether only linear layers read the node. Any other reader's kernel could apply the GELU as
    it loads."""
    return bool(node.users) and all(
        name_of(user) == "linear"
        or (name_of(user) == "dropout" and operation_of(user) and _feeds_linear(user))
        for user in node.users
    )


def fold_gelus(graph: Graph) -> None:
    """Folds GELUs into the linear layers before them. cuBLAS has only the tanh form, and keeps
    nothing for a backward pass."""
    if not private.PRESENT:
        return
    for node in [*graph.nodes]:
        if name_of(node) != "gelu" or node.kwargs != {"approximate": "tanh"} or not node.args:
            continue
        layer: Any = node.args[0]
        if name_of(layer) != "linear" or len(layer.args) != 3 or len(layer.users) > 1:
            continue
        if not all(map(float_meta, (node, layer, *layer.args))):
            continue
        result, (x, weight, bias) = meta(node), map(meta, layer.args)
        is_usual = x.ndim > 1 and weight.ndim == 2 and all_same(bias.shape, weight.shape[:1])
        if (
            is_usual
            and result.device.type == "cuda"
            and all(divides(_ALIGNED, length) for length in weight.shape)
            and {each.dtype for each in (result, x, weight, bias)} == {_DTYPE}
            and not result.requires_grad
            and result.is_row_major
            and no_barrier_between(layer, node)
            and _feeds_linear(node)
        ):
            node.target, node.args, node.kwargs = linear_gelu, layer.args, {}
            graph.erase_node(layer)
