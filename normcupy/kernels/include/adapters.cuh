// Operands whose rows or columns are not simply those of x. Each wraps another operand.
#include "include/operand.cuh"

// A row that has one element for every two columns.
template <class Row>
struct Doubled : Row {
  template <int N>
  struct Vector : Row::template Vector<(N + 1) / 2> {
    using Half = typename Row::template Vector<(N + 1) / 2>;
    INLINE auto operator[](int i) const { return Half::operator[](i / 2); }
  };

  using Row::Row;
  INLINE char* address(i64 column) const { return Row::address(column >> 1); }

  template <int N>
  INLINE Vector<N> load(i64 column) const {
    return {Row::template load<(N + 1) / 2>(column >> 1)};
  }

  template <int N, class Value>
  INLINE void store(i64 column, const Value* values) const {
    Value evens[(N + 1) / 2];
#pragma unroll
    for (int i = 0; i < N; i += 2) evens[i / 2] = values[i];
    Row::template store<(N + 1) / 2>(column >> 1, evens);
  }

  INLINE auto get(i64 column = 0) const { return load<1>(column)[0]; }
  INLINE void set(i64 column, real value) const { store<1>(column, &value); }
};

// Two arrays as if they were concatenated along a leading AXIS, as q and k are along their heads.
// Row is the first array, and BUFFER and VIEW locate the second. SIZE gives the first one's length.
template <class Row, int AXIS, int BUFFER, int VIEW, int SIZE>
struct Either : Row {
  INLINE Either(const Layout& layout, const Index<RANK>& row) {
    const bool second = row.along[AXIS] >= layout.adapter_size(SIZE);
    const int view = second ? VIEW : Row::OWN_VIEW;
    this->start = layout.row_start(second ? BUFFER : Row::OWN_BUFFER, view, row);
    this->step = layout.views[view].step;
  }
};

template <int WIDTH_IN_BYTES, bool SIGNED>
struct Integer {
  static constexpr int BYTES = WIDTH_IN_BYTES;

  // A negative value comes out as 2^63 or more.
  static INLINE u64 value(const u32* words) {
    if constexpr (BYTES == 8) return words[0] | u64(words[1]) << 32;
    else return SIGNED && words[0] >> (8 * BYTES - 1) ? ~u64(0) : words[0];
  }
};

// A row's index into RoPE's tables, whose length SIZE gives. A formula multiplies its result by
// get(), which is 1, or NaN if the index is out of range.
template <class Row, int SIZE>
struct Position : Row {
  u64 length;

  INLINE Position(const Layout& layout, const Index<RANK>& row)
      : Row(layout, row), length(layout.adapter_size(SIZE)) {}
  INLINE u64 value() const { return Row::Element::value(Row::template load<1>(0).words); }
  INLINE real get() const { return bit_cast<float>(value() < length ? 0x3f800000u : 0x7fc00000u); }
};

// The row of a table that a Position selects, or zeros if that is out of range. SIZE gives the
// bytes between rows. Only `load` reads the position, since nothing may be read before the PDL
// wait, and operands are constructed earlier.
template <class Row, class Positions, int SIZE>
struct Gathered : Row {
  static constexpr bool DENSE = false;  // so that it is not prefetched
  Positions position;
  i64 stride;

  INLINE Gathered(const Layout& layout, const Index<RANK>& row)
      : Row(layout, row), position(layout, row), stride(layout.adapter_size(SIZE)) {}

  template <int N>
  INLINE typename Row::template Vector<N> load(i64 column) const {
    const u64 found = position.value();
    if (found >= position.length) return {};
    Row row = *this;
    row.start += i64(found) * stride;
    return row.template load<N>(column);
  }
};

// RoPE's cos or sin, indexed by x's columns. The table has an element for each rotated channel, or
// if HALVED, for each pair. Other channels read as zeros. If x's row holds several heads, their
// elements lie STEP apart in the table.
template <class Row, bool HALVED, i64 STEP>
struct Table : Row {
  static constexpr bool SIDES_ARE_EQUAL = HALVED;
  using Row::Row;

  template <class Count>
  static INLINE i64 place_of(Count column) {
    constexpr Count PERIOD = math::max<i64>(PAIR_PERIOD, 1);
    const Count period = WIDTH > PAIR_PERIOD ? column / PERIOD : 0;
    const Count channel = column - period * PERIOD, run = PAIR_DISTANCE;
    if (PAIR_SPAN < PAIR_PERIOD && channel >= Count(PAIR_SPAN)) return -1;
    return i64(period) * STEP + (HALVED && channel >= run ? channel - run : channel);
  }

  static INLINE i64 place(i64 column) {
    return WIDTH < 1 << 30 ? place_of(u32(column)) : place_of(column);
  }

  INLINE char* address(i64 column) const { return Row::address(math::max<i64>(place(column), 0)); }

  template <int N>
  INLINE typename Row::template Vector<N> load(i64 column) const {
    const i64 at = place(column);
    if (PAIR_SPAN < PAIR_PERIOD && at < 0) return {};
    return Row::template load<N>(at);
  }
};
