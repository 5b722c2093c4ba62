// The row norms' gradients. Teams are persistent: each walks down the rows of one segment (a run
// of rows that share their weight and bias) and keeps the parameters' gradients in registers.
#include "row_parameter_sums.cuh"

constexpr bool NEEDS_MEANS = DX::PRESENT || DRESIDUAL::PRESENT || (GATE_BEFORE && DGATE::PRESENT);

struct Inputs {
  Share<X> x;
  Share<DY> dy;
  Share<GATE> gate;
  Share<DTOTAL> dtotal;
  real mean, rstd;

  Inputs() = default;
  INLINE Inputs(const Layout& layout, const Seat& seat, const Index<RANK>& row)
      : x(seat, X(layout, row)),
        dy(seat, DY(layout, row)),
        gate(seat, GATE(layout, row)),
        dtotal(seat, DTOTAL(layout, row)),
        mean(MEAN(layout, row).get()),
        rstd(RSTD(layout, row).get()) {}

  static INLINE void prefetch(const Layout& layout, const Seat& seat, const Index<RANK>& row) {
    seat.prefetch<32>(X(layout, row)), seat.prefetch<32>(DY(layout, row));
    seat.prefetch<32>(GATE(layout, row)), seat.prefetch<32>(DTOTAL(layout, row));
    if (seat.lane == 0) {
      if constexpr (CENTERED) prefetch_to_l2(MEAN(layout, row).start);
      prefetch_to_l2(RSTD(layout, row).start);
    }
  }
};

struct WeightedTerms : Terms {
  real scaling, g;

  INLINE WeightedTerms(const Inputs& in, const Share<WEIGHT>& weight, real weight_offset, int i)
      : Terms(in.x[i], in.dy[i], in.gate[i], in.mean, in.rstd),
        scaling(WEIGHT::PRESENT ? weight[i] + weight_offset : 1),
        g(daffine * scaling) {}
};

extern "C" __global__ void __launch_bounds__(BLOCK, MIN_BLOCKS)
    row_norm_backward(const __grid_constant__ Arguments args) {
  if constexpr (WHOLE_DWEIGHT::PRESENT || WHOLE_DBIAS::PRESENT) {
    if (blockIdx.x >= args.splits) return sum_columns(args, blockIdx.x - u32(args.splits));
  }
  const Seat seat;
  const u32 block = blockIdx.x / PARTS, split = block / u32(args.segments);
  const i64 segment_start = block % u32(args.segments) * args.segment_rows;
  const i64 last = args.segment_rows - 1, stride = args.splits * ROWS, place = seat.team % ROWS;
  const auto index_of = [&](i64 row) { return Index<RANK>(segment_start + row, args.extents); };
  const auto prefetch = [&](i64 row) {
    if (PREFETCH_ROWS > 0 && row <= last) Inputs::prefetch(args, seat, index_of(row));
  };
  RowReduction<Sums<CENTERED ? 2 : 1>, 0> reduce;
  announce_mailboxes();

  i64 first = i64(split) * ROWS;
#pragma unroll 1
  for (int ahead = 0; ahead < PREFETCH_ROWS; ++ahead) prefetch(first + place + ahead * stride);
  wait_for_earlier_kernels();
  let_later_kernels_start();
  Share<WEIGHT> weight(seat, WEIGHT(args, index_of(0)));
  Share<BIAS> bias(seat, BIAS(args, index_of(0)));
  Inputs next;
  if constexpr (LOOKAHEAD) next = Inputs(args, seat, index_of(lesser(first + place, last)));
  wait_for_mailboxes();

  real dweight[HELD] = {}, dbias[HELD] = {};
  for (; first <= last; first += stride) {
    const bool active = ROWS == 1 || first + place <= last;
    const i64 row = active ? first + place : last;
    const Index<RANK> index = index_of(row);
    const Inputs in = LOOKAHEAD ? next : Inputs(args, seat, index);
    if (LOOKAHEAD && first + stride <= last)
      next = Inputs(args, seat, index_of(lesser(row + stride, last)));
    prefetch(row + PREFETCH_ROWS * stride);
    weight.forget_values(), bias.forget_values();  // packed, they take half the registers

    // ---- First pass: the row's two means, and the parameters' gradients.
    Sums<CENTERED ? 2 : 1> sums{};
    if (active) {
#pragma unroll
      for (int vector = 0; vector < VECTORS; ++vector) {
        if (!seat.holds(vector)) continue;
#pragma unroll
        for (int i = vector * VEC; i < (vector + 1) * VEC; ++i) {
          const WeightedTerms t(in, weight, args.weight_offset.value, i);
          sums.of[0] = mul_add(t.g, t.n, sums.of[0]);
          if constexpr (CENTERED) sums.of[CENTERED] += t.g;
          dweight[i] = mul_add(t.daffine, t.n, dweight[i]);
          dbias[i] += t.daffine;
        }
      }
    }
    if constexpr (NEEDS_MEANS) sums = reduce(sums, args, segment_start + row);
    if (!LAST_STAGE || !active) continue;
    const real mean_gn = sums.of[0] * (real(1) / WIDTH);
    const real mean_g = CENTERED ? sums.of[CENTERED] * (real(1) / WIDTH) : 0;

    // ---- Second pass: the gradients of the row's own elements.
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) {
      if (!seat.holds(vector)) continue;
      real dx[VEC], dgate[VEC];
#pragma unroll
      for (int k = 0; k < VEC; ++k) {
        const int i = vector * VEC + k;
        const WeightedTerms t(in, weight, args.weight_offset.value, i);
        dx[k] = normalize_backward(t.g, t.n, in.rstd, mean_g, mean_gn);
        const real dopening =
            GATE_BEFORE ? dx[k] * in.x[i] : in.dy[i] * mul_add(t.n, t.scaling, bias[i]);
        dgate[k] = dopening * t.opening.slope;
        if constexpr (GATE_BEFORE) dx[k] *= t.opening.value;
        if constexpr (DTOTAL::PRESENT) dx[k] += in.dtotal[i];
      }
      DX(args, index).store<VEC>(seat.column(vector), dx);
      DRESIDUAL(args, index).store<VEC>(seat.column(vector), dx);
      DGATE(args, index).store<VEC>(seat.column(vector), dgate);
    }
  }

  if (LAST_STAGE && !args.column_blocks) {
    store_partial(seat, DWEIGHT(args, index_of(0)), split, dweight);
    store_partial(seat, DBIAS(args, index_of(0)), split, dbias);
  }
}
