"""The strides that torch gives a result. Its elementwise ops keep their operands' order of axes."""

from collections.abc import Sequence
from typing import Any

import torch


def likely(condition: Any) -> bool:
    """True where it depends on a size that a tracer cannot know, such as an expert's tokens."""
    if not torch.compiler.is_compiling():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    return guard_or_true(condition)


def _long_axes(tensor: torch.Tensor) -> list[int]:
    return [axis for axis in range(tensor.ndim) if likely(tensor.shape[axis] != 1)]


def _telling_axes(tensor: torch.Tensor) -> list[int]:
    return [axis for axis in _long_axes(tensor) if likely(tensor.stride(axis) != 0)]


def has_channels_last(x: torch.Tensor) -> bool:
    """Whether its strides fall in that order, and in no other."""
    axes = _long_axes(x)
    wanted = [axis for axis in (0, *range(2, x.ndim), 1) if axis in axes]
    found = [axis for axis in axis_order(x) if axis in _telling_axes(x)]
    return found == wanted != axes


def axis_order(tensor: torch.Tensor) -> list[int]:
    """Axes from slowest to fastest. Dynamo can follow this sort on symbolic strides."""
    order, telling = list(range(tensor.ndim)), _telling_axes(tensor)
    by_stride: list[int] = []
    for axis in telling:
        slower = [
            other for other in by_stride if likely(tensor.stride(other) >= tensor.stride(axis))
        ]
        by_stride.insert(len(slower), axis)
    for place, axis in zip(telling, by_stride, strict=True):
        order[place] = axis
    return order


def common_order(x: torch.Tensor | None, ndim: int, others: Sequence[Any]) -> list[int] | None:
    """The order of an elementwise result of x (row-major if None) and others that broadcast to it.
    None where it would depend on which operand comes first."""
    order = list(range(ndim)) if x is None else axis_order(x)
    expanded = [t for t in (x, *others) if t is not None and _telling_axes(t) != _long_axes(t)]
    if expanded and order != list(range(ndim)):
        return None
    for other in others:
        if other is not None:
            telling, added = _telling_axes(other), ndim - other.ndim
            own = [axis + added for axis in axis_order(other) if axis in telling]
            if own != [axis for axis in order if axis in own]:
                return None
    return order


def permuted(tensor: Any, order: Sequence[int] | None) -> Any:
    """A view of an operand that broadcasts from the right, with its axes in this order."""
    if tensor is None or order is None:
        return tensor
    added = len(order) - tensor.ndim
    return (tensor[(None,) * added] if added else tensor).permute(order)


def there_and_back(order: list[int]) -> tuple[Any, Any]:
    """The permutations into and out of this order; None for both if it is row-major."""
    if order == list(range(len(order))):
        return None, None
    return order, [order.index(axis) for axis in range(len(order))]


MIXED_LAYOUTS = "its operands have different memory layouts"
