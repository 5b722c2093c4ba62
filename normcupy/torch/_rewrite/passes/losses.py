"""Cross-entropy has kernels of its own, which read the logits before any cast, copy or soft cap."""

from typing import Any, get_args

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from normcupy import losses
from normcupy.torch._rewrite.graph.aliases import Aliases
from normcupy.torch._rewrite.graph.calls import COPIES, insert, keywords, name_of, replace
from normcupy.torch._rewrite.graph.effects import Kind, declared, no_barrier_between
from normcupy.torch._rewrite.graph.sizes import all_same, is_static, same
from normcupy.torch._rewrite.graph.tensors import (
    example,
    float_meta,
    holds,
    is_large,
    is_plain,
    meta,
)
from normcupy.torch._rewrite.ops.operations import operation_of, shares_memory
from normcupy.torch._rewrite.runtime import versions

_RESHAPES = ("view", "reshape", "flatten")
_LEAST_CAP, _LARGEST_CAP = 1, 1000


@declared(Kind.FRESH)
def fused_cross_entropy(
    logits: torch.Tensor, labels: torch.Tensor, index: Any, *,
    dtype: torch.dtype, is_watched: bool, **options: Any,
) -> torch.Tensor:  # fmt: skip
    """Gives the loss of `logits[index]`, which has a row for each label. If the logits are
    `is_watched`, the caller could update them, and torch's backward pass would not mind."""
    rows = logits if index is ... else logits[index]
    loss = losses.cross_entropy(rows, labels.reshape(rows.shape[:-1]), **options)
    if is_watched:
        versions.watch(loss, [logits])
    if options["reduction"] == "none":  # torch's result is no view, so any code may update it.
        return loss.flatten().to(dtype, copy=True)
    return loss.to(dtype)


def _arguments(
    input: Any, target: Any, weight: Any = None, size_average: Any = None, ignore_index: Any = -100,
    reduce: Any = None, reduction: Any = "mean", label_smoothing: Any = 0.0,
) -> Any:  # fmt: skip
    """Gives the logits, the labels, and the options. Those are None if we cannot serve them."""
    is_served = (
        all(each is None for each in (weight, size_average, reduce))
        and reduction in get_args(losses.Reduction)
        and type(ignore_index) is int
        and abs(ignore_index) < 2**53  # A formula holds no larger int.
        and isinstance(label_smoothing, int | float)
        and 0 <= label_smoothing < 1
    )
    options = {
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": float(label_smoothing) if is_served else None,
    }
    return input, target, options if is_served else None


def _source(node: Any, *names: str) -> Any:
    """Gives the tensor that a call of one of these names works on, if the loss can read that in its
    place. Nothing else may read the call's result, and the call may not round or move it."""
    if name_of(node) not in names or len(node.users) > 1 or not node.args:
        return None
    own, source = float_meta(node), float_meta(node.args[0])
    if not own or not source or not source.ndim or not holds(own, source):
        return None
    is_alike = (own.device, own.requires_grad) == (source.device, source.requires_grad)
    is_alike = is_alike and (own.dtype == "float64") == (source.dtype == "float64")
    return node.args[0] if is_alike else None


def _number_in(node: Node) -> Any:
    is_usual = len(node.args) == 2 and not node.kwargs and isinstance(node.args[1], int | float)
    return node.args[1] if is_usual else None


class _Chain:
    """A chain goes back from a loss's input, over the nodes that the loss's kernel takes over."""

    def __init__(self, node: Node) -> None:
        self.nodes = [node]  # The last is the tensor that the kernel reads.
        self.softcap: float | None = None
        self.index: Any = ...

    def skip_copies(self) -> None:
        """Skips casts and copies. Until it has met a slice, it also skips reshapes that keep the
        rows."""
        names = (*COPIES, *_RESHAPES) if self.index is ... else COPIES
        while source := _source(node := self.nodes[-1], *names):
            if not operation_of(node) or not same(meta(node).shape[-1], meta(source).shape[-1]):
                return
            self.nodes.append(source)

    def skip_log_softmax(self) -> bool:
        if not (source := _source(node := self.nodes[-1], "log_softmax")):
            return False
        self.nodes.append(source)
        return [*node.args[1:], keywords(node).get("dim")][0] in (-1, meta(node).ndim - 1)

    def skip_softcap(self) -> None:
        """Skips `tanh(x / cap) * cap`."""
        product = self.nodes[-1]
        if name_of(product) == "mul" and isinstance(product.args[0], int | float):
            product.args = product.args[::-1]
        tanh = _source(product, "mul")
        quotient = _source(tanh, "tanh")
        if self.softcap or not (x := _source(quotient, "div")):
            return
        cap = _number_in(product)
        if cap and cap == _number_in(quotient) and _LEAST_CAP <= cap <= _LARGEST_CAP:
            self.softcap = float(cap)
            self.nodes += [tanh, quotient, x]

    def skip_slice(self) -> None:
        source = _source(node := self.nodes[-1], "getitem")
        if source and (operation := operation_of(node)) and shares_memory(node, operation):
            self.index = node.args[1]
            self.nodes.append(source)


def _fuse(node: Node, aliases: Aliases) -> None:
    x, labels, options = _arguments(*node.args, **node.kwargs)
    own, fake = float_meta(x), example(labels)
    if not options or not own or not float_meta(node) or not is_plain(fake):
        return
    if own.ndim != 2 or not is_static(own.shape[1]) or not is_large(own):
        return
    if (fake.dtype, fake.device) != (torch.int64, own.device) or fake.ndim != 1:
        return
    if not all_same(fake.shape, own.shape[:1]):
        return
    chain = _Chain(x)
    chain.skip_copies()
    if node.target is functional.nll_loss and not chain.skip_log_softmax():
        return
    for skip in (chain.skip_softcap, chain.skip_slice, chain.skip_softcap):
        chain.skip_copies()
        skip()
    chain.skip_copies()
    *skipped, logits = chain.nodes
    first = skipped[-1] if skipped else node
    if not no_barrier_between(first, node) or aliases.is_written(logits, first):
        return
    fused = insert(node, meta(node), fused_cross_entropy, logits, labels, chain.index)
    fused.kwargs = options | {
        "softcap": chain.softcap,
        "dtype": getattr(torch, meta(node).dtype),
        "is_watched": aliases.is_exposed(logits),
    }
    replace(node, fused)
    for each in skipped:
        node.graph.erase_node(each)


def fuse_losses(graph: Graph) -> None:
    targets = functional.cross_entropy, functional.nll_loss
    for node in [node for node in graph.nodes if node.target in targets and name_of(node)]:
        _fuse(node, Aliases(graph))
