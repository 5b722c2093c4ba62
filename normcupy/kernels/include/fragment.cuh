// Loads and stores the part of a row that one thread holds.
#include "include/shifted.cuh"

// One thread's elements of a row, in registers and in their storage dtype; zeros past the row's
// end. It is whole once `load_ends` has followed the constructor.
template <class Row, int N = VEC>
struct Fragment {
  using Vector = typename Row::template Vector<N>;
  static constexpr int MARGIN = IS_SHIFTED<Row>;  // A shifted load reads on past its vector.
  Vector vectors[VECTORS];

  Fragment() = default;
  INLINE Fragment(const ThreadCoord& coord, const Row& row) {
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) {
      if (Row::SIDES_ARE_EQUAL && vector % SIDES)
        vectors[vector] = vectors[vector - vector % SIDES];
      else if constexpr (IS_SHIFTED<Row>) vectors[vector] = load_shifted(coord, row, vector);
      else if (TAIL ? !coord.is_inside(vector) : !coord.in_bounds(vector)) vectors[vector] = {};
      else vectors[vector] = row.template load<N>(coord.column(vector) * (N / VEC));
    }
  }

  // Loads the vectors at the ends of a row with a TAIL, one element at a time. No load moves up
  // past this branch, so a kernel constructs all its fragments first.
  INLINE void load_ends(const ThreadCoord& coord, const Row& row) {
    if constexpr (TAIL && Row::PRESENT) {
      constexpr int BYTES = Row::Element::BYTES;
#pragma unroll
      for (int vector = 0; vector < VECTORS; ++vector) {
        if (coord.is_inside(vector, MARGIN) || !coord.in_bounds(vector)) continue;
        vectors[vector] = {};
#pragma unroll
        for (int i = 0; i < VEC; ++i)
          if (coord.holds(vector * VEC + i))
            vectors[vector].template load<BYTES>(i * BYTES, row.address(coord.column(vector) + i));
      }
    }
  }

  INLINE auto operator[](int i) const { return Row::PRESENT ? vectors[i / N][i % N] : 0; }

  // Stops the compiler from hoisting the unpacking out of a loop, which would double the registers.
  INLINE void keep_packed() {
    if constexpr (Row::PRESENT) {
#pragma unroll
      for (int i = 0; i < VECTORS * Vector::WORDS; ++i)
        optimization_barrier(vectors[i / Vector::WORDS].words[i % Vector::WORDS]);
    }
  }
};

// In a row with a TAIL, all of a warp's threads call this, even for a vector that is out of bounds.
template <int N = VEC, class Row, class Value>
INLINE void store_vector(const ThreadCoord& coord, const Row& row, int vector,
                         const Value* values) {
  if constexpr (!TAIL) {
    if (coord.in_bounds(vector)) row.template store<N>(coord.column(vector) * (N / VEC), values);
  } else if constexpr (IS_SHIFTED<Row> && WARPS_SHARE_ROWS) {
    store_shifted(coord, row, vector, values);
  } else if (coord.is_inside(vector)) {
    row.template store<VEC>(coord.column(vector), values);
  } else if (coord.in_bounds(vector)) {
#pragma unroll
    for (int i = 0; i < VEC; ++i)
      if (coord.holds(vector * VEC + i)) row.set(coord.column(vector) + i, values[i]);
  }
}

template <int N = VEC, class Row, class Value>
INLINE void store_fragment(const ThreadCoord& coord, const Row& row, const Value* values) {
#pragma unroll
  for (int vector = 0; vector < VECTORS; ++vector)
    store_vector<N>(coord, row, vector, values + vector * N);
}
