// All inline PTX, all that depends on the architecture, and every access to global memory. The
// tests swap this one header to run the kernels on a CPU.
#include "include/soft_float.cuh"

#if __CUDA_FTZ
#error "This CuPy makes NVRTC flush subnormal numbers, which changes results. Upgrade normcupy."
#endif

// Hides where `word` came from, so the compiler can neither recompute it nor reuse values that it
// derived from it.
INLINE void optimization_barrier(u32& word) { asm volatile("" : "+r"(word)); }

// Ends the grid with an error, as a failed assertion in one of torch's kernels does.
INLINE void trap(const char*) { asm volatile("trap;" ::: "memory"); }

// ---- Programmatic dependent launch (PDL). The wait returns once earlier kernels have finished, so
// no global read or write may precede it; a prefetch may. The trigger lets the next kernel start.

INLINE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void pdl_trigger() {
#if __CUDA_ARCH__ >= 900 && PDL_TRIGGERS
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Global memory, 1 to 16 bytes at an address aligned to that size.

INLINE void prefetch_to_l2(const char* address) {
#if __CUDA_ARCH__ >= 1000
  // ptxas 12.9 crashes on a prefetch whose address it knows to be the same across the warp.
  u32 lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  address += lane & 1;
#endif
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// Makes ptxas compute these values before a PDL wait that follows. It would otherwise wait first,
// and their arithmetic would add to a small kernel's latency. They feed a prefetch that in practice
// never runs, but that ptxas cannot remove.
template <class... Values>
INLINE void compute_now(Values... values) {
#if __CUDA_ARCH__ == 900
  asm volatile("{ .reg .pred p; setp.eq.u64 p, %0, 1; @p prefetch.global.L2 [%0]; }" ::"l"(
                   (u64(values) | ... | 0))
               : "memory");
#endif
}

// The compiler moves a plain load down to its first use. A VOLATILE load stays where it is written.
template <int BYTES, bool VOLATILE = false>
INLINE void load_global(u32* words, const char* address) {
  __builtin_assume(__isGlobal(address));
  if constexpr (BYTES == 16 && VOLATILE) {
    asm volatile("ld.relaxed.cta.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(__cvta_generic_to_global(address))
                 : "memory");
  } else if constexpr (BYTES == 16) {
    const uint4 v = *reinterpret_cast<const uint4*>(address);
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
  } else if constexpr (BYTES == 8) {
    const uint2 v = *reinterpret_cast<const uint2*>(address);
    words[0] = v.x, words[1] = v.y;
  } else if constexpr (BYTES == 4) {
    words[0] = *reinterpret_cast<const u32*>(address);
  } else if constexpr (BYTES == 2) {
    words[0] = *reinterpret_cast<const u16*>(address);
  } else {
    words[0] = *reinterpret_cast<const u8*>(address);
  }
}

// A STREAMING store is evicted from L2 first, which leaves room for data that will be read again.
template <int BYTES, bool STREAMING = false>
INLINE void store_global(char* address, const u32* words) {
  __builtin_assume(__isGlobal(address));
  const auto put = [&](auto value) {
    auto* target = reinterpret_cast<decltype(value)*>(address);
    if constexpr (STREAMING) __stcs(target, value);
    else *target = value;
  };
  if constexpr (BYTES == 16) put(make_uint4(words[0], words[1], words[2], words[3]));
  else if constexpr (BYTES == 8) put(make_uint2(words[0], words[1]));
  else if constexpr (BYTES == 4) put(words[0]);
  else if constexpr (BYTES == 2) put(u16(words[0]));
  else put(u8(words[0]));
}

// Relaxed accesses at GPU scope, for words that the blocks of a running grid pass to each other.
INLINE void store_relaxed(char* address, u32 word) {
  asm volatile("st.relaxed.gpu.u32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}
INLINE void store_relaxed(char* address, u64 word) {
  asm volatile("st.relaxed.gpu.u64 [%0], %1;" ::"l"(address), "l"(word) : "memory");
}
INLINE void load_relaxed(u32& word, const char* address) {
  asm volatile("ld.relaxed.gpu.u32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
}
INLINE void load_relaxed(u64& word, const char* address) {
  asm volatile("ld.relaxed.gpu.u64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
}

// ---- Shared memory.

// The block's one T in static shared memory. Calls with the same T get the same object.
template <class T>
INLINE T& block_shared() {
  __shared__ T value;
  return value;
}

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Call this once and keep the pointer. Computing it reads a slow special register, and without the
// barrier the compiler repeats that read at every use.
INLINE char* dynamic_shared() {
  // cp_async to addresses that straddle 32-byte sectors makes a kernel up to a seventh slower.
  extern __shared__ __align__(128) uint4 dynamic_shared_memory[];
  u32 address = shared_address(dynamic_shared_memory);
  optimization_barrier(address);
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

// An asynchronous copy, which the same thread may read after cp_async_wait(). Before sm_80, and for
// fewer than 4 bytes, it is a plain copy.
template <int BYTES>
INLINE void cp_async(char* shared, const char* global) {
#if __CUDA_ARCH__ >= 800
  if constexpr (BYTES == 16) {
    // With an L2 cache hint, ptxas can turn this into an illegal instruction.
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
                 "l"(__cvta_generic_to_global(global))
                 : "memory");
  } else if constexpr (BYTES >= 4) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(shared)),
                 "l"(__cvta_generic_to_global(global)), "n"(BYTES)
                 : "memory");
  } else
#endif
  {
    struct alignas(BYTES) Piece {
      u16 halves[BYTES / 2];
    };
    *reinterpret_cast<Piece*>(shared) = *reinterpret_cast<const Piece*>(global);
  }
}

INLINE void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until all of the thread's committed groups but the latest PENDING have arrived.
template <int PENDING>
INLINE void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// ---- Warps and blocks.

INLINE void sync_block() { __syncthreads(); }
INLINE u32 shuffle_xor(u32 word, int mask) { return __shfl_xor_sync(0xffffffffu, word, mask); }

// ---- Clusters. An mbarrier counts the bytes that other blocks write into this block's shared
// memory. Unlike a cluster barrier, it does not wait for the sender's global stores.

#if __CUDA_ARCH__ >= 900
INLINE void mbarrier_init(u64& mbarrier) {
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], 1;\n"
      "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(&mbarrier))
      : "memory");
}

INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Writes `word` to distributed shared memory. `slot` and `mbarrier` are addresses in this block;
// the write goes to the same offsets in block `rank` of the cluster.
INLINE void st_async(u64& mbarrier, u32 rank, u32* slot, u32 word) {
  asm volatile(
      "{ .reg .b32 slot, bar;\n"
      "mapa.shared::cluster.u32 slot, %0, %2;\n"
      "mapa.shared::cluster.u32 bar, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [slot], %3, [bar]; }" ::"r"(
          shared_address(slot)),
      "r"(shared_address(&mbarrier)), "r"(rank), "r"(word)
      : "memory");
}

// Says how many bytes will complete the mbarrier's current phase. One thread calls it per phase.
INLINE void mbarrier_expect_tx(u64& mbarrier, u32 bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&mbarrier)),
      "r"(bytes)
      : "memory");
}

