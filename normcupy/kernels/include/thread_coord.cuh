// Which of a row's WIDTH elements each thread takes, in the kernels of rows/. README.md has a
// picture.
//
// A row is spread over BLOCKS_PER_ROW blocks, with THREADS threads in each, and a thread takes
// VECTORS vectors of VEC elements. A block of BLOCK threads holds ROWS_PER_BLOCK rows. The split
// depends on the width and dtype alone, so a row's sums come out the same in any batch.
#include "include/adapters.cuh"

constexpr i64 THREADS_PER_ROW = i64(THREADS) * BLOCKS_PER_ROW;
constexpr int ELEMENTS_PER_THREAD = VECTORS * VEC;

// If VEC does not divide the width, the row's last vector is partial, with TAIL elements. Where
// nothing is reduced, such a row may be PEELED: its first vector is partial too, and ends where the
// first aligned one starts.
constexpr int TAIL = WIDTH % VEC;

// In a formula that pairs columns, as RoPE does, a thread holds both columns of each of its pairs.
// A row is made of periods (heads) of PAIR_PERIOD columns. The first PAIR_SPAN of each are paired,
// PAIR_DISTANCE apart. If that is too far for one vector, a thread takes its vectors two at a time.
// These two sides hold the first and the second columns of the same pairs.
constexpr int SIDES = PAIR_DISTANCE >= VEC ? 2 : 1;
constexpr int FULL_VECTORS = WIDTH / (THREADS_PER_ROW * VEC * SIDES) * SIDES;  // always in bounds

// Numbers a row's vectors two at a time, and gives the first column of one `side` of number `two`.
// All paired columns are numbered before the unpaired, so only the last `two` can lack a side.
template <class Count>
INLINE Count column_of_side(Count two, int side) {
  constexpr Count RUN = math::max<i64>(PAIR_DISTANCE, 1), HALF = math::max<i64>(PAIR_SPAN / 2, 1);
  constexpr Count PERIODS = WIDTH / math::max<i64>(PAIR_PERIOD, 1), REST = PAIR_PERIOD - PAIR_SPAN;
  // Most rows have one period. These quotients are then 0, which the compiler cannot work out.
  const Count pair = two * VEC, period = PERIODS > 1 ? pair / HALF : 0;
  const Count in_period = pair - period * HALF, runs = RUN < HALF ? in_period / RUN : 0;
  if (REST == 0 || pair < PERIODS * HALF)
    return period * PAIR_PERIOD + in_period + (runs + side) * RUN;
  constexpr Count DIVISOR = math::max<i64>(REST, 1), TWOS = (PERIODS * REST / VEC + 1) / 2;
  const Count other = pair - PERIODS * HALF + side * TWOS * VEC;
  return other + (PERIODS > 1 ? other / DIVISOR + 1 : 1) * PAIR_SPAN;
}

struct ThreadCoord {
  i64 row;       // counted over the whole grid; in backward.cu, a place that many rows pass through
  i64 thread;    // among the row's threads
  int lead = 0;  // how many columns before a PEELED row its first vector starts

  INLINE ThreadCoord(i64 row, i64 thread) : row(row), thread(thread) {}
  INLINE ThreadCoord() {
    // Where rows, not columns, are adjacent in memory, adjacent threads take adjacent rows.
    const u32 tid = COLUMN_MAJOR
                        ? threadIdx.x % ROWS_PER_BLOCK * THREADS + threadIdx.x / ROWS_PER_BLOCK
                        : threadIdx.x;
    if constexpr (SWEEPS) {  // One block takes all of the row's parts, starting with the last.
      row = blockIdx.x, thread = THREADS_PER_ROW - THREADS + tid;
    } else if constexpr (BLOCK % THREADS_PER_ROW == 0) {
      row = i64(blockIdx.x) * ROWS_PER_BLOCK + (ROWS_PER_BLOCK > 1 ? tid / THREADS : 0);
      thread = ROWS_PER_BLOCK > 1 ? tid % THREADS : tid;
    } else if constexpr (THREADS_PER_ROW % BLOCK == 0 && THREADS_PER_ROW < 1 << 30) {
      // In 32 bits, the compiler knows that every column is small.
      constexpr u32 BLOCKS = math::max<i64>(THREADS_PER_ROW / BLOCK, 1);
      row = blockIdx.x / BLOCKS, thread = blockIdx.x % BLOCKS * BLOCK + tid;
    } else {
      const u64 in_grid = u64(blockIdx.x) * BLOCK + tid;
      row = in_grid / THREADS_PER_ROW;
      thread = in_grid % THREADS_PER_ROW;
    }
  }

