// How GroupNorm's blocks share an image, in either layout.
//
// A slab is SLAB_GROUPS whole groups of one sample, and is cut into `parts` tiles, one a block.
// A block's threads form COLUMNS along the channels by LANES along the positions. A thread keeps
// its channels: VEC of them if CHANNELS_LAST, else one, with VEC positions to a vec.
//
// A kernel sums over its tile, learns the slab's total, and applies it to the tile. The packs pass
// through a ring in shared memory, DEPTH to a thread. Applying walks backwards, so a tile that fits
// in the ring is read once, and a longer one is read again from the end that L2 still holds.
#include "group_norm/pipeline.cuh"
#include "include/reduce.cuh"

struct Arguments : Layout {
  i64 positions, tiles, parts, blocks;
  i64 steps;  // packs that each thread takes from a tile
  Number inverse_count, eps;
};

constexpr int THREAD_CHANNELS = CHANNELS_LAST ? VEC : 1;
constexpr int TILE_CHANNELS = COLUMNS * THREAD_CHANNELS;
constexpr int SLAB_CHANNELS = SLAB_GROUPS * GROUP_CHANNELS;
constexpr int CHANNEL_PARTS = (SLAB_CHANNELS + TILE_CHANNELS - 1) / TILE_CHANNELS;
constexpr int SLABS_PER_SAMPLE = (CHANNELS + SLAB_CHANNELS - 1) / SLAB_CHANNELS;
// A run is the most adjacent channels of a thread that always belong to one group.
constexpr int RUN = math::min(THREAD_CHANNELS, GROUP_CHANNELS & -GROUP_CHANNELS);
constexpr int RUNS = THREAD_CHANNELS / RUN;

// Which of the thread's channels element i of a vec belongs to.
INLINE constexpr int channel_of(int i) { return CHANNELS_LAST ? i : 0; }

INLINE constexpr int thread_at(int column, int lane) {
  return CHANNELS_LAST ? lane * COLUMNS + column : column * LANES + lane;
}

class Tile {
  static constexpr int PACK_POSITIONS = CHANNELS_LAST ? 1 : VEC;
  static constexpr bool GATHERS = !(X::DENSE && DY::DENSE);
  // More would delay the loads that are waited for.
  static constexpr int PREFETCHED = !(GRID_WIDE && CHANNELS_LAST) ? 4 : DY::PRESENT ? 2 : 3;

  const Arguments& args;
  char* const ring = dynamic_shared();
  Index<RANK - 1> sample;
  i64 head = 0;  // positions before the channel's first aligned vec
  i64 packs;     // in a channel
  i64 first_position;
  int steps;
  Cursor<X> first_x;
  Cursor<DY> first_dy;

  // Packs from one of a thread's steps to the next. INTERLEAVED tiles take turns along the
  // positions, so that the whole grid moves through memory as one front.
  INLINE u32 stride() const {
    return INTERLEAVED ? u32(args.parts) / CHANNEL_PARTS * LANES : LANES;
  }

  template <class Array>
  INLINE Cursor<Array> cursor_at(i64 position) const {
    const Array array = mine<Array>();
    const i64 gap = i64(stride()) * PACK_POSITIONS;
    if constexpr (Array::DENSE) {
      const i64 position_bytes = CHANNELS_LAST ? array.step : Array::Element::BYTES;
      return {array.start + position * position_bytes, gap * position_bytes};
    } else {
      return {array, in_sample<Array>(1).start - in_sample<Array>(0).start, position, gap};
    }
  }

 public:
  u32 slab, part, position_part;
  u32 column, lane;
  u32 first_in_slab, first_channel;  // of the tile
  bool active;

  INLINE Tile(const Arguments& args, u32 number) : args(args) {
    const u32 parts = GRID_WIDE ? u32(args.parts) : CLUSTER;
    slab = number / parts, part = number % parts, position_part = part / CHANNEL_PARTS;
    sample = {slab / SLABS_PER_SAMPLE, args.extents};
    column = CHANNELS_LAST ? threadIdx.x % COLUMNS : threadIdx.x / LANES;
    lane = CHANNELS_LAST ? threadIdx.x / COLUMNS : threadIdx.x % LANES;
    first_in_slab = part % CHANNEL_PARTS * TILE_CHANNELS;
    first_channel = slab % SLABS_PER_SAMPLE * SLAB_CHANNELS + first_in_slab;
    active = threadIdx.x < COLUMNS * LANES && has(column * THREAD_CHANNELS);

    if constexpr (RAGGED)
      head = math::min(args.positions, i64(-(u64(mine<X>().start) / X::Element::BYTES) % VEC));
    packs = u64(args.positions - head) / PACK_POSITIONS;
    const u32 tile_packs = u32(args.steps) * stride();
    const i64 first_pack = u64(position_part) * (INTERLEAVED ? LANES : tile_packs);
    const u32 held = u32(math::max(i64(0), math::min(i64(tile_packs), packs - first_pack)));
    steps = active ? (held + stride() - 1 - lane) / stride() : 0;
    first_position = head + (first_pack + lane) * PACK_POSITIONS;
    first_x = cursor_at<X>(first_position), first_dy = cursor_at<DY>(first_position);
  }

