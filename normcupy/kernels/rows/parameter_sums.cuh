// How the parameters' gradients get added up over the rows. Each block writes one partial
// sum, and sum.cu adds those in a fixed order. With few rows, further blocks form the whole sums
// instead, column by column, which spares that launch.
#include "include/fragment.cuh"
#include "include/reduce.cuh"

struct BackwardArguments : Layout {
  i64 segments, segment_rows, splits;  // `splits` blocks share a segment
  i64 column_blocks;
  i64 ahead, turn;  // in rows; see CROSS_PREFETCH in backward.cu
};

// Unlike `?:`, it evaluates both values. Passes over a row then have no branch between them, so the
// compiler computes what they share only once.
INLINE real either(bool condition, real first, real second) { return condition ? first : second; }

// In shared memory, threads take turns with a run of up to 16 bytes, which avoids bank conflicts.
constexpr int RUN = math::min(VEC, int(16 / sizeof(real))), RUNS = ELEMENTS_PER_THREAD / RUN;
struct alignas(RUN * sizeof(real)) Run : Sums<RUN> {};

// A thread's running sums of parameter gradient number ID. The first SHARED_SUMS gradients, for
// which there are no registers, are in shared memory.
template <int ID, bool IS_SHARED = (ID < SHARED_SUMS)>
struct ParameterSum {
  real values[ELEMENTS_PER_THREAD] = {};

  INLINE real& operator[](int i) { return values[i]; }
  INLINE real operator[](int i) const { return values[i]; }
};

template <int ID>
struct ParameterSum<ID, true> {
  Run* const mine = reinterpret_cast<Run*>(dynamic_shared()) + ID * RUNS * BLOCK + threadIdx.x;

  INLINE ParameterSum() {
#pragma unroll
    for (int i = 0; i < ELEMENTS_PER_THREAD; ++i) (*this)[i] = 0;
  }
  INLINE real& operator[](int i) const { return mine[i / RUN * BLOCK].of[i % RUN]; }
};

// A thread's sums in sum_columns: COLUMN_VEC columns of each of the SUMS gradients.
using ColumnSums = Sums<math::max(SUMS, 1) * COLUMN_VEC>;

// How many runs of each thread go through shared memory at once, to fit in 24 KB.
constexpr int CHUNK_RUNS = math::min(RUNS, int((24 << 10) / (BLOCK * sizeof(Run))));

union BlockSums {
  ColumnSums threads[BLOCK];
  Run runs[CHUNK_RUNS][ROWS_PER_BLOCK > 1 ? BLOCK : 1];
};

// The few-rows path: the block sums its columns over all rows. Each warp takes COLUMN_LANES rows at
// a time, and the first warp adds up the warps' sums.
template <class Formula, class Arguments>
INLINE void sum_columns(const Arguments& args, u32 block) {
  const u32 column = (block * 32 + threadIdx.x % 32) / COLUMN_LANES * COLUMN_VEC;
  const int lane = threadIdx.x % COLUMN_LANES;
  const int rows = column < WIDTH ? int(args.segment_rows) : 0;
  pdl_wait();
  pdl_trigger();
  ColumnSums sums{};
#pragma unroll 4
  for (int row = threadIdx.x / 32 * COLUMN_LANES + lane; row < rows;
       row += BLOCK / 32 * COLUMN_LANES)
    Formula::add_columns(args, args.index(row), column, sums.of);
  auto& threads = block_shared<BlockSums>().threads;
  threads[threadIdx.x] = sums = reduce_lanes<COLUMN_LANES, true>(sums);
  sync_block();
  if (threadIdx.x >= 32 || lane > 0 || column >= WIDTH) return;
#pragma unroll 8
  for (int other = 32; other < BLOCK; other += 32) sums.merge(threads[threadIdx.x + other]);
  Formula::store_columns(args, column, sums.of);
}

// Adds up the block's ROWS_PER_BLOCK running sums, and stores that as partial sum number `split`.
template <class Target, class Sum>
INLINE void store_partial(const ThreadCoord& coord, Target target, i64 split, const Sum& running) {
  real sums[ELEMENTS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < ELEMENTS_PER_THREAD; ++i) sums[i] = running[i];
  target.start += split * WIDTH * Target::Element::BYTES;
  if constexpr (ROWS_PER_BLOCK == 1) {
    store_fragment(coord, target, sums);
  } else {
    auto& table = block_shared<BlockSums>().runs;
    const u32 own = coord.row % ROWS_PER_BLOCK * THREADS + coord.thread;
#pragma unroll
    for (int first = 0; first < RUNS; first += CHUNK_RUNS) {
      const int count = math::min(CHUNK_RUNS, RUNS - first);
      sync_block();
#pragma unroll
      for (int run = 0; run < count; ++run)
        memcpy(&table[run][own], sums + (first + run) * RUN, sizeof(Run));
      sync_block();
#pragma unroll 1
      for (int i = threadIdx.x; i < count * THREADS; i += BLOCK) {
        const ThreadCoord owner(0, i % THREADS);
        const int element = (first + i / THREADS) * RUN;
        if (!owner.in_bounds(element / VEC)) continue;
        Run total{};
#pragma unroll 8
        for (int slot = 0; slot < ROWS_PER_BLOCK; ++slot)
          total.merge(table[i / THREADS][slot * THREADS + i % THREADS]);
        target.template store<RUN>(owner.column(element / VEC) + element % VEC, total.of);
      }
    }
  }
}
