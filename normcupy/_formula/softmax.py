"""Softmax and its kin. They share one reduction, which finds a row's maximum, the shift, together
with the total of exp(x - shift)."""

import math
from typing import Any

from normcupy._formula.graph import ONE, Binding, Node, apply, mean_share, row_total, where
from normcupy._formula.library import Library


def shift_and_total(node: Node) -> tuple[Node, Node]:
    """Gives the two numbers that a step on x needs of each of x's rows."""
    both = apply("exponentials", node.inputs[0])
    return apply("shift", both), apply("total", both)


def exponentials(xp: Library, x: Any) -> tuple[Any, Any]:
    """Evaluates the reduction. A row of nothing but -inf has a total of 0."""
    x = xp.whole_rows(x)
    largest = xp.reduce_rows(xp.stop_gradient(x), "amax")
    shift = xp.where(largest <= -math.inf, 0.0, largest)
    return shift, xp.reduce_rows(xp.exp(x - shift), "sum")


def probabilities(node: Node) -> Node:
    shift, total = shift_and_total(node)
    return apply("exp_of_negative", node.inputs[0] - shift) * (ONE / total)


def log_of_total(node: Node) -> Node:
    return apply("log", shift_and_total(node)[1])


def log_sum_exp(node: Node) -> Node:
    """A shift of +inf leaves a total of NaN, and is itself the answer."""
    shift, _ = shift_and_total(node)
    return where(shift * 0 <= 0, shift + log_of_total(node), shift)


def softmax_vjp(y: Node, g: Node) -> tuple[Node]:
    return (y * (g - row_total(g * y)),)


def log_total_vjp(node: Node, g: Node) -> tuple[Node]:
    return (row_total(g) * apply("softmax", node.inputs[0]),)


def maximum_vjp(largest: Node, g: Node) -> tuple[Node]:
    """Shares the gradient evenly among ties, as JAX and torch's `amax` do."""
    is_largest = where(largest <= largest.inputs[0], 1, 0)
    return (is_largest * (mean_share(g) / mean_share(is_largest)),)


def bind_softmax(y: Node, binding: Binding) -> Node:
    return y if binding.copies == 1 else y * binding.number(float(binding.copies))


def bind_log_total(y: Node, binding: Binding) -> Node:
    return y if binding.copies == 1 else y - binding.number(math.log(binding.copies))


def is_picked(xp: Library, x: Any, column: Any) -> Any:
    shape = [n if axis in xp.axes else 1 for axis, n in enumerate(xp.shape)]
    return xp.arange(math.prod(shape), x).reshape(shape) == column


def picked(xp: Library, x: Any, column: Any) -> Any:
    return xp.reduce_rows(xp.where(is_picked(xp, x, column), x, 0.0), "sum")


def pick_vjp(node: Node, g: Node) -> tuple[Node]:
    return (where(apply("is_picked", *node.inputs), row_total(g), 0),)


def bind_pick(node: Node, binding: Binding) -> Node:
    """In a row of one element, a kernel holds the column as it does an element."""
    x, column = node.inputs
    if column.varies.is_by_element:
        return apply("row_sum", where(apply("is_picked", x, column), x, 0))
    return node


def log_softmax(x: Node) -> Node:
    return (x - apply("row_shift", x)) - apply("log_total", x)


def loss_if_in_range(
    logits: Node, labels: Node, smoothing: Node | None = None, z_loss: Node | None = None
) -> Node:
    """The shift is subtracted first, so large logits cost the loss no digits."""
    shift = apply("row_shift", logits)
    gap = shift - apply("pick", logits, labels)
    if smoothing:
        # With a smoothing of 0, a masked class must not bring in 0 * inf.
        spread = where(smoothing <= 0, 0, smoothing * apply("row_mean", shift - logits))
        gap = (ONE - smoothing) * gap + spread
    loss = gap + apply("log_total", logits)
    if z_loss:
        loss += z_loss * (apply("logsumexp", logits) * apply("logsumexp", logits))
    return loss


def cross_entropy(logits: Node, labels: Node, *options: Node | None) -> Node:
    """Gives each row's loss, from int64 labels. A label out of range makes the loss and its
    gradient NaN."""
    return loss_if_in_range(logits, labels, *options) * one_if_in_range(logits, labels)


def one_if_in_range(logits: Node, labels: Node) -> Node:
    classes = apply("integer", apply("row_count", logits), detail="int64")
    is_negative = labels < apply("integer", 0, detail="int64")
    return where(is_negative, math.nan, where(labels < classes, 1, math.nan))
