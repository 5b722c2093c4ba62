// How GroupNorm's blocks share an image, in either layout. README.md has a picture.
//
// A group batch is GROUPS_PER_BATCH whole groups of one sample. It is cut into `parts` tiles, one
// for each block. A block's threads form COLUMNS along the channels by LANES along the positions. A
// thread stays on the same channels: VEC of them if CHANNELS_LAST, or else one, in which case a
// vector holds VEC positions.
//
// A kernel loops over its tile twice. The first sweep sums it (SUMS). The second, once the group
// batch's totals are known, computes the results (APPLIES). Vectors stay in shared memory in
// between, so a tile that fits there is read once. A longer tile's second sweep runs backwards,
// starting with what shared memory and L2 still hold.
//
// A group batch's blocks form one CLUSTER, or else the launch is cooperative (GRID_WIDE), and each
// block takes several tiles in turn. Channels are RAGGED if they do not split into aligned vectors.
#include "group_norm/pipeline.cuh"
#include "include/reduce.cuh"

struct Arguments : Layout {
  i64 positions, tiles, parts, blocks;
  i64 steps;  // vectors that each thread takes from a tile
  Number inverse_count, eps;
};

constexpr int THREAD_CHANNELS = CHANNELS_LAST ? VEC : 1;
constexpr int TILE_CHANNELS = COLUMNS * THREAD_CHANNELS;
constexpr int CHANNELS_PER_BATCH = GROUPS_PER_BATCH * GROUP_CHANNELS;
constexpr int CHANNEL_PARTS = (CHANNELS_PER_BATCH + TILE_CHANNELS - 1) / TILE_CHANNELS;
constexpr int BATCHES_PER_SAMPLE = (CHANNELS + CHANNELS_PER_BATCH - 1) / CHANNELS_PER_BATCH;
// A thread's channels form RUNS runs of RUN. A run never crosses a group's boundary.
constexpr int RUN = math::min(THREAD_CHANNELS, GROUP_CHANNELS & -GROUP_CHANNELS);
constexpr int RUNS = THREAD_CHANNELS / RUN;

// Which of the thread's channels element i of a vector belongs to.
INLINE constexpr int channel_of(int i) { return CHANNELS_LAST ? i : 0; }

class Tile {
  static constexpr int VECTOR_POSITIONS = CHANNELS_LAST ? 1 : VEC;
  static constexpr bool GATHERS = !(X::DENSE && DY::DENSE);
  // This many steps are prefetched into L2. More would delay the loads that the block waits for.
  static constexpr int PREFETCHED = !(GRID_WIDE && CHANNELS_LAST) ? 4 : DY::PRESENT ? 2 : 3;

  const Arguments& args;
  char* const buffer = dynamic_shared();
  Index<RANK - 1> sample;
  i64 head = 0;  // positions before the channel's first aligned vector
  i64 vectors;   // in a channel
  i64 first_position;
  int steps;
  Cursor<X> first_x;
  Cursor<DY> first_dy;

  // Gives the distance between a thread's steps, in vectors. GRID_STRIDE tiles are interleaved
  // along the positions, as in a grid-stride loop, so that the grid reads neighbouring memory.
  INLINE u32 stride() const {
    return GRID_STRIDE ? u32(args.parts) / CHANNEL_PARTS * LANES : LANES;
  }

  template <class Array>
  INLINE Cursor<Array> cursor_at(i64 position) const {
    const Array array = mine<Array>();
    const i64 gap = i64(stride()) * VECTOR_POSITIONS;
    if constexpr (Array::DENSE) {
      const i64 position_bytes = CHANNELS_LAST ? array.step : Array::Element::BYTES;
      return {array.start + position * position_bytes, gap * position_bytes};
    } else {
      return {array, in_sample<Array>(1).start - in_sample<Array>(0).start, position, gap};
    }
  }

 public:
  u32 group_batch, part, position_part;
  u32 column, lane;
  u32 first_in_batch, first_channel;  // of the tile
  bool active;

  INLINE Tile(const Arguments& args, u32 number) : args(args) {
    const u32 parts = GRID_WIDE ? u32(args.parts) : CLUSTER;
    group_batch = number / parts, part = number % parts, position_part = part / CHANNEL_PARTS;
    sample = {group_batch / BATCHES_PER_SAMPLE, args.extents};
    column = CHANNELS_LAST ? threadIdx.x % COLUMNS : threadIdx.x / LANES;
    lane = CHANNELS_LAST ? threadIdx.x / COLUMNS : threadIdx.x % LANES;
    first_in_batch = part % CHANNEL_PARTS * TILE_CHANNELS;
    first_channel = group_batch % BATCHES_PER_SAMPLE * CHANNELS_PER_BATCH + first_in_batch;
    active = threadIdx.x < COLUMNS * LANES && has(column * THREAD_CHANNELS);

    if constexpr (RAGGED)
      head = math::min(args.positions, i64(-(u64(mine<X>().start) / X::Element::BYTES) % VEC));
    vectors = u64(args.positions - head) / VECTOR_POSITIONS;
    const u32 tile_vectors = u32(args.steps) * stride();
    const i64 first_vector = u64(position_part) * (GRID_STRIDE ? LANES : tile_vectors);
    const u32 own_vectors =
        u32(math::max(i64(0), math::min(i64(tile_vectors), vectors - first_vector)));
    steps = active ? (own_vectors + stride() - 1 - lane) / stride() : 0;
    first_position = head + (first_vector + lane) * VECTOR_POSITIONS;
    first_x = cursor_at<X>(first_position), first_dy = cursor_at<DY>(first_position);
  }

