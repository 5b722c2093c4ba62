// How GroupNorm's blocks share an image, in either layout.
//
// A slab is SLAB_GROUPS whole groups of one sample, and is cut into `parts` tiles, one a block.
// A block's threads form COLUMNS along the channels by LANES along the positions. A thread keeps
// its channels: VEC of them if CHANNELS_LAST, else one, with VEC positions to a pack.
//
// A kernel sums over the slab, then applies the result. Where a cluster holds the slab, each block
// does both, and reads its tile once into shared memory. Otherwise (SPLIT) one block sums a tile
// and another applies to it, `lag` tiles later in the grid, so that the second read finds it in L2.
#include "reduce.cuh"

struct Arguments : Layout {
  i64 positions, tiles, parts, lag;
  i64 rounds, steps;  // a tile passes through shared memory in rounds of `steps` packs a thread
  Number inverse_count, eps;
};

constexpr int THREAD_CHANNELS = CHANNELS_LAST ? VEC : 1;
constexpr int TILE_CHANNELS = COLUMNS * THREAD_CHANNELS;
constexpr int SLAB_CHANNELS = SLAB_GROUPS * GROUP_CHANNELS;
constexpr int CHANNEL_PARTS = (SLAB_CHANNELS + TILE_CHANNELS - 1) / TILE_CHANNELS;
constexpr int SLABS_PER_SAMPLE = (CHANNELS + SLAB_CHANNELS - 1) / SLAB_CHANNELS;
// A run is the most adjacent channels of a thread that always belong to one group.
constexpr int RUN = lesser(THREAD_CHANNELS, GROUP_CHANNELS & -GROUP_CHANNELS);
constexpr int RUNS = THREAD_CHANNELS / RUN;

// Which of the thread's channels element i of a pack belongs to.
__device__ constexpr int channel_of(int i) { return CHANNELS_LAST ? i : 0; }

__device__ constexpr int thread_at(int column, int lane) {
  return CHANNELS_LAST ? lane * COLUMNS + column : column * LANES + lane;
}

class Tile {
  const Arguments& args;
  i64 head = 0;  // positions before the channel's first aligned pack
  i64 packs;     // in a channel
  i64 first_position;
  int my_packs;

  static constexpr int PACK_POSITIONS = CHANNELS_LAST ? 1 : VEC;
  static constexpr int X_BYTES = VEC * X::Element::BYTES;

  template <class Array>
  static INLINE char* address(const Array& array, i64 position) {
    return array.start + position * (CHANNELS_LAST ? array.step : Array::Element::BYTES);
  }

  // Where a thread keeps pack `step` of an array, `skipped` bytes of earlier arrays to a pack.
  template <class Array>
  INLINE char* stashed(int skipped, int step) const {
    return dynamic_shared() + skipped * BLOCK * int(args.steps) +
           (step * BLOCK + threadIdx.x) * VEC * Array::Element::BYTES;
  }

  // Calls visit(step, position) for the thread's packs. Applying goes backwards through the
  // rounds, to start with what summing left in L2.
  template <class Visit>
  INLINE void each_pack(int round, Visit visit) const {
    if constexpr (SPLIT) round = sums ? round : int(args.rounds) - 1 - round;
    const int skipped = round * int(args.steps);
    const int steps = SPLIT ? lesser(int(args.steps), my_packs - skipped) : my_packs;
    i64 position = first_position + i64(skipped) * LANES * PACK_POSITIONS;
#pragma unroll UNROLL
    for (int step = 0; step < steps; ++step, position += LANES * PACK_POSITIONS) visit(step, position);
  }

  template <class Array>
  INLINE void stash(const Array& array, int skipped, int step, i64 position) const {
    constexpr int BYTES = Array::PRESENT ? VEC * Array::Element::BYTES : 0, PIECE = lesser(BYTES, 16);
    if constexpr (Array::PRESENT) {
#pragma unroll
      for (int byte = 0; byte < BYTES; byte += PIECE)
        start_copy<PIECE>(stashed<Array>(skipped, step) + byte, address(array, position) + byte, HINTS && SPLIT && applies);
    }
  }

  template <class Array>
  INLINE auto unstash(int skipped, int step) const {
    Pack<typename Array::Element, VEC> pack{};
    if constexpr (Array::PRESENT && pack.BYTES < 4)
      pack.words[0] = *reinterpret_cast<const u16*>(stashed<Array>(skipped, step));
    else if constexpr (Array::PRESENT)
      pack = *reinterpret_cast<const decltype(pack)*>(stashed<Array>(skipped, step));
    return pack;
  }

  INLINE u32 claim() {
    if constexpr (!SPLIT) return blockIdx.x;
    // `lag` summing blocks, then applying and summing in turn, then the last applying ones.
    const u32 lag = u32(args.lag), mixed = u32(args.tiles) - lag, later = blockIdx.x - lag;
    sums = blockIdx.x < lag || (later < 2 * mixed && later % 2);
    applies = !sums;
    if (blockIdx.x < lag) return blockIdx.x;
    return later >= 2 * mixed ? later - mixed : later / 2 + (sums ? lag : 0);
  }

