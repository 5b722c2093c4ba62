// Which elements of a row of WIDTH each thread takes, in the row norms and the gated ops. README.md
// has a picture.
//
// A row is spread over BLOCKS_PER_ROW blocks, with THREADS threads in each, and a thread takes
// VECTORS vectors of VEC elements. A block of BLOCK threads holds ROWS_PER_BLOCK rows. The split
// depends on the width and dtype alone, so a row's sums come out the same in any batch.
#include "include/operand.cuh"

constexpr i64 THREADS_PER_ROW = i64(THREADS) * BLOCKS_PER_ROW;
constexpr int ELEMENTS_PER_THREAD = VECTORS * VEC;
constexpr int FULL_VECTORS = WIDTH / (THREADS_PER_ROW * VEC);  // those that no thread has to mask

struct ThreadCoord {
  i64 row;     // counted over the whole grid; in a persistent kernel, a slot that many rows use
  i64 thread;  // among the row's threads

  INLINE ThreadCoord() {
    // Where rows, not columns, are adjacent in memory, adjacent threads take adjacent rows.
    const u32 tid = COLUMN_MAJOR
                        ? threadIdx.x % ROWS_PER_BLOCK * THREADS + threadIdx.x / ROWS_PER_BLOCK
                        : threadIdx.x;
    if constexpr (BLOCK % THREADS_PER_ROW == 0) {
      row = i64(blockIdx.x) * ROWS_PER_BLOCK + (ROWS_PER_BLOCK > 1 ? tid / THREADS : 0);
      thread = ROWS_PER_BLOCK > 1 ? tid % THREADS : tid;
    } else {
      const u64 in_grid = u64(blockIdx.x) * BLOCK + tid;
      row = in_grid / THREADS_PER_ROW;
      thread = in_grid % THREADS_PER_ROW;
    }
  }

  INLINE i64 column(int vector) const { return (vector * THREADS_PER_ROW + thread) * VEC; }
  INLINE bool in_bounds(int vector) const {
    return vector < FULL_VECTORS || column(vector) < WIDTH;
  }

  INLINE int elements() const {
    int count = 0;
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) count += in_bounds(vector) ? VEC : 0;
    return count;
  }

  // Prefetches a row into L2, one request every GAP bytes. Unlike a load, it takes no register.
  template <int GAP, class Row>
  INLINE void prefetch(const Row& source) const {
    constexpr int STEP = GAP / Row::Element::BYTES;
    if constexpr (Row::PRESENT && Row::DENSE) {
#pragma unroll
      for (i64 first = 0; first < WIDTH; first += THREADS_PER_ROW * STEP)
        if (first + thread * STEP < WIDTH) prefetch_to_l2(source.address(first + thread * STEP));
    } else if constexpr (Row::PRESENT && COLUMN_MAJOR) {
      // Adjacent rows share sectors, so each of them asks for a few of the columns.
#pragma unroll
      for (int first = 0; first < ELEMENTS_PER_THREAD; first += math::min(STEP, ROWS_PER_BLOCK)) {
        const int i = first + threadIdx.x % math::min(STEP, ROWS_PER_BLOCK);
        if (i < ELEMENTS_PER_THREAD && column(i / VEC) < WIDTH)
          prefetch_to_l2(source.address(column(i / VEC) + i % VEC));
      }
    }
  }
};

// The arguments of a kernel whose threads each work on one row only.
struct RowArguments : Layout {
  i64 rows, ahead;

  // Prefetches one row of each of `Rows` into L2. Kernels ask for the row `ahead` rows past their
  // own, which keeps memory busy while blocks reduce, start and end. The first `ahead` rows also
  // prefetch themselves, before the PDL wait.
  template <class... Rows>
  INLINE void prefetch(const ThreadCoord& coord, i64 row) const {
    if (row < rows) {
      const Index<RANK> index(row, extents);
      (coord.prefetch<128>(Rows(*this, index)), ...);
    }
  }
};
