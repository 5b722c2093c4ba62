// GroupNorm's reductions: over a tile's threads, and over a group batch's tiles (see tile.cuh).
// GRID_WIDE kernels are the slowest to compile, so their loops here are not unrolled.
#include "group_norm/tile.cuh"

// Reduces COUNT lists of LENGTH entries at once, with a few lanes of a warp on each. Entries come
// from get(list, entry), and totals go to put(list, total).
template <int COUNT, int LENGTH, class Get, class Put>
INLINE void reduce_lists(Get get, Put put) {
  constexpr int LIST_LANES =
      math::min(floor_power_of_two(math::min(LENGTH, 32)), floor_power_of_two(BLOCK / COUNT));
  const int list_lane = threadIdx.x % LIST_LANES, place = threadIdx.x % 32 / LIST_LANES;
#pragma unroll 1
  for (int first = threadIdx.x / 32 * (32 / LIST_LANES); first < COUNT;
       first += BLOCK / LIST_LANES) {
    const int list = first + place;
    decltype(get(0, 0)) total{};
    if (list < COUNT) {
      if constexpr (!GRID_WIDE) total = get(list, list_lane);
#pragma unroll(GRID_WIDE ? 1 : 8)
      for (int entry = GRID_WIDE ? 0 : LIST_LANES; entry < LENGTH; entry += LIST_LANES)
        total.merge(entry + list_lane < LENGTH ? get(list, entry + list_lane) : decltype(total){});
    }
    total = reduce_lanes<LIST_LANES, GRID_WIDE>(total);
    if (list < COUNT && list_lane == 0) put(list, total);
  }
}

// The alignment lets a thread write its entries with wide stores, which have fewer bank conflicts.
template <class T, int N>
struct alignas(16) ThreadTable {
  T of[BLOCK * N];
};

// Each thread has N values, one for each of its channels or runs of channels. This reduces them
// over the tile's positions and over every SPAN adjacent values, and calls put(span, total).
template <int SPAN, class T, int N, class Put>
INLINE void reduce_tile(const T (&values)[N], Put put) {
  if constexpr (!CHANNELS_LAST && SPAN == 1 && LANES <= 32) {  // A channel lies within a warp.
    const T total = reduce_lanes<LANES>(values[0]);
    if (threadIdx.x % LANES == 0 && threadIdx.x < COLUMNS * LANES) put(threadIdx.x / LANES, total);
  } else {
    auto& table = block_shared<ThreadTable<T, N>>().of;
#pragma unroll
    for (int i = 0; i < N; ++i) table[threadIdx.x * N + i] = values[i];
    sync_block();
    const auto get = [&](u32 span, u32 entry) {
      if constexpr (!CHANNELS_LAST) return table[span * SPAN * LANES + entry];
      return table[span * SPAN + entry + entry / SPAN * (COLUMNS * N - SPAN)];
    };
    reduce_lists<COLUMNS * N / SPAN, SPAN * LANES>(get, put);
  }
}

// A reduction state in global memory, which other blocks poll. That memory starts as zeros, and
// each number is stored with its bits inverted, so that even 0.0 is not zero. A word has thus
// arrived once it is not zero, and no flag or fence is needed.
template <class T>
struct Posted {
  static constexpr int COUNT = sizeof(T) / sizeof(real);
  using Bits = decltype(bits_of(real()));
  Bits bits[COUNT];

  static INLINE void post(char* address, const T& value) {
    real numbers[COUNT];
    memcpy(numbers, &value, sizeof(T));
#pragma unroll
    for (int i = 0; i < COUNT; ++i)  // The one NaN that would invert to zero becomes another.
      store_relaxed(address + i * sizeof(real), math::max(Bits(~bits_of(numbers[i])), Bits(1)));
  }

  INLINE bool poll(const char* address) {
    bool complete = true;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      load_relaxed(bits[i], address + i * sizeof(real));
      complete &= bits[i] != 0;
    }
    return complete;
  }

  INLINE T value() const {
    Bits upright[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) upright[i] = ~bits[i];
    return bit_cast<T>(upright);
  }
};

