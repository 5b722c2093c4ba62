// A panel is the TILES x 8 adjacent rows of a weight that a block multiplies at once, to give as
// many columns of the product. A block walks along it in batches, in each of which a thread has
// DEPTH vectors of each tile in flight. Four lanes share a row of a tile.
#include "include/reduce.cuh"

constexpr int WARPS = BLOCK / 32, COLUMNS = 8 * TILES;
constexpr int BATCH = WARPS * DEPTH * 4 * VEC, BATCHES = (WIDTH + BATCH - 1) / BATCH;

template <class...>
struct List {};

template <class A, class B>
constexpr bool IS_SAME = false;
template <class A>
constexpr bool IS_SAME<A, A> = true;

// Gives the place along the row of one of this thread's vectors.
INLINE i64 place_in_row(int batch, int vector) {
  const u32 first = (threadIdx.x / 32 * DEPTH * 4 + threadIdx.x % 4) * VEC;
  return i64(BATCHES > 1 ? batch : 0) * BATCH + first + vector * 4 * VEC;
}

INLINE bool is_in_row(i64 place) { return WIDTH % BATCH == 0 || place < WIDTH; }

// On tensor cores a lane reads one row of h. Rows past the last repeat it, and are never stored.
INLINE int row_of_lane(i64 rows) {
  return ROWS > 1 ? math::min<int>(threadIdx.x % 32 / 4, rows - 1) : 0;
}

template <class Weight>
class Panel {
  using Vector = typename Weight::template Vector<VEC>;
  static constexpr bool IS_ALIGNED = Weight::template PIECE<VEC> == 16 && Vector::BYTES == 16;
  Vector vectors[DEPTH][TILES];
  // On tensor cores these are two columns of the lane's row of h, and otherwise, for each row of h,
  // the lane's share of its own column.
  real sums[TILES][TENSOR_CORES ? 2 : ROWS];

  static INLINE Weight row_at(const Layout& layout, i64 row) {
    Index<RANK> index{};
    index.along[0] = row;
    return Weight(layout, index);
  }

  // Gives the lane's row of a tile. Rows past the last repeat it, and are never stored.
  static INLINE Weight own_row(const Layout& layout, i64 height, i64 first, int tile) {
    const i64 row = first + tile * 8 + threadIdx.x % 32 / 4;
    return row_at(layout, height % COLUMNS ? math::min(row, height - 1) : row);
  }

 public:
  INLINE void compute_addresses(const Layout& layout, i64 height, i64 first) const {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      compute_now(own_row(layout, height, first, tile).address(place_in_row(0, 0)));
  }

  // Thread i prefetches row i.
  INLINE void prefetch(const Layout& layout, i64 height, i64 first) const {
    if (IS_ALIGNED && first + threadIdx.x < height)
      prefetch_range_to_l2(row_at(layout, first + threadIdx.x).address(0),
                           u32(WIDTH) * Weight::Element::BYTES);
  }

  INLINE void load(const Layout& layout, i64 height, i64 first, int batch) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      const Weight row = own_row(layout, height, first, tile);
#pragma unroll
      for (int vector = 0; vector < DEPTH; ++vector) {
        const i64 place = place_in_row(batch, vector);
        if (!is_in_row(place)) vectors[vector][tile] = {};
        else if constexpr (IS_ALIGNED) load_once(vectors[vector][tile].words, row.address(place));
        else vectors[vector][tile] = row.template load<VEC>(place);
      }
    }
  }

  INLINE void clear() {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
#pragma unroll
      for (real& sum : sums[tile]) sum = 0;
    }
  }

  // The tensor cores take each vector in two halves. Any order of the row's elements serves, as
  // long as both factors have the same.
  template <class Values>
  INLINE void multiply(const Values& h, int vector, int row) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      const Vector& weights = vectors[vector][tile];
      if constexpr (TENSOR_CORES) {
        constexpr bool BFLOAT16 = IS_SAME<typename Weight::Element, bfloat16>;
        mma<BFLOAT16>(sums[tile], h.words, weights.words);
        mma<BFLOAT16>(sums[tile], h.words + 2, weights.words + 2);
      } else {
#pragma unroll
        for (int i = 0; i < VEC; ++i)
          sums[tile][row] = math::fma(h[i], weights[i], sums[tile][row]);
      }
    }
  }

  // Writes the warp's sums, as a matrix of ROWS x COLUMNS.
  INLINE void write(real* target) const {
    const int four = threadIdx.x % 32 / 4, in_four = threadIdx.x % 4;
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
#pragma unroll
      for (int i = 0; i < (TENSOR_CORES ? 2 : ROWS); ++i) {
        if constexpr (TENSOR_CORES) {
          if (four < ROWS) target[four * COLUMNS + tile * 8 + in_four * 2 + i] = sums[tile][i];
        } else {
          const real sum = reduce_lanes<4>(Sums<1>{sums[tile][i]}).of[0];
          if (in_four == 0) target[i * COLUMNS + tile * 8 + four] = sum;
        }
      }
    }
  }
};

// Successive panels alternate between two buffers, so each needs only one barrier.
struct WarpSums {
  real of[2][MOST_WEIGHTS][WARPS][ROWS * COLUMNS];
};

// One panel of each of a branch's weights.
template <class... Weights>
struct Panels : Panel<Weights>... {
  INLINE void compute_addresses(const Layout& layout, i64 height, i64 first) const {
    (Panel<Weights>::compute_addresses(layout, height, first), ...);
  }

  INLINE void prefetch(const Layout& layout, i64 height, i64 first) const {
    (Panel<Weights>::prefetch(layout, height, first), ...);
  }

  INLINE void load(const Layout& layout, i64 height, i64 first, int batch) {
    (Panel<Weights>::load(layout, height, first, batch), ...);
  }

  INLINE void clear() { (Panel<Weights>::clear(), ...); }

  template <class Arguments, class Input>
  INLINE void multiply(const Arguments& args, const Input& input, int batch) {
#pragma unroll
    for (int vector = 0; vector < DEPTH; ++vector) {
#pragma unroll
      for (int row = 0; row < (TENSOR_CORES ? 1 : ROWS); ++row) {
        if (row > 0 && row >= args.rows) continue;
        const auto h = input.get(args, TENSOR_CORES ? row_of_lane(args.rows) : row, batch, vector);
        (Panel<Weights>::multiply(h, vector, row), ...);
      }
    }
  }

  // Adds up the warps' sums in a fixed order. Thread i gets element i of each weight's matrix.
  INLINE void add_up(real* products, int buffer, bool is_wanted) const {
    auto& sums = block_shared<WarpSums>().of[buffer];
    int weight = 0;
    (Panel<Weights>::write(sums[weight++][threadIdx.x / 32]), ...);
    sync_block();
    if (!is_wanted) return;
#pragma unroll
    for (int i = 0; i < int(sizeof...(Weights)); ++i) {
      products[i] = sums[i][0][threadIdx.x];
#pragma unroll
      for (int warp = 1; warp < WARPS; ++warp) products[i] += sums[i][warp][threadIdx.x];
    }
  }
};
