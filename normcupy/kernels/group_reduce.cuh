// GroupNorm's reductions: over a tile's threads, and over a slab's tiles.
#include "group_tile.cuh"

// Reduces COUNT lists of `length` entries at once, a few lanes to each, and calls put(list, total).
template <int COUNT, int LENGTH, class Get, class Put>
INLINE void reduce_lists(Get get, Put put, int length = LENGTH) {
  constexpr int TEAM = lesser(floor_power_of_two(lesser(LENGTH, 32)), floor_power_of_two(BLOCK / COUNT));
  const int member = threadIdx.x % TEAM, place = threadIdx.x % 32 / TEAM;
  for (int first = threadIdx.x / 32 * (32 / TEAM); first < COUNT; first += BLOCK / TEAM) {
    const int list = first + place;
    decltype(get(0, 0)) total{};
    if (list < COUNT) {
#pragma unroll 8
      for (int entry = 0; entry < length; entry += TEAM)
        if (entry == 0 && length == LENGTH) total = get(list, member);
        else total.merge(entry + member < length ? get(list, entry + member) : decltype(total){});
    }
    total = reduce_lanes<TEAM>(total);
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

// Carries each group's total from the blocks that sum a slab to those that apply it.
//
// When SPLIT, summing blocks write their parts to scratch and count themselves. The last to arrive
// merges the parts, in order, and counts once more. An applying block waits for that count. It
// waits only on blocks earlier in the grid, which the hardware has started before it.
template <class T>
class SlabReduction {
  struct Shared {
    u64 mailbox;
    T parts[CLUSTER][SLAB_GROUPS], totals[SLAB_GROUPS];
    bool is_last;
  };
  const Arguments& args;
  const Tile& tile;

  // The record after a slab's last part holds its total.
  INLINE char* record(u32 part, int group) const {
    return EXCHANGE(args).start + ((tile.slab * (args.parts + 1) + part) * SLAB_GROUPS + group) * sizeof(T);
  }
  INLINE char* counter() const { return COUNTERS(args).address(tile.slab); }

 public:
  INLINE SlabReduction(const Arguments& args, const Tile& tile) : args(args), tile(tile) {
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x == 0) mailbox_open(block_shared<Shared>().mailbox);
      cluster_arrive();
    }
  }

  // Every thread calls this before any calls contribute().
  INLINE void wait_for_mailboxes() const {
    if constexpr (CLUSTER > 1) cluster_wait();
  }

  INLINE void contribute(int group, const T& part) const {
    Shared& shared = block_shared<Shared>();
    if constexpr (SPLIT) {
      store_record(record(tile.part, group), part);
    } else if constexpr (CLUSTER > 1) {
#pragma unroll
      for (int rank = 0; rank < CLUSTER; ++rank)
        send_record(shared.mailbox, rank, shared.parts[tile.part][group], part);
    } else {
      shared.totals[group] = part;
    }
  }

  // A summing block calls this after its contributions.
  INLINE void publish() const {
    if constexpr (SPLIT) {
      bool& is_last = block_shared<Shared>().is_last;
      sync_block();
      if (threadIdx.x == 0) is_last = count_arrival(counter()) == args.parts - 1;
      sync_block();
      if (!is_last) return;
      reduce_lists<SLAB_GROUPS, 32>(
          [&](int group, int part) { return load_record<T>(record(part, group)); },
          [&](int group, const T& total) { store_record(record(u32(args.parts), group), total); },
          int(args.parts));
      sync_block();
      if (threadIdx.x == 0) count_arrival(counter());
    }
  }

  // An applying block calls this before total().
  INLINE void collect() const {
    if constexpr (SPLIT) {
      if (threadIdx.x == 0) wait_for_count(counter(), u32(args.parts) + 1);
    } else if constexpr (CLUSTER > 1) {
      Shared& shared = block_shared<Shared>();
      if (threadIdx.x == 0) mailbox_expect(shared.mailbox, sizeof(shared.parts));
      mailbox_wait(shared.mailbox, 0);
      reduce_lists<SLAB_GROUPS, CLUSTER>(
          [&](int group, int part) { return shared.parts[part][group]; },
          [&](int group, const T& total) { shared.totals[group] = total; });
    }
    sync_block();
  }

  INLINE T total(int group) const {
    if constexpr (SPLIT) return load_record<T>(record(u32(args.parts), group));
    else return block_shared<Shared>().totals[group];
  }
};

// The channels of one group that lie in a tile.
constexpr int TILE_GROUP_CHANNELS = lesser(GROUP_CHANNELS, TILE_CHANNELS);
