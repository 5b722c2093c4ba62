"""Drops an attention mask that is known to hide nothing, or only the future.

transformers builds such masks under a compiler, and they rule out the fastest attention kernels.
"""

import functools
from typing import Any

import torch
from torch.fx import Graph, Interpreter, Node
from torch.nn import functional

from normcupy.torch._compile.calls import attention_arguments, name_of, named
from normcupy.torch._compile.hazards import Hazards
from normcupy.torch._compile.sizes import all_same, is_static
from normcupy.torch._compile.tensors import described, example, is_plain, tensor

# On integers and booleans, the results of these depend on their arguments alone.
_PURE = (
    "arange", "ones", "zeros", "full", "new_ones", "new_zeros", "tril", "triu",
    "getitem", "expand", "unsqueeze", "view", "reshape", "to", "bool", "contiguous",
    "add", "sub", "abs", "diff", "cumsum", "eq", "ne", "lt", "le", "gt", "ge",
    "and_", "or_", "invert", "logical_and", "logical_or", "logical_not",
)  # fmt: skip
_LEAST_SCALE = torch.finfo(torch.float32).tiny


@named
def unmasked_attention(*operands: Any, **options: Any) -> torch.Tensor:
    """Another back end may then run it, and give its result other strides."""
    return functional.scaled_dot_product_attention(*operands, **options)


def _is_exact(node: Node) -> bool:
    fake = example(node)
    if name_of(node) not in _PURE or not is_plain(fake) or fake.device.type not in ("cpu", "cuda"):
        return False
    is_whole = not fake.is_floating_point() and not fake.is_complex()
    return is_whole and all(map(is_static, fake.shape))


def _recipe(mask: Node, hazards: Hazards) -> list[Node]:
    """The nodes that make it, in order, or none if it depends on anything but constants."""
    found, pending = {mask}, [mask]
    while pending:
        node = pending.pop()
        if not _is_exact(node) or hazards.is_written(node):
            return []
        pending += {*node.all_input_nodes} - found
        found.update(node.all_input_nodes)
    return sorted(found)


def _value(recipe: list[Node]) -> torch.Tensor:
    interpreter = Interpreter(torch.nn.Module(), graph=recipe[0].graph)
    for node in recipe:
        interpreter.env[node] = interpreter.run_node(node)
    mask = interpreter.env[recipe[-1]]
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


def _is_causal(recipe: list[Node]) -> bool | None:
    """False for a mask that hides nothing, and None for any other that is not causal."""
    mask, shape = _value(recipe), example(recipe[-1]).shape
    if mask.all():
        return False
    if len(shape) < 2 or shape[-1] != shape[-2]:
        return None
    return bool((mask == mask.new_ones(shape[-2:]).tril_()).all()) or None


def _may_be_fused(node: Node, hazards: Hazards, for_inductor: bool) -> bool:
    """Unlike the math back end, the fused ones save their result and have no second derivative."""
    history = example(node).grad_fn
    if history is None or "ScaledDotProduct" in history.name():
        return True
    return for_inductor and not (hazards.is_returned(node) or hazards.is_written(node))


def _is_positive(scale: Any) -> bool:
    """`is_causal` may mask the scores before it scales them."""
    return scale is None or (isinstance(scale, int | float) and scale > _LEAST_SCALE)


def drop_constant_masks(graph: Graph, for_inductor: bool) -> None:
    attentions = [node for node in graph.nodes if name_of(node) == "scaled_dot_product_attention"]
    hazards = functools.cache(lambda: Hazards(graph))
    kinds: dict[Node, bool | None] = {}
    recipes: set[Node] = set()
    for node in filter(described, attentions):
        query, key, value, mask, options = attention_arguments(*node.args, **node.kwargs)
        if not is_plain(example(mask)) or example(mask).dtype != torch.bool:
            continue
        if options["dropout_p"] or options["is_causal"] or not _is_positive(options.get("scale")):
            continue
        if mask not in kinds:
            recipe = _recipe(mask, hazards())
            kinds[mask] = _is_causal(recipe) if recipe else None
            recipes.update(recipe)
        if (
            kinds[mask] is not None
            and all_same(example(query).shape[:-1], tensor(node).shape[:-1])
            and _may_be_fused(node, hazards(), for_inductor)
        ):
            node.target, node.args = unmasked_attention, (query, key, value)
            node.kwargs = options | {"is_causal": kinds[mask]}
    for node in sorted(recipes, reverse=True):
        if not node.users:
            graph.erase_node(node)
