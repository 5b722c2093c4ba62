"""Spares the copies of a cache that decoding makes when several heads share their keys."""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from normcupy.torch._compile.calls import is_calm, name_of, named
from normcupy.torch._compile.sizes import all_same, same
from normcupy.torch._compile.tensors import described, example, tensor


@named
def grouped_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, scale: Any
) -> torch.Tensor:
    """For one token. The heads of a group attend as its tokens would."""
    batch, heads, _, width = query.shape
    grouped = query.reshape(batch, key.shape[1], -1, width)
    result = functional.scaled_dot_product_attention(grouped, key, value, mask, scale=scale)
    return result.reshape(batch, heads, 1, -1).contiguous()


def _before_repeating(node: Any, reader: Node) -> Node | None:
    """x, if the node is x[:, :, None].expand(b, h, n, s, d).reshape(b, h * n, s, d)."""
    chain = [node]
    for names in (("reshape",), ("expand",), ("getitem", "unsqueeze")):
        if name_of(chain[-1]) not in names or not chain[-1].args:
            return None
        chain.append(chain[-1].args[0])
    if not all(map(described, chain)) or [tensor(each).ndim for each in chain] != [4, 5, 5, 4]:
        return None
    merged, expanded, added, x = (tensor(each).shape for each in chain)
    (batch, heads, length, width), count = x, expanded[2]
    fits = (
        all_same(added, (batch, heads, 1, length, width))
        and all_same(expanded, (batch, heads, count, length, width))
        and all_same(merged, (batch, heads * count, length, width))
        and tensor(chain[2]).storage is tensor(chain[3]).storage
    )
    return chain[3] if fits and is_calm(chain[2], reader) else None


def _arguments(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: Any = 0.0,
    is_causal: Any = False, *, scale: Any = None, enable_gqa: Any = False,
) -> Any:  # fmt: skip
    return query, key, value, attn_mask, scale, not (dropout_p or is_causal)


def group_attention(graph: Graph) -> None:
    for node in graph.nodes:
        result = described(node)
        if name_of(node) != "scaled_dot_product_attention" or not result or result.ndim != 4:
            continue
        query, key, value, mask, scale, is_plain = _arguments(*node.args, **node.kwargs)
        keys, values = _before_repeating(key, node), _before_repeating(value, node)
        mask_heads = example(mask).shape[-3:-2] if mask is not None else ()
        if (
            is_plain
            and keys
            and values
            and described(query)
            and all_same(tensor(keys).shape[:2], tensor(values).shape[:2])
            and all_same(tensor(query).shape[:3], (*tensor(key).shape[:2], 1))
            and all(same(heads, 1) for heads in mask_heads)
            and same(result.strides[1], result.shape[3])
        ):
            node.target, node.kwargs = grouped_attention, {}
            node.args = (query, keys, values, mask, scale)
