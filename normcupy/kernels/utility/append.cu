// Writes one token's key and value at a position in their caches. It also turns a bool mask, if
// there is one, into the bias that attention adds. A thread takes one element of each.
#include "include/operand.cuh"

struct Arguments : Layout {
  i64 size, length, mask_size;
};

extern "C" __global__ void __launch_bounds__(BLOCK) append(const __grid_constant__ Arguments args) {
  const i64 element = i64(blockIdx.x) * BLOCK + threadIdx.x;
  const Index<RANK> index(element, args.extents);
  pdl_trigger();
  pdl_wait();
  // All loads go before the first store, so that a thread waits for memory once.
  const bool is_seen = element < args.mask_size && MASK(args).get(element);
  if (element < args.size) {
    constexpr int BYTES = KEY::Element::BYTES;
    u32 key[2], value[2];
    load_global<BYTES>(key, KEY(args, index).start);
    load_global<BYTES>(value, VALUE(args, index).start);
    const i64 position = POSITION(args).get();
    if (position < 0 || position >= args.length) trap("a cache has no such position");
    store_global<BYTES>(KEYS(args, index).address(position), key);
    store_global<BYTES>(VALUES(args, index).address(position), value);
  }
  const real hidden = bit_cast<float>(0xff800000u);  // minus infinity
  if (element < args.mask_size) BIAS(args).set(element, is_seen ? 0 : hidden);
}
