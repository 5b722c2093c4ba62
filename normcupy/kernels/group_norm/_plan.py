"""Plans GroupNorm."""

import math

from normcupy._base.dtypes import ITEMSIZE
from normcupy._base.layout import VECTOR_BYTES, Shape
from normcupy.kernels._builder import Builder, Constants, OperandLayout
from normcupy.kernels._printing import activation_functions
from normcupy.kernels._view import BufferView, merge_axes
from normcupy.kernels.group_norm._tiling import GroupTiling, Image, tile_image
from normcupy.kernels.utility._sum import plan_sums

_IMAGES = ("x", "dy", "y", "dx")
_PARAMETERS = ("weight", "bias", "pre_bias")
_GRADIENTS = ("dweight", "dbias", "dpre_bias")
_OPERANDS = (*_IMAGES, *_PARAMETERS, *_GRADIENTS, "mean", "rstd")
_FIRST_WAVE_BLOCKS = 8  # per SM, at most


def _is_dense(image: BufferView, channels_last: bool) -> bool:
    """Whether the image's vectors are contiguous. If not, the kernel takes one element at a
    time."""
    axis = -2 if channels_last else -1
    return not image.folds and (image.shape[axis] == 1 or image.strides[axis] == 1)


def _in_one_layout(builder: Builder, views: dict[str, BufferView], channel_axis: int) -> bool:
    """Reshapes each image to (samples..., channels, positions), and returns whether channels are
    last in memory. If scratch is not limited, an image that is not dense along x's fastest axis
    goes through a dense copy."""
    x = views["x"]
    spatial = range(channel_axis + 1, x.ndim)
    # Positions may be taken in any order, as long as every image takes the same.
    order = [*range(channel_axis + 1), *sorted(spatial, key=lambda axis: -abs(x.strides[axis]))]
    steps = [abs(x.strides[axis]) for axis in spatial if x.shape[axis] > 1]
    channels_last = not steps or 0 < abs(x.strides[channel_axis]) < min(steps)
    memory_order = (*range(channel_axis), *spatial, channel_axis) if channels_last else None
    may_copy = math.isinf(builder.scratch_limit)
    for name, view in views.items():
        view = view.transpose(order)
        flat = view.flattened_from(channel_axis + 1)
        if may_copy and name in _IMAGES and not _is_dense(flat, channels_last):
            staged = builder.staged(view, is_result=name in ("y", "dx"), order=memory_order)
            flat = staged.flattened_from(channel_axis + 1)
        views[name] = flat
    return channels_last


