// The special functions that formulas are made of.
#include "include/arithmetic.cuh"

constexpr double LOG2_E = 1.4426950408889634;

// Below -87.3 the result is subnormal, and math::rcp would flush it to zero. A formula may go on to
// divide by it or take its logarithm, so the reciprocal is taken at 4 times its size, which changes
// no other result. The gated ops and GroupNorm need no such care, and set FLUSHES_SIGMOID.
INLINE real sigmoid(real x) {
  const real odds = math::exp2(x * real(-LOG2_E));
  if constexpr (FLUSHES_SIGMOID) return math::rcp(1 + odds);
  else return math::rcp(math::fma(odds, real(0.25), real(0.25))) * real(0.25);
}

INLINE real softplus(real x) { return math::max(x, real(0)) + log1p(exp(-fabs(x))); }

// exp(x) for x <= 0. Squaring keeps the subnormal results that math::exp2 would flush.
INLINE real exp_of_negative(real x) {
  const real root = math::exp2(x * real(0.5 * LOG2_E));
  return root * root;
}

// exp(-x^2 / 2)
INLINE real gaussian(real x) { return math::exp2(x * x * real(-0.5 * LOG2_E)); }

// The normal distribution's mass below x.
INLINE double normal_cdf(double x) { return 0.5 * erfc(x * -0.7071067811865476); }

// The mass beyond |x| is gaussian(x) times a polynomial in t. That minimax fit has a relative error
// of 1.5e-7 for |x| up to 14, beyond which the mass underflows. It costs a third of erfcf.
INLINE float normal_cdf(float x) {
  constexpr float FIT[] = {0.0356776697f, -0.157215659f, 0.206375999f, -0.0537050464f,
                           0.128573287f,  0.099909867f,  0.12075455f,  0.119629259f};
  const float t = math::rcp(math::fma(fabsf(x), 0.3f, 1.0f));
  float sum = FIT[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) sum = math::fma(sum, t, FIT[i]);
  const float tail = float(gaussian(x)) * t * sum;
  return x < 0 ? tail : 1 - tail;
}
