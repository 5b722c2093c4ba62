// Writes a row of y: as it is, or as FP8 values with y = values * scale.
#include "row.cuh"

// ID numbers the reduction that a scale for each row takes.
template <int ID, Scaling HOW = SCALING, class Target = Y>
class Output {
  struct Unused {};
  template <bool USED, class = void>
  struct Choose {
    using Type = Unused;
  };
  template <class V>
  struct Choose<true, V> {
    using Type = RowReduction<Peak, ID>;
  };
  typename Choose<HOW == Scaling::row>::Type reduce;

  template <int N>
  static INLINE Peak peak_of(const real* values) {
    Peak peak{};
#pragma unroll
    for (int i = 0; i < N; ++i) peak.merge({fabsf(float(values[i]))});
    return peak;
  }

  static INLINE float scale_for(Peak peak) {
    constexpr float SMALLEST_NORMAL = 1.17549435e-38f;
    return peak.value == 0 ? 1 : fmaxf(peak.value / Target::Element::LARGEST, SMALLEST_NORMAL);
  }

 public:
  // Every thread of the block calls this. Those with no row of their own are not `active`.
  INLINE void store(const Layout& layout, const Seat& seat, i64 row, bool active, real* y,
                    real number) {
    const Index<RANK> index(row, layout.extents);
    if constexpr (HOW != Scaling::none) {
      const FOUND_SCALE found(layout, index);
      float scale = float(number);
      if constexpr (HOW == Scaling::row) {
        Peak peak{};
#pragma unroll
        for (int vector = 0; vector < VECTORS; ++vector)
          if (seat.holds(vector)) peak.merge(peak_of<VEC>(y + vector * VEC));
        scale = scale_for(reduce(peak, layout, row));
        if constexpr (decltype(reduce)::ENDS_LAUNCH) return;
      }
      if constexpr (HOW == Scaling::row || HOW == Scaling::number) {
        if (active && seat.lane == 0 && FOUND_SCALE::first_at(layout, index)) found.set(0, scale);
      }
#pragma unroll
      for (int vector = 0; vector < VECTORS; ++vector) {
        real* values = y + vector * VEC;
        const i64 column = seat.column(vector);
        if constexpr (HOW == Scaling::array) {
          if (seat.holds(vector)) scale = float(SCALE(layout, index).get(column / SCALE_COLUMNS));
        } else if constexpr (HOW == Scaling::block) {
          scale = scale_for(reduce_lanes<SCALE_COLUMNS / VEC>(peak_of<VEC>(values)));
          if (active && seat.holds(vector) && column % SCALE_COLUMNS == 0)
            found.set(column / SCALE_COLUMNS, scale);
        }
        const float inverse = 1 / scale;
#pragma unroll
        for (int i = 0; i < VEC; ++i) values[i] = float(values[i]) * inverse;
      }
    }
    if (active) store_share(seat, Target(layout, index), y);
  }
};
