"""Where heads share their keys and values, attention can often read those without a copy for each.

transformers repeats them whenever there is a mask, since only some of torch's fused back ends take
groups with one: cuDNN's and the CPU's do. So torch is asked which back end it would choose.
"""

import math
from typing import Any

import torch
from torch.backends import cuda
from torch.fx import Graph, Node
from torch.nn import functional
from torch.nn.attention import SDPBackend

from normcupy._frameworks.torch import private
from normcupy.torch._rewrite.graph.aliases import Aliases
from normcupy.torch._rewrite.graph.calls import ATTENTIONS, attention_arguments, name_of
from normcupy.torch._rewrite.graph.effects import Kind, declared, no_barrier_between
from normcupy.torch._rewrite.graph.sizes import all_same, hint, same
from normcupy.torch._rewrite.graph.tensors import TensorMeta, float_meta, meta, shape_of


def _backend(*operands: Any, **options: Any) -> SDPBackend:
    """Gives the back end that torch would choose for attention in groups. Without the math back end
    there may be none, and asking would raise."""
    if not private.PRESENT or not cuda.math_sdp_enabled():
        return SDPBackend.ERROR
    return private.grouped_attention_backend(*operands, **options)


def traced_backend(result: TensorMeta, *operands: Any) -> SDPBackend:
    """Gives the back end for these nodes of a query, key, value and mask, at their traced sizes."""
    shapes = [[*map(hint, shape_of(each))] for each in operands if each is not None]
    dtype = getattr(torch, result.dtype)
    rows = (torch.empty(shape[-1:], dtype=dtype, device=result.device) for shape in shapes)
    return _backend(*map(torch.Tensor.expand, rows, shapes))


_UNFUSED = SDPBackend.ERROR, SDPBackend.MATH


def aligned(x: torch.Tensor) -> torch.Tensor:
    """Copies keys or values unless their rows are as well aligned as in the model's own copy. The
    GPU's fused back ends read 16 bytes at a time, and torch does not check that they can."""
    if type(x) is not torch.Tensor:  # A compiler sees to the layouts of what it traces.
        return x
    step, strides = math.gcd(16 // x.itemsize, x.shape[-1]), x.stride()[:-1]
    is_aligned = all(strides) and math.gcd(x.storage_offset(), *strides) % step == 0
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def _autocast(x: torch.Tensor) -> torch.Tensor:
    """Makes autocast's cast of an operand, since torch chooses a back end only after that."""
    is_cast = x.dtype == torch.float32 and torch.is_autocast_enabled(kind := x.device.type)
    return x.to(torch.get_autocast_dtype(kind)) if is_cast else x


@declared(Kind.FRESH)
def attention_in_groups(query: Any, key: Any, value: Any, mask: Any, **options: Any) -> Any:
    """Repeats the keys and values only if a fused back end would not take them as they are. That
    depends on each call's sizes, and on settings that no guard checks."""
    query, key, value = _autocast(query), aligned(_autocast(key)), aligned(_autocast(value))
    is_grouped = _backend(query, key, value, mask, **options) not in _UNFUSED
    if not is_grouped:
        shape = (-1, -1, query.shape[1] // key.shape[1], -1, -1)
        key, value = (each[:, :, None].expand(shape).flatten(1, 2) for each in (key, value))
    return functional.scaled_dot_product_attention(
        query, key, value, mask, enable_gqa=is_grouped, **options
    )


def before_repeating(node: Any, reader: Node) -> Node | None:
    """Gives x, if the node is x[:, :, None].expand(b, h, n, s, d).reshape(b, h * n, s, d)."""
    chain = [node]
    for names in (("reshape",), ("expand",), ("getitem", "unsqueeze")):
        if name_of(chain[-1]) not in names or not chain[-1].args:
            return None
        chain.append(chain[-1].args[0])
    if not all(map(float_meta, chain)) or [meta(each).ndim for each in chain] != [4, 5, 5, 4]:
        return None
    merged, expanded, added, x = (meta(each).shape for each in chain)
    (batch, heads, length, width), count = x, expanded[2]
    fits = (
        all_same(added, (batch, heads, 1, length, width))
        and all_same(expanded, (batch, heads, count, length, width))
        and all_same(merged, (batch, heads * count, length, width))
        and meta(chain[2]).storage is meta(chain[3]).storage
    )
    return chain[3] if fits and no_barrier_between(chain[2], reader) else None


def _source(node: Any, reader: Node, aliases: Aliases) -> Node | None:
    """Gives the tensor that the node repeats, if attention may read that in its place."""
    if not (source := before_repeating(node, reader)):
        return None
    if any(len(each.users) > 1 for each in (node, node.args[0], node.args[0].args[0])):
        return None
    # Attention would save the source itself, which as a cache may be updated.
    may_change = aliases.is_exposed(source) or aliases.is_written(source, node)
    return None if may_change and meta(reader).requires_grad else source


def _skip_repeats(node: Node, aliases: Aliases) -> None:
    query, key, value, mask, options = attention_arguments(*node.args, **node.kwargs)
    keys, values = (_source(each, node, aliases) for each in (key, value))
    if not (keys and values and float_meta(query)) or options.pop("enable_gqa", False):
        return
    if (
        {query, mask}.isdisjoint((key, value))
        and all_same(meta(keys).shape[:2], meta(values).shape[:2])
        and all_same(meta(query).shape[:-2], meta(key).shape[:2])
        and not same(meta(query).shape[2], 1)  # `shorten_decoding` does more for one token.
        and traced_backend(meta(node), query, keys, values, mask) not in _UNFUSED
    ):
        node.target, node.args = attention_in_groups, (query, keys, values, mask)
        node.kwargs = options
        for each in dict.fromkeys((key, value)):
            for step in (each, each.args[0], each.args[0].args[0]):
                node.graph.erase_node(step)


def attend_in_groups(graph: Graph) -> None:
    for node in [node for node in graph.nodes if name_of(node) in ATTENTIONS and float_meta(node)]:
        _skip_repeats(node, Aliases(graph))
