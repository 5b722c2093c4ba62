// A cursor walks through a thread's vectors in an image, forwards (DIRECTION 1) or backwards (-1).
// It advances by addition, since computing each address afresh would take a third of the loop's
// instructions.
#include "include/operand.cuh"

// In a DENSE image, a vector is contiguous and moves in one access.
template <class Array, bool WHOLE = Array::DENSE>
struct Cursor {
  char* address;
  i64 gap;  // to the next vector, in bytes

  template <int DIRECTION>
  INLINE Cursor from(int step) const {
    return {address + step * gap, DIRECTION * gap};
  }
  INLINE void advance() { address += gap; }

  INLINE void prefetch() const {
    if constexpr (Array::PRESENT) prefetch_to_l2(address);
  }

  template <int N>
  INLINE void store(const real (&values)[N]) const {
    if constexpr (Array::PRESENT) {
      const auto vec = AlignedVector<typename Array::Element, N>::rounded(values);
      constexpr int PIECE = math::min(N * Array::Element::BYTES, 16);
#pragma unroll
      for (int byte = 0; byte < vec.BYTES; byte += PIECE)
        vec.template store<PIECE, GRID_WIDE>(byte, address + byte);
    }
  }
};

// In any other image, elements are gathered and scattered one at a time.
template <class Array>
struct Cursor<Array, false> {
  static constexpr int BYTES = Array::Element::BYTES;
  Array channel;  // the thread's first channel
  i64 channel_bytes, position;
  i64 gap;  // in positions

  template <int DIRECTION>
  INLINE Cursor from(int step) const {
    return {channel, channel_bytes, position + step * gap, DIRECTION * gap};
  }
  INLINE void advance() { position += gap; }
  INLINE void prefetch() const {}

  INLINE char* element(int i) const {
    return CHANNELS_LAST ? channel.address(position) + i * channel_bytes
                         : channel.address(position + i);
  }

  INLINE auto load() const {
    AlignedVector<typename Array::Element, VEC> vec{};
#pragma unroll
    for (int i = 0; i < VEC; ++i) vec.template load<BYTES>(i * BYTES, element(i));
    return vec;
  }

  template <int N>
  INLINE void store(const real (&values)[N]) const {
    const auto vec = AlignedVector<typename Array::Element, N>::rounded(values);
#pragma unroll
    for (int i = 0; i < N; ++i) vec.template store<BYTES>(i * BYTES, element(i));
  }
};
