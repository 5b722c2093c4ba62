// The arguments of row_norm_backward.cu, and the terms that all of its paths compute.
#include "include/activation.cuh"
#include "include/fragment.cuh"
#include "include/row_reduce.cuh"

struct Arguments : Layout {
  i64 segments, segment_rows, splits;  // `splits` blocks share a segment
  i64 column_blocks;
  Number weight_offset;
};

constexpr bool GATE_BEFORE = GATE::PRESENT && GATE_FIRST, GATE_AFTER = GATE::PRESENT && !GATE_FIRST;

// The terms of one element. daffine is the gradient of x_hat * weight + bias.
struct Terms {
  Activated activated_gate;
  real x_hat, daffine;

  INLINE Terms(real x, real dy, real gate, real mean, real rstd) {
    activated_gate = activate<GATE::PRESENT ? Activation::silu : Activation::none>(gate);
    const real source = GATE_BEFORE ? x * activated_gate.value : x;
    x_hat = (CENTERED ? source - mean : source) * rstd;
    daffine = GATE_AFTER ? dy * activated_gate.value : dy;
  }
};