  // Channels are counted from the tile's first, and groups from the slab's.
  INLINE bool has(u32 channel) const {
    return first_in_slab + channel < SLAB_CHANNELS && first_channel + channel < CHANNELS;
  }
  INLINE int group_of_run(int run) const {
    return SLAB_GROUPS == 1 || !active ? 0
                                       : (column * THREAD_CHANNELS + run * RUN) / GROUP_CHANNELS;
  }

  // An array at this sample, and at an index along its channel or group axis.
  template <class Array>
  INLINE Array in_sample(i64 along) const {
    Index<RANK> index;
    memcpy(index.along, sample.along, sizeof(sample));
    index.along[RANK - 1] = along;
    return Array(args, index);
  }
  template <class Array>
  INLINE Array at_channel(int channel) const {
    return in_sample<Array>(first_channel + channel);
  }
  template <class Array>
  INLINE Array at_group(int group) const {
    return in_sample<Array>(slab % SLABS_PER_SAMPLE * SLAB_GROUPS + group);
  }
  template <class Array>
  INLINE Array mine() const {
    return at_channel<Array>(column * THREAD_CHANNELS);
  }

  // A parameter's values at the thread's channels.
  template <class Array>
  INLINE void load_parameter(real* values, real absent) const {
    AlignedVector<typename Array::Element, THREAD_CHANNELS> vec{};
    if (active)
      vec = in_sample<Array>(0).template load<THREAD_CHANNELS>(first_channel +
                                                               column * THREAD_CHANNELS);
#pragma unroll
    for (int i = 0; i < THREAD_CHANNELS; ++i) values[i] = Array::PRESENT ? vec[i] : absent;
  }

  INLINE void prefetch() const {
    auto x = first_x;
    auto dy = first_dy;
#pragma unroll 1
    for (int step = 0; step < math::min(steps, PREFETCHED); ++step, x.advance(), dy.advance())
      x.prefetch(), dy.prefetch();
  }

  // Fills the ring for the kernel's first sweep.
  INLINE void start() const {
    constexpr int WAY = SUMS ? 1 : -1;
    const int first = SUMS ? 0 : steps - 1;
    auto x = first_x.from<WAY>(first);
    auto dy = first_dy.from<WAY>(first);
    RingPlace<WAY> place(ring, first);
#pragma unroll(GATHERS ? 1 : 8)
    for (int i = 0; i < (SUMS ? IN_FLIGHT : DEPTH); ++i, place.advance())
      place.request(x, dy, i < steps);
  }

  // Calls visit(x, dy, cursor in Result) with packs of all the thread's elements.
  template <bool APPLYING, class Result, class Visit>
  INLINE void sweep(Visit visit) const {
    constexpr bool WAITS = GRID_WIDE || !APPLYING;
    constexpr int AHEAD = APPLYING ? DEPTH : IN_FLIGHT, WAY = APPLYING && GRID_WIDE ? -1 : 1;
    const int first = WAY > 0 ? 0 : steps - 1;
    auto next_x = first_x.from<WAY>(first + WAY * AHEAD);
    auto next_dy = first_dy.from<WAY>(first + WAY * AHEAD);
    auto result = cursor_at<Result>(first_position).template from<WAY>(first);
    RingPlace<WAY> place(ring, first), next_place(ring, first + AHEAD % DEPTH);
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      if constexpr (WAITS) cp_async_wait<AHEAD - 1>();
      visit(place.x(), place.dy(), result);
      if constexpr (WAITS)
        next_place.request(next_x, next_dy, (GRID_WIDE || AHEAD < DEPTH) && left > AHEAD);
      place.advance(), next_place.advance(), result.advance();
    }
    if constexpr (RAGGED) {
      // The elements before the first aligned vec and after the last go one at a time.
      const int loose = active && position_part == 0 ? int(args.positions - packs * VEC) : 0;
#pragma unroll 1
      for (int i = lane; i < loose; i += LANES) {
        const i64 position = i < head ? i : i + packs * VEC;
        visit(mine<X>().load<1>(position), mine<DY>().load<1>(position),
              cursor_at<Result>(position));
      }
    }
  }
};

// Calls run(tile) for each of the block's tiles, once their first packs are on their way.
template <class Run>
INLINE void each_tile(const Arguments& args, Run run) {
  u32 number = blockIdx.x;
  // Never taken. With two ways in, LLVM leaves the loop alone and compiles a tenth sooner.
  if (GRID_WIDE && args.tiles == 0) goto between_tiles;
  for (;;) {
    {
      const Tile tile(args, number);
      if (number < math::min(u32(FIRST_WAVE), u32(args.blocks))) tile.prefetch();
      pdl_wait();
      pdl_trigger();
      tile.start();
      run(tile);
    }
    number += u32(args.blocks);
    if (!GRID_WIDE || number >= args.tiles) return;
  between_tiles:
    sync_block();
  }
}

// While a block waits for its slab's total, L2 can fetch the start of its next tile.
// Channels-last kernels have no registers to spare for that.
INLINE void prefetch_next(const Arguments& args, const Tile& tile) {
  const i64 next = tile.slab * args.parts + tile.part + args.blocks;
  if (GRID_WIDE && !CHANNELS_LAST && next < args.tiles) Tile(args, u32(next)).prefetch();
}
