"""Writes a token into a layer's two caches in one kernel, which also converts attention's mask."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normcupy._frameworks.torch import eager, private
from normcupy._ops.append import APPEND
from normcupy.torch._rewrite.graph.calls import insert, name_of, replace
from normcupy.torch._rewrite.graph.sizes import all_same
from normcupy.torch._rewrite.graph.tensors import example, float_meta, is_plain, meta
from normcupy.torch._rewrite.passes.decoding import additive_mask, append_token


def store_token(
    caches: Sequence[Tensor], axis: int, position: Tensor, tokens: Sequence[Tensor], mask: Any
) -> Any:
    """Does what `index_copy_` does to each cache. Then it gives the mask's `additive_mask`."""
    found, length = None, caches[0].shape[axis]
    arrays = *tokens, position, mask if mask is not None and mask.is_contiguous() else None
    # The op refuses a call before it writes, as where tensors overlap. torch then has its say.
    if torch.is_inference_mode_enabled() or not any(map(Tensor.is_inference, caches)):
        with contextlib.suppress(TypeError, ValueError):
            found = eager.run(APPEND, arrays, APPEND.cached_options(axis, length), (), (*caches,))
    if not found:
        for cache, token in zip(caches, tokens, strict=True):
            cache.index_copy_(axis, position, token)
    elif found[2] is not None:
        return found[2]
    return None if mask is None else additive_mask(mask, tokens[0].dtype)


def _are_alike(caches: Sequence[Any], axes: Sequence[Any], tokens: Sequence[Any]) -> bool:
    """Whether two caches take tokens of one shape and dtype, and need no gradient."""
    if len(caches) != 2 or not all(map(float_meta, (*caches, *tokens))):
        return False
    first, second, *_ = given = [*map(meta, (*tokens, *caches))]
    return (
        type(axes[0]) is int
        and axes[0] == axes[1]
        and all_same(first.shape, second.shape)
        and all(each.ndim and each.dtype == first.dtype for each in given)
        and not any(each.requires_grad for each in given)
    )


def _store_together(
    updates: Sequence[Node], caches: Any, axis: int, position: Node, tokens: Any
) -> Node:
    """Replaces the updates, and the mask's conversion if that comes next."""
    after: Any = updates[-1].next
    dtype = getattr(torch, meta(caches[0]).dtype)
    mask = after.args[0] if after.target is additive_mask and after.args[1] == dtype else None
    stored = insert(updates[0], None, store_token, caches, axis, position, tokens, mask)
    if mask is not None:
        replace(after, stored)
    for each in updates:
        each.graph.erase_node(each)
    return stored


def _updates_one_position(node: Node) -> bool:
    if name_of(node) != "index_copy_" or len(node.args) != 4 or node.kwargs or node.users:
        return False
    return is_plain(position := example(node.args[2])) and all_same(position.shape, (1,))


def join_cache_updates(graph: Graph) -> None:
    """This runs after scheduling, so that all else sees the updates that the model makes."""
    if not private.PRESENT:
        return
    node: Any
    for node in graph.find_nodes(op="call_function", target=append_token):
        (length, *caches), axes, tokens = node.args
        if _are_alike(caches, axes, tokens):
            position = insert(node, None, "view", length, 1)
            stored = _store_together([node], tuple(caches), axes[0], position, tokens)
            insert(stored.next, None, "add_", length, 1)
    taken = None
    for pair in itertools.pairwise([*graph.nodes]):
        if pair[0] is not taken and all(map(_updates_one_position, pair)):
            caches, axes, positions, tokens = zip(*(each.args for each in pair), strict=True)
            if positions[0] is positions[1] and _are_alike(caches, axes, tokens):
                taken = pair[1]
                _store_together(pair, caches, axes[0], positions[0], tokens)
