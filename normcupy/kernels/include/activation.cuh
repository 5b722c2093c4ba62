// Each activation with its slope (derivative). The compiler drops whichever a kernel does not use.
#include "include/arithmetic.cuh"

struct Activated {
  real value, slope;
};

constexpr double LOG2_E = 1.4426950408889634;

// x * sigmoid(x * factor); `argument_slope` is the derivative of x * factor.
INLINE Activated times_sigmoid(real x, real factor, real argument_slope) {
  const real sigmoid = math::rcp(1 + math::exp2(x * (factor * real(-LOG2_E))));
  const real value = x * sigmoid;
  return {value, math::fma(math::fma(-value, sigmoid, value), argument_slope, sigmoid)};
}

// The standard normal CDF at x; `bell` is exp(-x^2 / 2).
INLINE double normal_cdf(double x, double) { return 0.5 * erfc(x * -0.7071067811865476); }

// The tail is bell * polynomial(t): a minimax fit with relative error 1.5e-7 for |x| up to 14,
// beyond which float holds only zero. It costs a third of erfcf.
INLINE float normal_cdf(float x, float bell) {
  constexpr float FIT[] = {0.0356776697f, -0.157215659f, 0.206375999f, -0.0537050464f,
                           0.128573287f,  0.099909867f,  0.12075455f,  0.119629259f};
  const float t = math::rcp(math::fma(fabsf(x), 0.3f, 1.0f));
  float sum = FIT[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) sum = math::fma(sum, t, FIT[i]);
  const float tail = bell * t * sum;
  return x < 0 ? tail : 1 - tail;
}

template <Activation KIND>
INLINE Activated activate(real x, real alpha = 1) {
  if constexpr (KIND == Activation::none) {
    return {x, 1};
  } else if constexpr (KIND == Activation::relu) {
    return {x < 0 ? 0 : x, x > 0 ? 1 : x <= 0 ? 0 : x};  // both keep NaN
  } else if constexpr (KIND == Activation::silu) {
    return times_sigmoid(x, alpha, alpha);
  } else if constexpr (KIND == Activation::gelu_tanh) {
    constexpr real LINEAR = 1.5957691216057308, CUBIC = 1.5957691216057308 * 0.044715;
    // The sigmoid is 0 or 1 long before the cap, which keeps inf * 0 out of the slope.
    const real square = x * x;
    return times_sigmoid(x, math::fma(square, CUBIC, LINEAR),
                         math::fma(math::min(square, real(1e4)), 3 * CUBIC, LINEAR));
  } else {
    const real bell = math::exp2(x * x * real(-0.5 * LOG2_E));
    const real below = normal_cdf(x, bell);
    return {x * below, math::fma(x * bell, real(0.3989422804014327), below)};
  }
}
