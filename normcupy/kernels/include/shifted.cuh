// Wide accesses to a row that may start anywhere, as those of an odd width do. A thread holds the
// same columns wherever its row starts, so that sums come out the same. Memory moves in aligned
// chunks, whose bytes are shifted in registers. README.md has a picture.
#include "include/thread_coord.cuh"

template <class Row>
constexpr int VECTOR_BYTES = VEC * Row::Element::BYTES;

template <class Row>
constexpr bool IS_SHIFTED = TAIL && Row::PRESENT && Row::CONTIGUOUS && VECTOR_BYTES<Row> >= 4 &&
                            Row::template PIECE<VEC> < math::min(VECTOR_BYTES<Row>, 16);

// Whether a warp's threads hold adjacent vectors of one row.
constexpr bool WARPS_SHARE_ROWS = THREADS % 32 == 0 && !COLUMN_MAJOR && !PEELED;

// A vector's words, and the CHUNK bytes that follow them.
template <class Row, int CHUNK>
struct Window {
  using Vector = typename Row::template Vector<VEC>;
  static constexpr int WORDS = Vector::WORDS;
  u32 words[WORDS + CHUNK / 4] = {};

  // Gives the vector that starts `bytes` in. Registers cannot be indexed, so the words move by one
  // bit of that number at a time.
  INLINE Vector from(u32 bytes) {
    bytes &= CHUNK - math::min(Row::template PIECE<VEC>, CHUNK);
#pragma unroll
    for (int step = CHUNK / 8; step > 0; step /= 2) {
#pragma unroll
      for (int i = 0; i < WORDS + step; ++i)
        words[i] = bytes & 4 * step ? words[i + step] : words[i];
    }
    Vector vec;
#pragma unroll
    for (int i = 0; i < WORDS; ++i)
      vec.words[i] = u32((u64(words[i + 1]) << 32 | words[i]) >> bytes % 4 * 8);
    return vec;
  }
};

// It gives zeros for a vector at an end of the row, whose chunks would reach outside.
template <class Row>
INLINE auto load_shifted(const ThreadCoord& coord, const Row& row, int vector) {
  constexpr int CHUNK = math::min(VECTOR_BYTES<Row>, 8);  // 16 took longer
  const u32 bytes = u64(row.address(-coord.lead)) % CHUNK;
  Window<Row, CHUNK> window;
  if (coord.is_inside(vector, 1)) {
#pragma unroll
    for (int byte = 0; byte <= VECTOR_BYTES<Row>; byte += CHUNK)
      load_global<CHUNK>(window.words + byte / 4, row.address(coord.column(vector)) - bytes + byte);
  }
  return window.from(bytes);
}

// Each lane stores the end of its own vector with the start of the next lane's. The last lane gets
// the first one's start, so its elements lie at both ends of the warp's columns. A lane stores
// each.
template <class Row, class Value>
INLINE void store_shifted(const ThreadCoord& coord, const Row& row, int vector,
                          const Value* values) {
  constexpr int BYTES = Row::Element::BYTES, CHUNK = math::min(VECTOR_BYTES<Row>, 16);
  using Vector = typename Row::template Vector<VEC>;
  const int lane = threadIdx.x % 32, bytes = -u64(row.start) % CHUNK, skipped = bytes / BYTES;
  const Vector own = Vector::rounded(values);
  Window<Row, CHUNK> window;
#pragma unroll
  for (int i = 0; i < Vector::WORDS + CHUNK / 4; ++i)
    window.words[i] = i < Vector::WORDS
                          ? own.words[i]
                          : shuffle_xor(own.words[i - Vector::WORDS], lane ^ (lane + 1) % 32);
  const Vector moved = window.from(bytes);

  const i64 column = coord.column(vector) + skipped;
  const bool is_full = vector < FULL_VECTORS;
  if (lane < 31 && (is_full || column + VEC <= WIDTH)) {
#pragma unroll
    for (int byte = 0; byte < Vector::BYTES; byte += CHUNK)
      moved.template store<CHUNK>(byte, row.address(column) + byte);
  } else if (lane < 31 && column < WIDTH) {
#pragma unroll
    for (int i = 0; i < VEC - 1; ++i)
      if (column + i < WIDTH) moved.template store<BYTES>(i * BYTES, row.address(column + i));
  }

  constexpr int PARTS = (BYTES + 3) / 4;
  u32 element[PARTS] = {};
#pragma unroll
  for (int i = 0; i < Vector::WORDS; ++i) {
    const u32 word = shuffle_xor(moved.words[i], lane ^ 31);
    if (i < PARTS || i / PARTS == lane * BYTES / (4 * PARTS)) element[i % PARTS] = word;
  }
  element[0] >>= lane * BYTES % 4 * 8;
  const i64 own_column =
      coord.column(vector) - lane * VEC + (31 * VEC + skipped + lane) % (32 * VEC);
  if (lane < VEC && (is_full || own_column < WIDTH))
    store_global<BYTES>(row.address(own_column), element);
}
