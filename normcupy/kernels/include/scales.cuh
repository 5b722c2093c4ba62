// Computes a quantised row's or block's scale from its amax, the largest absolute value. The rule
// depends on the scale's dtype:
//   float32   amax / LARGEST, perhaps rounded up to a power of two
//   e8m0      2^ceil(log2(amax / LARGEST))
//   e4m3      amax / LARGEST * global scale
#include "include/operand.cuh"

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

// A reduction state, as in reduce.cuh.
template <bool KEEPS_NAN>
struct LargestSize {
  float value;

  INLINE void merge(const LargestSize& other) {
    value = KEEPS_NAN ? max_or_nan(value, other.value) : fmaxf(value, other.value);
  }
};

// Clamps a factor to the finite floats, since an infinity would turn zeros to NaN. A NaN stays NaN.
INLINE float saturated(float factor) {
  constexpr float LARGEST = 3.40282347e38f;
  return math::max(math::min(factor, LARGEST), -LARGEST);
}

struct Scale {
  u32 bits;       // as it is stored
  float inverse;  // what multiplies y

  static INLINE Scale of(float scale) { return {bits_of(scale), saturated(1 / scale)}; }
};

// ceil(log2(amax / LARGEST)) + 127, for a finite amax. It is below 1 where that scale is subnormal.
template <class Values>
INLINE int scale_exponent(float amax) {
  return 127 + (int(bits_of(amax) - bits_of(Values::LARGEST) + 0x7fffff) >> 23);
}

template <class Values, class Scales, bool POWER_OF_TWO>
INLINE Scale scale_for(float amax, float global_scale) {
  const bool finite = bits_of(amax) < 0x7f800000;
  if constexpr (SAME<Scales, float8_e8m0fnu>) {
    if (amax != amax) return {255, amax};
    const int code = finite ? math::max(scale_exponent<Values>(amax), 0) : 254;
    return {u32(code), bit_cast<float>(math::max(254 - code, 1) << 23)};  // 2^-127 is subnormal
  } else if constexpr (SAME<Scales, float8_e4m3fn>) {
    const u32 code = e4m3_pair(amax / Values::LARGEST * saturated(global_scale), 0) & 0x7f;
    return {code, code ? saturated(global_scale / e4m3_to_float(code)) : 0};
  } else if constexpr (POWER_OF_TWO) {
    const float scale = bit_cast<float>(math::max(scale_exponent<Values>(amax), 1) << 23);
    return Scale::of(amax == 0 ? 1 : finite ? scale : amax);
  } else {
    constexpr float SMALLEST_NORMAL = 1.17549435e-38f;
    return Scale::of(amax == 0 ? 1 : math::max(amax / Values::LARGEST, SMALLEST_NORMAL));
  }
}

// Where scale (row, column) lies among swizzled scales that have PADDED columns.
template <i64 PADDED>
INLINE i64 swizzled_offset(u64 row, u64 column) {
  return row / 128 * 128 * PADDED + row % 32 * 16 + row % 128 / 32 * 4 + column / 4 * 512 +
         column % 4;
}
