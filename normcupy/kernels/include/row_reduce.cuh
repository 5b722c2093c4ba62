// The reduction of a row, however its threads are spread.
#include "include/reduce.cuh"
#include "include/thread_coord.cuh"

constexpr bool CLUSTERED = BLOCKS_PER_ROW > 1 && !MULTI_LAUNCH && !SWEEPS;

// Reduces a value over a row's threads: by shuffles, then in shared memory, then between blocks.
//
// The blocks of a cluster send each other their parts. A row too wide for a cluster is
// MULTI_LAUNCH: the kernel runs once for each of its reductions, and once more. Launch number ID
// writes the parts of reduction ID to scratch and returns, and later launches read them.
// With SWEEPS, one block takes all of a row's parts in turn, and calls this once for each.
template <class T, int ID>
class RowReduction {
  static constexpr int WARPS = (THREADS + 31) / 32;

  // Successive rows alternate between two buffers, so each row needs only one barrier.
  struct Shared {
    u64 mbarrier[2];
    T parts[2][CLUSTERED ? BLOCKS_PER_ROW : 1];
    T warps[2][WARPS > 1 ? ROWS_PER_BLOCK : 1][WARPS];
    T transposed[COLUMN_MAJOR ? ROWS_PER_BLOCK : 1][COLUMN_MAJOR ? THREADS + 1 : 1];
  };
  u32 round = ~0u;
  T swept = empty_state<T>();

  INLINE T within_row(T value) const {
    value = reduce_lanes<math::min(THREADS, 32)>(value);
    if constexpr (WARPS > 1) {
      T* warps =
          block_shared<Shared>().warps[round % 2][ROWS_PER_BLOCK > 1 ? threadIdx.x / THREADS : 0];
      if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32 % WARPS] = value;
      sync_block();
      value = reduce_list<WARPS>(warps);
    }
    return value;
  }

  INLINE T within_block(T value) const {
    if constexpr (!COLUMN_MAJOR) {
      return within_row(value);
    } else {
      auto& transposed = block_shared<Shared>().transposed;
      T& mine = transposed[threadIdx.x % ROWS_PER_BLOCK][threadIdx.x / ROWS_PER_BLOCK];
      T& borrowed = transposed[threadIdx.x / THREADS][threadIdx.x % THREADS];
      mine = value;
      sync_block();
      borrowed = within_row(borrowed);
      sync_block();
      return mine;
    }
  }

  INLINE T within_cluster(const T& part) const {
    Shared& shared = block_shared<Shared>();
    u64& mbarrier = shared.mbarrier[round % 2];
    T* parts = shared.parts[round % 2];
    if (threadIdx.x < BLOCKS_PER_ROW)
      send_record(mbarrier, threadIdx.x, parts[blockIdx.x % BLOCKS_PER_ROW], part);
    if (threadIdx.x == 0) mbarrier_expect_tx(mbarrier, BLOCKS_PER_ROW * sizeof(T));
    mbarrier_wait(mbarrier, round / 2);
    return reduce_list<BLOCKS_PER_ROW>(parts);
  }

 public:
  static constexpr bool ENDS_LAUNCH = MULTI_LAUNCH && LAUNCH == ID;

  INLINE RowReduction() {
    if constexpr (CLUSTERED) {
      if (threadIdx.x < 2) mbarrier_init(block_shared<Shared>().mbarrier[threadIdx.x]);
    }
  }

  INLINE T operator()(T value, const Layout& layout, i64 row) {
    ++round;
    if constexpr (SWEEPS) {  // Only the call for the row's last part gives the whole result.
      swept.merge(value);
      if (round + 1 < BLOCKS_PER_ROW) return swept;
      value = swept;
    }
    if constexpr (MULTI_LAUNCH) {
      const EXCHANGE scratch(layout);
      const auto record = [&](i64 part) {
        return scratch.address((row * BLOCKS_PER_ROW + part) * REDUCTIONS + ID);
      };
      if constexpr (ENDS_LAUNCH) {
        value = within_block(value);
        if (threadIdx.x == 0) store_record(record(blockIdx.x % BLOCKS_PER_ROW), value);
        return value;
      }
      value = empty_state<T>();
      for (int part = threadIdx.x; part < BLOCKS_PER_ROW; part += THREADS)
        value.merge(load_record<T>(record(part)));
    }
    value = within_block(value);
    if constexpr (CLUSTERED) value = within_cluster(value);
    return value;
  }
};

// A block must not send its part until every mbarrier in its cluster is initialised. So a kernel
// calls the first of these after it constructs its reductions, and the second before it uses one.
INLINE void row_cluster_arrive() {
  if constexpr (CLUSTERED) cluster_arrive();
}

INLINE void row_cluster_wait() {
  if constexpr (CLUSTERED) cluster_wait();
}
