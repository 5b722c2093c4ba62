// The gradients of row_norm_forward.cu. With daffine the gradient of x_hat * weight + bias (dy,
// times silu(gate) if the gate comes last):
//   wdy     = daffine * (weight + weight_offset)
//   dx      = rstd * (wdy - x_hat * mean(wdy * x_hat) - mean(wdy)) + dtotal
//   dweight = the sum over rows of daffine * x_hat
//   dbias   = the sum over rows of daffine
// mean(wdy) is dropped unless CENTERED. If GATE_FIRST, dx is multiplied by silu(gate) before dtotal
// is added. dgate follows by the product rule, and dresidual equals dx.
//
// A segment is a run of rows that share their weight and bias. Blocks are persistent: `splits` of
// them stride down each segment, keeping their partial dweight and dbias in registers.
#include "rows/parameter_sums.cuh"

constexpr bool NEEDS_MEANS = DX::PRESENT || DRESIDUAL::PRESENT || (GATE_BEFORE && DGATE::PRESENT);

struct Inputs {
  Fragment<X> x;
  Fragment<DY> dy;
  Fragment<GATE> gate;
  Fragment<DTOTAL> dtotal;
  real mean, rstd;

  Inputs() = default;
  INLINE Inputs(const Layout& layout, const ThreadCoord& coord, const Index<RANK>& row)
      : x(coord, X(layout, row)),
        dy(coord, DY(layout, row)),
        gate(coord, GATE(layout, row)),
        dtotal(coord, DTOTAL(layout, row)),
        mean(MEAN(layout, row).get()),
        rstd(RSTD(layout, row).get()) {}

  static INLINE void prefetch(const Layout& layout, const ThreadCoord& coord,
                              const Index<RANK>& row) {
    coord.prefetch<32>(X(layout, row)), coord.prefetch<32>(DY(layout, row));
    coord.prefetch<32>(GATE(layout, row)), coord.prefetch<32>(DTOTAL(layout, row));
    if (coord.thread == 0) {
      if constexpr (CENTERED) prefetch_to_l2(MEAN(layout, row).start);
      prefetch_to_l2(RSTD(layout, row).start);
    }
  }
};

struct WeightedTerms : Terms {
  real scaling, wdy;

  INLINE WeightedTerms(const Inputs& in, const Fragment<WEIGHT>& weight, real weight_offset, int i)
      : Terms(in.x[i], in.dy[i], in.gate[i], in.mean, in.rstd),
        scaling(WEIGHT::PRESENT ? weight[i] + weight_offset : 1),
        wdy(daffine * scaling) {}
};

extern "C" __global__ void __launch_bounds__(BLOCK, MIN_BLOCKS)
    row_norm_backward(const __grid_constant__ Arguments args) {
  if constexpr (WHOLE_DWEIGHT::PRESENT || WHOLE_DBIAS::PRESENT) {
    if (blockIdx.x >= args.splits) return sum_columns(args, blockIdx.x - u32(args.splits));
  }
  const ThreadCoord coord;
  const u32 block = blockIdx.x / BLOCKS_PER_ROW, split = block / u32(args.segments);
  const i64 segment_start = block % u32(args.segments) * args.segment_rows;
  const i64 last = args.segment_rows - 1, stride = args.splits * ROWS_PER_BLOCK,
            slot = coord.row % ROWS_PER_BLOCK;
  const auto index_of = [&](i64 row) { return Index<RANK>(segment_start + row, args.extents); };
  const auto prefetch = [&](i64 row) {
    if (PREFETCH_ROWS > 0 && row <= last) Inputs::prefetch(args, coord, index_of(row));
  };
  RowReduction<Sums<CENTERED ? 2 : 1>, 0> reduce;
  row_cluster_arrive();

  i64 first = i64(split) * ROWS_PER_BLOCK;
#pragma unroll 1
  for (int ahead = 0; ahead < PREFETCH_ROWS; ++ahead) prefetch(first + slot + ahead * stride);
  pdl_wait();
  pdl_trigger();
  Fragment<WEIGHT> weight(coord, WEIGHT(args, index_of(0)));
  Fragment<BIAS> bias(coord, BIAS(args, index_of(0)));
  Inputs next;
  if constexpr (LOOKAHEAD) next = Inputs(args, coord, index_of(math::min(first + slot, last)));
  row_cluster_wait();

  real dweight[ELEMENTS_PER_THREAD] = {}, dbias[ELEMENTS_PER_THREAD] = {};
  for (; first <= last; first += stride) {
    const bool active = ROWS_PER_BLOCK == 1 || first + slot <= last;
    const i64 row = active ? first + slot : last;
    const Index<RANK> index = index_of(row);
    const Inputs in = LOOKAHEAD ? next : Inputs(args, coord, index);
    if (LOOKAHEAD && first + stride <= last)
      next = Inputs(args, coord, index_of(math::min(row + stride, last)));
    prefetch(row + PREFETCH_ROWS * stride);
    weight.keep_packed(), bias.keep_packed();

    // ---- First pass: the row's two means, and the parameters' gradients.
    Sums<CENTERED ? 2 : 1> sums{};
    if (active) {
#pragma unroll
      for (int vector = 0; vector < VECTORS; ++vector) {
        if (!coord.in_bounds(vector)) continue;
#pragma unroll
        for (int i = vector * VEC; i < (vector + 1) * VEC; ++i) {
          const WeightedTerms t(in, weight, args.weight_offset.value, i);
          sums.of[0] = math::fma(t.wdy, t.x_hat, sums.of[0]);
          if constexpr (CENTERED) sums.of[CENTERED] += t.wdy;
          dweight[i] = math::fma(t.daffine, t.x_hat, dweight[i]);
          dbias[i] += t.daffine;
        }
      }
    }
    if constexpr (NEEDS_MEANS) sums = reduce(sums, args, segment_start + row);
    if (!LAST_LAUNCH || !active) continue;
    const real mean_wdy_x_hat = sums.of[0] * (real(1) / WIDTH);
    const real mean_wdy = CENTERED ? sums.of[CENTERED] * (real(1) / WIDTH) : 0;

    // ---- Second pass: the gradients of the row's own elements.
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) {
      if (!coord.in_bounds(vector)) continue;
      real dx[VEC], dgate[VEC];
#pragma unroll
      for (int k = 0; k < VEC; ++k) {
        const int i = vector * VEC + k;
        const WeightedTerms t(in, weight, args.weight_offset.value, i);
        dx[k] = normalize_backward(t.wdy, t.x_hat, in.rstd, mean_wdy, mean_wdy_x_hat);
        const real dactivated_gate =
            GATE_BEFORE ? dx[k] * in.x[i] : in.dy[i] * math::fma(t.x_hat, t.scaling, bias[i]);
        dgate[k] = dactivated_gate * t.activated_gate.slope;
        if constexpr (GATE_BEFORE) dx[k] *= t.activated_gate.value;
        if constexpr (DTOTAL::PRESENT) dx[k] += in.dtotal[i];
      }
      DX(args, index).store<VEC>(coord.column(vector), dx);
      DRESIDUAL(args, index).store<VEC>(coord.column(vector), dx);
      DGATE(args, index).store<VEC>(coord.column(vector), dgate);
    }
  }

  if (LAST_LAUNCH && !args.column_blocks) {
    store_partial(coord, DWEIGHT(args, index_of(0)), split, dweight);
    store_partial(coord, DBIAS(args, index_of(0)), split, dbias);
  }
}
