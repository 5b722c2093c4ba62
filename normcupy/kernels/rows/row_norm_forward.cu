// RMSNorm and LayerNorm, with the residual add and the gate:
//   total = x + residual
//   s     = total, times silu(gate) if GATE_FIRST
//   x_hat = (s - mean(s)) * rstd,  rstd = 1 / sqrt(var(s) + eps)
//   y     = x_hat * (weight + weight_offset) + bias, times silu(gate) unless GATE_FIRST
// Unless CENTERED, the mean is taken as zero. Each row is read once and held in registers. A thread
// stores only elements that it has loaded, so an output may be an input.
#include "include/activation.cuh"
#include "include/store.cuh"

struct Arguments : RowArguments {
  Number eps, weight_offset, scale;
};

// STEPWISE rounds after each step, as a chain of separate ops in dtype T would.
template <class T>
INLINE void round_step(real* values) {
  if constexpr (STEPWISE) {
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) round_to<T, VEC>(values + vector * VEC);
  }
}

template <bool WITH_MEAN>
struct Statistic {
  static INLINE Welford of(const ThreadCoord& coord, const real* values) {
    return Welford::of<ELEMENTS_PER_THREAD, FULL_VECTORS * VEC>(values, coord.elements());
  }
};

template <>
struct Statistic<false> {
  static INLINE Sums<1> of(const ThreadCoord&, const real* values) {
    real squares = 0;
#pragma unroll
    for (int i = 0; i < ELEMENTS_PER_THREAD; ++i)
      squares = math::fma(values[i], values[i], squares);
    return {squares};
  }
};

INLINE Welford as_welford(const Welford& welford) { return welford; }
INLINE Welford as_welford(const Sums<1>& squares) { return {real(WIDTH), 0, squares.of[0]}; }

extern "C" __global__ void __launch_bounds__(BLOCK, MIN_BLOCKS)
    row_norm_forward(const __grid_constant__ Arguments args) {
  const ThreadCoord coord;
  const bool active = ROWS_PER_BLOCK == 1 || coord.row < args.rows;
  const i64 row = active ? coord.row : args.rows - 1;
  const Index<RANK> index(row, args.extents);
  RowReduction<decltype(Statistic<CENTERED>::of(coord, nullptr)), 0> reduce;
  Output<STATISTICS_GIVEN ? 0 : 1> output;
  row_cluster_arrive();

  // ---- Load.
  if (row < args.ahead) args.prefetch<X, RESIDUAL, GATE>(coord, row);
  pdl_trigger();
  pdl_wait();
  Fragment<WEIGHT> weight(coord, WEIGHT(args, index));
  Fragment<BIAS> bias(coord, BIAS(args, index));
  const Fragment<X> x(coord, X(args, index));
  const Fragment<RESIDUAL> residual(coord, RESIDUAL(args, index));
  const Fragment<GATE> gate(coord, GATE(args, index));
  args.prefetch<X, RESIDUAL, GATE>(coord, row + args.ahead);
  row_cluster_wait();

  real total[ELEMENTS_PER_THREAD], y[ELEMENTS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < ELEMENTS_PER_THREAD; ++i)
    total[i] = RESIDUAL::PRESENT ? x[i] + residual[i] : x[i];
  if constexpr (RESIDUAL::PRESENT) {
    if constexpr (!UNROUNDED_SUM) {
#pragma unroll
      for (int i = 0; i < ELEMENTS_PER_THREAD; i += VEC)
        round_to<RESIDUAL::Element, VEC>(total + i);
    }
    // total may overwrite the residual, which later launches read again, so only the last stores.
    if (active && LAST_LAUNCH) store_fragment(coord, TOTAL(args, index), total);
  }
  const auto activated_gate = [&](int i) { return activate<Activation::silu>(gate[i]).value; };
#pragma unroll
  for (int i = 0; i < ELEMENTS_PER_THREAD; ++i)
    y[i] = GATE::PRESENT && GATE_FIRST ? total[i] * activated_gate(i) : total[i];

  // ---- Statistics.
  real mean, rstd;
  if constexpr (STATISTICS_GIVEN) {
    mean = MEAN(args, index).get(), rstd = RSTD(args, index).get();
  } else {
    const Welford welford = as_welford(reduce(Statistic<CENTERED>::of(coord, y), args, row));
    if constexpr (reduce.ENDS_LAUNCH) return;
    mean = welford.mean;
    rstd = rstd_from_variance(welford.m2 * (real(1) / WIDTH), args.eps.value);
  }
  // A long fragment of weight and bias takes too many registers to hold through the reduction.
  // Loading them again here makes the first loads dead code, which the compiler removes.
  if constexpr (VECTORS > 2) {
    weight = Fragment<WEIGHT>(coord, WEIGHT(args, index));
    bias = Fragment<BIAS>(coord, BIAS(args, index));
  }

  // ---- Normalise, scale, shift, gate.
#pragma unroll
  for (int i = 0; i < ELEMENTS_PER_THREAD; ++i) y[i] = (CENTERED ? y[i] - mean : y[i]) * rstd;
  round_step<NormalizedStep>(y);
  if constexpr (WEIGHT::PRESENT) {
#pragma unroll
    for (int i = 0; i < ELEMENTS_PER_THREAD; ++i) y[i] *= weight[i] + args.weight_offset.value;
    round_step<ResultStep>(y);
  }
  if constexpr (BIAS::PRESENT) {
#pragma unroll
    for (int i = 0; i < ELEMENTS_PER_THREAD; ++i) y[i] += bias[i];
    round_step<ResultStep>(y);
  }
  if constexpr (GATE::PRESENT && !GATE_FIRST) {
#pragma unroll
    for (int i = 0; i < ELEMENTS_PER_THREAD; ++i) y[i] *= activated_gate(i);
    round_step<ResultStep>(y);
  }

  output.store(args, coord, row, active, y, args.scale.value);
  if (!STATISTICS_GIVEN && active && coord.thread == 0) {
    MEAN(args, index).set(0, mean);
    RSTD(args, index).set(0, rstd);
  }
}
