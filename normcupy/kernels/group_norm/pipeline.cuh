// The ring in shared memory through which GroupNorm's packs of x and dy pass, DEPTH to a thread.
#include "group_norm/cursor.cuh"

// A thread's place in the ring. Only a GRID_WIDE tile can be longer than the ring and wrap round.
template <int WAY>
class RingPlace {
  static constexpr int X_BYTES = VEC * X::Element::BYTES;
  static constexpr int DY_BYTES = DY::PRESENT ? VEC * DY::Element::BYTES : 0;
  static constexpr int STEP = (X_BYTES + DY_BYTES) * BLOCK, LAST = (DEPTH - 1) * STEP;
  char* ring;
  int offset;

  // x's packs come first, and with SKIPPED = X_BYTES, dy's.
  template <int SKIPPED, class Array>
  INLINE char* slot() const {
    return ring + (offset + SKIPPED * BLOCK + threadIdx.x * VEC * Array::Element::BYTES);
  }

  template <int SKIPPED, class Array>
  INLINE void fill(const Cursor<Array>& from) const {
    constexpr int BYTES = Array::PRESENT ? VEC * Array::Element::BYTES : 0;
    constexpr int PIECE = math::min(VEC * Array::Element::BYTES, 16);
    char* place = slot<SKIPPED, Array>();
    if constexpr (Array::DENSE) {
#pragma unroll
      for (int byte = 0; byte < BYTES; byte += PIECE)
        cp_async<PIECE>(place + byte, from.address + byte);
    } else if constexpr (BYTES < 4) {
      *reinterpret_cast<u16*>(place) = u16(from.load().words[0]);
    } else {
      *reinterpret_cast<decltype(from.load())*>(place) = from.load();
    }
  }

  template <int SKIPPED, class Array>
  INLINE auto take() const {
    AlignedVector<typename Array::Element, VEC> vec{};
    const char* place = slot<SKIPPED, Array>();
    if constexpr (Array::PRESENT && vec.BYTES < 4)
      vec.words[0] = *reinterpret_cast<const u16*>(place);
    else if constexpr (Array::PRESENT) vec = *reinterpret_cast<const decltype(vec)*>(place);
    return vec;
  }

 public:
  INLINE RingPlace(char* ring, u32 step)
      : ring(ring), offset((GRID_WIDE ? step % DEPTH : step) * STEP) {}

  INLINE void advance() {
    const bool wraps = GRID_WIDE && offset == (WAY > 0 ? LAST : 0);
    offset = wraps ? (WAY > 0 ? 0 : LAST) : offset + WAY * STEP;
  }

  // Every request is one group of copies, even an empty one, so that waiting can count them.
  INLINE void request(Cursor<X>& x, Cursor<DY>& dy, bool exists) const {
    if (exists) fill<0>(x), fill<X_BYTES>(dy);
    cp_async_commit();
    x.advance(), dy.advance();
  }

  INLINE auto x() const { return take<0, X>(); }
  INLINE auto dy() const { return take<X_BYTES, DY>(); }
};
