// How kernels see memory: aligned vectors of elements, loaded from and stored to an operand's rows.
#include "include/arithmetic.cuh"

// N elements in their storage dtype, packed into 32-bit registers.
template <class T, int N>
struct AlignedVector {
  static constexpr int SIZE = N, BYTES = N * T::BYTES, WORDS = (BYTES + 3) / 4;
  alignas(math::min(16, 4 * WORDS)) u32 words[WORDS];

  INLINE auto operator[](int i) const {
    const auto value = T::get(words, i);
    if constexpr (IS_WHOLE<decltype(value)>) return value;
    else return real(value);
  }

  // Value is `real`, or for a formula's integers, T::Native.
  template <class Value>
  static INLINE AlignedVector rounded(const Value* values) {
    AlignedVector vec{};
    if constexpr (T::BYTES >= 4) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const auto value = convert<typename T::Native>(values[i]);
        memcpy(vec.words + i * T::BYTES / 4, &value, T::BYTES);
      }
    } else if constexpr (IS_WHOLE<Value>) {
      constexpr u32 BITS = (1 << 8 * T::BYTES) - 1;
#pragma unroll
      for (int i = 0; i < N; ++i)
        vec.words[i * T::BYTES / 4] |= (u32(values[i]) & BITS) << i * T::BYTES % 4 * 8;
    } else {
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        const float low = convert<float>(values[i]);
        const float high = N > 1 ? convert<float>(values[i + 1]) : 0;
        vec.words[i * T::BYTES / 4] |= T::pair(low, high) << i * T::BYTES % 4 * 8;
      }
    }
    return vec;
  }

  // Loads PIECE bytes at offset `byte`. Pieces under 4 bytes are ORed in, so start from zeros.
  template <int PIECE>
  INLINE void load(int byte, const char* address) {
    if constexpr (PIECE >= 4) {
      load_global<PIECE, VOLATILE_LOADS>(words + byte / 4, address);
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
  const auto vec = AlignedVector<T, N>::rounded(values);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = vec[i];
}

template <class T>
INLINE real rounded(real value) {
  return AlignedVector<T, 1>::rounded(&value)[0];
}

// ---- A kernel's only parameter starts with a Layout, which _builder.py packs. Every field is 8
// bytes, so there is no padding.

struct ByteStrides {  // `step` is along the row, and `strides` along the leading axes
  i64 offset, step, strides[RANK];
};

// A row may span several axes that no one stride describes. Its address then jumps by `jump` bytes
// at regular intervals, which we call a fold. `inverse` and `shift` divide a column by the
// interval.
struct PackedFold {
  u64 inverse, shift;
  i64 jump;
};

// Divides a number below 2^31 by an extent.
struct Divisor {
  u32 inverse, shift;
};

// A flat row number, unravelled into an index along each leading axis.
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

// With SHORT_INDEX, the count of rows and all their strides fit an int.
struct Layout {
  char* buffers[BUFFERS];
  ByteStrides views[VIEWS];
  i64 extents[RANK + SIZES];  // of the leading axes, and then the sizes for adapters.cuh
  Divisor divisors[RANK];
  PackedFold folds[math::max(ALL_FOLDS, 1)];

  INLINE i64 adapter_size(int place) const { return extents[RANK + place]; }

  INLINE Index<RANK> index(i64 row) const {
    if constexpr (SHORT_INDEX) {
      Index<RANK> found;
      u32 flat = u32(row);
#pragma unroll
      for (int axis = RANK - 1; axis > 0; --axis) {
        const u32 rest = mul_hi(flat, divisors[axis].inverse) >> divisors[axis].shift;
        found.along[axis] = flat - rest * u32(extents[axis]);
        flat = rest;
      }
      found.along[0] = flat;
      return found;
    } else {
      return {row, extents};
    }
  }

  INLINE char* row_start(int buffer, int view, const Index<RANK>& row) const {
    i64 offset = views[view].offset;
    if constexpr (SHORT_INDEX) {
#pragma unroll
      for (int axis = 0; axis < RANK; ++axis)
        offset = mad_wide(int(row.along[axis]), int(views[view].strides[axis]), offset);
    } else {
      offset += row.offset(views[view].strides);
    }
    return buffers[buffer] + offset;
  }
};

struct alignas(8) Number {
  real value;
};

struct WholeNumber {
  i64 value;
};

// One row of an array. ALIGN is the alignment in bytes of every vector's address and of every fold,
// or 0 for a strided row, whose elements are `step` bytes apart. An absent operand reads as zeros
// and ignores stores.
template <class T, int BUFFER, int VIEW, int ALIGN, int FIRST_FOLD, int FOLDS>
struct Operand {
  using Element = T;
  template <int N>
  using Vector = AlignedVector<T, N>;
  static constexpr bool PRESENT = BUFFER >= 0, DENSE = ALIGN > 0, SIDES_ARE_EQUAL = false;
  static constexpr bool CONTIGUOUS = DENSE && FOLDS == 0;
  static constexpr int OWN_BUFFER = BUFFER, OWN_VIEW = VIEW;
  template <int N>
  static constexpr int PIECE = DENSE ? math::min(ALIGN, N* T::BYTES) : T::BYTES;

  char* start = nullptr;
  i64 step = 0;
  const PackedFold* folds;

  Operand() = default;
  INLINE Operand(const Layout& layout) {
    if constexpr (PRESENT) {
      start = layout.buffers[BUFFER] + layout.views[VIEW].offset;
      step = layout.views[VIEW].step;
    }
    if constexpr (FOLDS > 0) folds = layout.folds + FIRST_FOLD;
  }

  INLINE Operand(const Layout& layout, const Index<RANK>& row) : Operand(layout) {
    if constexpr (PRESENT) start = layout.row_start(BUFFER, VIEW, row);
  }

  // Whether this is the first of the rows that share its address, as a broadcast operand's do.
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
        at += i64(mul_hi(u64(4 * column), folds[i].inverse) >> folds[i].shift) * folds[i].jump;
    }
    return at;
  }

  template <int N>
  INLINE AlignedVector<T, N> load(i64 column) const {
    AlignedVector<T, N> vec{};
    if constexpr (PRESENT) {
      const char* at = address(column);
#pragma unroll
      for (int byte = 0; byte < vec.BYTES; byte += PIECE<N>, at += DENSE ? PIECE<N> : step)
        vec.template load<PIECE<N>>(byte, FOLDS > 0 ? address(column + byte / T::BYTES) : at);
    }
    return vec;
  }

  template <int N, class Value>
  INLINE void store(i64 column, const Value* values) const {
    if constexpr (PRESENT) {
      const auto vec = AlignedVector<T, N>::rounded(values);
      char* at = address(column);
#pragma unroll
      for (int byte = 0; byte < vec.BYTES; byte += PIECE<N>, at += DENSE ? PIECE<N> : step)
        vec.template store<PIECE<N>>(byte, FOLDS > 0 ? address(column + byte / T::BYTES) : at);
    }
  }

  INLINE auto get(i64 column = 0) const { return load<1>(column)[0]; }

  template <class Value>
  INLINE void set(i64 column, Value value) const {
    store<1>(column, &value);
  }
};
