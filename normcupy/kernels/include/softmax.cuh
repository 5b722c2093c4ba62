// The reductions of softmax and cross-entropy: a row's maximum, its exponentials, and one element.
#include "include/row_reduce.cuh"
#include "include/special.cuh"

struct Largest {
  real value;

  INLINE void merge(const Largest& other) { value = math::max_or_nan(value, other.value); }
};

// A row's maximum, the shift, and the total of exp(x - shift). The shift is never below the lowest
// finite number, so masks of -inf add 0 to the total, and not NaN.
struct Exponentials {
  real shift, total;

  INLINE void merge(const Exponentials& other) {
    const real factor = math::exp2(fabs(shift - other.shift) * real(-LOG2_E));
    total = shift < other.shift ? math::fma(total, factor, other.total)
                                : math::fma(other.total, factor, total);
    shift = math::max_or_nan(shift, other.shift);
  }
};

template <>
INLINE Largest empty_state<Largest>() {
  return {real(bit_cast<float>(0xff800000u))};
}

template <>
INLINE Exponentials empty_state<Exponentials>() {
  return {real(sizeof(real) == 4 ? -3.4028234663852886e38 : -1.7976931348623157e308), 0};
}

INLINE real largest_of(const real* x, const ThreadCoord& coord, real largest) {
#pragma unroll
  for (int i = 0; i < ELEMENTS_PER_THREAD; ++i)
    if (coord.holds(i)) largest = math::max_or_nan(largest, x[i]);
  return largest;
}

// Each of these is called with the thread's elements of x. ID numbers its reduction.
template <int ID>
struct RowMax : RowReduction<Largest, ID> {
  INLINE real operator()(const real* x, const Layout& layout, const ThreadCoord& coord, i64 row) {
    const Largest part{largest_of(x, coord, empty_state<Largest>().value)};
    return RowReduction<Largest, ID>::operator()(part, layout, row).value;
  }
};

template <int ID>
struct RowExponentials : RowReduction<Exponentials, ID> {
  INLINE Exponentials operator()(const real* x, const Layout& layout, const ThreadCoord& coord,
                                 i64 row) {
    Exponentials part{largest_of(x, coord, empty_state<Exponentials>().shift), 0};
#pragma unroll
    for (int i = 0; i < ELEMENTS_PER_THREAD; ++i)
      if (coord.holds(i)) part.total += math::exp2((x[i] - part.shift) * real(LOG2_E));
    return RowReduction<Exponentials, ID>::operator()(part, layout, row);
  }
};

// It gives 0 for a column that the row lacks.
template <int ID>
struct RowPick : RowReduction<Sums<1>, ID> {
  INLINE real operator()(const real* x, i64 column, const Layout& layout, const ThreadCoord& coord,
                         i64 row) {
    Sums<1> picked{};
    if (coord.may_hold(column)) {
#pragma unroll
      for (int i = 0; i < ELEMENTS_PER_THREAD; ++i)
        if (coord.holds(i) && coord.is_column(i, column)) picked.of[0] = x[i];
    }
    return RowReduction<Sums<1>, ID>::operator()(picked, layout, row).of[0];
  }
};