// Gives every block of a group batch the total of each of its groups.
//
// In a cluster, each block sends its parts to all the others. A GRID_WIDE launch is cooperative, so
// all blocks run at once and may wait for each other. Each posts its parts in global memory, one
// warp merges a group's parts in order and posts the total, and every block polls for that.
template <class T>
class GroupReduction {
  struct Shared {
    u64 mbarrier;
    T parts[CLUSTER][GROUPS_PER_BATCH], totals[GROUPS_PER_BATCH];
  };
  const Arguments& args;
  const Tile& tile;
  char* records;  // of this group batch

  // The record after a group's last part holds its total.
  INLINE char* record(u32 group, u32 part) const {
    return records + (group * (u32(args.parts) + 1) + part) * u32(sizeof(T));
  }

  INLINE T merge_posted(int group) const {
    constexpr int POLLS = 2;
    const u32 parts = u32(args.parts);
    T total{};
#pragma unroll 1
    for (u32 first = threadIdx.x % 32; first < parts; first += 32 * POLLS) {
      Posted<T> posted[POLLS];
#pragma unroll 1
      for (bool complete = false; !complete;) {
        complete = true;
#pragma unroll
        for (int i = 0; i < POLLS; ++i)
          complete &= posted[i].poll(record(group, math::min(first + 32 * i, parts - 1)));
      }
#pragma unroll
      for (int i = 0; i < POLLS; ++i)
        if (first + 32 * i < parts) total.merge(posted[i].value());
    }
    return reduce_lanes<32, true>(total);
  }

 public:
  INLINE GroupReduction(const Arguments& args, const Tile& tile) : args(args), tile(tile) {
    records = EXCHANGE(args).start +
              u64(tile.group_batch) * (args.parts + 1) * GROUPS_PER_BATCH * sizeof(T);
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x == 0) mbarrier_init(block_shared<Shared>().mbarrier);
      cluster_arrive();
    }
  }

  // All of the block's threads must call this before any of them calls contribute().
  INLINE void wait_for_cluster() const {
    if constexpr (CLUSTER > 1) cluster_wait();
  }

  INLINE void contribute(int group, const T& part) const {
    Shared& shared = block_shared<Shared>();
    if constexpr (GRID_WIDE) {
      Posted<T>::post(record(group, tile.part), part);
    } else if constexpr (CLUSTER > 1) {
#pragma unroll
      for (int rank = 0; rank < CLUSTER; ++rank)
        send_record(shared.mbarrier, rank, shared.parts[tile.part][group], part);
    } else {
      shared.totals[group] = part;
    }
  }

  // Waits for the groups' totals, and gives them in shared memory. Every thread must call it.
  INLINE const T* totals() const {
    Shared& shared = block_shared<Shared>();
    if constexpr (GRID_WIDE) {
      const u32 parts = u32(args.parts);
#pragma unroll 1
      for (u32 group = tile.part + threadIdx.x / 32 * parts; group < GROUPS_PER_BATCH;
           group += BLOCK / 32 * parts) {
        const T total = merge_posted(group);
        if (threadIdx.x % 32 == 0) Posted<T>::post(record(group, parts), total);
      }
      if (threadIdx.x < GROUPS_PER_BATCH) {
        Posted<T> total;
#pragma unroll 1
        while (!total.poll(record(threadIdx.x, parts))) {
        }
        shared.totals[threadIdx.x] = total.value();
      }
    } else if constexpr (CLUSTER > 1) {
      if (threadIdx.x == 0) mbarrier_expect_tx(shared.mbarrier, sizeof(shared.parts));
      mbarrier_wait(shared.mbarrier, 0);
      reduce_lists<GROUPS_PER_BATCH, CLUSTER>(
          [&](int group, int part) { return shared.parts[part][group]; },
          [&](int group, const T& total) { shared.totals[group] = total; });
    }
    sync_block();
    return shared.totals;
  }
};

// The channels of one group that lie in a tile.
constexpr int TILE_GROUP_CHANNELS = math::min(GROUP_CHANNELS, TILE_CHANNELS);
