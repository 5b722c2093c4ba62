// The element types, and the other types that plan.cuh may name.
#include "include/ptx.cuh"

struct float16 {
  static constexpr int BYTES = 2;
  static INLINE float get(const u32* words, int i) {
    return float16_to_float(u16(words[i / 2] >> i % 2 * 16));
  }
  static INLINE u32 pair(float low, float high) { return float16_pair(low, high); }
};

struct bfloat16 {
  static constexpr int BYTES = 2;
  static INLINE float get(const u32* words, int i) {
    return bit_cast<float>(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
  }
  static INLINE u32 pair(float low, float high) { return bfloat16_pair(low, high); }
};

struct float32 {
  static constexpr int BYTES = 4;
  using Native = float;
  static INLINE float get(const u32* words, int i) { return bit_cast<float>(words[i]); }
};

struct float64 {
  static constexpr int BYTES = 8;
  using Native = double;
  static INLINE double get(const u32* words, int i) {
    return bit_cast<double>(words[2 * i] | u64(words[2 * i + 1]) << 32);
  }
};

struct float8_e4m3fn {
  static constexpr int BYTES = 1;
  static constexpr float LARGEST = 448;
  static INLINE u32 pair(float low, float high) { return e4m3_pair(low, high); }
};

struct float8_e5m2 {
  static constexpr int BYTES = 1;
  static constexpr float LARGEST = 57344;
  static INLINE u32 pair(float low, float high) { return e5m2_pair(low, high); }
};

struct float8_e8m0fnu {
  static constexpr int BYTES = 1;
};

// A formula's integers. Its bools are uint8.
template <class T>
struct Whole {
  static constexpr int BYTES = sizeof(T);
  using Native = T;
  static INLINE T get(const u32* words, int i) {
    if constexpr (BYTES == 8) return T(words[2 * i] | u64(words[2 * i + 1]) << 32);
    else return T(words[i * BYTES / 4] >> i * BYTES % 4 * 8);
  }
};

using int16 = Whole<short>;
using int32 = Whole<int>;
using int64 = Whole<i64>;
using uint8 = Whole<u8>;
using uint16 = Whole<u16>;
using uint32 = Whole<u32>;
using uint64 = Whole<u64>;

template <class T>
constexpr bool IS_WHOLE = T(0.5) == T(0);

// The ptxas of CUDA 12.9 and 13.0 drops a conversion from double to 32 bits if only the high word
// differs from an earlier one's, as that of 1 does from 0's.
template <class To, class From>
INLINE To convert(From x) {
  if constexpr (sizeof(From) == 8 && !IS_WHOLE<From> && sizeof(To) < 8) return To(rewritten(x));
  else return To(x);
}

// Adding this rounds a small float to a whole number, which lands in the low bits.
constexpr float ROUNDER = 3 << 22;

struct int8 : Whole<signed char> {
  static constexpr float LARGEST = 127;
  // Both values must lie within int8's range.
  static INLINE u32 pair(float low, float high) {
    return (bits_of(low + ROUNDER) & 0xff) | (bits_of(high + ROUNDER) & 0xff) << 8;
  }
};

// Each one-byte element holds two 4-bit values.
struct float4_e2m1fn_x2 {
  static constexpr int BYTES = 1;
  static constexpr float LARGEST = 6;

  // Packs up to 8 values. A code counts the magnitude in steps of 0.5 up to 2, of 1 up to 4, and of
  // 2 up to 6. With no instruction for it, each of those ranges adds a term to the code. At most
  // one term has a fraction, so the sum is rounded only once.
  template <int N>
  static INLINE u32 word(const float* values) {
    u32 word = 0, rounders = 0;
#pragma unroll
    for (int i = N - 1; i >= 0; --i) {
      if constexpr (HAS_E2M1) {
        if (i % 2) word = word << 8 | e2m1_pair(values[i - 1], values[i]);
      } else {
        const float size = fabsf(values[i]);
        float code = fmaf(fma_saturated(size, 0.5f, 0), 4, ROUNDER);
        code = fmaf(fma_saturated(size, 0.5f, -1), 2, code);
        code += fma_saturated(size, 0.5f, -2);
        word = (word << 1 | bits_of(values[i]) >> 31) * 8 + bits_of(code);
        rounders = rounders * 16 + bits_of(ROUNDER);
      }
    }
    return word - rounders;
  }
};

// Where a quantised result's scale comes from: the caller's array or number, or the amax of each
// row or of each block.
enum class Scaling { array, number, row, block };

// COLUMNS adjacent elements share a scale. SWIZZLED is the number of columns in the matrix of
// swizzled scales, or 0 for plain scales.
template <Scaling SCALING_, i64 COLUMNS_, bool POWER_OF_TWO_, i64 SWIZZLED_>
struct Format {
  static constexpr Scaling SCALING = SCALING_;
  static constexpr i64 COLUMNS = COLUMNS_, SWIZZLED = SWIZZLED_;
  static constexpr bool POWER_OF_TWO = POWER_OF_TWO_;
};

// Defined in operand.cuh. An array that the call does not have is Absent.
template <class T, int BUFFER, int VIEW, int ALIGN, int FIRST_FOLD = 0, int FOLDS = 0>
struct Operand;
using Absent = Operand<float32, -1, -1, 4>;
