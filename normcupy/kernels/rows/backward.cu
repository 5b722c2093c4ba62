// Runs a backward formula that also sums over rows. "formula.cuh" is printed by _backward_code.py.
// For RMSNorm with a weight it computes:
//   wdy     = dy * weight
//   dx      = rstd * (wdy - x_hat * mean(wdy * x_hat))
//   dweight = the sum over rows of dy * x_hat
//
// A segment is a run of rows that share their parameters. Blocks are persistent: `splits` of them
// stride down each segment, keeping their partial sums of the parameters' gradients in registers.
//
// Normally a block prefetches the row that it will reach PREFETCH_ROWS iterations later, and blocks
// drift apart. With CROSS_PREFETCH it prefetches for another block instead. It starts `ahead` rows
// past its own, and moves on by `turn` rows in each iteration, so that it serves the others in
// rotation. A block that lags then finds its rows in L2, and one that leads does not, which keeps
// them in step.
//
// Where no gradient is summed over rows, a block need not be PERSISTENT. It then takes one row for
// each slot, and prefetches `ahead` rows past those, as in one_pass.cu.
#include "include/dropout.cuh"
#include "include/row_reduce.cuh"
#include "include/special.cuh"
#include "rows/parameter_sums.cuh"
// The generated code needs the headers above.
#include "formula.cuh"

// The earlier launches of a MULTI_LAUNCH row only reduce, and fit two blocks on an SM. The bound
// keeps the compiler from losing that for the sake of a register or two.
extern "C" __global__ void __launch_bounds__(BLOCK, LAST_LAUNCH ? MIN_BLOCKS : 2)
    KERNEL_NAME(const __grid_constant__ Arguments args) {
  if constexpr (HAS_COLUMN_BLOCKS) {
    if (blockIdx.x >= args.splits) return sum_columns<Formula>(args, blockIdx.x - u32(args.splits));
  }
  const ThreadCoord coord;
  const u32 block = blockIdx.x / BLOCKS_PER_ROW, split = block / u32(args.segments);
  const i64 segment_start = block % u32(args.segments) * args.segment_rows;
  const i64 last = args.segment_rows - 1, stride = args.splits * ROWS_PER_BLOCK,
            slot = coord.row % ROWS_PER_BLOCK;
  const auto index_of = [&](i64 row) { return args.index(segment_start + row); };
  const auto prefetch = [&](i64 row) {
    if ((CROSS_PREFETCH || PREFETCH_ROWS > 0) && row <= last)
      Inputs::prefetch(args, coord, index_of(row));
  };
  Formula formula;
  row_cluster_arrive();

  i64 first = i64(split) * ROWS_PER_BLOCK;
  if constexpr (!PERSISTENT) {
    if (first + slot < args.ahead) prefetch(first + slot);
  } else if constexpr (CROSS_PREFETCH) {
#pragma unroll 1
    for (i64 row = first + slot; row < args.ahead; row += stride) prefetch(row);
  } else {
#pragma unroll 1
    for (int ahead = 0; ahead < PREFETCH_ROWS; ++ahead) prefetch(first + slot + ahead * stride);
  }
  i64 cross_row = first + slot + args.ahead;
  u32 place = first + slot;  // of that row among the `stride` that an iteration prefetches
  pdl_wait();
  pdl_trigger();
  formula.load_parameters(args, coord, index_of(0));
  Inputs next;
  if constexpr (LOOKAHEAD) next = Inputs(args, coord, index_of(math::min(first + slot, last)));
  row_cluster_wait();

  for (; !PERSISTENT || first <= last; first += stride) {
    const bool active = ROWS_PER_BLOCK == 1 || first + slot <= last;
    const i64 row = active ? first + slot : last;
    const Index<RANK> index = index_of(row);
    const Inputs in = LOOKAHEAD ? next : Inputs(args, coord, index);
    if (LOOKAHEAD && first + stride <= last)
      next = Inputs(args, coord, index_of(math::min(row + stride, last)));
    if constexpr (CROSS_PREFETCH) {
      prefetch(cross_row);
      place += u32(args.turn);
      cross_row += args.turn;
      if (place >= u32(stride)) place -= u32(stride);
      else cross_row += stride;
    } else {
      prefetch(row + (PERSISTENT ? PREFETCH_ROWS * stride : args.ahead));
    }
    formula.compute(args, coord, index, in, segment_start + row, active);
    if constexpr (!PERSISTENT) break;
  }

  if (LAST_LAUNCH && !args.column_blocks) formula.store_partials(args, coord, index_of(0), split);
}
