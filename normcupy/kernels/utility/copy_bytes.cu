// Copies up to SPANS runs of bytes in one launch. A replay moves its inputs and results so.
#include "include/ptx.cuh"
#include "plan.cuh"

struct Arguments {
  char* targets[SPANS];
  const char* sources[SPANS];
  i64 bytes[SPANS];
  u32 first_blocks[SPANS];  // Those of unused spans lie past the grid.
};

// Copies one block's share, which starts at these addresses, in pieces of PIECE bytes.
template <int PIECE>
INLINE void copy_pieces(char* target, const char* source, int bytes) {
  for (int first = threadIdx.x * PIECE; first + PIECE <= bytes; first += LOADS * BLOCK * PIECE) {
    u32 words[LOADS][4];
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      if (const int at = first + i * BLOCK * PIECE; at + PIECE <= bytes)
        load_global<PIECE>(words[i], source + at);
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      if (const int at = first + i * BLOCK * PIECE; at + PIECE <= bytes)
        store_global<PIECE>(target + at, words[i]);
  }
}

extern "C" __global__ void __launch_bounds__(BLOCK)
    copy_bytes(const __grid_constant__ Arguments args) {
  pdl_wait();
  constexpr int SHARE = LOADS * BLOCK * 16;
  int span = 0;
#pragma unroll
  for (int i = 1; i < SPANS; ++i) span += blockIdx.x >= args.first_blocks[i];
  const i64 start = i64(blockIdx.x - args.first_blocks[span]) * SHARE;
  const i64 left = args.bytes[span] - start;
  char* target = args.targets[span] + start;
  const char* source = args.sources[span] + start;
  const int bytes = left < SHARE ? int(left) : SHARE;
  const int wide = (i64(target) | i64(source)) % 16 ? 0 : bytes - bytes % 16;
  copy_pieces<16>(target, source, wide);
  copy_pieces<1>(target + wide, source + wide, bytes - wide);
}
