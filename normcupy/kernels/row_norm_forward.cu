// RMSNorm and LayerNorm, with the residual add and the gate: each row is read once and held in
// registers. A thread stores only elements that it has loaded, so an output may be an input.
#include "activation.cuh"
#include "output.cuh"

struct Arguments : RowByRow {
  Number eps, weight_offset, scale;
};

template <class T>
INLINE void round_step(real* values) {
  if constexpr (STEPWISE) {
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) round_to<T, VEC>(values + vector * VEC);
  }
}

template <bool CENTRED>
struct Statistic {
  static INLINE Moments of(const Seat& seat, const real* values) {
    return Moments::of<HELD, FULL_VECTORS * VEC>(values, seat.elements());
  }
};

template <>
struct Statistic<false> {
  static INLINE Sums<1> of(const Seat&, const real* values) {
    real squares = 0;
#pragma unroll
    for (int i = 0; i < HELD; ++i) squares = mul_add(values[i], values[i], squares);
    return {squares};
  }
};

INLINE Moments as_moments(const Moments& moments) { return moments; }
INLINE Moments as_moments(const Sums<1>& squares) { return {real(WIDTH), 0, squares.of[0]}; }

extern "C" __global__ void __launch_bounds__(BLOCK, MIN_BLOCKS)
    row_norm_forward(const __grid_constant__ Arguments args) {
  const Seat seat;
  const bool active = ROWS == 1 || seat.team < args.rows;
  const i64 row = active ? seat.team : args.rows - 1;
  const Index<RANK> index(row, args.extents);
  RowReduction<decltype(Statistic<CENTERED>::of(seat, nullptr)), 0> reduce;
  Output<STATISTICS_GIVEN ? 0 : 1> output;
  announce_mailboxes();

  // ---- Load.
  if (row < args.ahead) args.prefetch<X, RESIDUAL, GATE>(seat, row);
  let_later_kernels_start();
  wait_for_earlier_kernels();
  Share<WEIGHT> weight(seat, WEIGHT(args, index));
  Share<BIAS> bias(seat, BIAS(args, index));
  const Share<X> x(seat, X(args, index));
  const Share<RESIDUAL> residual(seat, RESIDUAL(args, index));
  const Share<GATE> gate(seat, GATE(args, index));
  args.prefetch<X, RESIDUAL, GATE>(seat, row + args.ahead);
  wait_for_mailboxes();

  real total[HELD], y[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) total[i] = RESIDUAL::PRESENT ? x[i] + residual[i] : x[i];
  if constexpr (RESIDUAL::PRESENT) {
    if constexpr (!UNROUNDED_SUM) {
#pragma unroll
      for (int i = 0; i < HELD; i += VEC) round_to<RESIDUAL::Element, VEC>(total + i);
    }
    // An earlier stage must leave the residual as it is for the later ones.
    if (active && LAST_STAGE) store_share(seat, TOTAL(args, index), total);
  }
  const auto opening = [&](int i) { return activate<Activation::silu>(gate[i]).value; };
#pragma unroll
  for (int i = 0; i < HELD; ++i)
    y[i] = GATE::PRESENT && GATE_FIRST ? total[i] * opening(i) : total[i];

  // ---- Statistics.
  real mean, rstd;
  if constexpr (STATISTICS_GIVEN) {
    mean = MEAN(args, index).get(), rstd = RSTD(args, index).get();
  } else {
    const Moments moments = as_moments(reduce(Statistic<CENTERED>::of(seat, y), args, row));
    if constexpr (reduce.ENDS_LAUNCH) return;
    mean = moments.mean;
    rstd = inverse_deviation(moments.squares * (real(1) / WIDTH), args.eps.value);
  }
  // These are too many to hold through the reduction; loading them again drops the first loads.
  if constexpr (VECTORS > 2) {
    weight = Share<WEIGHT>(seat, WEIGHT(args, index));
    bias = Share<BIAS>(seat, BIAS(args, index));
  }

  // ---- Normalise, scale, shift, gate.
#pragma unroll
  for (int i = 0; i < HELD; ++i) y[i] = (CENTERED ? y[i] - mean : y[i]) * rstd;
  round_step<NormalizedStep>(y);
  if constexpr (WEIGHT::PRESENT) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) y[i] *= weight[i] + args.weight_offset.value;
    round_step<ResultStep>(y);
  }
  if constexpr (BIAS::PRESENT) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) y[i] += bias[i];
    round_step<ResultStep>(y);
  }
  if constexpr (GATE::PRESENT && !GATE_FIRST) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) y[i] *= opening(i);
    round_step<ResultStep>(y);
  }

  output.store(args, seat, row, active, y, args.scale.value);
  if (!STATISTICS_GIVEN && active && seat.lane == 0) {
    MEAN(args, index).set(0, mean);
    RSTD(args, index).set(0, rstd);
  }
}
