// The states that kernels reduce, and the steps that carry them between threads and blocks. Merges
// happen in a fixed order, so results repeat bit for bit.
#include "include/operand.cuh"

// Gives the identity of T's merge. A state for which that is not all zeros specialises this.
template <class T>
INLINE T empty_state() {
  return {};
}

template <int N>
struct Sums {
  real of[N];

  INLINE void merge(const Sums& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) of[i] += other.of[i];
  }
};

// A Welford state: a mean, and m2, the sum of squared deviations from it. States merge by Chan's
// formula, in which no large terms cancel.
struct Welford {
  real count, mean, m2;

  // The state of the first `count` of N values, where `count` is known to be at least MIN_COUNT.
  template <int N, int MIN_COUNT = N>
  static INLINE Welford of(const real* values, int count = N) {
    if constexpr (N == 1) return {real(count), values[0], values[0] * 0};
    if constexpr (N == 2 && MIN_COUNT == 2) {
      const real half_delta = real(0.5) * (values[1] - values[0]);
      return {2, values[0] + half_delta, half_delta * (values[1] - values[0])};
    }
    real shifted[N], sum = 0, m2 = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      shifted[i] = i > 0 ? values[i] - values[0] : 0;
      if (i > 0 && (i < MIN_COUNT || i < count)) sum += shifted[i];
    }
    const real shift = sum * (MIN_COUNT == N ? real(1) / N : math::rcp(real(math::max(count, 1))));
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (i < MIN_COUNT || i < count) m2 = math::fma(shifted[i] - shift, shifted[i] - shift, m2);
    return {real(count), values[0] + shift, m2};
  }

  // Gives the share that `added` more values would have in the merged mean.
  INLINE real share_of(real added) const {
    return count == 0 ? 1 : added * math::rcp(count + added);
  }

  INLINE void merge(const Welford& other, real share) {
    const real delta = other.mean - mean, move = delta * share;
    m2 = math::fma(move, delta * count, m2 + other.m2);
    mean += move;
    count += other.count;
  }

  INLINE void merge(const Welford& other) { merge(other, share_of(other.count)); }
};

// A butterfly reduction over each aligned group of LANES lanes. The whole warp must call it. A
// ROLLED loop takes a few more cycles to run, and less time to compile.
template <int LANES, bool ROLLED = false, class T>
INLINE T reduce_lanes(T value) {
#pragma unroll(ROLLED ? 1 : 5)
  for (int mask = 1; mask < LANES; mask *= 2) {
    u32 words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (u32& word : words) word = shuffle_xor(word, mask);
    T other;
    memcpy(&other, words, sizeof(T));
    value.merge(other);
  }
  return value;
}

// Reduces COUNT values in shared memory. Every warp does so for itself.
template <int COUNT, class T>
INLINE T reduce_list(const T* list) {
  constexpr int LANES = ceil_power_of_two(COUNT);
  const int lane = threadIdx.x % LANES;
  return reduce_lanes<LANES>(lane < COUNT ? list[lane] : empty_state<T>());
}

// A record is one reduction state in scratch memory, for reductions too wide for a cluster.
template <class T>
INLINE void store_record(char* address, const T& value) {
  u32 words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int i = 0; i < int(sizeof(T)) / 4; ++i) store_global<4>(address + 4 * i, words + i);
}

template <class T>
INLINE T load_record(const char* address) {
  u32 words[sizeof(T) / 4];
#pragma unroll
  for (int i = 0; i < int(sizeof(T)) / 4; ++i) load_global<4>(words + i, address + 4 * i);
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}

// Writes `value` at the offset of `slot` in the shared memory of block `rank` of the cluster.
template <class T>
INLINE void send_record(u64& mbarrier, u32 rank, T& slot, const T& value) {
  u32 words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int i = 0; i < int(sizeof(T)) / 4; ++i)
    st_async(mbarrier, rank, reinterpret_cast<u32*>(&slot) + i, words[i]);
}
