// The gated activations:
//   y = activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
// A thread stores only elements that it has loaded, so y may be gate or up.
#include "elementwise/gated.cuh"
#include "include/store.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK, MIN_BLOCKS)
    gated_forward(const __grid_constant__ Arguments args) {
  const ThreadCoord coord;
  const bool active = coord.row < args.rows;
  const i64 row = active ? coord.row : args.rows - 1;
  const Index<RANK> index(row, args.extents);
  Output<0> output;
  row_cluster_arrive();

  if (row < args.ahead) args.prefetch<X, UP>(coord, row);
  pdl_trigger();
  pdl_wait();
  const Halves halves(args, coord, index);
  if constexpr (SCALING == Scaling::row) args.prefetch<X, UP>(coord, row + args.ahead);
  row_cluster_wait();

  real y[ELEMENTS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < ELEMENTS_PER_THREAD; ++i) {
    const Factors factors = halves.factors(args, i);
    y[i] = factors.gate.value * factors.up;
  }
  output.store(args, coord, row, active, y, args.scale.value);
}
