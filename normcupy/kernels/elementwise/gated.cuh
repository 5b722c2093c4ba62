// What both passes of the gated ops share: loading, clamping and activating the two factors. X is
// the gate and UP the other factor, unless they are INTERLEAVED: then X holds both.
#include "include/activation.cuh"
#include "include/fragment.cuh"

struct Arguments : RowArguments {
  Number limit, alpha, up_offset, scale;
};

constexpr int X_VEC = INTERLEAVED ? 2 * VEC : VEC;

struct Factors {
  Activated gate;
  real up;
  bool gate_clamped, up_clamped;
};

struct Halves {
  Fragment<X, X_VEC> x;
  Fragment<UP> other;

  INLINE Halves(const Layout& layout, const ThreadCoord& coord, const Index<RANK>& row)
      : x(coord, X(layout, row)), other(coord, UP(layout, row)) {}

  INLINE Factors factors(const Arguments& args, int i) const {
    real gate = x[INTERLEAVED ? 2 * i : i];
    real up = INTERLEAVED ? x[INTERLEAVED ? 2 * i + 1 : i] : other[i];
    const real limit = args.limit.value;
    const bool gate_clamped = CLAMPED && gate > limit;
    const bool up_clamped = CLAMPED && (up > limit || up < -limit);
    if (gate_clamped) gate = limit;
    if (up_clamped) up = up < 0 ? -limit : limit;
    if constexpr (OFFSET) up += args.up_offset.value;
    return {activate<ACTIVATION>(gate, SCALED ? args.alpha.value : 1), up, gate_clamped,
            up_clamped};
  }
};
