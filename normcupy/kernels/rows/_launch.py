"""Launches a kernel over rows: once, or several times where a row is too wide for a cluster."""

import math
from collections.abc import Iterable, Mapping, Sequence

from normcupy._base.layout import Shape
from normcupy._cuda.device import Device
from normcupy.kernels._builder import Builder, Constants, OperandLayout
from normcupy.kernels._view import BufferView
from normcupy.kernels.rows._tiling import RowTiling

_L2_SHARE_AHEAD = 12  # prefetching further than a twelfth of L2 loses lines before they are read
_WELFORD_NUMBERS = 3  # count, mean and m2


def rows_ahead(device: Device, inputs: Iterable[BufferView | None]) -> int:
    """Gives the prefetch distance, in rows."""
    row_bytes = sum(view.shape[-1] * view.itemsize for view in inputs if view)
    return max(device.l2_bytes // (_L2_SHARE_AHEAD * row_bytes), 1) if row_bytes else 1


def _has_short_index(extents: Shape, operands: Iterable[OperandLayout | None]) -> bool:
    if len(extents) == 1:  # Nothing is divided, and a few rows took a tenth longer.
        return False
    present = [each for each in operands if each]
    present += [adapter.second for each in present for adapter in each.adapters if adapter.second]
    strides = (stride * each.view.itemsize for each in present for stride in each.strides)
    return all(abs(number) < 2**31 for number in (math.prod(extents), *strides))


def launch_rows(
    builder: Builder,
    name: str,
    tiling: RowTiling,
    constants: Constants,
    operands: Mapping[str, OperandLayout | None],
    extents: Shape,
    scalars: Sequence[int | float],
    *,
    blocks: int,
    reductions: int,
    formula: str,
    sums_at_once: int = 1,
    skeleton: str = "",
    threads: int | None = None,
    shared_bytes: int = 0,
) -> None:
    """Plans one launch or, for a multi-launch tiling, one for each reduction and one more."""
    launches = reductions + 1 if tiling.multi_launch else 1
    exchange = None
    if launches > 1:
        record = max(_WELFORD_NUMBERS, sums_at_once)
        shape = (math.prod(extents) * tiling.blocks_per_row * reductions, record)
        exchange = OperandLayout(builder.scratch("exchange", shape, builder.real), (), record)
    for launch in range(launches):
        builder.launch(
            name,
            {
                **tiling.constants(),
                "SHORT_INDEX": _has_short_index(extents, operands.values()),
                "REDUCTIONS": reductions,
                "LAUNCH": launch,
                "LAST_LAUNCH": launch == launches - 1,
                **constants,
            },
            {**operands, "EXCHANGE": exchange},
            extents,
            scalars,
            blocks=blocks,
            threads=threads or tiling.block,
            cluster=tiling.cluster,
            shared_bytes=shared_bytes,
            formula=formula,
            skeleton=skeleton,
            summary=f"{tiling}{f'; launch {launch + 1} of {launches}' if launches > 1 else ''}",
        )
