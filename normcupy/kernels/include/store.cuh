// Stores a row of a quantised result:
//   values = y * (1 / scale),  where scale is given, or is found as scales.cuh says
#include "include/fragment.cuh"
#include "include/row_reduce.cuh"
#include "include/scales.cuh"

// How is a Format. Target receives the values, Given holds the caller's scales or global scale, and
// Found receives the scales. ID is the number of the RowReduction that finds a row's amax.
template <int ID, class How, class Target, class Given, class Found>
class Output {
  using Values = typename Target::Element;
  using Scales = typename Found::Element;
  static constexpr Scaling SCALING = How::SCALING;
  static constexpr bool FINDS = SCALING == Scaling::row || SCALING == Scaling::block;
  // A NaN makes the amax NaN, except for FP8 with float32 scales, where it spoils only itself.
  using Size = LargestSize<SAME<Values, int8> || !SAME<Scales, float32>>;

  struct Unused {
    static constexpr bool ENDS_LAUNCH = false;
  };
  template <bool USED, class = void>
  struct Choose {
    using Type = Unused;
  };
  template <class V>
  struct Choose<true, V> {
    using Type = RowReduction<Size, ID>;
  };
  typename Choose<SCALING == Scaling::row>::Type reduce;

  static INLINE Size amax_of(const real* values) {
    Size amax{};
#pragma unroll
    for (int i = 0; i < VEC; ++i) amax.merge({fabsf(convert<float>(values[i]))});
    return amax;
  }

  static INLINE Scale scale_of(Size amax, float global_scale) {
    return scale_for<Values, Scales, How::POWER_OF_TWO>(amax.value, global_scale);
  }

  static INLINE void store_scale(const Layout& layout, const Found& found, i64 column, u32 bits) {
    char* address = found.address(column);
    if constexpr (How::SWIZZLED > 0) {
      // `found` addresses a padded, row-major matrix. Recover the row and column, and swizzle them.
      constexpr i64 PADDED = (How::SWIZZLED + 3) / 4 * 4;
      constexpr bool ONE_LINE = WIDTH / How::COLUMNS == How::SWIZZLED;
      char* const origin = Found(layout).start;
      const u64 place = (ONE_LINE ? found.start : address) - origin;
      address = origin + swizzled_offset<PADDED>(place / PADDED, ONE_LINE ? column : place % PADDED);
    }
    if constexpr (Found::PRESENT) store_global<Scales::BYTES>(address, &bits);
  }

  static INLINE void store_values(const Target& target, i64 column, const real* y, float inverse) {
    float scaled[VEC];
#pragma unroll
    for (int i = 0; i < VEC; ++i) {
      const float value = scaled[i] = convert<float>(y[i]) * inverse;
      // int8 has no NaN. A computed scale is then NaN itself, and otherwise keeps the values in
      // range. Under the caller's scale, a NaN becomes -128 and the values are clamped.
      if constexpr (SAME<Values, int8> && FINDS) scaled[i] = value == value ? value : 0;
      if constexpr (SAME<Values, int8> && !FINDS)
        scaled[i] = value == value ? fmaxf(-fmaxf(-value, -127), -127) : -128;
    }
    if constexpr (SAME<Values, float4_e2m1fn_x2>) {
      constexpr int BYTES = VEC / 2, PIECE = Target::template PIECE<BYTES>;
      AlignedVector<Values, BYTES> packed;
#pragma unroll
      for (int i = 0; i < packed.WORDS; ++i)
        packed.words[i] = Values::template word<math::min(VEC, 8)>(scaled + 8 * i);
#pragma unroll
      for (int byte = 0; byte < BYTES; byte += PIECE)
        packed.template store<PIECE>(byte, target.address(column / 2 + byte));
    } else {
      real wide[VEC];
#pragma unroll
      for (int i = 0; i < VEC; ++i) wide[i] = scaled[i];
      target.template store<VEC>(column, wide);
    }
  }

 public:
  static constexpr bool ENDS_LAUNCH = decltype(reduce)::ENDS_LAUNCH;

  // Every thread of the block calls this. Those with no row of their own are not `active`. `number`
  // is the caller's scale or global scale, if that is not an array.
  INLINE void store(const Layout& layout, const ThreadCoord& coord, i64 row, bool active,
                    const real* y, real number) {
    const Index<RANK> index = layout.index(row);
    const Target target(layout, index);
    const bool stores = active && LAST_LAUNCH;
    const Given given(layout, index);
    const Found found(layout, index);
    const float factor = float(Given::PRESENT && FINDS ? given.get() : number);
    Scale scale = Scale::of(factor);
    if constexpr (SCALING == Scaling::row) {
      Size amax{};
#pragma unroll
      for (int vector = 0; vector < VECTORS; ++vector)
        if (coord.in_bounds(vector)) amax.merge(amax_of(y + vector * VEC));
      scale = scale_of(reduce(amax, layout, row), factor);
    }
    if constexpr (SCALING == Scaling::row || SCALING == Scaling::number) {
      if (stores && coord.thread == 0 && Found::first_at(layout, index))
        store_scale(layout, found, 0, scale.bits);
    }
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) {
      const real* values = y + vector * VEC;
      const i64 column = coord.column(vector);
      if constexpr (SCALING == Scaling::block)
        scale = scale_of(reduce_lanes<How::COLUMNS / VEC>(amax_of(values)), factor);
      if (!stores || !coord.in_bounds(vector)) continue;
      if constexpr (SCALING == Scaling::array)
        scale = Scale::of(float(given.get(column / How::COLUMNS)));
      if (SCALING == Scaling::block && column % How::COLUMNS == 0)
        store_scale(layout, found, column / How::COLUMNS, scale.bits);
      store_values(target, column, values, scale.inverse);
    }
  }
};
