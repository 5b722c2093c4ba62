// A row's statistics:
//   mean = sum(x) / WIDTH, or 0 unless CENTERED
//   rstd = 1 / sqrt(sum((x - mean)^2) / WIDTH + eps)
#include "include/row_reduce.cuh"

struct Statistics {
  real mean, rstd;
};

// Each reducer here takes the thread's elements of x, and gives the whole row's result. ID is its
// number among the kernel's reductions.
template <bool CENTERED, int ID>
struct RowStatistics : RowReduction<Welford, ID> {
  INLINE Statistics operator()(const real* x, real eps, const Layout& layout,
                               const ThreadCoord& coord, i64 row) {
    Welford part = Welford::of<ELEMENTS_PER_THREAD, FULL_VECTORS * VEC>(x, coord.elements());
    if (!coord.in_bounds(0)) part = {};  // past the row's end, x need not be finite
    const Welford total = RowReduction<Welford, ID>::operator()(part, layout, row);
    return {total.mean, rstd_from_variance(total.m2 * (real(1) / WIDTH), eps)};
  }
};

template <int ID>
struct RowStatistics<false, ID> : RowReduction<Sums<1>, ID> {
  INLINE Statistics operator()(const real* x, real eps, const Layout& layout,
                               const ThreadCoord& coord, i64 row) {
    Sums<1> squares{};
#pragma unroll
    for (int i = 0; i < ELEMENTS_PER_THREAD; ++i)
      if (coord.holds(i)) squares.of[0] = math::fma(x[i], x[i], squares.of[0]);
    squares = RowReduction<Sums<1>, ID>::operator()(squares, layout, row);
    return {0, rstd_from_variance(squares.of[0] * (real(1) / WIDTH), eps)};
  }
};

template <int ID>
struct RowSum : RowReduction<Sums<1>, ID> {
  INLINE real operator()(const real* x, const Layout& layout, const ThreadCoord& coord, i64 row) {
    Sums<1> sum{};
#pragma unroll
    for (int i = 0; i < ELEMENTS_PER_THREAD; ++i)
      if (coord.holds(i)) sum.of[0] += x[i];
    return RowReduction<Sums<1>, ID>::operator()(sum, layout, row).of[0];
  }
};
