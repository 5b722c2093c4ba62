// Adds partial sums into parameter gradients, in a fixed order. One launch serves up to three.
#include "operand.cuh"

struct Job {
  i64 blocks, results, terms;
  i64 column_bits;  // a block takes 2^column_bits packs of results; its other threads share the
                    // terms
  i64 result_extents[RESULT_RANK], source_strides[RESULT_RANK], target_strides[RESULT_RANK];
  i64 term_extents[TERM_RANK], term_strides[TERM_RANK];
};

struct Arguments : Layout {
  Job jobs[JOBS];
};

struct ThreadSums {
  real of[VEC][BLOCK];
};

// Loads in flight for each thread.
constexpr int BATCH = 8;

template <class Source, class Target>
INLINE void run(const Layout& layout, const Job& job, u32 block) {
  const int bits = int(job.column_bits), lanes = BLOCK >> bits, lane = threadIdx.x >> bits;
  const i64 result = ((i64(block) << bits) + (threadIdx.x & ((1 << bits) - 1))) * VEC;
  const Index<RESULT_RANK> index(result, job.result_extents);
  const i64 terms = result < job.results ? job.terms : 0;
  Source source(layout);
  Target target(layout);
  source.start += index.offset(job.source_strides);
  target.start += index.offset(job.target_strides);
  wait_for_earlier_kernels();
  let_later_kernels_start();

  // A thread may have millions of terms, so it keeps what rounding loses, as Kahan does.
  real sum[VEC] = {}, lost[VEC] = {};
  for (i64 first = lane; first < terms; first += BATCH * lanes) {
    Pack<Real, VEC> batch[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      Source term = source;
      term.start += Index<TERM_RANK>(first + i * lanes, job.term_extents).offset(job.term_strides);
      if (first + i * lanes < terms) batch[i] = term.template load<VEC>(0);
    }
#pragma unroll
    for (int k = 0; k < VEC; ++k) {
      real added = lost[k];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) added += batch[i][k];
      const real before = sum[k];
      sum[k] += added;
      lost[k] = sum[k] * 0 == 0 ? added - (sum[k] - before) : 0;
    }
  }

  // Two levels: BATCH lanes each add a share of the lanes, then the first adds those.
  auto& sums = block_shared<ThreadSums>().of;
#pragma unroll
  for (int level = 0; level < 2; ++level) {
    const int readers = level == 0 ? BATCH : 1, writers = level == 0 ? lanes : lesser(lanes, BATCH);
#pragma unroll
    for (int k = 0; k < VEC; ++k)
      if (lane < writers) sums[k][threadIdx.x] = sum[k];
    sync_block();
#pragma unroll 4
    for (int other = readers; lane < readers && lane + other < writers; other += readers) {
#pragma unroll
      for (int k = 0; k < VEC; ++k) sum[k] += sums[k][threadIdx.x + (other << bits)];
    }
  }
  if (lane == 0 && terms) target.template store<VEC>(0, sum);
}

extern "C" __global__ void __launch_bounds__(BLOCK) sum(const __grid_constant__ Arguments args) {
  u32 block = blockIdx.x;
  if (block < args.jobs[0].blocks) return run<SOURCE0, TARGET0>(args, args.jobs[0], block);
  if constexpr (JOBS > 1) {
    block -= u32(args.jobs[0].blocks);
    if (block < args.jobs[1 % JOBS].blocks)
      return run<SOURCE1, TARGET1>(args, args.jobs[1 % JOBS], block);
  }
  if constexpr (JOBS > 2)
    run<SOURCE2, TARGET2>(args, args.jobs[2 % JOBS], block - u32(args.jobs[1 % JOBS].blocks));
}
