// TARGET[result] = the sum over terms of SOURCE[result, term], in a fixed order.
// It adds partial sums into parameter gradients. One launch does up to three such jobs.
#include "include/reduce.cuh"

struct Job {
  i64 blocks, results, terms;
  // A block takes 2^column_bits vectors of results. The threads that share a vector are its lanes,
  // and they divide its terms among them.
  i64 column_bits;
  i64 result_extents[RESULT_RANK], source_strides[RESULT_RANK], target_strides[RESULT_RANK];
  i64 term_extents[TERM_RANK], term_strides[TERM_RANK];
};

struct Arguments : Layout {
  Job jobs[JOBS];
};

struct alignas(VEC * sizeof(real)) Total : Sums<VEC> {};

struct ThreadTotals {
  Total of[BLOCK];
};

// Each thread has this many loads in flight.
constexpr int BATCH = 8;

// The jobs differ only in these operands, so they share the rest of the code.
template <class Use>
INLINE void with_operands(const Layout& layout, int job, Use use) {
  if (JOBS == 1 || job == 0) use(SOURCE0(layout), TARGET0(layout));
  else if (JOBS == 2 || job == 1) use(SOURCE1(layout), TARGET1(layout));
  else use(SOURCE2(layout), TARGET2(layout));
}

// If it had to fit over 4 blocks on an SM, ptxas would save registers by making each load wait for
// the last. AFTER_TILES means that this follows GroupNorm's kernel; _sum.py says why that matters.
extern "C" __global__ void __launch_bounds__(BLOCK, AFTER_TILES ? 4 : 2)
    sum(const __grid_constant__ Arguments args) {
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
  SOURCE0 next[BATCH];
  int left;  // the terms that remain, capped so that they fit an int
  const auto aim = [&](i64 first) {
    left = int(math::min(terms - first, i64(BATCH * BLOCK)));
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      next[i] = source;
      next[i].start +=
          Index<TERM_RANK>(first + i * lanes, job.term_extents).offset(job.term_strides);
    }
  };
  aim(lane);
#pragma unroll
  for (const SOURCE0& term : next) compute_now(term.start, left);
  if constexpr (AFTER_TILES) pdl_trigger();
  pdl_wait();
  if constexpr (!AFTER_TILES) pdl_trigger();

  // A thread may have millions of terms, so it uses Kahan summation.
  Total total{}, lost{};
#pragma unroll 1
  for (i64 first = lane;; aim(first)) {
    AlignedVector<Real, VEC> batch[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (i * lanes < left) batch[i] = next[i].load<VEC>(0);
#pragma unroll
    for (int k = 0; k < VEC; ++k) {
      real added = lost.of[k];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) added += batch[i][k];
      const real before = total.of[k];
      total.of[k] += added;
      lost.of[k] = total.of[k] * 0 == 0 ? added - (total.of[k] - before) : 0;
    }
    if ((first += BATCH * lanes) >= terms) break;
  }

  // Reduces across the lanes in two levels: down to BATCH lanes, and then down to the first.
  auto& totals = block_shared<ThreadTotals>().of;
#pragma unroll
  for (int level = 0; level < 2; ++level) {
    const int readers = level == 0 ? BATCH : 1,
              writers = level == 0 ? lanes : math::min(lanes, BATCH);
    if (lanes <= readers) continue;
    if (lane < writers) totals[threadIdx.x] = total;
    sync_block();
#pragma unroll 1
    for (int first = readers; lane < readers && first < writers; first += BATCH * readers) {
      Total others[BATCH] = {};
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (first + i * readers < writers)
          others[i] = totals[threadIdx.x + ((first + i * readers) << bits)];
#pragma unroll
      for (const Total& other : others) total.merge(other);
    }
  }
  if (lane == 0 && terms)
    with_operands(args, number, [&](auto, auto target) {
      target.start += target_offset;
      target.template store<VEC>(0, total.of);
    });
}
