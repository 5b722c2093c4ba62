// How the row norms' dweight and dbias get added up over the rows. Each block writes one partial
// sum, and sum.cu adds those in a fixed order. With few rows, further blocks form the whole sums
// instead, column by column, which spares that launch.
#include "rows/backward_terms.cuh"

// How many vectors of each fragment go through shared memory at once, to fit in 24 KB.
constexpr int CHUNK_VECTORS =
    math::min(VECTORS, math::max(int((24 << 10) / (BLOCK * VEC * sizeof(real))), 1));

union BlockSums {
  Sums<2 * COLUMN_VEC> threads[BLOCK];
  real slots[ROWS_PER_BLOCK][ROWS_PER_BLOCK > 1 ? CHUNK_VECTORS * THREADS * VEC + 1 : 1];
};

// The few-rows path: the block sums its columns over all rows. Each warp takes COLUMN_LANES rows at
// a time, and the first warp adds up the warps' sums.
INLINE void sum_columns(const Arguments& args, u32 block) {
  const u32 column = (block * 32 + threadIdx.x % 32) / COLUMN_LANES * COLUMN_VEC;
  const int lane = threadIdx.x % COLUMN_LANES;
  const int rows = column < WIDTH ? int(args.segment_rows) : 0;
  pdl_wait();
  pdl_trigger();
  Sums<2 * COLUMN_VEC> sums{};
  real *dweight = sums.of, *dbias = sums.of + COLUMN_VEC;
#pragma unroll 1
  for (int row = threadIdx.x / 32 * COLUMN_LANES + lane; row < rows;
       row += BLOCK / 32 * COLUMN_LANES) {
    const Index<RANK> index(row, args.extents);
    const auto x = X(args, index).load<COLUMN_VEC>(column);
    const auto dy = DY(args, index).load<COLUMN_VEC>(column);
    const auto gate = GATE(args, index).load<COLUMN_VEC>(column);
    const real mean = MEAN(args, index).get(), rstd = RSTD(args, index).get();
#pragma unroll
    for (int i = 0; i < COLUMN_VEC; ++i) {
      const Terms t(x[i], dy[i], gate[i], mean, rstd);
      dweight[i] = math::fma(t.daffine, t.x_hat, dweight[i]);
      dbias[i] += t.daffine;
    }
  }
  auto& threads = block_shared<BlockSums>().threads;
  threads[threadIdx.x] = sums = reduce_lanes<COLUMN_LANES, true>(sums);
  sync_block();
  if (threadIdx.x >= 32 || lane > 0 || column >= WIDTH) return;
#pragma unroll 1
  for (int other = 32; other < BLOCK; other += 32) sums.merge(threads[threadIdx.x + other]);
  WHOLE_DWEIGHT(args).store<COLUMN_VEC>(column, dweight);
  WHOLE_DBIAS(args).store<COLUMN_VEC>(column, dbias);
}

// Adds up the sums of the block's row slots, and stores them as partial sum number `split`.
template <class Target>
INLINE void store_partial(const ThreadCoord& coord, Target target, i64 split, const real* sums) {
  if constexpr (Target::PRESENT) {
    target.start += split * WIDTH * Target::Element::BYTES;
    if constexpr (ROWS_PER_BLOCK == 1) {
      store_fragment(coord, target, sums);
    } else {
      auto& slots = block_shared<BlockSums>().slots;
      real* mine = slots[coord.row % ROWS_PER_BLOCK] + coord.thread * VEC;
#pragma unroll
      for (int vector = 0; vector < VECTORS; vector += CHUNK_VECTORS) {
        const int first = vector * THREADS * VEC,
                  count = math::min(CHUNK_VECTORS, VECTORS - vector);
        sync_block();
#pragma unroll
        for (int i = 0; i < CHUNK_VECTORS * VEC; ++i)
          if (i < count * VEC) mine[i / VEC * THREADS * VEC + i % VEC] = sums[vector * VEC + i];
        sync_block();
#pragma unroll 1
        for (int i = threadIdx.x; i < count * THREADS * VEC && first + i < WIDTH; i += BLOCK) {
          real sum = 0;
#pragma unroll 4
          for (int slot = 0; slot < ROWS_PER_BLOCK; ++slot) sum += slots[slot][i];
          target.set(first + i, sum);
        }
      }
    }
  }
}
