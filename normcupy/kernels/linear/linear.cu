// Multiplies a few rows by weights, each of which is read once:
//   h = prologue(x, ...),  products = h @ weight.T,  y = epilogue(products, ...)
// "formula.cuh" is printed by _code.py. It has the Input, which gives h, and a Branch for each set
// of weights whose products meet in an epilogue. A block serves one branch. It takes a panel of
// that branch's columns at a time, and its warps divide the row among them. README.md has a
// picture.
#include "include/special.cuh"
#include "linear/panel.cuh"
// The generated code needs the headers above.
#include "formula.cuh"

template <class Branch, class... Weights>
INLINE void run_branch(const Arguments& args, Panels<Weights...> panels) {
  constexpr int PANELS = (Branch::HEIGHT + COLUMNS - 1) / COLUMNS;
  const u32 block = blockIdx.x - Branch::FIRST_BLOCK;
  const int turns = PANELS / Branch::BLOCKS + (int(block) < PANELS % Branch::BLOCKS);
  const int batches = turns * BATCHES;
  const auto first_column = [&](int batch) {
    return i64(block + batch / BATCHES * Branch::BLOCKS) * COLUMNS;
  };

  // The kernel before this one may still be writing the weights. L2 sees those writes.
  if (PREFETCHES && threadIdx.x < COLUMNS) panels.prefetch(args, Branch::HEIGHT, first_column(0));
  Input input(args);
  const int row = threadIdx.x / COLUMNS;
  const Index<RANK> index(row < args.rows ? row : 0, args.extents);
  panels.compute_addresses(args, Branch::HEIGHT, first_column(0));
  i64 column = first_column(0) + threadIdx.x % COLUMNS;
  Branch::compute_addresses(args, index, column);
  pdl_wait();

  const auto load = [&](int batch) {
    panels.load(args, Branch::HEIGHT, first_column(batch), batch % BATCHES);
    input.load(args, batch % BATCHES);
    // Started any sooner, the next kernel's blocks would be spread unevenly.
    if (batch + 1 == batches) pdl_trigger();
  };
  Branch branch;
  const auto stores = [&] { return row < args.rows && column < Branch::HEIGHT; };
  input.start(args);
  if (stores()) branch.load(args, index, column);
  load(0);
  input.finish(args);

  int batch = 0;
  do {
    panels.clear();
#pragma unroll 1
    for (int in_panel = 0; in_panel < BATCHES; ++in_panel) {
      panels.multiply(args, input, in_panel);
      if (++batch < batches) load(batch);
    }
    real products[sizeof...(Weights)];
    panels.add_up(products, batch / BATCHES % 2, stores());
    if (stores()) branch.store(args, index, column, products);
    column += Branch::BLOCKS * COLUMNS;
    if (batch < batches && stores()) branch.load(args, index, column);
  } while (batch < batches);
}

template <class... Branches>
INLINE void run(const Arguments& args, List<Branches...>) {
  ((blockIdx.x - Branches::FIRST_BLOCK < Branches::BLOCKS
        ? run_branch<Branches>(args, typename Branches::Weights())
        : void()),
   ...);
}

extern "C" __global__ void __launch_bounds__(BLOCK, MIN_BLOCKS)
    KERNEL_NAME(const __grid_constant__ Arguments args) {
  run(args, Branches());
}
