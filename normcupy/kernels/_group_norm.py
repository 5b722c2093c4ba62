"""Plans GroupNorm. group_tile.cuh says what slabs, tiles, columns and lanes are."""

import math
from dataclasses import dataclass

from normcupy._dtypes import ITEMSIZE
from normcupy._layout import VECTOR_BYTES
from normcupy._options import GroupNormOptions
from normcupy.kernels._builder import TUNE, Builder, Operand
from normcupy.kernels._sum import plan_sums
from normcupy.kernels._view import (
    View,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
    merge_axes,
)

_IMAGES = ("x", "dy", "y", "dx")
_PARAMETERS = ("weight", "bias", "pre_bias")
_GRADIENTS = ("dweight", "dbias", "dpre_bias")
_OPERANDS = (*_IMAGES, *_PARAMETERS, *_GRADIENTS, "mean", "rstd")

_THREADS = 256
_MOST_SLAB_GROUPS = 32
_MOST_TILE_CHANNELS = 512


@dataclass(frozen=True)
class _Tiling:
    channels_last: bool
    vec: int
    ragged: bool
    slab_groups: int
    columns: int
    lanes: int
    channel_parts: int
    packs: int  # along the positions

    @property
    def threads(self) -> int:
        return ceil_div(self.columns * self.lanes, 32) * 32


def _in_one_layout(builder: Builder, views: dict[str, View], channel_axis: int) -> bool:
    """Makes each image (samples..., channels, positions), all with the same axis dense."""
    x = views["x"]
    spatial = range(channel_axis + 1, x.ndim)
    # Positions may be taken in any order, as long as every image takes the same.
    order = [*range(channel_axis + 1), *sorted(spatial, key=lambda axis: -abs(x.strides[axis]))]
    steps = [abs(x.strides[axis]) for axis in spatial if x.shape[axis] > 1]
    channels_last = not steps or 0 < abs(x.strides[channel_axis]) < min(steps)
    dense_axis = channel_axis if channels_last else channel_axis + 1
    memory_order = (*range(channel_axis), *spatial, channel_axis) if channels_last else None
    for name, view in views.items():
        view = view.transpose(order)
        flat = view.flattened_from(channel_axis + 1)
        if name in _IMAGES and not (flat and (flat.shape[dense_axis] == 1 or flat.strides[dense_axis] == 1)):
            staged = builder.staged(view, is_result=name in ("y", "dx"), order=memory_order)
            flat = staged.flattened_from(channel_axis + 1)
        assert flat is not None
        views[name] = flat
    return channels_last


