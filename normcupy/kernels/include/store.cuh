// Stores a row of y, either as it is or quantised to FP8:
//   values = y / scale,  where scale is given, or is amax(y) / the format's largest value
#include "include/fragment.cuh"
#include "include/row_reduce.cuh"

// ID is the number of the RowReduction that finds a row's amax.
template <int ID, Scaling HOW = SCALING, class Target = Y>
class Output {
  struct Unused {};
  template <bool USED, class = void>
  struct Choose {
    using Type = Unused;
  };
  template <class V>
  struct Choose<true, V> {
    using Type = RowReduction<Amax, ID>;
  };
  typename Choose<HOW == Scaling::row>::Type reduce;

  template <int N>
  static INLINE Amax amax_of(const real* values) {
    Amax amax{};
#pragma unroll
    for (int i = 0; i < N; ++i) amax.merge({fabsf(float(values[i]))});
    return amax;
  }

  static INLINE float scale_for(Amax amax) {
    constexpr float SMALLEST_NORMAL = 1.17549435e-38f;
    return amax.value == 0 ? 1 : fmaxf(amax.value / Target::Element::LARGEST, SMALLEST_NORMAL);
  }

 public:
  // Every thread of the block calls this. Those with no row of their own are not `active`.
  INLINE void store(const Layout& layout, const ThreadCoord& coord, i64 row, bool active, real* y,
                    real number) {
    const Index<RANK> index(row, layout.extents);
    if constexpr (HOW != Scaling::none) {
      const FOUND_SCALE found(layout, index);
      float scale = float(number);
      if constexpr (HOW == Scaling::row) {
        Amax amax{};
#pragma unroll
        for (int vector = 0; vector < VECTORS; ++vector)
          if (coord.in_bounds(vector)) amax.merge(amax_of<VEC>(y + vector * VEC));
        scale = scale_for(reduce(amax, layout, row));
        if constexpr (decltype(reduce)::ENDS_LAUNCH) return;
      }
      if constexpr (HOW == Scaling::row || HOW == Scaling::number) {
        if (active && coord.thread == 0 && FOUND_SCALE::first_at(layout, index))
          found.set(0, scale);
      }
#pragma unroll
      for (int vector = 0; vector < VECTORS; ++vector) {
        real* values = y + vector * VEC;
        const i64 column = coord.column(vector);
        if constexpr (HOW == Scaling::array) {
          if (coord.in_bounds(vector))
            scale = float(SCALE(layout, index).get(column / SCALE_COLUMNS));
        } else if constexpr (HOW == Scaling::block) {
          scale = scale_for(reduce_lanes<SCALE_COLUMNS / VEC>(amax_of<VEC>(values)));
          if (active && coord.in_bounds(vector) && column % SCALE_COLUMNS == 0)
            found.set(column / SCALE_COLUMNS, scale);
        }
        const float inverse = 1 / scale;
#pragma unroll
        for (int i = 0; i < VEC; ++i) values[i] = float(values[i]) * inverse;
      }
    }
    if (active) store_fragment(coord, Target(layout, index), y);
  }
};
