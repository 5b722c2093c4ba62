// How threads share a row of WIDTH elements, for the row norms and the gated ops.
//
// A team of THREADS threads in each of PARTS blocks holds the row: VECTORS packs of VEC elements
// a thread. A block of BLOCK threads holds ROWS teams. That split depends on the width alone, so
// a row's sums come out the same in any batch.
#include "reduce.cuh"

constexpr i64 TEAM = i64(THREADS) * PARTS;
constexpr int HELD = VECTORS * VEC;
constexpr int FULL_VECTORS = WIDTH / (TEAM * VEC);  // those that no thread has to mask

struct Seat {
  i64 team;  // counted over the whole grid
  i64 lane;

  INLINE Seat() {
    // Where rows, not columns, are adjacent in memory, adjacent threads take adjacent rows.
    const u32 thread = ROWS_FIRST ? threadIdx.x % ROWS * THREADS + threadIdx.x / ROWS : threadIdx.x;
    if constexpr (BLOCK % TEAM == 0) {
      team = i64(blockIdx.x) * ROWS + (ROWS > 1 ? thread / THREADS : 0);
      lane = ROWS > 1 ? thread % THREADS : thread;
    } else {
      const u64 in_grid = u64(blockIdx.x) * BLOCK + thread;
      team = in_grid / TEAM;
      lane = in_grid % TEAM;
    }
  }

  INLINE i64 column(int vector) const { return (vector * TEAM + lane) * VEC; }
  INLINE bool holds(int vector) const { return vector < FULL_VECTORS || column(vector) < WIDTH; }

  INLINE int elements() const {
    int count = 0;
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) count += holds(vector) ? VEC : 0;
    return count;
  }

  // Asks L2 for a row that will be read soon, every GAP bytes. Unlike a load, that holds no
  // register.
  template <int GAP, class Row>
  INLINE void prefetch(const Row& row) const {
    constexpr int STEP = GAP / Row::Element::BYTES;
    if constexpr (Row::PRESENT && Row::DENSE) {
#pragma unroll
      for (i64 first = 0; first < WIDTH; first += TEAM * STEP)
        if (first + lane * STEP < WIDTH) prefetch_to_l2(row.address(first + lane * STEP));
    } else if constexpr (Row::PRESENT && ROWS_FIRST) {
      // Adjacent rows share sectors, so each of them asks for a few of the columns.
#pragma unroll
      for (int first = 0; first < HELD; first += lesser(STEP, ROWS)) {
        const int i = first + threadIdx.x % lesser(STEP, ROWS);
        if (i < HELD && column(i / VEC) < WIDTH)
          prefetch_to_l2(row.address(column(i / VEC) + i % VEC));
      }
    }
  }
};

// The arguments of a kernel that gives each team one row.
struct RowByRow : Layout {
  i64 rows, ahead;

  // Every team asks L2 for the row `ahead` of its own, which keeps memory busy while blocks reduce,
  // start and end. The first rows ask for themselves, while the kernel before may still be running.
  template <class... Rows>
  INLINE void prefetch(const Seat& seat, i64 row) const {
    if (row < rows) {
      const Index<RANK> index(row, extents);
      (seat.prefetch<128>(Rows(*this, index)), ...);
    }
  }
};

// A thread's share of a row, as it lay in memory; zeros past the row's end.
template <class Row, int N = VEC>
struct Share {
  using Vector = Pack<typename Row::Element, N>;
  Vector vectors[VECTORS];

  Share() = default;
  INLINE Share(const Seat& seat, const Row& row) {
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector)
      vectors[vector] =
          seat.holds(vector) ? row.template load<N>(seat.column(vector) * (N / VEC)) : Vector{};
  }

  INLINE real operator[](int i) const { return Row::PRESENT ? vectors[i / N][i % N] : 0; }

  INLINE void forget_values() {
    if constexpr (Row::PRESENT) {
#pragma unroll
      for (int i = 0; i < VECTORS * Vector::WORDS; ++i)
        forget(vectors[i / Vector::WORDS].words[i % Vector::WORDS]);
    }
  }
};

