// TARGET[i] = SOURCE[i], between any two layouts, for operands that a kernel cannot use in place.
// With no SOURCE it writes zeros.
#include "include/operand.cuh"

struct Arguments : Layout {
  i64 size;
};

extern "C" __global__ void __launch_bounds__(BLOCK) copy(const __grid_constant__ Arguments args) {
  pdl_trigger();
  pdl_wait();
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
