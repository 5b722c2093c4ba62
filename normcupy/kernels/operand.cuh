// How kernels see memory: packs of elements, read from and written to the rows of an operand.
#include "arithmetic.cuh"

// N elements as they lie in memory, in whole registers.
template <class T, int N>
struct Pack {
  static constexpr int SIZE = N, BYTES = N * T::BYTES, WORDS = (BYTES + 3) / 4;
  alignas(lesser(16, 4 * WORDS)) u32 words[WORDS];

  INLINE real operator[](int i) const { return real(T::get(words, i)); }

  static INLINE Pack rounded(const real* values) {
    Pack pack{};
    if constexpr (T::BYTES >= 4) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const auto value = typename T::Native(values[i]);
        memcpy(pack.words + i * T::BYTES / 4, &value, T::BYTES);
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; i += 2)
        pack.words[i * T::BYTES / 4] |= T::pair(float(values[i]), N > 1 ? float(values[i + 1]) : 0)
                                        << i * T::BYTES % 4 * 8;
    }
    return pack;
  }

  // The PIECE bytes from `byte` on. Loading starts from a pack of zeros.
  template <int PIECE>
  INLINE void load(int byte, const char* address) {
    if constexpr (PIECE >= 4) {
      load_global<PIECE, PINNED_LOADS>(words + byte / 4, address);
    } else {
      u32 piece;
      load_global<PIECE>(&piece, address);
      words[byte / 4] |= piece << byte % 4 * 8;
    }
  }

  template <int PIECE, bool STREAMING = false>
  INLINE void store(int byte, char* address) const {
    const u32 piece = words[byte / 4] >> byte % 4 * 8;
    store_global<PIECE, STREAMING>(address, PIECE >= 4 ? words + byte / 4 : &piece);
  }
};

template <class T, int N>
INLINE void round_to(real* values) {
  const auto pack = Pack<T, N>::rounded(values);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = pack[i];
}

// ---- Every kernel's one parameter. All fields are 8 bytes, so Python packs it with no padding.

struct View {  // in bytes
  i64 offset, step, strides[RANK];
};

// A row whose axes do not merge into one jumps by so many bytes after every so many columns.
// `inverse` and `shift` divide by that period; see _builder.py.
struct Fold {
  u64 inverse, shift;
  i64 jump;
};

struct Layout {
  char* buffers[BUFFERS];
  View views[VIEWS];
  i64 extents[RANK];
  Fold folds[greater(ALL_FOLDS, 1)];
};

struct alignas(8) Number {
  real value;
};

// The index along each of a row's leading axes.
template <int AXES>
struct Index {
  i64 along[AXES];

  Index() = default;
  INLINE Index(i64 flat, const i64* extents) {
#pragma unroll
    for (int axis = AXES - 1; axis > 0; --axis) {
      const i64 extent = extents[axis];
      const i64 rest = (flat | extent) >> 32 ? flat / extent : u32(flat) / u32(extent);
      along[axis] = flat - rest * extent;
      flat = rest;
    }
    along[0] = flat;
  }

  INLINE i64 offset(const i64* strides) const {
    i64 sum = 0;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) sum += along[axis] * strides[axis];
    return sum;
  }
};

// One row of an array. ALIGN is the alignment of every pack's address and of every fold, or 0 for a
// row whose elements are `step` bytes apart. An absent operand reads as zeros and ignores stores.
template <class T, int BUFFER, int VIEW, int ALIGN, int FIRST_FOLD, int FOLDS>
struct Operand {
  using Element = T;
  static constexpr bool PRESENT = BUFFER >= 0, DENSE = ALIGN > 0;
  template <int N>
  static constexpr int PIECE = DENSE ? lesser(ALIGN, N* T::BYTES) : T::BYTES;

  char* start = nullptr;
  i64 step = 0;
  const Fold* folds;

  Operand() = default;
  INLINE Operand(const Layout& layout) {
    if constexpr (PRESENT) {
      start = layout.buffers[BUFFER] + layout.views[VIEW].offset;
      step = layout.views[VIEW].step;
    }
    if constexpr (FOLDS > 0) folds = layout.folds + FIRST_FOLD;
  }

  INLINE Operand(const Layout& layout, const Index<RANK>& row) : Operand(layout) {
    if constexpr (PRESENT) start += row.offset(layout.views[VIEW].strides);
  }

  // Whether no earlier row has the same address, where the operand is broadcast.
  static INLINE bool first_at(const Layout& layout, const Index<RANK>& row) {
    bool first = true;
    if constexpr (PRESENT) {
#pragma unroll
      for (int axis = 0; axis < RANK; ++axis)
        first &= row.along[axis] == 0 || layout.views[VIEW].strides[axis] != 0;
    }
    return first;
  }

  INLINE char* address(i64 column) const {
    char* at = start + column * (DENSE ? T::BYTES : step);
    if constexpr (FOLDS > 0) {
#pragma unroll
      for (int i = 0; i < FOLDS; ++i)
        at += i64(product_high(4 * column, folds[i].inverse) >> folds[i].shift) * folds[i].jump;
    }
    return at;
  }

  template <int N>
  INLINE Pack<T, N> load(i64 column) const {
    Pack<T, N> pack{};
    if constexpr (PRESENT) {
      const char* at = address(column);
#pragma unroll
      for (int byte = 0; byte < pack.BYTES; byte += PIECE<N>, at += DENSE ? PIECE<N> : step)
        pack.template load<PIECE<N>>(byte, FOLDS > 0 ? address(column + byte / T::BYTES) : at);
    }
    return pack;
  }

  template <int N>
  INLINE void store(i64 column, const real* values) const {
    if constexpr (PRESENT) {
      const auto pack = Pack<T, N>::rounded(values);
      char* at = address(column);
#pragma unroll
      for (int byte = 0; byte < pack.BYTES; byte += PIECE<N>, at += DENSE ? PIECE<N> : step)
        pack.template store<PIECE<N>>(byte, FOLDS > 0 ? address(column + byte / T::BYTES) : at);
    }
  }

  INLINE real get(i64 column = 0) const { return load<1>(column)[0]; }
  INLINE void set(i64 column, real value) const { store<1>(column, &value); }
};
