// The gradients of group_norm_forward.cu, with means taken over each group of each sample:
//   daffine   = dy * activation'(x_hat * weight + bias)
//   wdy       = daffine * weight
//   dx        = rstd * (wdy - x_hat * mean(wdy * x_hat) - mean(wdy))
//   dweight   = each channel's sum of daffine * x_hat
//   dbias     = each channel's sum of daffine
//   dpre_bias = each channel's sum of dx
// Each tile writes partial sums of the last three, which sum.cu adds up in a fixed order.
#include "formula.cuh"
#include "group_norm/reduce.cuh"

struct TileChannels {
  Sums<2> sums[TILE_CHANNELS];
  real weight[TILE_CHANNELS];
};

template <class Partials>
INLINE void store_partial(const Tile& tile, int channel, real value) {
  if (tile.has(channel)) tile.at_channel<Partials>(channel).set(tile.position_part, value);
}

INLINE void run(const Arguments& args, const Tile& tile) {
  const GroupReduction<Sums<2>> reduction(args, tile);
  real weight[THREAD_CHANNELS], bias[THREAD_CHANNELS], pre_bias[THREAD_CHANNELS];
  real mean[RUNS], rstd[RUNS];
  tile.load_parameter<WEIGHT>(weight, 1);
  tile.load_parameter<BIAS>(bias, 0);
  tile.load_parameter<PRE_BIAS>(pre_bias, 0);
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    mean[run] = tile.at_group<MEAN>(tile.group_of_run(run)).get();
    rstd[run] = tile.at_group<RSTD>(tile.group_of_run(run)).get();
  }

  // The sum must round as it did in the forward pass, since rstd may magnify any difference.
  const auto normalized = [&](real x, int c) {
    return ((PRE_BIAS::PRESENT ? x + pre_bias[c] : x) - mean[c / RUN]) * rstd[c / RUN];
  };
  const auto daffine = [&](real dy, real x_hat, int c) {
    return activation_vjp(math::fma(x_hat, weight[c], bias[c]), dy);
  };

  // ---- Sum each channel's dweight and dbias. Multiplied by the weight and added over a group,
  // they are also the sums of wdy * x_hat and of wdy, which dx needs.
  if constexpr (SUMS) {
    Sums<2> channels[THREAD_CHANNELS] = {};
    tile.sweep<false, Absent>([&](auto x, auto dy, auto) {
#pragma unroll
      for (int i = 0; i < decltype(x)::SIZE; ++i) {
        const int c = channel_of(i);
        const real x_hat = normalized(x[i], c), d = daffine(dy[i], x_hat, c);
        channels[c].of[0] = math::fma(d, x_hat, channels[c].of[0]);
        channels[c].of[1] += d;
      }
    });
    // A warp that reduces a channel by itself calls `put` in the lane that wrote its weight.
    TileChannels& shared = block_shared<TileChannels>();
    if (tile.lane == 0 && tile.column < COLUMNS) {
#pragma unroll
      for (int c = 0; c < THREAD_CHANNELS; ++c)
        shared.weight[tile.column * THREAD_CHANNELS + c] = weight[c];
    }
    reduce_tile<1>(channels, [&](int channel, const Sums<2>& sums) {
      shared.sums[channel] = {shared.weight[channel] * sums.of[0],
                              shared.weight[channel] * sums.of[1]};
      store_partial<DWEIGHT>(tile, channel, sums.of[0]);
      store_partial<DBIAS>(tile, channel, sums.of[1]);
    });
    if constexpr (!EXCHANGE::PRESENT && !APPLIES) return;
    reduction.wait_for_cluster();
    sync_block();
    reduce_lists<GROUPS_PER_BATCH, TILE_GROUP_CHANNELS>(
        [&](int group, int channel) { return shared.sums[group * TILE_GROUP_CHANNELS + channel]; },
        [&](int group, const Sums<2>& part) { reduction.contribute(group, part); });
  }
  if constexpr (!APPLIES) return;

  // ---- Apply.
  prefetch_next(args, tile);
  const Sums<2>* totals = reduction.totals();
  real mean_wdy_x_hat[RUNS], mean_wdy[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const Sums<2> total = totals[tile.group_of_run(run)];
    mean_wdy_x_hat[run] = total.of[0] * args.inverse_count.value;
    mean_wdy[run] = total.of[1] * args.inverse_count.value;
  }
  Sums<1> dpre_bias[THREAD_CHANNELS] = {};
  tile.sweep<true, DX>([&](auto x, auto dy, auto dx) {
    constexpr int N = decltype(x)::SIZE;
    real values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int c = channel_of(i), run = c / RUN;
      const real x_hat = normalized(x[i], c), wdy = daffine(dy[i], x_hat, c) * weight[c];
      values[i] = rstd[run] * (wdy - math::fma(x_hat, mean_wdy_x_hat[run], mean_wdy[run]));
      dpre_bias[c].of[0] += values[i];
    }
    dx.store(values);
  });
  if constexpr (DPRE_BIAS::PRESENT)
    reduce_tile<1>(dpre_bias, [&](int channel, const Sums<1>& sum) {
      store_partial<DPRE_BIAS>(tile, channel, sum.of[0]);
    });
}

extern "C" __global__ void __launch_bounds__(BLOCK, MIN_BLOCKS)
    group_norm_backward(const __grid_constant__ Arguments args) {
  each_tile(args, [&](const Tile& tile) { run(args, tile); });
}
