// Adds partial sums into parameter gradients, in a fixed order. One launch serves up to three.
#include "operand.cuh"

struct Job {
  i64 blocks, results, terms;
  i64 column_bits;  // a block takes 2^column_bits results; its other threads share the terms
  i64 result_extents[RESULT_RANK], source_strides[RESULT_RANK], target_strides[RESULT_RANK];
  i64 term_extents[TERM_RANK], term_strides[TERM_RANK];
};

struct Arguments : Layout {
  Job jobs[JOBS];
};

struct ThreadSums {
  real of[BLOCK];
};

// Loads in flight for each thread. Adding them apart also keeps the rounding error down.
constexpr int BATCH = 8;

template <class Source, class Target>
INLINE void run(const Layout& layout, const Job& job, u32 block) {
  const int bits = int(job.column_bits), columns = 1 << bits, lanes = BLOCK >> bits;
  const int lane = threadIdx.x >> bits;
  const i64 result = (i64(block) << bits) + (threadIdx.x & (columns - 1));
  const Index<RESULT_RANK> index(result, job.result_extents);
  Source source(layout);
  source.start += index.offset(job.source_strides);
  wait_for_earlier_kernels();
  let_later_kernels_start();

  // Kahan's correction: a thread may have millions of terms.
  real sum = 0, lost = 0;
  for (i64 first = lane; first < job.terms && result < job.results; first += BATCH * lanes) {
    real terms[BATCH], batch = lost;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const i64 term = first + i * lanes;
      Source at = source;
      at.start += Index<TERM_RANK>(term, job.term_extents).offset(job.term_strides);
      terms[i] = term < job.terms ? at.get() : 0;
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) batch += terms[i];
    const real before = sum;
    sum += batch;
    lost = sum * 0 == 0 ? batch - (sum - before) : 0;
  }

  // Two levels: BATCH lanes each add a share of the lanes, then the first adds those.
  real* sums = block_shared<ThreadSums>().of;
#pragma unroll
  for (int level = 0; level < 2; ++level) {
    const int readers = level == 0 ? BATCH : 1, writers = level == 0 ? lanes : lesser(lanes, BATCH);
    if (lane < writers) sums[threadIdx.x] = sum;
    sync_block();
    if (lane < readers) {
#pragma unroll 8
      for (int other = readers; lane + other < writers; other += readers)
        sum += sums[threadIdx.x + (other << bits)];
    }
  }
  if (lane == 0 && result < job.results) {
    Target target(layout);
    target.start += index.offset(job.target_strides);
    target.set(0, sum);
  }
}

extern "C" __global__ void __launch_bounds__(BLOCK) sum(const __grid_constant__ Arguments args) {
  u32 block = blockIdx.x;
  if (block < args.jobs[0].blocks) return run<SOURCE0, TARGET0>(args, args.jobs[0], block);
  if constexpr (JOBS > 1) {
    block -= u32(args.jobs[0].blocks);
    if (block < args.jobs[1 % JOBS].blocks) return run<SOURCE1, TARGET1>(args, args.jobs[1 % JOBS], block);
  }
  if constexpr (JOBS > 2)
    run<SOURCE2, TARGET2>(args, args.jobs[2 % JOBS], block - u32(args.jobs[1 % JOBS].blocks));
}
