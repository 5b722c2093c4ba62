// y = activation(gate) * up. A thread stores only elements that it has loaded, so y may be either.
#include "gated.cuh"
#include "output.cuh"

extern "C" __global__ void __launch_bounds__(BLOCK, MIN_BLOCKS)
    gated_forward(const __grid_constant__ Arguments args) {
  const Seat seat;
  const bool active = seat.team < args.rows;
  const i64 row = active ? seat.team : args.rows - 1;
  const Index<RANK> index(row, args.extents);
  Output<0> output;
  announce_mailboxes();

  if (row < args.ahead) args.prefetch<X, UP>(seat, row);
  let_later_kernels_start();
  wait_for_earlier_kernels();
  const Halves halves(args, seat, index);
  if constexpr (SCALING == Scaling::row) args.prefetch<X, UP>(seat, row + args.ahead);
  wait_for_mailboxes();

  real y[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const Factors factors = halves.factors(args, i);
    y[i] = factors.gate.value * factors.up;
  }
  output.store(args, seat, row, active, y, args.scale.value);
}
