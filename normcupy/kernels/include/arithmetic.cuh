// Arithmetic in `real`: float, or double where any operand is.
// Kernels are compiled with contraction off (--fmad=false) and write each fma out, so two variants
// of a kernel round alike.
#include "include/dtypes.cuh"
#include "plan.cuh"

using real = Real::Native;

// CUDA has global functions of these names. Ours are approximate in float, or are constexpr.
namespace math {

INLINE float fma(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double fma(double a, double b, double c) { return ::fma(a, b, c); }
INLINE float rcp(float x) { return fast_rcp(x); }
INLINE double rcp(double x) { return 1 / x; }
INLINE float exp2(float x) { return fast_exp2(x); }
INLINE double exp2(double x) { return ::exp2(x); }
INLINE float rsqrt(float x) { return fast_rsqrt(x); }
INLINE double rsqrt(double x) { return 1 / sqrt(x); }

INLINE float max_or_nan(float a, float b) { return ::max_or_nan(a, b); }
INLINE double max_or_nan(double a, double b) { return a > b || a != a ? a : b; }

// Both return `a` if either argument is NaN.
template <class T>
__device__ constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
__device__ constexpr T max(T a, T b) {
  return b > a ? b : a;
}

}  // namespace math

__device__ constexpr int floor_power_of_two(int n) {
  return n < 2 ? 1 : 2 * floor_power_of_two(n / 2);
}
__device__ constexpr int ceil_power_of_two(int n) { return floor_power_of_two(2 * n - 1); }

// 1 / sqrt(variance + eps). It is NaN where the variance is not finite, since an overflow would
// otherwise give silent zeros.
INLINE real rstd_from_variance(real variance, real eps) {
  return math::rsqrt(variance + eps) + variance * 0;
}