def _pack_length(images: list[View], channels_last: bool) -> tuple[int, bool]:
    """The widest pack that every image is aligned for, and whether channels have loose ends."""
    x = images[0]
    vec = VECTOR_BYTES // x.itemsize
    for image in images:
        if channels_last:
            distances = [*image.strides[:-2], image.strides[-1], image.shape[-2]]
        else:  # Channels may start anywhere, provided that they do so alike in every image.
            distances = [a - b for a, b in zip(image.strides[:-1], x.strides[:-1], strict=True)]
        vec = math.gcd(vec, *distances)
        if image.alignment() < VECTOR_BYTES:
            vec = math.gcd(vec, image.alignment() // image.itemsize)
    ragged = not channels_last and math.gcd(vec, *x.strides[:-1], x.shape[-1]) < vec
    return vec, ragged


def _tile_channels_last(x: View, groups: int, vec: int, row_bytes: int) -> _Tiling:
    """A slab is the fewest whole groups that make whole packs and `row_bytes` of each position."""
    *_, channels, positions = x.shape
    group_channels = channels // groups
    while vec > 1 and math.lcm(vec, group_channels) > max(_MOST_TILE_CHANNELS, group_channels):
        vec //= 2
    unit = math.lcm(vec, group_channels) // group_channels
    # With few positions, only more channels can keep a block's threads busy.
    wanted = max(row_bytes // x.itemsize, _THREADS * vec * TUNE.get("min_steps", 4) // ceil_power_of_two(positions))
    most = max(min(_MOST_SLAB_GROUPS, _MOST_TILE_CHANNELS // group_channels, groups) // unit, 1)
    slab_groups = unit * min(ceil_power_of_two(ceil_div(wanted, unit * group_channels)), floor_power_of_two(most))
    packs = slab_groups * group_channels // vec
    channel_parts = ceil_div(packs, min(_MOST_TILE_CHANNELS // vec, _THREADS))
    columns = ceil_div(packs, channel_parts)
    lanes = min(TUNE.get("threads", _THREADS) // columns, ceil_power_of_two(positions))
    return _Tiling(True, vec, False, slab_groups, columns, lanes, ceil_div(packs, columns), positions)


def _tile_channels_first(x: View, groups: int, vec: int, ragged: bool) -> _Tiling:
    """A channel's lanes read 128 adjacent bytes where it is that long; small groups share a slab."""
    *_, channels, positions = x.shape
    group_channels, packs = channels // groups, positions // vec
    threads = TUNE.get("threads", 256)
    most_lanes = ceil_power_of_two(ceil_div(packs, 4))
    fewest_lanes = min(TUNE.get('fewest_lanes', 8), ceil_power_of_two(packs))
    channel_parts = ceil_div(group_channels * fewest_lanes, max(threads * 3 // 2, TUNE.get('cp', 384)))
    columns = ceil_div(group_channels, channel_parts)
    lanes = max(min(floor_power_of_two(threads * 3 // 2 // columns), most_lanes), fewest_lanes)
    slab_groups = 1
    if channel_parts == 1:
        slab_groups = max(min(threads // (columns * lanes), groups, _MOST_SLAB_GROUPS), 1)
    return _Tiling(
        False, vec, ragged, slab_groups, columns * slab_groups, lanes, ceil_div(group_channels, columns), packs
    )


def _plan(builder: Builder, name: str, views: dict[str, View], options: GroupNormOptions) -> None:
    device, sample_axes = builder.device, options.batch + 1
    channels_last = _in_one_layout(builder, views, sample_axes)
    x = views["x"]
    *samples, channels, positions = x.shape
    vec, ragged = _pack_length([views[n] for n in _IMAGES if n in views], channels_last)
    applies = any(result in views for result in ("y", "dx", "dpre_bias"))
    element_bytes = sum(views[n].itemsize for n in ("x", "dy") if n in views)

    def tile(row_bytes: int) -> tuple[_Tiling, int, int]:
        if channels_last:
            tiling = _tile_channels_last(x, options.groups, min(vec, TUNE.get("vec", vec)), row_bytes)
        else:
            tiling = _tile_channels_first(x, options.groups, vec, ragged)
        step_bytes = tiling.threads * tiling.vec * element_bytes
        return tiling, step_bytes, max(ceil_div(tiling.packs, tiling.lanes), 1)

    tiling, step_bytes, all_steps = tile(TUNE.get("row_bytes", 64))
    most_parts = min(device.largest_cluster, TUNE.get("cluster", 8)) // tiling.channel_parts
    position_parts = min(ceil_power_of_two(ceil_div(all_steps * step_bytes, TUNE.get("tile", 32) << 10)), floor_power_of_two(most_parts), floor_power_of_two(all_steps))
    steps = ceil_div(all_steps, position_parts)
    largest_tile = min(TUNE.get("largest_tile", 64) << 10, device.shared_bytes // 3)
    grid_wide = not applies or most_parts == 0 or steps * step_bytes > largest_tile or steps > 32
    depth = ceil_power_of_two(steps)
    resident = TUNE.get("resident", 2)
    if grid_wide:
        tiling, step_bytes, all_steps = tile(TUNE.get("split_row_bytes", 256))
    slabs = math.prod(samples) * ceil_div(options.groups, tiling.slab_groups)
    slots = device.multiprocessors * resident
    if grid_wide:
        channels_each = tiling.vec if channels_last else 1
        real = ITEMSIZE[builder.real]
        if "dy" in views:
            static = (tiling.threads + 1) * channels_each * (3 if "dpre_bias" in views else 2) + 3 * tiling.columns * channels_each
        else:
            static = 3 * (tiling.threads + 1) * channels_each // math.gcd(channels_each, channels // options.groups)
        static = (static + 6 * tiling.slab_groups + 32) * real
        room = (device.shared_bytes + 1024) // resident - 1024 - static
        depth = min(max(room // step_bytes, 1), TUNE.get("depth", 32))
        available = max(slots // tiling.channel_parts, 1)
        together = max(available // ceil_div(all_steps, int(depth * TUNE.get("overflow", 2))), 1)
        together = ceil_div(slabs, ceil_div(slabs, together))
        steps = ceil_div(all_steps, available // together)
        position_parts = ceil_div(all_steps, steps)
    parts = position_parts * tiling.channel_parts
    tiles = slabs * parts

    sums = []
    for gradient in _GRADIENTS:
        if gradient in views:
            order = (*range(sample_axes), sample_axes + 1, sample_axes)
            shape = (*samples, channels, position_parts)
            partials = builder.scratch(gradient, shape, builder.real, order)
            sums.append((partials, views[gradient]))
            views[gradient] = partials

    present = [n for n in _OPERANDS if n in views]
    extents, strides = merge_axes(samples, [views[n].strides[:sample_axes] for n in present])
    operands: dict[str, Operand | None] = dict.fromkeys(
        n.upper() for n in (*_OPERANDS, "exchange")
    )
    for n, by_sample in zip(present, strides, strict=True):
        view = views[n]
        by_channel, step = view.strides[-2:]
        if n in _PARAMETERS:  # read as a row along the channels
            alignment = view.alignment((*by_sample, tiling.vec)) if by_channel == 1 else 0
            operands[n.upper()] = Operand(view, (*by_sample, 0), by_channel, alignment if channels_last else 0)
        else:
            operands[n.upper()] = Operand(view, (*by_sample, by_channel), step)
    if grid_wide and applies:
        records = builder.scratch("exchange", (slabs, tiling.slab_groups, parts + 1, 3), builder.real)
        builder.copy(None, records)
        operands["EXCHANGE"] = Operand(records, ())

    cluster = 1 if grid_wide else parts
    phases = [(True, False), (False, True)] if applies and grid_wide and parts > slots else [(True, applies)]
    for sums_now, applies_now in phases:
        cooperative = grid_wide and applies_now
        blocks = min(tiles, slots // parts * parts or slots) if cooperative else tiles
        builder.launch(
            name,
            {
                "CHANNELS_LAST": channels_last,
                "CHANNELS": channels,
                "GROUP_CHANNELS": channels // options.groups,
                "SLAB_GROUPS": tiling.slab_groups,
                "VEC": tiling.vec,
                "RAGGED": tiling.ragged,
                "COLUMNS": tiling.columns,
                "LANES": tiling.lanes,
                "CLUSTER": cluster,
                "GRID_WIDE": grid_wide,
                "DEPTH": depth,
                "IN_FLIGHT": min(depth, TUNE.get("flight", 32)),
                "ONE_HOP": TUNE.get("one_hop", True) and grid_wide,
                "SUMS": sums_now,
                "APPLIES": applies_now,
                "ACTIVATION": f"Activation::{options.activation or 'none'}",
                "MIN_BLOCKS": resident if grid_wide else TUNE.get("min_blocks", 2),
                "UNROLL": TUNE.get("unroll", 1),
                "HINTS": TUNE.get("hints", True) and grid_wide,
                "PREFETCH": TUNE.get("prefetch", 4),
                "PREFETCH_NEXT": TUNE.get("prefetch_next", 4) if grid_wide else 0,
                "FIRST_WAVE": 8 * device.multiprocessors,
                "TRIGGER": TUNE.get("trigger", 1),
            },
            operands,
            (*extents, 1),
            [positions, tiles, parts, blocks, steps, options.groups / (channels * positions), options.eps],
            blocks=blocks,
            threads=tiling.threads,
            cluster=cluster,
            cooperative=cooperative and TUNE.get("coop", True),
            shared_bytes=min(steps, depth) * step_bytes,
            summary=(
                f"channels {'last' if channels_last else 'first'}, {tiling.slab_groups} groups to "
                f"{parts} blocks, depth {depth}, "
                f"{tiling.columns} x {tiling.lanes} threads, {steps} x {tiling.vec} elements each"
            ),
        )
    plan_sums(builder, sums, channels)


def plan_forward(builder: Builder, views: dict[str, View], options: GroupNormOptions) -> None:
    _plan(builder, "group_norm_forward", views, options)


def plan_backward(builder: Builder, views: dict[str, View], options: GroupNormOptions) -> None:
    _plan(builder, "group_norm_backward", views, options)
