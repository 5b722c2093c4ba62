"""Gives each dropout a key from torch's generator, so that any kernel can draw its mask.

The masks are then not those of the model's own code. So only `patch` does this, as it can make both
passes of a checkpoint run one graph, which a backend of torch.compile cannot.
"""

import itertools
import math
import operator
from typing import Any

import torch
from torch import rand
from torch.fx import GraphModule, Node, map_arg
from torch.nn import functional

from normcupy._base.dtypes import FLOATS, arithmetic_dtype, dtype_name
from normcupy._frameworks.torch.private.graphs import untracked_view
from normcupy._fuse.function import fuse
from normcupy.torch._rewrite.graph.calls import insert, is_random, name_of
from normcupy.torch._rewrite.graph.effects import Kind, declared, is_barrier
from normcupy.torch._rewrite.graph.tensors import TensorMeta, example, is_plain
from normcupy.torch._rewrite.ops.arithmetic import dropped
from normcupy.torch._rewrite.passes.higher_order import eager_bodies

_DROPOUTS = functional.dropout, torch.dropout
_LONGEST_ROW = 1024


@declared(Kind.FRESH)
def dropout_keys(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Draws each key's two words, as fractions, since a region reads only floats."""
    return rand(count, 2, dtype=dtype, device=device)


@fuse
def _dropped(x: Any, rate: Any, low: Any, high: Any) -> Any:
    counter = x.trace.new_counter(value := x.value_of(x))
    return x.made(
        dropped(value, x.value_of(rate), x.value_of(low), x.value_of(high), counter), x.type
    )


@declared(Kind.FRESH)
def keyed_dropout(x: torch.Tensor, rate: float, low: Any, high: Any) -> torch.Tensor:
    """Does dropout with the mask that a region draws from these words, and with torch's strides."""
    # A kernel is compiled for one width, and x's last axis may change from call to call.
    rows = x.reshape(x.numel() // (width := math.gcd(x.numel(), _LONGEST_ROW)), width)
    # Autograd would refuse some updates of a view. No backward pass reads the kernel's result.
    y = untracked_view(_dropped(rows, rate, low, high), x.shape)
    return y if x.is_contiguous() else torch.empty_like(x).copy_(y)


def _arguments(
    input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False, *, train: Any = True
) -> Any:
    """Gives a dropout's tensor and rate, and whether it draws a mask for a new tensor."""
    return input, p, training is True and train is True and inplace is False


def _key_of(node: Node) -> TensorMeta | None:
    """Describes a word of this node's key, or gives None if it gets no key."""
    if node.target not in _DROPOUTS or not name_of(node):
        return None
    x, rate, draws = _arguments(*map_arg(node.args, example), **map_arg(node.kwargs, example))
    is_usual = is_plain(x) and x.device.type in ("cpu", "cuda") and dtype_name(x.dtype) in FLOATS
    if draws and is_usual and isinstance(rate, float | torch.SymFloat) and 0 < rate < 1:
        return TensorMeta((), (), arithmetic_dtype(dtype_name(x.dtype)), x.device, False, None)
    return None


def _ends_a_draw(node: Node) -> bool:
    """Whether the node may draw numbers too, or change the generator or the stream."""
    return is_random(node) or node.target is keyed_dropout or is_barrier(node)


def _give_keys(nodes: list[Node], word: TensorMeta) -> None:
    """Draws the keys of these dropouts in one kernel, as early as the order of draws allows."""
    first = nodes[0]
    while first.prev.op.startswith("call") and not _ends_a_draw(first.prev):
        first = first.prev
    word, dtype = word.fresh(), getattr(torch, word.dtype)
    table = word._replace(shape=(len(nodes), 2), strides=(2, 1))
    keys = insert(first, table, dropout_keys, len(nodes), dtype, word.device)
    for row, node in enumerate(nodes):
        words = (insert(node, word, operator.getitem, keys, (row, place)) for place in range(2))
        x, rate, _ = _arguments(*node.args, **node.kwargs)
        node.target, node.args, node.kwargs = keyed_dropout, (x, rate, *words), {}


def key_dropouts(module: GraphModule) -> bool:
    """Gives keys to a module's dropouts, in place, and says whether it had any."""
    words = {node: _key_of(node) for node in module.graph.nodes}
    if has_keys := any(words.values()):
        drawing = [node for node, word in words.items() if word or _ends_a_draw(node)]
        for word, nodes in itertools.groupby(drawing, words.get):
            if word:
                _give_keys([*nodes], word)
        module.recompile()
    return any([has_keys, *map(key_dropouts, eager_bodies(module))])
