// Takes the place of normcupy/kernels/include/ptx.cuh, and of the few names that CUDA builds in.
#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define memcpy __builtin_memcpy
#define fabsf __builtin_fabsf
#define fmaxf __builtin_fmaxf
#define fmaf __builtin_fmaf
#define erfc __builtin_erfc
// CUDA overloads these for float.
#define OVERLOADED(name)                                       \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
OVERLOADED(exp) OVERLOADED(fabs) OVERLOADED(log) OVERLOADED(log1p) OVERLOADED(sqrt) OVERLOADED(tanh)
OVERLOADED(sin) OVERLOADED(cos) OVERLOADED(erf) OVERLOADED(expm1) OVERLOADED(floor) OVERLOADED(rint)
inline float pow(float x, float y) { return __builtin_powf(x, y); }
inline double pow(double x, double y) { return __builtin_pow(x, y); }
extern "C" double fma(double, double, double), exp2(double);
#include <machine.h>
#include "include/soft_float.cuh"

using machine::cluster_arrive, machine::cluster_wait, machine::dynamic_shared;
using machine::cp_async_commit, machine::shuffle_xor, machine::sync_block, machine::pdl_wait;

inline void pdl_trigger() {}
inline void trap(const char* reason) { machine::fail(reason); }
inline void prefetch_to_l2(const char*) {}
template <class... Values>
inline void compute_now(Values...) {}
inline void optimization_barrier(u32&) {}

template <int BYTES, bool VOLATILE = false>
void load_global(u32* words, const char* address) {
  machine::check_access(address, BYTES, false);
  words[0] = 0;
  memcpy(words, address, BYTES);
}

template <int BYTES, bool STREAMING = false>
void store_global(char* address, const u32* words) {
  machine::check_access(address, BYTES, true);
  memcpy(address, words, BYTES);
}

template <class Word>
void store_relaxed(char* address, Word word) {
  store_global<sizeof word>(address, reinterpret_cast<u32*>(&word));
  machine::note_progress();
}

template <class Word>
void load_relaxed(Word& word, const char* address) {
  load_global<sizeof word>(reinterpret_cast<u32*>(&word), address);
  if (!word) machine::pause();  // it is being polled, so the other blocks need a turn
}

template <class T>
T& block_shared() {
  static char key;
  return *reinterpret_cast<T*>(machine::static_shared(&key, sizeof(T)));
}

template <int BYTES>
void cp_async(char* shared, const char* global) {
  machine::cp_async(shared, global, BYTES);
}

template <int PENDING>
void cp_async_wait() {
  machine::cp_async_wait(PENDING);
}

inline void mbarrier_init(u64& mbarrier) { machine::mbarrier_init(&mbarrier); }
inline void st_async(u64& mbarrier, u32 rank, u32* slot, u32 word) {
  machine::st_async(&mbarrier, rank, slot, word);
}
inline void mbarrier_expect_tx(u64& mbarrier, u32 bytes) { machine::mbarrier_expect_tx(&mbarrier, bytes); }
inline void mbarrier_wait(u64& mbarrier, u32 phase) { machine::mbarrier_wait(&mbarrier, phase); }

inline u64 mul_hi(u64 a, u64 b) { return u64((unsigned __int128)a * b >> 64); }
inline u32 mul_hi(u32 a, u32 b) { return u32(u64(a) * b >> 32); }
inline i64 mad_wide(int a, int b, i64 c) { return i64(a) * b + c; }
inline double rewritten(double x) { return x; }
inline float flushed(float x) { return fabsf(x) < __FLT_MIN__ ? x * 0 : x; }
inline float fast_exp2(float x) { return flushed(__builtin_exp2f(x)); }
inline float fast_rcp(float x) { return flushed(1 / flushed(x)); }
inline float fast_rsqrt(float x) { return 1 / __builtin_sqrtf(x); }

inline float float16_to_float(u16 bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float magnitude = exponent == 31  ? (fraction ? __builtin_nanf("") : __builtin_inff())
                          : exponent == 0 ? __builtin_ldexpf(fraction, -24)
                                          : __builtin_ldexpf(1024 + fraction, exponent - 25);
  return bits >> 15 ? -magnitude : magnitude;
}
inline u32 float16_pair(float low, float high) { return round_pair<5, 10, 0x7c00>(low, high); }
inline u32 bfloat16_pair(float low, float high) { return soft_bfloat16_pair(low, high); }
inline u32 e4m3_pair(float low, float high) { return soft_e4m3_pair(low, high); }
inline u32 e5m2_pair(float low, float high) { return soft_e5m2_pair(low, high); }
inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float fma_saturated(float a, float b, float c) { return __builtin_fminf(fmaxf(fmaf(a, b, c), 0), 1); }
inline float e4m3_to_float(u32 code) {
  return 256 * float16_to_float((code & 0x7f) == 0x7f ? 0x7e00 : code << 7);
}
constexpr bool HAS_E2M1 = false;
u32 e2m1_pair(float low, float high);

inline void load_once(u32* words, const char* address) { load_global<16>(words, address); }
inline void prefetch_range_to_l2(const char* address, u32 bytes) { machine::check_range(address, bytes); }

template <bool BFLOAT16>
void mma(float* sums, const u32* a, const u32* b) {
  const u32 own[4] = {a[0], a[1], b[0], b[1]}, *all = machine::gather(own);
  const auto value = [](const u32* words, int i) {
    const u16 bits = words[i / 2] >> i % 2 * 16;
    return BFLOAT16 ? bit_cast<float>(u32(bits) << 16) : float16_to_float(bits);
  };
  const int lane = threadIdx.x % 32;
  for (int sum = 0; sum < 2; ++sum)
    for (int k = 0; k < 16; ++k) {
      const int of_a = lane / 4 * 4 + k / 4, of_b = (lane % 4 * 2 + sum) * 4 + k / 4;
      sums[sum] += value(all + 4 * of_a, k % 4) * value(all + 4 * of_b + 2, k % 4);
    }
}