 public:
  bool sums = true, applies = true;
  u32 slab, part, position_part;
  u32 column, lane;
  u32 first_in_slab, first_channel;  // of the tile
  bool active;

  INLINE Tile(const Arguments& args) : args(args) {
    const u32 tile = claim(), parts = SPLIT ? u32(args.parts) : CLUSTER;
    slab = tile / parts, part = tile % parts, position_part = part / CHANNEL_PARTS;
    column = CHANNELS_LAST ? threadIdx.x % COLUMNS : threadIdx.x / LANES;
    lane = CHANNELS_LAST ? threadIdx.x / COLUMNS : threadIdx.x % LANES;
    first_in_slab = part % CHANNEL_PARTS * TILE_CHANNELS;
    first_channel = slab % SLABS_PER_SAMPLE * SLAB_CHANNELS + first_in_slab;
    active = threadIdx.x < COLUMNS * LANES && has(column * THREAD_CHANNELS);
    if constexpr (RAGGED)
      head = lesser(args.positions, i64(-(u64(mine<X>().start) / X::Element::BYTES) % VEC));
    packs = u64(args.positions - head) / PACK_POSITIONS;
    const u32 tile_packs = u32(SPLIT ? args.rounds : 1) * u32(args.steps) * LANES;
    const i64 first_pack = u64(position_part) * tile_packs;
    const u32 held = u32(greater(i64(0), lesser(i64(tile_packs), packs - first_pack)));
    my_packs = active ? (held + LANES - 1 - lane) / LANES : 0;
    first_position = head + (first_pack + lane) * PACK_POSITIONS;
  }

  // Channels are counted from the tile's first, and groups from the slab's.
  INLINE bool has(u32 channel) const {
    return first_in_slab + channel < SLAB_CHANNELS && first_channel + channel < CHANNELS;
  }
  INLINE int group_of_run(int run) const {
    return SLAB_GROUPS == 1 || !active ? 0 : (column * THREAD_CHANNELS + run * RUN) / GROUP_CHANNELS;
  }

  // An array at this sample, and at an index along its channel or group axis.
  template <class Array>
  INLINE Array in_sample(i64 along) const {
    const Index<RANK - 1> sample(slab / SLABS_PER_SAMPLE, args.extents);
    Index<RANK> index(0, args.extents);
#pragma unroll
    for (int axis = 0; axis < RANK - 1; ++axis) index.along[axis] = sample.along[axis];
    index.along[RANK - 1] = along;
    return Array(args, index);
  }
  template <class Array>
  INLINE Array at_channel(int channel) const { return in_sample<Array>(first_channel + channel); }
  template <class Array>
  INLINE Array at_group(int group) const {
    return in_sample<Array>(slab % SLABS_PER_SAMPLE * SLAB_GROUPS + group);
  }
  template <class Array>
  INLINE Array mine() const { return at_channel<Array>(column * THREAD_CHANNELS); }

  // A parameter's values at the thread's channels.
  template <class Array>
  INLINE void load_parameter(real* values, real absent) const {
    Pack<typename Array::Element, THREAD_CHANNELS> pack{};
    if (active) pack = in_sample<Array>(0).template load<THREAD_CHANNELS>(first_channel + column * THREAD_CHANNELS);
#pragma unroll
    for (int i = 0; i < THREAD_CHANNELS; ++i) values[i] = Array::PRESENT ? pack[i] : absent;
  }

  INLINE void prefetch() const {
    const X x = mine<X>();
    const DY dy = mine<DY>();
    if (PREFETCH && sums && threadIdx.x % PREFETCH == 0)
      each_pack(0, [&](int, i64 position) {
        prefetch_to_l2(address(x, position));
        if constexpr (DY::PRESENT) prefetch_to_l2(address(dy, position));
      });
  }

  INLINE void start_round(int round) const {
    const X x = mine<X>();
    const DY dy = mine<DY>();
    each_pack(round, [&](int step, i64 position) {
      stash(x, 0, step, position);
      stash(dy, X_BYTES, step, position);
    });
  }

  // Calls visit(x, dy, position) with packs of all the thread's elements. Round 0 is under way.
  template <class Visit>
  INLINE void sweep(Visit visit) const {
    for (int round = 0; round < (SPLIT ? int(args.rounds) : 1); ++round) {
      if (round > 0) start_round(round);
      finish_copies();
      each_pack(round, [&](int step, i64 position) {
        visit(unstash<X>(0, step), unstash<DY>(X_BYTES, step), position);
      });
    }
    if constexpr (RAGGED) {
      // The elements before the first aligned pack and after the last go one at a time.
      const int loose = active && position_part == 0 ? int(args.positions - packs * VEC) : 0;
      for (int i = lane; i < loose; i += LANES) {
        const i64 position = i < head ? i : i + packs * VEC;
        visit(mine<X>().load<1>(position), mine<DY>().load<1>(position), position);
      }
    }
  }

  template <int N, class Array>
  static INLINE void store(const Array& array, i64 position, const real* values) {
    using Values = Pack<typename Array::Element, N>;
    if constexpr (Array::PRESENT)
      Values::rounded(values).template store<lesser(Values::BYTES, 16), SPLIT && HINTS>(address(array, position));
  }
};
