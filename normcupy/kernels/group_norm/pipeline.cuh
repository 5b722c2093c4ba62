// The cp_async pipeline that brings x and dy into shared memory. Each of its STAGES holds one
// vector of x and one of dy for every thread. A thread reads only what it copied, so no barrier is
// needed.
#include "group_norm/cursor.cuh"

// Points at one stage. Only a GRID_WIDE tile can have more steps than stages, and so wrap round.
template <int DIRECTION>
class PipelineState {
  static constexpr int X_BYTES = VEC * X::Element::BYTES;
  static constexpr int DY_BYTES = DY::PRESENT ? VEC * DY::Element::BYTES : 0;
  static constexpr int STEP = (X_BYTES + DY_BYTES) * BLOCK;
  char* buffer;
  u32 offset;  // of the thread's vector of x

  // A stage holds the block's vectors of x, and then those of dy. SKIPPED is each thread's bytes in
  // the arrays before this one: 0 for x, and X_BYTES for dy.
  template <int SKIPPED, class Array>
  INLINE char* slot() const {
    constexpr u32 WIDER = u32(VEC * Array::Element::BYTES - X_BYTES);  // It may wrap round.
    return buffer + (offset + threadIdx.x * WIDER) + SKIPPED * BLOCK;
  }

  template <int SKIPPED, class Array>
  INLINE void fill(const Cursor<Array>& from) const {
    constexpr int BYTES = Array::PRESENT ? VEC * Array::Element::BYTES : 0;
    constexpr int PIECE = math::min(VEC * Array::Element::BYTES, 16);
    char* address = slot<SKIPPED, Array>();
    if constexpr (Array::DENSE) {
#pragma unroll
      for (int byte = 0; byte < BYTES; byte += PIECE)
        cp_async<PIECE>(address + byte, from.address + byte);
    } else if constexpr (BYTES < 4) {
      *reinterpret_cast<u16*>(address) = u16(from.load().words[0]);
    } else {
      *reinterpret_cast<decltype(from.load())*>(address) = from.load();
    }
  }

  template <int SKIPPED, class Array>
  INLINE auto take() const {
    AlignedVector<typename Array::Element, VEC> vec{};
    const char* address = slot<SKIPPED, Array>();
    if constexpr (Array::PRESENT && vec.BYTES < 4)
      vec.words[0] = *reinterpret_cast<const u16*>(address);
    else if constexpr (Array::PRESENT) vec = *reinterpret_cast<const decltype(vec)*>(address);
    return vec;
  }

 public:
  INLINE PipelineState(char* buffer, u32 step)
      : buffer(buffer), offset((GRID_WIDE ? step % STAGES : step) * STEP + threadIdx.x * X_BYTES) {}

  // Of the two unsigned offsets, the one that lies outside the buffer is the larger.
  INLINE void advance() {
    offset += u32(DIRECTION * STEP);
    if constexpr (GRID_WIDE) offset = math::min(offset, offset - u32(DIRECTION * STAGES * STEP));
  }

  // Every request commits one group, even an empty one, because cp_async_wait counts groups.
  INLINE void request(Cursor<X>& x, Cursor<DY>& dy, bool exists) const {
    if (exists) fill<0>(x), fill<X_BYTES>(dy);
    cp_async_commit();
    x.advance(), dy.advance();
  }

  INLINE auto x() const { return take<0, X>(); }
  INLINE auto dy() const { return take<X_BYTES, DY>(); }
};
