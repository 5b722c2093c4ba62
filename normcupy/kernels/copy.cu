// Copies between any two layouts, for the operands that a kernel cannot use in place.
// With no SOURCE it writes zeros.
#include "operand.cuh"

struct Arguments : Layout {
  i64 size;
};

extern "C" __global__ void __launch_bounds__(BLOCK) copy(const __grid_constant__ Arguments args) {
  let_later_kernels_start();
  wait_for_earlier_kernels();
  constexpr int BYTES = TARGET::Element::BYTES;
  const i64 first = i64(blockIdx.x) * BLOCK * ELEMENTS + threadIdx.x;
  u32 words[ELEMENTS][2] = {};
#pragma unroll
  for (int i = 0; i < ELEMENTS; ++i)
    if (SOURCE::PRESENT && first + i * BLOCK < args.size)
      load_global<BYTES>(words[i], SOURCE(args, {first + i * BLOCK, args.extents}).start);
#pragma unroll
  for (int i = 0; i < ELEMENTS; ++i)
    if (first + i * BLOCK < args.size)
      store_global<BYTES>(TARGET(args, {first + i * BLOCK, args.extents}).start, words[i]);
}
