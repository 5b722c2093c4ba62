// What all blocks of the row norms' backward pass share.
#include "activation.cuh"
#include "row.cuh"

struct Arguments : Layout {
  i64 segments, segment_rows, splits;  // `splits` blocks share a segment
  i64 column_blocks;
  Number weight_offset;
};

constexpr bool GATE_BEFORE = GATE::PRESENT && GATE_FIRST, GATE_AFTER = GATE::PRESENT && !GATE_FIRST;

// What every pass derives from one element.
struct Terms {
  Activated opening;
  real n, daffine;

  INLINE Terms(real x, real dy, real gate, real mean, real rstd) {
    opening = activate<GATE::PRESENT ? Activation::silu : Activation::none>(gate);
    const real source = GATE_BEFORE ? x * opening.value : x;
    n = (CENTERED ? source - mean : source) * rstd;
    daffine = GATE_AFTER ? dy * opening.value : dy;
  }
};
