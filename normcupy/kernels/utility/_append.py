"""Plans append.cu, which writes one token into a layer's caches."""

from collections.abc import Mapping
from dataclasses import replace

from normcupy.kernels._builder import Builder, OperandLayout
from normcupy.kernels._view import BufferView, ceil_div, merge_axes

_THREADS = 256


def plan_append(
    builder: Builder,
    copied: Mapping[str, BufferView],
    position: BufferView,
    axis: int,
    mask: BufferView | None,
    bias: BufferView | None,
) -> None:
    """`copied` has the KEY, the VALUE, and their caches KEYS and VALUES, whose positions lie along
    `axis`. The mask and the bias are row-major."""
    token, mask_size = copied["KEY"], mask.size if mask else 0
    extents, strides = merge_axes(token.shape, [view.strides for view in copied.values()])
    operands: dict[str, OperandLayout | None] = {
        name: OperandLayout(view, own, view.strides[axis])
        for (name, view), own in zip(copied.items(), strides, strict=True)
    }
    operands["POSITION"] = OperandLayout(position, ())
    operands["MASK"] = OperandLayout(replace(mask, dtype="uint8"), (), 1) if mask else None
    operands["BIAS"] = OperandLayout(bias, (), 1) if bias else None
    builder.launch(
        "append",
        {},
        operands,
        extents,
        [token.size, copied["KEYS"].shape[axis], mask_size],
        blocks=ceil_div(max(token.size, mask_size), _THREADS),
        threads=_THREADS,
        summary="appends a token to its caches",
    )
