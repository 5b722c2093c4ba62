// Arithmetic in `real`: float, or double where any operand is.
// Kernels are compiled with contraction off and say mul_add where they mean it, so two variants
// of a kernel round alike.
#include "dtypes.cuh"
#include "plan.cuh"

using real = Real::Native;

INLINE float mul_add(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double mul_add(double a, double b, double c) { return fma(a, b, c); }
INLINE float reciprocal(float x) { return fast_reciprocal(x); }
INLINE double reciprocal(double x) { return 1 / x; }
INLINE float power_of_two(float x) { return fast_exp2(x); }
INLINE double power_of_two(double x) { return exp2(x); }
INLINE float inverse_root(float x) { return fast_rsqrt(x); }
INLINE double inverse_root(double x) { return 1 / sqrt(x); }

template <class T>
__device__ constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
__device__ constexpr T greater(T a, T b) {
  return b > a ? b : a;
}
__device__ constexpr int floor_power_of_two(int n) {
  return n < 2 ? 1 : 2 * floor_power_of_two(n / 2);
}
__device__ constexpr int ceil_power_of_two(int n) { return floor_power_of_two(2 * n - 1); }

// NaN where the variance is not finite: an overflow would otherwise give silent zeros.
INLINE real inverse_deviation(real variance, real eps) {
  return inverse_root(variance + eps) + variance * 0;
}

// The gradient of a norm's input, from the normalised value n, its gradient g, and two means.
INLINE real normalize_backward(real g, real n, real rstd, real mean_g, real mean_gn) {
  return rstd * (g - mul_add(n, mean_gn, mean_g));
}
