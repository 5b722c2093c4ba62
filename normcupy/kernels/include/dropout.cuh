// Dropout's mask. _formula/dropout.py defines it.
#include "include/thread_coord.cuh"

// An element's row-major index, as the counter of its group of eight and its place in that group.
struct Counter {
  u64 group;
  u32 lane;
};

// An element that is `step` past index `first`, in a vector that may lie across two groups.
struct Straddling {
  u64 first;
  int step;
};

// A counter's operand is never read: an element's index is its address within the buffer. Elements
// that are known to share a group, or two, get the same expression for it, so the compiler draws
// for them once.
template <class Row>
INLINE auto counter_of(const Row& row, const Layout& layout, const ThreadCoord& coord, int i) {
  constexpr int ALIGNED = math::min(Row::template PIECE<VEC>, 8), LONGEST = math::min(VEC, 8);
  constexpr bool STRADDLES = Row::CONTIGUOUS && 2 * ALIGNED < LONGEST;
  constexpr int RUN = STRADDLES ? LONGEST : ALIGNED;
  const i64 column = coord.column(i / VEC) + i % VEC / RUN * RUN;
  const u64 first = row.address(column) - layout.buffers[Row::OWN_BUFFER];
  if constexpr (STRADDLES) return Straddling{first, i % RUN};
  else return Counter{first / 8, (u32(first) & 8 - RUN) | i % RUN};
}

// Adds a shard's offset. If that is a multiple of 8, elements go on sharing their groups.
template <int MULTIPLE>
INLINE Counter moved(Counter counter, u32 low, u32 high) {
  const u64 groups = (u64(high) << 32 | low) / 8;
  if constexpr (MULTIPLE == 8) return {counter.group + groups, counter.lane};
  const u32 lane = counter.lane + low % 8;
  return {counter.group + groups + lane / 8, lane % 8};
}

template <int MULTIPLE>
INLINE Straddling moved(Straddling counter, u32 low, u32 high) {
  return {counter.first + (u64(high) << 32 | (low & -MULTIPLE)), counter.step};
}

// A group's random words.
struct Draw {
  u32 a, b, c = 0, d = 0;

  INLINE Draw(u64 group, u32 key0, u32 key1) : a(u32(group)), b(u32(group >> 32)) {
#pragma unroll
    for (int round = 0; round < 10; ++round) {
      const u32 first = a, second = c;
      a = mul_hi(second, 0xCD9E8D57u) ^ b ^ key0, b = second * 0xCD9E8D57u;
      c = mul_hi(first, 0xD2511F53u) ^ d ^ key1, d = first * 0xD2511F53u;
      key0 += 0x9E3779B9u, key1 += 0xBB67AE85u;
    }
  }

  INLINE bool keeps(u32 lane, int threshold) const {
    const u32 word = lane & 4 ? (lane & 2 ? d : c) : (lane & 2 ? b : a);
    return (lane & 1 ? word << 16 | word >> 16 : word) >= u32(threshold) * 2;
  }
};

INLINE bool is_kept(Counter counter, int threshold, u32 key0, u32 key1) {
  return Draw(counter.group, key0, key1).keeps(counter.lane, threshold);
}

INLINE bool is_kept(Straddling counter, int threshold, u32 key0, u32 key1) {
  // A peeled row's first vector may start below index 0, so the sum must wrap before the division.
  const Draw draws[] = {{counter.first / 8, key0, key1}, {(counter.first + 8) / 8, key0, key1}};
  u32 kept = 0;
#pragma unroll
  for (int lane = 0; lane < 15; ++lane) kept |= draws[lane / 8].keeps(lane % 8, threshold) << lane;
  return kept >> counter.first % 8 & 1 << counter.step;
}
