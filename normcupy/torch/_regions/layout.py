"""The strides that torch gives a result. Its elementwise ops keep their operands' order of axes."""

from collections.abc import Sequence
from typing import Any

import torch


def _telling_axes(tensor: torch.Tensor) -> list[int]:
    return [a for a in range(tensor.ndim) if tensor.shape[a] != 1 and tensor.stride(a) != 0]


def axis_order(tensor: torch.Tensor) -> list[int]:
    """Axes from slowest to fastest. Dynamo can follow this sort on symbolic strides."""
    order, telling = list(range(tensor.ndim)), _telling_axes(tensor)
    by_stride: list[int] = []
    for axis in telling:
        slower = [other for other in by_stride if tensor.stride(other) >= tensor.stride(axis)]
        by_stride.insert(len(slower), axis)
    for place, axis in zip(telling, by_stride, strict=True):
        order[place] = axis
    return order


def common_order(x: torch.Tensor | None, ndim: int, others: Sequence[Any]) -> list[int] | None:
    """The order of an elementwise result of x (row-major if None) and others that broadcast to it.
    None where it would depend on which operand comes first."""
    order = list(range(ndim)) if x is None else axis_order(x)
    if x is not None and order != list(range(ndim)) and any(n == 0 for n in x.stride()):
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
