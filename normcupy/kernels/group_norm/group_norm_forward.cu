// GroupNorm, with the mean and variance taken over each group of each sample:
//   s     = x + pre_bias
//   x_hat = (s - mean(s)) * rstd,  rstd = 1 / sqrt(var(s) + eps)
//   y     = activation(x_hat * weight + bias)
// A thread stores only elements that it has loaded for the last time, so y may be x.
#include "formula.cuh"
#include "group_norm/reduce.cuh"

INLINE void run(const Arguments& args, const Tile& tile) {
  const GroupReduction<Welford> reduction(args, tile);
  real weight[THREAD_CHANNELS], bias[THREAD_CHANNELS], pre_bias[THREAD_CHANNELS];
  tile.load_parameter<WEIGHT>(weight, 1);
  tile.load_parameter<BIAS>(bias, 0);
  tile.load_parameter<PRE_BIAS>(pre_bias, 0);

  const auto source = [&](real x, int c) { return PRE_BIAS::PRESENT ? x + pre_bias[c] : x; };

  // ---- Sum.
  if constexpr (SUMS) {
    Welford runs[RUNS] = {};
    tile.sweep<false, Absent>([&](auto x, auto, auto) {
      constexpr int N = decltype(x)::SIZE;
      real values[N];
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = source(x[i], channel_of(i));
      // The runs' counts are equal, so one register and one reciprocal serve them all.
      const real count = runs[0].count, share = runs[0].share_of(N / RUNS);
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        runs[run].count = count;
        runs[run].merge(Welford::of<N / RUNS>(values + run * RUN), share);
      }
    });
    reduction.wait_for_cluster();
    reduce_tile<TILE_GROUP_CHANNELS / RUN>(
        runs, [&](int group, const Welford& part) { reduction.contribute(group, part); });
  }
  if constexpr (!APPLIES) return;

  // ---- Apply.
  prefetch_next(args, tile);
  const Welford* totals = reduction.totals();
  const auto rstd_of = [&](int group) {
    return rstd_from_variance(totals[group].m2 * args.inverse_count.value, args.eps.value);
  };
  if (tile.part == 0 && threadIdx.x < GROUPS_PER_BATCH && tile.has(threadIdx.x * GROUP_CHANNELS)) {
    tile.at_group<MEAN>(threadIdx.x).set(0, totals[threadIdx.x].mean);
    tile.at_group<RSTD>(threadIdx.x).set(0, rstd_of(threadIdx.x));
  }
  real mean[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    mean[run] = totals[tile.group_of_run(run)].mean;
    const real rstd = rstd_of(tile.group_of_run(run));
#pragma unroll
    for (int c = run * RUN; c < (run + 1) * RUN; ++c) weight[c] *= rstd;
  }
  tile.sweep<true, Y>([&](auto x, auto, auto y) {
    constexpr int N = decltype(x)::SIZE;
    real values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int c = channel_of(i);
      values[i] = activation(math::fma(source(x[i], c) - mean[c / RUN], weight[c], bias[c]));
    }
    y.store(values);
  });
}

extern "C" __global__ void __launch_bounds__(BLOCK, MIN_BLOCKS)
    group_norm_forward(const __grid_constant__ Arguments args) {
  each_tile(args, [&](const Tile& tile) { run(args, tile); });
}
