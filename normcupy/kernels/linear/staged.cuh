// An Input with a prologue. Each block computes all of h for itself, with the code that one_pass.cu
// would run, and keeps it in shared memory.
#include "include/dropout.cuh"
#include "include/softmax.cuh"
#include "include/statistics.cuh"
#include "include/store.cuh"
#include "linear/panel.cuh"

// One row of h, which the prologue stores as it would an operand's.
template <class T>
struct SharedRow {
  using Vector = AlignedVector<T, VEC>;
  char* start;

  INLINE SharedRow(char* shared, i64 row) : start(shared + row * ROW_BYTES) {}
  INLINE SharedRow(const Layout& layout, const Index<RANK>& index) : start(dynamic_shared()) {
    i64 row = index.along[0];
#pragma unroll
    for (int axis = 1; axis < RANK; ++axis) row = row * layout.extents[axis] + index.along[axis];
    start += row * ROW_BYTES;
  }

  INLINE Vector& at(i64 column) const { return reinterpret_cast<Vector*>(start)[column / VEC]; }

  template <int N>
  INLINE void store(i64 column, const real* values) const {
    at(column) = Vector::rounded(values);
  }
};

// A result of the prologue. Every block computes it, and the first stores it.
template <class Row>
struct StoredOnce : Row {
  using Row::Row;

  template <int N, class Value>
  INLINE void store(i64 column, const Value* values) const {
    if (blockIdx.x == 0) Row::template store<N>(column, values);
  }

  template <class Value>
  INLINE void set(i64 column, Value value) const {
    store<1>(column, &value);
  }
};

template <class Row, class Arguments, class Formula>
class Staged {
  ThreadCoord coord{threadIdx.x / THREADS, threadIdx.x % THREADS};
  char* shared = dynamic_shared();
  Formula formula;

  // A thread past the last row repeats that row, since it must join its block's barriers.
  INLINE i64 row(const Arguments& args) const {
    return ROWS > 1 ? math::min(coord.row, args.rows - 1) : 0;
  }

 public:
  INLINE Staged(const Arguments& args) {
    if (blockIdx.x == 0) Formula::prefetch_parameters(args, coord, {0, args.extents});
    Formula::compute_addresses(args, coord, {row(args), args.extents});
  }

  // The prologue's loads go before the weights', or they would queue behind those.
  INLINE void start(const Arguments& args) { formula.load(args, coord, {row(args), args.extents}); }

  INLINE void finish(const Arguments& args) {
#pragma unroll 1
    for (int done = ROWS_PER_BLOCK;; done += ROWS_PER_BLOCK) {
      formula.compute(args, coord, {row(args), args.extents}, row(args), coord.row < args.rows);
      if (ROWS_PER_BLOCK >= ROWS || done >= args.rows) break;
      coord.row += ROWS_PER_BLOCK;
      start(args);
    }
    sync_block();
  }

  INLINE void load(const Arguments&, int) {}

  INLINE auto get(const Arguments&, int row, int batch, int vector) const {
    const i64 place = place_in_row(batch, vector);
    return is_in_row(place) ? Row(shared, row).at(place) : typename Row::Vector{};
  }
};