def _vector_length(x: BufferView, dense: list[BufferView], channels_last: bool) -> tuple[int, bool]:
    """Gives the widest vector that the dense images allow, and whether channels have unaligned
    ends."""
    vec = math.gcd(VECTOR_BYTES // x.itemsize, x.shape[-2] if channels_last else 0)
    for image in dense:
        if channels_last:
            distances = [*image.strides[:-2], image.strides[-1]]
        else:  # Channels may start anywhere, provided that they do so alike in every image.
            distances = [a - b for a, b in zip(image.strides[:-1], dense[0].strides, strict=False)]
        vec = math.gcd(vec, *distances)
        if image.alignment() < VECTOR_BYTES:
            vec = math.gcd(vec, image.alignment() // image.itemsize)
    if channels_last:
        return vec, False
    even = math.gcd(vec, x.shape[-1], *(n for image in dense[:1] for n in image.strides[:-1]))
    # The kernel finds the unaligned ends from x's addresses.
    return (vec, even < vec) if x in dense else (even, False)


def _operands(
    views: dict[str, BufferView], dense: list[BufferView], vec: int
) -> tuple[Shape, dict[str, OperandLayout | None]]:
    """Gives the leading extents and the operands. The leading axes are the samples' and then the
    channels', and a row runs along the positions.

    Parameters are the exception: their row runs along the channels, `vec` at a time.
    """
    present = [name for name in _OPERANDS if name in views]
    extents, strides = merge_axes(views["x"].shape[:-2], [views[n].strides[:-2] for n in present])
    operands: dict[str, OperandLayout | None] = dict.fromkeys(
        map(str.upper, (*_OPERANDS, "exchange"))
    )
    for name, by_sample in zip(present, strides, strict=True):
        view = views[name]
        by_channel, by_position = view.strides[-2:]
        if name in _PARAMETERS:
            alignment = view.alignment((*by_sample, vec)) if by_channel == 1 else 0
            operands[name.upper()] = OperandLayout(view, (*by_sample, 0), by_channel, alignment)
        else:
            alignment = view.itemsize if view in dense else 0
            operands[name.upper()] = OperandLayout(
                view, (*by_sample, by_channel), by_position, alignment
            )
    return (*extents, 1), operands


def _most_position_parts(builder: Builder, views: dict[str, BufferView]) -> int:
    *others, positions = views["x"].shape
    sums = sum(name in views for name in _GRADIENTS) * math.prod(others)
    return max(int(min(builder.room_for_terms(sums), positions)), 1)


def _summary(image: Image, tiling: GroupTiling) -> str:
    blocks = "one block" if tiling.parts == 1 else f"a cluster of {tiling.parts} blocks"
    if tiling.grid_wide:
        blocks = f"{tiling.parts} blocks of a cooperative grid"
    return (
        f"channels {'last' if image.channels_last else 'first'}, "
        f"{tiling.groups_per_batch} group(s) in {blocks}, "
        f"{tiling.columns} x {tiling.lanes} threads, "
        f"{tiling.steps} x {tiling.vec} elements per thread, "
        f"{min(tiling.stages / tiling.steps, 1):.0%} kept in shared memory"
    )


def plan(
    builder: Builder,
    views: dict[str, BufferView],
    *,
    sample_axes: int,
    groups: int,
    eps: float,
    activation: str | None,
) -> None:
    backward = "dy" in views
    channels_last = _in_one_layout(builder, views, sample_axes)
    *samples, channels, positions = views["x"].shape
    images = [views[name] for name in _IMAGES if name in views]
    dense = [image for image in images if _is_dense(image, channels_last)]
    vec, ragged = _vector_length(views["x"], dense, channels_last)
    image = Image(
        math.prod(samples),
        channels,
        positions,
        groups,
        channels_last,
        channels_last and any(each.strides[-1] == 1 for each in images if each not in dense),
        vec,
        views["x"].itemsize,
        sum(views[name].itemsize for name in ("x", "dy") if name in views),
        ITEMSIZE[builder.real],
        2 + ("dpre_bias" in views) if backward else 0,
        _most_position_parts(builder, views),
    )
    tiling = tile_image(image, builder.device)
    tiles = tiling.group_batches(image) * tiling.parts

    sums = []
    for name in _GRADIENTS:
        if name in views:
            order = (*range(sample_axes), sample_axes + 1, sample_axes)
            shape = (*samples, channels, tiling.position_parts)
            sums.append((builder.scratch(name, shape, builder.real, order), views[name]))
            views[name] = sums[-1][0]
    extents, operands = _operands(views, dense, tiling.vec if channels_last else 1)

    applies = any(name in views for name in ("y", "dx", "dpre_bias"))
    slots = builder.device.multiprocessors * tiling.blocks_per_sm
    phases = [(True, applies)]
    if tiling.grid_wide and applies:
        shape = (tiling.group_batches(image), tiling.groups_per_batch, tiling.parts + 1, 3)
        records = builder.scratch("the exchange", shape, builder.real)
        builder.copy(None, records)
        operands["EXCHANGE"] = OperandLayout(records, ())
        # Too many blocks would have to run at once, so sum and apply in separate launches.
        if tiling.parts > slots:
            phases = [(True, False), (False, True)]

    cluster = tiling.parts if applies and not tiling.grid_wide else 1
    constants: Constants = {
        "CHANNELS_LAST": channels_last,
        "CHANNELS": channels,
        "GROUP_CHANNELS": image.group_channels,
        "GROUPS_PER_BATCH": tiling.groups_per_batch,
        "VEC": tiling.vec,
        "RAGGED": ragged,
        "COLUMNS": tiling.columns,
        "LANES": tiling.lanes,
        "CLUSTER": cluster,
        "GRID_WIDE": tiling.grid_wide or not applies,
        "STAGES": tiling.stages,
        "GRID_STRIDE": tiling.grid_stride,
        "IN_FLIGHT": tiling.in_flight,
        "MIN_BLOCKS": tiling.blocks_per_sm,
        "FLUSHES_SIGMOID": True,
        "FIRST_WAVE": _FIRST_WAVE_BLOCKS * builder.device.multiprocessors,
    }
    inverse_count = 1 / (image.group_channels * positions)
    for sums_now, applies_now in phases:
        cooperative = tiling.grid_wide and applies_now
        blocks = min(tiles, slots // tiling.parts * tiling.parts or slots) if cooperative else tiles
        # A cooperative launch asks for every stage. With less, more blocks would fit on an SM, and
        # some SMs would get more than their share.
        held = tiling.stages if cooperative else min(tiling.steps, tiling.stages)
        builder.launch(
            "group_norm_backward" if backward else "group_norm_forward",
            {**constants, "SUMS": sums_now, "APPLIES": applies_now},
            operands,
            extents,
            [positions, tiles, tiling.parts, blocks, tiling.steps, inverse_count, eps],
            blocks=blocks,
            threads=tiling.threads,
            cluster=cluster,
            cooperative=cooperative,
            shared_bytes=held * tiling.step_bytes(image),
            static_bytes=tiling.static_bytes(image),
            formula=activation_functions(activation),
            summary=_summary(image, tiling),
        )
    plan_sums(builder, sums, after_tiles=True)
