// GroupNorm's reductions: over a tile's threads, and over a slab's tiles.
// GRID_WIDE kernels are the slowest to compile, so they keep their loops here rolled.
#include "group_norm/tile.cuh"

// Reduces COUNT lists of LENGTH entries at once, a few lanes to each, and calls put(list, total).
template <int COUNT, int LENGTH, class Get, class Put>
INLINE void reduce_lists(Get get, Put put) {
  constexpr int TEAM =
      math::min(floor_power_of_two(math::min(LENGTH, 32)), floor_power_of_two(BLOCK / COUNT));
  const int member = threadIdx.x % TEAM, place = threadIdx.x % 32 / TEAM;
#pragma unroll 1
  for (int first = threadIdx.x / 32 * (32 / TEAM); first < COUNT; first += BLOCK / TEAM) {
    const int list = first + place;
    decltype(get(0, 0)) total{};
    if (list < COUNT) {
      if constexpr (!GRID_WIDE) total = get(list, member);
#pragma unroll(GRID_WIDE ? 1 : 8)
      for (int entry = GRID_WIDE ? 0 : TEAM; entry < LENGTH; entry += TEAM)
        total.merge(entry + member < LENGTH ? get(list, entry + member) : decltype(total){});
    }
    total = reduce_lanes<TEAM, GRID_WIDE>(total);
    if (list < COUNT && member == 0) put(list, total);
  }
}

template <class T, int N>
struct ThreadTable {
  T of[N][BLOCK + 1];
};

// Each thread has N values, for N adjacent places along the tile's channels. Reduces them over the
// lanes and over each SPAN adjacent places, and calls put(span, total).
template <int SPAN, class T, int N, class Put>
INLINE void reduce_tile(const T (&values)[N], Put put) {
  auto& table = block_shared<ThreadTable<T, N>>().of;
#pragma unroll
  for (int i = 0; i < N; ++i) table[i][threadIdx.x] = values[i];
  sync_block();
  const auto get = [&](u32 span, u32 entry) {
    const u32 place = span * SPAN + entry / LANES;
    return table[place % N][thread_at(place / N, entry % LANES)];
  };
  reduce_lists<COLUMNS * N / SPAN, SPAN * LANES>(get, put);
}

// A record in global memory that other blocks poll. It starts as zeros and holds each number's bits
// inverted, so every number shows by itself whether it has come, and no fence is needed.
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

// Gives every block of a slab the total of each of its groups.
//
// In a cluster, each block sends its parts to all. When GRID_WIDE, the launch is cooperative, so
// all blocks run at once and may wait for each other: each posts its parts, one warp of the slab
// merges a group's parts in order and posts the total, and all read that.
template <class T>
class SlabReduction {
  struct Shared {
    u64 mbarrier;
    T parts[CLUSTER][SLAB_GROUPS], totals[SLAB_GROUPS];
  };
  const Arguments& args;
  const Tile& tile;
  char* records;  // the slab's

  // The record after a group's last part holds its total.
  INLINE char* record(u32 group, u32 part) const {
    return records + (group * (u32(args.parts) + 1) + part) * u32(sizeof(T));
  }

  INLINE T merge_posted(int group) const {
    constexpr int BATCH = 2;
    const u32 parts = u32(args.parts);
    T total{};
#pragma unroll 1
    for (u32 first = threadIdx.x % 32; first < parts; first += 32 * BATCH) {
      Posted<T> posted[BATCH];
#pragma unroll 1
      for (bool complete = false; !complete;) {
        complete = true;
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
          complete &= posted[i].poll(record(group, math::min(first + 32 * i, parts - 1)));
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (first + 32 * i < parts) total.merge(posted[i].value());
    }
    return reduce_lanes<32, true>(total);
  }

 public:
  INLINE SlabReduction(const Arguments& args, const Tile& tile) : args(args), tile(tile) {
    records = EXCHANGE(args).start + u64(tile.slab) * (args.parts + 1) * SLAB_GROUPS * sizeof(T);
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x == 0) mbarrier_init(block_shared<Shared>().mbarrier);
      cluster_arrive();
    }
  }

  // Every thread calls this before any calls contribute().
  INLINE void wait_for_mailboxes() const {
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

  // Every thread calls this. The totals are in shared memory.
  INLINE const T* totals() const {
    Shared& shared = block_shared<Shared>();
    if constexpr (GRID_WIDE) {
      const u32 parts = u32(args.parts);
#pragma unroll 1
      for (u32 group = tile.part + threadIdx.x / 32 * parts; group < SLAB_GROUPS;
           group += BLOCK / 32 * parts) {
        const T total = merge_posted(group);
        if (threadIdx.x % 32 == 0) Posted<T>::post(record(group, parts), total);
      }
      if (threadIdx.x < SLAB_GROUPS) {
        Posted<T> total;
#pragma unroll 1
        while (!total.poll(record(threadIdx.x, parts))) {
        }
        shared.totals[threadIdx.x] = total.value();
      }
    } else if constexpr (CLUSTER > 1) {
      if (threadIdx.x == 0) mbarrier_expect_tx(shared.mbarrier, sizeof(shared.parts));
      mbarrier_wait(shared.mbarrier, 0);
      reduce_lists<SLAB_GROUPS, CLUSTER>(
          [&](int group, int part) { return shared.parts[part][group]; },
          [&](int group, const T& total) { shared.totals[group] = total; });
    }
    sync_block();
    return shared.totals;
  }
};

// The channels of one group that lie in a tile.
constexpr int TILE_GROUP_CHANNELS = math::min(GROUP_CHANNELS, TILE_CHANNELS);
