// Runs a formula that reads each element once: load a row into registers, compute, store.
// "formula.cuh" is printed by _one_pass_code.py, and README.md shows a sample. A warp stores only
// elements that it has loaded, so a result may be an input. Only the last launch of a multi-launch
// row stores, since the others' inputs must stay as they are.
#include "include/dropout.cuh"
#include "include/softmax.cuh"
#include "include/statistics.cuh"
#include "include/store.cuh"
// The generated code needs the headers above.
#include "formula.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK, MIN_BLOCKS)
    KERNEL_NAME(const __grid_constant__ Arguments args) {
  ThreadCoord coord;
  // A thread past the last row repeats that row, if it must join its block's barriers or shuffles.
  const bool active = (REDUCES && ROWS_PER_BLOCK == 1) || coord.row < args.rows;
  const i64 row = active ? coord.row : args.rows - 1;
  const Index<RANK> index = args.index(row);
  // PHASE is a row whose vectors are to be aligned. Like a counter, it is never read.
  if constexpr (PEELED) coord.lead = u64(PHASE(args, index).start - args.buffers[0]) % VEC;
  Formula formula;
  row_cluster_arrive();

  if (row < args.ahead) {
    Formula::prefetch(args, coord, row);
    if (row == 0) Formula::prefetch_parameters(args, coord, index);
  }
  pdl_trigger();
  // Addresses are computed while the previous kernel ends. With three or more leading axes that
  // takes so long that it would delay the first loads.
  if constexpr (RANK < 3) Formula::compute_addresses(args, coord, index);
  pdl_wait();
  if (!REDUCES && !SHUFFLES && !active) return;
  if constexpr (SWEEPS) {
#pragma unroll 1
    for (; coord.thread >= THREADS; coord.thread -= THREADS) {
      formula.load(args, coord, index);
      formula.compute(args, coord, index, row, false);
    }
  }
  formula.load(args, coord, index);
  if constexpr (REDUCES && !SWEEPS) Formula::prefetch(args, coord, row + args.ahead);
  row_cluster_wait();
  formula.compute(args, coord, index, row, active);
}