  // Channels are counted from the tile's first, and groups from the group batch's first.
  INLINE bool has(u32 channel) const {
    return first_in_batch + channel < CHANNELS_PER_BATCH && first_channel + channel < CHANNELS;
  }
  INLINE int group_of_run(int run) const {
    return GROUPS_PER_BATCH == 1 || !active
               ? 0
               : (column * THREAD_CHANNELS + run * RUN) / GROUP_CHANNELS;
  }

  // These give an array's row for this tile's sample, at one channel or group.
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
    return in_sample<Array>(group_batch % BATCHES_PER_SAMPLE * GROUPS_PER_BATCH + group);
  }
  template <class Array>
  INLINE Array mine() const {
    return at_channel<Array>(column * THREAD_CHANNELS);
  }

  // Loads a parameter at the thread's channels, or gives `absent` if the call has none.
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

  // The pipeline's prologue: starts the first copies of the kernel's first sweep.
  INLINE void start() const {
    constexpr int DIRECTION = SUMS ? 1 : -1;
    const int first = SUMS ? 0 : steps - 1;
    auto x = first_x.from<DIRECTION>(first);
    auto dy = first_dy.from<DIRECTION>(first);
    PipelineState<DIRECTION> state(buffer, first);
#pragma unroll(GATHERS ? 1 : 8)
    for (int i = 0; i < (SUMS ? IN_FLIGHT : STAGES); ++i, state.advance())
      state.request(x, dy, i < steps);
  }

  // Calls visit(x, dy, cursor) for each of the thread's vectors. The cursor stores to Result.
  template <bool APPLYING, class Result, class Visit>
  INLINE void sweep(Visit visit) const {
    constexpr bool WAITS = GRID_WIDE || !APPLYING;
    constexpr int AHEAD = APPLYING ? STAGES : IN_FLIGHT, DIRECTION = APPLYING && GRID_WIDE ? -1 : 1;
    const int first = DIRECTION > 0 ? 0 : steps - 1;
    auto next_x = first_x.from<DIRECTION>(first + DIRECTION * AHEAD);
    auto next_dy = first_dy.from<DIRECTION>(first + DIRECTION * AHEAD);
    auto result = cursor_at<Result>(first_position).template from<DIRECTION>(first);
    PipelineState<DIRECTION> state(buffer, first), next_state(buffer, first + AHEAD % STAGES);
    const auto take_step = [&] {
      if constexpr (WAITS) cp_async_wait<AHEAD - 1>();
      visit(state.x(), state.dy(), result);
      state.advance(), result.advance();
    };
    int left = steps;
    if constexpr (WAITS && (GRID_WIDE || AHEAD < STAGES)) {
#pragma unroll 1
      for (; left > AHEAD; --left, next_state.advance())
        take_step(), next_state.request(next_x, next_dy, true);
    }
    // The last steps request nothing, and a loop of their own saves a fifth of their instructions.
#pragma unroll 1
    for (; left > 0; --left) {
      take_step();
      if constexpr (WAITS) cp_async_commit();
    }
    if constexpr (RAGGED) {
      // The unaligned head and tail of a RAGGED channel go one element at a time.
      const int unaligned = active && position_part == 0 ? int(args.positions - vectors * VEC) : 0;
#pragma unroll 1
      for (int i = lane; i < unaligned; i += LANES) {
        const i64 position = i < head ? i : i + vectors * VEC;
        visit(mine<X>().load<1>(position), mine<DY>().load<1>(position),
              cursor_at<Result>(position));
      }
    }
  }
};

// Calls run(tile) for each of the block's tiles, after starting that tile's first copies.
template <class Run>
INLINE void each_tile(const Arguments& args, Run run) {
  u32 number = blockIdx.x;
  // This jump is never taken. It gives the loop a second entry, so that LLVM skips its loop passes
  // and compiles in a tenth less time.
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

// While a block waits for its totals, L2 can fetch the start of its next tile. Channels-last
// kernels have no registers to spare for that.
INLINE void prefetch_next(const Arguments& args, const Tile& tile) {
  const i64 next = tile.group_batch * args.parts + tile.part + args.blocks;
  if (GRID_WIDE && !CHANNELS_LAST && next < args.tiles) Tile(args, u32(next)).prefetch();
}