template <int N = VEC, class Row>
INLINE void store_share(const Seat& seat, const Row& row, const real* values) {
#pragma unroll
  for (int vector = 0; vector < VECTORS; ++vector)
    if (seat.holds(vector))
      row.template store<N>(seat.column(vector) * (N / VEC), values + vector * N);
}

// Reduces a value over a row's team: by shuffles, then shared memory, then between blocks.
//
// Blocks that form a cluster send each other their parts. Otherwise (SPLIT) the kernel is launched
// again for each of its reductions: launch number STAGE writes the parts of reduction ID == STAGE
// to scratch and goes no further, and later launches read them.
template <class T, int ID>
class RowReduction {
  static constexpr int WARPS = (THREADS + 31) / 32;
  static constexpr bool CLUSTERED = PARTS > 1 && !SPLIT;

  // Two of each, used in turn, so that one barrier a row is enough.
  struct Shared {
    u64 mailbox[2];
    T parts[2][CLUSTERED ? PARTS : 1];
    T warps[2][WARPS > 1 ? ROWS : 1][WARPS];
    T transposed[ROWS_FIRST ? ROWS : 1][ROWS_FIRST ? THREADS + 1 : 1];
  };
  u32 round = ~0u;

  INLINE T within_team(T value) const {
    value = reduce_lanes<lesser(THREADS, 32)>(value);
    if constexpr (WARPS > 1) {
      T* warps = block_shared<Shared>().warps[round % 2][ROWS > 1 ? threadIdx.x / THREADS : 0];
      if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32 % WARPS] = value;
      sync_block();
      value = reduce_list<WARPS>(warps);
    }
    return value;
  }

  INLINE T within_block(T value) const {
    if constexpr (!ROWS_FIRST) {
      return within_team(value);
    } else {
      auto& transposed = block_shared<Shared>().transposed;
      T& mine = transposed[threadIdx.x % ROWS][threadIdx.x / ROWS];
      T& borrowed = transposed[threadIdx.x / THREADS][threadIdx.x % THREADS];
      mine = value;
      sync_block();
      borrowed = within_team(borrowed);
      sync_block();
      return mine;
    }
  }

  INLINE T within_cluster(const T& part) const {
    Shared& shared = block_shared<Shared>();
    u64& mailbox = shared.mailbox[round % 2];
    T* parts = shared.parts[round % 2];
    if (threadIdx.x < PARTS) send_record(mailbox, threadIdx.x, parts[blockIdx.x % PARTS], part);
    if (threadIdx.x == 0) mailbox_expect(mailbox, PARTS * sizeof(T));
    mailbox_wait(mailbox, round / 2);
    return reduce_list<PARTS>(parts);
  }

 public:
  static constexpr bool ENDS_LAUNCH = SPLIT && STAGE == ID;

  INLINE RowReduction() {
    if constexpr (CLUSTERED) {
      if (threadIdx.x < 2) mailbox_open(block_shared<Shared>().mailbox[threadIdx.x]);
    }
  }

  INLINE T operator()(T value, const Layout& layout, i64 row) {
    ++round;
    if constexpr (SPLIT) {
      const EXCHANGE scratch(layout);
      const auto record = [&](i64 part) { return scratch.address((row * PARTS + part) * 2 + ID); };
      if constexpr (ENDS_LAUNCH) {
        value = within_block(value);
        if (threadIdx.x == 0) store_record(record(blockIdx.x % PARTS), value);
        return value;
      }
      value = {};
      for (int part = threadIdx.x; part < PARTS; part += THREADS)
        value.merge(load_record<T>(record(part)));
    }
    value = within_block(value);
    if constexpr (CLUSTERED) value = within_cluster(value);
    return value;
  }
};

// A block may send only once all the mailboxes of its cluster are open: it announces its own
// after constructing its reductions, and waits for the others' before its first use of one.
INLINE void announce_mailboxes() {
  if constexpr (PARTS > 1 && !SPLIT) cluster_arrive();
}

INLINE void wait_for_mailboxes() {
  if constexpr (PARTS > 1 && !SPLIT) cluster_wait();
}
