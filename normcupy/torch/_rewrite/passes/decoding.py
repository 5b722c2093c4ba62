"""Removes calls from the decoding of one token, whose speed is bound by their number."""

import itertools
from typing import Any

import torch
from torch.backends import cuda
from torch.fx import Graph, Node
from torch.nn import functional
from torch.nn.attention import SDPBackend

from normcupy.torch._rewrite.graph.calls import attention_arguments, insert, insert_traced, name_of
from normcupy.torch._rewrite.graph.effects import Kind, declared, no_barrier_between
from normcupy.torch._rewrite.graph.sizes import all_same, is_static, same
from normcupy.torch._rewrite.graph.tensors import (
    example,
    float_meta,
    is_plain,
    meta,
    shape_of,
)
from normcupy.torch._rewrite.passes.groups import aligned, before_repeating, traced_backend

_REARRANGING = ("reshape", "view", "flatten", "transpose", "permute", "contiguous")


@declared(Kind.FRESH)
def grouped_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Any,
    scale: Any,
    by_cudnn: bool,
) -> torch.Tensor:
    """Runs grouped-query attention for one token. cuDNN has a kernel for that, which splits a long
    cache among its blocks. Other back ends do not take groups together with a mask, so they are
    given a group's heads as if those were tokens."""
    key, value = aligned(key), aligned(value)
    if by_cudnn and cuda.cudnn_sdp_enabled() and cuda.math_sdp_enabled():  # math takes any call
        return functional.scaled_dot_product_attention(
            query, key, value, mask, scale=scale, enable_gqa=True
        ).contiguous()
    batch, heads, _, width = query.shape
    grouped = query.reshape(batch, key.shape[1], -1, width)
    result = functional.scaled_dot_product_attention(grouped, key, value, mask, scale=scale)
    return result.reshape(batch, heads, 1, -1).contiguous()


def _group_attention(graph: Graph) -> None:
    """Where several heads share their keys, the cache need not be copied for each. With a
    gradient it must be, since attention would save the cache itself, which may be updated."""
    for node in graph.nodes:
        result = float_meta(node)
        if name_of(node) != "scaled_dot_product_attention" or not result or result.ndim != 4:
            continue
        query, key, value, mask, options = attention_arguments(*node.args, **node.kwargs)
        keys, values = (before_repeating(each, node) for each in (key, value))
        mask_heads = shape_of(mask)[-3:-2] if mask is not None else ()
        if (
            not (options["dropout_p"] or options["is_causal"] or result.requires_grad)
            and keys
            and values
            and float_meta(query)
            and all_same(meta(keys).shape[:2], meta(values).shape[:2])
            and all_same(meta(query).shape[:3], (*meta(key).shape[:2], 1))
            and all(same(heads, 1) for heads in mask_heads)
            and same(result.strides[1], result.shape[3])
        ):
            node.target, node.kwargs = grouped_attention, {}
            operands = query, keys, values, mask
            by_cudnn = traced_backend(result, *operands) == SDPBackend.CUDNN_ATTENTION
            node.args = (*operands, options.get("scale"), by_cudnn)


@declared(Kind.VIEW)
def additive_mask(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Turns a bool mask into 0 where it is true and -inf elsewhere, in one kernel. Attention itself
    would take three."""
    if type(mask) is not torch.Tensor:  # A compiler is tracing, and will do better.
        return mask
    return torch.log(mask, out=torch.empty_like(mask, dtype=dtype))


def _convert_mask(node: Node) -> None:
    if name_of(node) != "scaled_dot_product_attention" or not (result := float_meta(node)):
        return
    mask = attention_arguments(*node.args, **node.kwargs)[3]
    if is_plain(example(mask)) and example(mask).dtype == torch.bool and same(result.shape[-2], 1):
        dtype = getattr(torch, result.dtype)
        converted = insert_traced(node, example(mask).to(dtype), additive_mask, mask, dtype)
        node.replace_input_with(mask, converted)


@declared(Kind.FRESH)
def only_position(length: torch.Tensor) -> torch.Tensor:
    return length.reshape(1).clone()


@declared(Kind.UPDATE)
def append_token(updated: Any, axes: Any, tokens: Any) -> None:
    """Updates a length and its caches. The length itself is the index of their new tokens."""
    length, *caches = updated
    position = length.view(1)
    for cache, axis, token in zip(caches, axes, tokens, strict=True):
        cache.index_copy_(axis, position, token)
    length.add_(1)


def _index_by_length(position: Node) -> None:
    """A length that is advanced, and whose old value only indexes caches, need not be copied. No
    other node may lie between these, since it could read the length through another input."""
    advance, updates = position.next, sorted(position.users)
    if name_of(advance) != "add_" or advance.args != (*position.args, 1) or advance.kwargs:
        return
    steps = [advance, *updates]
    are_adjacent = all(each.next is following for each, following in itertools.pairwise(steps))
    if not updates or not are_adjacent or any(each.users for each in steps):
        return
    for update in updates:
        if name_of(update) != "index_copy_" or update.args[2:3] != (position,) or update.kwargs:
            return
        # Autograd would keep the index of a cache that needs a gradient.
        if not all(float_meta(each) and not meta(each).requires_grad for each in update.args[::3]):
            return
    caches, axes, _, tokens = zip(*(each.args for each in updates), strict=True)
    insert(position, None, append_token, (*position.args, *caches), axes, tokens)
    for each in (*reversed(steps), position):
        position.graph.erase_node(each)


def _drop_arange(node: Node) -> None:
    """Replaces `arange(1) + length`, a new token's position in a cache, with a copy of the
    length."""
    first: Any = node.args[0] if name_of(node) == "add" and not node.kwargs else None
    if name_of(first) != "arange" or first.args != (1,) or {*first.kwargs} - {"device"}:
        return
    length, result = example(node.args[1]), example(node)
    if not is_plain(length) or length.ndim > 1 or not same(length.numel(), 1):
        return
    if (length.dtype, length.device) == (result.dtype, result.device) and len(first.users) == 1:
        node.op, node.target, node.args = "call_function", only_position, node.args[1:]
        node.graph.erase_node(first)
        _index_by_length(node)


def _only_rearranges(node: Any) -> bool:
    """Whether the node is a row-major view that one node reads, with its source's dtype and
    gradient."""
    if name_of(node) not in _REARRANGING or len(node.users) > 1 or not node.args:
        return False
    own, source = float_meta(node), float_meta(node.args[0])
    if not own or not source or not own.is_row_major or own.storage is not source.storage:
        return False
    return (own.dtype, own.requires_grad) == (source.dtype, source.requires_grad)


def _join_views(node: Node) -> None:
    """Joins the views before a linear layer into one reshape, if they lead from one row-major
    tensor to another."""
    last: Any = node.args[0] if name_of(node) == "linear" and node.args else None
    source, steps = last, 0
    while _only_rearranges(source):
        source, steps = source.args[0], steps + 1
    is_one = steps > 1 and meta(source).is_row_major and all(map(is_static, meta(last).shape))
    if is_one and no_barrier_between(source.next, last):
        last.op, last.target, last.kwargs = "call_method", "reshape", {}
        last.args = (source, meta(last).shape)


def shorten_decoding(graph: Graph) -> None:
    for node in [*graph.nodes]:
        _convert_mask(node)
    _group_attention(graph)
    for node in [*graph.nodes]:
        _drop_arange(node)
        _join_views(node)
