// An Input with no prologue: h is an array, and is read where it lies.
#include "linear/panel.cuh"

template <class Row, class Arguments>
class Direct {
  using Vector = typename Row::template Vector<VEC>;
  Row own;  // the lane's row, on tensor cores
  Vector vectors[DEPTH];

  static INLINE Vector read(const Row& row, i64 place) {
    return is_in_row(place) ? row.template load<VEC>(place) : Vector{};
  }

 public:
  INLINE Direct(const Arguments& args) : own(args, {row_of_lane(args.rows), args.extents}) {
    compute_now(own.address(place_in_row(0, 0)));
  }
  INLINE void start(const Arguments&) {}
  INLINE void finish(const Arguments&) {}

  INLINE void load(const Arguments&, int batch) {
    if constexpr (TENSOR_CORES) {
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) vectors[i] = read(own, place_in_row(batch, i));
    }
  }

  INLINE Vector get(const Arguments& args, int row, int batch, int vector) const {
    if constexpr (TENSOR_CORES) return vectors[vector];
    else return read(Row(args, {row, args.extents}), place_in_row(batch, vector));
  }
};