  // Numbers one of this thread's vectors among all of the row's.
  INLINE i64 place(int vector) const {
    return (vector / SIDES * THREADS_PER_ROW + thread) * SIDES + vector % SIDES;
  }

  INLINE i64 column(int vector) const {
    if constexpr (SIDES == 1) return place(vector) * VEC - lead;
    const i64 two = vector / 2 * THREADS_PER_ROW + thread;
    return WIDTH < 1 << 30 ? column_of_side(u32(two), vector % 2) : column_of_side(two, vector % 2);
  }

  INLINE bool in_bounds(int vector) const {
    return vector < FULL_VECTORS || place(vector) * VEC - lead < WIDTH;
  }

  // Whether a vector lies wholly in the row, with `margin` more vectors on each side of it.
  INLINE bool is_inside(int vector, int margin = 0) const {
    const i64 before = vector * THREADS_PER_ROW, reach = (margin + 1) * VEC;
    return (before >= margin + PEELED || column(vector) >= margin * VEC) &&
           ((before + THREADS_PER_ROW - 1) * VEC + reach <= WIDTH ||
            column(vector) + reach <= WIDTH);
  }

  // A quick test, which is true for the thread that holds the column, and may be for others.
  INLINE bool may_hold(i64 wanted) const {
    return SIDES > 1 || u64(wanted) / VEC % THREADS_PER_ROW == thread;
  }

  // In the next five functions, i counts the thread's own elements.
  INLINE bool holds(int i) const {
    if constexpr (PEELED) return u64(column(i / VEC) + i % VEC) < WIDTH;
    return TAIL && i % VEC >= TAIL ? is_inside(i / VEC) : in_bounds(i / VEC);
  }

  INLINE bool is_column(int i, i64 wanted) const {
    if constexpr (WIDTH >= 1 << 30) return wanted - column(i / VEC) == i % VEC;
    return (u64(wanted) < WIDTH ? int(wanted) : -1) - int(column(i / VEC)) == i % VEC;
  }

  INLINE bool is_paired(int i) const {
    if constexpr (PAIR_SPAN == PAIR_PERIOD) return true;
    constexpr i64 PERIOD = math::max<i64>(PAIR_PERIOD, 1);
    if constexpr (SIDES == 2) return place(i / VEC) * VEC < WIDTH / PERIOD * PAIR_SPAN;
    return column(i / VEC) % PERIOD < PAIR_SPAN;
  }

  static constexpr int PARTNER_BIT = SIDES == 2 ? VEC : PAIR_DISTANCE;
  INLINE bool is_first(int i) const { return !(i & PARTNER_BIT) && is_paired(i); }
  INLINE real partner(const real* values, int i) const {
    const real own = values[i], other = values[i ^ PARTNER_BIT];
    return is_paired(i) ? other : own;
  }

  INLINE int elements() const {
    int count = 0;
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector)
      count += !in_bounds(vector) ? 0 : TAIL && !is_inside(vector) ? TAIL : VEC;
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
      // Adjacent rows share cache sectors, so they divide the columns to prefetch among them.
#pragma unroll
      for (int first = 0; first < ELEMENTS_PER_THREAD; first += math::min(STEP, ROWS_PER_BLOCK)) {
        const int i = first + threadIdx.x % math::min(STEP, ROWS_PER_BLOCK);
        if (i < ELEMENTS_PER_THREAD && in_bounds(i / VEC))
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
      const Index<RANK> at = index(row);
      (coord.prefetch<128>(Rows(*this, at)), ...);
    }
  }
};
