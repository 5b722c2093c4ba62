// The element types, and the names that a plan's constants are written in.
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

// Where an FP8 result's scale comes from: the caller's array or number, or the amax of each row or
// of each block of SCALE_COLUMNS elements.
enum class Scaling { none, array, number, row, block };

// Defined in operand.cuh. An array that the call does not have is Absent.
template <class T, int BUFFER, int VIEW, int ALIGN, int FIRST_FOLD = 0, int FOLDS = 0>
struct Operand;
using Absent = Operand<float32, -1, -1, 4>;
