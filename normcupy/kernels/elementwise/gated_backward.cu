// The gradients of gated_forward.cu, laid out as its inputs are:
//   dgate = dy * activation'(gate) * (up + up_offset)
//   dup   = dy * activation(gate)
// gate and up are the clamped values, and the gradient of one that was clamped is zero.
#include "elementwise/gated.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK, MIN_BLOCKS)
    gated_backward(const __grid_constant__ Arguments args) {
  const ThreadCoord coord;
  if (coord.row < args.ahead) args.prefetch<X, UP, DY>(coord, coord.row);
  pdl_trigger();
  pdl_wait();
  if (coord.row >= args.rows) return;
  const Index<RANK> index(coord.row, args.extents);
  const Halves halves(args, coord, index);
  const Fragment<DY> dy(coord, DY(args, index));

  real dx[VECTORS * X_VEC], dup[ELEMENTS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < ELEMENTS_PER_THREAD; ++i) {
    const Factors factors = halves.factors(args, i);
    dup[i] = factors.up_clamped ? 0 : dy[i] * factors.gate.value;
    dx[INTERLEAVED ? 2 * i : i] =
        factors.gate_clamped ? 0 : dy[i] * factors.gate.slope * factors.up;
    if (INTERLEAVED) dx[INTERLEAVED ? 2 * i + 1 : i] = dup[i];
  }
  store_fragment<X_VEC>(coord, DX(args, index), dx);
  store_fragment(coord, DUP(args, index), dup);
}
