// TARGET[position] += SOURCE[row] for each row, which is the gradient of a table that positions
// index. Each block owns the positions that equal its number modulo the grid, and goes through all
// rows in order. So it needs no atomics, and the sums repeat bit for bit.
#include "include/adapters.cuh"

struct Arguments : Layout {
  i64 rows, blocks;  // `blocks` is a power of two
};

struct Owned {
  bool rows[BLOCK];
};

extern "C" __global__ void __launch_bounds__(BLOCK)
    scatter(const __grid_constant__ Arguments args) {
  pdl_trigger();
  pdl_wait();
  Owned& owned = block_shared<Owned>();
  for (i64 first = 0; first < args.rows; first += BLOCK) {
    const i64 own = math::min<i64>(first + threadIdx.x, args.rows - 1);
    const POSITIONS position(args, {own, args.extents});
    const u64 found = position.value();
    owned.rows[threadIdx.x] = own == first + threadIdx.x && found < position.length &&
                              (found & (args.blocks - 1)) == blockIdx.x;
    sync_block();
    for (int i = 0; i < BLOCK; ++i) {
      if (!owned.rows[i]) continue;
      const Index<RANK> index(first + i, args.extents);
      const SOURCE source(args, index);
      TARGET target(args, index);
      target.start += POSITIONS(args, index).value() * WIDTH * sizeof(real);
      for (i64 column = threadIdx.x; column < WIDTH; column += BLOCK)
        target.set(column, target.get(column) + source.get(column));
    }
    sync_block();
  }
}
