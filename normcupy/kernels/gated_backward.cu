// The gradients of activation(gate) * up, laid out as the inputs are.
#include "gated.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK, MIN_BLOCKS)
    gated_backward(const __grid_constant__ Arguments args) {
  const Seat seat;
  if (seat.team < args.ahead) args.prefetch<X, UP, DY>(seat, seat.team);
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (seat.team >= args.rows) return;
  const Index<RANK> index(seat.team, args.extents);
  const Halves halves(args, seat, index);
  const Share<DY> dy(seat, DY(args, index));

  real dx[VECTORS * X_VEC], dup[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const Factors factors = halves.factors(args, i);
    dup[i] = factors.up_clamped ? 0 : dy[i] * factors.gate.value;
    dx[INTERLEAVED ? 2 * i : i] =
        factors.gate_clamped ? 0 : dy[i] * factors.gate.slope * factors.up;
    if (INTERLEAVED) dx[INTERLEAVED ? 2 * i + 1 : i] = dup[i];
  }
  store_share<X_VEC>(seat, DX(args, index), dx);
  store_share(seat, DUP(args, index), dup);
}