INLINE void mbarrier_wait(u64& mbarrier, u32 phase) {
  for (u32 done = 0; !done;)
    asm volatile(
        "{ .reg .pred p;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(shared_address(&mbarrier)), "r"(phase & 1)
        : "memory");
}
#else  // Declared only: a plan that used them here would not link.
__device__ void mbarrier_init(u64&);
__device__ void cluster_arrive();
__device__ void cluster_wait();
__device__ void st_async(u64&, u32, u32*, u32);
__device__ void mbarrier_expect_tx(u64&, u32);
__device__ void mbarrier_wait(u64&, u32);
#endif

// ---- Arithmetic. The fast functions are good to 2 units in the last place. Those with
// .ftz take a subnormal argument or result as zero, which saves three instructions.

INLINE u64 mul_hi(u64 a, u64 b) { return __umul64hi(a, b); }
INLINE u32 mul_hi(u32 a, u32 b) { return __umulhi(a, b); }

// a * b + c. From C++, the compiler often multiplies in 64 bits, which takes three instructions.
INLINE i64 mad_wide(int a, int b, i64 c) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(c) : "r"(a), "r"(b));
  return c;
}

// Gives the same value, in registers that have both just been written. Adding -0 changes no number.
INLINE double rewritten(double x) {
  asm("add.rn.f64 %0, %0, 0d8000000000000000;" : "+d"(x));
  return x;
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float fast_rcp(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float fast_rsqrt(float x) {
  asm("rsqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// a * b + c, clamped to [0, 1] by the same instruction. NaN becomes 0.
INLINE float fma_saturated(float a, float b, float c) {
  asm("fma.rn.ftz.sat.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));
  return a;
}

INLINE float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// ---- Conversions. A pair has its first value in the low bits.

INLINE float float16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

INLINE u32 float16_pair(float low, float high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{ .reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

INLINE u32 bfloat16_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#else
  return soft_bfloat16_pair(low, high);
#endif
}

INLINE u32 e4m3_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
#else
  return soft_e4m3_pair(low, high);
#endif
}

INLINE u32 e5m2_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
#else
  return soft_e5m2_pair(low, high);
#endif
}

// The code's sign bit must be clear.
INLINE float e4m3_to_float(u32 code) {
#if __CUDA_ARCH__ >= 890
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(code)));
  return float16_to_float(u16(halves));
#else
  return 256 * float16_to_float(code == 0x7f ? 0x7e00 : code << 7);
#endif
}

// Blackwell has this instruction, in code that is compiled for one architecture alone (sm_100a).
#if __CUDA_ARCH__ >= 1000 &&                                                   \
    (defined(__CUDA_ARCH_SPECIFIC__) || defined(__CUDA_ARCH_FEAT_SM100_ALL) || \
     defined(__CUDA_ARCH_FEAT_SM120_ALL))
constexpr bool HAS_E2M1 = true;
INLINE u32 e2m1_pair(float low, float high) {
  u32 pair;
  asm("{ .reg .b8 both; cvt.rn.satfinite.e2m1x2.f32 both, %2, %1; cvt.u32.u8 %0, both; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
  return pair;
}
#else
constexpr bool HAS_E2M1 = false;
__device__ u32 e2m1_pair(float low, float high);
#endif

// ---- Products of a few rows with large weights.

// Loads 16 bytes that are read only once, and so keeps them out of L1.
INLINE void load_once(u32* words, const char* address) {
#if __CUDA_ARCH__ >= 800
  asm volatile("ld.relaxed.cta.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(__cvta_generic_to_global(address)));
#else
  load_global<16, true>(words, address);
#endif
}

// The address and the size must be multiples of 16. Before sm_90 this does nothing.
INLINE void prefetch_range_to_l2(const char* address, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  const u64 global = __cvta_generic_to_global(address);
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

// A warp adds the product of two 8 x 16 matrices, a @ b.T, to `sums`. Lanes 4i to 4i + 3 hold row i
// of each: four 16-bit floats apiece of a and b, and two adjacent sums. The instruction takes 16
// rows of a, so the other 8 are zeros. It is volatile so that it never moves into a branch that
// only some lanes take.
#if __CUDA_ARCH__ >= 800
template <bool BFLOAT16>
INLINE void mma(float* sums, const u32* a, const u32* b) {
  float unused[2];
#define MMA(TYPE)                                                                \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "    \
               "{%0, %1, %2, %3}, {%4, %8, %5, %8}, {%6, %7}, {%0, %1, %9, %9};" \
               : "+f"(sums[0]), "+f"(sums[1]), "=f"(unused[0]), "=f"(unused[1])  \
               : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]), "r"(0), "f"(0.f))
  if constexpr (BFLOAT16) MMA("bf16");
  else MMA("f16");
#undef MMA
}
#else  // Declared only: a plan that used it here would not link.
template <bool BFLOAT16>
__device__ void mma(float*, const u32*, const u32*);
#endif
