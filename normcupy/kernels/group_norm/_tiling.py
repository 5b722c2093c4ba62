"""How GroupNorm cuts an image up. tile.cuh defines group batches, tiles, columns and lanes."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from normcupy._cuda.device import PORTABLE_CLUSTER, RESIDENT_THREADS, STATIC_SHARED_BYTES, Device
from normcupy.kernels._view import ceil_div, ceil_power_of_two, floor_power_of_two

_MOST_GROUPS_PER_BATCH = 32  # one warp collects the groups' totals
_MOST_TILE_CHANNELS = 512
_FEWEST_STEPS = 4  # below this a thread spends more on its reductions than on its vectors
_MOST_STAGES = 32
_LINE_BYTES = 128
# The backward pass keeps seven numbers for each of a thread's channels. It has the registers for
# more than this many only in a block that has its SM to itself.
_SHORT_VEC = 4
_LONGEST_GRID_STRIDE = 2**31  # a tile's span is counted in 32 bits
# Tiles in a cluster are best at about 32 KB, so that an SM holds some blocks that load and some
# that store. Channels-last threads have more to reduce, and want twice that.
_CLUSTER_TILE_BYTES, _LARGEST_CLUSTER_TILE = 32 << 10, 64 << 10
_CLUSTER_THREADS = 256
_MOST_COLUMN_THREADS = 384  # a block grows to this before a group's channels are split
_LARGEST_BLOCK = 512  # in float32 arithmetic
_RESERVED_SHARED_BYTES = 1024  # what the driver reserves for each block
_SHARED_UNIT = 256  # a block is given a multiple of this many bytes


class Image(NamedTuple):
    """The sizes and dtypes of a call."""

    samples: int
    channels: int
    positions: int
    groups: int
    channels_last: bool
    mixed_layouts: bool  # channels last, but some other operand is dense along the positions
    vec: int  # the longest vector that alignment allows
    itemsize: int  # x's bytes for each element
    loaded_bytes: int  # for each element: x's, and dy's in the backward pass
    real_bytes: int
    channel_sums: int  # the sums formed for each channel; 0 in the forward pass
    most_position_parts: int  # a limit, since each part writes those sums to scratch
    most_threads: int = _LARGEST_BLOCK  # in a channels-last block

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups


class _GridConfig(NamedTuple):
    """How a grid-wide launch runs best, as measured for each layout and pass."""

    threads: int
    blocks_per_sm: int
    overflow: float  # the most steps per stage in a tile; beyond that, group batches take turns
    in_flight: int  # copies in flight; with fewer than the stages, arithmetic starts sooner
    row_bytes: int = 2 * _LINE_BYTES
    grid_stride: bool = False
    backward_vec: int = _SHORT_VEC


# The keys are (channels last, backward).
_GRID_CONFIGS = {
    (False, False): _GridConfig(384, 2, 1.4, _MOST_STAGES),
    (False, True): _GridConfig(256, 2, 1.4, _MOST_STAGES),
    (True, False): _GridConfig(384, 2, 2.0, 5),
    (True, True): _GridConfig(384, 1, 2.0, 4, grid_stride=True, backward_vec=8),
}
# This is for a channels-last group batch too large for the whole grid's shared memory.
_STREAMING = _GridConfig(512, 1, 2.0, 8, grid_stride=True)
# This is for a channels-last x with a channels-first operand: narrow group batches let a tile read
# more adjacent positions of each channel.
_MIXED_LAYOUTS = _GridConfig(320, 2, 2.0, 3, row_bytes=_LINE_BYTES // 2)


@dataclass(frozen=True)
class GroupTiling:
    vec: int
    groups_per_batch: int
    columns: int
    lanes: int
    channel_parts: int
    all_steps: int  # vectors that each thread would take if one block had all positions
    position_parts: int = 1
    stages: int = 1
    in_flight: int = 1
    blocks_per_sm: int = 2
    grid_wide: bool = False
    grid_stride: bool = False

    @property
    def threads(self) -> int:
        return ceil_div(self.columns * self.lanes, 32) * 32

    @property
    def parts(self) -> int:
        return self.channel_parts * self.position_parts

    @property
    def steps(self) -> int:
        return ceil_div(self.all_steps, self.position_parts)

    def step_bytes(self, image: Image) -> int:
        return self.threads * self.vec * image.loaded_bytes

    def group_batches(self, image: Image) -> int:
        return image.samples * ceil_div(image.groups, self.groups_per_batch)

    def static_bytes(self, image: Image) -> int:
        """Gives a bound on the shared memory that reduce.cuh and the kernel declare."""
        each = self.vec if image.channels_last else 1
        if image.channel_sums:
            numbers = each * (self.threads * image.channel_sums + 3 * self.columns)
        else:
            numbers = 3 * self.threads * each // math.gcd(each, image.group_channels)
        records = 3 * self.groups_per_batch * (2 if self.grid_wide else self.parts + 1)
        return (numbers + records + 64) * image.real_bytes


def _channels_last(
    image: Image, threads: int, row_bytes: int, backward_vec: int = _SHORT_VEC
) -> GroupTiling:
    """Tiles a channels-last image. A group batch is the fewest groups that make whole vectors and
    `row_bytes` of each position."""
    group_channels = image.group_channels
    vec = min(image.vec, backward_vec if image.channel_sums else 8)
    threads = min(threads, image.most_threads)
    # Only a batch of one group may be wider than a tile.
    while vec > 1 and math.lcm(vec, group_channels) > max(
        min(_MOST_TILE_CHANNELS, threads * vec), group_channels
    ):
        vec //= 2
    widest = min(_MOST_TILE_CHANNELS, threads * vec)
    unit = math.lcm(vec, group_channels) // group_channels
    lanes = ceil_power_of_two(image.positions)
    # With few positions, only more channels can keep a block's threads busy.
    wanted = max(row_bytes // image.itemsize, threads * vec * _FEWEST_STEPS // lanes)
    most = min(_MOST_GROUPS_PER_BATCH, widest // group_channels, image.groups) // unit
    units = min(
        ceil_power_of_two(ceil_div(wanted, unit * group_channels)), floor_power_of_two(most)
    )
    vectors = units * unit * group_channels // vec
    columns = ceil_div(vectors, ceil_div(vectors, widest // vec))
    lanes = min(threads // columns, lanes)
    return GroupTiling(
        vec,
        units * unit,
        columns,
        lanes,
        ceil_div(vectors, columns),
        ceil_div(image.positions, lanes),
    )


def _channels_first(image: Image, threads: int) -> GroupTiling:
    """Tiles a channels-first image. A channel's lanes read a whole cache line if the channel is
    that long, and small groups are batched."""
    group_channels, vectors = image.group_channels, max(image.positions // image.vec, 1)
    fewest_lanes = min(8, ceil_power_of_two(vectors))
    most_threads = threads * 3 // 2
    columns = ceil_div(
        group_channels,
        ceil_div(group_channels * fewest_lanes, max(most_threads, _MOST_COLUMN_THREADS)),
    )
    useful_lanes = ceil_power_of_two(ceil_div(vectors, _FEWEST_STEPS))
    lanes = max(min(floor_power_of_two(most_threads // columns), useful_lanes), fewest_lanes)
    groups_per_batch = 1
    if columns == group_channels:
        groups_per_batch = max(
            min(threads // (columns * lanes), image.groups, _MOST_GROUPS_PER_BATCH), 1
        )
    channel_parts = ceil_div(group_channels, columns)
    return GroupTiling(
        image.vec,
        groups_per_batch,
        columns * groups_per_batch,
        lanes,
        channel_parts,
        ceil_div(vectors, lanes),
    )


def _in_cluster(
    image: Image, device: Device, tiling: GroupTiling, most_blocks: int
) -> GroupTiling | None:
    most_parts = min(most_blocks, device.largest_cluster) // tiling.channel_parts
    batch_bytes = tiling.all_steps * tiling.step_bytes(image)
    tile_bytes = _LARGEST_CLUSTER_TILE if image.channels_last else _CLUSTER_TILE_BYTES
    # Half of a backward tile is dy, which leaves a thread too few vectors. Only a batch that just
    # fills four tiles does as well with the usual size.
    fills_four = 3 * tile_bytes < batch_bytes <= 4 * tile_bytes
    if image.channel_sums and not (image.channels_last or fills_four):
        tile_bytes = tile_bytes * 3 // 2
    wanted = ceil_power_of_two(ceil_div(batch_bytes, tile_bytes))
    parts = min(
        wanted, floor_power_of_two(min(most_parts, tiling.all_steps, image.most_position_parts))
    )
    tiling = replace(tiling, position_parts=parts)
    held = tiling.steps * tiling.step_bytes(image)
    if (
        not most_parts
        or held > min(_LARGEST_CLUSTER_TILE, device.shared_bytes // 3)
        or tiling.steps > _MOST_STAGES
    ):
        return None
    stages = ceil_power_of_two(tiling.steps)
    blocks_per_sm = (
        RESIDENT_THREADS // max(tiling.threads, _CLUSTER_THREADS)
        if image.real_bytes == 4 and not image.channel_sums
        else 2
    )
    return replace(tiling, stages=stages, in_flight=stages, blocks_per_sm=blocks_per_sm)


def _with_whole_steps(image: Image, tiling: GroupTiling) -> GroupTiling:
    """Rounds the lanes up to a power of two. Most images' sides are powers of two, so no lane is
    then idle in the last step. That is worth a quarter more threads."""
    lanes = ceil_power_of_two(tiling.lanes)
    if lanes * tiling.columns > min(_CLUSTER_THREADS * 5 // 4, image.most_threads):
        return tiling
    return replace(tiling, lanes=lanes, all_steps=ceil_div(image.positions, lanes))


def _clustered(image: Image, device: Device) -> GroupTiling | None:
    if not image.channels_last:
        usual, small = (
            _in_cluster(image, device, _channels_first(image, threads), PORTABLE_CLUSTER)
            for threads in (_CLUSTER_THREADS, _CLUSTER_THREADS // 2)
        )
        # More small blocks fit on an SM. But large groups are few, and need all their threads.
        return small if usual and small and 2 < small.parts < PORTABLE_CLUSTER else usual
    # Reading half cache lines costs less than exchanging totals among more than two blocks.
    narrow_threads = 2 * _CLUSTER_THREADS if image.channel_sums else _CLUSTER_THREADS
    narrow = _channels_last(image, narrow_threads, _LINE_BYTES // 2)
    if not image.channel_sums:
        narrow = _with_whole_steps(image, narrow)
    if in_a_pair := _in_cluster(image, device, narrow, 2):
        return in_a_pair
    wide = _channels_last(image, _CLUSTER_THREADS, _LINE_BYTES)
    whole_lines = wide.groups_per_batch == image.groups or (
        wide.groups_per_batch * image.group_channels * image.itemsize % _LINE_BYTES == 0
    )
    return _in_cluster(image, device, wide, device.largest_cluster) if whole_lines else None


def _grid_wide(image: Image, device: Device, config: _GridConfig) -> GroupTiling:
    if image.channels_last:
        vec = config.backward_vec if image.real_bytes == 4 else _SHORT_VEC
        tiling = _channels_last(image, config.threads, config.row_bytes, vec)
    else:
        tiling = _channels_first(image, config.threads)
    tiling = replace(tiling, grid_wide=True)
    most_threads = RESIDENT_THREADS * 4 // image.real_bytes
    most_blocks = max(min(config.blocks_per_sm, most_threads // tiling.threads), 1)
    for blocks_per_sm in range(most_blocks, 0, -1):
        units = (device.shared_bytes + _RESERVED_SHARED_BYTES) // blocks_per_sm // _SHARED_UNIT
        share = units * _SHARED_UNIT - _RESERVED_SHARED_BYTES
        stages = min((share - tiling.static_bytes(image)) // tiling.step_bytes(image), _MOST_STAGES)
        if stages >= 2:
            break
    stages = max(stages, 1)

    group_batches = tiling.group_batches(image)
    blocks = max(device.multiprocessors * blocks_per_sm // tiling.channel_parts, 1)
    together = max(blocks // ceil_div(tiling.all_steps, int(stages * config.overflow)), 1)
    together = ceil_div(group_batches, ceil_div(group_batches, together))
    steps = ceil_div(tiling.all_steps, min(blocks // together, image.most_position_parts))
    return replace(
        tiling,
        position_parts=ceil_div(tiling.all_steps, steps),
        stages=stages,
        in_flight=min(stages, config.in_flight),
        blocks_per_sm=blocks_per_sm,
        grid_stride=config.grid_stride and image.positions < _LONGEST_GRID_STRIDE,
    )


def _tile(image: Image, device: Device) -> GroupTiling:
    """Tiles the image in clusters if one can hold a group batch, and else over the whole grid."""
    if clustered := _clustered(image, device):
        return clustered
    backward = image.channel_sums > 0
    config = _GRID_CONFIGS[image.channels_last, backward]
    if image.mixed_layouts:
        config = _MIXED_LAYOUTS
    elif image.channels_last and not backward:
        alone = _grid_wide(image._replace(samples=1), device, config)
        if alone.steps > config.overflow * alone.stages:
            config = _STREAMING
    return _grid_wide(image, device, config)


def tile_image(image: Image, device: Device) -> GroupTiling:
    """Chooses the tiling. The constants compiled in do not depend on the number of samples."""
    # A block's table of sums grows with its threads, and must leave room for the pipeline.
    room = min(STATIC_SHARED_BYTES, device.shared_bytes // 2)
    for threads in range(_LARGEST_BLOCK * 4 // image.real_bytes, 0, -64):
        tiling = _tile(image._replace(most_threads=threads), device)
        if tiling.static_bytes(image) <= room:
            break
    return tiling
