"""Gives each dropout a key from torch's generator, so that any kernel can draw its mask.

The masks are then not those of the model's own code. So only `patch` does this, as it can make both
passes of a checkpoint run one graph, which a backend of torch.compile cannot.
"""

import math
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.nn import functional

from normcupy._base.dtypes import FLOATS, arithmetic_dtype, dtype_name
from normcupy._frameworks.torch.private.graphs import untracked_view
from normcupy._fuse.function import fuse
from normcupy.torch._rewrite.graph.calls import insert
from normcupy.torch._rewrite.graph.effects import Kind, declared
from normcupy.torch._rewrite.graph.tensors import TensorMeta, example, is_plain
from normcupy.torch._rewrite.ops.arithmetic import dropped
from normcupy.torch._rewrite.passes.higher_order import eager_bodies

_DROPOUTS = functional.dropout, torch.dropout
_LONGEST_ROW = 1024


@declared(Kind.FRESH)
def dropout_key(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Draws a key's two words, as fractions, since a region reads only floats."""
    return torch.rand(2, dtype=dtype, device=device)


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


def _key_dtype(x: Any, rate: Any, draws: bool) -> str | None:
    """Gives the dtype of this dropout's key, or None if it gets none."""
    is_usual = x.device.type in ("cpu", "cuda") and dtype_name(x.dtype) in FLOATS
    if draws and is_usual and isinstance(rate, float | torch.SymFloat) and 0 < rate < 1:
        return arithmetic_dtype(dtype_name(x.dtype))
    return None


def _give_key(node: Node) -> bool:
    fake, *rest = _arguments(*map_arg(node.args, example), **map_arg(node.kwargs, example))
    if not is_plain(fake) or not (dtype := _key_dtype(fake, *rest)):
        return False
    own = TensorMeta((2,), (1,), dtype, fake.device, False, object())
    key = insert(node, own, dropout_key, getattr(torch, dtype), fake.device)
    word = own._replace(shape=(), strides=())
    words = (insert(node, word, operator.getitem, key, place) for place in range(2))
    x, rate, _ = _arguments(*node.args, **node.kwargs)
    node.target, node.args, node.kwargs = keyed_dropout, (x, rate, *words), {}
    return True


def key_dropouts(module: GraphModule) -> bool:
    """Gives keys to a module's dropouts, in place, and says whether it had any."""
    found = [_give_key(node) for node in [*module.graph.nodes] if node.target in _DROPOUTS]
    if any(found):
        module.recompile()
    return any([*found, *map(key_dropouts, eager_bodies(module))])
