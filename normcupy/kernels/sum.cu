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

// The jobs differ only in these operands, so they share the rest of the code.
template <class Use>
INLINE void with_operands(const Layout& layout, int job, Use use) {
  if (JOBS == 1 || job == 0) use(SOURCE0(layout), TARGET0(layout));
  else if (JOBS == 2 || job == 1) use(SOURCE1(layout), TARGET1(layout));
  else use(SOURCE2(layout), TARGET2(layout));
}

extern "C" __global__ void __launch_bounds__(BLOCK) sum(const __grid_constant__ Arguments args) {
  u32 block = blockIdx.x;
  int number = 0;
#pragma unroll
  for (int earlier = 0; earlier < JOBS - 1; ++earlier)
    if (number == earlier && block >= args.jobs[earlier].blocks)
      block -= u32(args.jobs[earlier].blocks), ++number;
  const Job& job = args.jobs[number];

  const int bits = int(job.column_bits), lanes = BLOCK >> bits, lane = threadIdx.x >> bits;
  const i64 result = ((i64(block) << bits) + (threadIdx.x & ((1 << bits) - 1))) * VEC;
  const Index<RESULT_RANK> index(result, job.result_extents);
  const i64 terms = result < job.results ? job.terms : 0;
  SOURCE0 source(args);  // all are scratch, of one type
  with_operands(args, number, [&](auto own, auto) { source.start = own.start; });
  source.start += index.offset(job.source_strides);
  const i64 target_offset = index.offset(job.target_strides);
  wait_for_earlier_kernels();
  let_later_kernels_start();

  // A thread may have millions of terms, so it keeps what rounding loses, as Kahan does.
  real total[VEC] = {}, lost[VEC] = {};
  for (i64 first = lane; first < terms; first += BATCH * lanes) {
    Pack<Real, VEC> batch[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      SOURCE0 term = source;
      term.start += Index<TERM_RANK>(first + i * lanes, job.term_extents).offset(job.term_strides);
      if (first + i * lanes < terms) batch[i] = term.load<VEC>(0);
    }
#pragma unroll
    for (int k = 0; k < VEC; ++k) {
      real added = lost[k];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) added += batch[i][k];
      const real before = total[k];
      total[k] += added;
      lost[k] = total[k] * 0 == 0 ? added - (total[k] - before) : 0;
    }
  }

  // Two levels: BATCH lanes each add a share of the lanes, then the first adds those.
  auto& sums = block_shared<ThreadSums>().of;
#pragma unroll
  for (int level = 0; level < 2; ++level) {
    const int readers = level == 0 ? BATCH : 1, writers = level == 0 ? lanes : lesser(lanes, BATCH);
#pragma unroll
    for (int k = 0; k < VEC; ++k)
      if (lane < writers) sums[k][threadIdx.x] = total[k];
    sync_block();
#pragma unroll 4
    for (int other = readers; lane < readers && lane + other < writers; other += readers) {
#pragma unroll
      for (int k = 0; k < VEC; ++k) total[k] += sums[k][threadIdx.x + (other << bits)];
    }
  }
  if (lane == 0 && terms)
    with_operands(args, number, [&](auto, auto target) {
      target.start += target_offset;
      target.template store<VEC>(0, total);
    });
}
