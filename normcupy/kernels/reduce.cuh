// What kernels reduce, and the steps that carry it between threads and blocks.
// Each kind is all zeros when empty, and is always merged in the same order.
#include "operand.cuh"

template <int N>
struct Sums {
  real of[N];

  INLINE void merge(const Sums& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) of[i] += other.of[i];
  }
};

// The largest magnitude, passing over NaN.
struct Peak {
  float value;

  INLINE void merge(const Peak& other) { value = fmaxf(value, other.value); }
};

// A mean and the squared deviations from it, merged by Chan's rule: no large terms ever cancel.
struct Moments {
  real count, mean, squares;

  // Of the first `count` of N values; `count` is at least SURE.
  template <int N, int SURE = N>
  static INLINE Moments of(const real* values, int count = N) {
    if constexpr (N == 1) return {real(count), values[0], values[0] * 0};
    if constexpr (N == 2 && SURE == 2) {
      const real half_gap = real(0.5) * (values[1] - values[0]);
      return {2, values[0] + half_gap, half_gap * (values[1] - values[0])};
    }
    real shifted[N], sum = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      shifted[i] = i > 0 ? values[i] - values[0] : 0;
      if (i > 0 && (i < SURE || i < count)) sum += shifted[i];
    }
    const real shift = sum * (SURE == N ? real(1) / N : reciprocal(real(greater(count, 1))));
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (i < SURE || i < count) squares = mul_add(shifted[i] - shift, shifted[i] - shift, squares);
    return {real(count), values[0] + shift, squares};
  }

  INLINE void merge(const Moments& other) {
    const real total = count + other.count, gap = other.mean - mean;
    const real move = gap * (count == 0 ? 1 : other.count * reciprocal(total));
    squares = mul_add(move, gap * count, squares + other.squares);
    mean += move;
    count = total;
  }
};

// Over each aligned run of LANES lanes. The whole warp must call it.
// A ROLLED loop takes a few more cycles to run, and less time to compile.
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

// Over COUNT values in shared memory, by every warp for itself.
template <int COUNT, class T>
INLINE T reduce_list(const T* list) {
  constexpr int LANES = ceil_power_of_two(COUNT);
  const int lane = threadIdx.x % LANES;
  return reduce_lanes<LANES>(lane < COUNT ? list[lane] : T{});
}

// Records in scratch memory, for reductions that outgrow a cluster.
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

// Writes `value` to the counterpart of `slot` in block `rank` of the cluster.
template <class T>
INLINE void send_record(u64& mailbox, u32 rank, T& slot, const T& value) {
  u32 words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int i = 0; i < int(sizeof(T)) / 4; ++i)
    mailbox_send(mailbox, rank, reinterpret_cast<u32*>(&slot) + i, words[i]);
}
